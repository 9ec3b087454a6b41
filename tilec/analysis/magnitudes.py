"""What is known of the size of a float, from the ops that made it. No claim is about a NaN."""

import itertools
import math

from mlir import ir

from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.ops import Rearrangement, Splat
from tilec.ir.traverse import applies, constant_of, producer
from tilec.ir.types import element_name

_TINY = 2.0**-100
"""Well above the subnormal numbers of fp32."""
_DEEPEST = 6


def is_never_tiny(value: ir.Value) -> bool:
    """Whether an fp32 value is either zero or far from the subnormal numbers."""
    op = producer(value := source_of_elements(value))
    if applies(op, "extf"):
        return element_name(op.lhs) != "bf16"
    return applies(op, "sitofp", "uitofp", "sqrt", "rsqrt") or _lower_bound(value, _DEEPEST) >= _TINY


def _lower_bound(value: ir.Value, depth: int) -> float:
    op = producer(value := source_of_elements(value))
    if (number := constant_of(value)) is not None:
        return -math.inf if math.isnan(number) else number
    if applies(op, "exp", "exp2", "sqrt", "absf", "uitofp") or (applies(op, "mulf") and op.lhs == op.rhs):
        return 0
    if not depth or not applies(op, "addf", "maxnumf", "maximumf"):
        return -math.inf
    bounds = [_lower_bound(operand, depth - 1) for operand in op.operands]
    if op.operator == "maxnumf":  # It drops a NaN, and then only a constant's bound is sure to hold.
        is_constant = [constant_of(source_of_elements(operand)) is not None for operand in op.operands]
        return max(itertools.compress(bounds, is_constant), default=min(bounds))
    return max(bounds) if op.operator == "maximumf" or min(bounds) >= 0 else -math.inf


def source_of_elements(value: ir.Value) -> ir.Value:
    """The value whose elements this one repeats or rearranges."""
    while op := producer(value, Rearrangement, ConvertLayout, Splat):
        value = op.operands[0]
    return value
