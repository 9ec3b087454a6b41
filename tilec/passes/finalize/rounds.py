"""Shrinks the scratch memory of an op, which then passes its tile through the same bytes in rounds.

    %y = tile.gather %x, %i {axis = 1}  ->  %y = tile.gather %x, %i {axis = 1, tile.window = array<i64: 128, 256>}

    %sums = tile.reduce %x {axis = 0}   ->  %0 = tile.reduce %left {axis = 0}
                                            %1 = tile.reduce %right {axis = 0}
                                            %sums = tile.concat %0, %1 {axis = 0}

A reduction or a scan is cut where the pattern of threads repeats, so no data moves, and no sum changes its order. If
the pattern never repeats, it gets a layout whose lanes lie along its axis, and so leaves the warps little to exchange,
though it sums in another order.
"""

from mlir import ir

from tilec.analysis.room import RESERVED_BYTES
from tilec.analysis.shared_memory import Mover, scratch_bytes, window_of
from tilec.ir import builder
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.hardware import WINDOW
from tilec.ir.ops import Concat, Fold, Reduce, Slice
from tilec.ir.rewrite import erase, replace
from tilec.ir.types import is_tile, layout_of, shape_of, with_layout
from tilec.layout.registers import RegisterLayout, placed


def can_shrink(op: Op) -> bool:
    if scratch_bytes(op) <= RESERVED_BYTES // 2 or not all(map(is_tile, op.results)):
        return False
    return bool(_axes_to_cut(op)) or (isinstance(op, Fold) and layout_of(op.tiles[0]) != _lanes_along_axis(op))


def shrink(op: Op) -> None:
    axes = _axes_to_cut(op)
    if isinstance(op, Mover):
        window = window_of(op)
        set_attribute(op, WINDOW, placed(window, axes[0], window[axes[0]] // 2))
        return
    assert isinstance(op, Fold)
    with builder.before(op):
        replace(op, _side_by_side(op, axes[0]) if axes else _in_layout(op, _lanes_along_axis(op)))
    erase(op)


def _axes_to_cut(op: Op) -> list[int]:
    """The best first."""
    if isinstance(op, Mover):
        even = [axis for axis, extent in enumerate(window_of(op)) if extent % 2 == 0]
        return sorted(even, key=lambda axis: _reach(op, axis) / window_of(op)[axis])
    if not isinstance(op, Fold):
        return []
    layout = layout_of(op.tiles[0])
    return [axis for axis, extent in enumerate(layout.shape) if axis != op.axis and extent > layout.span(axis)]


def _reach(op: Mover, axis: int) -> int:
    """How far apart the threads' accesses lie. A window shorter than that makes them repeat in several rounds."""
    if not isinstance(op, ConvertLayout) and axis == op.axis:
        return shape_of(op.source)[axis]
    return max(layout_of(tile).span(axis) for tile in (op.source, op.result))


def _resized(tile: ir.Value, axis: int, extent: int) -> ir.Type:
    return with_layout(tile, layout_of(tile).with_shape(placed(shape_of(tile), axis, extent)))


def _lanes_along_axis(op: Fold) -> RegisterLayout:
    return RegisterLayout.blocked(shape_of(op.tiles[0]), layout_of(op.tiles[0]).thread_count, op.axis)


def _in_layout(op: Fold, layout: RegisterLayout) -> list[ir.Value]:
    tiles = [ConvertLayout(tile, with_layout(tile, layout)).result for tile in op.tiles]
    given = layout.reduced(op.axis) if isinstance(op, Reduce) else layout
    folded = builder.like(op, tiles, [with_layout(result, given) for result in op.outputs])
    return [ConvertLayout(new, old.type).result for new, old in zip(folded.results, op.outputs, strict=True)]


def _side_by_side(op: Fold, axis: int) -> list[ir.Value]:
    whole, span = shape_of(op.tiles[0])[axis], layout_of(op.tiles[0]).span(axis)
    cut, joined = whole // span // 2 * span, axis - (isinstance(op, Reduce) and axis > op.axis)

    def part(start: int, extent: int) -> Op:
        tiles = [Slice(tile, _resized(tile, axis, extent), axis, start).result for tile in op.tiles]
        return builder.like(op, tiles, [_resized(result, joined, extent) for result in op.outputs])

    results = zip(part(0, cut).results, part(cut, whole - cut).results, op.outputs, strict=True)
    return [Concat(first, second, both.type, joined).result for first, second, both in results]
