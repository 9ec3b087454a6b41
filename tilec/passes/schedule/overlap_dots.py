"""Orders each block with wgmmas so that they run under its arithmetic, and pipelines a loop where that gains more.

    %s = tile.mma %q, %k, %zero    ->  %s = tile.mma %q, %k, %zero
    %p = softmax(%s)                   %next = tile.mma %previous_p, %previous_v, %acc
    %next = tile.mma %p, %v, %acc      %p = softmax(%s)

`analysis/plan/schedule.py` finds the order on the block's dependence graph, and `expander.py` applies it. The dots stay
synchronous until `schedule-mma` places their waits.
"""

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.formulas import formulas_in
from tilec.analysis.plan.schedule import Schedule, Scheduler
from tilec.analysis.room import fits_in_any_order
from tilec.analysis.strategy import consumer_registers
from tilec.ir.declare import Op, attribute, set_attribute, typed
from tilec.ir.gpu_ops import Mma
from tilec.ir.hardware import (
    CROWDED,
    PLANNED_BLOCKS,
    RESIDENT_BLOCKS,
    SPARE_REGISTERS,
    consumer_role,
    is_wgmma,
    role_of,
    threads_of,
)
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Broadcast, ThreadAccess
from tilec.ir.rewrite import sweep
from tilec.ir.traverse import ancestors, owners_in, users, walk
from tilec.ir.upstream import Loop
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.expander import expand
from tilec.targets.rates import REGISTERS_BESIDE_TILES, REGISTERS_OF_AN_ACCESS


@tile_pass(only_if=lambda gpu: gpu.has_wgmma)
def overlap_dots(module: ir.Module) -> None:
    """Overlap each wgmma with the arithmetic around it, in its own trip of a loop or in the next."""
    kernel, options = kernel_of(module), options_of(module)
    if options.overlap is False:
        return
    # The last dot of each block, inner blocks first, since a loop that is expanded is copied.
    dots = list({dot.block: dot for dot in walk(kernel, Mma) if is_wgmma(dot)}.values())
    # Otherwise other blocks fill the tensor cores' idle time, and need the registers.
    if not consumer_role(kernel):
        dots = [dot for dot in dots if _is_alone_with_room(module, dot)]
    has_changed = False
    for dot in sorted(dots, key=lambda dot: -len(list(ancestors(dot)))):
        graph = Dependences(module, dot.block)
        scheduler = Scheduler(graph, threads_of(module, dot), options.gpu.per_cycle)
        schedule = scheduler.best(registers := _registers(module, dot, scheduler))
        if schedule.registers > registers and (role := role_of(dot)):
            set_attribute(role, CROWDED, True)
        if schedule is not scheduler.as_given and not fits_in_any_order(module, dot.block):
            remark(module, dot, "dot: left in its place, as shared memory has no room for more buffers at once")
            continue
        _describe(module, dot, scheduler, schedule)
        if schedule is not scheduler.as_given:
            expand(graph, schedule.steps)
            has_changed = True
    if has_changed:
        sweep(kernel)


def _is_alone_with_room(module: ir.Module, dot: Op) -> bool:
    root = module.operation
    is_alone = attribute(root, RESIDENT_BLOCKS, attribute(root, PLANNED_BLOCKS, 1)) == 1
    has_room = is_alone and attribute(root, SPARE_REGISTERS, 0) > 0
    if not has_room and isinstance(dot.parent, Loop) and len(walk(dot.parent, Mma)) > 1:
        remark(module, dot, "dot: left in its place, as the plan has no producer, and no registers to spare")
    return bool(has_room)


def _registers(module: ir.Module, dot: Op, scheduler: Scheduler) -> float:
    """How many the block's own tiles may take."""
    if not (role := role_of(dot)):
        spare = attribute(module.operation, SPARE_REGISTERS) / 2  # Half, since they are an estimate.
        return float(scheduler.as_given.registers + spare)
    kernel, owner = kernel_of(module), typed(dot.block.owner)
    place = {op: index for index, op in enumerate(walk(kernel))}
    formulas, outer = formulas_in(kernel), [owner, *ancestors(owner)]
    live_throughout = [
        value
        for value, op in owners_in(role.branch).items()
        if op != owner and place[op] < place[owner] and value not in formulas and not isinstance(op, Broadcast)
        if not (op in outer and value in op.results) and any(place[user] > place[owner] for user in users(value))
    ]
    others = REGISTERS_BESIDE_TILES + REGISTERS_OF_AN_ACCESS * len(walk(owner, ThreadAccess))
    return consumer_registers(kernel, role) - others - sum(map(scheduler.words, live_throughout))


def _describe(module: ir.Module, last: Op, scheduler: Scheduler, schedule: Schedule) -> None:
    order, nodes = [step.op for step in schedule.steps], scheduler.graph.nodes
    for dot in scheduler.tensor:
        if dot in schedule.delayed:
            remark(module, dot, "dot: overlapped with the next trip's arithmetic")
        elif schedule.trips > 1:
            remark(module, dot, "dot: started before the arithmetic of the trip before")
        elif not schedule.delayed and not set(nodes[: nodes.index(dot)]) <= set(order[: order.index(dot)]):
            remark(module, dot, "dot: started early, to run under other work")
    if scheduler.lacks_registers:
        remark(module, last, "dot: not started as early as it could be, as the registers cannot hold more results")
    elif len(scheduler.tensor) > 1 and schedule is scheduler.as_given:
        reason = "no other order is quicker" if scheduler.graph.may_mix_trips else "no producer runs two trips ahead"
        remark(module, last, f"dot: left in its place, as {reason}")
    if isinstance(loop := last.parent, Loop):
        busy = f"{schedule.tensor:,.0f} on the tensor cores and {schedule.arithmetic:,.0f} issuing arithmetic"
        remark(module, loop, f"loop: a warpgroup alone needs about {schedule.cycles:,.0f} cycles a trip, {busy}")
