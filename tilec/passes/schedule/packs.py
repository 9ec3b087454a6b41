"""For `assign-layouts`: which elements a user's PTX gets at once.

Triton does not say, but gives it neighbours in memory, and PTX that unpacks swizzled weights counts on that.
"""

import contextlib
from math import gcd

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.errors import LayoutError
from tilec.ir.gpu_ops import FromShared
from tilec.ir.ops import InlinePtx, Load, Permute
from tilec.ir.traverse import is_elementwise, producer
from tilec.ir.types import is_tile, shape_of, shared_layout_of
from tilec.layout.registers import RegisterLayout


def axis_of_packs(op: InlinePtx, facts: Contiguity) -> int:
    """That along which an input was contiguous in memory, or else the last."""
    axes = (_axis_in_memory(tile, facts) for tile in op.inputs)
    return next((axis for axis in axes if axis is not None), len(shape_of(op.outputs[0])) - 1)


def _axis_in_memory(tile: ir.Value, facts: Contiguity) -> int | None:
    while (op := producer(tile)) and is_elementwise(op) and len(op.operands) and is_tile(op.operands[0]):
        tile = op.operands[0]
    if isinstance(op, Permute):
        return None if (axis := _axis_in_memory(op.source, facts)) is None else op.order.index(axis)
    if isinstance(op, FromShared):
        return shared_layout_of(op.source).contiguous_axis
    return facts.memory_axis(op.pointer) if isinstance(op, Load) else None


def in_packs(op: InlinePtx, layout: RegisterLayout) -> RegisterLayout:
    """The nearest layout in which each thread holds whole packs, if the tile is large enough for that."""
    shape, axis, pack = layout.shape, op.along, op.pack
    if pack == 1 or layout.run(axis) % pack == 0 or shape[axis] % pack or len(layout.values) % pack:
        return layout
    with contextlib.suppress(LayoutError):
        return layout.stretched(shape, axis, pack // gcd(pack, layout.run(axis)))
    return RegisterLayout.blocked(shape, layout.thread_count, axis, pack)
