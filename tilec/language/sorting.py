"""Sorting and top-k, built from reshapes and reductions; and histograms."""

import math
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language import reductions
from tilec.language.arithmetic import extreme, where
from tilec.language.casts import bits_of, convert, reinterpret
from tilec.language.emitter import emit, to_tensor
from tilec.language.memory import mask_of
from tilec.language.shapes import (
    cat,
    full,
    indices_along,
    ravel,
    replaced,
    reshape,
    stretch,
    take,
    with_shape,
)
from tilec.language.values import Operand, constant_axis, constant_int, describe, method, tensor


def _flip_negatives(bits: tensor) -> Any:
    """Its own inverse. It turns a float's sign and magnitude into an integer of the same rank."""
    return where(bits < 0, bits ^ bits.dtype.get_int_max_value(), bits)


def _to_keys(x: tensor) -> Any:
    """Integers in the order of the values, with NaN as the largest."""
    if x.dtype.is_ptr():
        raise CompilationError(f"cannot sort {describe(x)}")
    if x.dtype.is_int():
        return x
    bits = bits_of(x)
    return _flip_negatives(where(x == x, bits, bits & bits.dtype.get_int_max_value()))


def _from_keys(keys: tensor, dtype: DType) -> tensor:
    return keys if dtype.is_int() else reinterpret(_flip_negatives(keys), dtype)


def _merge(keys: tensor, axis: int, run: int, descending: bool) -> tensor:
    """Sorts each bitonic run of `run` keys. Runs alternate in direction, so that each pair of them is bitonic."""
    index, inner = indices_along(keys.shape, axis), math.prod(keys.shape[axis + 1 :])
    falls = ((index & run) != 0) ^ descending
    distance = run // 2
    while distance:
        pairs = reshape(keys, -1, 2, distance * inner)
        partner = with_shape(pairs ^ reductions.xor_sum(pairs, 1, keep_dims=True), keys.shape)
        takes_larger = ((index & distance) != 0) ^ falls
        if keys.dtype.primitive_bitwidth == 64:  # No one instruction gives the larger of two such.
            keys = where((keys < partner) ^ takes_larger, keys, partner)
        else:
            keys = where(takes_larger, extreme("max", keys, partner), extreme("min", keys, partner))
        distance //= 2
    return keys


def _axis_of(x: tensor, dim: int | None) -> int:
    return constant_axis(-1 if dim is None else dim, len(x.shape))


def _first_in_order(tile: tensor, axis: int, count: int, descending: bool) -> tensor:
    keys, extent = _to_keys(tile), tile.shape[axis]
    levels = (count - 1).bit_length()
    if padding := (1 << (extent - 1).bit_length()) - extent:
        last = keys.dtype.get_int_min_value() if descending else keys.dtype.get_int_max_value()
        keys = cat(keys, full(replaced(keys.shape, axis, padding), last, keys.dtype), dim=axis)
    for level in range(1, levels + 1):
        keys = _merge(keys, axis, 1 << level, descending)
    # Of two runs in opposite orders, the better key of each place makes a bitonic run with the better half of both.
    while keys.shape[axis] > (run := 1 << levels):
        pairs = reshape(keys, -1, 2, run * math.prod(keys.shape[axis + 1 :]))
        better = (reductions.max if descending else reductions.min)(pairs, 1).to(keys.dtype)
        keys = _merge(reshape(better, replaced(keys.shape, axis, keys.shape[axis] // 2)), axis, run, descending)
    return _from_keys(take(keys, axis, range(count)), tile.dtype)


@method
def sort(x: Operand, dim: int | None = None, descending: bool = False) -> tensor:
    """Sorts along an axis of any extent, by default the last. NaN counts as the largest value."""
    tile = to_tensor(x)
    return _first_in_order(tile, axis := _axis_of(tile, dim), tile.shape[axis], bool(descending))


@method
def topk(x: Operand, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """The `k` largest values along an axis, by default the last, from the largest down."""
    tile, count = to_tensor(x), constant_int(k, "k")
    axis = _axis_of(tile, dim)
    if not 1 <= count <= tile.shape[axis]:
        raise CompilationError(f"k must be from 1 to the axis's extent, {tile.shape[axis]}, not {count}")
    return _first_in_order(tile, axis, count, bool(descending))


def bitonic_merge(x: Operand, dim: int | None = None, descending: bool = False) -> tensor:
    """Sorts an axis that rises and then falls, or the reverse; cheaper than `sort` if its extent is a power of two."""
    tile = to_tensor(x)
    axis = _axis_of(tile, dim)
    if tile.shape[axis].bit_count() > 1:
        return sort(tile, axis, descending)
    return _from_keys(_merge(_to_keys(tile), axis, tile.shape[axis], bool(descending)), tile.dtype)


@method
def histogram(input: Operand, num_bins: int, mask: Operand | None = None) -> tensor:
    """How often each of 0 to `num_bins - 1` occurs where `mask` holds, as int32. Other values are not counted."""
    x, bins = to_tensor(input), constant_int(num_bins, "num_bins")
    if not x.dtype.is_int() or bins < 1:
        raise CompilationError(f"a histogram needs integers and at least one bin, not {describe(x)} and {bins}")
    if x.dtype.primitive_bitwidth == 64:
        x = where((x >= 0) & (x < bins), x, bins)
    x = convert(x, dtypes.int32)
    if mask is not None:
        x = where(stretch(mask_of(mask), x.shape), x, -1)
    return emit("tile.histogram", [ravel(x)], dtypes.int32, (bins,))
