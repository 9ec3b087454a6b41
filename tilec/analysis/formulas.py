"""The tiles that need no registers: functions of scalars and of their own coordinates, as most addresses are."""

from mlir import ir

from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.ops import Access, Arange, InlinePtx, Rearrangement, Splat
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.traverse import is_elementwise, owners_in, users, walk
from tilec.ir.types import is_tile, size_of
from tilec.targets.rates import CONVERSION_INSTRUCTIONS


def is_formula(op: Op) -> bool:
    """Whether each element of its result can be computed alone."""
    return isinstance(op, Splat | Arange | Rearrangement) or (is_elementwise(op) and not isinstance(op, InlinePtx))


def formulas_in(kernel: Op) -> frozenset[ir.Value]:
    """Less those that several ops want and that cost more than a conversion, as random numbers do."""
    return cached(_formulas, kernel)


def _formulas(kernel: Op) -> frozenset[ir.Value]:
    depths = _depths(kernel, set())
    costly = [tile for tile, depth in depths.items() if depth > CONVERSION_INSTRUCTIONS]
    if costly:
        addresses = BackwardSlice(values=[x for op in walk(kernel, Access) for x in (op.pointer, op.mask)]).values
        takers: dict[ir.Value, set[Op]] = {}
        for tile in reversed(costly):
            ends = (takers.get(user.results[0], {user}) if len(user.results) else {user} for user in users(tile))
            takers[tile] = set().union(*ends)
        depths = _depths(kernel, {tile for tile in costly if len(takers[tile]) > 1 and tile not in addresses})
    return frozenset(depths)


def _depths(kernel: Op, held: set[ir.Value]) -> dict[ir.Value, int]:
    """For each formula, the longest chain of instructions behind an element. What is broadcast counts as none."""
    depths: dict[ir.Value, int] = {}
    for tile, op in owners_in(kernel).items():
        if is_formula(op) and is_tile(tile) and tile not in held:
            inputs = [operand for operand in op.operands if is_tile(operand)]
            if all(operand in depths for operand in inputs):
                longest = max(map(depths.__getitem__, inputs), default=0)
                depths[tile] = longest + 1 if is_elementwise(op) else longest * (not longest or _keeps_size(op))
    return depths


def _keeps_size(op: Op) -> bool:
    return size_of(op.operands[0]) == size_of(op.result)
