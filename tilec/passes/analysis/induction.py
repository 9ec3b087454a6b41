"""Values that a loop carries and only adds to."""

from typing import NamedTuple

from mlir import ir

from tilec.ir.traverse import producer, terminator


class Increment(NamedTuple):
    amount: ir.Value
    """A scalar, if it is the same for the whole tile."""
    operator: str
    """"addi" or "subi"."""


def increments_of(body: ir.Block, index: int) -> list[Increment]:
    """What one trip of an `scf.for` adds to a carried value. Empty if the trip does anything else to it."""
    argument, following = body.arguments[1 + index], terminator(body).operands[index]
    increments: list[Increment] = []
    while following != argument:
        op = producer(following, "tile.addptr", "arith.addi", "arith.subi")
        if op is None:
            return []
        following, amount = op.operands
        if amount == argument and op.name == "arith.addi":
            following, amount = amount, following
        splat = producer(amount, "tile.splat")
        increments.append(
            Increment(splat.operands[0] if splat else amount, "subi" if op.name == "arith.subi" else "addi")
        )
    return increments
