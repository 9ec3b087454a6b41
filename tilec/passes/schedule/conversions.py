"""For `assign-layouts`: gives a tile in another layout, by converting it or by computing it again."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from mlir import ir

from tilec.analysis.formulas import is_formula
from tilec.errors import LayoutError
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.ops import Load, Reshape
from tilec.ir.rewrite import after_definition
from tilec.ir.traverse import is_elementwise, producer
from tilec.ir.types import shape_of, size_of, with_layout
from tilec.layout.registers import RegisterLayout
from tilec.passes.schedule.access_widths import AccessFacts, set_vector

_RELOADED_VALUES = 2
_RECOMPUTED_OPS = 4


def convert(type_: ir.Type, tile: ir.Value) -> ir.Value:
    return ConvertLayout(tile, type_).result


@dataclass
class Conversions:
    _free: Container[ir.Value]
    """The tiles with no layout."""
    _accesses: dict[Op, AccessFacts]
    """It gains each load that is made again."""
    _is_spread: Callable[[ir.Value], bool]
    _layout_for: Callable[[AccessFacts, RegisterLayout], RegisterLayout]
    """The layout that an access takes, given that of its data."""
    _made: dict[tuple[ir.Value, RegisterLayout], ir.Value] = field(default_factory=dict)

    def converted(self, tile: ir.Value, layout: RegisterLayout, user: Op) -> ir.Value:
        type_ = with_layout(tile, layout)
        if tile.type == type_:
            return tile
        if (earlier := producer(tile, ConvertLayout)) and earlier.source.type == type_:
            return earlier.source
        if tile in self._free:
            with builder.before(user):
                return ConvertLayout(tile, type_).result
        if (tile, layout) not in self._made:
            with after_definition(tile), user.location:
                is_cheap = size_of(tile) <= _RELOADED_VALUES * layout.thread_count and not self._is_spread(tile)
                again = self._recomputed(tile, layout, _RECOMPUTED_OPS) if is_cheap else None
                self._made[tile, layout] = again or convert(type_, tile)
        return self._made[tile, layout]

    def _recomputed(self, tile: ir.Value, layout: RegisterLayout, depth: int) -> ir.Value | None:
        """Rematerializes a small tile in a layout: loading it again from L1 is quicker than a conversion."""
        type_, op = with_layout(tile, layout), producer(tile)
        if tile in self._free:
            return convert(type_, tile)
        if op is None or depth == 0:
            return None
        if isinstance(op, ConvertLayout):
            return self._recomputed(op.source, layout, depth)
        if isinstance(op, Reshape):
            try:
                inner: RegisterLayout | None = layout.reshaped(shape_of(op.source))
            except LayoutError:
                return None
        elif isinstance(op, Load) and not op.volatile:
            inner = layout if self._layout_for(self._accesses[op], layout) == layout else None
        else:
            inner = layout if is_formula(op) and is_elementwise(op) else None
        # Next to the original op, so that no store comes between the two loads.
        with builder.before(op):
            operands = [inner and self._recomputed(operand, inner, depth - 1) for operand in op.operands]
            if any(operand is None for operand in operands):
                return None
            copy = builder.like(op, operands, [type_])
        if isinstance(copy, Load):
            self._accesses[copy] = self._accesses[op]._replace(op=copy)
            set_vector(self._accesses[copy])
        return copy.result
