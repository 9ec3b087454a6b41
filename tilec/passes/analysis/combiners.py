"""What is known about the scalar function that a reduction or a scan combines with."""

import math

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.module import function_named
from tilec.ir.traverse import body_of, ops_in
from tilec.ir.types import bits_of


def combiner_of(module: ir.Module, op: ir.Operation) -> ir.Block:
    return body_of(function_named(module, attribute(op, "combiner")))


def identity_of(combiner: ir.Block) -> float | None:
    """If the combiner is one commutative operator, the value that leaves the other operand as it is."""
    ops = ops_in(combiner)
    if (
        len(ops) != 2
        or set(ops[0].operands) != set(combiner.arguments)
        or list(ops[1].operands) != list(ops[0].results)
    ):
        return None
    half = 1 << (bits_of(ops[0].result) - 1)
    identities = {
        "addi": 0, "ori": 0, "xori": 0, "maxui": 0, "andi": -1, "minui": -1, "muli": 1,
        "maxsi": -half, "minsi": half - 1, "addf": -0.0, "mulf": 1.0,
        "maxnumf": math.nan, "minnumf": math.nan, "maximumf": -math.inf, "minimumf": math.inf,
    }  # fmt: skip
    return identities.get(ops[0].name.removeprefix("arith."))
