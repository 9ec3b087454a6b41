"""Whether the rows or columns of a matrix past a bound can reach memory."""

from dataclasses import replace

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.traverse import is_defined_in, is_elementwise, targets_of, uses
from tilec.passes.analysis.affine import Bound, Conditions, NotAffine, Reader


def is_dead_past(matrix: ir.Value, bound: Bound) -> bool:
    """True if they only flow into the same rows or columns of others, and every store of those has the bound too."""
    factors = [factor for term in bound.remaining.terms for factor in term.factors]
    seen, work = set(), [(matrix, bound.axis)]
    while work:
        if (item := work.pop()) in seen:
            continue
        seen.add(item)
        value, axis = item
        for op, index in uses(value):
            if op.name == "tile.store" and index == 2:
                if not has_bound(op.operands[1], replace(bound, axis=axis)):
                    return False
            elif targets := targets_of(op, index):
                control = op if len(op.regions) else op.parent.operation
                if any(is_defined_in(factor, control) for factor in factors):
                    return False
                work += [(target, axis) for target in targets]
            elif op.name in ("tile.transposed", "tile.permute"):
                work.append((op.result, attribute(op, "order", (1, 0)).index(axis)))
            elif (op.name == "tile.mma" and index in (axis, 2)) or _keeps_places(op):
                work.append((op.result, axis))
            else:
                return False
    return True


def _keeps_places(op: ir.Operation) -> bool:
    return op.name in ("tile.to_shared", "tile.from_shared") or (is_elementwise(op) and op.name != "tile.inline_ptx")


def has_bound(mask: ir.Value, bound: Bound) -> bool:
    """Whether the mask is false past the bound. `i % n < n` reads as `i < n`, but is not."""
    reader = Reader()
    try:
        return bound in reader.mask(mask, Conditions()).by_axis().bounds and reader.assumed == Conditions()
    except NotAffine:
        return False
