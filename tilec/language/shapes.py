"""Making tiles, and moving their elements about."""

import math
from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.casts import cast, convert
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.promotion import promote
from tilec.language.values import (
    Operand,
    Shape,
    constant_axis,
    constant_int,
    constant_shape,
    describe,
    element_type,
    fits,
    method,
    sequence,
    spread,
    tensor,
)


def arange(start: int, end: int) -> tensor:
    """The int32 row `start, start + 1, ..., end - 1`. Both bounds are constants, and the length may be any."""
    first, stop = constant_int(start, "the start of tl.arange"), constant_int(end, "the end of tl.arange")
    if stop <= first:
        raise CompilationError(f"tl.arange({first}, {stop}) is empty; the end must be greater than the start")
    if not (fits(first, dtypes.int32) and fits(stop - 1, dtypes.int32)):
        raise CompilationError(f"tl.arange({first}, {stop}) does not fit in int32")
    return emit("tile.arange", [], dtypes.int32, (stop - first,), start=first)


def full(shape: Any, value: Operand, dtype: Any) -> tensor:
    """A tile that holds one number, or one run-time scalar, everywhere."""
    extents, element = constant_shape(shape), element_type(dtype)
    if isinstance(value, int | float) and (element.is_floating() or (isinstance(value, int) and element.is_int())):
        return stretch(emitter().constant(value, element), extents)
    return stretch(cast(item(value), element), extents)


def zeros(shape: Any, dtype: Any) -> tensor:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def zeros_like(input: Operand) -> tensor:
    """Zeros of the same shape and type."""
    x = to_tensor(input)
    return zeros(x.shape, x.dtype)


def common_shape(*operands: tensor) -> Shape:
    """By NumPy's rule."""
    shape: Shape = ()
    for other in (operand.shape for operand in operands):
        if other and other != shape:
            rank = max(len(shape), len(other))
            pairs = list(zip(_padded(shape, rank), _padded(other, rank), strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise CompilationError(f"shapes {list(shape)} and {list(other)} do not broadcast to one shape")
            shape = tuple(max(pair) for pair in pairs)
    return shape


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def stretch(x: tensor, shape: Shape) -> tensor:
    if x.shape == shape:
        return x
    if not x.shape:
        return emit("tile.splat", [x], None, shape)
    padded = _padded(x.shape, len(shape))
    if len(padded) > len(shape) or any(old not in (1, new) for old, new in zip(padded, shape, strict=True)):
        raise CompilationError(f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    x = with_shape(x, padded)
    return x if padded == shape else emit("tile.broadcast", [x], None, shape)


def stretch_all(*operands: tensor) -> list[tensor]:
    shape = common_shape(*operands)
    return [stretch(operand, shape) for operand in operands]


def with_shape(x: tensor, shape: Shape) -> tensor:
    if x.shape == shape:
        return x
    return emit("tile.splat" if not x.shape else "tile.reshape" if shape else "tile.item", [x], None, shape)


def replaced(shape: Shape, axis: int, *extents: int) -> Shape:
    """The shape with one axis dropped, changed, or split into several."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def indices_along(shape: Shape, axis: int) -> tensor:
    """Each element's index on one axis, with extent 1 on the others."""
    return with_shape(arange(0, shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


def take(x: tensor, axis: int, indices: range) -> tensor:
    if indices == range(x.shape[axis]):
        return x
    shape, step = replaced(x.shape, axis, len(indices)), indices.step if len(indices) > 1 else 1
    return emit("tile.slice", [x], None, shape, axis=axis, start=indices[0], step=step)


def broadcast(input: Operand, other: Operand) -> tuple[tensor, ...]:
    """Both operands at their common shape."""
    return tuple(stretch_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Operand, *shape: Any) -> tensor:
    """Repeats a tile along its axes of extent 1, and along new leading axes."""
    return stretch(to_tensor(input), constant_shape(spread(shape)))


@method
def reshape(input: Operand, *shape: Any, can_reorder: bool = False) -> tensor:
    """The same elements in row-major order. One extent may be -1. The order is kept whatever `can_reorder` says."""
    x, given = to_tensor(input), [constant_int(extent, "a tile's extent") for extent in spread(shape)]
    inferred = max(x.numel // max(-math.prod(given), 1), 1)
    extents = constant_shape([inferred if extent == -1 and given.count(-1) == 1 else extent for extent in given])
    if math.prod(extents) != x.numel:
        raise CompilationError(f"cannot reshape {list(x.shape)}, which has {x.numel} elements, to {given}")
    return with_shape(x, extents)


@method
def view(input: Operand, *shape: Any) -> tensor:
    """An older name for `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: Operand, can_reorder: bool = False) -> tensor:
    """All the elements as one row."""
    return reshape(x, -1)


@method
def item(input: Operand) -> tensor:
    """The only element of a tile, as a scalar."""
    x = to_tensor(input)
    if x.numel != 1:
        raise CompilationError(f"expected a scalar or a tile of one element, not {describe(x)}")
    return with_shape(x, ())


@method
def squeeze(x: Operand, dim: int) -> tensor:
    """Removes an axis of extent 1."""
    tile = to_tensor(x)
    if tile.shape[axis := constant_axis(dim, len(tile.shape))] != 1:
        raise CompilationError(f"cannot squeeze axis {axis} of {describe(tile)}, since its extent is not 1")
    return with_shape(tile, replaced(tile.shape, axis))


@method
def unsqueeze(x: Operand, dim: int) -> tensor:
    """Inserts an axis of extent 1, as `expand_dims` does."""
    return expand_dims(x, dim)


@method
def expand_dims(input: Operand, axis: Any) -> tensor:
    """Inserts an axis of extent 1, or several. Positions count in the result."""
    x = to_tensor(input)
    rank = len(x.shape) + len(sequence(axis))
    new = {constant_axis(position, rank) for position in sequence(axis)}
    if len(new) != len(sequence(axis)):
        raise CompilationError(f"tl.expand_dims got the same axis twice in {axis}")
    old = iter(x.shape)
    return with_shape(x, tuple(1 if position in new else next(old) for position in range(rank)))


@method
def permute(input: Operand, *dims: Any) -> tensor:
    """Reorders the axes: axis `i` of the result is axis `dims[i]` of the input."""
    x = to_tensor(input)
    order = tuple(constant_axis(axis, len(x.shape)) for axis in spread(dims))
    if sorted(order) != list(range(len(x.shape))):
        raise CompilationError(f"the order {list(order)} must name each axis of {describe(x)} once")
    if list(order) == sorted(order):
        return x
    return emit("tile.permute", [x], None, tuple(x.shape[axis] for axis in order), order=order)


@method
def trans(input: Operand, *dims: Any) -> tensor:
    """Swaps the last two axes; also written `input.T`. With `dims`, it is `permute`."""
    x = to_tensor(input)
    if not dims and len(x.shape) < 2:
        raise CompilationError(f"transposing needs two axes, and this is {describe(x)}")
    return permute(x, *(dims or (*range(len(x.shape) - 2), -1, -2)))


setattr(tensor, "T", property(trans))  # noqa: B010


def cat(input: Operand, other: Operand, can_reorder: bool = False, dim: int = 0) -> tensor:
    """One tile after the other along `dim`. The order is kept whatever `can_reorder` says."""
    first, second = promote(input, other)
    axis = constant_axis(dim, len(first.shape))
    if len(first.shape) != len(second.shape) or replaced(first.shape, axis) != replaced(second.shape, axis):
        raise CompilationError(f"cannot concatenate shapes {list(first.shape)} and {list(second.shape)} on axis {axis}")
    shape = replaced(first.shape, axis, first.shape[axis] + second.shape[axis])
    return emit("tile.concat", [first, second], None, shape, axis=axis)


def join(a: Operand, b: Operand) -> tensor:
    """Stacks two tiles along a new last axis of extent 2."""
    first, second = stretch_all(*promote(a, b))
    return cat(expand_dims(first, -1), expand_dims(second, -1), dim=-1)


@method
def split(a: Operand) -> tuple[tensor, ...]:
    """Undoes `join`: the two halves of a last axis of extent 2, without that axis."""
    x = to_tensor(a)
    if x.shape[-1:] != (2,):
        raise CompilationError(f"tl.split needs a last axis of extent 2, and this is {describe(x)}")
    return tuple(with_shape(take(x, len(x.shape) - 1, range(half, half + 1)), x.shape[:-1]) for half in (0, 1))


def interleave(a: Operand, b: Operand) -> tensor:
    """Alternates the elements of two tiles along the last axis."""
    pairs = join(a, b)
    return reshape(pairs, *pairs.shape[:-2], -1)


@method
def flip(x: Operand, dim: int | None = None) -> tensor:
    """Reverses an axis, by default the last."""
    tile = to_tensor(x)
    axis = constant_axis(-1 if dim is None else dim, len(tile.shape))
    return take(tile, axis, range(tile.shape[axis])[::-1])


@method
def gather(src: Operand, index: Operand, axis: int) -> tensor:
    """Picks elements along an axis, as NumPy's `take_along_axis` does. An index outside the tile is clamped to it."""
    source, picks = to_tensor(src), to_tensor(index)
    along = constant_axis(axis, len(source.shape))
    if not picks.dtype.is_int() or len(picks.shape) != len(source.shape):
        raise CompilationError(f"the index must be an integer tile of rank {len(source.shape)}, not {describe(picks)}")
    picks = stretch(convert(picks, dtypes.int32), replaced(source.shape, along, picks.shape[along]))
    return emit("tile.gather", [source, picks], None, picks.shape, axis=along)
