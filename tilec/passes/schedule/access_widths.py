"""For `assign-layouts`: what a global access costs in a layout, and how many elements it then moves at once."""

from typing import NamedTuple

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.peeling import may_stage, peeling_cost, staging_cost, widest_vector
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import Copy
from tilec.ir.hardware import PROGRAMS
from tilec.ir.ops import Load, Splat, ThreadAccess
from tilec.ir.traverse import ancestors, producer
from tilec.ir.types import bytes_of, layout_of, pointee_of, shape_of, shared_layout_of, size_of
from tilec.ir.upstream import Loop
from tilec.layout.registers import RegisterLayout, power_of_two_part
from tilec.targets import SECTOR_BYTES, WARP_SIZE
from tilec.targets.rates import ACCESS_SECTORS, STORED_SECTOR, UNKNOWN_TRIPS


class AccessFacts(NamedTuple):
    op: ThreadAccess
    axis: int | None
    vectors: list[int]
    """Along each axis."""
    masked_alike: int
    contiguous: int
    constant: list[int]
    """Along each axis, how many elements of a load are sure to be the same."""
    may_stage: bool


def describe_access(op: ThreadAccess, facts: Contiguity, threads: int, stages: bool) -> AccessFacts:
    """With no threads, nothing is peeled."""
    pointer, mask = op.pointer, op.mask
    axis, axes = facts.memory_axis(pointer), range(len(shape_of(pointer)))
    vectors = [widest_vector(op, facts, along, size_of(pointer) // threads if threads else 1) for along in axes]
    if isinstance(op, Copy):
        inner = shared_layout_of(op.buffer).contiguous_axis
        vectors = [vector if along == inner else 1 for along, vector in enumerate(vectors)]
    contiguous = 1 if axis is None else facts[pointer].axes[axis].contiguous
    constant = [1] * len(axes)
    if isinstance(op, Load) and not op.volatile and producer(op.other, Splat):
        constant = [min(facts[tile].axes[along].constant for tile in (pointer, mask)) for along in axes]
    stages = stages and axis is not None and max(constant) == 1 and may_stage(op, facts, axis)
    return AccessFacts(op, axis, vectors, facts[mask].axes[axis or 0].constant, contiguous, constant, stages)


def _saved_by_staging(access: AccessFacts, layout: RegisterLayout) -> float:
    if not access.may_stage or access.axis is None:
        return 0
    return max(ACCESS_SECTORS - staging_cost(access.op, layout, access.axis, access.contiguous), 0)


def cost_of_run(access: AccessFacts, axis: int, run: int, pieces: RegisterLayout | None = None) -> float:
    """In sectors for each element of a lane, if neighbouring lanes hold neighbouring runs of this length.

    A run that is longer than the vector leaves gaps between the lanes. A load finds the rest of each sector in L1,
    but a store has to send the sector again.
    """
    width, vector = bytes_of(pointee_of(access.op.pointer)), min(access.vectors[axis], run)
    stored = 0 if isinstance(access.op, Load | Copy) else WARP_SIZE * min(run * width / SECTOR_BYTES, 1)
    cost = (ACCESS_SECTORS + stored * STORED_SECTOR) / vector + peeling_cost(vector, access.masked_alike)
    cost -= _saved_by_staging(access, pieces) if pieces else 0
    return cost * weight_of(access.op)


def weight_of(op: Op) -> float:
    """How often it is taken to run."""
    return float(
        UNKNOWN_TRIPS ** sum(isinstance(each, Loop) and PROGRAMS not in each.attributes for each in ancestors(op))
    )


def set_vector(access: AccessFacts) -> None:
    layout = layout_of(access.op.pointer)
    vectors = [min(vector, power_of_two_part(layout.run(axis))) for axis, vector in enumerate(access.vectors)]
    constant = tuple(min(run, power_of_two_part(layout.run(axis))) for axis, run in enumerate(access.constant))
    op = access.op
    if isinstance(op, Load):
        op.constant = constant if max(constant) > 1 else ()
    if access.axis is not None:
        op.along, op.vector, op.contiguous = access.axis, vectors[access.axis], access.contiguous
        op.peeled = access.masked_alike if access.masked_alike < op.vector else 0
        op.staged = _saved_by_staging(access, layout) > 0
