"""Starts a loop's small loads one trip early, and carries them in registers.

    scf.for %k { %x = tile.load at(%k); use %x }  ->  %first = tile.load at(0)
                                                      scf.for %k iter_args(%x = %first) { tile.load at(%k + 1); use %x }

A dot or a reduction synchronises threads, and `ptxas` moves no load past that. Every trip would wait for memory.
"""

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import MOST_EARLY_REGISTERS, registers_for_early_loads, why_not_ahead
from tilec.analysis.shared_memory import scratch_bytes
from tilec.ir.cache import cached
from tilec.ir.declare import Op, Trait, attribute
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.hardware import (
    MOST_TRIPS,
    PLANNED_BLOCKS,
    PROGRAMS,
    SPARE_REGISTERS,
    blocks_per_program,
    loads_bytes_by_the_word,
    most_trips,
    threads_of,
)
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Fold, Load
from tilec.ir.rewrite import BackwardSlice, sweep
from tilec.ir.traverse import is_pure, ops_in, walk
from tilec.ir.types import bytes_of, is_pointer, is_tile, layout_of, total_bytes
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.expander import run_ahead


@tile_pass(needs=["assign-layouts"])
def load_ahead(module: ir.Module) -> None:
    """Load what the next trip needs while this one multiplies or reduces."""
    kernel, memory = kernel_of(module), cached(Memory, module)
    loops = [loop for loop in walk(kernel, For) if PROGRAMS not in loop.attributes and _synchronizes(loop)]
    if not (loops := [loop for loop in loops if most_trips(loop) not in (0, 1)]):
        return
    addressing = BackwardSlice(walk(kernel, Trait.FILLS_BUFFER)).ops
    chosen = {loop: _loads_of(module, memory, loop, addressing) for loop in loops}
    for loop, loads in chosen.items():
        for load in loads:
            remark(module, load, "load: started one trip early")
        if loads:
            run_ahead(loop, loads, 1, 0)
    if any(chosen.values()):
        sweep(kernel)


def _synchronizes(loop: For) -> bool:
    """Whether it is an innermost loop with a dot, or with a reduction or a scan that goes across threads."""
    folds = walk(loop, Fold)
    crosses = any(layout_of(op.tiles[0]).span(op.axis) > 1 for op in folds)
    return (crosses or bool(walk(loop, AnyMma))) and not walk(loop, Loop)


def _loads_of(module: ir.Module, memory: Memory, loop: For, addressing: set[Op]) -> list[Load]:
    """The loads that can start early: all or none, since one that stayed would stall the trip just as long."""
    plain = [op for op in ops_in(loop.body) if isinstance(op, Load) and op not in addressing]
    reasons = {load: _why_not_early(memory, load, loop) for load in plain}
    loads = [load for load in plain if not reasons[load]]
    most = registers_for_early_loads(threads_of(module, loop) // blocks_per_program(module), bool(walk(loop, AnyMma)))
    # Half, since the loads' addresses and masks come with them, and the spare registers are an estimate.
    most = max(most, min(attribute(module.operation, SPARE_REGISTERS, 0) // 2, MOST_EARLY_REGISTERS))
    if sum(_registers(op.result) for op in loads) > most:
        reasons |= dict.fromkeys(loads, "the registers cannot hold a second trip's loads")
    elif _others_keep_memory_busy(module, loop, loads):
        reasons |= dict.fromkeys(loads, "other blocks keep memory busy, and need the registers")
    for load in filter(reasons.get, plain):
        remark(module, load, f"load: not started early, as {reasons[load]}")
    return [load for load in loads if not reasons[load]]


def _others_keep_memory_busy(module: ir.Module, loop: For, loads: list[Load]) -> bool:
    """Programs that take a short share of a range are many. Others may be as few as the multiprocessors."""
    rates, blocks = options_of(module).gpu.per_cycle, attribute(module.operation, PLANNED_BLOCKS, 1)
    in_flight = blocks * sum(total_bytes(load.result) for load in loads)
    are_many = MOST_TRIPS in loop.attributes and blocks > 1 and not walk(loop, AnyMma)
    return are_many and bool(in_flight >= rates.load_latency * rates.dram_bytes)


def _why_not_early(memory: Memory, load: Load, loop: For) -> str | None:
    if (bytes_of(load.result) == 1 and not loads_bytes_by_the_word(load)) or is_pointer(load.result) or load.volatile:
        return "it is volatile, or of single bytes or pointers"  # A loop unpacks those bytes, and so would wait.
    if not _is_direct(load, loop):
        return "its address is loaded or carried"
    return why_not_ahead(memory, [load], loop)


def _registers(value: ir.Value) -> int:
    return -(-(len(layout_of(value).values) if is_tile(value) else 1) * bytes_of(value) // 4)


def _is_direct(load: Load, loop: For) -> bool:
    """Whether its operands follow from the trip's number by arithmetic alone."""
    needed, body = BackwardSlice(values=load.operands), loop.body
    if needed.values.intersection(loop.carried):
        return False
    return all(is_pure(op) and not scratch_bytes(op) for op in ops_in(body) if op in needed.ops)
