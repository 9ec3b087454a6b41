"""The operations of an epilogue, and how ATen's pointwise operators are written in them.

A value is fp32 or bool while it is worked on, and is rounded wherever eager mode would round it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tilec.runtime.arrays.readers import element_type

aten, prims = torch.ops.aten, torch.ops.prims

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")
TYPES = ("bool", "float32", *HALVES, *FP8)

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LOGIC = {"logical_and": "{} & {}", "logical_or": "{} | {}", "logical_xor": "{} ^ {}", "logical_not": "~{}"}
_IN_LANGUAGE = ("abs", "ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sigmoid", "sin")
_IN_LIBDEVICE = ("expm1", "log1p", "tanh")
OPERATIONS = {
    "clone": "{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "{} * -1.0",
    "reciprocal": "1.0 / {}",
    "sqrt": "tl.sqrt_rn({})",
    "round": "libdevice.rint({})",
    "pow": "libdevice.pow({}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "where": "tl.where({}, {}, {})",
    **{name: f"tl.{name}({{}})" for name in _IN_LANGUAGE},
    **{name: f"libdevice.{name}({{}})" for name in _IN_LIBDEVICE},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in COMPARISONS.items()},
    **LOGIC,
}
"""Each one's text in the tile language. Its name is that of the function in `torch` with the same meaning."""
COSTLY = {*_IN_LANGUAGE, *_IN_LIBDEVICE, "div", "reciprocal", "sqrt", "pow"} - {"abs", "ceil", "floor"}
"""Those that take a special function unit, or many instructions."""


class Apply(NamedTuple):
    """An operation on nodes of the graph, numbers, and other such terms."""

    operation: str
    operands: tuple[Any, ...]
    dtype: str | None = None
    """The type that it is rounded to, if it is an operand and is rounded."""


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def operand_types(operation: str, count: int) -> list[str]:
    if operation == "where":
        return ["bool", "float32", "float32"]
    return ["bool" if operation in LOGIC else "float32"] * count


def result_type(operation: str) -> str:
    return "bool" if operation in LOGIC or operation in COMPARISONS else "float32"


def scaled(term: Any, factor: Any) -> Any:
    return term if isinstance(factor, int | float) and factor == 1 else Apply("mul", (term, factor))


def term_of(node: Any) -> Any:
    """What a node computes, before it is rounded to its type. None if an epilogue cannot."""
    translate = _TRANSLATIONS.get(getattr(node.target, "overloadpacket", None))
    try:
        return translate(*node.args, **node.kwargs) if translate else None
    except TypeError:  # An overload with other parameters, such as a rounding mode.
        return None


def leaves_of(term: Any) -> list[Any]:
    return [leaf for operand in term.operands for leaf in leaves_of(operand)] if isinstance(term, Apply) else [term]


def _applying(operation: str) -> Callable[..., Any]:
    count = OPERATIONS[operation].count("{}")
    return lambda *operands: Apply(operation, operands) if len(operands) == count else None


def _comparing(operation: str) -> Callable[..., Any]:
    def compare(x: Any, y: Any) -> Any:
        values = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in (x, y)]
        is_plain = all(isinstance(value, torch.Tensor | int | float) for value in values)
        if is_plain and (dtype := torch.result_type(*values)) in (torch.float16, torch.bfloat16):
            x, y = rounded(x, dtype), rounded(y, dtype)  # As eager mode does, so that a bf16 0.1 equals 0.1.
        return Apply(operation, (x, y))

    return compare


def rounded(operand: Any, dtype: Any) -> Any:
    """A number, or a tensor of no axes, takes the type of the other operand."""
    if isinstance(operand, torch.fx.Node):
        return operand if operand.meta["val"].dtype == dtype else Apply("clone", (operand,), type_name(dtype))
    with np.errstate(over="ignore"):
        return float(np.float32(operand).astype(element_type(dtype).numpy))


def _power(base: Any, exponent: Any) -> Any:
    if exponent in (2, 3):
        square = Apply("mul", (base, base))
        return square if exponent == 2 else Apply("mul", (square, base))
    special = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent) if type(exponent) in (int, float) else None
    return Apply(special, (base,)) if special else Apply("pow", (base, exponent))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else Apply("maximum", (x, min))
    return x if max is None else Apply("minimum", (x, max))


_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): _applying(name) for name in OPERATIONS if name != "clone"},
    **{getattr(aten, name): _comparing(name) for name in COMPARISONS},
    # Integer nodes are refused earlier, so these operate on bools.
    **{getattr(aten, name.replace("logical", "bitwise")): _applying(name) for name in LOGIC},
    aten.add: lambda x, y, alpha=1: Apply("add", (x, scaled(y, alpha))),
    aten.sub: lambda x, y, alpha=1: Apply("sub", (x, scaled(y, alpha))),
    aten.pow: _power,
    aten.relu: lambda x: Apply("maximum", (x, 0)),
    aten.clamp: _clamp,
    aten.clamp_min: _applying("maximum"),
    aten.clamp_max: _applying("minimum"),
    aten.clone: lambda x, memory_format=None: x,
    aten.full: lambda shape, value, **placement: value,
    aten.scalar_tensor: lambda value, **placement: value,
    prims.convert_element_type: lambda x, dtype: x,
}
