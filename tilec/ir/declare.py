"""How an op is declared. The IRDL, the verifier, the builder and the reference page all derive from this."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from mlir import ir

MAX_MIXED = 16
"""IRDL gives a variadic group one type, so a list of mixed types is this many optional values."""


class Effect(Enum):
    NONE = "pure"
    READ = "reads memory"
    WRITE = "writes global memory"
    ORDERED = "keeps its place"


class Invalid(Exception):
    """An op breaks its declaration."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


@dataclass(frozen=True)
class Attribute:
    kind: type
    """int, bool, str, tuple (of integers) or ir.FlatSymbolRefAttr."""
    default: Any = None
    """Without one, the attribute is required."""
    choices: tuple[str, ...] = ()


def one_of(*choices: str, default: str | None = None) -> Attribute:
    return Attribute(str, default, choices)


@dataclass(frozen=True)
class Declaration:
    """Operands and results are written `name: kind`; the last may be `*name: kind`, any number of mixed types.

    A kind is any, tile, buffer, ring, i1 or i32.
    """

    name: str
    summary: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    effect: Effect
    check: Callable[..., None]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)


DECLARATIONS: dict[str, Declaration] = {}


def declare(
    operands: str = "", results: str = "", effect: Effect = Effect.NONE, **attributes: Attribute
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Declares `tile.<function name>`. The function gets the op, then its operands, then its results, and checks them.

    A mixed list arrives as one list.
    """

    def register(check: Callable[..., None]) -> Callable[..., None]:
        name = "tile." + check.__name__.rstrip("_")
        groups = [tuple(filter(None, map(str.strip, text.split(",")))) for text in (operands, results)]
        DECLARATIONS[name] = Declaration(
            name, inspect.getdoc(check) or "", groups[0], groups[1], effect, check, attributes
        )
        return check

    return register


def is_mixed(group: tuple[str, ...]) -> bool:
    return bool(group) and group[-1].startswith("*")


def to_attribute(value: Any) -> ir.Attribute:
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    return ir.DenseI64ArrayAttr.get(list(value))


def from_attribute(stored: ir.Attribute) -> Any:
    if isinstance(stored, ir.DenseI64ArrayAttr):
        return tuple(stored)
    if isinstance(stored, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return stored.value
    return stored


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    """An op's attribute as a Python value; if absent, its declared default, else `default`."""
    attributes = op.attributes
    if name in attributes:
        return from_attribute(attributes[name])
    declared = DECLARATIONS.get(op.operation.name)
    return declared.attributes[name].default if declared and name in declared.attributes else default


def set_attribute(op: ir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)
