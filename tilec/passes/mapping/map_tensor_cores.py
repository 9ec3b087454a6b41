"""Chooses wgmma, `mma.sync` or FMA for each dot, tiles it over the warps, and puts its operands in shared memory.

    %c = tile.dot %a, %b, %z  ->  %0 = tile.to_shared %a : memref<128x64xf16, #shared0>
                                  %1 = tile.to_shared %b : memref<64x128xf16, #shared0>
                                  %c = tile.mma %0, %1, %z {grid = array<i64: 2, 1>, unit = "wgmma"}

A stays in registers when it comes from another dot, as attention's weights do, or when every trip of a loop must
convert, scale or transpose it. It also does when shared memory has no room for both operands.
"""

import dataclasses
import functools

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.dot_tiling import form_of, tile_over
from tilec.analysis.operands import (
    comes_from_dot,
    is_computed_in_loop,
    is_small,
    is_transposed_in_loop,
    memory_axis,
)
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import Mma, ToShared, Transposed
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import TF32_BITS, Dot, Load, Permute
from tilec.ir.rewrite import BackwardSlice, after_definition, erase, replace, sweep
from tilec.ir.traverse import constant_of, owner_of, producer, walk
from tilec.ir.types import (
    buffer_type,
    bytes_of,
    element_name,
    element_of,
    named,
    shape_of,
    size_of,
    total_bytes,
    with_element,
)
from tilec.layout.shared import SharedLayout
from tilec.layout.tiling import FMA, MMA_SYNC, WGMMA
from tilec.options import Options
from tilec.passes.invariants import none_left
from tilec.passes.registry import tile_pass


@tile_pass(needs=["pad-tiles"], ensures=none_left(Dot))
def map_tensor_cores(module: ir.Module) -> None:
    """Turn each dot into a `tile.mma` on the best unit that takes it."""
    kernel, options = kernel_of(module), options_of(module)
    thirds: set[Op] = set()
    for dot in walk(kernel, Dot):
        if (
            dot.precision == "tf32x3"
            and tile_over(form_of(dot, None, False), options.num_warps, options.gpu)[0].unit == WGMMA
        ):
            with builder.before(dot):
                thirds.update(map(owner_of, products := _in_three_parts(dot)))
            replace(dot, products[-1:])
            erase(dot)
    dots = walk(kernel, Dot)
    if not dots:
        return
    facts = cached(Contiguity, module)
    chained = {dot for dot in dots if comes_from_dot(dot.a, dot.block)}
    axes = {dot: [memory_axis(operand, facts) for operand in (dot.a, dot.b)] for dot in dots}
    for dot in dots:
        with builder.before(dot):
            room = options.shared_bytes // (2 if dot in thirds else 1)  # Each operand has a high and a low part.
            _map(module, options, dot, axes[dot], dot in chained, keep_rows=bool(chained), room=room)
    sweep(kernel)


def _in_three_parts(dot: Dot) -> list[ir.Value]:
    """wgmma reads whole tiles from shared memory, so they are split first. `mma.sync` splits its own fragments."""

    def high(tile: ir.Value) -> ir.Value:
        bits = builder.arith("andi", builder.cast_to("bitcast", tile, named("i32")), TF32_BITS)
        return builder.cast_to("bitcast", bits, named("f32"))

    a, b, multiply = high(dot.a), high(dot.b), functools.partial(dot.like, precision="tf32")
    first = multiply(a, builder.arith("subf", dot.b, b), builder.constant(0, dot.result.type))
    correction = multiply(builder.arith("subf", dot.a, a), b, first)
    finite = builder.select(builder.compare("oeq", correction, correction), correction, 0)
    return [first, correction, multiply(a, b, builder.arith("addf", dot.accumulator, finite))]


def _to_shared(tile: ir.Value, axis: int) -> ir.Value:
    shape, width = shape_of(tile), bytes_of(tile)
    layout = SharedLayout.widest(shape, width, axis if SharedLayout.can_hold(shape, width, axis) else 1 - axis)
    # Where the tile is made, so that one from outside a loop is stored once.
    with after_definition(tile):
        if permute := producer(tile, Permute):
            source = _to_shared(permute.source, 1 - layout.contiguous_axis)
            return Transposed(source, buffer_type(element_of(tile), layout)).result
        return ToShared(tile, buffer_type(element_of(tile), layout)).result


def _k_run(decoded: ir.Value) -> int:
    """Four if it comes from a matrix of bytes, so that a thread can read whole words. Nibbles gain nothing by it."""
    loads = [op for op in BackwardSlice(values=[decoded]).ops if isinstance(op, Load)]
    has_bytes = any(bytes_of(load.result) == 1 and size_of(load.result) == size_of(decoded) for load in loads)
    return 4 * (has_bytes and shape_of(decoded)[1] % 16 == 0)


def _buffer_bytes(*operands: ir.Value) -> int:
    """A tile and its transpose share one buffer."""
    tiles = {permute.source if (permute := producer(tile, Permute)) else tile for tile in operands}
    return sum(map(total_bytes, tiles))


def _map(
    module: ir.Module, options: Options, dot: Dot, axes: list[int | None], is_chained: bool, keep_rows: bool, room: int
) -> None:
    a, b, accumulator = dot.operands
    tiling, refusal = tile_over(form_of(dot, axes[0], keep_rows), warps := options.num_warps, options.gpu)
    unit, grid = tiling.unit, tiling.grid
    # Every fp8 value is an fp16 value. Some GPUs have no fp8 instruction, and `ldmatrix` cannot transpose bytes.
    is_native = element_name(a) == element_name(b) in options.gpu.mma_sync_operands and axes == [1, 0]
    if unit == MMA_SYNC and element_name(a).startswith("f8") and not is_native:
        a, b = (builder.cast_to("extf", factor, named("f16")) for factor in (a, b))
    # Only 16-bit operands can be transposed on their way out of shared memory.
    must_follow_k = unit == WGMMA and bytes_of(a) != 2
    a_axis = 1 if must_follow_k or axes[0] is None else axes[0]
    b_axis = 0 if must_follow_k else 1 if axes[1] is None else axes[1]
    if dot.batches > 1:  # Each batch must be whole rows of the buffer.
        b_axis = int(shape_of(b)[1] == shape_of(accumulator)[1])
    is_transposed = must_follow_k and is_transposed_in_loop(dot, axes[0])
    needs_work = is_transposed or (is_computed_in_loop(dot, a) and axes[0] == 1)
    in_registers = (is_chained or (needs_work and is_small(a, warps))) and grid[1] == 1 and unit != FMA
    if not in_registers and unit != FMA and _buffer_bytes(b) <= room < _buffer_bytes(a, b):
        remark(module, dot, "dot: shared memory has no room for both operands")
        in_registers = True
    left, right = a if in_registers else _to_shared(a, a_axis), _to_shared(b, b_axis)
    if is_half := element_name(accumulator) == "f16":
        zero = builder.constant(0, with_element(accumulator, named("f32")))
        accumulator = zero if constant_of(accumulator) == 0 else builder.cast_to("extf", accumulator, named("f32"))
    is_reordered = in_registers and not is_chained and unit == MMA_SYNC and bytes_of(a) == 2 and axes == [1, 0]
    k_run = _k_run(a) if is_reordered else 0
    settings = unit, grid, dot.precision == "tf32x3", k_run
    product = Mma(left, right, accumulator, accumulator.type, *settings, **dot.parts).result
    replace(dot, [builder.cast_to("truncf", product, named("f16")) if is_half else product])

    tiling = dataclasses.replace(tiling, element=element_name(a))
    shape = "" if unit == FMA else " m{}n{}k{}".format(*tiling.atom.shape)
    details = [f"dot: {unit}{shape}", *["A from registers"] * in_registers]
    if tiling.accumulator.is_replicated:
        details.append("some warps repeat others' work, as the tile is too small for num_warps")
    remark(module, dot, ", ".join(details) + (f"; {refusal}" if refusal else ""))
