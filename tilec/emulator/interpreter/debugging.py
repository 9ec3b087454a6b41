"""Printing, assertions, and the check that the user's hints are true."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import Fault, Meaning, Program, describe_element, function_of, meaning_of
from tilec.ir.ops import Assert, Hint, Print
from tilec.ir.semantics import Array, Operator, unsigned
from tilec.ir.traverse import applies, constant_of, producer
from tilec.ir.types import bytes_of, is_float, is_pointer, pointee_of
from tilec.ir.upstream import Select

_HINT_NAMES = {"multiple_of": "multiple_of", "contiguous": "max_contiguous", "constant": "max_constancy"}


@meaning_of(Assert)
def _assert(op: Assert) -> Meaning:
    message = op.message

    def run(program: Program, condition: Array) -> Sequence[Array]:
        if not condition.all():
            raise Fault(f"assertion failed: {message}{describe_element(int(condition.argmin()), condition.shape)}")
        return ()

    return run


def _printed(value: Array, style: str) -> list[str]:
    row = value.reshape(-1)
    if style == "hex":
        return [f"0x{bits:0{2 * row.itemsize}x}" for bits in unsigned(row).tolist()]
    if style == "float":
        return [f"{number:f}" for number in row.astype(float).tolist()]
    return [str(int(number)) for number in (unsigned(row) if style == "unsigned" else row).tolist()]


def as_users(value: Array, is_unsigned: bool) -> Any:
    """A NumPy array or scalar with the sign that the kernel gave it. Integers in IR have none."""
    return (unsigned(value) if is_unsigned and value.dtype.kind == "i" else value)[()]


class _Shown:
    """A format specification applies to each element."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self._value)
        return np.array2string(np.asarray(self._value), formatter={"all": lambda x: format(np.asarray(x).item(), spec)})


@meaning_of(Print)
def _print(op: Print) -> Meaning:
    def style_of(position: int, value: ir.Value) -> str:
        if op.hex or is_pointer(value):
            return "hex"
        return "float" if is_float(value) else "unsigned" if position in op.unsigned else "signed"

    prefix, styles = op.prefix, [style_of(*entry) for entry in enumerate(op.values)]
    if prefix and styles:
        prefix = prefix.rstrip(": ") + ": "

    template, is_continued = op.template, op.continued

    def run(program: Program, *values: Array) -> Sequence[Array]:
        if template or is_continued:
            program.printed += [_Shown(as_users(x, style == "unsigned")) for x, style in zip(values, styles)]
            if template:
                print(template.format(*program.printed), end="")
                program.printed = []
            return ()
        if not values:
            print(f"pid {program.id} {prefix}")
        for position, (value, style) in enumerate(zip(values, styles)):
            operand = f"(operand {position}) " if len(values) > 1 else ""
            for index, text in zip(np.ndindex(value.shape), _printed(value, style)):
                print(f"pid {program.id} idx ({', '.join(map(str, index))}) {prefix}{operand}{text}")
        return ()

    return run


def _follows(tile: Array, axis: int, step: int) -> Array:
    """Where an element is `step` more than the one before it."""
    first = np.zeros_like(tile.take([0], axis), bool)
    return np.concatenate((first, np.diff(tile, axis=axis) == step), axis)


def _breaks_multiple(tile: Array, promised: Sequence[int], step: int) -> Array:
    """The promise is about the first element of each run of consecutive values."""
    continues = np.any([_follows(tile, axis, step) for axis in range(tile.ndim)], axis=0)
    return np.asarray(~continues & (tile.astype(np.int64) % np.lcm.reduce(promised) != 0))


def _breaks_groups(tile: Array, promised: Sequence[int], step: int) -> Array:
    """The promise is that values rise by `step` within each aligned group of that length."""
    positions = np.indices(tile.shape, sparse=True)
    broken = [(positions[axis] % length != 0) & ~_follows(tile, axis, step) for axis, length in enumerate(promised)]
    return np.asarray(np.any(broken, axis=0))


def _has_wrapped(tile: Array) -> Array:
    """Where values have fallen back to zero, earlier along some axis or just there."""
    positions = np.indices(tile.shape, sparse=True)
    since = [np.logical_or.accumulate((tile == 0) & (positions[axis] > 0), axis) for axis in range(tile.ndim)]
    return np.asarray(np.any(since, axis=0))


@function_of(Hint)
def _hint(op: Hint) -> Operator:
    kind, promised, holds_addresses = op.kind, op.values, is_pointer(op.result)
    step = 0 if kind == "constant" else bytes_of(pointee_of(op.result)) if holds_addresses else 1
    breaks = _breaks_multiple if kind == "multiple_of" else _breaks_groups
    promise = f"{_HINT_NAMES[kind]}({promised[0] if len(promised) == 1 else list(promised)})"

    hinted = op.source
    while inner := producer(hinted, Hint):
        hinted = inner.source
    # Triton's tutorials promise runs of `where(i < n, i, 0)`, and mean the part of it that is not clamped.
    fill = constant_of(clamp.if_false) if (clamp := producer(hinted, Select)) else None
    wraps = applies(producer(hinted), "remsi", "remui")  # Likewise of `i % n`.

    def check(source: Array) -> Array:
        broken = breaks(np.atleast_1d(source), promised, step) & (source != fill)
        if wraps and source.ndim:
            broken &= ~_has_wrapped(source)
        if broken.any():
            position = int(broken.argmax())
            found = format(int(source.flat[position]), "#x" if holds_addresses else "d")
            raise Fault(f"the hint {promise} is false: the value is {found}{describe_element(position, source.shape)}")
        return source

    return check
