"""When each fetch is read, and which fetches will share a slot of a ring."""

from typing import cast

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import why_not_ahead
from tilec.analysis.shared_memory import BUFFER_ALIGNMENT, VECTOR_ALIGNMENT, aligned
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma, Fetch
from tilec.ir.hardware import NUM_STAGES, accessors, is_wgmma, most_trips
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import has_effect
from tilec.ir.traverse import ancestor_in, following, in_order, walk
from tilec.ir.types import shared_layout_of
from tilec.ir.upstream import For


def readers_of(fetch: Fetch) -> list[Op]:
    """The ops of the fetch's block that read its buffer, or contain an op that does, in order."""
    return in_order({outer for op in accessors(fetch.result) if (outer := ancestor_in(fetch.block, op))})


def is_multiplied(op: Op) -> bool:
    """Whether a dot reads its buffer, which otherwise only passes the tile on to registers."""
    return any(isinstance(reader, AnyMma) for reader in accessors(op.result))


def deadline_of(fetch: Fetch) -> Op:
    """The op before which the copy must have landed: its first reader, or one that might overwrite its source."""
    op, first_reader = cast(Op, fetch), readers_of(fetch)[0]
    is_vector = shared_layout_of(fetch.result).is_vector  # It shares the slot of the next dot's operands.
    while op != first_reader and not (is_vector and is_wgmma(op)) and not any(map(has_effect, (op, *walk(op)))):
        op = following(op)
    return op


def slot_offsets(group: list[Fetch]) -> list[int]:
    """The offset of each buffer in a slot, and last the slot's size."""
    offsets, end = [], 0
    for layout in (shared_layout_of(fetch.result) for fetch in group):
        offsets.append(aligned(end, VECTOR_ALIGNMENT if layout.is_vector else BUFFER_ALIGNMENT))
        end = offsets[-1] + layout.bytes
    return [*offsets, aligned(end, BUFFER_ALIGNMENT)]


def stages_of(module: ir.Module, loop: Op) -> int:
    return int(attribute(loop, NUM_STAGES, options_of(module).num_stages))


def is_streamed(module: ir.Module, fetch: Fetch) -> bool:
    """Whether its loop will prefetch it, so that its ring is live throughout the loop."""
    loop = fetch.parent
    if not isinstance(loop, For) or stages_of(module, loop) < 2:
        return False
    has_trips = options_of(module).planning == "given" or most_trips(loop) not in (0, 1)
    return has_trips and not why_not_ahead(cached(Memory, module), [fetch], loop)


def fetch_groups(module: ir.Module) -> dict[Op, list[Fetch]]:
    """Those that a loop streams, and those of the rest that have one deadline. Each group is under its last member."""
    groups: dict[Op | ir.Block, list[Fetch]] = {}
    for fetch in walk(kernel_of(module), Fetch):
        groups.setdefault(fetch.block if is_streamed(module, fetch) else deadline_of(fetch), []).append(fetch)
    return {group[-1]: group for group in groups.values()}
