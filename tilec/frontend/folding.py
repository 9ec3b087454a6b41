"""Works out operations on known scalars, with the same definitions that the interpreter uses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.ir import semantics
from tilec.language.values import tensor

_TO_FLOAT = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp")


def _is_exact(number: float, dtype: DType) -> bool:
    """Whether a float type surely holds it. Rounding to bf16 or fp8 imports ml_dtypes, which takes half a second."""
    if math.isinf(number):
        return not dtype.is_fp8()  # Those saturate.
    fraction, exponent = math.frexp(number)
    return abs(exponent) < dtype.exponent_bias - 1 and math.ldexp(fraction, dtype.fp_mantissa_width + 1).is_integer()


def known(number: float, dtype: DType) -> tensor:
    if dtype.is_bool():
        number = bool(number)
    elif dtype.is_int():
        lowest = dtype.get_int_min_value()
        number = (int(number) - lowest) % (1 << dtype.primitive_bitwidth) + lowest
    elif dtype.is_floating():
        if not _is_exact(number := float(number), dtype):
            with np.errstate(all="ignore"):
                number = float(semantics.round_float(np.asarray(number), dtype.numpy))
    else:
        raise CompilationError(f"a number cannot stand for a value of {dtype}")
    return tensor(None, dtype, (), number)


def _array(scalar: tensor) -> semantics.Array:
    return np.asarray(scalar.known, scalar.dtype.numpy).view(semantics.dtype_named(scalar.dtype.mlir))


def fold(name: str, operands: Sequence[tensor], dtype: DType, attributes: dict[str, Any]) -> tensor | None:
    if name not in semantics.SUPPORTED or any(operand.known is None for operand in operands):
        return None
    if name in _TO_FLOAT and (source := operands[0].known) is not None and _is_exact(source, dtype):
        return known(source, dtype)
    operator = semantics.operator_named(name, semantics.dtype_named(dtype.mlir), attributes.get("predicate", ""))
    number = operator(*map(_array, operands)).view(dtype.numpy).item()
    # A Python float would lose the payload of a NaN.
    return None if name == "arith.bitcast" and math.isnan(number) else tensor(None, dtype, (), number)
