"""Unrolls a loop whose trips load too little to keep memory busy, and starts the loads of all those trips first.

    scf.for { load; step; store }  ->  scf.for { load; load; load; load; step; store; step; store; ... }

A recurrence over time is such a loop. `ptxas` cannot do this, since it does not know that the stores miss the loads.
"""

import math

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.occupancy import registers_for
from tilec.analysis.plan.schedule import Step
from tilec.analysis.plan.workload import instructions_of
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.hardware import (
    BUDGET,
    PLANNED_BLOCKS,
    PROGRAMS,
    SPARE_REGISTERS,
    blocks_per_program,
    most_trips,
    programs_per_block,
    threads_of,
)
from tilec.ir.module import kernel_of, options_of, remark, set_fact
from tilec.ir.ops import Load
from tilec.ir.rewrite import sweep
from tilec.ir.traverse import counts_trips, is_elementwise, walk
from tilec.ir.types import size_of, total_bytes
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.expander import expand_loops
from tilec.targets import THREAD_REGISTERS

_UNROLLINGS = 8, 4, 2
_MOST_OPS = 256
"""In the unrolled body. The time to compile grows with them."""


@tile_pass
def batch_loads(module: ir.Module) -> None:
    """Start the loads of several trips together."""
    kernel, options = kernel_of(module), options_of(module)
    if options.overlap is False or options.maxnreg or SPARE_REGISTERS not in module.operation.attributes:
        return
    schedules = []
    for loop in [loop for loop in walk(kernel, For) if walk(loop, Load) and not walk(loop, Loop, AnyMma)]:
        if PROGRAMS in loop.attributes or not counts_trips(loop):
            continue
        graph = Dependences(module, loop.body)
        loads = graph.independent_loads()
        if loads and graph.may_mix_trips and (count := _trips_at_once(module, loop, graph, loads)) > 1:
            remark(module, loop, f"loop: the loads of {count} trips start together")
            others = [op for op in graph.nodes if op not in loads]
            steps = [Step(op, trip) for ops in (loads, others) for trip in range(count) for op in ops]
            schedules.append((graph, steps))
    expand_loops(schedules)  # Last, since an edit drops the analyses of the whole kernel.
    if schedules and not walk(kernel, AnyMma):
        set_fact(module, BUDGET, "looser")  # With fewer registers, `ptxas` would start the loads one by one again.
    if schedules:
        sweep(kernel)


def _trips_at_once(module: ir.Module, loop: For, graph: Dependences, loads: list[Op]) -> int:
    """Enough for one program to cover the latency of memory, as far as the registers go.

    They may cost a quarter of the resident blocks, since each that stays has at least twice as much in flight.
    """
    rates, threads = options_of(module).gpu.per_cycle, threads_of(module, loop)
    sizes = [total_bytes(load.result) for load in loads]
    each_trip = sum(-(-size // (4 * threads)) for size in sizes)
    cluster = blocks_per_program(module)
    block, blocks = threads * programs_per_block(module) // cluster, attribute(module.operation, PLANNED_BLOCKS, 1)
    spare = attribute(module.operation, SPARE_REGISTERS)
    gained = min(registers_for(fewer := math.ceil(blocks * 3 / 4), block), THREAD_REGISTERS) - registers_for(
        blocks, block
    )
    arithmetic = (inner for op in graph.nodes for inner in (op, *walk(op)) if is_elementwise(inner))
    instructions = sum(instructions_of(op) * size_of(op.results[0]) / threads for op in arithmetic)
    limits = [
        rates.load_latency * rates.dram_bytes * cluster / sum(sizes),
        1 + (spare / 2 + max(gained, 0)) / each_trip,
        rates.load_latency / max(instructions * rates.issue_interval, 1),
        _MOST_OPS / sum(1 + len(walk(op)) for op in graph.nodes),
        most_trips(loop) or _UNROLLINGS[0],
    ]
    count = next((count for count in _UNROLLINGS if count <= min(limits)), 1)
    if count == 1 and min(limits[0], limits[2]) >= 2 > limits[1]:
        remark(module, loop, "loop: each trip waits for its loads, as the registers cannot hold a second trip's")
    if (count - 1) * each_trip > spare / 2:
        set_fact(module, PLANNED_BLOCKS, fewer)
        set_fact(module, SPARE_REGISTERS, 0)
    return count
