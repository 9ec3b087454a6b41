"""Edits IR. A handle to an erased op crashes the process, so passes replace uses and leave erasing to `sweep`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

from mlir import ir

from tilec.ir import builder
from tilec.ir.cache import cached, note_edit
from tilec.ir.declare import Effect, Op, Trait, typed
from tilec.ir.traverse import (
    blocks_of,
    body_of,
    effect_of,
    is_used,
    ops_in,
    owner_of,
    owners_in,
    sources_of,
    terminator,
    uses,
    walk,
)
from tilec.ir.upstream import Control, For, While

ValueMap = dict[ir.Value, ir.Value]
_Contents = dict[ir.Block, list[Op]]
SomeOp = TypeVar("SomeOp", bound=Op)
_EFFECTS = Effect.WRITE, Effect.ORDERED


def erase(op: Op) -> None:
    """The caller must drop every handle to the op and to what it holds."""
    assert not any(map(is_used, op.results)), f"{op.name} is still in use"
    note_edit()
    op.operation.erase()


def replace_uses(old: ir.Value, new: ir.Value) -> None:
    if old != new:
        note_edit()
        old.replace_all_uses_with(new)


def replace(op: Op, values: Iterable[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        replace_uses(result, value)


def set_type(value: ir.Value, type_: ir.Type) -> None:
    note_edit()
    value.set_type(type_)


def wrap_uses(value: ir.Value, wrap: Callable[[ir.Value], ir.Value]) -> None:
    """Gives `wrap(value)` to all who use `value` now."""
    present = uses(value)
    wrapped = wrap(value)
    for user, index in present:
        user.set_operand(index, wrapped)


def after_definition(value: ir.Value) -> ir.InsertionPoint:
    owner = value.owner
    return ir.InsertionPoint.at_block_begin(owner) if isinstance(owner, ir.Block) else ir.InsertionPoint.after(owner)


def clone(op: SomeOp, mapping: ValueMap) -> SomeOp:
    """Copies an op to the insertion point, with its inputs mapped, and maps its results to the copy's."""
    note_edit()
    copy = typed(op.operation.clone(ir.InsertionPoint.current))
    for inner in [copy, *walk(copy)]:
        for index, operand in enumerate(inner.operands):
            if operand in mapping:
                inner.set_operand(index, mapping[operand])
    mapping.update(zip(op.results, copy.results, strict=True))
    return cast(SomeOp, copy)


def inputs_of(op: Op) -> list[ir.Value]:
    """The operands of an op and of all that it holds."""
    return [operand for inner in [op, *walk(op)] for operand in inner.operands]


def set_terminator(block: ir.Block, operands: Sequence[ir.Value]) -> None:
    old = terminator(block)
    with builder.before(old):
        builder.create(old.name, operands)
    erase(old)


def _rebuild(op: SomeOp, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> SomeOp:
    """An op's operands and results are fixed, so its regions move to a new one."""
    with builder.before(op):
        new = builder.like(op, operands, types)
    for old_region, new_region in zip(op.regions, new.regions, strict=True):
        for block in list(old_region.blocks):
            block.append_to(new_region)
    return cast(SomeOp, new)


def add_carried(loop: For, initial: Sequence[ir.Value]) -> tuple[For, list[ir.Value]]:
    """Replaces a loop by one that also carries these, unchanged. Gives the loop and the new block arguments.

    Handles to the old loop's block and to its arguments go stale.
    """
    new = _rebuild(loop, [*loop.operands, *initial], [value.type for value in (*loop.results, *initial)])
    replace(loop, list(new.results)[: len(loop.results)])
    erase(loop)
    arguments = [new.body.add_argument(value.type, new.location) for value in initial]
    set_terminator(new.body, [*terminator(new.body).operands, *arguments])
    return new, arguments


def has_effect(op: Op) -> bool:
    return effect_of(op) in _EFFECTS and Trait.TERMINATOR not in typed(op).traits


class BackwardSlice:
    """The ops and values that some ops need: their inputs, and the control flow around them."""

    def __init__(self, roots: Iterable[Op] = (), values: Iterable[ir.Value] = (), within: Op | None = None) -> None:
        """`within` only saves time, where the slice is most of that op."""
        owners = owners_in(within) if within else {}
        self.ops: set[Op] = set()
        self.values: set[ir.Value] = set()
        self._work = list(values)
        self._blocks: set[ir.Block] = set()
        for root in roots:
            self._need(root)
        while self._work:
            if (value := self._work.pop()) not in self.values:
                self.values.add(value)
                self._need(owner := owners.get(value) or owner_of(value))
                if isinstance(owner, Control):
                    self._work += sources_of(value)

    def _need(self, op: Op) -> None:
        while op not in self.ops and op.name != "builtin.module":
            self.ops.add(op)
            if isinstance(op, For):
                self._work += op.start, op.stop, op.step
            else:
                self._work += [terminator(op.body).operands[0]] if isinstance(op, While) else op.operands
            if (block := op.block) in self._blocks:
                return
            self._blocks.add(block)
            op = op.parent


def _kept(values: Iterable[ir.Value], keep: Sequence[bool]) -> list[ir.Value]:
    return [value for value, wanted in zip(values, keep, strict=True) if wanted]


def _sweep_control(op: Op, live: BackwardSlice, contents: _Contents) -> None:
    blocks = blocks_of(op)
    results = [result in live.values for result in op.results]
    operands = [True] * len(op.operands)
    arguments = [[argument in live.values for argument in block.arguments] for block in blocks]
    if isinstance(op, For):
        # A carried value that is only read after the loop still needs its block argument, and the reverse.
        results = [result or argument for result, argument in zip(results, arguments[0][1:], strict=True)]
        operands, arguments, yielded = [True] * 3 + results, [[True, *results]], [results]
    elif isinstance(op, While):
        results = [result or argument for result, argument in zip(results, arguments[1], strict=True)]
        operands, arguments[1], yielded = arguments[0], results, [[True, *results], arguments[0]]
    else:
        yielded = [results] * len(blocks)
    for block, keep in zip(blocks, yielded, strict=True):
        if not all(keep):
            set_terminator(block, _kept(terminator(block).operands, keep))
    for block, keep in zip(blocks, arguments, strict=True):
        _sweep_block(block, live, contents)
        for index in reversed(range(len(keep))):
            if not keep[index]:
                note_edit()
                block.erase_argument(index)
    if not all(results + operands):
        survivors = _kept(op.results, results)
        new = _rebuild(op, _kept(op.operands, operands), [result.type for result in survivors])
        for old, result in zip(survivors, new.results, strict=True):
            replace_uses(old, result)
        erase(op)


def _sweep_block(block: ir.Block, live: BackwardSlice, contents: _Contents) -> None:
    for op in reversed(contents[block][:-1]):
        if op not in live.ops:
            erase(op)
        elif isinstance(op, Control):
            _sweep_control(op, live, contents)


def sweep(root: Op, is_needed: Callable[[Op], bool] = has_effect) -> None:
    """Erases what the needed ops inside `root` can do without, carried values included. Keep no handle across it."""
    cached(_sweep, root, is_needed)  # With no edit since the last sweep, there is nothing to erase.


def _sweep(root: Op, is_needed: Callable[[Op], bool]) -> None:
    body = body_of(root)
    contents = {block: ops_in(block) for op in (root, *walk(root, Control)) for block in blocks_of(op)}
    _sweep_block(body, BackwardSlice(filter(is_needed, walk(root)), terminator(body).operands, root), contents)
