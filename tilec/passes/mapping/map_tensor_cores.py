"""Chooses wgmma, `mma.sync` or FMA for each dot, tiles it over the warps, and puts its operands in shared memory.

    %c = tile.dot %a, %b, %z  ->  %0 = tile.to_shared %a : memref<128x64xf16, #shared0>
                                  %1 = tile.to_shared %b : memref<64x128xf16, #shared0>
                                  %c = tile.mma %0, %1, %z {grid = array<i64: 2, 1>, unit = "wgmma"}

A stays in registers when it comes from another dot, as attention's weights do, or when every trip of a loop must
convert, scale or transpose it. It also does when shared memory has no room for both operands. Operands that fit
only as narrow as they were loaded wait in registers, and pass through shared memory a part of k at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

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
from tilec.analysis.room import RESERVED_BYTES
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
    is_tile,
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

_DEEPEST_INSTRUCTION = 32
"""The most of k that one tensor-core instruction takes. Parts of k keep to whole instructions."""


@tile_pass(needs=["pad-tiles"], ensures=none_left(Dot))
def map_tensor_cores(module: ir.Module) -> None:
    """Turn each dot into a `tile.mma` on the best unit that takes it."""
    kernel, options = kernel_of(module), options_of(module)
    for dot in walk(kernel, Dot):
        if (depth := _depth_that_fits(module, dot)) < shape_of(dot.a)[1]:
            remark(module, dot, f"dot: taken {depth} of k at a time, as shared memory has no room for it once widened")
            with builder.before(dot):
                replace(dot, [_in_rounds(dot, depth)])
            erase(dot)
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


def _depth_that_fits(module: ir.Module, dot: Dot) -> int:
    """All of k, unless the operands fit in shared memory as they are loaded, and not as they are multiplied."""
    depth, room = shape_of(dot.a)[1], (options := options_of(module)).shared_bytes
    unit = tile_over(form_of(dot, None, False), options.num_warps, options.gpu)[0].unit
    operands = _distinct_tiles(dot.a, dot.b) if unit == FMA else [dot.b]
    axes = (memory_axis(operand, cached(Contiguity, module)) for operand in (dot.a, dot.b))
    width = 2 if _takes_fp8_as_fp16(dot, unit, axes, options) else bytes_of(dot.b)
    needed = sum(map(size_of, operands)) * width
    if dot.batches > 1 or needed <= room or sum(size_of(x) * _loaded_width(x) for x in operands) > room:
        return depth
    # Each round has a window of its own on each operand, even where one is the other's transpose.
    per_k = sum(map(size_of, (dot.a, dot.b) if unit == FMA else operands)) * width // depth
    least = math.gcd(depth, _DEEPEST_INSTRUCTION)
    fitting = (part for part in range(least, depth, least) if part * per_k <= room - RESERVED_BYTES)
    return max((part for part in fitting if depth % part == 0), default=depth)


def _takes_fp8_as_fp16(dot: Dot, unit: str, axes: Iterable[int | None], options: Options) -> bool:
    """Every fp8 value is an fp16 value. Some GPUs have no fp8 instruction, and `ldmatrix` cannot transpose bytes."""
    if unit != MMA_SYNC or not element_name(dot.a).startswith("f8"):
        return False
    return not (element_name(dot.a) == element_name(dot.b) in options.gpu.mma_sync_operands and list(axes) == [1, 0])


def _loaded_width(tile: ir.Value) -> int:
    """The bytes of an element, in the narrowest of the loads that it is computed from."""
    loads = (op.result for op in BackwardSlice(values=[tile]).ops if isinstance(op, Load) and is_tile(op.result))
    return min(map(bytes_of, (tile, *loads)))


def _in_rounds(dot: Dot, depth: int) -> ir.Value:
    total, depths = dot.accumulator, dot.depths
    for start in range(depths.start // depth * depth, depths.stop, depth):
        a, b = builder.window(dot.a, 1, start, depth), builder.window(dot.b, 0, start, depth)
        part = max(depths.start - start, 0), min(depths.stop - start, depth)
        total = dot.like(a, b, total, k_range=() if part == (0, depth) else part)
    return total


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


def _distinct_tiles(*operands: ir.Value) -> list[ir.Value]:
    """A tile and its transpose share one buffer."""
    return list({permute.source if (permute := producer(tile, Permute)) else tile for tile in operands})


def _map(
    module: ir.Module, options: Options, dot: Dot, axes: list[int | None], is_chained: bool, keep_rows: bool, room: int
) -> None:
    a, b, accumulator = dot.operands
    tiling, refusal = tile_over(form_of(dot, axes[0], keep_rows), warps := options.num_warps, options.gpu)
    unit, grid = tiling.unit, tiling.grid
    if _takes_fp8_as_fp16(dot, unit, axes, options):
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
    if not in_registers and unit != FMA and room < sum(map(total_bytes, _distinct_tiles(a, b))):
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
