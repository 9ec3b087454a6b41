"""The ops that combine elements along an axis: dots, reductions and scans."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.control import Translator, finish
from tilec.emulator.interpreter.program import Meaning, Program, function_of, meaning_of
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.ops import Dot, Fold, Reduce, Scan
from tilec.ir.semantics import Array, Operator, numpy_dtype
from tilec.ir.traverse import ancestors, body_of
from tilec.ir.types import element_name, is_integer
from tilec.layout.tiling import FMA

_Combiner: TypeAlias = Callable[[Program, Sequence[Array], Sequence[Array]], list[Array]]
_TF32_BITS = np.uint32(0xFFFFE000)


def product(op: Dot | AnyMma) -> Operator:
    multiply, batches, part = _whole_product(op), op.batches, slice(op.depths.start, op.depths.stop)

    def of_parts(a: Array, b: Array, total: Array) -> Array:
        if batches == 1:
            return multiply(a[..., part], b[..., part, :], total)
        a, sums = (np.stack(np.split(tile, batches)) for tile in (a, total))
        b = np.stack(np.split(b, batches, int(b.shape[1] != total.shape[1])))
        return multiply(a[..., part], b[..., part, :], sums).reshape(total.shape)

    return of_parts


def _whole_product(op: Dot | AnyMma) -> Operator:
    dtype = numpy_dtype(op.result)
    if is_integer(op.result):
        # Doubles hold these sums exactly, and only floats go through BLAS.
        return lambda a, b, total: total + (a.astype(float) @ b.astype(float)).astype(np.int64).astype(dtype)
    is_rounded = op.precision != "ieee" if isinstance(op, Dot) else op.unit != FMA
    is_tf32 = element_name(op.a) == "f32" and is_rounded
    working = np.promote_types(dtype, np.float32)

    def operand(tile: Array) -> Array:
        return (tile.view(np.uint32) & _TF32_BITS).view(np.float32) if is_tf32 else tile.astype(working)

    def in_three_parts(a: Array, b: Array, total: Array) -> Array:
        correction = operand(a) @ operand(b - operand(b)) + operand(a - operand(a)) @ operand(b)
        return np.asarray(operand(a) @ operand(b) + (total + np.where(np.isnan(correction), 0, correction)), dtype)

    if is_tf32 and (op.precision == "tf32x3" if isinstance(op, Dot) else op.tf32x3):
        return in_three_parts
    return lambda a, b, total: (operand(a) @ operand(b) + total).astype(dtype, copy=False)


function_of(Dot)(product)


def _combiner(op: Fold) -> _Combiner:
    *_, module = ancestors(op)
    function = ir.SymbolTable(module.operation)[op.combiner].operation
    translator = Translator(function, vectorised=True)
    body, value_count = translator.block(body_of(function)), len(translator.slots)

    def combine(program: Program, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        frame = dataclasses.replace(program, values=[left[0]] * value_count, observe=None)
        shape = left[0].shape
        return [x if x.shape == shape else np.broadcast_to(x, shape) for x in finish(body(frame, [*left, *right]))]

    return combine


@meaning_of(Reduce)
def _reduce(op: Reduce) -> Meaning:
    combine, axis = _combiner(op), op.axis

    def run(program: Program, *tiles: Array) -> list[Array]:
        rows = [np.moveaxis(tile, axis, 0) for tile in tiles]
        while (length := len(rows[0])) > 1:
            paired = combine(program, [row[: length - 1 : 2] for row in rows], [row[1::2] for row in rows])
            rows = [np.concatenate((pairs, row[-1:])) for pairs, row in zip(paired, rows)] if length % 2 else paired
        return [row[0, ...] for row in rows]

    return run


@meaning_of(Scan)
def _scan(op: Scan) -> Meaning:
    combine, axis, direction = _combiner(op), op.axis, -1 if op.reverse else 1

    def run(program: Program, *tiles: Array) -> list[Array]:
        rows = [np.moveaxis(tile, axis, 0)[::direction] for tile in tiles]
        span = 1  # How many elements, up to itself, each element has taken in.
        while span < len(rows[0]):
            longer = combine(program, [row[:-span] for row in rows], [row[span:] for row in rows])
            rows = [np.concatenate((row[:span], rest)) for row, rest in zip(rows, longer)]
            span *= 2
        return [np.moveaxis(row[::direction], 0, axis) for row in rows]

    return run
