"""`tilec-opt --verify-each-run`: runs a module on seeded inputs, and compares what it leaves after each pass."""

import math
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from mlir import ir

from tilec.backend.pass_manager import print_module
from tilec.errors import Error, LaunchError
from tilec.ir.verify import is_lowered
from tilec.runtime.edited import from_ir
from tilec.signature import Pointer, Scalar

_USUAL_INTEGER, _USUAL_FLOAT, _USUAL_LENGTH, _LONGEST = 64, 0.5, 2**18, 2**26
_ALIGNMENT = 16
_STEPS = 4
"""Of a float's type, at its own size or that of a typical result, by which two runs may differ."""
_LEAST_TOLERANCE = 1e-5
_ADVICE = "Give it values that suit it with --argument NAME=NUMBER and --grid"


class Trial:
    def __init__(self, module: ir.Module, grid: str, arguments: Sequence[str], seed: int) -> None:
        if seed < 0:
            raise Error(f"--seed cannot be negative, as {seed} is")
        self._text, self._seed, self._passes = print_module(module), seed, 0
        self._parameters = from_ir(self._text).parameters
        try:
            self._grid = tuple(map(int, grid.split(",")))
        except ValueError:
            raise Error(f"--grid takes one to three integers, such as 4,2, not {grid!r}") from None
        self._numbers = dict(map(self._number_from, arguments))
        try:
            self._expected = self._run(module)
        except Error as error:
            raise Error(
                f"the kernel does not run even before any pass: {error.message}. {_ADVICE}", error.location
            ) from None

    def _number_from(self, argument: str) -> tuple[str, float]:
        name, _, text = argument.partition("=")
        if (kind := self._parameters.get(name)) is None:
            raise Error(f"--argument: the kernel has no parameter {name!r}, only {', '.join(self._parameters)}")
        try:
            number = float(text) if isinstance(kind, Scalar) and kind.dtype.is_floating() else int(text)
        except ValueError:
            raise Error(f"--argument: {text!r} is not a number that {name} can take") from None
        if isinstance(kind, Pointer) and not 0 < number <= _LONGEST:
            raise Error(f"--argument: an array has 1 to {_LONGEST} elements, not {number}")
        return name, number

    def _value(self, name: str, kind: Pointer | Scalar, random: np.random.Generator) -> Any:
        if isinstance(kind, Scalar):
            usual = _USUAL_FLOAT if kind.dtype.is_floating() else True if kind.dtype.is_bool() else _USUAL_INTEGER
            return self._numbers.get(name, usual)
        length, dtype = int(self._numbers.get(name, _USUAL_LENGTH)), np.dtype(kind.dtype.numpy)
        storage = np.empty(length * dtype.itemsize + _ALIGNMENT, np.uint8)
        array = storage[-storage.ctypes.data % _ALIGNMENT :][: length * dtype.itemsize].view(dtype)
        # Quarters are exact in every float, and small integers serve as indices.
        array[:] = random.integers(-8, 9, length) / 4 if kind.dtype.is_floating() else random.integers(0, 4, length)
        return array

    def _inputs(self) -> dict[str, Any]:
        random = np.random.default_rng(self._seed)
        return {name: self._value(name, kind, random) for name, kind in self._parameters.items()}

    def _run(self, module: ir.Module) -> dict[str, Any]:
        values = self._inputs()
        with mock.patch.dict(os.environ, TILEC_BACKEND="sim" if is_lowered(module) else "interp"):
            from_ir(self._text)[self._grid](*values.values())
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def check(self, pass_name: str, module: ir.Module) -> None:
        self._text, self._passes = print_module(module), self._passes + 1
        try:
            found = self._run(module)
        except LaunchError as error:
            raise Error(f"cannot run the IR after {pass_name}: {error}. Change that option, or the grid") from None
        except Error as error:
            raise Error(f"after {pass_name}, the kernel fails: {error.message}", error.location) from None
        for name, expected in self._expected.items():
            if len(wrong := np.flatnonzero(~self._agree(name, found[name], expected))):
                first = f"{name}[{wrong[0]}] is {found[name][wrong[0]]}, and was {expected[wrong[0]]}"
                raise Error(f"{pass_name} is the first pass that changes the result: {first} ({len(wrong)} differ)")

    def _agree(self, name: str, found: Any, expected: Any) -> Any:
        dtype = self._parameters[name].dtype
        if not dtype.is_floating():
            return found == expected
        found, expected = found.astype(float), expected.astype(float)
        tolerance = max(math.ldexp(_STEPS, -dtype.fp_mantissa_width), _LEAST_TOLERANCE)
        typical = (
            np.median(np.abs(changed)) if len(changed := expected[np.isfinite(expected) & (found != expected)]) else 0
        )
        return np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True)

    def summary(self) -> str:
        """Raises where agreement would show nothing."""
        if not self._passes:
            raise Error("--verify-each-run: no pass ran. Name some, or give --emit=nvvm for the whole pipeline")
        inputs = self._inputs()
        if all(np.array_equal(inputs[name], expected) for name, expected in self._expected.items()):
            raise Error(f"--verify-each-run: the kernel changes no array, so the runs show nothing. {_ADVICE}")
        return f"the result is the same after each of {self._passes} passes"
