"""Reductions and scans."""

from collections.abc import Callable
from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.arithmetic import add, extreme, mul, where
from tilec.language.casts import convert
from tilec.language.emitter import emitter, to_tensor
from tilec.language.math import exp, fdiv
from tilec.language.promotion import widen_bfloat16, widen_narrow_float
from tilec.language.shapes import indices_along, ravel, replaced, stretch_all, with_shape
from tilec.language.values import Operand, constant_axis, describe, element_type, method, sequence, tensor


def _tiles(input: Any) -> list[tensor]:
    if not sequence(input):
        raise CompilationError("expected at least one tile, not an empty tuple")
    return stretch_all(*map(to_tensor, sequence(input)))


@method
def reduce(input: Any, axis: Any, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    """Folds an axis away, in any order, with a function of two scalars. `axis=None` folds them all.

    For a tuple of tiles, `combine_fn` takes all the left values and then all the right ones, and returns a tuple.
    """
    tiles = _tiles(input)
    shape = tiles[0].shape
    axes = set(range(len(shape))) if axis is None else {constant_axis(each, len(shape)) for each in sequence(axis)}
    for each in sorted(axes, reverse=True):
        tiles = emitter().fold("tile.reduce", tiles, combine_fn, replaced(tiles[0].shape, each), axis=each)
    if keep_dims:
        tiles = [with_shape(tile, tuple(1 if i in axes else n for i, n in enumerate(shape))) for tile in tiles]
    return tuple(tiles) if isinstance(input, tuple) else tiles[0]


@method
def associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    """Inclusive prefixes along an axis. `combine_fn(earlier, later)` must be associative; tuples are as in `reduce`."""
    tiles = _tiles(input)
    along = constant_axis(axis, len(tiles[0].shape))
    tiles = emitter().fold("tile.scan", tiles, combine_fn, tiles[0].shape, axis=along, reverse=bool(reverse))
    return tuple(tiles) if isinstance(input, tuple) else tiles[0]


def _numbers(input: Operand) -> tensor:
    x = to_tensor(input)
    if x.dtype.is_ptr():
        raise CompilationError(f"expected numbers, not {describe(x)}; is a tl.load missing?")
    return convert(x, dtypes.float32) if x.dtype.is_fp8() else x


def _summands(input: Operand, dtype: Any) -> tensor:
    x = _numbers(input)
    if dtype is not None:
        return convert(x, element_type(dtype))
    is_small_integer = x.dtype.is_int() and x.dtype.primitive_bitwidth < 32
    return convert(x, dtypes.integer(32, x.dtype.is_int_signed())) if is_small_integer else x


@method
def sum(input: Operand, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    """The sum along an axis, or of everything, in `dtype`. By default small integers widen and floats do not."""
    return reduce(_summands(input, dtype), axis, add, keep_dims)


@method
def cumsum(input: Operand, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Any:
    """Running sums, in `dtype`. By default small integers and bf16 widen to 32 bits."""
    return associative_scan(_summands(widen_bfloat16(input), dtype), axis, add, reverse)


@method
def cumprod(input: Operand, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Any:
    """Running products, in `dtype`. By default bf16 gives fp32."""
    factors = _numbers(widen_bfloat16(input)) if dtype is None else _summands(input, dtype)
    return associative_scan(factors, axis, mul, reverse)


def _larger(a: tensor, b: tensor) -> tensor:
    return extreme("max", a, b)


def _smaller(a: tensor, b: tensor) -> tensor:
    return extreme("min", a, b)


def _extreme(input: Operand, axis: Any, combiner: Callable[..., Any], keep_dims: bool) -> Any:
    x = widen_narrow_float(_numbers(input))
    return reduce(convert(x, dtypes.int32) if x.dtype.primitive_bitwidth < 32 else x, axis, combiner, keep_dims)


def _extreme_at(input: Operand, axis: Any, combiner: Callable[..., Any], keep_dims: bool) -> Any:
    x = _numbers(widen_bfloat16(input))
    if axis is None:
        found = _extreme_at(ravel(x), 0, combiner, False)
        return tuple(with_shape(each, (1,) * len(x.shape) if keep_dims else ()) for each in found)
    # Two plain reductions take fewer instructions than one that carries the index along.
    along = constant_axis(axis, len(x.shape))
    best, extent = convert(_extreme(x, along, combiner, False), x.dtype), x.shape[along]
    kept = with_shape(best, replaced(x.shape, along, 1))
    places = where(x == (kept if best.shape else best), indices_along(x.shape, along), extent)
    first = reduce(places, along, _smaller, keep_dims)
    return kept if keep_dims else best, where(first == extent, 0, first)  # No place is found if all are NaN.


@method
def max(
    input: Operand,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The largest element, ignoring NaN; narrow types widen to 32 bits. `return_indices` adds its first index."""
    return _extreme_at(input, axis, _larger, keep_dims) if return_indices else _extreme(input, axis, _larger, keep_dims)


@method
def min(
    input: Operand,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The smallest element, ignoring NaN; narrow types widen to 32 bits. `return_indices` adds its first index."""
    return (
        _extreme_at(input, axis, _smaller, keep_dims) if return_indices else _extreme(input, axis, _smaller, keep_dims)
    )


@method
def argmax(input: Operand, axis: Any = None, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
    """The first index of the largest element, ignoring NaN."""
    return _extreme_at(input, axis, _larger, keep_dims)[1]


@method
def argmin(input: Operand, axis: Any = None, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
    """The first index of the smallest element, ignoring NaN."""
    return _extreme_at(input, axis, _smaller, keep_dims)[1]


def _xor(a: tensor, b: tensor) -> Any:
    return a ^ b


def _or(a: tensor, b: tensor) -> Any:
    return a | b


@method
def xor_sum(input: Operand, axis: Any = None, keep_dims: bool = False) -> Any:
    """The bitwise exclusive or of integers along an axis."""
    return reduce(to_tensor(input), axis, _xor, keep_dims)


@method
def reduce_or(input: Operand, axis: Any = None, keep_dims: bool = False) -> Any:
    """The bitwise or of integers or booleans along an axis."""
    return reduce(to_tensor(input), axis, _or, keep_dims)


@method
def softmax(x: Operand, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """`exp(x)` scaled to sum to 1 along `dim`, by default the first axis. Narrow floats give fp32."""
    axis = 0 if dim is None else dim
    weights = exp(x - max(x, axis, keep_dims=True))
    return fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)
