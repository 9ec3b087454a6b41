"""Creates ops at the current insertion point and location."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from mlir import ir

from tilec.ir.declare import Op
from tilec.ir.declare import create as create
from tilec.ir.ops import Arange, Broadcast, Concat, Gather, Permute, Reshape, Slice, Splat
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
from tilec.ir.upstream import FLOAT_PREDICATES, INTEGER_PREDICATES, For, If, Operator, Yield


@contextmanager
def before(op: Op) -> Iterator[None]:
    """Builds just before `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def after(op: Op) -> Iterator[None]:
    with ir.InsertionPoint.after(op), op.location:
        yield


def value(name: str, operands: Sequence[ir.Value], result: ir.Type, /, **attributes: Any) -> ir.Value:
    """The result of an op that has one."""
    return create(name, operands, [result], **attributes).result


def like(op: Op, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> Op:
    """The same kind of op with the same attributes, on other operands. Its regions are empty."""
    return create(op.name, operands, results, len(op.regions), **dict(op.attributes.items()))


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
    return Splat(scalar, type_).result if is_tile(type_) else scalar


def splat(scalar: ir.Value, shape: Sequence[int]) -> ir.Value:
    return Splat(scalar, tile_type(shape, scalar.type)).result if shape else scalar


def _like(operand: ir.Value | float, model: ir.Value) -> ir.Value:
    if not isinstance(operand, ir.Value):
        return constant(operand, model.type)
    return Splat(operand, model.type).result if is_tile(model) and not is_tile(operand) else operand


def arith(name: Operator, left: ir.Value, right: ir.Value | float) -> ir.Value:
    """A binary op of `arith`. `right` may be a number, or a scalar beside a tile."""
    return value(f"arith.{name}", [left, _like(right, left)], left.type)


def compare(predicate: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
    name, predicates = ("arith.cmpf", FLOAT_PREDICATES) if is_float(left) else ("arith.cmpi", INTEGER_PREDICATES)
    result = with_element(left, named("i1"))
    return value(name, [left, _like(right, left)], result, predicate=predicates.index(predicate))


def select(condition: ir.Value, if_true: ir.Value, if_false: ir.Value | float) -> ir.Value:
    """The condition is a tile whenever the choices are."""
    if is_tile(if_true) and not is_tile(condition):
        condition = Splat(condition, with_element(if_true, condition.type)).result
    return value("arith.select", [condition, if_true, _like(if_false, if_true)], if_true.type)


def cast_to(name: Operator, source: ir.Value, element: ir.Type) -> ir.Value:
    return value(f"arith.{name}", [source], with_element(source, element))


def resize(integer: ir.Value, element: ir.Type) -> ir.Value:
    """A signed integer at another width."""
    if element_of(integer) == element:
        return integer
    return cast_to("extsi" if bits_of(element) > bits_of(integer) else "trunci", integer, element)


def reshape(tile: ir.Value, shape: Sequence[int]) -> ir.Value:
    return tile if shape_of(tile) == tuple(shape) else Reshape(tile, tile_type(shape, element_of(tile))).result


def broadcast(tile: ir.Value, shape: Sequence[int]) -> ir.Value:
    if shape_of(tile) == tuple(shape):
        return tile
    return Broadcast(tile, tile_type(shape, element_of(tile))).result


def permute(tile: ir.Value, order: Sequence[int]) -> ir.Value:
    shape = [shape_of(tile)[axis] for axis in order]
    return Permute(tile, tile_type(shape, element_of(tile)), tuple(order)).result


def window(tile: ir.Value, axis: int, start: int, extent: int) -> ir.Value:
    shape = [extent if i == axis else old for i, old in enumerate(shape_of(tile))]
    if tuple(shape) == shape_of(tile):
        return tile
    return Slice(tile, tile_type(shape, element_of(tile)), axis, start).result


def concat(first: ir.Value, second: ir.Value, axis: int) -> ir.Value:
    shape = [old + shape_of(second)[axis] * (i == axis) for i, old in enumerate(shape_of(first))]
    return Concat(first, second, tile_type(shape, element_of(first)), axis).result


def gather(tile: ir.Value, index: ir.Value, axis: int) -> ir.Value:
    return Gather(tile, index, with_element(index, element_of(tile)), axis).result


def coordinates(shape: Sequence[int], axis: int) -> ir.Value:
    """A tile in which each element is its own index along `axis`."""
    row = Arange(tile_type([shape[axis]], named("i32"))).result
    return broadcast(reshape(row, [extent if i == axis else 1 for i, extent in enumerate(shape)]), shape)


def for_loop(
    start: ir.Value,
    stop: ir.Value,
    step: ir.Value,
    carried: Sequence[ir.Value],
    body: Callable[..., Sequence[ir.Value]],
) -> For:
    """An `scf.for`, whose step must be positive. `body(index, *carried)` builds one trip and gives the next values."""
    types = [item.type for item in carried]
    loop = cast(For, create(For.name, [start, stop, step, *carried], types, 1))
    block = loop.regions[0].blocks.append(start.type, *types)
    with ir.InsertionPoint(block):
        create(Yield.name, body(*block.arguments))
    return loop


def if_else(
    condition: ir.Value,
    then: Callable[[], Sequence[ir.Value] | None],
    otherwise: Callable[[], Sequence[ir.Value] | None] | None = None,
    results: Sequence[ir.Type] = (),
) -> If:
    branch = cast(If, create(If.name, [condition], results, 2))
    for region, arm in zip(branch.regions, (then, otherwise), strict=True):
        if arm:
            with ir.InsertionPoint(region.blocks.append()):
                create(Yield.name, arm() or [])
    return branch
