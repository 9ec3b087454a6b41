"""Whether shared memory has room for what a pass would add, once every ring is as shallow as it can be.

Fetches, rings and the operands of dots have their sizes before tiles have layouts. Most scratch does not, but it can
shrink to fit, so only a little is set aside for it.
"""

import dataclasses
import functools
from collections.abc import Collection

from mlir import ir

from tilec.analysis.fetches import fetch_groups, slot_offsets
from tilec.analysis.placement import Buffer, buffers_of, lasting, place
from tilec.analysis.shared_memory import MOST_BINS, owned_bytes
from tilec.errors import OutOfResources
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import Fetch, Ring, TmaStore, ToShared
from tilec.ir.hardware import is_specialized, programs_per_block
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Gather, Histogram, Slice
from tilec.ir.traverse import ops_in, walk
from tilec.ir.types import bytes_of, size_of, total_bytes

RESERVED_BYTES = 2048
"""For mbarriers, and for the scratch of conversions and reductions."""
PRODUCER_SLOTS = 2
"""The fewest that a producer's ring can shrink to: its readers may hold the slots of two trips."""


def limit_of(module: ir.Module) -> int:
    """For one program."""
    return options_of(module).shared_bytes // programs_per_block(module)


def foreseen_bytes(module: ir.Module, op: Op, produced: Collection[Ring] = ()) -> int:
    """The least that an op will own, short of running in rounds. A producer is to fill the `produced` rings."""
    if isinstance(op, Ring) and not op.explicit:
        return op.slot_bytes * (min(op.slots, PRODUCER_SLOTS) if op in produced or is_specialized(op) else 1)
    if isinstance(op, Ring | ToShared | TmaStore):
        return owned_bytes(module, op)
    if isinstance(op, Fetch):
        return slot_offsets(cached(fetch_groups, module).get(op, []))[-1]
    if isinstance(op, Histogram):
        return min(size_of(op.result), MOST_BINS) * bytes_of(op.result)
    return total_bytes(op.source) if isinstance(op, Gather) or (isinstance(op, Slice) and op.step != 1) else 0


def spare_bytes(module: ir.Module, produced: Collection[Ring] = (), is_persistent: bool = False) -> int:
    """Before layouts, with a producer for these rings, and a loop over programs if it `is_persistent`."""
    sizes, end = functools.partial(foreseen_bytes, produced=produced), len(walk(kernel_of(module)))

    def longer(buffer: Buffer) -> Buffer:
        if buffer.op in produced or (is_persistent and isinstance(buffer.op, TmaStore)):
            buffer = dataclasses.replace(buffer, first=0, last=end)
        return dataclasses.replace(buffer, arms={}) if is_persistent else buffer

    buffers = list(map(longer, buffers_of(module, sizes)))
    return limit_of(module) - RESERVED_BYTES - place(module, buffers, sizes).bytes


def fits_in_any_order(module: ir.Module, block: ir.Block) -> bool:
    """Before layouts: whether all the buffers that a block uses could be live at once."""
    order, ops = walk(kernel_of(module)), ops_in(block)
    buffers = lasting(buffers_of(module, foreseen_bytes), order.index(ops[0]), order.index(ops[-1]))
    return place(module, buffers, foreseen_bytes).bytes <= limit_of(module) - RESERVED_BYTES


def fits_at_fewest_slots(module: ir.Module, buffers: list[Buffer]) -> bool:
    """Once tiles have layouts, given that `allocate-shared` can take slots from a producer's rings."""

    def sizes(module: ir.Module, op: Op) -> int:
        return (foreseen_bytes if isinstance(op, Ring) and is_specialized(op) else owned_bytes)(module, op)

    return place(module, buffers, sizes).bytes <= limit_of(module)


def refusal(module: ir.Module, required: int, largest: Op, size: int, stages: int = 1) -> OutOfResources:
    cause = f"{size:,} bytes; shrink the tiles"
    if stages > 1:
        cause = f"{stages} stages of {size:,} bytes; lower num_stages or shrink the tiles"
    needed = f"the kernel needs {required:,} bytes of shared memory, and a block has {limit_of(module):,}"
    error = OutOfResources(f"{needed}. The largest buffer is here, with {cause}", source_location(largest))
    error.name, error.required, error.limit = "shared memory", required, limit_of(module)
    return error
