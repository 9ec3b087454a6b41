"""The ops that make tiles and move their elements about."""

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import function_of
from tilec.ir.declare import attribute
from tilec.ir.semantics import Operator
from tilec.ir.types import shape_of, size_of


@function_of("tile.arange")
def _arange(op: ir.Operation) -> Operator:
    row = (np.arange(size_of(op.result)) + attribute(op, "start")).astype(np.int32)
    return lambda: row


@function_of("tile.splat", "tile.broadcast")
def _broadcast(op: ir.Operation) -> Operator:
    shape = shape_of(op.result)
    return lambda source: np.broadcast_to(source, shape)


@function_of("tile.reshape", "tile.item")
def _reshape(op: ir.Operation) -> Operator:
    shape = shape_of(op.result)
    return lambda source: source.reshape(shape)


@function_of("tile.permute")
def _permute(op: ir.Operation) -> Operator:
    order = attribute(op, "order")
    return lambda source: source.transpose(order)


@function_of("tile.slice")
def _slice(op: ir.Operation) -> Operator:
    axis = attribute(op, "axis")
    taken = attribute(op, "start") + attribute(op, "step") * np.arange(shape_of(op.result)[axis])
    return lambda source: source.take(taken, axis)


@function_of("tile.concat")
def _concat(op: ir.Operation) -> Operator:
    axis = attribute(op, "axis")
    return lambda first, second: np.concatenate((first, second), axis)


@function_of("tile.gather")
def _gather(op: ir.Operation) -> Operator:
    axis = attribute(op, "axis")
    return lambda source, index: np.take_along_axis(source, index.clip(0, source.shape[axis] - 1), axis)


@function_of("tile.histogram")
def _histogram(op: ir.Operation) -> Operator:
    bins = size_of(op.result)
    return lambda source: np.bincount(source[(source >= 0) & (source < bins)], minlength=bins).astype(np.int32)
