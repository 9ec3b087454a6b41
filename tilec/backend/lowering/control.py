"""Blocks, loops and branches. A carried tile becomes as many carried scalars as a thread holds."""

from collections.abc import Iterable, Sequence

from mlir import ir

from tilec.backend.lowering.arithmetic import lower_elementwise
from tilec.backend.lowering.context import Context, lowers, no_rule_for, paired_points_of, points_of, rule_for
from tilec.backend.lowering.emitter import ROLLED, parsed
from tilec.backend.lowering.formulas import define_formula
from tilec.backend.lowering.mma import pinned
from tilec.backend.lowering.packing import register_type
from tilec.backend.lowering.probes import probed
from tilec.backend.lowering.scaling import lower_twice_scaled
from tilec.backend.lowering.staging import lower_in_turn
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, MmaWait, TmaStore
from tilec.ir.hardware import loads_bytes_by_the_word
from tilec.ir.ops import Fold, Load, Store
from tilec.ir.traverse import (
    applies,
    blocks_of,
    constant_of,
    is_elementwise,
    ops_in,
    producer,
    sources_of,
    targets_of,
    terminator,
    users,
    walk,
)
from tilec.ir.types import bits_of, element_name, has_layout, is_integer, is_tile, layout_of, named
from tilec.ir.upstream import Control, For, Loop
from tilec.layout.registers import Point, power_of_two_part

_MOST_UNROLLED_LOOPS, _MOST_DOTS_IN_BASIC_BLOCK = 24, 8
"""Past these, the time that ptxas takes grows with the square of a kernel's length."""
_STREAMED_ELEMENTS = 32
_LONGEST_STREAM = 24
"""Ops in a chain, each of which takes a few frames of Python's stack."""


def lower_block(lower: Context, block: ir.Block, may_fuse: bool = True) -> list[ir.Value]:
    """Gives the terminator's operands, flattened."""
    *ops, end = ops_in(block)
    streamed, dots = _streamed(ops), [op for op in ops if isinstance(op, AnyMma)]
    cuts = set(dots[_MOST_DOTS_IN_BASIC_BLOCK::_MOST_DOTS_IN_BASIC_BLOCK])

    def lower_op(op: Op) -> None:
        if cuts and op in cuts:
            lower.end_basic_block()
        if len(op.results) == 1 and is_tile(op.result) and not has_layout(op.result):
            define_formula(lower, op)
        elif rule := rule_for(op):
            with probed(lower, op):
                rule(lower, op)
        elif not is_elementwise(op):
            raise no_rule_for(op)
        elif op in streamed or not lower_twice_scaled(lower, op):
            lower_elementwise(lower, op, may_fuse, op in streamed)

    lower_in_turn(lower, ops, lower_op)
    return _flatten(lower, end)


def _streamed(ops: list[Op]) -> set[Op]:
    """The arithmetic that only feeds the stores of large tiles. Each element is computed just before it is stored.

    ptxas keeps much of the order that it is given, so doing each op for the whole tile would hold a tile of registers.
    """
    streamed: set[Op] = set()
    distances: dict[Op, int] = {}
    for op in reversed(ops):
        if isinstance(op, Store | TmaStore):
            distances[op] = 0
        elif isinstance(op, Control | Fold | AnyMma | MmaWait):
            distances = {}
        elif distances and is_elementwise(op) and not rule_for(op) and has_layout(op.result):
            distance = 1 + max((distances.get(user, _LONGEST_STREAM) for user in users(op.result)), default=0)
            if distance <= _LONGEST_STREAM and len(points_of(op.result)) >= _STREAMED_ELEMENTS:
                distances[op] = distance
                streamed.add(op)
    return streamed


def _packed_points(value: ir.Value) -> Sequence[Point] | None:
    """The order in which control flow carries its elements, if several share a register.

    Pairs of 16 bits suit tensor cores and conversions. But what is loaded stays as it came, since to pack or unpack it
    is to wait for it, in the trip that was only to start the load.
    """
    if not is_tile(value) or bits_of(value) not in (8, 16):
        return None
    loads = _loads_passed_to(value)
    if bits_of(value) == 8:
        return points_of(value) if loads and all(map(loads_bytes_by_the_word, loads)) else None
    is_paired = len(points_of(value)) % 2 == 0 and all(load.vector > 1 for load in loads)
    return paired_points_of(value) if is_paired else None


def _loads_passed_to(value: ir.Value) -> list[Load]:
    seen, work = set[ir.Value](), [value]
    while work:
        if (value := work.pop()) not in seen:
            seen.add(value)
            work += sources_of(value)
    return [load for value in seen if (load := producer(value, Load)) and not load.staged]


def _flatten(lower: Context, op: Op) -> list[ir.Value]:
    """Its operands, in the form that control flow takes them."""
    registers: list[ir.Value] = []
    for index, value in enumerate(op.operands):
        tile, points = lower[value], _packed_points(next(iter(targets_of(op, index)), value))
        registers += lower.pack.words([tile[at] for at in points]) if points else tile.elements
    return registers


def _types(values: Iterable[ir.Value]) -> list[ir.Type]:
    types = []
    for value in values:
        count, is_packed = len(points_of(value)), _packed_points(value)
        types += [named("i32")] * (count * bits_of(value) // 32) if is_packed else [register_type(value)] * count
    return types


def _bind(lower: Context, values: Iterable[ir.Value], registers: Sequence[ir.Value]) -> None:
    remaining = iter(registers)
    for value in values:
        own = [next(remaining) for _ in _types([value])]
        if points := _packed_points(value):
            elements = lower.pack.unpack(own, register_type(value))
            lower.define_by(value, dict(zip(points, elements, strict=True)).__getitem__)
        else:
            lower.define(value, _without_repeats(lower, value, own))


def _without_repeats(lower: Context, value: ir.Value, elements: list[ir.Value]) -> list[ir.Value]:
    """Takes the first of each run of integers that are known to be equal, which leaves the others' registers free."""
    if not is_tile(value) or not is_integer(value):
        return elements
    layout, points = layout_of(value), points_of(value)
    runs = [
        min(known.constant, power_of_two_part(layout.run(axis)))
        for axis, known in enumerate(lower.contiguity[value].axes)
    ]
    at = dict(zip(points, elements, strict=True))
    return [at[tuple(place - place % run for place, run in zip(point, runs, strict=True))] for point in points]


@lowers(Loop)
def lower_control(lower: Context, op: Control) -> None:
    emit = lower.emit
    is_rolled = isinstance(op, For) and lower.loop_count > _MOST_UNROLLED_LOOPS
    hints = {"loop_annotation": parsed(ROLLED)} if is_rolled else {}
    lowered = emit.op(op.name, _flatten(lower, op), _types(op.results), regions=len(op.regions), **hints)
    for region, block in enumerate(blocks_of(op)):
        with emit.inside(lowered, region, _types(block.arguments)) as arguments:
            _bind(lower, block.arguments, arguments)
            emit.op(terminator(block).name, lower_block(lower, block))
    _bind(lower, op.results, list(lowered.results))
    if isinstance(op, For) and constant_of(op.stop) == 1 and walk(op, MmaWait):
        # LLVM drops this loop, and would sink its sums past later dots, whose results would then all be live at once.
        for result, total in zip(op.results, terminator(op.body).operands, strict=True):
            if is_tile(result) and element_name(result) == "f32" and applies(producer(total), "addf"):
                lower.define(result, pinned(lower, lower[result].elements))
