"""The tile language: the names that kernels use, as `tl`. They are Triton's, with the same meanings."""

import builtins
import sys
from typing import Any

from tilec import dtypes
from tilec.dtypes import (
    bfloat16,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
    void,
)
from tilec.language import aggregates, extra, hopper, indexing, math, shapes, target_info, values  # noqa: F401 - indexing gives tensors their []
from tilec.language.aggregates import aggregate_replace
from tilec.language.arithmetic import PropagateNan, add, cdiv, clamp, maximum, minimum, mul, sub, where
from tilec.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xchg,
    atomic_xor,
)
from tilec.language.blocks import (
    advance,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
)
from tilec.language.casts import cast
from tilec.language.constants import const, constexpr, constexpr_type
from tilec.language.debug import device_assert, device_print, expect_zero, static_assert, static_print
from tilec.language.dots import dot, dot_scaled
from tilec.language.emitter import to_tensor
from tilec.language.foreign import inline_asm_elementwise, map_elementwise
from tilec.language.function import TileFunction
from tilec.language.libdevice_calls import extern_elementwise
from tilec.language.loops import condition, range, static_range
from tilec.language.math import (
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)
from tilec.language.memory import load, store
from tilec.language.polling import atomic_poll
from tilec.language.program import (
    assume,
    debug_barrier,
    max_constancy,
    max_contiguous,
    multiple_of,
    num_programs,
    program_id,
    swizzle2d,
)
from tilec.language.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from tilec.language.reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    max,
    min,
    reduce,
    reduce_or,
    softmax,
    sum,
    xor_sum,
)
from tilec.language.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    full,
    gather,
    interleave,
    join,
    permute,
    ravel,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)
from tilec.language.sorting import bitonic_merge, histogram, sort, topk
from tilec.language.values import block_type, tensor

dtype = dtypes.DType
pointer_type = dtypes.PointerType
pi32_t = pointer_type(int32)
tuple: type = builtins.tuple
slice: type = builtins.slice
TRITON_MAX_TENSOR_NUMEL = values.MAX_TILE_ELEMENTS

# Kernels also reach these names through Triton's inner modules, as in `tl.core.get_int_dtype`.
core = standard = sys.modules[__name__]
CONSTEXPR_0 = constexpr(0)
_aggregate, item = aggregates.tritons_aggregate, shapes.item
tuple_type = values.tuple_type
tensor_descriptor_base = tensor_descriptor
builtin = extern = TileFunction
"""Triton runs such a function as Python, on tiles. Here it is inlined as a helper is."""


def get_int_dtype(bitwidth: int, signed: bool) -> dtypes.DType:
    """The integer type of 1, 8, 16, 32 or 64 bits."""
    return dtypes.from_name(f"{'i' if signed else 'u'}{bitwidth}")


def must_use_result(x: Any, s: Any = True) -> Any:
    """A decorator, with or without a message, that checks nothing here."""
    return must_use_result if isinstance(x, str) else x


def _unwrap_if_constexpr(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


def _log2(number: int) -> int:
    """Private in Triton, but kernels call it as `tl.standard._log2`."""
    return values.constant_int(number, "the operand of _log2").bit_length() - 1


__all__ = [
    "TRITON_MAX_TENSOR_NUMEL",
    "PropagateNan",
    "abs",
    "add",
    "advance",
    "aggregate_replace",
    "arange",
    "argmax",
    "argmin",
    "associative_scan",
    "assume",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_poll",
    "atomic_store",
    "atomic_xchg",
    "atomic_xor",
    "bfloat16",
    "bitonic_merge",
    "block_type",
    "broadcast",
    "broadcast_to",
    "cast",
    "cat",
    "cdiv",
    "ceil",
    "clamp",
    "condition",
    "const",
    "constexpr",
    "constexpr_type",
    "cos",
    "cumprod",
    "cumsum",
    "debug_barrier",
    "device_assert",
    "device_print",
    "div_rn",
    "dot",
    "dot_scaled",
    "dtype",
    "erf",
    "exp",
    "exp2",
    "expand_dims",
    "expect_zero",
    "extern_elementwise",
    "extra",
    "fdiv",
    "flip",
    "float8e4b8",
    "float8e4b15",
    "float8e4nv",
    "float8e5",
    "float8e5b16",
    "float16",
    "float32",
    "float64",
    "floor",
    "fma",
    "full",
    "gather",
    "get_int_dtype",
    "histogram",
    "hopper",
    "inline_asm_elementwise",
    "int1",
    "int8",
    "int16",
    "int32",
    "int64",
    "interleave",
    "join",
    "load",
    "load_tensor_descriptor",
    "log",
    "log2",
    "make_block_ptr",
    "make_tensor_descriptor",
    "map_elementwise",
    "math",
    "max",
    "max_constancy",
    "max_contiguous",
    "maximum",
    "min",
    "minimum",
    "mul",
    "multiple_of",
    "num_programs",
    "pair_uniform_to_normal",
    "permute",
    "philox",
    "philox_impl",
    "pi32_t",
    "pointer_type",
    "program_id",
    "rand",
    "rand4x",
    "randint",
    "randint4x",
    "randn",
    "randn4x",
    "range",
    "ravel",
    "reduce",
    "reduce_or",
    "reshape",
    "rsqrt",
    "sigmoid",
    "sin",
    "slice",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "sqrt_rn",
    "squeeze",
    "static_assert",
    "static_print",
    "static_range",
    "store",
    "store_tensor_descriptor",
    "sub",
    "sum",
    "swizzle2d",
    "target_info",
    "tensor",
    "tensor_descriptor",
    "to_tensor",
    "topk",
    "trans",
    "tuple",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uint_to_uniform_float",
    "umulhi",
    "unsqueeze",
    "view",
    "void",
    "where",
    "xor_sum",
    "zeros",
    "zeros_like",
]  # fmt: skip
