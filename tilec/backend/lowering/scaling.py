"""Scales a dot's result once, where the source scales it twice by factors of which a thread holds only a few.

`total + dot * a[:, None] * b[None, :]` becomes one multiply-add for each element, by `a * b`.
"""

import numpy as np
from mlir import ir

from tilec.backend.lowering.context import FULL_MASK, Context
from tilec.backend.lowering.mma import pinned
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, ConvertLayout, MmaWait
from tilec.ir.ops import Broadcast, Splat
from tilec.ir.traverse import applies, arithmetic_of, owner_of, producer, uses
from tilec.ir.types import element_name, is_tile

_USES_OF_A_PRODUCT = 4
"""Making a product and testing it take three instructions, and each use saves one."""
_LEAST_NORMAL = int(np.finfo(np.float32).tiny.view(np.int32))
_INFINITY = int(np.float32(np.inf).view(np.int32))


def _split(op: Op | None) -> tuple[ir.Value, ir.Value] | None:
    """The operands of a multiplication with one use, as a tile and a factor that repeats."""
    if applies(op, "mulf") and is_tile(op.result) and element_name(op.result) == "f32" and len(uses(op.result)) == 1:
        for tile, factor in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if _repeats(factor):
                return tile, factor
    return None


def _repeats(tile: ir.Value) -> bool:
    op = producer(tile)
    return isinstance(op, Broadcast | Splat) or (isinstance(op, ConvertLayout) and _repeats(op.source))


def lower_twice_scaled(lower: Context, op: Op) -> bool:
    """Gives False, and emits nothing, for any other op."""
    if not applies(op, "addf") or not lower.options.enable_fp_fusion:
        return False
    total, term = (op.lhs, op.rhs) if _split(producer(op.rhs)) else (op.rhs, op.lhs)
    if not (outer := _split(producer(term))) or not (inner := _split(producer(outer[0]))):
        return False
    converted = arithmetic_of(inner[0], "sitofp")
    if not producer(converted.lhs if converted else inner[0], AnyMma, MmaWait):
        return False
    emit, elements = lower.emit, lower[inner[0]].elements
    pairs = list(zip(lower[inner[1]].elements, lower[outer[1]].elements, strict=True))
    if len(distinct := list(dict.fromkeys(pairs))) * _USES_OF_A_PRODUCT > len(pairs):
        return False
    products = [emit.arith("mulf", *pair) for pair in distinct]

    def as_written() -> list[ir.Value]:
        once = (emit.arith("mulf", element, first) for element, (first, _) in zip(elements, pairs, strict=True))
        return [*once, *(second for _, second in distinct)]

    # A product that overflows or underflows could lose what the source keeps. The warp branches as one, or `ptxas`
    # would not let a wgmma stay in flight.
    magnitudes = (emit.arith("andi", lower.pack.bitcast(product, emit.i32), 2**31 - 1) for product in products)
    tests = (emit.compare("ult", emit.arith("subi", x, _LEAST_NORMAL), _INFINITY - _LEAST_NORMAL) for x in magnitudes)
    are_normal = emit.value(emit.both(*tests), emit.i1)
    (is_safe,) = emit.ptx(f"vote.sync.all.pred $0, $1, {FULL_MASK};", ["=b", "b"], [are_normal], [emit.i1])
    values = emit.either(is_safe, lambda: [*elements, *products], as_written, [emit.f32] * len(elements + products))
    if len(uses(inner[0])) == 1 and owner_of(inner[0]).block == op.block:
        # These are its registers now, for a later dot to write over.
        lower.define(inner[0], values[: len(pairs)])
    factors = dict(zip(distinct, values[len(pairs) :], strict=True))
    operands = zip(values, map(factors.__getitem__, pairs), lower[total].elements, strict=False)
    # Pinned, or LLVM sinks the sums past the next branch, and the dot's result keeps its registers until then.
    lower.define(op.result, pinned(lower, [emit.pure("llvm.intr.fma", each, emit.f32) for each in operands]))
    return True
