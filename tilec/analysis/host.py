"""Scalars that a launch can work out before the kernel runs."""

from mlir import ir

from tilec.ir.ops import Hint, ProgramId
from tilec.ir.traverse import applies, constant_of, owner_of, position_of
from tilec.ir.types import bits_of, is_integer
from tilec.ir.upstream import Function, Operator
from tilec.launch_plan import Formula

_WRAPPING: dict[Operator, str] = {"addi": "add", "subi": "sub", "muli": "mul"}
_OPERATORS: dict[Operator, str] = {**_WRAPPING, "divsi": "div", "minsi": "min", "maxsi": "max"}
_MOST_OPS = 200


def on_host(value: ir.Value, per_program: bool = False) -> Formula | None:
    """A scalar as a formula of the arguments, and of the program id if that is allowed.

    It is what the kernel computes: arithmetic wraps, and an unsigned argument is read by its bits.
    """
    budget = iter(range(_MOST_OPS))

    def formula(value: ir.Value) -> Formula | None:
        op = owner_of(value)
        if not is_integer(value) or bits_of(value) == 1:
            return None
        if (number := constant_of(value)) is not None:
            return int(number)
        if isinstance(op, Function):
            return "signed", ("argument", position_of(value)), bits_of(value)
        if isinstance(op, ProgramId) and per_program:
            return "program", op.axis
        if next(budget, None) is None or not (isinstance(op, Hint) or applies(op, *_OPERATORS, "extsi")):
            return None
        operands = [formula(operand) for operand in op.operands]
        if None in operands or not applies(op, *_OPERATORS):
            return None if None in operands else operands[0]
        exact = _OPERATORS[op.operator], *operands
        return ("signed", exact, bits_of(value)) if op.operator in _WRAPPING else exact

    return formula(value)
