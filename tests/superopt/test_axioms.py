"""Each axiom holds on numbers, for operands with any axes that its conditions allow."""

import itertools
import random

import numpy as np
import pytest

from tilec.superopt.arithmetics import Floats
from tilec.superopt.axioms import axioms
from tilec.superopt.terms import BINARY, FOLDS, UNARY

AXES, PARALLEL = (0, 1, 2), (3, 4)
EXTENTS = (4, 4, 4, 2, 2)
CASES_WANTED, MOST_DRAWS = 20, 20_000
CHOICES = {"a": AXES, "b": AXES, "p": PARALLEL, "q": PARALLEL, "f": UNARY, "g": tuple(BINARY), "fold": FOLDS}
FLOATS = Floats(np.float64)


class IllFormed(Exception):
    pass


def require(condition):
    if not condition:
        raise IllFormed


def axes_of(tensor):
    """A tensor has all five dimensions, and extent 1 along those that it lacks."""
    return {axis for axis, extent in enumerate(tensor.shape) if extent > 1}


class Binding(dict):
    def __init__(self, seed):
        self.random = random.Random(seed)

    def __missing__(self, name):
        draw = self.random
        if name in CHOICES:
            self[name] = draw.choice(CHOICES[name])
        else:
            shape = [n if draw.random() < (0.6 if axis in AXES else 0.3) else 1 for axis, n in enumerate(EXTENTS)]
            self[name] = np.array([draw.uniform(0.5, 2) for _ in range(np.prod(shape))]).reshape(shape)
        return self[name]

    def holds(self, condition):
        subject, relation, other = self[condition.subject], condition.relation, self[condition.object]
        if relation == "!=":
            return subject != other
        is_inside = axes_of(subject) <= axes_of(other) if "within" in relation else subject in axes_of(other)
        return is_inside != relation.startswith("not")

    def value(self, pattern):
        if isinstance(pattern, str):
            return self[pattern]
        op, args = self[pattern[0]] if pattern[0] in CHOICES else pattern[0], list(map(self.value, pattern[1:]))
        if op == "one":
            return np.ones([1] * len(EXTENTS))
        if op in UNARY or op in BINARY:
            require(all(m == n or 1 in (m, n) for m, n in zip(args[0].shape, args[-1].shape)))
            return FLOATS.apply(op, *args)
        if op in FOLDS:
            require(args[0] in axes_of(args[1]))
            return FLOATS.fold(op, args[1], args[0])
        if op == "matmul":
            axis, left, right = args
            require(axis in axes_of(left) & axes_of(right))
            require(all(m == n or 1 in (m, n) for m, n in zip(left.shape, right.shape)))
            return (left * right).sum(axis, keepdims=True)
        tensor, axis, parallel = args[0], args[1], args[-1]
        require(axis in axes_of(tensor) or op == "repl")
        require((parallel in axes_of(tensor)) != (op in ("part", "repl")))
        if op == "part":
            return np.concatenate(np.split(tensor, 2, axis), parallel)
        if op == "repl":
            return np.concatenate([tensor, tensor], parallel)
        pieces = np.split(tensor, 2, parallel)
        joined = {"comb": lambda *both: np.concatenate(both, axis), "red": np.add, "top": np.maximum}
        return pieces[0] if op == "pick" else joined[op](*pieces)


def verdicts(axiom):
    """For each case in which it applies, whether its sides are equal."""
    for binding in map(Binding, range(MOST_DRAWS)):
        try:
            require(all(map(binding.holds, axiom.conditions)))
            left = binding.value(axiom.left)
        except IllFormed:
            continue
        try:
            right = binding.value(axiom.right)
            yield left.shape == right.shape and np.allclose(left, right, rtol=1e-9, atol=1e-12)
        except IllFormed:
            yield False


@pytest.mark.parametrize("axiom", axioms(), ids=lambda axiom: axiom.name)
def test_it_holds(axiom):
    assert list(itertools.islice(verdicts(axiom), CASES_WANTED)) == [True] * CASES_WANTED


@pytest.mark.parametrize(
    "name", ["divisor-leaves-matmul", "factor-leaves-sum", "softmax-ignores-shift", "fold-across-parts"]
)
def test_it_fails_without_its_side_condition(name):
    axiom = next(axiom for axiom in axioms() if axiom.name == name)
    assert not all(verdicts(axiom._replace(conditions=axiom.conditions[1:])))
