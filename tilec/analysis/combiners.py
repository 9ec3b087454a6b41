"""What is known about the scalar function that a reduction or a scan combines with."""

import math

from mlir import ir

from tilec.ir.module import function_named
from tilec.ir.ops import Fold
from tilec.ir.traverse import ops_in, producer, terminator
from tilec.ir.types import bits_of
from tilec.ir.upstream import Arithmetic, Operator


def combiner_of(module: ir.Module, op: Fold) -> ir.Block:
    return function_named(module, op.combiner).body


def _sole_op(combiner: ir.Block) -> Arithmetic | None:
    first, *rest = ops_in(combiner)
    if not isinstance(first, Arithmetic) or len(rest) != 1:
        return None
    is_whole = set(first.operands) == set(combiner.arguments) and list(rest[0].operands) == [first.result]
    return first if is_whole else None


def sole_operator(combiner: ir.Block) -> Operator | None:
    """The operator, if the combiner does nothing but apply one to its two arguments."""
    return op.operator if (op := _sole_op(combiner)) else None


def identity_of(combiner: ir.Block) -> float | None:
    """If the combiner is one commutative operator, the value that leaves the other operand as it is."""
    return _identity(op) if (op := _sole_op(combiner)) else None


def commutes(combiner: ir.Block) -> bool:
    """Whether each result is one commutative operator of its own pair of operands."""
    arguments, results = list(combiner.arguments), list(terminator(combiner).operands)
    pairs = zip(arguments, arguments[len(results) :], map(producer, results), strict=False)
    return all(
        isinstance(op, Arithmetic) and set(op.operands) == {left, right} and _identity(op) is not None
        for left, right, op in pairs
    )


def _identity(op: Arithmetic) -> float | None:
    half = 1 << (bits_of(op.result) - 1)
    identities: dict[Operator, float] = {
        "addi": 0, "ori": 0, "xori": 0, "maxui": 0, "andi": -1, "minui": -1, "muli": 1,
        "maxsi": -half, "minsi": half - 1, "addf": -0.0, "mulf": 1.0,
        "maxnumf": math.nan, "minnumf": math.nan, "maximumf": -math.inf, "minimumf": math.inf,
    }  # fmt: skip
    return identities.get(op.operator)
