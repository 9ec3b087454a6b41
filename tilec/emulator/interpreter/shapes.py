"""The ops that make tiles and move their elements about."""

import numpy as np

from tilec.emulator.interpreter.program import function_of
from tilec.ir.ops import Arange, Broadcast, Concat, Gather, Histogram, Item, Permute, Reshape, Slice, Splat
from tilec.ir.semantics import Operator
from tilec.ir.types import shape_of, size_of


@function_of(Arange)
def _arange(op: Arange) -> Operator:
    row = (np.arange(size_of(op.result)) + op.start).astype(np.int32)
    return lambda: row


@function_of(Splat, Broadcast)
def _broadcast(op: Splat | Broadcast) -> Operator:
    shape = shape_of(op.result)
    return lambda source: np.broadcast_to(source, shape)


@function_of(Reshape, Item)
def _reshape(op: Reshape | Item) -> Operator:
    shape = shape_of(op.result)
    return lambda source: source.reshape(shape)


@function_of(Permute)
def _permute(op: Permute) -> Operator:
    order = op.order
    return lambda source: source.transpose(order)


@function_of(Slice)
def _slice(op: Slice) -> Operator:
    axis = op.axis
    taken = op.start + op.step * np.arange(shape_of(op.result)[axis])
    return lambda source: source.take(taken, axis)


@function_of(Concat)
def _concat(op: Concat) -> Operator:
    axis = op.axis
    return lambda first, second: np.concatenate((first, second), axis)


@function_of(Gather)
def _gather(op: Gather) -> Operator:
    axis = op.axis
    return lambda source, index: np.take_along_axis(source, index.clip(0, source.shape[axis] - 1), axis)


@function_of(Histogram)
def _histogram(op: Histogram) -> Operator:
    bins = size_of(op.result)
    return lambda source: np.bincount(source[(source >= 0) & (source < bins)], minlength=bins).astype(np.int32)
