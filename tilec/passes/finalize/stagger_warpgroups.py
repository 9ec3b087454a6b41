"""Makes a consumer's warpgroups start their dots in turn, so that one's arithmetic overlaps another's dots.

    %s = tile.mma_start %q, %k, %zero  ->  tile.order_wait
                                           %s = tile.mma_start %q, %k, %zero
                                           tile.order_arrive

Left alone they run in lockstep: all want the tensor cores at once, and then all leave them idle.
"""

from itertools import dropwhile, takewhile

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.plan.schedule import Scheduler
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, FromShared, OrderArrive, OrderWait, RingBuffer, RingWait, Transposed
from tilec.ir.hardware import consumer_role, is_wgmma, threads_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Barrier, Broadcast, InlinePtx, Reshape, Splat
from tilec.ir.traverse import is_elementwise, ops_in, walk
from tilec.ir.upstream import Constant, For, Loop
from tilec.passes.registry import tile_pass
from tilec.targets import WARPGROUP_WARPS


@tile_pass(needs=["insert-barriers"], only_if=lambda gpu: gpu.has_wgmma)
def stagger_warpgroups(module: ir.Module) -> None:
    """Put an ordering barrier round the first dots of a trip."""
    consumer = consumer_role(kernel_of(module))
    if consumer is None or options_of(module).ping_pong is False:
        return
    if consumer.warps == WARPGROUP_WARPS or consumer.copies > 1:
        return
    for loop in walk(consumer.branch, For):
        ops = ops_in(loop.body)
        if walk(loop, Loop) or not any(map(is_wgmma, ops)) or not _gains_from_turns(module, loop):
            continue
        if walk(loop, Barrier):
            remark(module, loop, "loop: warpgroups do not take turns, as a barrier keeps them in step")
            continue
        opening = takewhile(_needs_no_other_warpgroup, dropwhile(lambda op: not is_wgmma(op), ops))
        if dots := list(filter(is_wgmma, opening)):
            with builder.before(dots[0]):
                OrderWait()
            with builder.after(dots[-1]):
                OrderArrive()
            remark(module, dots[0], "dot: warpgroups start it in turn")


def _gains_from_turns(module: ir.Module, loop: For) -> bool:
    graph, rates = Dependences(module, loop.body), options_of(module).gpu.per_cycle
    return Scheduler(graph, threads_of(module, loop), rates).gains_from_turns


def _needs_no_other_warpgroup(op: Op) -> bool:
    """Whether a warpgroup can finish it while the others wait for their turn."""
    if isinstance(op, RingWait):  # Without mbarriers, it ends in a barrier of all the warpgroups.
        return op.ring.signal == "mbarriers"
    is_local = isinstance(op, AnyMma | FromShared | RingBuffer | Transposed | Splat | Broadcast | Reshape | Constant)
    return is_local or (is_elementwise(op) and not isinstance(op, InlinePtx))
