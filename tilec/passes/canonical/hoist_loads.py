"""Moves a load out of a loop whose trips would all read the same, if holding it costs the loop next to no registers.

    scf.for { %w = tile.load %at, %mask; tile.dot %x, %w }  ->  %w = tile.load %at, %mask & %runs
                                                                scf.for { tile.dot %x, %w }

That is so of a scalar, and of a dot's operand, which waits in shared memory.
"""

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.ir import builder
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Dot, GridDependency, Load, Permute
from tilec.ir.traverse import constant_of, is_defined_in, uses, walk
from tilec.ir.types import is_tile, shape_of, total_bytes
from tilec.ir.upstream import For
from tilec.passes.canonical.simplify import hoist_invariants
from tilec.passes.registry import tile_pass

_PARTS_OF_SHARED_MEMORY = 3
"""Operands that wait through a loop get one of them, since they can share bytes with none of its buffers."""


@tile_pass
def hoist_loads(module: ir.Module) -> None:
    """Load once, before a loop, the scalars and the operands of dots that it does not change."""
    memory, options, kept = Memory(module), options_of(module), set[Load]()
    room = options.shared_bytes // _PARTS_OF_SHARED_MEMORY
    for loop in reversed(walk(kernel_of(module), For)):
        while loads := [op for op in walk(loop, Load) if op not in kept and _may_leave(op, loop, memory)]:
            for load in loads:
                if (size := total_bytes(load.result) * is_tile(load.result)) > room:
                    remark(module, load, "load: repeated in each trip, as shared memory has no room to keep it")
                    kept.add(load)
                    continue
                remark(module, load, "load: done once, before its loop")
                room -= size
                load.move_before(loop)
                _mask_unless_it_runs(load, loop)
            hoist_invariants(loop)


def _may_leave(load: Load, loop: For, memory: Memory) -> bool:
    if load.parent != loop or load.volatile or any(is_defined_in(operand, loop) for operand in load.operands):
        return False
    is_free = not is_tile(load.result) or _is_only_multiplied(load.result)
    return is_free and not memory.clobberers(load, loop) and not walk(loop, GridDependency)


def _is_only_multiplied(tile: ir.Value) -> bool:
    return all(
        (isinstance(op, Dot) and index < 2) or (isinstance(op, Permute) and _is_only_multiplied(op.result))
        for op, index in uses(tile)
    )


def _mask_unless_it_runs(load: Load, loop: For) -> None:
    start, stop = constant_of(loop.start), constant_of(loop.stop)
    if start is None or stop is None or start >= stop:
        with builder.before(load):
            runs = builder.compare("slt", loop.start, loop.stop)
            load.mask = builder.arith("andi", load.mask, builder.splat(runs, shape_of(load.mask)))
