"""Joins independent reductions that go across warps, so that they share one exchange and one barrier.

    %a = tile.reduce %x {combiner = @add}  ->  %xy = arith.mulf %x, %y
    %xy = arith.mulf %x, %y                    %a, %b = tile.reduce %x, %xy {combiner = @add.add}
    %b = tile.reduce %xy {combiner = @add}

A norm's backward pass has two or three of them for each row. Their layouts are equal, so no sum changes its order.
"""

from mlir import ir

from tilec.analysis.combiners import combiner_of
from tilec.analysis.shared_memory import scratch_bytes, warp_digits
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.module import add_function, kernel_of, remark
from tilec.ir.ops import Fold, Reduce
from tilec.ir.rewrite import BackwardSlice, clone, erase, replace
from tilec.ir.traverse import is_pure, ops_in, terminator, walk
from tilec.ir.types import layout_of
from tilec.ir.upstream import Return
from tilec.passes.registry import tile_pass

_MOST_TILES = 4
"""Each has a result that is live until its first use."""
_MOST_SCRATCH = 4096
"""Apart, they reuse the same bytes, which is what the plan counted. And beside more, one barrier is little to save."""


@tile_pass(needs=["assign-layouts"])
def fuse_reductions(module: ir.Module) -> None:
    """Give independent reductions across warps one barrier between them."""
    latest: dict[ir.Block, Reduce] = {}
    for op in walk(kernel_of(module), Reduce):
        if warp_digits(layout_of(op.tiles[0]), op.axis):
            first = latest.get(block := op.block)
            latest[block] = _fused(module, first, op) if first and _move_inputs_up(first, op) else op


def _move_inputs_up(first: Reduce, second: Reduce) -> bool:
    """Puts what the second needs before the first, provided that they match and that it is only arithmetic."""
    if (first.axis, layout_of(first.tiles[0])) != (second.axis, layout_of(second.tiles[0])):
        return False
    if scratch_bytes(first) + scratch_bytes(second) > _MOST_SCRATCH:
        return False
    ops, needed = ops_in(first.block), BackwardSlice(values=second.operands).ops
    moved: list[Op] = [op for op in ops[ops.index(first) : ops.index(second)] if op in needed]
    if len(first.tiles) + len(second.tiles) > _MOST_TILES or any(isinstance(x, Fold) or not is_pure(x) for x in moved):
        return False
    for op in moved:
        op.move_before(first)
    return True


def _fused(module: ir.Module, first: Reduce, second: Reduce) -> Reduce:
    name, count = f"{first.combiner}.{len(first.tiles)}.{second.combiner}", len(first.tiles)
    with builder.before(first):
        if name not in ir.SymbolTable(module.operation):
            _add_joint_combiner(module, name, [combiner_of(module, first), combiner_of(module, second)])
        types = [result.type for result in (*first.outputs, *second.outputs)]
        both = Reduce([*first.tiles, *second.tiles], types, first.axis, name)
    remark(module, second, "reduction: shares the barrier of an earlier one")
    for old, results in ((first, both.outputs[:count]), (second, both.outputs[count:])):
        replace(old, results)
        erase(old)
    return both


def _add_joint_combiner(module: ir.Module, name: str, combiners: list[ir.Block]) -> None:
    types = [result.type for combiner in combiners for result in terminator(combiner).operands]
    body = add_function(module, name, types * 2, types).body
    left, right, results = list(body.arguments)[: len(types)], list(body.arguments)[len(types) :], list[ir.Value]()
    with ir.InsertionPoint(body):
        for combiner in combiners:
            own = slice(len(results), len(results) + len(combiner.arguments) // 2)
            mapping = dict(zip(combiner.arguments, left[own] + right[own], strict=True))
            for op in ops_in(combiner)[:-1]:
                clone(op, mapping)
            results += [mapping[value] for value in terminator(combiner).operands]
        builder.create(Return.name, results)
