"""Values that a loop carries and only adds to."""

from typing import Literal, NamedTuple

from mlir import ir

from tilec.ir.ops import AddPtr
from tilec.ir.traverse import applies, arithmetic_of, producer, scalar_behind, terminator
from tilec.ir.upstream import For


class Increment(NamedTuple):
    amount: ir.Value
    """A scalar, if it is the same for the whole tile."""
    operator: Literal["addi", "subi"]


def increments_of(loop: For, position: int) -> list[Increment]:
    """What one trip adds to a carried value. Empty if the trip does anything else to it."""
    argument, following = loop.carried[position], terminator(loop.body).operands[position]
    increments: list[Increment] = []
    while following != argument:
        op = producer(following, AddPtr) or arithmetic_of(following, "addi", "subi")
        if op is None:
            return []
        following, amount = op.operands
        if amount == argument and applies(op, "addi"):
            following, amount = amount, following
        increments.append(Increment(scalar_behind(amount), "subi" if applies(op, "subi") else "addi"))
    return increments
