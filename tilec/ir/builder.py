"""Creates ops at the current insertion point and location."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from tilec.ir import gpu_ops, ops  # noqa: F401 - importing them declares their ops
from tilec.ir.declare import DECLARATIONS, MAX_MIXED, is_mixed, to_attribute
from tilec.ir.types import (
    bits_of,
    element_of,
    is_float,
    is_tile,
    named,
    shape_of,
    tile_type,
    with_element,
)

INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = (
    "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
)  # fmt: skip


@contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Builds just before `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def after(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.after(op), op.location:
        yield


def segment_sizes(name: str, operands: int, results: int) -> dict[str, ir.Attribute]:
    """The attributes by which IRDL knows how much of a tile op's mixed lists is in use."""
    declared = DECLARATIONS[name]
    return {
        f"{what}SegmentSizes": ir.DenseI32ArrayAttr.get([int(i < count) for i in range(len(group) - 1 + MAX_MIXED)])
        for what, group, count in (("operand", declared.operands, operands), ("result", declared.results, results))
        if is_mixed(group)
    }


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    /,
    **attributes: Any,
) -> ir.Operation:
    """Any op. Attributes may be Python values; those of a tile op are left out where they have their default."""
    if declared := DECLARATIONS.get(name):
        defaults = {key: spec.default for key, spec in declared.attributes.items()}
        attributes = {
            key: value for key, value in attributes.items() if defaults.get(key) is None or defaults[key] != value
        }
        attributes |= segment_sizes(name, len(operands), len(results))
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(name, list(results), list(operands), converted, regions=regions)


def value(name: str, operands: Sequence[ir.Value], result: ir.Type, /, **attributes: Any) -> ir.Value:
    """The result of an op that has one."""
    return create(name, operands, [result], **attributes).result


def constant(number: float, type_: ir.Type | str = "i32") -> ir.Value:
    """A scalar, or a tile full of it. Integers wrap to the type's width."""
    type_ = named(type_) if isinstance(type_, str) else type_
    element = element_of(type_)
    if is_float(element):
        literal = ir.FloatAttr.get(element, float(number))
    else:
        half = 1 << (bits_of(element) - 1)
        literal = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    scalar = value("arith.constant", [], element, value=literal)
    return value("tile.splat", [scalar], type_) if is_tile(type_) else scalar


def splat(scalar: ir.Value, shape: Sequence[int]) -> ir.Value:
    return value("tile.splat", [scalar], tile_type(shape, scalar.type)) if shape else scalar


def _like(operand: ir.Value | float, model: ir.Value) -> ir.Value:
    if not isinstance(operand, ir.Value):
        return constant(operand, model.type)
    return value("tile.splat", [operand], model.type) if is_tile(model) and not is_tile(operand) else operand


def arith(name: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
    """A binary op of `arith`. `right` may be a number, or a scalar beside a tile."""
    return value(f"arith.{name}", [left, _like(right, left)], left.type)


def compare(predicate: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
    name, predicates = ("arith.cmpf", FLOAT_PREDICATES) if is_float(left) else ("arith.cmpi", INTEGER_PREDICATES)
    result = with_element(left, named("i1"))
    return value(name, [left, _like(right, left)], result, predicate=predicates.index(predicate))


def select(condition: ir.Value, if_true: ir.Value, if_false: ir.Value | float) -> ir.Value:
    """The condition is a tile whenever the choices are."""
    if is_tile(if_true) and not is_tile(condition):
        condition = value("tile.splat", [condition], with_element(if_true, condition.type))
    return value("arith.select", [condition, if_true, _like(if_false, if_true)], if_true.type)


def resize(integer: ir.Value, element: ir.Type) -> ir.Value:
    """A signed integer at another width."""
    if element_of(integer) == element:
        return integer
    name = "arith.extsi" if bits_of(element) > bits_of(integer) else "arith.trunci"
    return value(name, [integer], with_element(integer, element))


def reshape(tile: ir.Value, shape: Sequence[int]) -> ir.Value:
    return tile if shape_of(tile) == tuple(shape) else value("tile.reshape", [tile], tile_type(shape, element_of(tile)))


def broadcast(tile: ir.Value, shape: Sequence[int]) -> ir.Value:
    if shape_of(tile) == tuple(shape):
        return tile
    return value("tile.broadcast", [tile], tile_type(shape, element_of(tile)))


def permute(tile: ir.Value, order: Sequence[int]) -> ir.Value:
    shape = [shape_of(tile)[axis] for axis in order]
    return value("tile.permute", [tile], tile_type(shape, element_of(tile)), order=tuple(order))


def window(tile: ir.Value, axis: int, start: int, extent: int) -> ir.Value:
    shape = [extent if i == axis else old for i, old in enumerate(shape_of(tile))]
    if tuple(shape) == shape_of(tile):
        return tile
    return value("tile.slice", [tile], tile_type(shape, element_of(tile)), axis=axis, start=start)


def concat(first: ir.Value, second: ir.Value, axis: int) -> ir.Value:
    shape = [old + shape_of(second)[axis] * (i == axis) for i, old in enumerate(shape_of(first))]
    return value("tile.concat", [first, second], tile_type(shape, element_of(first)), axis=axis)


def gather(tile: ir.Value, index: ir.Value, axis: int) -> ir.Value:
    return value("tile.gather", [tile, index], with_element(index, element_of(tile)), axis=axis)


def coordinates(shape: Sequence[int], axis: int) -> ir.Value:
    """A tile in which each element is its own index along `axis`."""
    row = value("tile.arange", [], tile_type([shape[axis]], named("i32")))
    return broadcast(reshape(row, [extent if i == axis else 1 for i, extent in enumerate(shape)]), shape)


def for_loop(
    start: ir.Value,
    stop: ir.Value,
    step: ir.Value,
    carried: Sequence[ir.Value],
    body: Callable[..., Sequence[ir.Value]],
) -> ir.Operation:
    """An `scf.for`, whose step must be positive. `body(index, *carried)` builds one trip and gives the next values."""
    types = [item.type for item in carried]
    loop = create("scf.for", [start, stop, step, *carried], types, 1)
    block = loop.regions[0].blocks.append(start.type, *types)
    with ir.InsertionPoint(block):
        create("scf.yield", body(*block.arguments))
    return loop


def if_else(
    condition: ir.Value,
    then: Callable[[], Sequence[ir.Value] | None],
    otherwise: Callable[[], Sequence[ir.Value] | None] | None = None,
    results: Sequence[ir.Type] = (),
) -> ir.Operation:
    branch = create("scf.if", [condition], results, 2)
    for region, arm in zip(branch.regions, (then, otherwise), strict=True):
        if arm:
            with ir.InsertionPoint(region.blocks.append()):
                create("scf.yield", arm() or [])
    return branch
