"""Does a loop's wgmma a band of rows at a time, if its result would not fit in registers beside what the loop carries.

In `total += dot(a, b) * scale`, each band of the product is added to its rows of `total` before the next is started.
So a tile may be as large as a plain matmul's. Bands are registers that a thread already holds, and nothing moves.
"""

from functools import reduce

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import is_wgmma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import ValueMap, replace, sweep
from tilec.ir.traverse import is_elementwise, is_pure, is_zero, ops_in, owner_of, producer, users, walk
from tilec.ir.types import buffer_type, element_of, layout_of, shape_of, shared_layout_of, tile_type
from tilec.layout.shared import SharedLayout
from tilec.passes.analysis.strategy import fits_in_registers
from tilec.passes.registry import tile_pass


@tile_pass
def split_tall_dots(module: ir.Module) -> None:
    """Multiply and consume a tall product in bands, to spare registers."""
    kernel = kernel_of(module)
    splits = [(dot, chain) for dot in walk(kernel, "tile.mma") if _is_too_tall(module, dot) and (chain := _chain(dot))]
    for dot, chain in splits:
        remark(module, dot, f"dot: {layout_of(dot.result).span(0)} rows at a time, to spare registers")
        _split(dot, chain)
    if splits:
        sweep(kernel)


def _is_too_tall(module: ir.Module, dot: ir.Operation) -> bool:
    a, loop = dot.operands[0], dot.parent.operation
    if not is_wgmma(dot) or loop.name != "scf.for" or not is_zero(dot.operands[2]):
        return False
    # Only within one panel is a band of A's rows a buffer of its own.
    if not producer(a, "tile.ring_buffer") or shared_layout_of(a).contiguous_axis != 1:
        return False
    if shared_layout_of(a).panel_width != shape_of(a)[1] or layout_of(dot.result).span(0) == shape_of(a)[0]:
        return False
    return not fits_in_registers(module, loop, [dot.result])


def _chain(dot: ir.Operation) -> list[ir.Operation]:
    """The elementwise ops that take the product to its one use, if nothing but arithmetic lies between them."""
    chain, ops = [dot], ops_in(dot.block)
    while len(found := set(users(chain[-1].result))) == 1:
        user = found.pop()
        if user.block != dot.block or not is_elementwise(user) or not is_pure(user) or len(user.results) != 1:
            break
        chain.append(user)
    between = ops[ops.index(dot) + 1 : ops.index(chain[-1])]
    is_arithmetic = all(is_pure(op) or op.name in ("tile.from_shared", "tile.ring_release") for op in between)
    return chain[1:] if is_arithmetic else []


def _with_rows(tile: ir.Value, rows: int) -> ir.Type:
    shape = rows, shape_of(tile)[1]
    return tile_type(shape, element_of(tile), layout_of(tile).with_shape(shape))


def _band(tile: ir.Value, top: int, rows: int) -> ir.Value:
    return builder.value("tile.slice", [tile], _with_rows(tile, rows), axis=0, start=top)


def _stacked(upper: ir.Value, lower: ir.Value) -> ir.Value:
    return builder.value(
        "tile.concat", [upper, lower], _with_rows(upper, shape_of(upper)[0] + shape_of(lower)[0]), axis=0
    )


def _band_of_buffer(buffer: ir.Operation, top: int, rows: int) -> ir.Value:
    whole = shared_layout_of(buffer.result)
    band = SharedLayout((rows, whole.shape[1]), whole.element_bytes, 1, whole.swizzle_bytes)
    offset = attribute(buffer, "offset") + top * whole.swizzle_bytes
    return builder.value(
        "tile.ring_buffer", buffer.operands, buffer_type(element_of(buffer.result), band), offset=offset
    )


def _split(dot: ir.Operation, chain: list[ir.Operation]) -> None:
    """The first band starts where the dot did, and the others where the chain ended."""
    ops, rows = ops_in(dot.block), layout_of(dot.result).span(0)
    releases = [op for op in ops[ops.index(dot) : ops.index(chain[-1])] if op.name == "tile.ring_release"]
    bands: list[ir.Value] = []
    for top in range(0, shape_of(dot.result)[0], rows):
        with ir.InsertionPoint(chain[-1] if top else dot), dot.location:
            if top:
                builder.create("tile.schedule_fence", bands[-1:])
            type_ = _with_rows(dot.result, rows)
            zero = builder.value(
                "tile.convert_layout", [builder.constant(0, tile_type(shape_of(type_), element_of(type_)))], type_
            )
            operands = [_band_of_buffer(owner_of(dot.operands[0]), top, rows), dot.operands[1], zero]
            product = builder.create(dot.name, operands, [type_], **dict(dot.attributes.items()))
        mapping: ValueMap = {dot.result: product.result}
        for op in chain:
            with ir.InsertionPoint(chain[-1]), op.location:
                operands = [mapping.get(tile) or _band(tile, top, rows) for tile in op.operands]
                type_ = _with_rows(op.result, rows)
                mapping[op.result] = builder.value(op.name, operands, type_, **dict(op.attributes.items()))
        bands.append(mapping[chain[-1].result])
    for release in reversed(releases):
        release.move_after(product)
    with builder.before(chain[-1]):
        replace(chain[-1], [reduce(_stacked, bands)])
