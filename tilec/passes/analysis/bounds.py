"""The least and the greatest value of an integer, as far as masks, shifts and narrow types tell."""

from mlir import ir

from tilec.ir.traverse import constant_of, producer
from tilec.ir.types import bits_of

Bounds = tuple[int, int]
_DEEPEST = 6
_MOVES = ("tile.convert_layout", "tile.broadcast", "tile.reshape", "tile.permute", "tile.concat")


def bounds_of(value: ir.Value, is_signed: bool = True, depth: int = _DEEPEST) -> Bounds:
    half = 1 << (bits_of(value) - 1)
    found = _derived(value, depth - 1) if depth else None
    if found and (-half if is_signed else 0) <= found[0] and found[1] < half:  # Or else it may have wrapped.
        return found
    return (-half, half - 1) if is_signed else (0, 2 * half - 1)


def _derived(value: ir.Value, depth: int) -> Bounds | None:
    if (number := constant_of(value)) is not None:
        return int(number), int(number)
    if (op := producer(value)) is None:
        return None
    name = op.name.removeprefix("arith.")
    if name not in ("extsi", "extui", "trunci", "andi", "addi", "subi", "shrsi", "shrui", *_MOVES):
        return None
    inputs = [bounds_of(operand, name not in ("extui", "shrui"), depth) for operand in op.operands]
    (least, most), (other_least, other_most) = inputs[0], inputs[-1]
    if name == "andi":
        return min(((0, high) for low, high in inputs if low >= 0), default=None)
    if name == "addi":
        return least + other_least, most + other_most
    if name == "subi":
        return least - other_most, most - other_least
    if name in ("shrsi", "shrui"):
        is_known = 0 <= other_least == other_most < bits_of(value)
        return (least >> other_least, most >> other_least) if is_known else None
    return min(least, other_least), max(most, other_most)
