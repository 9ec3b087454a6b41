"""Proves that indices are not negative, where that lets later passes find wide accesses and tensor maps.

`%` and `//` truncate, so they keep the runs of an index only if it is not negative. A lower bound of zero, which block
pointers always have, would keep a load from TMA.

    %row = arith.remsi %index, %rows            ->  %row = arith.remsi %index, %rows {tile.operand_not_negative}
    %inside = arith.cmpi sge, %index, %zero     ->  true

A proof may rest on checks that the launch makes. A launch that fails one gets a variant compiled without them.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.builder import INTEGER_PREDICATES
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import NOT_NEGATIVE, OPERAND_NOT_NEGATIVE
from tilec.ir.module import kernel_of, options_of, record
from tilec.ir.rewrite import replace
from tilec.ir.traverse import constant_of, is_elementwise, owner_of, sources_of, walk
from tilec.ir.types import is_tile
from tilec.passes.analysis.ranges import Ranges
from tilec.passes.registry import tile_pass

_KEEP_RUNS = (
    "arith.addi", "arith.subi", "arith.remsi", "arith.remui", "arith.minsi", "arith.select", "arith.extsi",
    "arith.extui", "arith.trunci", "tile.broadcast", "tile.reshape", "tile.permute",
)  # fmt: skip


@tile_pass
def prove_signs(module: ir.Module) -> None:
    """Mark the quotients and remainders of indices that are not negative, and drop their lower bounds of zero."""
    kernel, ranges = kernel_of(module), Ranges(module, may_check=options_of(module).natural_arguments)
    ops = walk(kernel, "arith.divsi", "arith.remsi", "arith.extui", "arith.cmpi", "tile.dot", "tile.mma")
    has_dots = any(not is_elementwise(op) for op in ops)
    for op in filter(is_elementwise, ops):
        index = (_bounded_by_zero(op) if has_dots else None) if op.name == "arith.cmpi" else op.operands[0]
        if index is None or not _may_count_up(index) or (found := ranges[index]).least < 0:
            continue
        for check in sorted(found.checks, key=str):
            record(module, NOT_NEGATIVE, check)
        if op.name == "arith.cmpi":
            with builder.before(op):
                replace(op, [builder.constant(1, op.result.type)])
        else:
            set_attribute(op, OPERAND_NOT_NEGATIVE, True)


def _bounded_by_zero(comparison: ir.Operation) -> ir.Value | None:
    """The `x` of `x >= 0` or of `0 <= x`."""
    predicate = INTEGER_PREDICATES[attribute(comparison, "predicate")]
    high, low = comparison.operands if predicate == "sge" else list(comparison.operands)[::-1]
    return high if predicate in ("sge", "sle") and constant_of(low) == 0 else None


def _may_count_up(tile: ir.Value) -> bool:
    """Whether neighbours may be consecutive. For any other tile a proof would gain nothing, and cost the launch."""
    seen, work = set(), [tile]
    while work:
        if (value := work.pop()) not in seen and is_tile(value):
            seen.add(value)
            if (op := owner_of(value)).name in ("tile.arange", "tile.hint"):
                return True
            work += op.operands if op.name in _KEEP_RUNS else sources_of(value)
    return False
