"""The type in which two operands meet."""

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.emitter import emitter, to_tensor
from tilec.language.values import Operand, fits, literal_type, tensor


def kind(dtype: DType) -> int:
    """Booleans, then integers, then floats."""
    return 2 if dtype.is_floating() else 0 if dtype.is_bool() else 1


def common_type(a: DType, b: DType) -> DType:
    if a == b:
        return a
    if a.is_ptr() or b.is_ptr():
        raise CompilationError(f"{a} and {b} have no common type")
    if a.is_int() and b.is_int():
        return max(a, b, key=lambda dtype: (dtype.primitive_bitwidth, dtype.is_int_unsigned()))
    for dtype in (dtypes.float64, dtypes.float32, dtypes.float16):
        if dtype in (a, b):
            return dtype
    return dtypes.float16 if a.is_fp8() and b.is_fp8() else dtypes.float32


def _type_of(operand: Operand) -> DType:
    return literal_type(operand) if isinstance(operand, int | float) else to_tensor(operand).dtype


def operation_type(x: Operand, y: Operand) -> DType:
    """A Python number is weak: it takes the other's type, unless it is of a higher kind."""
    a, b = _type_of(x), _type_of(y)
    if isinstance(x, tensor) != isinstance(y, tensor):
        strong, weak = (a, b) if isinstance(x, tensor) else (b, a)
        if kind(weak) <= kind(strong) and not strong.is_ptr():
            return strong
    return common_type(a, b)


def as_type(operand: Operand, dtype: DType) -> tensor:
    if isinstance(operand, tensor):
        return convert(operand, dtype)
    if not fits(operand, dtype):
        raise CompilationError(f"{operand} does not fit in {dtype}, the other operand's type; cast that one with .to()")
    return emitter().constant(operand, dtype)


def promote(x: Operand, y: Operand) -> tuple[tensor, tensor]:
    dtype = operation_type(x, y)
    return as_type(x, dtype), as_type(y, dtype)


def widen_narrow_float(x: tensor) -> tensor:
    return convert(x, dtypes.float32) if x.dtype.is_floating() and x.dtype.itemsize < 4 else x


def widen_bfloat16(x: Operand) -> tensor:
    value = to_tensor(x)
    return convert(value, dtypes.float32) if value.dtype.is_bf16() else value
