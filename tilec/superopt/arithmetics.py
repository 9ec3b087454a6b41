"""Two meanings for the operators: in floating point, and exactly, over finite fields."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tilec.superopt.terms import UNARY

_LAST_PRIME = 2**61 - 1
_erf = np.vectorize(math.erf, otypes=[float])
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: (x / 2 * (1 + _erf(x / math.sqrt(2)))).astype(x.dtype),
    "relu": lambda x: np.maximum(x, 0),
}


class Arithmetic(Protocol):
    def constant(self, value: float) -> Any: ...
    def apply(self, op: str, *operands: Any) -> Any: ...
    def fold(self, op: str, operand: Any, axis: int) -> Any:
        """Keeps the axis, with extent 1."""

    def factor(self, operand: Any) -> Any:
        """An operand as a matmul sees it, after conversion to the inputs' type."""


class Floats:
    def __init__(self, dtype: type[np.floating[Any]], largest_factor: float = np.inf) -> None:
        self._dtype, self._largest_factor = dtype, largest_factor

    def constant(self, value: Any) -> Any:
        return np.asarray(value, self._dtype)

    def apply(self, op: str, *operands: Any) -> Any:
        return (ACTIVATIONS.get(op) or getattr(np, op))(*operands)

    def fold(self, op: str, operand: Any, axis: int) -> Any:
        return getattr(np, op)(operand, axis, keepdims=True)

    def factor(self, operand: Any) -> Any:
        """It has the range of a narrow type but not its rounding, which a softmax of large values would magnify."""
        return np.where(abs(operand) > self._largest_factor, np.inf, operand)


class Fields:
    """A number is a residue modulo each of several primes, along a last axis.

    An exponential makes each residue by raising a root of unity to the next, so that exp(a + b) is exp(a) * exp(b).
    That takes one more prime for each level of nesting. The other functions are hashes of the first residue, and the
    maximum goes by it too.
    """

    def __init__(self, nested_exponentials: int) -> None:
        primes, roots = [_LAST_PRIME], list[int]()
        for _ in range(nested_exponentials):
            prime, root = _field_with_root(primes[0])
            primes, roots = [prime, *primes], [root, *roots]
        self._primes, self._roots = np.array(primes, object), np.array(roots, object)

    def random(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return generator.integers(1, _LAST_PRIME, (*shape, len(self._primes))).astype(object)

    def constant(self, value: float) -> Any:
        return self.apply("divide", *(whole % self._primes for whole in value.as_integer_ratio()))

    def apply(self, op: str, *operands: Any) -> Any:
        x, y = operands[0], operands[-1]
        if op == "maximum":
            return np.where(x[..., :1] >= y[..., :1], x, y)
        if op == "divide":
            return x * _inverse(y, self._primes) % self._primes
        if op in ("add", "subtract", "multiply", "square"):
            return getattr(np, op)(*operands) % self._primes
        result = _hash(UNARY.index(op), x[..., :1], self._primes)
        if op == "exp":
            result[..., :-1] = _power(self._roots, x[..., 1:], self._primes[:-1])
        return result

    def fold(self, op: str, operand: Any, axis: int) -> Any:
        if op == "sum":
            return operand.sum(axis, keepdims=True) % self._primes
        return np.take_along_axis(operand, operand[..., :1].argmax(axis, keepdims=True), axis)

    def factor(self, operand: Any) -> Any:
        return operand

    def agree(self, first: Any, second: Any) -> bool:
        return bool(first.shape == second.shape and (first[..., 0] == second[..., 0]).all())


def _field_with_root(order: int) -> tuple[int, int]:
    """A prime, by Pocklington's test, and a root of unity modulo it that has this prime order."""
    for factor in itertools.count(2, 2):
        prime = factor * order + 1
        root = pow(2, factor, prime)
        if pow(root, order, prime) == 1 and math.gcd(root - 1, prime) == 1:
            break
    return prime, root


_power = np.frompyfunc(pow, 3, 1)
_inverse = np.frompyfunc(lambda x, modulus: x and pow(x, -1, modulus), 2, 1)
_hash = np.frompyfunc(lambda salt, x, modulus: hash((salt, x, modulus, x >> 32)) % modulus, 3, 1)
