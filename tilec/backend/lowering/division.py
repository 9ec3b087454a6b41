"""Division in fp32.

PTX's `div.full` multiplies by the divisor's reciprocal. First it scales both operands if the divisor is so small or so
large that the reciprocal would be lost, which takes six of its eight instructions. Those can often be shared or spared.
"""

from mlir import ir

from tilec.analysis.magnitudes import is_never_tiny, source_of_elements
from tilec.backend.lowering.context import Context, Operator, Tile
from tilec.ir.ops import Fold
from tilec.ir.traverse import constant_behind, is_elementwise, ops_in, producer
from tilec.ir.types import size_of
from tilec.ir.upstream import Arithmetic

_USES_OF_A_BRANCH = 16


def division(lower: Context, op: Arithmetic, multiply: Operator) -> Operator:
    """The emitter merges equal ops, so what depends on the divisor alone is done once for all that it divides."""
    emit = lower.emit

    def reciprocal(value: ir.Value) -> ir.Value:
        return emit.intrinsic("nvvm.rcp.approx.ftz.f", [value], emit.f32)

    def by_large(a: ir.Value, b: ir.Value) -> ir.Value:
        # The instruction flushes a subnormal result, so it is given a quarter of the divisor.
        return multiply(a, emit.arith("mulf", reciprocal(emit.arith("mulf", b, 0.25)), 0.25))

    def by_shared(a: ir.Value, b: ir.Value) -> ir.Value:
        exponent, scale = _exponent(lower, b), emit.constant(1, emit.f32)
        scale = emit.select(emit.compare("eq", exponent, 0), emit.constant(2**24, emit.f32), scale)
        scale = emit.select(emit.compare("uge", exponent, (127 + 126) << 23), emit.constant(0.25, emit.f32), scale)
        return multiply(emit.arith("mulf", a, scale), reciprocal(emit.arith("mulf", b, scale)))

    if constant_behind(op.rhs) is None:  # `ptxas` folds a constant's reciprocal.
        if is_never_tiny(op.rhs):
            return by_large
        if size_of(source_of_elements(op.rhs)) < size_of(op.rhs):
            return by_shared
    return lambda a, b: emit.intrinsic("nvvm.div.full", [a, b], emit.f32)


def _exponent(lower: Context, value: ir.Value) -> ir.Value:
    return lower.emit.arith("andi", lower.pack.bitcast(value, lower.emit.i32), 0x7F800000)


def divides_whole_tile(op: Arithmetic, divisors: Tile) -> bool:
    """Whether few divisors serve a tile that is all in registers anyway, as one that is held across a reduction is."""
    if constant_behind(op.rhs) or is_never_tiny(op.rhs):
        return False
    if len(set(divisors.elements)) * _USES_OF_A_BRANCH > len(divisors.points):
        return False
    maker = producer(op.lhs)
    if maker is None or maker.block != op.block or not is_elementwise(maker):
        return True
    ops = ops_in(op.block)
    return any(isinstance(between, Fold) for between in ops[ops.index(maker) : ops.index(op)])


def divide_by_few(
    lower: Context, divide: Operator, dividends: list[ir.Value], divisors: list[ir.Value]
) -> list[ir.Value]:
    """One branch, on whether any divisor needs scaling, leaves one multiplication for each element."""
    emit = lower.emit
    reciprocals = {divisor: divide(emit.constant(1, emit.f32), divisor) for divisor in dict.fromkeys(divisors)}
    are_normal = emit.both(*(emit.compare("ne", _exponent(lower, divisor), 0) for divisor in reciprocals))

    def multiply() -> list[ir.Value]:
        return [emit.arith("mulf", a, reciprocals[b]) for a, b in zip(dividends, divisors, strict=True)]

    return emit.either(
        are_normal, multiply, lambda: list(map(divide, dividends, divisors)), [emit.f32] * len(dividends)
    )
