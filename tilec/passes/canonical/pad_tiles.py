"""Pads extents that the tensor cores do not take, or that threads cannot share evenly. No result changes.

    %x = tile.load %at, %mask, %other : tensor<931xf32>  ->  %real = arith.cmpi slt, %index, %c931
                                                             %both = arith.andi %mask, %real
                                                             %x = tile.load %at, %both, %other : tensor<1024xf32>

An extent is padded alike wherever it occurs, so elementwise ops and control flow only change their types. The padding
holds arbitrary values: accesses are masked there, and reductions and dots first fill it with their identity.
"""

import math
from collections import defaultdict

from mlir import ir

from tilec.analysis.combiners import combiner_of, identity_of
from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.declare import Op, Trait
from tilec.ir.locations import source_location
from tilec.ir.module import add_function, kernel_of
from tilec.ir.ops import (
    Access,
    Assert,
    Concat,
    Dot,
    Fold,
    Gather,
    Hint,
    Histogram,
    InlinePtx,
    Load,
    Permute,
    Print,
    Product,
    Reduce,
    Reshape,
    Scan,
    Slice,
)
from tilec.ir.rewrite import clone, erase, replace, set_type, sweep
from tilec.ir.traverse import constant_of, ops_in, producer, terminator, values_in, walk
from tilec.ir.types import bytes_of, element_of, is_tile, named, shape_of, tile_type
from tilec.ir.upstream import Return
from tilec.layout.registers import placed, power_of_two_part, row_major_strides
from tilec.passes.registry import Invariant, tile_pass

# Threads come in powers of two, so an extent's odd factor multiplies what each thread holds.
_LARGEST_ODD_FACTOR = 7
_WIDEST_WGMMA = 256
_SMALLEST_DOT = 16


def _multiples(dot: Product) -> list[tuple[int, int]]:
    """The dot's m, n and k, each with what it must be a multiple of."""
    (m, k), n, width = shape_of(dot.a), shape_of(dot.result)[1], bytes_of(dot.a)
    return [(m, 16), (n, 16 if width == 1 else 8), (k, max(32 // width, 8))]


def _unpadded_dot(module: ir.Module) -> Op | None:
    return next((dot for dot in walk(kernel_of(module), Dot) if any(n % unit for n, unit in _multiples(dot))), None)


@tile_pass(needs=["split-batched-dots"], ensures=Invariant("dots whose extents the tensor cores take", _unpadded_dot))
def pad_tiles(module: ir.Module) -> None:
    """Pad tiles to extents that threads and tensor cores can take."""
    kernel = kernel_of(module)
    # Padded only at the dot: 1, which broadcasts, and short extents that would inflate a tile of rank 3 or more.
    batched = {extent for value in values_in(kernel) if len(shape_of(value)) > 2 for extent in shape_of(value)}
    local = {1} | {extent for extent in batched if extent < _SMALLEST_DOT // 2}
    widened = [_widen_at_dot(dot, local) for dot in walk(kernel, Dot)]
    if any(widened):
        sweep(kernel)
    multiples: dict[int, int] = defaultdict(lambda: 1)
    for dot in walk(kernel, Product):
        for extent, multiple in _multiples(dot):
            multiples[extent] = max(multiples[extent], multiple)
    shapes = {value: shape_of(value) for value in values_in(kernel) if is_tile(value)}
    padded = {extent: _padded(extent, multiples[extent]) for shape in shapes.values() for extent in shape}
    if all(extent == new for extent, new in padded.items()):
        return
    changed = {value: shape for value, shape in shapes.items() if any(padded[extent] != extent for extent in shape)}
    affected = [op for op in walk(kernel) if any(value in changed for value in (*op.operands, *op.results))]
    for op in (op for op in affected if op.has(Trait.EXPLICIT)):
        shape = next(changed[value] for value in (*op.operands, *op.results) if value in changed)
        message = (
            f"threads cannot share a tile of {list(shape)} evenly; make it {[padded[n] for n in shape]}, and mask it"
        )
        raise CompilationError(message, source_location(op))
    true_shapes = {op: [shape_of(value) for value in (*op.operands, *op.results)] for op in affected}
    for value, shape in changed.items():
        set_type(value, tile_type([padded[extent] for extent in shape], element_of(value)))
    for op in affected:
        with builder.before(op):
            _ignore_padding(module, op, true_shapes[op])
    sweep(kernel)


def _padded(extent: int, multiple: int) -> int:
    extent = -(-extent // multiple) * multiple
    if multiple > 1 and extent <= _WIDEST_WGMMA:
        return extent
    while extent // power_of_two_part(extent) > _LARGEST_ODD_FACTOR:
        extent += power_of_two_part(extent)
    return extent


def _widen_at_dot(dot: Dot, extents: set[int]) -> bool:
    """Pads these extents for one dot only, and cuts its result back."""
    (m, k), n = shape_of(dot.a), shape_of(dot.result)[1]
    if not extents & {m, n, k}:
        return False

    def widened(tile: ir.Value) -> ir.Value:
        for axis, extent in enumerate(shape_of(tile)):
            shape = placed(shape_of(tile), axis, _SMALLEST_DOT)
            if extent == 1:
                tile = builder.broadcast(tile, shape)
            elif extent in extents:
                tile = builder.gather(tile, builder.coordinates(shape, axis), axis)
        return tile

    with builder.before(dot):
        a, b, c = map(widened, dot.operands)
        a, b = _filled(a, 1, k, 0), _filled(b, 0, k, 0)
        product = dot.like(a, b, c)
        replace(dot, [builder.window(builder.window(product, 0, 0, m), 1, 0, n)])
    return True


def _is_inside(tile: ir.Value, axis: int, extent: int) -> ir.Value:
    return builder.compare("slt", builder.coordinates(shape_of(tile), axis), extent)


def _all_inside(tile: ir.Value, true_shape: tuple[int, ...]) -> ir.Value:
    inside = builder.constant(1, tile_type(shape_of(tile), named("i1")))
    for axis, extent in enumerate(true_shape):
        if extent != shape_of(tile)[axis]:
            inside = builder.arith("andi", inside, _is_inside(tile, axis, extent))
    return inside


def _filled(tile: ir.Value, axis: int, extent: int, fill: float) -> ir.Value:
    return tile if shape_of(tile)[axis] == extent else builder.select(_is_inside(tile, axis, extent), tile, fill)


def _is_zero_in_padding(tile: ir.Value) -> bool:
    if permute := producer(tile, Permute):
        return _is_zero_in_padding(permute.source)
    load = producer(tile, Load)
    return load is not None and constant_of(load.other) == 0


def _ignore_padding(module: ir.Module, op: Op, true_shapes: list[tuple[int, ...]]) -> None:
    true_shape = true_shapes[0]
    if isinstance(op, Access):
        op.mask = builder.arith("andi", op.mask, _all_inside(op.mask, true_shape))
    elif isinstance(op, Assert):
        op.condition = builder.select(_all_inside(op.condition, true_shape), op.condition, 1)
    elif isinstance(op, Print):
        for index, shape in enumerate(true_shapes):
            for axis, extent in enumerate(shape):
                op.set_operand(index, builder.window(op.values[index], axis, 0, extent))
    elif isinstance(op, InlinePtx) and (not op.pure or "[" in op.text):
        # It may touch memory and has no mask, so the padding repeats the last real element, which is safe to use.
        for index in range(len(op.inputs)):
            for axis, extent in enumerate(true_shape):
                if extent != (shape := shape_of(op.inputs[index]))[axis]:
                    last = builder.arith("minsi", builder.coordinates(shape, axis), extent - 1)
                    op.set_operand(index, builder.gather(op.inputs[index], last, axis))
    elif isinstance(op, Hint):
        replace(op, [op.source])
    elif isinstance(op, Dot):
        op.a = op.a if _is_zero_in_padding(op.a) else _filled(op.a, 1, true_shape[1], 0)
        op.b = op.b if _is_zero_in_padding(op.b) else _filled(op.b, 0, true_shape[1], 0)
    elif isinstance(op, Reduce) or (isinstance(op, Scan) and op.reverse):
        _skip_padding(module, op, true_shape[op.axis])
    elif isinstance(op, Histogram):
        op.source = _filled(op.source, 0, true_shape[0], -1)
    elif isinstance(op, Gather):
        op.index = builder.arith("minsi", op.index, true_shape[op.axis] - 1)
    elif isinstance(op, Reshape):
        _remap_reshape(op, true_shape, true_shapes[1])
    elif isinstance(op, Slice | Concat):
        _remap_slice_or_concat(op, true_shapes)


def _remap_reshape(op: Reshape, before: tuple[int, ...], after: tuple[int, ...]) -> None:
    source, shape = op.source, shape_of(op.result)

    def groups(true: tuple[int, ...], padded: tuple[int, ...]) -> list[tuple[int, int, int]]:
        """Each padded axis, with how many elements one step along it spans."""
        return [entry for entry in zip(true, padded, row_major_strides(true), strict=True) if entry[0] != entry[1]]

    if groups(before, shape_of(source)) == groups(after, shape):
        return
    flat = builder.constant(0, tile_type(shape, named("i32")))
    for axis, stride in enumerate(row_major_strides(after)):
        flat = builder.arith("addi", flat, builder.arith("muli", builder.coordinates(shape, axis), stride))
    index = builder.constant(0, flat.type)
    for extent, stride, padded in zip(
        before, row_major_strides(before), row_major_strides(shape_of(source)), strict=True
    ):
        position = builder.arith("remui", builder.arith("divui", flat, stride), extent)
        index = builder.arith("addi", index, builder.arith("muli", position, padded))
    rows = [builder.reshape(tile, [math.prod(shape_of(tile))]) for tile in (source, index)]
    replace(op, [builder.reshape(builder.gather(rows[0], rows[1], 0), shape)])


def _remap_slice_or_concat(op: Slice | Concat, true_shapes: list[tuple[int, ...]]) -> None:
    axis = op.axis
    if all(shape[axis] == shape_of(v)[axis] for shape, v in zip(true_shapes, (*op.operands, op.result), strict=True)):
        return
    position = builder.coordinates(shape_of(op.result), axis)
    if isinstance(op, Slice):
        index = builder.arith("addi", builder.arith("muli", position, op.step), op.start)
        replace(op, [builder.gather(op.source, index, axis)])
    else:
        first = builder.gather(op.first, position, axis)
        second = builder.gather(op.second, builder.arith("subi", position, true_shapes[0][axis]), axis)
        replace(op, [builder.select(builder.compare("slt", position, true_shapes[0][axis]), first, second)])


def _skip_padding(module: ir.Module, op: Fold, extent: int) -> None:
    axis, combiner = op.axis, combiner_of(module, op)
    if shape_of(op.tiles[0])[axis] == extent:
        return
    if (identity := identity_of(combiner)) is not None:
        op.set_operand(0, _filled(op.tiles[0], axis, extent, identity))
        return
    name = f"{op.combiner}.flagged"
    if name not in ir.SymbolTable(module.operation):
        _add_flagged_combiner(module, name, combiner)
    flags = _is_inside(op.tiles[0], axis, extent)
    types = [*(result.type for result in op.results), tile_type(shape_of(op.results[0]), named("i1"))]
    direction = {"reverse": True} if isinstance(op, Scan) else {}
    flagged = builder.create(op.name, [*op.operands, flags], types, axis=axis, combiner=name, **direction)
    replace(op, list(flagged.results)[:-1])
    erase(op)


def _add_flagged_combiner(module: ir.Module, name: str, combiner: ir.Block) -> None:
    """For a combiner with no known identity: each operand gains a flag that is false in the padding."""
    count = len(combiner.arguments) // 2
    types = [*(argument.type for argument in list(combiner.arguments)[:count]), named("i1")]
    body = add_function(module, name, types * 2, types).body
    (*left, has_left), (*right, has_right) = list(body.arguments)[: count + 1], list(body.arguments)[count + 1 :]
    mapping = dict(zip(combiner.arguments, left + right, strict=True))
    with ir.InsertionPoint(body):
        for op in ops_in(combiner)[:-1]:
            clone(op, mapping)
        choices = zip(left, right, (mapping[value] for value in terminator(combiner).operands), strict=True)
        chosen = [builder.select(has_left, builder.select(has_right, both, a), b) for a, b, both in choices]
        builder.create(Return.name, [*chosen, builder.arith("ori", has_left, has_right)])
