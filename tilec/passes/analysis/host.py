"""Scalars that a launch can work out before the kernel runs."""

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.traverse import constant_of, owner_of, position_of
from tilec.launch_plan import Formula

_OPERATORS = {"addi": "add", "subi": "sub", "muli": "mul", "divsi": "div", "minsi": "min", "maxsi": "max"}
_MOST_OPS = 200


def on_host(value: ir.Value, per_program: bool = False) -> Formula | None:
    """A scalar as a formula of the arguments, and of the program id if that is allowed."""
    budget = iter(range(_MOST_OPS))

    def formula(value: ir.Value) -> Formula | None:
        op = owner_of(value)
        name = op.name.removeprefix("arith.")
        if (number := constant_of(value)) is not None:
            return int(number)
        if name == "func.func":
            return "argument", position_of(value)
        if name == "tile.program_id" and per_program:
            return "program", attribute(op, "axis")
        if next(budget, None) is None or name not in (*_OPERATORS, "extsi", "tile.hint"):
            return None
        operands = [formula(operand) for operand in op.operands]
        return None if None in operands else (_OPERATORS[name], *operands) if name in _OPERATORS else operands[0]

    return formula(value)
