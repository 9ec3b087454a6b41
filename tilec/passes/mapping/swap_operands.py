"""Computes a loop's A·B as (Bᵀ·Aᵀ)ᵀ where only B passes through registers, since a dot takes only its A from there.

    %c = tile.dot %a, %b, %z  ->  %ct = tile.dot %bt, %at, %zt
                                  %c = tile.permute %ct {order = array<i64: 1, 0>}

Such a B is converted or scaled, as quantised weights are, or is tf32 that wgmma cannot transpose. Unswapped, it goes
back to shared memory on every trip, which takes two barriers. Transposing the accumulator moves no data.
"""

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.operands import (
    FEWEST_WGMMA_COLUMNS,
    comes_from_dot,
    is_computed_in_loop,
    is_loaded_in_loop,
    is_small,
    memory_axis,
)
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Dot, Permute
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import producer, walk
from tilec.ir.types import bytes_of, element_name, shape_of
from tilec.layout.tiling import wgmma_width
from tilec.options import Options
from tilec.passes.registry import tile_pass
from tilec.targets import WARPGROUP_WARPS

_ROWS_OF_A_WARP = 16


@tile_pass(needs=["split-batched-dots"])
def swap_operands(module: ir.Module) -> None:
    """Swap a dot's operands, so that the one computed in registers is A."""
    kernel, warps = kernel_of(module), options_of(module).num_warps
    dots = walk(kernel, Dot)
    if any(comes_from_dot(operand, dot.block) for dot in dots for operand in (dot.a, dot.b)):
        return  # In chained dots, each warp must keep the same rows from one dot to the next.
    if not (dots := [dot for dot in dots if _suits_tensor_cores_when_swapped(dot, warps)]):
        return
    facts = cached(Contiguity, module)
    for dot in [dot for dot in dots if _only_b_needs_registers(dot, facts, options_of(module))]:
        with builder.before(dot):
            a, b, accumulator = map(_transposed, dot.operands)
            replace(dot, [_transposed(Dot(b, a, accumulator, accumulator.type, dot.precision).result)])
        remark(module, dot, "dot: operands swapped, so that B need not go back to shared memory")
    sweep(kernel)


def _transposed(tile: ir.Value) -> ir.Value:
    permute = producer(tile, Permute)
    return permute.source if permute else builder.permute(tile, (1, 0))


def _suits_tensor_cores_when_swapped(dot: Dot, warps: int) -> bool:
    (m, n), b = shape_of(dot.result), dot.b
    if element_name(b) == "f64" or (element_name(b) == "f32" and dot.precision != "tf32"):
        return False
    return n % (_ROWS_OF_A_WARP * warps) == 0 and wgmma_width(m) is not None and is_small(b, warps)


def _only_b_needs_registers(dot: Dot, facts: Contiguity, options: Options) -> bool:
    a, b = dot.a, dot.b
    if not is_loaded_in_loop(dot, a) or (bytes_of(a) != 2 and memory_axis(a, facts) != 1):
        return False
    if is_computed_in_loop(dot, b):  # A register holds neighbours along k, which must be read together.
        return memory_axis(b, facts) == 0
    has_wgmma = options.gpu.has_wgmma and options.num_warps % WARPGROUP_WARPS == 0
    is_transposed = is_loaded_in_loop(dot, b) and bytes_of(b) == 4 and memory_axis(b, facts) == 1
    return is_transposed and has_wgmma and shape_of(a)[0] >= FEWEST_WGMMA_COLUMNS
