"""Folds constants, merges common subexpressions, hoists loop invariants, and drops dead code.

    %product = tile.dot %a, %b, %zero    ->  %next = tile.dot %a, %b, %total
    %next = arith.addf %total, %product

Upstream's passes for these jobs skip tile ops, since IRDL cannot declare an op pure.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op, Trait
from tilec.ir.hardware import PROGRAMS
from tilec.ir.module import kernel_of
from tilec.ir.ops import (
    AddPtr,
    Arange,
    Broadcast,
    Dot,
    Hint,
    InlinePtx,
    Item,
    Permute,
    Rearrangement,
    Reshape,
    Slice,
    Splat,
)
from tilec.ir.rewrite import erase, replace, replace_uses, sweep
from tilec.ir.semantics import numpy_dtype, operator_of
from tilec.ir.traverse import (
    arithmetic_of,
    blocks_of,
    constant_of,
    is_elementwise,
    is_pure,
    ops_in,
    owner_of,
    producer,
    scalar_behind,
    terminator,
    uses,
    walk,
)
from tilec.ir.types import bits_of, element_name, element_of, is_tile, shape_of, size_of
from tilec.ir.upstream import Arithmetic, Constant, For, If, Loop, Operator, Select
from tilec.passes.registry import tile_pass

_HALF_DOT_DEPTH = 16
_RIGHT_IDENTITY: dict[Operator, int] = {
    **dict.fromkeys(("addi", "subi", "ori", "xori", "shli", "shrsi", "shrui"), 0),
    **dict.fromkeys(("muli", "divsi", "divui"), 1),
}


@tile_pass
def simplify(module: ir.Module) -> None:
    """Fold, merge common subexpressions, hoist out of loops and drop dead code."""
    kernel = kernel_of(module)
    _Simplifier().block(kernel.body)
    if any([hoist_invariants(loop) for loop in reversed(walk(kernel, Loop))]):  # noqa: C419 - hoist in all
        _Simplifier().block(kernel.body)
    sweep(kernel)


def hoist_invariants(loop: Op) -> bool:
    moved, is_over_programs = False, PROGRAMS in loop.attributes
    for block in blocks_of(loop):
        inside = set(block.arguments)
        for op in ops_in(block):
            # A tile hoisted out of a persistent kernel's loop over programs would hold its registers throughout.
            stays = not is_pure(op) or (is_over_programs and any(map(is_tile, (*op.operands, *op.results))))
            if stays or not inside.isdisjoint(op.operands):
                inside.update(op.results)
            else:
                op.move_before(loop)
                moved = True
    return moved


class _Simplifier:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Op] = {}

    def block(self, block: ir.Block) -> None:
        outer = len(self._seen)
        for op in ops_in(block):
            self._visit(op)
        while len(self._seen) > outer:
            self._seen.popitem()

    def _visit(self, op: Op) -> None:
        if is_pure(op):
            if (values := self._fold_or_reuse(op)) is not None:
                replace(op, values)
        elif isinstance(op, If) and (condition := constant_of(op.condition)) is not None:
            self._take_branch(op, 0 if condition else 1)
        else:
            if isinstance(op, For):
                _forward_unchanged(op)
            for block in blocks_of(op):
                self.block(block)

    def _take_branch(self, branch: Op, taken: int) -> None:
        for block in branch.regions[taken].blocks:
            for op in ops_in(block)[:-1]:
                op.move_before(branch)
                self._visit(op)
            replace(branch, terminator(block).operands)
        erase(branch)

    def _fold_or_reuse(self, op: Op) -> list[ir.Value] | None:
        types = op.results.types
        if len(types) == 1:
            with ir.InsertionPoint(op), op.location:
                if (folded := self._fold(op)) is not None:
                    return [folded]
        first = self._seen.setdefault((op.name, *op.operands, *types, *op.attributes.items()), op)
        return None if first is op else list(first.results)

    def _merged(self, op: Op) -> ir.Value:
        """The result of a new op, or of an earlier one like it."""
        return (self._fold_or_reuse(op) or op.results)[0]

    def _constant(self, number: float, type_: ir.Type) -> ir.Value:
        scalar = self._merged(owner_of(builder.constant(number, element_of(type_))))
        return self._merged(Splat(scalar, type_)) if is_tile(type_) else scalar

    def _fold(self, op: Op) -> ir.Value | None:
        type_ = op.result.type
        if isinstance(op, Constant):
            return self._constant(op.attributes["value"].get_splat_value().value, type_) if is_tile(type_) else None
        if isinstance(op, Arange) and size_of(op.result) == 1:
            return self._constant(op.start, type_)
        if isinstance(op, Dot):
            return self._narrow_dot(op)
        if isinstance(op, Rearrangement | Item):
            return self._fold_rearrangement(op)
        if not is_elementwise(op) or isinstance(op, InlinePtx | Hint):
            return None
        if is_tile(type_) and not any(map(is_tile, scalars := list(map(scalar_behind, op.operands)))):
            scalar = builder.like(op, scalars, [element_of(type_)])
            return self._merged(Splat(self._merged(scalar), type_))
        if not isinstance(op, Arithmetic):
            return op.pointer if isinstance(op, AddPtr) and constant_of(op.offset) == 0 else None
        numbers = [constant_of(operand) for operand in op.operands]
        if None not in numbers:
            return self._fold_numbers(op, numbers)
        if op.has(Trait.COMMUTATIVE) and numbers[0] is not None:
            op.lhs, op.rhs = op.rhs, op.lhs
            numbers.reverse()
        if op.operator in ("addf", "addi") and (accumulated := self._fold_dot(op)):
            return accumulated
        if op.operator == "truncf" and _undoes_widening(op):
            return self._unwidened(op.lhs)
        return self._fold_identity(op, numbers)

    def _fold_numbers(self, op: Arithmetic, numbers: list[Any]) -> ir.Value | None:
        arrays = [np.array(number).astype(numpy_dtype(value)) for number, value in zip(numbers, op.operands)]
        number = operator_of(op)(*arrays).item()
        # A NaN's payload would not survive the trip through Python's float.
        return self._constant(number, op.result.type) if all(x == x for x in (number, *numbers)) else None

    def _fold_identity(self, op: Arithmetic, numbers: list[Any]) -> ir.Value | None:
        if isinstance(op, Select):
            if numbers[0] is not None or op.if_true == op.if_false:
                return op.if_false if numbers[0] == 0 else op.if_true
        elif len(numbers) == 2 and (right := numbers[1]) is not None:
            name, all_ones = op.operator, 1 if element_name(op.result) == "i1" else -1
            if right == _RIGHT_IDENTITY.get(name) or (name == "andi" and right == all_ones):
                return op.lhs
            if (name, right) in (("muli", 0), ("andi", 0), ("ori", all_ones)):
                return op.rhs
            if name in ("remsi", "remui") and right == 1:
                return self._constant(0, op.result.type)
        return None

    def _fold_dot(self, add: Arithmetic) -> ir.Value | None:
        for product, addend in ((add.lhs, add.rhs), (add.rhs, add.lhs)):
            dot = producer(product, Dot)
            if dot and dot.block == add.block and constant_of(dot.accumulator) == 0 and len(uses(product)) == 1:
                with dot.location:
                    return self._merged(owner_of(dot.like(dot.a, dot.b, addend)))
        return None

    def _narrow_dot(self, dot: Dot) -> ir.Value | None:
        """tf32 holds any 16-bit float exactly, so factors that were only widened need not be."""
        widenings = [arithmetic_of(_untransposed(factor), "extf") for factor in (dot.a, dot.b)]
        narrow = {element_name(op.lhs) if op else None for op in widenings}
        if dot.precision == "ieee" or element_name(dot.a) != "f32" or narrow not in ({"f16"}, {"bf16"}):
            return None
        if shape_of(dot.a)[-1] % _HALF_DOT_DEPTH:
            return None
        a, b = (self._unwidened(factor) for factor in (dot.a, dot.b))
        return self._merged(owner_of(dot.like(a, b, dot.accumulator, precision="tf32")))

    def _unwidened(self, tile: ir.Value) -> ir.Value:
        if permute := producer(tile, Permute):
            return self._merged(owner_of(builder.permute(self._unwidened(permute.source), permute.order)))
        return owner_of(tile).operands[0]

    def _fold_rearrangement(self, op: Rearrangement | Item) -> ir.Value | None:
        type_, order = op.result.type, op.order if isinstance(op, Permute) else ()
        if op.source.type == type_ and not isinstance(op, Slice) and list(order) == sorted(order):
            return op.source
        earlier = producer(op.source)
        if isinstance(earlier, Splat):
            return self._merged(Splat(earlier.scalar, type_)) if is_tile(type_) else earlier.scalar
        if isinstance(op, Permute) and isinstance(earlier, Permute):
            return self._merged(Permute(earlier.source, type_, tuple(earlier.order[axis] for axis in order)))
        if isinstance(op, Broadcast | Reshape) and isinstance(earlier, type(op)):
            return self._merged(type(op)(earlier.source, type_))
        return None


def _undoes_widening(narrowing: Arithmetic) -> bool:
    """Not for fp8, since narrowing to that makes an infinity finite."""
    widening = arithmetic_of(_untransposed(narrowing.lhs), "extf")
    return bool(widening and element_of(widening.lhs) == element_of(narrowing.result) and bits_of(widening.lhs) > 8)


def _untransposed(tile: ir.Value) -> ir.Value:
    permute = producer(tile, Permute)
    return permute.source if permute else tile


def _forward_unchanged(loop: For) -> None:
    carried = zip(loop.initial, loop.carried, terminator(loop.body).operands, loop.results, strict=True)
    for initial, argument, following, result in list(carried):
        if following in (argument, initial):
            replace_uses(argument, initial)
            replace_uses(result, initial)
