"""Conversions between element types."""

from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.values import Operand, choice, digits_of, element_type, keep_digits, method, tensor


def filled(number: float, like: tensor) -> tensor:
    scalar = emitter().constant(number, like.dtype)
    return emit("tile.splat", [scalar], None, like.shape) if like.shape else scalar


def relabel(x: tensor, dtype: DType) -> tensor:
    """Between types that the IR does not tell apart, such as int32 and uint32."""
    return tensor(x.handle, dtype, x.shape) if x.known is None else emitter().constant(x.known, dtype)


def _convert_pointer(x: tensor, dtype: DType) -> tensor:
    if x.dtype.is_floating() or dtype.is_floating():
        raise CompilationError(f"cannot cast {x.dtype} to {dtype}; only pointers and integers convert to each other")
    if not dtype.is_ptr():
        return convert(emit("tile.ptr_cast", [x], dtypes.int64), dtype)
    return emit("tile.ptr_cast", [x if x.dtype.is_ptr() else convert(x, dtypes.int64)], dtype)


def _convert_float(x: tensor, dtype: DType) -> tensor:
    widths = {x.dtype.primitive_bitwidth, dtype.primitive_bitwidth}
    if len(widths) == 1 or (x.dtype.primitive_bitwidth < 32 and dtype.is_fp64()):
        return convert(convert(x, dtypes.float32), dtype)
    return emit("arith.extf" if dtype.primitive_bitwidth == max(widths) else "arith.truncf", [x], dtype)


def convert(x: tensor, dtype: DType) -> tensor:
    if dtype.primitive_bitwidth == 64 and (digits := digits_of(x)) is not None:
        x = digits() if callable(digits) else emitter().constant(digits, dtypes.float64)
    source = x.dtype
    if source == dtype:
        return x
    if (source, dtype) == (dtypes.uint32, dtypes.int32) and emitter().options.wide_offsets:
        # Unsigned arithmetic is meant to wrap, and the IR has no signs. `widen-offsets` stops at this pair of casts.
        return convert(convert(x, dtypes.int64), dtype)
    if source.mlir == dtype.mlir:
        return relabel(x, dtype)
    if source.is_ptr() or dtype.is_ptr():
        return _convert_pointer(x, dtype)
    if source.is_floating() and dtype.is_floating():
        return _convert_float(x, dtype)
    if (source.is_floating() and source.primitive_bitwidth < 32) or dtype.is_fp8():
        return convert(convert(x, dtypes.float32), dtype)
    if dtype.is_bool():
        name, predicate = ("arith.cmpf", "une") if source.is_floating() else ("arith.cmpi", "ne")
        return emit(name, [x, filled(0, x)], dtype, predicate=predicate)
    if source.is_floating() and dtype.primitive_bitwidth == 8:
        # Out of range, Triton keeps the low byte of 16 bits, and kernels that store biased exponents rely on that.
        return convert(convert(x, dtypes.int16 if dtype.is_int_signed() else dtypes.uint16), dtype)
    if source.is_floating():
        return emit("arith.fptosi" if dtype.is_int_signed() else "arith.fptoui", [x], dtype)
    if dtype.is_floating():
        return emit("arith.sitofp" if source.is_int_signed() else "arith.uitofp", [x], dtype)
    if dtype.primitive_bitwidth < source.primitive_bitwidth:
        return emit("arith.trunci", [x], dtype)
    return emit("arith.extsi" if source.is_int_signed() else "arith.extui", [x], dtype)


def reinterpret(x: tensor, dtype: DType) -> tensor:
    if x.dtype.mlir == dtype.mlir or x.dtype.is_ptr() or dtype.is_ptr():
        return convert(x, dtype)
    if x.dtype.primitive_bitwidth != dtype.primitive_bitwidth:
        raise CompilationError(f"cannot bitcast {x.dtype} to {dtype}, which has another width")
    return emit("arith.bitcast", [x], dtype)


def bits_of(x: tensor) -> tensor:
    """The same bits as a signed integer."""
    return reinterpret(x, dtypes.integer(x.dtype.primitive_bitwidth))


def truth(x: Operand) -> tensor:
    return convert(to_tensor(x), dtypes.int1)


def _toward_zero(x: tensor, dtype: DType) -> tensor:
    nearest = convert(x, dtype)
    wide = dtypes.float64 if x.dtype.is_fp64() else dtypes.float32
    overshot = emit("math.absf", [convert(nearest, wide)]) > emit("math.absf", [convert(x, wide)])
    return reinterpret(bits_of(nearest) - overshot, dtype)


@method
def cast(input: Operand, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> tensor:
    """Converts to `dtype`; also written `input.to(dtype)`. With `bitcast`, keeps the bits instead of the value.

    Floats truncate to integers. A narrower float is the nearest, ties to even, or the next toward zero if
    `fp_downcast_rounding` is "rtz"; fp8 saturates. To `int1` is `!= 0`.
    """
    x, target = to_tensor(input), element_type(dtype)
    if bitcast:
        return keep_digits(reinterpret(x, target), None)
    if fp_downcast_rounding is not None and x.dtype != target:
        rounding = choice(fp_downcast_rounding, ("rtne", "rtz"), "fp_downcast_rounding")
        if not (x.dtype.is_floating() and target.is_floating() and target.itemsize < x.dtype.itemsize):
            raise CompilationError(f"fp_downcast_rounding applies to narrowing a float, not to {x.dtype} to {target}")
        if rounding == "rtz":
            return _toward_zero(x, target)
    return keep_digits(convert(x, target), None)


setattr(tensor, "to", cast)  # noqa: B010
