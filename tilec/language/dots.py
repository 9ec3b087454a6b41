"""Matrix products."""

import math
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.arithmetic import operator, where
from tilec.language.casts import convert, reinterpret
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.math import fma
from tilec.language.shapes import expand_dims, interleave, trans, with_shape, zeros
from tilec.language.values import Operand, Shape, choice, constant_int, describe, element_type, tensor

_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_FP8_DEPTH = 32
"""The products that one instruction sums."""
_FORMATS = {
    "e2m1": dtypes.uint8,
    "e4m3": dtypes.float8e4nv,
    "e5m2": dtypes.float8e5,
    "bf16": dtypes.bfloat16,
    "fp16": dtypes.float16,
}


def _product_shape(a: tensor, b: tensor) -> Shape:
    if len(a.shape) < 2 or len(a.shape) != len(b.shape) or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise CompilationError(
            f"a dot needs shapes [..., M, K] and [..., K, N], not {list(a.shape)} and {list(b.shape)}"
        )
    return (*a.shape[:-1], b.shape[-1])


def _accumulator_type(a: DType, b: DType, wanted: DType) -> DType:
    if a != b and not (a.is_fp8() and b.is_fp8()):
        raise CompilationError(f"the operands of a dot must have one type, not {a} and {b}; cast one with .to()")
    if not a.is_floating() and a != dtypes.int8:
        raise CompilationError(f"a dot takes floats or int8, not {a}")
    if a.is_int():
        return dtypes.int32
    return a if a.is_fp64() or (a.is_fp16() and wanted.is_fp16()) else dtypes.float32


def _multiply(a: tensor, b: tensor, acc: tensor, precision: str = "tf32", **part: Any) -> tensor:
    operands = [a, b, acc]
    if len(acc.shape) > 3:
        operands = [with_shape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])) for x in operands]
    product = emit("tile.dot", operands, acc.dtype, operands[2].shape, precision=precision, **part)
    return with_shape(product, acc.shape)


def _multiply_in_runs(a: tensor, b: tensor, acc: tensor, most: int) -> tensor:
    """wgmma sums fp8 products with fewer bits than fp32 has. This adds each run of them to `acc` in full."""
    depth, run = a.shape[-1], max(most - most % _FP8_DEPTH, _FP8_DEPTH)
    for start in range(0, depth, run):
        part = {"k_range": (start, min(start + run, depth))} if run < depth else {}
        # A plain sum would be folded back into the dot.
        acc = fma(_multiply(a, b, zeros(acc.shape, acc.dtype), "tf32", **part), 1.0, acc)
    return acc


@operator("matmul")
def dot(
    input: Operand,
    other: Operand,
    acc: Operand | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = dtypes.float32,
) -> tensor:
    """`input @ other + acc`, of any size; leading axes are a batch.

    The result has the type of `acc`. Without one it is int32 for int8, fp64 for fp64, `out_dtype` for fp16 and
    fp8, and else fp32. For fp32 operands `input_precision` is "tf32" (the default), "tf32x3" or "ieee". For fp8
    on Hopper, `max_num_imprecise_acc` bounds how many products are summed with fewer bits, down to 32.
    """
    a, b = to_tensor(input), to_tensor(other)
    shape = _product_shape(a, b)
    if input_precision is not None and allow_tf32 is not None:
        raise CompilationError("give tl.dot either input_precision or allow_tf32, not both")
    default = emitter().options.default_dot_input_precision if allow_tf32 is None else "tf32" if allow_tf32 else "ieee"
    precision = choice(str(input_precision or default).lower(), _PRECISIONS, "input_precision")

    wanted = element_type(out_dtype) if acc is None else to_tensor(acc).dtype
    native = _accumulator_type(a.dtype, b.dtype, wanted)
    if acc is None:
        wanted = wanted if a.dtype.is_fp16() or a.dtype.is_fp8() or wanted.is_bf16() else native
        start = zeros(shape, native)
    elif to_tensor(acc).shape != shape or wanted.is_floating() != native.is_floating():
        raise CompilationError(
            f"the accumulator must be a tile of {native} with shape {list(shape)}, not {describe(acc)}"
        )
    else:
        start = convert(acc, native)

    if a.dtype.is_fp8() and max_num_imprecise_acc is not None and emitter().options.gpu.has_wgmma:
        return convert(
            _multiply_in_runs(a, b, start, constant_int(max_num_imprecise_acc, "max_num_imprecise_acc")), wanted
        )
    if not a.dtype.is_fp32():
        return convert(_multiply(a, b, start), wanted)
    return convert(_multiply(a, b, start, precision if precision in ("tf32", "ieee") else "tf32x3"), wanted)


def _decode_e2m1(nibbles: tensor) -> tensor:
    """Placed at the bottom of fp16's exponent, the bits have the right value but for a power of two."""
    bits = convert(nibbles, dtypes.uint16)
    decoded: tensor = convert(reinterpret((bits & 7) << 9 | (bits & 8) << 12, dtypes.float16), dtypes.float32) * 2.0**14
    return decoded


def _decode_scale(scale: tensor) -> tensor:
    if scale.dtype.is_floating():
        return convert(scale, dtypes.float32)
    exponent = convert(reinterpret(scale, dtypes.uint8), dtypes.int32)
    bits = where(exponent == 0, 1 << 22, where(exponent == 255, 0x7FC00000, exponent << 23))
    return reinterpret(bits, dtypes.float32)


def _dequantize(x: tensor, scale: Operand | None, form: str, packed_along_k: bool, dtype: DType) -> tensor:
    """`x` has K as its last axis."""
    x = reinterpret(x, _FORMATS[choice(form, _FORMATS, "the format")])
    if form == "e2m1":
        x = x if packed_along_k else trans(x)
        x = interleave(_decode_e2m1(x & 15), _decode_e2m1(x >> 4))
        x = x if packed_along_k else trans(x)
    if scale is None:
        return convert(x, dtype)
    factors = _decode_scale(to_tensor(scale))
    if factors.shape[:-1] != x.shape[:-1] or x.shape[-1] % factors.shape[-1]:
        expected = [*x.shape[:-1], max(x.shape[-1] // 32, 1)]
        raise CompilationError(f"expected scales of a shape such as {expected}, not {list(factors.shape)}")
    groups = with_shape(convert(x, dtypes.float32), (*factors.shape, x.shape[-1] // factors.shape[-1]))
    return with_shape(convert(groups * expand_dims(factors, -1), dtype), x.shape)


def dot_scaled(
    lhs: Operand,
    lhs_scale: Operand | None,
    lhs_format: str,
    rhs: Operand,
    rhs_scale: Operand | None,
    rhs_format: str,
    acc: Operand | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = dtypes.float32,
) -> tensor:
    """A dot of microscaled operands, computed in bf16, or in fp16 if an operand has that format.

    A format is "e2m1" (two to a byte, low bits first), "e4m3", "e5m2", "bf16" or "fp16". Scales are bytes that hold
    an exponent biased by 127, or floats; they have shapes [M, K / group] and [N, K / group], or are None.
    """
    dtype = dtypes.float16 if "fp16" in (lhs_format, rhs_format) else dtypes.bfloat16
    a = _dequantize(to_tensor(lhs), lhs_scale, lhs_format, lhs_k_pack, dtype)
    b = trans(_dequantize(trans(rhs), rhs_scale, rhs_format, rhs_k_pack, dtype))
    return dot(a, b, acc) if acc is not None else convert(dot(a, b), element_type(out_dtype))
