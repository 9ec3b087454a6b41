"""When each buffer in shared memory is live, and offsets at which those that are never live together share bytes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mlir import ir

from tilec.analysis.fetches import fetch_groups, is_streamed
from tilec.analysis.shared_memory import (
    BUFFER_ALIGNMENT,
    CLUSTER_BUFFERS,
    MBARRIER_BYTES,
    TURN_BYTES,
    aligned,
    is_staged,
    owned_bytes,
    reduces_across_cluster,
    scratch_bytes,
)
from tilec.ir import hardware
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import Fetch, Ring, RingPublish, RingWait, TakeTurn, TmaStore, ToShared
from tilec.ir.hardware import accessors, blocks_per_program, is_specialized, role_of
from tilec.ir.module import kernel_of
from tilec.ir.traverse import ancestor_in, ancestors, users, walk
from tilec.ir.upstream import If, Loop
from tilec.layout.shared import CHUNK_BYTES

_TOO_SMALL_TO_SHARE = 128
_SWIZZLED = Fetch, Ring, ToShared, TmaStore

Sizes = Callable[[ir.Module, Op], int]
"""The bytes that each op owns."""


class Placement(NamedTuple):
    bytes: int
    attributes: list[tuple[Op, str, int]]


@dataclass
class Buffer:
    op: Op
    first: int
    last: int
    copies: int
    arms: dict[Op, ir.Block] = field(default_factory=dict)
    """The arm that it is read in, of each branch that the block takes only once."""

    def is_live_with(self, other: "Buffer") -> bool:
        if any(other.arms.get(branch, arm) != arm for branch, arm in self.arms.items()):
            return False
        return other.first <= self.last and self.first <= other.last


def buffers_of(module: ir.Module, bytes_of: Sizes = owned_bytes) -> list[Buffer]:
    position = {op: index for index, op in enumerate(walk(kernel_of(module)))}
    buffers = [_lifetime(module, op, size, position) for op in position if (size := bytes_of(module, op))]
    for buffer in buffers:
        is_ring = isinstance(buffer.op, Ring) and not buffer.op.explicit
        readers = [op for op in users(buffer.op.result) if isinstance(op, RingWait)] if is_ring else [buffer.op]
        first, *others = list(map(_arms_around, readers)) or [{}]
        buffer.arms = dict(set(first.items()).intersection(*(each.items() for each in others)))
    for earlier, later in itertools.combinations(buffers, 2):
        if share_staging(module, earlier.op, later.op):
            earlier.arms, later.arms, later.first = {}, {}, earlier.first
    return buffers


def alternating(buffers: list[Buffer]) -> list[Buffer]:
    """The same, but each op's scratch lasts until the next one's, whose barrier then also guards it against reuse."""
    scratch = [buffer for buffer in buffers if scratch_bytes(buffer.op)]
    longer = {one.op: replace(one, last=max(one.last, after.first)) for one, after in itertools.pairwise(scratch)}
    return [longer.get(buffer.op, buffer) for buffer in buffers]


def lasting(buffers: list[Buffer], first: int, last: int) -> list[Buffer]:
    """The same, but those that are live anywhere between two positions are live throughout."""
    return [
        replace(x, first=min(x.first, first), last=max(x.last, last)) if x.first <= last and first <= x.last else x
        for x in buffers
    ]


def share_staging(module: ir.Module, first: Op, second: Op) -> bool:
    """Two TMA stores can use the same bytes, as can two staged accesses: each warp waits for its own part."""
    if is_staged(first) and is_staged(second):
        return True
    are_stores = (
        isinstance(first, TmaStore) and isinstance(second, TmaStore) and len({role_of(first), role_of(second)}) == 1
    )
    return are_stores and owned_bytes(module, first) == owned_bytes(module, second)


def _arms_around(op: Op) -> dict[Op, ir.Block]:
    """A producer takes the same arms as its consumer, so its rings are confined to them too."""
    nest, arms = [op, *ancestors(op)][::-1], dict[Op, ir.Block]()
    for outer, inner in itertools.pairwise(nest):
        if isinstance(outer, Loop):
            break
        if isinstance(outer, If):
            arms[outer] = inner.block
    return arms


def _lifetime(module: ir.Module, op: Op, size: int, position: dict[Op, int]) -> Buffer:
    role = role_of(users(op.result)[0] if isinstance(op, Ring) else op)
    copies = 1 if isinstance(op, Ring) or role is None else role.copies
    is_concurrent = role is not None and (copies > 1 or role.role == "producer")
    if isinstance(op, Ring):
        # Nothing orders a producer's writes after the consumer's, so its rings are live from the start.
        is_concurrent = attribute(module.operation, hardware.PERSISTENT, False) and is_specialized(op)
        is_concurrent = is_concurrent or op.explicit
        from_start = is_specialized(op)
        touching = [*[op] * from_start, *accessors(op.result)]
        if op.slots > 1:  # It will be filled ahead, throughout its loops.
            touching += [
                user.parent for user in touching if isinstance(user, RingPublish) and isinstance(user.parent, Loop)
            ]
    elif isinstance(op, Fetch):
        readers = (reader for fetch in cached(fetch_groups, module)[op] for reader in accessors(fetch.result))
        touching = [op.parent] if is_streamed(module, op) else [op, *readers]
    else:
        touching = [op, *(accessors(op.result) if isinstance(op, ToShared) else ())]
    is_concurrent = is_concurrent or is_staged(op)
    # Sharing a few bytes would cost a barrier.
    if is_concurrent or blocks_per_program(module) > 1 or size <= _TOO_SMALL_TO_SHARE:
        return Buffer(op, 0, len(position), copies)
    if isinstance(op, TmaStore):
        loops = [outer for outer in ancestors(op) if isinstance(outer, Loop)]
        return Buffer(op, position[loops[-1] if loops else op], len(position), copies)
    # In the innermost block that holds every use: a use within a loop then lasts the whole loop.
    blocks = (outer.block for outer in (touching[0], *ancestors(touching[0])))
    block = next(block for block in blocks if all(ancestor_in(block, use) for use in touching))
    outermost = sorted({outer for use in touching if (outer := ancestor_in(block, use))}, key=position.__getitem__)
    return Buffer(op, position[outermost[0]], position[[outermost[-1], *walk(outermost[-1])][-1]], copies)


def place(module: ir.Module, buffers: list[Buffer], bytes_of: Sizes = owned_bytes) -> Placement:
    """First fit, largest first, with the mbarriers last."""
    placed: list[tuple[int, int, Buffer]] = []
    attributes: list[tuple[Op, str, int]] = []
    sizes = {buffer.op: bytes_of(module, buffer.op) for buffer in buffers}
    for buffer in sorted(buffers, key=lambda buffer: (not isinstance(buffer.op, _SWIZZLED), -sizes[buffer.op])):
        alignment = BUFFER_ALIGNMENT if isinstance(buffer.op, _SWIZZLED) else CHUNK_BYTES
        stride = aligned(sizes[buffer.op], alignment)
        offset, size = 0, stride * buffer.copies
        for start, end, other in sorted(placed, key=lambda entry: entry[0]):
            if buffer.is_live_with(other) and start < offset + size and offset < end:
                offset = aligned(end, alignment)
        alike = (start for start, _, other in placed if share_staging(module, buffer.op, other.op))
        offset = next(alike, offset)
        placed.append((offset, offset + size, buffer))
        attributes.append((buffer.op, hardware.OFFSET, offset))
        if buffer.copies > 1:
            attributes.append((buffer.op, hardware.COPY_STRIDE, stride))
    total = max((end for _, end, _ in placed), default=0)
    takes_turns = bool(walk(kernel_of(module), TakeTurn))
    for op in sizes:
        if isinstance(op, Ring) and op.signal == "mbarriers":
            attributes.append((op, hardware.MBARRIERS, total))
            total += 2 * op.slots * MBARRIER_BYTES + TURN_BYTES * takes_turns
        elif reduces_across_cluster(module, op):
            attributes.append((op, hardware.MBARRIERS, total))
            total += CLUSTER_BUFFERS * MBARRIER_BYTES
    return Placement(total, attributes)
