"""Where the operands of a dot come from."""

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.nearness import nearest_axis
from tilec.ir.declare import Op
from tilec.ir.ops import Broadcast, Concat, Load, Permute, Product, Reshape, Splat
from tilec.ir.traverse import is_elementwise, owner_of, producer, sources_of
from tilec.ir.types import bytes_of, shape_of, total_bytes
from tilec.ir.upstream import For, Select
from tilec.targets import WARP_SIZE

FEWEST_WGMMA_COLUMNS = 64
"""With fewer, a trip that computes its A waits longer for its wgmmas than it would for `mma.sync`."""
MOST_OPERAND_BYTES = 128 * WARP_SIZE
"""In the registers of one warp."""


def comes_from_dot(tile: ir.Value, block: ir.Block) -> bool:
    seen, work = set(), [tile]
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        op = owner_of(value)
        if isinstance(op, Product) and (op.block == block or value != tile):
            return True
        work += op.operands if is_elementwise(op) or _changes_only_rank(op) else sources_of(value)
    return False


def _changes_only_rank(op: Op) -> bool:
    """Whether it adds or drops axes of extent 1 around a matrix."""
    if not isinstance(op, Reshape):
        return False
    before, after = ([extent for extent in shape_of(tile) if extent > 1] for tile in (op.source, op.result))
    return before == after and len(before) == 2


def memory_axis(tile: ir.Value, facts: Contiguity) -> int | None:
    """The axis along which neighbours of an operand are read together."""
    op = producer(tile)
    if isinstance(op, Load):
        return nearest_axis(op.pointer, facts)
    if isinstance(op, Permute):
        axis = memory_axis(op.source, facts)
        return 0 if axis is None else 1 - axis
    if isinstance(op, Reshape) and producer(op.source, Concat):  # Two tiles interleaved, such as unpacked nibbles.
        return 1
    if isinstance(op, Reshape) and (repeat := producer(op.source, Broadcast)) and len(shape_of(op.source)) == 4:
        return 0 if shape_of(repeat.result)[1] > 1 else 1  # Packed elements, as `compact-loads` leaves them.
    if sources := sources_of(tile):  # The first leads out of a loop, never round it.
        return memory_axis(sources[0], facts)
    if op is None or not is_elementwise(op):
        return None
    whole = [each for each in list(op.operands)[isinstance(op, Select) :] if not producer(each, Splat, Broadcast)]
    return memory_axis(whole[0], facts) if whole else None


def _made_each_trip(dot: Op, operand: ir.Value) -> Op | None:
    """The op of the dot's loop that makes an operand, transposes aside."""
    while permute := producer(operand, Permute):
        operand = permute.source
    op = producer(operand)
    return op if op is not None and op.block == dot.block and isinstance(dot.parent, For) else None


def is_computed_in_loop(dot: Op, operand: ir.Value) -> bool:
    op = _made_each_trip(dot, operand)
    return op is not None and is_elementwise(op)


def is_loaded_in_loop(dot: Op, operand: ir.Value) -> bool:
    return isinstance(_made_each_trip(dot, operand), Load)


def is_transposed_in_loop(dot: Product, a_axis: int | None) -> bool:
    """Whether each trip loads an A of 32-bit elements the wrong way round for wgmma, so that threads must turn it."""
    return bytes_of(dot.a) == 4 and a_axis == 0 and is_loaded_in_loop(dot, dot.a)


def is_small(operand: ir.Value, warps: int) -> bool:
    """Whether it is small enough to stay in registers beside the accumulator."""
    return total_bytes(operand) <= MOST_OPERAND_BYTES * warps
