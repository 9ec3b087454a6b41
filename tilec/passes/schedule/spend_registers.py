"""Lets a loop of plain loads have the registers to keep them all in flight.

    scf.for { tile.load; tile.load }  ->  scf.for { tile.load; tile.load }
                                          } attributes {tile.resident_blocks = 4, ...}

Left alone, `ptxas` aims for many blocks on a multiprocessor, and saves registers by starting each load only just before
its use. A trip then waits for memory once for each load. Told how many blocks the plan expects, it starts them
together, as far as that many leave it the registers. The plan only estimates registers, so the budget of such a loop,
and of a kernel with dots, is left open for `backend/register_budget.py` to settle. The loop's loads go first, and
the last is marked, so that a tighter budget is not met by starting some of them late. A kernel with no loop gets a
budget only if that makes room for one more block.
"""

from itertools import takewhile

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.plan.schedule import Step
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.gpu_ops import AnyMma, FromShared
from tilec.ir.hardware import BUDGET, LAST_TO_START, PLANNED_BLOCKS, RESIDENT_BLOCKS, consumer_role, is_wgmma
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Fold, Load
from tilec.ir.traverse import is_elementwise, walk
from tilec.ir.types import is_tile
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.expander import expand


@tile_pass
def spend_registers(module: ir.Module) -> None:
    """Have ptxas start the loads of a trip together."""
    kernel = kernel_of(module)
    is_settled = options_of(module).maxnreg is not None or attribute(module.operation, RESIDENT_BLOCKS, 0)
    if is_settled or consumer_role(kernel):
        return
    # A dot's loads are prefetched, but an operand that is converted first is read back, and waited for likewise.
    dots = walk(kernel, AnyMma)
    kind, loops = FromShared if dots else Load, [] if any(map(is_wgmma, dots)) else walk(kernel, Loop)
    if waits := any(is_tile(load.result) for loop in loops for load in walk(loop, kind)):
        # The model's count of the operand fragments of `mma.sync` is rough, and might leave such a loop too few.
        set_attribute(module.operation, RESIDENT_BLOCKS, 1 if dots else attribute(module.operation, PLANNED_BLOCKS, 1))
    if (waits or dots) and PLANNED_BLOCKS in module.operation.attributes:
        # A loop of loads pays for a much tighter budget by starting them later.
        set_attribute(module.operation, BUDGET, attribute(module.operation, BUDGET, "any" if dots else "near"))
    elif not loops and PLANNED_BLOCKS in module.operation.attributes:
        # Only other blocks keep memory busy while one computes.
        set_attribute(module.operation, BUDGET, "next")
    if attribute(module.operation, BUDGET) == "near":
        # A loop that reduces has its loads started a trip early, by `load-ahead`.
        for loop in [loop for loop in walk(kernel, For) if not walk(loop, Loop, Fold)]:
            _start_loads_first(module, loop)


def _start_loads_first(module: ir.Module, loop: For) -> None:
    """Only past arithmetic, since any further might take more registers than the plan has counted."""
    graph = Dependences(module, loop.body)
    opening = set(takewhile(lambda op: isinstance(op, Load) or is_elementwise(op), graph.nodes))
    if loads := [load for load in graph.independent_loads() if load in opening]:
        expand(graph, [Step(op, 0) for op in sorted(graph.nodes, key=lambda op: op not in loads)])
        set_attribute(loads[-1], LAST_TO_START, True)
