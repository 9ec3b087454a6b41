"""Folds constants and identities, merges twins, hoists what a loop does not change, and drops what nothing uses."""

from collections import ChainMap
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import PROGRAMS
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import erase, replace, sweep
from tilec.ir.semantics import SUPPORTED, numpy_dtype, operator_of
from tilec.ir.traverse import (
    blocks_of,
    body_of,
    constant_of,
    is_defined_in,
    is_elementwise,
    is_pure,
    ops_in,
    producer,
    terminator,
    uses,
    walk,
)
from tilec.ir.types import element_name, element_of, is_tile
from tilec.passes.registry import tile_pass

_COMMUTATIVE = {f"arith.{name}" for name in ("addi", "muli", "andi", "ori", "xori", "minsi", "maxsi")}
_RIGHT_IDENTITY = {
    **{f"arith.{name}": 0 for name in ("addi", "subi", "ori", "xori", "shli", "shrsi", "shrui")},
    **{f"arith.{name}": 1 for name in ("muli", "divsi", "divui")},
    "tile.addptr": 0,
}
_MOVES = ("tile.broadcast", "tile.reshape", "tile.permute", "tile.slice")


@tile_pass
def simplify(module: ir.Module) -> None:
    """Fold, merge twins, hoist out of loops and drop dead code."""
    kernel = kernel_of(module)
    _Simplifier().block(body_of(kernel))
    if any([_hoist(loop) for loop in reversed(walk(kernel, "scf.for", "scf.while"))]):  # noqa: C419 - hoist in all
        _Simplifier().block(body_of(kernel))
    sweep(kernel)


def _hoist(loop: ir.Operation) -> bool:
    moved = False
    for block in blocks_of(loop):
        for op in ops_in(block):
            # A tile kept from one program to the next would hold its registers or its buffer throughout.
            if not is_pure(op) or (PROGRAMS in loop.attributes and any(map(is_tile, (*op.operands, *op.results)))):
                continue
            if not any(is_defined_in(operand, loop) for operand in op.operands):
                op.move_before(loop)
                moved = True
    return moved


class _Simplifier:
    def __init__(self) -> None:
        self._seen: ChainMap[Hashable, ir.Operation] = ChainMap()

    def block(self, block: ir.Block) -> None:
        self._seen = self._seen.new_child()
        for op in ops_in(block):
            self._visit(op)
        self._seen = self._seen.parents

    def _visit(self, op: ir.Operation) -> None:
        if is_pure(op):
            replace(op, self._best(op))
        elif op.name == "scf.if" and (condition := constant_of(op.operands[0])) is not None:
            self._take_branch(op, 0 if condition else 1)
        else:
            if op.name == "scf.for":
                _forward_unchanged(op)
            for block in blocks_of(op):
                self.block(block)

    def _take_branch(self, branch: ir.Operation, taken: int) -> None:
        for block in branch.regions[taken].blocks:
            for op in ops_in(block)[:-1]:
                op.move_before(branch)
                self._visit(op)
            replace(branch, terminator(block).operands)
        erase(branch)

    def _best(self, op: ir.Operation) -> list[ir.Value]:
        if len(op.results) == 1:
            with builder.before(op):
                if (folded := self._fold(op)) is not None:
                    return [folded]
        key = (op.name, *op.operands, *(result.type for result in op.results), *op.attributes.items())
        return list(self._seen.setdefault(key, op).results)

    def _make(self, name: str, operands: Sequence[ir.Value], type_: ir.Type, /, **attributes: Any) -> ir.Value:
        return self._best(builder.create(name, operands, [type_], **attributes))[0]

    def _constant(self, number: float, type_: ir.Type) -> ir.Value:
        scalar = self._best(builder.constant(number, element_of(type_)).owner.operation)[0]
        return self._make("tile.splat", [scalar], type_) if is_tile(type_) else scalar

    def _fold(self, op: ir.Operation) -> ir.Value | None:
        name, type_ = op.name, op.result.type
        if name == "arith.constant":
            dense = op.attributes["value"]
            return self._constant(dense.get_splat_value().value, type_) if is_tile(type_) else None
        if name in (*_MOVES, "tile.item"):
            return self._fold_move(op)
        if not is_elementwise(op) or name in ("tile.inline_ptx", "tile.hint"):
            return None
        splats = [producer(operand, "tile.splat") for operand in op.operands]
        if is_tile(type_) and all(splats):
            scalars = [splat.operands[0] for splat in splats if splat]
            scalar = self._make(name, scalars, element_of(type_), **dict(op.attributes.items()))
            return self._make("tile.splat", [scalar], type_)
        numbers = [constant_of(operand) for operand in op.operands]
        if name in SUPPORTED and None not in numbers:
            return self._fold_numbers(op, numbers)
        if name in _COMMUTATIVE and numbers[0] is not None:
            op.operands[0], op.operands[1] = op.operands[1], op.operands[0]
            numbers.reverse()
        if name in ("arith.addf", "arith.addi") and (accumulated := self._fold_dot(op)):
            return accumulated
        return self._fold_identity(op, numbers)

    def _fold_numbers(self, op: ir.Operation, numbers: list[Any]) -> ir.Value | None:
        arrays = [
            np.array(number).astype(numpy_dtype(value)) for number, value in zip(numbers, op.operands, strict=True)
        ]
        number = operator_of(op)(*arrays).item()
        # A NaN's payload would not survive the trip through Python's float.
        return self._constant(number, op.result.type) if all(x == x for x in (number, *numbers)) else None

    def _fold_identity(self, op: ir.Operation, numbers: list[Any]) -> ir.Value | None:
        name, operands = op.name, list(op.operands)
        if name == "arith.select":
            if numbers[0] is not None or operands[1] == operands[2]:
                return operands[2] if numbers[0] == 0 else operands[1]
        elif len(operands) == 2 and (right := numbers[1]) is not None:
            all_ones = 1 if element_name(op.result) == "i1" else -1
            if right == _RIGHT_IDENTITY.get(name) or (name == "arith.andi" and right == all_ones):
                return operands[0]
            if (name, right) in (("arith.muli", 0), ("arith.andi", 0), ("arith.ori", all_ones)):
                return operands[1]
            if name in ("arith.remsi", "arith.remui") and right == 1:
                return self._constant(0, op.result.type)
        return None

    def _fold_dot(self, add: ir.Operation) -> ir.Value | None:
        """`x + dot(a, b)` accumulates into `x`."""
        for product, addend in (list(add.operands), list(add.operands)[::-1]):
            dot = producer(product, "tile.dot")
            if dot and dot.block == add.block and constant_of(dot.operands[2]) == 0 and len(uses(product)) == 1:
                with dot.location:
                    operands = [dot.operands[0], dot.operands[1], addend]
                    return self._make("tile.dot", operands, product.type, precision=attribute(dot, "precision"))
        return None

    def _fold_move(self, op: ir.Operation) -> ir.Value | None:
        source, type_ = op.operands[0], op.result.type
        order = attribute(op, "order")
        if source.type == type_ and op.name != "tile.slice" and (order is None or list(order) == sorted(order)):
            return source
        if splat := producer(source, "tile.splat"):
            return self._make("tile.splat", [splat.operands[0]], type_) if is_tile(type_) else splat.operands[0]
        if op.name not in ("tile.slice", "tile.item") and (twin := producer(source, op.name)):
            composed = {"order": tuple(attribute(twin, "order")[axis] for axis in order)} if order else {}
            return self._make(op.name, [twin.operands[0]], type_, **composed)
        return None


def _forward_unchanged(loop: ir.Operation) -> None:
    body = body_of(loop)
    carried = zip(
        list(loop.operands)[3:], list(body.arguments)[1:], terminator(body).operands, loop.results, strict=True
    )
    for initial, argument, following, result in list(carried):
        if following in (argument, initial):
            argument.replace_all_uses_with(initial)
            result.replace_all_uses_with(initial)
