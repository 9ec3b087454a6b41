"""Two meanings for the operators: in floating point, and exactly, over a pair of finite fields."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tilec.superopt import functions
from tilec.superopt.terms import UNARY

_Q = 2**61 - 5283
_P = 2 * _Q + 1
"""Both are prime, so 4 has order _Q modulo _P."""
_MODULI = np.array([_P, _Q], object)
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu": functions.silu,
    "gelu": functions.gelu,
    "relu": functions.relu,
}


class Arithmetic(Protocol):
    def constant(self, value: float) -> Any: ...
    def apply(self, op: str, *operands: Any) -> Any: ...
    def fold(self, op: str, operand: Any, axis: int) -> Any:
        """Keeps the axis, with extent 1."""

    def factor(self, operand: Any) -> Any:
        """What a matmul makes of an operand."""


class Floats:
    def __init__(self, dtype: type[np.floating[Any]], largest_factor: float = np.inf) -> None:
        self._dtype, self._largest_factor = dtype, largest_factor

    def constant(self, value: Any) -> Any:
        return np.asarray(value, self._dtype)

    def apply(self, op: str, *operands: Any) -> Any:
        return (_FLOAT_FUNCTIONS.get(op) or getattr(np, op))(*operands)

    def fold(self, op: str, operand: Any, axis: int) -> Any:
        return getattr(np, op)(operand, axis, keepdims=True)

    def factor(self, operand: Any) -> Any:
        """It has the range of a narrow type but not its rounding, which a softmax of large values would magnify."""
        return np.where(abs(operand) > self._largest_factor, np.inf, operand)


class Fields:
    """A number is a residue modulo each prime, along a last axis.

    An exponential raises 4 to the second, to give the first, so that exp(a + b) is exp(a) * exp(b). The other
    functions are hashes, and the maximum is that of the first residues.
    """

    def random(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return generator.integers(1, _Q, (*shape, 2)).astype(object)

    def constant(self, value: float) -> Any:
        return self.apply("divide", *(np.array([whole, whole], object) for whole in value.as_integer_ratio()))

    def apply(self, op: str, *operands: Any) -> Any:
        x, y = operands[0], operands[-1]
        if op == "maximum":
            return np.where(x[..., :1] >= y[..., :1], x, y)
        if op == "divide":
            return x * _inverse(y, _MODULI) % _MODULI
        if op in ("add", "subtract", "multiply", "square"):
            return getattr(np, op)(*operands) % _MODULI
        result = _hash(UNARY.index(op), x[..., :1], _MODULI)
        if op == "exp":
            result[..., :1] = _power(4, x[..., 1:], _P)
        return result

    def fold(self, op: str, operand: Any, axis: int) -> Any:
        if op == "sum":
            return operand.sum(axis, keepdims=True) % _MODULI
        return np.take_along_axis(operand, operand[..., :1].argmax(axis, keepdims=True), axis)

    def factor(self, operand: Any) -> Any:
        return operand

    def agree(self, first: Any, second: Any) -> bool:
        return bool(first.shape == second.shape and (first[..., 0] == second[..., 0]).all())


_power = np.frompyfunc(pow, 3, 1)
_inverse = np.frompyfunc(lambda x, modulus: x and pow(x, -1, modulus), 2, 1)
_hash = np.frompyfunc(lambda salt, x, modulus: hash((salt, x, modulus, x >> 32)) % modulus, 3, 1)
