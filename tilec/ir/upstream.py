"""Classes for the ops of MLIR's `arith`, `math`, `scf` and `func` that tile IR uses. `builder` makes these."""

import types
import typing
from typing import ClassVar, Literal, TypeAlias

from mlir import ir

from tilec.ir.declare import Effect, Op, Operand, Operands, Trait, attribute

_Commutative: TypeAlias = Literal["addi", "muli", "andi", "ori", "xori", "minsi", "maxsi"]
_Arith: TypeAlias = Literal[
    _Commutative, "subi", "divsi", "divui", "remsi", "remui", "minui", "maxui", "shli", "shrsi", "shrui",
    "addf", "subf", "mulf", "divf", "remf", "negf", "minnumf", "maxnumf", "minimumf", "maximumf",
    "extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp", "fptosi", "fptoui", "bitcast",
]  # fmt: skip
_Math: TypeAlias = Literal[
    "absi", "absf", "floor", "ceil", "fma", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos", "erf"
]
Operator: TypeAlias = Literal[_Arith, _Math, "select", "cmpi", "cmpf"]

INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = (
    "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
)  # fmt: skip


class Constant(Op, name="arith.constant"):
    """`traverse.constant_of` reads it."""


class Arithmetic(Op, abstract=True, traits=[Trait.ELEMENTWISE]):
    """Any other op of `arith` or `math`. One with a single operand has only `lhs`."""

    operator: ClassVar[Operator]
    lhs: Operand
    rhs: Operand


class Select(Arithmetic, name="arith.select"):
    operator = "select"
    condition = property(lambda self: self.operands[0])
    if_true = property(lambda self: self.operands[1])
    if_false = property(lambda self: self.operands[2])


class CompareIntegers(Arithmetic, name="arith.cmpi"):
    operator = "cmpi"

    @property
    def predicate(self) -> str:
        return str(INTEGER_PREDICATES[attribute(self, "predicate")])


def _declare_operator(dialect: str, operator: str) -> None:
    traits = [Trait.COMMUTATIVE] * (operator in typing.get_args(_Commutative))
    settings = {"name": f"{dialect}.{operator}", "traits": traits}
    types.new_class(operator, (Arithmetic,), settings, lambda members: members.update(operator=operator))


for _dialect, _operators in (("arith", (*typing.get_args(_Arith), "cmpf")), ("math", typing.get_args(_Math))):
    for _operator in _operators:
        _declare_operator(_dialect, _operator)


class Control(Op, abstract=True):
    """An op with regions, each of one block."""

    @property
    def body(self) -> ir.Block:
        """The first."""
        return self.regions[0].blocks[0]


class Function(Control, name="func.func", effect=Effect.ORDERED):
    pass


class If(Control, name="scf.if"):
    condition: Operand


class Loop(Control, abstract=True):
    pass


class While(Loop, name="scf.while"):
    """Its first block tests, and its second is a trip."""


class For(Loop, name="scf.for"):
    start: Operand
    stop: Operand
    step: Operand
    initial: Operands

    @property
    def index(self) -> ir.Value:
        return self.body.arguments[0]

    @property
    def carried(self) -> list[ir.Value]:
        """Within a trip, the values that began as `initial`."""
        return list(self.body.arguments)[1:]

    def set_initial(self, position: int, value: ir.Value) -> None:
        self.set_operand(3 + position, value)


class Yield(Op, name="scf.yield", traits=[Trait.TERMINATOR]):
    pass


class Condition(Op, name="scf.condition", traits=[Trait.TERMINATOR]):
    goes_on: Operand
    forwarded: Operands


class Return(Op, name="func.return", effect=Effect.ORDERED, traits=[Trait.TERMINATOR]):
    pass
