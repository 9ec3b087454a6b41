"""Blocks, loops and branches. A carried tile becomes as many carried scalars as a thread holds."""

from collections.abc import Iterable, Sequence

from mlir import ir

from tilec.backend.lowering.arithmetic import lower_elementwise
from tilec.backend.lowering.context import RULES, Context, lowers, paired_points_of, points_of
from tilec.backend.lowering.emitter import parsed
from tilec.backend.lowering.formulas import define_formula
from tilec.backend.lowering.packing import register_type
from tilec.errors import CompilationError
from tilec.ir.locations import source_location
from tilec.ir.traverse import blocks_of, is_elementwise, ops_in, terminator, users
from tilec.ir.types import bits_of, has_layout, is_tile, named

_MOST_UNROLLED_LOOPS, _MOST_DOTS_IN_BASIC_BLOCK = 24, 8
"""Past these, the time that ptxas takes grows with the square of a kernel's length."""
_STREAMED_ELEMENTS = 32
_LONGEST_STREAM = 24
"""Ops in a chain, each of which takes a few frames of Python's stack."""


def lower_block(lower: Context, block: ir.Block, may_fuse: bool = True) -> list[ir.Value]:
    """Gives the terminator's operands, flattened."""
    *ops, end = ops_in(block)
    streamed, dots = _streamed(ops), [op for op in ops if op.name == "tile.mma"]
    cuts = set(dots[_MOST_DOTS_IN_BASIC_BLOCK::_MOST_DOTS_IN_BASIC_BLOCK])
    for op in ops:
        with op.location:
            if cuts and op in cuts:
                lower.end_basic_block()
            if len(op.results) == 1 and is_tile(op.result) and not has_layout(op.result):
                define_formula(lower, op)
            elif rule := RULES.get(op.name):
                rule(lower, op)
            elif is_elementwise(op):
                lower_elementwise(lower, op, may_fuse, op in streamed)
            else:
                raise CompilationError(
                    f"{op.name} cannot be lowered; an earlier pass must replace it", source_location(op)
                )
    return _flatten(lower, end.operands)


def _streamed(ops: list[ir.Operation]) -> set[ir.Operation]:
    """The arithmetic that only leads up to the store of a large tile.

    ptxas keeps much of the order that it is given, so doing each op for the whole tile would hold a tile of registers.
    """
    streamed: set[ir.Operation] = set()
    distances: dict[ir.Operation, int] = {}
    for op in reversed(ops):
        if op.name in ("tile.store", "tile.tma_store"):
            distances = {op: 0}
        elif len(op.regions) or op.name in ("tile.reduce", "tile.scan", "tile.mma", "tile.mma_wait"):
            distances = {}
        elif distances and is_elementwise(op) and op.name not in RULES and has_layout(op.result):
            distance = 1 + max((distances.get(user, _LONGEST_STREAM) for user in users(op.result)), default=0)
            if distance <= _LONGEST_STREAM and len(points_of(op.result)) >= _STREAMED_ELEMENTS:
                distances[op] = distance
                streamed.add(op)
    return streamed


def _is_paired(value: ir.Value) -> bool:
    """Halves travel two to a register, as tensor cores and conversions have them."""
    return is_tile(value) and bits_of(value) == 16 and len(points_of(value)) % 2 == 0


def _flatten(lower: Context, values: Iterable[ir.Value]) -> list[ir.Value]:
    registers: list[ir.Value] = []
    for value in values:
        tile = lower[value]
        registers += (
            lower.pack.words([tile[at] for at in paired_points_of(value)]) if _is_paired(value) else tile.elements
        )
    return registers


def _types(values: Iterable[ir.Value]) -> list[ir.Type]:
    types = []
    for value in values:
        count = len(points_of(value))
        types += [named("i32")] * (count // 2) if _is_paired(value) else [register_type(value)] * count
    return types


def _bind(lower: Context, values: Iterable[ir.Value], registers: Sequence[ir.Value]) -> None:
    remaining = iter(registers)
    for value in values:
        own = [next(remaining) for _ in _types([value])]
        if _is_paired(value):
            halves = lower.pack.unpack(own, register_type(value))
            lower.define_by(value, dict(zip(paired_points_of(value), halves, strict=True)).__getitem__)
        else:
            lower.define(value, own)


@lowers("scf.for", "scf.while", "scf.if")
def _control(lower: Context, op: ir.Operation) -> None:
    emit = lower.emit
    is_rolled = op.name == "scf.for" and lower.loop_count > _MOST_UNROLLED_LOOPS
    hints = {"loop_annotation": parsed("#llvm.loop_annotation<unroll = <disable = true>>")} if is_rolled else {}
    lowered = emit.op(op.name, _flatten(lower, op.operands), _types(op.results), regions=len(op.regions), **hints)
    for region, block in enumerate(blocks_of(op)):
        with emit.inside(lowered, region, _types(block.arguments)) as arguments:
            _bind(lower, block.arguments, arguments)
            emit.op(terminator(block).name, lower_block(lower, block))
    _bind(lower, op.results, list(lowered.results))
