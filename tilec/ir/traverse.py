"""Reads IR: walking it, following values, and asking what an op may do."""

from collections.abc import Iterable, Iterator
from functools import cmp_to_key

from mlir import ir

from tilec.ir.declare import DECLARATIONS, Effect, attribute

TERMINATORS = ("scf.yield", "scf.condition", "func.return")
_ADVANCE = ir.WalkResult.ADVANCE


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def body_of(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def in_order(ops: Iterable[ir.Operation]) -> list[ir.Operation]:
    """Of ops in one block."""

    def compare(first: ir.Operation, second: ir.Operation) -> int:
        return int(second.is_before_in_block(first) - first.is_before_in_block(second))

    return sorted(ops, key=cmp_to_key(compare))


def following(op: ir.Operation) -> ir.Operation:
    """The next op of its block."""
    return ir.InsertionPoint.after(op).ref_operation.operation


def terminator(block: ir.Block) -> ir.Operation:
    return ir.InsertionPoint.at_block_terminator(block).ref_operation.operation


def walk(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops inside `root`, each before its own contents; only those with these names, if any are given."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return _ADVANCE

    if not len(root.regions):
        return found
    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:] if not names or root.operation.name in names else found


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    """Innermost first."""
    while (parent := op.parent) is not None:
        op = parent.operation
        yield op


def ancestor_in(block: ir.Block, op: ir.Operation) -> ir.Operation | None:
    """The op of `block` that is `op` or holds it."""
    return next((outer for outer in (op, *ancestors(op)) if outer.parent is not None and outer.block == block), None)


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op whose result this is, provided that it has one of the names, if any are given."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    op = owner.operation
    return op if not names or op.name in names else None


def owner_of(value: ir.Value) -> ir.Operation:
    """The producer, or the op whose block has this argument."""
    owner = value.owner
    return (owner.owner if isinstance(owner, ir.Block) else owner).operation


def position_of(value: ir.Value) -> int:
    """Its index among its op's results or its block's arguments."""
    is_argument = isinstance(value.owner, ir.Block)
    return int(ir.BlockArgument(value).arg_number if is_argument else ir.OpResult(value).result_number)


def uses(value: ir.Value) -> list[tuple[ir.Operation, int]]:
    return [(use.owner.operation, use.operand_number) for use in value.uses]


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def is_defined_in(value: ir.Value, region_op: ir.Operation) -> bool:
    owner = owner_of(value)
    if owner == region_op:
        return isinstance(value.owner, ir.Block)
    return any(outer == region_op for outer in ancestors(owner))


def constant_of(value: ir.Value) -> int | float | None:
    """The number that a scalar is, or that a tile is full of. Integers are signed, except that true is 1."""
    op = producer(value)
    if op is None or op.name not in ("arith.constant", "tile.splat"):
        return None
    if op.name == "tile.splat":
        return constant_of(op.operands[0])
    number = attribute(op, "value")
    return int(number) if isinstance(number, bool) else number if isinstance(number, int | float) else None


def is_zero(value: ir.Value) -> bool:
    """Whether all its bits are known to be zero, which those of -0.0 are not."""
    conversion = producer(value, "tile.convert_layout")
    return str(constant_of(conversion.operands[0] if conversion else value)) in ("0", "0.0")


def effect_of(op: ir.Operation) -> Effect:
    """Of the op itself, not of what its regions hold."""
    name = op.name
    if name == "tile.inline_ptx" and not attribute(op, "pure"):
        return Effect.WRITE
    if name == "tile.load" and attribute(op, "volatile"):
        return Effect.WRITE
    if declared := DECLARATIONS.get(name):
        return declared.effect
    return Effect.NONE if name.startswith(("arith.", "math.", "scf.")) else Effect.ORDERED


def is_pure(op: ir.Operation) -> bool:
    """May be moved, copied, merged with its twin, or dropped."""
    return effect_of(op) is Effect.NONE and not len(op.regions) and op.name not in TERMINATORS


def is_elementwise(op: ir.Operation) -> bool:
    name: str = op.name
    if name.startswith("tile."):
        return name in ("tile.addptr", "tile.ptr_cast", "tile.extern", "tile.inline_ptx", "tile.hint")
    return name.startswith(("arith.", "math.")) and name != "arith.constant"


def sources_of(value: ir.Value) -> list[ir.Value]:
    """What control flow may pass into a result or block argument of an `scf` op; nothing for other values."""
    op, index = owner_of(value), position_of(value)
    is_argument = isinstance(value.owner, ir.Block)
    if op.name == "scf.for":
        index -= is_argument
        return [op.operands[3 + index], terminator(body_of(op)).operands[index]] if index >= 0 else []
    if op.name == "scf.if":
        return [terminator(block).operands[index] for block in blocks_of(op)]
    if op.name == "scf.while":
        if is_argument and value.owner == body_of(op):
            return [op.operands[index], terminator(body_of(op, 1)).operands[index]]
        return [terminator(body_of(op)).operands[1 + index]]
    return []


def targets_of(op: ir.Operation, index: int) -> list[ir.Value]:
    """The results and block arguments that an operand of control flow passes to."""
    if not op.name.startswith("scf."):
        return []
    control = op if len(op.regions) else op.parent.operation
    arguments = [list(block.arguments) for block in blocks_of(control)]
    if control.name == "scf.for":
        index -= 3 if op == control else 0
        return [control.results[index], arguments[0][1 + index]] if index >= 0 else []
    if op.name == "scf.condition":
        return [control.results[index - 1], arguments[1][index - 1]] if index else []
    if control.name == "scf.while":
        return [arguments[0][index]]
    return [control.results[index]] if op != control else []


def values_in(root: ir.Operation) -> list[ir.Value]:
    """Every block argument and result inside `root`, definitions before their uses."""
    found: list[ir.Value] = []
    for block in blocks_of(root):
        found += block.arguments
        for op in ops_in(block):
            found += values_in(op)
            found += op.results
    return found
