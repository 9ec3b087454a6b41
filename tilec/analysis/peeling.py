"""Whether an access should move vectors although some of its elements fill none, and must be *peeled* off.

`offsets < n` with an odd `n` cuts one vector of a whole array, and rows of 931 start within one. Without peeling,
either makes every access a scalar. The second also needs *staging*, to hand out elements in shared memory.
"""

import math

from mlir import ir

from tilec.analysis.affine import Bound, Conditions, NotAffine, Reader
from tilec.analysis.contiguity import Contiguity
from tilec.ir.ops import Access, Load, ProgramId, Store
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.types import bytes_of, pointee_of, shape_of
from tilec.ir.upstream import Loop
from tilec.layout.registers import Mode, RegisterLayout, power_of_two_part
from tilec.layout.shared import CHUNK_BYTES
from tilec.targets import WARP_SIZE
from tilec.targets.rates import (
    ACCESS_SECTORS,
    PEELING_BRANCH,
    PEELING_TEST,
    STAGED_ELEMENT,
    STAGED_PIECE,
    UNKNOWN_TRIPS,
)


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


def may_stage(access: Access, facts: Contiguity, axis: int) -> bool:
    """Whether its rows are not aligned, and its mask leaves only the first elements of each."""
    is_plain = isinstance(access, Store) or (isinstance(access, Load) and not access.volatile)
    if not is_plain or facts.aligned_run(access.pointer, axis) * facts[access.pointer].unit == CHUNK_BYTES:
        return False
    if facts[access.mask].axes[axis].constant == shape_of(access.mask)[axis]:
        return True
    reader = Reader()
    try:
        lower = reader.mask(access.mask, Conditions()).by_axis().lower
    except NotAffine:
        return False
    return reader.assumed == Conditions() and not any(axis in each.slack.axes for each in lower)


def staging_cost(access: Access, layout: RegisterLayout, axis: int, contiguous: int) -> float:
    """In sectors for each element. It is infinite unless each warp holds contiguous pieces."""
    offsets, width = layout.offsets_along(axis), bytes_of(pointee_of(access.pointer))
    lanes, piece = layout.digits[0].mode, len(offsets) * WARP_SIZE
    is_in_pieces = lanes == Mode(WARP_SIZE, axis, 1) and offsets[-1] == piece - WARP_SIZE and contiguous % piece == 0
    if not is_in_pieces:
        return math.inf
    return ACCESS_SECTORS * width / CHUNK_BYTES + STAGED_ELEMENT + STAGED_PIECE / len(offsets)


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
