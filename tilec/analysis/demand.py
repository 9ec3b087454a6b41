"""Demanded elements: whether the rows or columns of a tile past a bound can affect what the kernel stores."""

from dataclasses import replace

from mlir import ir

from tilec.analysis.affine import Bound, Conditions, NotAffine, Reader, source_axes
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import FromShared, ToShared, Transposed
from tilec.ir.ops import InlinePtx, Product, Rearrangement, Store
from tilec.ir.traverse import is_defined_in, is_elementwise, targets_of, uses
from tilec.ir.types import shape_of
from tilec.ir.upstream import Control


def is_dead_past(tile: ir.Value, bound: Bound) -> bool:
    """Whether elements past the bound only flow into like places of other tiles, whose stores mask them out."""
    factors = [factor for term in bound.remaining.terms for factor in term.factors]
    seen, work = set(), [(tile, bound.axis)]
    while work:
        if (item := work.pop()) in seen:
            continue
        seen.add(item)
        value, axis = item
        for op, index in uses(value):
            if isinstance(op, Store) and index == 2:
                if not has_bound(op.mask, replace(bound, axis=axis)):
                    return False
            elif targets := targets_of(op, index):
                control = op if isinstance(op, Control) else op.parent
                if any(is_defined_in(factor, control) for factor in factors):
                    return False
                work += [(target, axis) for target in targets]
            elif isinstance(op, Transposed):
                work.append((op.result, 1 - axis))
            elif isinstance(op, Rearrangement):
                axes = source_axes(op, tuple(range(len(shape_of(op.result)))))
                if not axes or (moved := axes[axis]) is None:
                    return False
                work.append((op.result, moved))
            elif (isinstance(op, Product) and op.batches == 1 and index in (axis, 2)) or _keeps_places(op):
                work.append((op.result, axis))
            else:
                return False
    return True


def _keeps_places(op: Op) -> bool:
    return isinstance(op, ToShared | FromShared) or (is_elementwise(op) and not isinstance(op, InlinePtx))


def has_bound(mask: ir.Value, bound: Bound) -> bool:
    """Whether the mask is false past the bound. `i % n < n` reads as `i < n`, but is not."""
    reader = Reader()
    try:
        return bound in reader.mask(mask, Conditions()).by_axis().bounds and reader.assumed == Conditions()
    except NotAffine:
        return False
