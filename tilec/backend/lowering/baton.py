"""The baton that goes round a consumer's warpgroups. Each has a named barrier, on which the one before it arrives."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import nvvm

from tilec.backend.lowering.context import Context, lowers
from tilec.backend.lowering.emitter import Index
from tilec.ir.traverse import walk
from tilec.target import WARP_SIZE, WARPGROUP_WARPS

_FIRST_BARRIER = 6
_GROUP_THREADS = WARPGROUP_WARPS * WARP_SIZE


def _place(lower: Context, ahead: int = 0) -> Index:
    emit, team = lower.emit, lower.team
    with emit.outside(team.depth):
        return emit.rem(emit.add(emit.div(team.warp, WARPGROUP_WARPS), ahead), team.threads // _GROUP_THREADS)


@lowers("tile.take_baton")
def _take(lower: Context, op: ir.Operation) -> None:
    lower.sync_named(lower.emit.add(_place(lower), _FIRST_BARRIER), 2 * _GROUP_THREADS)


@lowers("tile.pass_baton")
def _pass(lower: Context, op: ir.Operation) -> None:
    emit = lower.emit
    barrier = emit.value(emit.add(_place(lower, 1), _FIRST_BARRIER))
    emit.build(nvvm.barrier_arrive, emit.value(2 * _GROUP_THREADS), barrier_id=barrier)


@contextmanager
def relay(lower: Context, consumer: ir.Operation) -> Iterator[None]:
    """The baton starts with the first warpgroup, and must end there."""
    has_baton = bool(walk(consumer, "tile.take_baton"))
    if has_baton:
        with lower.emit.when(lower.emit.compare("eq", _place(lower, 1), 0)):
            _pass(lower, consumer)
    yield
    if has_baton:
        with lower.emit.when(lower.emit.compare("eq", _place(lower), 0)):
            _take(lower, consumer)
