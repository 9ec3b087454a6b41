"""Loads each element once, where a loop with a dot reads runs of equal addresses.

    %codes = tile.load at(k // 2) : tensor<32x64xi8>  ->  %once = tile.load at(k) : tensor<16x64xi8>
                                                          %codes = each row of %once, twice

Packed weights and their scales are addressed like this. The smaller load is contiguous, so it can be a vector and be
prefetched, and repeating it moves no data.
"""

import functools
from collections.abc import Sequence

from mlir import ir

from tilec.analysis.affine import Conditions, NotAffine, Reader
from tilec.analysis.contiguity import Contiguity
from tilec.analysis.demand import is_dead_past
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.hardware import OPERAND_NOT_NEGATIVE
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Arange, Broadcast, Dot, Hint, InlinePtx, Item, Load, Permute, Reshape, Splat
from tilec.ir.rewrite import replace
from tilec.ir.traverse import applies, constant_of, is_elementwise, producer, walk
from tilec.ir.types import element_of, is_tile, shape_of, tile_type
from tilec.ir.upstream import Loop
from tilec.layout.registers import placed
from tilec.passes.canonical.simplify import simplify
from tilec.passes.registry import tile_pass

_LONGEST_ADDRESS = 100
"""Ops in a chain, each of which takes a few frames of Python's stack."""


class _Opaque(Exception):
    """A tile is not a formula of its coordinates along the axis."""


@tile_pass
def compact_loads(module: ir.Module) -> None:
    """Load packed weights and shared scales once, and repeat them in registers."""
    loops = [loop for loop in walk(kernel_of(module), Loop) if walk(loop, Dot)]
    loads = [load for load in dict.fromkeys(op for loop in loops for op in walk(loop, Load)) if is_tile(load.result)]
    if not loads:
        return
    facts = cached(Contiguity, module)
    repeated = {load: runs for load in loads if max(runs := _runs(load, facts)) > 1}
    for load, runs in repeated.items():
        with builder.before(load):
            try:
                replace(load, [_compacted(load, runs, facts)])
                remark(module, load, f"load: each element is read once, and repeated {' x '.join(map(str, runs))}")
            except _Opaque:
                remark(module, load, "load: equal addresses are read again, as they are loaded or carried themselves")
    if repeated:
        simplify(module)


def _runs(load: Load, facts: Contiguity) -> list[int]:
    """Along each axis, how many neighbours are sure to be the same element."""
    if load.volatile or not producer(load.other, Splat):
        return [1]
    runs = [axis.constant for axis in facts[load.pointer].axes]
    alike = [min(run, axis.constant) for run, axis in zip(runs, facts[load.mask].axes, strict=True)]
    return runs if runs != alike and _masks_only_dead_tails(load) else alike


def _masks_only_dead_tails(load: Load) -> bool:
    """Whether its mask only cuts off last elements that are never stored. Then a run can go by its first element."""
    reader = Reader()
    try:
        found = reader.mask(load.mask, Conditions()).by_axis()
    except NotAffine:
        return False
    is_plain = not found.lower and reader.assumed == Conditions()
    return is_plain and all(is_dead_past(load.result, bound) for bound in found.bounds)


def _compacted(load: Load, runs: Sequence[int], facts: Contiguity) -> ir.Value:
    @functools.cache
    def sampled(tile: ir.Value, steps: tuple[int, ...], depth: int = 0) -> ir.Value:
        """`tile[::steps[0], ::steps[1]]`."""
        op, shape = producer(tile), [extent // step for extent, step in zip(shape_of(tile), steps, strict=True)]
        if max(steps) == 1:
            return tile
        if op is None or depth > _LONGEST_ADDRESS:
            raise _Opaque
        if isinstance(op, Splat):
            return builder.splat(op.scalar, shape)
        if isinstance(op, Arange):
            return builder.arith("addi", builder.arith("muli", builder.coordinates(shape, 0), steps[0]), op.start)
        if isinstance(op, Broadcast | Reshape | Permute):
            source = sampled(op.source, _steps_in_source(op, steps), depth + 1)
            return _like(op, [source], shape)
        if isinstance(op, Hint):
            return sampled(op.source, steps, depth + 1)
        if not is_elementwise(op) or isinstance(op, InlinePtx):
            raise _Opaque
        axis = _counted_axis(op, steps, facts)
        firsts = steps if axis is None else placed(steps, axis, shape_of(tile)[axis])
        operands = [sampled(operand, firsts, depth + 1) for operand in op.operands]
        result = _like(op, operands, shape_of(operands[0]))
        if axis is None:
            return result
        counter = builder.resize(builder.coordinates(shape, axis), element_of(tile))
        return builder.arith("addi", builder.broadcast(result, shape), counter)

    operands = [sampled(operand, tuple(runs)) for operand in load.operands]
    shape, alike = shape_of(load.result), [axis.constant for axis in facts[load.mask].axes]
    if any(1 < run < known < extent for run, known, extent in zip(runs, alike, shape, strict=True)):
        # The mask's index no longer counts by one, so no analysis would see that it is the same over a vector.
        lengths = tuple(max(known // run, 1) for known, run in zip(alike, runs, strict=True))
        operands[1] = Hint(operands[1], operands[1].type, "constant", lengths).result
    if tuple(runs) == shape:
        scalars = [Item(operand, element_of(operand)).result for operand in operands]
        return builder.splat(builder.like(load, scalars, [scalars[-1].type]).result, shape)
    once = _like(load, operands, shape_of(operands[0]))
    if all(run in (1, extent) for run, extent in zip(runs, shape, strict=True)):
        return builder.broadcast(once, shape)
    apart = builder.reshape(once, [part for extent in shape_of(once) for part in (extent, 1)])
    repeats = [part for pair in zip(shape_of(once), runs, strict=True) for part in pair]
    return builder.reshape(builder.broadcast(apart, repeats), shape)


def _like(op: Op, operands: Sequence[ir.Value], shape: Sequence[int]) -> ir.Value:
    return builder.like(op, operands, [tile_type(shape, element_of(op.result))]).result


def _steps_in_source(op: Broadcast | Reshape | Permute, steps: tuple[int, ...]) -> tuple[int, ...]:
    before, after = shape_of(op.source), shape_of(op.result)
    if isinstance(op, Broadcast):
        return tuple(map(min, steps, before))
    if isinstance(op, Permute):
        return tuple(steps[op.order.index(axis)] for axis in range(len(steps)))
    if [extent for extent in before if extent > 1] != [extent for extent in after if extent > 1]:
        raise _Opaque
    kept = iter(step for step, extent in zip(steps, after, strict=True) if extent > 1)
    return tuple(next(kept) if extent > 1 else 1 for extent in before)


def _counted_axis(op: Op, steps: tuple[int, ...], facts: Contiguity) -> int | None:
    """The axis along which the samples of a quotient count up by one, as those of `k // 2` do for every second `k`."""
    if not applies(op, "divsi", "divui", "shrsi", "shrui") or (number := constant_of(op.rhs)) is None:
        return None
    divisor = 2 ** min(max(int(number), 0), 64) if applies(op, "shrsi", "shrui") else number
    for axis, (known, extent) in enumerate(zip(facts[op.lhs].axes, shape_of(op.lhs), strict=True)):
        # A run that starts at a multiple of its length neither wraps nor changes sign.
        is_unbroken = OPERAND_NOT_NEGATIVE in op.attributes or (op.operator != "divsi" and known.divisible >= extent)
        if steps[axis] == divisor > 1 and known.contiguous == extent and is_unbroken:
            return axis
    return None
