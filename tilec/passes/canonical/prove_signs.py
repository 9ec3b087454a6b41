"""Proves that indices are not negative, where that lets later passes use vector accesses and TMA.

    %row = arith.remsi %i, %rows         ->  %row = arith.remsi %i, %rows {tile.operand_not_negative = true}
    %inside = arith.cmpi sge, %i, %zero      %inside = tile.splat %true

`%` and `//` truncate, so they keep consecutive indices consecutive only if those are not negative. A lower bound of
zero, which block pointers always have, would keep a load from TMA. A proof may rest on checks that the launch makes,
and a launch that fails one gets a variant compiled without them. The length of packed rows is checked in the same way.
"""

from functools import partial

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.host import on_host
from tilec.analysis.ranges import Ranges
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import set_attribute
from tilec.ir.hardware import NOT_NEGATIVE, OPERAND_NOT_NEGATIVE
from tilec.ir.module import kernel_of, options_of, record
from tilec.ir.ops import Arange, Broadcast, Hint, Load, Permute, Product, Reshape
from tilec.ir.rewrite import BackwardSlice, replace, wrap_uses
from tilec.ir.traverse import applies, constant_of, owner_of, sources_of, users, walk
from tilec.ir.types import is_integer, is_tile, shape_of
from tilec.ir.upstream import Arithmetic, CompareIntegers, Loop, Operator
from tilec.passes.registry import tile_pass

_KEEP_RUNS: tuple[Operator, ...] = ("addi", "subi", "remsi", "remui", "minsi", "select", "extsi", "extui", "trunci")


@tile_pass
def prove_signs(module: ir.Module) -> None:
    """Mark the quotients and remainders of indices that are not negative, and drop their lower bounds of zero."""
    kernel, ranges = kernel_of(module), Ranges(module, may_check=options_of(module).natural_arguments)
    has_dots = bool(walk(kernel, Product))
    for op in walk(kernel, Arithmetic):
        index = op.lhs if op.operator in ("divsi", "remsi", "extui") else None
        if isinstance(op, CompareIntegers) and has_dots:
            index = _bounded_by_zero(op)
        if index is None or not _may_be_contiguous(index) or (found := ranges[index]).least < 0:
            continue
        for check in sorted(found.checks, key=str):
            record(module, NOT_NEGATIVE, check)
        if isinstance(op, CompareIntegers):
            with builder.before(op):
                replace(op, [builder.constant(1, op.result.type)])
        else:
            set_attribute(op, OPERAND_NOT_NEGATIVE, True)
    if has_dots and options_of(module).natural_arguments:
        _align_packed_rows(module)


def _align_packed_rows(module: ir.Module) -> None:
    """A row of `K // 2` bytes starts on 16 only if 32 divides K, and a launch specialises on no more than 16."""
    loads = [load for loop in walk(kernel_of(module), Loop) if walk(loop, Product) for load in walk(loop, Load)]
    packed = [load.pointer for load in loads if is_integer(load.result) and len(shape_of(load.result)) == 2]
    addressing = BackwardSlice(values=packed).ops
    quotients = [op for op in walk(kernel_of(module), Arithmetic) if op in addressing and op.operator == "divsi"]
    quotients = [op for op in quotients if not is_tile(op.result) and constant_of(op.rhs) in (2, 4, 8)]
    for op in [op for op in quotients if cached(Contiguity, module)[op.lhs].divides_all == 16]:
        if (length := on_host(op.lhs)) and not any(isinstance(user, Hint) for user in users(op.result)):
            record(module, NOT_NEGATIVE, ("sub", 0, ("and", length, 31)))  # Only a remainder of 0 passes.
            with builder.after(op):
                wrap_uses(op.result, partial(_hinted, multiple=32 // int(constant_of(op.rhs) or 1)))


def _hinted(scalar: ir.Value, multiple: int) -> ir.Value:
    return Hint(scalar, scalar.type, "multiple_of", (multiple,)).result


def _bounded_by_zero(comparison: CompareIntegers) -> ir.Value | None:
    """The `x` of `x >= 0` or of `0 <= x`."""
    predicate = comparison.predicate
    high, low = (comparison.lhs, comparison.rhs)[:: 1 if predicate == "sge" else -1]
    return high if predicate in ("sge", "sle") and constant_of(low) == 0 else None


def _may_be_contiguous(tile: ir.Value) -> bool:
    """Whether a tile may hold consecutive values. For any other, a proof gains nothing and adds launch checks."""
    seen, work = set(), [tile]
    while work:
        if (value := work.pop()) not in seen and is_tile(value):
            seen.add(value)
            if isinstance(op := owner_of(value), Arange | Hint):
                return True
            work += (
                op.operands
                if isinstance(op, Broadcast | Reshape | Permute) or applies(op, *_KEEP_RUNS)
                else sources_of(value)
            )
    return False
