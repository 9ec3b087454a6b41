"""Python's operators on tensors, and the elementwise functions that go with them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.casts import convert, filled, truth
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.promotion import as_type, common_type, operation_type, promote, widen_bfloat16
from tilec.language.shapes import stretch_all
from tilec.language.values import Digits, Function, Operand, describe, digits_of, keep_digits, method, tensor


class PropagateNan(enum.Enum):
    """Whether `minimum`, `maximum` and `clamp` give NaN when an operand is NaN (ALL), or ignore it (NONE)."""

    NONE = 0
    ALL = 0xFFFF


def operator(name: str) -> Callable[[Function], Function]:
    """Makes a function the meaning of `__name__` and of its reflection."""

    def attach(function: Function) -> Function:
        setattr(tensor, f"__{name}__", function)
        setattr(tensor, f"__r{name}__", lambda right, left: function(left, right))
        return function

    return attach


def _is_pointer(x: Operand) -> bool:
    return isinstance(x, tensor) and x.dtype.is_ptr()


def _numeric_type(symbol: str, x: Operand, y: Operand) -> DType:
    if _is_pointer(x) or _is_pointer(y):
        raise CompilationError(f"`{symbol}` does not apply to {describe(x)} and {describe(y)}; is a tl.load missing?")
    return operation_type(x, y)


def _integer_type(symbol: str, x: Operand, y: Operand) -> DType:
    dtype = _numeric_type(symbol, x, y)
    if not dtype.is_int():
        raise CompilationError(f"`{symbol}` needs integers or booleans, not {describe(x)} and {describe(y)}")
    return dtype


def _apply(dtype: DType, x: Operand, y: Operand, signed: str, unsigned: str = "", floating: str = "") -> tensor:
    name = floating if dtype.is_floating() else unsigned if dtype.is_int_unsigned() and unsigned else signed
    operands = [as_type(x, dtype), as_type(y, dtype)]
    if dtype.is_fp8():
        operands = [convert(operand, dtypes.float32) for operand in operands]
    result = convert(emit(f"arith.{name}", stretch_all(*operands)), dtype)
    if dtype.is_fp32() and result.known is not None and None not in (digits_of(x), digits_of(y)):
        return keep_digits(result, _apply(dtypes.float64, x, y, signed, unsigned, floating).known)
    return result


def _offset(x: Operand) -> tensor:
    offset = to_tensor(x)
    if not offset.dtype.is_int():
        raise CompilationError(f"a pointer moves by an integer, not by {describe(x)}")
    is_wide = offset.dtype.primitive_bitwidth == 64 or offset.dtype.is_int_unsigned()
    return convert(offset, dtypes.int64 if is_wide else dtypes.int32)


@operator("add")
def add(x: Operand, y: Operand, sanitize_overflow: bool = True) -> tensor:
    """`x + y`. Integers wrap, whatever `sanitize_overflow` says. A pointer moves by elements."""
    if _is_pointer(x) or _is_pointer(y):
        pointer, offset = (x, y) if _is_pointer(x) else (y, x)
        return emit("tile.addptr", stretch_all(pointer, _offset(offset)))
    return _apply(operation_type(x, y), x, y, "addi", floating="addf")


@operator("sub")
def sub(x: Operand, y: Operand, sanitize_overflow: bool = True) -> tensor:
    """`x - y`. Integers wrap, whatever `sanitize_overflow` says."""
    if _is_pointer(x):
        return add(x, -_offset(y))
    return _apply(_numeric_type("-", x, y), x, y, "subi", floating="subf")


@operator("mul")
def mul(x: Operand, y: Operand, sanitize_overflow: bool = True) -> tensor:
    """`x * y`. Integers wrap, whatever `sanitize_overflow` says."""
    return _apply(_numeric_type("*", x, y), x, y, "muli", floating="mulf")


def _require_one_signedness(symbol: str, x: Operand, y: Operand) -> None:
    if isinstance(x, tensor) and isinstance(y, tensor) and x.dtype.is_int_signed() != y.dtype.is_int_signed():
        raise CompilationError(
            f"`{symbol}` cannot mix signed and unsigned ({x.dtype} and {y.dtype}); cast one with .to()"
        )


@operator("truediv")
def _divide(x: Operand, y: Operand) -> tensor:
    dtype = dtypes.float64 if _numeric_type("/", x, y).is_fp64() else dtypes.float32
    return _apply(dtype, x, y, "", floating="divf")


@operator("floordiv")
def _quotient(x: Operand, y: Operand) -> tensor:
    dtype = _integer_type("//", x, y)
    _require_one_signedness("//", x, y)
    return _apply(dtype, x, y, "divsi", "divui")


@operator("mod")
def _remainder(x: Operand, y: Operand) -> tensor:
    dtype = _numeric_type("%", x, y)
    if dtype.is_int():
        _require_one_signedness("%", x, y)
    elif not dtype.is_fp64():
        dtype = dtypes.float32
    return _apply(dtype, x, y, "remsi", "remui", "remf")


@operator("rshift")
def _shift_right(x: Operand, y: Operand) -> tensor:
    is_signed = (x if isinstance(x, tensor) else y).dtype.is_int_signed()
    return _apply(_integer_type(">>", x, y), x, y, "shrsi" if is_signed else "shrui")


def _bitwise(symbol: str, name: str) -> Callable[[Operand, Operand], tensor]:
    return lambda x, y: _apply(_integer_type(symbol, x, y), x, y, name)


for _name, _symbol, _op in (("and", "&", "andi"), ("or", "|", "ori"), ("xor", "^", "xori"), ("lshift", "<<", "shli")):
    operator(_name)(_bitwise(_symbol, _op))


@method
def __neg__(x: tensor) -> tensor:
    _numeric_type("-", 0, x)
    return sub(filled(0, x) if digits_of(x) is None else 0, x)


@method
def __pos__(x: tensor) -> tensor:
    return x


@method
def __invert__(x: tensor) -> tensor:
    if not x.dtype.is_int():
        raise CompilationError(f"`~` needs integers or booleans, not {describe(x)}")
    return emit("arith.xori", [x, filled(-1, x)])


def _as_address(x: tensor, is_ordered: bool) -> tensor:
    """One side of a comparison with a pointer. Any integer may stand for null, but `i < pointer` is a slip."""
    if x.dtype.is_floating() or (is_ordered and x.dtype not in (dtypes.int64, dtypes.uint64) and not _is_pointer(x)):
        raise CompilationError(f"cannot compare a pointer with {describe(x)}; tl.load gives what it points to")
    return convert(x, dtypes.uint64)


def _comparison(relation: str) -> Callable[[tensor, Operand], Any]:
    def compare(x: tensor, y: Operand) -> Any:
        if relation in ("eq", "ne") and not isinstance(y, tensor | int | float):
            return relation == "ne"
        # A number is not weak here, so that `byte < 300` means what it says.
        operands = [x, to_tensor(y)]
        if any(map(_is_pointer, operands)):
            operands = [_as_address(side, is_ordered=relation not in ("eq", "ne")) for side in operands]
        dtype = operation_type(*operands)
        dtype = dtypes.float32 if dtype.is_fp8() else dtype
        if dtype.is_floating():
            name, prefix = "arith.cmpf", "u" if relation == "ne" else "o"
        else:
            name, prefix = "arith.cmpi", "" if relation in ("eq", "ne") else "s" if dtype.is_int_signed() else "u"
        operands = stretch_all(*(convert(operand, dtype) for operand in operands))
        return emit(name, operands, dtypes.int1, predicate=prefix + relation)

    return compare


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(tensor, f"__{_name}__", _comparison(_name))


@method
def logical_and(x: Operand, y: Operand) -> Any:
    return truth(x) & truth(y)


@method
def logical_or(x: Operand, y: Operand) -> Any:
    return truth(x) | truth(y)


@dataclass(frozen=True, eq=False)
class _Selection:
    """A `where` among Python's numbers, which is made again if it is wanted in fp64."""

    condition: tensor
    arms: tuple[Digits, Digits]

    def __call__(self) -> tensor:
        """No recursion, since a table of constants may be a long chain of these."""
        made: dict[Digits, tensor] = {}
        pending = [self]
        while pending:
            last = pending[-1]
            if missing := [arm for arm in last.arms if isinstance(arm, _Selection) and arm not in made]:
                pending.append(missing[0])
            else:
                arms = (made[arm] if callable(arm) else emitter().constant(arm, dtypes.float64) for arm in last.arms)
                made[pending.pop()] = where(last.condition, *arms)
        return made[self]


def where(condition: Operand, x: Operand, y: Operand) -> tensor:
    """`x` where the condition is true or non-zero, and `y` elsewhere. Both are always computed."""
    operands = stretch_all(truth(condition), *promote(x, y))
    result = emit("arith.select", operands, operands[1].dtype)
    if result.dtype.is_fp32() and (if_true := digits_of(x)) is not None and (if_false := digits_of(y)) is not None:
        return keep_digits(result, _Selection(operands[0], (if_true, if_false)))
    return result


def extreme(which: str, x: Operand, y: Operand, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    if not isinstance(propagate_nan, PropagateNan):
        raise CompilationError(f"propagate_nan must be tl.PropagateNan.NONE or .ALL, not {describe(propagate_nan)}")
    floating = f"{which}imumf" if propagate_nan is PropagateNan.ALL else f"{which}numf"
    return _apply(_numeric_type(which, x, y), x, y, f"{which}si", f"{which}ui", floating)


def minimum(x: Operand, y: Operand, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The smaller of each pair. bf16 gives fp32, and so does a Python float beside a narrower type."""
    return extreme("min", widen_bfloat16(x), widen_bfloat16(y), propagate_nan)


def maximum(x: Operand, y: Operand, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The larger of each pair. bf16 gives fp32, and so does a Python float beside a narrower type."""
    return extreme("max", widen_bfloat16(x), widen_bfloat16(y), propagate_nan)


def clamp(x: Operand, min: Operand, max: Operand, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """`x` held between `min` and `max`, with the types of `maximum` and `minimum`."""
    value, low, high = map(widen_bfloat16, (x, min, max))
    dtype = common_type(_numeric_type("clamp", low, high), _numeric_type("clamp", value, low))
    return minimum(maximum(value, convert(low, dtype), propagate_nan), high, propagate_nan)


@method
def cdiv(x: Operand, div: Operand) -> Any:
    """`x / div` rounded up, for positive integers. Of two constants it is a constant."""
    return (x + (div - 1)) // div
