"""Whether an access should move vectors although its mask may end within one, which is then *peeled* off.

`offsets < n` with an odd `n` cuts one vector of a whole array. Without peeling, that makes every access a scalar.
"""

from mlir import ir

from tilec.analysis.affine import Bound, Conditions, NotAffine, Reader
from tilec.analysis.contiguity import Contiguity
from tilec.ir.ops import Access, Load, ProgramId, Store
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.types import shape_of
from tilec.ir.upstream import Loop
from tilec.layout.registers import power_of_two_part
from tilec.targets import WARP_SIZE
from tilec.targets.rates import ACCESS_SECTORS, PEELING_BRANCH, PEELING_TEST, UNKNOWN_TRIPS


def widest_vector(access: Access, facts: Contiguity, axis: int, held: int) -> int:
    """How many elements along an axis it should move at once, with peeling if that pays where a thread holds `held`."""
    masked = facts.vector(access.pointer, access.mask, axis)
    aligned = min(facts.aligned_run(access.pointer, axis), power_of_two_part(held) or 1)
    may_peel = isinstance(access, Store) or (isinstance(access, Load) and not access.volatile)
    if not may_peel or masked >= aligned:
        return masked
    peeled = ACCESS_SECTORS / aligned + peeling_cost(aligned, masked)
    saved = ACCESS_SECTORS / masked * (1 - _share_at_an_edge(access.mask, axis, aligned))
    return aligned if peeled < saved else masked


def peeling_cost(vector: int, masked_alike: int) -> float:
    """In sectors for each element."""
    return PEELING_BRANCH / vector + PEELING_TEST / masked_alike if masked_alike < vector else 0


def _share_at_an_edge(mask: ir.Value, axis: int, vector: int) -> float:
    """Of the warps' accesses, those in which some lane's vector is cut. A mask that is no bound may cut them all."""
    try:
        found = Reader().mask(mask, Conditions()).by_axis()
    except NotAffine:
        return 1
    bounds = [bound for bound in found.bounds if bound.axis == axis]
    bounds += [Bound(axis, each.slack.along(None), each) for each in found.lower if axis in each.slack.axes]
    in_a_tile = min(WARP_SIZE * vector / shape_of(mask)[axis], 1)
    return sum(in_a_tile / (UNKNOWN_TRIPS if _moves(bound) else 1) for bound in bounds)


def _moves(bound: Bound) -> bool:
    """Whether the tile steps towards the bound, from one program or trip to the next, so that few tiles meet it."""
    for factor in (factor for term in bound.remaining.terms for factor in term.factors):
        needed = BackwardSlice(values=[factor])
        is_index = any(isinstance(op, ProgramId | Loop) for op in needed.ops)
        if is_index and not any(isinstance(op, Load) for op in needed.ops):
            return True
    return False
