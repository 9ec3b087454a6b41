"""Reads IR: walking it, following values, and asking what an op may do. Every op comes as an instance of its class."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cmp_to_key
from typing import Any, TypeAlias, TypeGuard, TypeVar, overload

from mlir import ir

from tilec.ir.cache import cached
from tilec.ir.declare import Effect, Op, Trait, attribute, typed
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.ops import InlinePtx, Load, Splat
from tilec.ir.upstream import Arithmetic, Condition, Constant, Control, For, If, Operator, While, Yield

Kind: TypeAlias = type[Op] | Trait | str
"""A class of ops, a trait, or an op's name."""
A = TypeVar("A", bound=Op)
B = TypeVar("B", bound=Op)
C = TypeVar("C", bound=Op)


def _is_of(op: Op, kinds: tuple[Kind, ...]) -> bool:
    for kind in kinds:
        if isinstance(op, kind) if isinstance(kind, type) else kind in op.traits or kind == op.name:
            return True
    return not kinds


def ops_in(block: ir.Block) -> list[Op]:
    return list(cached(_ops_of, block))


def _ops_of(block: ir.Block) -> list[Op]:
    return list(map(typed, block.operations))


def blocks_of(op: Op) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def body_of(op: Op, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def in_order(ops: Iterable[A]) -> list[A]:
    """Of ops in one block."""

    def compare(first: Op, second: Op) -> int:
        return second.is_before_in_block(first) - first.is_before_in_block(second)

    return sorted(ops, key=cmp_to_key(compare))


def following(op: Op) -> Op:
    """The next op of its block."""
    return typed(ir.InsertionPoint.after(op).ref_operation)


def terminator(block: ir.Block) -> Op:
    return typed(ir.InsertionPoint.at_block_terminator(block).ref_operation)


def _ops_inside(root: Op) -> list[Op]:
    """Shares its handles with `ops_in` and `owners_in`, since a handle is slow to make and to hash."""
    found: list[Op] = []
    for block in blocks_of(root):
        for op in cached(_ops_of, block):
            found.append(op)
            if len(op.regions):
                found += cached(_ops_inside, op)
    return found


@overload
def walk(root: Op, kind: type[A], /) -> list[A]: ...
@overload
def walk(root: Op, first: type[A], second: type[B], /) -> list[A | B]: ...
@overload
def walk(root: Op, first: type[A], second: type[B], third: type[C], /) -> list[A | B | C]: ...
@overload
def walk(root: Op, *names: Kind) -> list[Op]: ...
def walk(root: Op, *names: Any) -> Any:
    """The ops inside `root`, each before its own contents; only those of these kinds, if any are given."""
    ops = cached(_ops_inside, root) if len(root.regions) else []
    if not names:
        return list(ops)
    if any(isinstance(name, str) for name in names):
        return [op for op in ops if _is_of(op, names)]
    wanted = {type(op) for op in {type(op): op for op in ops}.values() if _is_of(op, names)}
    return [op for op in ops if type(op) in wanted] if wanted else []


def ancestors(op: Op) -> Iterator[Op]:
    """Innermost first."""
    while (op := op.parent) is not None:
        yield op


def ancestor_in(block: ir.Block, op: Op) -> Op | None:
    """The op of `block` that is `op` or holds it."""
    while (parent := op.parent) is not None:
        if op.block == block:
            return op
        op = parent
    return None


@overload
def producer(value: ir.Value, kind: type[A], /) -> A | None: ...
@overload
def producer(value: ir.Value, first: type[A], second: type[B], /) -> A | B | None: ...
@overload
def producer(value: ir.Value, *names: Kind) -> Op | None: ...
def producer(value: ir.Value, *names: Any) -> Any:
    """The op whose result this is, provided that it is of one of these kinds, if any are given."""
    owner = value.owner
    return op if not isinstance(owner, ir.Block) and _is_of(op := typed(owner), names) else None


def applies(op: Op | None, *operators: Operator) -> TypeGuard[Arithmetic]:
    return isinstance(op, Arithmetic) and op.operator in operators


def arithmetic_of(value: ir.Value, *operators: Operator) -> Arithmetic | None:
    """The op whose result this is, provided that it applies one of these operators."""
    op = producer(value)
    return op if applies(op, *operators) else None


def owner_of(value: ir.Value) -> Op:
    """The producer, or the op whose block has this argument."""
    owner = value.owner
    return typed(owner.owner if isinstance(owner, ir.Block) else owner)


def position_of(value: ir.Value) -> int:
    """Its index among its op's results or its block's arguments."""
    is_argument = isinstance(value.owner, ir.Block)
    return int(ir.BlockArgument(value).arg_number if is_argument else ir.OpResult(value).result_number)


def uses(value: ir.Value) -> list[tuple[Op, int]]:
    return [(typed(use.owner), use.operand_number) for use in value.uses]


def users(value: ir.Value) -> list[Op]:
    return [typed(use.owner) for use in value.uses]


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def is_defined_in(value: ir.Value, region_op: Op) -> bool:
    owner = owner_of(value)
    return isinstance(value.owner, ir.Block) if owner == region_op else region_op in ancestors(owner)


def scalar_behind(value: ir.Value) -> ir.Value:
    """What a `tile.splat` repeats; any other value as it is."""
    splat = producer(value, Splat)
    return splat.scalar if splat else value


def constant_of(value: ir.Value) -> int | float | None:
    """The number that a scalar is, or that a tile is full of. Integers are signed, except that true is 1."""
    op = producer(value)
    if not isinstance(op, Constant):
        return constant_of(op.scalar) if isinstance(op, Splat) else None
    number = attribute(op, "value")
    return int(number) if isinstance(number, bool) else number if isinstance(number, int | float) else None


def constant_behind(value: ir.Value) -> int | float | None:
    """The same, for a tile that may have been given a layout since."""
    conversion = producer(value, ConvertLayout)
    return constant_of(conversion.source if conversion else value)


def is_zero(value: ir.Value) -> bool:
    """Whether all its bits are known to be zero, which those of -0.0 are not."""
    return str(constant_behind(value)) in ("0", "0.0")


def counts_trips(loop: For) -> bool:
    """Whether it counts from zero by one, as `normalize-loops` leaves them."""
    return constant_of(loop.start) == 0 and constant_of(loop.step) == 1


def effect_of(op: Op) -> Effect:
    """Of the op itself, not of what its regions hold."""
    op = typed(op)
    is_opaque = (isinstance(op, InlinePtx) and not op.pure) or (isinstance(op, Load) and op.volatile)
    return Effect.WRITE if is_opaque else op.effect


def is_pure(op: Op) -> bool:
    """May be moved, copied, merged with an equal op, or dropped."""
    op = typed(op)
    return effect_of(op) is Effect.NONE and not isinstance(op, Control) and Trait.TERMINATOR not in op.traits


def is_elementwise(op: Op) -> bool:
    return Trait.ELEMENTWISE in op.traits


def sources_of(value: ir.Value) -> list[ir.Value]:
    """What control flow may pass into a result or block argument of an `scf` op; nothing for other values."""
    op = owner_of(value)
    if not isinstance(op, For | If | While):
        return []
    index, is_argument = position_of(value), isinstance(value.owner, ir.Block)
    if isinstance(op, For):
        index -= is_argument
        return [op.initial[index], terminator(op.body).operands[index]] if index >= 0 else []
    if isinstance(op, If):
        return [terminator(block).operands[index] for block in blocks_of(op)]
    if is_argument and value.owner == op.body:
        return [op.operands[index], terminator(body_of(op, 1)).operands[index]]
    return [terminator(op.body).operands[1 + index]]


def targets_of(op: Op, index: int) -> list[ir.Value]:
    """The results and block arguments that an operand of control flow passes to."""
    if not isinstance(op, Control | Yield | Condition):
        return []
    control = op if isinstance(op, Control) else op.parent
    arguments = [list(block.arguments) for block in blocks_of(control)]
    if isinstance(control, For):
        index -= 3 if op == control else 0
        return [control.results[index], arguments[0][1 + index]] if index >= 0 else []
    if isinstance(op, Condition):
        return [control.results[index - 1], arguments[1][index - 1]] if index else []
    if isinstance(control, While):
        return [arguments[0][index]]
    return [control.results[index]] if op != control else []


def values_in(root: Op) -> list[ir.Value]:
    """Every block argument and result inside `root`, definitions before their uses."""
    return list(owners_in(root))


def owners_in(root: Op) -> Mapping[ir.Value, Op]:
    """`owner_of` for each of `values_in`."""
    return cached(_owners_inside, root)


def _owners_inside(root: Op) -> dict[ir.Value, Op]:
    found: dict[ir.Value, Op] = {}
    for block in blocks_of(root):
        found.update(dict.fromkeys(block.arguments, root))
        for op in ops_in(block):
            if isinstance(op, Control):
                found.update(owners_in(op))
            for result in op.results:
                found[result] = op
    return found
