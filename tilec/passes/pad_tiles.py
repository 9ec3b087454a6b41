"""Pads extents that the tensor cores do not take, or that threads cannot share evenly. No result changes.

An extent is padded alike wherever it occurs, so elementwise ops and control flow only change their types. What lies
in the padding is arbitrary: accesses are masked there, and reductions and dots first fill it with what has no effect.
"""

import math
from collections import defaultdict

from mlir import ir

from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import EXPLICIT_OPS
from tilec.ir.locations import source_location
from tilec.ir.module import add_function, kernel_of
from tilec.ir.rewrite import clone, erase, replace, sweep
from tilec.ir.traverse import body_of, constant_of, ops_in, producer, terminator, values_in, walk
from tilec.ir.types import bytes_of, element_of, is_tile, named, shape_of, tile_type
from tilec.layout.registers import placed, power_of_two_part, row_major_strides
from tilec.passes.analysis.combiners import combiner_of, identity_of
from tilec.passes.registry import tile_pass

# An odd factor goes into each thread's own elements, so it must be small.
_LARGEST_ODD_FACTOR = 7
_WIDEST_WGMMA = 256
_SMALLEST_DOT = 16


@tile_pass
def pad_tiles(module: ir.Module) -> None:
    """Pad awkward extents, invisibly."""
    kernel = kernel_of(module)
    # An extent of 1 broadcasts, and a short one would multiply the size of every batch of matrices that has it.
    batched = {extent for value in values_in(kernel) if len(shape_of(value)) > 2 for extent in shape_of(value)}
    local = {1} | {extent for extent in batched if extent < _SMALLEST_DOT // 2}
    widened = [_widen_at_dot(dot, local) for dot in walk(kernel, "tile.dot")]
    if any(widened):
        sweep(kernel)
    multiples: dict[int, int] = defaultdict(lambda: 1)
    for dot in walk(kernel, "tile.dot", "tile.mma"):
        (m, k), n = shape_of(dot.operands[0]), shape_of(dot.result)[1]
        width = bytes_of(dot.operands[0])
        for extent, multiple in ((m, 16), (n, 16 if width == 1 else 8), (k, max(32 // width, 8))):
            multiples[extent] = max(multiples[extent], multiple)
    shapes = {value: shape_of(value) for value in values_in(kernel) if is_tile(value)}
    padded = {extent: _padded(extent, multiples[extent]) for shape in shapes.values() for extent in shape}
    if all(extent == new for extent, new in padded.items()):
        return
    changed = {value: shape for value, shape in shapes.items() if any(padded[extent] != extent for extent in shape)}
    affected = [op for op in walk(kernel) if any(value in changed for value in (*op.operands, *op.results))]
    for op in (op for op in affected if op.name in EXPLICIT_OPS):
        shape = next(changed[value] for value in (*op.operands, *op.results) if value in changed)
        message = (
            f"threads cannot share a tile of {list(shape)} evenly; make it {[padded[n] for n in shape]}, and mask it"
        )
        raise CompilationError(message, source_location(op))
    true_shapes = {op: [shape_of(value) for value in (*op.operands, *op.results)] for op in affected}
    for value, shape in changed.items():
        value.set_type(tile_type([padded[extent] for extent in shape], element_of(value)))
    for op in affected:
        with builder.before(op):
            _mend(module, op, true_shapes[op])
    sweep(kernel)


def _padded(extent: int, multiple: int) -> int:
    extent = -(-extent // multiple) * multiple
    if multiple > 1 and extent <= _WIDEST_WGMMA:
        return extent
    while extent // power_of_two_part(extent) > _LARGEST_ODD_FACTOR:
        extent += power_of_two_part(extent)
    return extent


def _widen_at_dot(dot: ir.Operation, extents: set[int]) -> bool:
    """Pads these extents for one dot only, and cuts its result back."""
    (m, k), n = shape_of(dot.operands[0]), shape_of(dot.result)[1]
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
        product = builder.value("tile.dot", [a, b, c], c.type, precision=attribute(dot, "precision"))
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
    if permute := producer(tile, "tile.permute"):
        return _is_zero_in_padding(permute.operands[0])
    load = producer(tile, "tile.load")
    return load is not None and constant_of(load.operands[2]) == 0


def _mend(module: ir.Module, op: ir.Operation, true_shapes: list[tuple[int, ...]]) -> None:
    name, true_shape = op.name.removeprefix("tile."), true_shapes[0]
    if name in ("load", "store", "atomic", "atomic_cas"):
        op.operands[1] = builder.arith("andi", op.operands[1], _all_inside(op.operands[1], true_shape))
    elif name == "assert":
        op.operands[0] = builder.select(_all_inside(op.operands[0], true_shape), op.operands[0], 1)
    elif name == "print":
        for index, shape in enumerate(true_shapes):
            for axis, extent in enumerate(shape):
                op.operands[index] = builder.window(op.operands[index], axis, 0, extent)
    elif name == "inline_ptx" and (not attribute(op, "pure") or "[" in attribute(op, "text")):
        # It may touch memory, and has no mask. So the padding repeats the last element, as a replicated layout may.
        for index in range(len(op.operands)):
            for axis, extent in enumerate(true_shape):
                if extent != (shape := shape_of(op.operands[index]))[axis]:
                    last = builder.arith("minsi", builder.coordinates(shape, axis), extent - 1)
                    op.operands[index] = builder.gather(op.operands[index], last, axis)
    elif name == "hint":
        replace(op, [op.operands[0]])
    elif name == "dot":
        for index, axis in ((0, 1), (1, 0)):
            if not _is_zero_in_padding(op.operands[index]):
                op.operands[index] = _filled(op.operands[index], axis, true_shape[1], 0)
    elif name == "reduce" or (name == "scan" and attribute(op, "reverse")):
        _skip_padding(module, op, true_shape[attribute(op, "axis")])
    elif name == "histogram":
        op.operands[0] = _filled(op.operands[0], 0, true_shape[0], -1)
    elif name == "gather":
        op.operands[1] = builder.arith("minsi", op.operands[1], true_shape[attribute(op, "axis")] - 1)
    elif name == "reshape":
        _mend_reshape(op, true_shape, true_shapes[1])
    elif name in ("slice", "concat"):
        _mend_cut(op, true_shapes)


def _mend_reshape(op: ir.Operation, before: tuple[int, ...], after: tuple[int, ...]) -> None:
    source, shape = op.operands[0], shape_of(op.result)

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


def _mend_cut(op: ir.Operation, true_shapes: list[tuple[int, ...]]) -> None:
    axis = attribute(op, "axis")
    if all(shape[axis] == shape_of(v)[axis] for shape, v in zip(true_shapes, (*op.operands, op.result), strict=True)):
        return
    position = builder.coordinates(shape_of(op.result), axis)
    if op.name == "tile.slice":
        index = builder.arith("addi", builder.arith("muli", position, attribute(op, "step")), attribute(op, "start"))
        replace(op, [builder.gather(op.operands[0], index, axis)])
    else:
        first = builder.gather(op.operands[0], position, axis)
        second = builder.gather(op.operands[1], builder.arith("subi", position, true_shapes[0][axis]), axis)
        replace(op, [builder.select(builder.compare("slt", position, true_shapes[0][axis]), first, second)])


def _skip_padding(module: ir.Module, op: ir.Operation, extent: int) -> None:
    axis, combiner = attribute(op, "axis"), combiner_of(module, op)
    if shape_of(op.operands[0])[axis] == extent:
        return
    if (identity := identity_of(combiner)) is not None:
        op.operands[0] = _filled(op.operands[0], axis, extent, identity)
        return
    name = f"{attribute(op, 'combiner')}.flagged"
    if name not in ir.SymbolTable(module.operation):
        _add_flagged_combiner(module, name, combiner)
    flags = _is_inside(op.operands[0], axis, extent)
    types = [*(result.type for result in op.results), tile_type(shape_of(op.results[0]), named("i1"))]
    direction = {"reverse": True} if op.name == "tile.scan" else {}
    symbol = ir.FlatSymbolRefAttr.get(name)
    flagged = builder.create(op.name, [*op.operands, flags], types, axis=axis, combiner=symbol, **direction)
    replace(op, list(flagged.results)[:-1])
    erase(op)


def _add_flagged_combiner(module: ir.Module, name: str, combiner: ir.Block) -> None:
    """Each side gains a flag that says whether it holds anything."""
    count = len(combiner.arguments) // 2
    types = [*(argument.type for argument in list(combiner.arguments)[:count]), named("i1")]
    body = body_of(add_function(module, name, types * 2, types))
    (*left, has_left), (*right, has_right) = list(body.arguments)[: count + 1], list(body.arguments)[count + 1 :]
    mapping = dict(zip(combiner.arguments, left + right, strict=True))
    with ir.InsertionPoint(body):
        for op in ops_in(combiner)[:-1]:
            clone(op, mapping)
        choices = zip(left, right, (mapping[value] for value in terminator(combiner).operands), strict=True)
        chosen = [builder.select(has_left, builder.select(has_right, both, a), b) for a, b, both in choices]
        builder.create("func.return", [*chosen, builder.arith("ori", has_left, has_right)])
