"""Where the operands of a dot come from."""

from mlir import ir

from tilec.ir.traverse import is_elementwise, owner_of, producer, sources_of
from tilec.ir.types import bytes_of, size_of
from tilec.passes.analysis.contiguity import Contiguity
from tilec.target import WARP_SIZE

_MOST_BYTES_IN_A_THREAD = 128


def comes_from_dot(tile: ir.Value, block: ir.Block) -> bool:
    seen, work = set(), [tile]
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        op = owner_of(value)
        if op.name in ("tile.dot", "tile.mma") and (op.block == block or value != tile):
            return True
        work += op.operands if is_elementwise(op) else sources_of(value)
    return False


def memory_axis(tile: ir.Value, facts: Contiguity) -> int | None:
    """The axis along which the data behind an operand is contiguous."""
    op = producer(tile)
    if op is None:
        return None
    if op.name == "tile.load":
        return facts.memory_axis(op.operands[0])
    if op.name == "tile.permute":
        axis = memory_axis(op.operands[0], facts)
        return 0 if axis is None else 1 - axis
    if op.name == "tile.reshape" and producer(op.operands[0], "tile.concat"):  # Interleaved, as nibbles are.
        return 1
    return memory_axis(op.operands[op.name == "arith.select"], facts) if is_elementwise(op) and op.operands else None


def _made_each_trip(dot: ir.Operation, operand: ir.Value) -> ir.Operation | None:
    """The op of the dot's loop that makes an operand, transposes aside."""
    while permute := producer(operand, "tile.permute"):
        operand = permute.operands[0]
    op = producer(operand)
    return op if op is not None and op.block == dot.block and dot.parent.name == "scf.for" else None


def is_worked_on(dot: ir.Operation, operand: ir.Value) -> bool:
    op = _made_each_trip(dot, operand)
    return op is not None and is_elementwise(op)


def is_loaded_anew(dot: ir.Operation, operand: ir.Value) -> bool:
    op = _made_each_trip(dot, operand)
    return op is not None and op.name == "tile.load"


def is_light(operand: ir.Value, warps: int) -> bool:
    """Whether it can wait in registers beside the accumulator."""
    return size_of(operand) * bytes_of(operand) <= _MOST_BYTES_IN_A_THREAD * warps * WARP_SIZE
