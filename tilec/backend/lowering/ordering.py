"""The ordering barrier among a consumer's warpgroups: each waits on a named barrier, where the one before arrives."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilec.backend.lowering.context import Context, lowers
from tilec.backend.lowering.emitter import Index
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import OrderArrive, OrderWait
from tilec.ir.traverse import walk
from tilec.targets import WARP_SIZE, WARPGROUP_WARPS

_FIRST_BARRIER = 6
_GROUP_THREADS = WARPGROUP_WARPS * WARP_SIZE


def _warpgroup(lower: Context, ahead: int = 0) -> Index:
    emit, team = lower.emit, lower.team
    with emit.outside(team.depth):
        return emit.rem(emit.add(emit.div(team.warp, WARPGROUP_WARPS), ahead), team.threads // _GROUP_THREADS)


@lowers(OrderWait)
def _wait(lower: Context, op: Op) -> None:
    lower.sync_named(lower.emit.add(_warpgroup(lower), _FIRST_BARRIER), 2 * _GROUP_THREADS)


@lowers(OrderArrive)
def _arrive(lower: Context, op: Op) -> None:
    emit = lower.emit
    barrier = emit.value(emit.add(_warpgroup(lower, 1), _FIRST_BARRIER))
    emit.op("nvvm.barrier.arrive", [barrier, emit.value(2 * _GROUP_THREADS)])


@contextmanager
def ordering_barrier(lower: Context, consumer: Op) -> Iterator[None]:
    """Lets the first warpgroup through its first wait, and at the end takes up the last warpgroup's spare arrival."""
    is_ordered = bool(walk(consumer, OrderWait))
    if is_ordered:
        with lower.emit.when(lower.emit.compare("eq", _warpgroup(lower, 1), 0)):
            _arrive(lower, consumer)
    yield
    if is_ordered:
        with lower.emit.when(lower.emit.compare("eq", _warpgroup(lower), 0)):
            _wait(lower, consumer)
