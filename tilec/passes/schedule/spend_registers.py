"""Lets a loop of plain loads have the registers to keep them all in flight.

    scf.for { tile.load; tile.load }  ->  scf.for { tile.load; tile.load }
                                          } attributes {tile.resident_blocks = 4, ...}

Left alone, `ptxas` aims for many blocks on a multiprocessor, and saves registers by starting each load only just before
its use. A trip then waits for memory once for each load. Told how many blocks the plan expects, it starts them
together, as far as that many leave it the registers. The plan only estimates registers, so the budget of such a loop,
and of a kernel with dots, is left open for `backend/register_budget.py` to settle.
"""

from mlir import ir

from tilec.ir.declare import attribute, set_attribute
from tilec.ir.gpu_ops import AnyMma, FromShared
from tilec.ir.hardware import BUDGET, PLANNED_BLOCKS, RESIDENT_BLOCKS, consumer_role, is_wgmma
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Load
from tilec.ir.traverse import walk
from tilec.ir.types import is_tile
from tilec.ir.upstream import Loop
from tilec.passes.registry import tile_pass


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
