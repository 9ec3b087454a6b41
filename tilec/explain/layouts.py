"""The layouts that the compiler chose for a kernel, drawn. Tiles are large, so the pictures show a corner."""

from dataclasses import dataclass, field

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from tilec.errors import SourceLocation
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of
from tilec.ir.traverse import walk
from tilec.ir.types import element_name, has_layout, is_buffer, layout_of, shared_layout_of
from tilec.layout.drawing import first_holders, holder_cells, offset_cells
from tilec.layout.picture import Picture
from tilec.layout.picture.model import COLOURS, Cell, Panel
from tilec.layout.registers import RegisterLayout
from tilec.layout.shared import CHUNK_BYTES, SharedLayout
from tilec.targets import WARP_SIZE

_ROWS, _COLUMNS = 16, 16
_VECTOR_ROWS = 8


@dataclass
class UsedLayout:
    layout: RegisterLayout | SharedLayout
    elements: dict[str, None] = field(default_factory=dict)
    locations: list[SourceLocation] = field(default_factory=list)

    @property
    def heading(self) -> str:
        place = "shared memory" if isinstance(self.layout, SharedLayout) else "registers"
        return f"{'x'.join(map(str, self.layout.shape))} in {place}: {', '.join(self.elements)}"

    def picture(self) -> Picture:
        return _shared(self.layout) if isinstance(self.layout, SharedLayout) else _registers(self.layout)


def layouts_of(module: ir.Module) -> list[UsedLayout]:
    """Each once, in the order of first use."""
    found: dict[RegisterLayout | SharedLayout, UsedLayout] = {}
    for op in walk(kernel_of(module)):
        for value in op.results:
            if is_buffer(value) or has_layout(value):
                layout = shared_layout_of(value) if is_buffer(value) else layout_of(value)
                used = found.setdefault(layout, UsedLayout(layout))
                used.elements[element_name(value)] = None
                used.locations += filter(None, [source_location(op)])
    return list(found.values())


def _registers(layout: RegisterLayout) -> Picture:
    size, columns = int(np.prod(layout.shape)), layout.shape[-1]
    threads, values = (table.reshape(-1, columns) for table in first_holders(layout.mapping, size))
    warps, steps = _merged(threads // WARP_SIZE)
    warp_cells = [[Cell((f"W{warp}",), warp % COLOURS) for warp in row] for row in warps[:_ROWS, :_COLUMNS].tolist()]
    corner, row_step = np.s_[:_ROWS, :_COLUMNS], 1
    if len(layout.shape) == 1 and columns % _COLUMNS == 0:
        threads, values = threads.reshape(-1, _COLUMNS), values.reshape(-1, _COLUMNS)
        corner, row_step = np.s_[:_VECTOR_ROWS, :_COLUMNS], _COLUMNS
    panels = [
        Panel(
            _title("Threads", threads[corner], threads), holder_cells(threads[corner], values[corner]), (row_step, 1)
        ),
        Panel(_title("Warps", warps[:_ROWS, :_COLUMNS], warps), warp_cells, steps),
    ]
    count = layout.mapping[1].size
    notes = [f"{layout.thread_count} threads (T), each with {count} value{'s' * (count > 1)} (V)."]
    if layout.is_replicated:
        notes.append(f"{layout.mapping.size // size} threads hold each element; its owner is shown.")
    if len(layout.shape) > 2:
        notes.append("All axes but the last run down.")
    return Picture(str(layout.mapping), panels, notes)


def _merged(table: NDArray[np.int64]) -> tuple[NDArray[np.int64], tuple[int, int]]:
    """One entry for each of the largest equal blocks within which it is constant, and their shape."""
    down, across = (
        int(np.gcd.reduce([len(lines), *(np.flatnonzero(np.diff(lines, axis=0).any(axis=1)) + 1)]))
        for lines in (table, table.T)
    )
    return table[::down, ::across], (down, across)


def _shared(layout: SharedLayout) -> Picture:
    steps = [1, 1]
    steps[layout.contiguous_axis] = max(CHUNK_BYTES // layout.element_bytes, 1)
    chunks = layout.mapping.table().reshape(layout.shape, order="F")[:: steps[0], :: steps[1]]
    corner = chunks[:_ROWS, :_COLUMNS]
    panel = Panel(_title("16-byte chunks", corner, chunks), offset_cells(corner, 1), (steps[0], steps[1]))
    return Picture(str(layout.mapping), [panel], ["Cells show offsets in bytes; each colour is four banks."])


def _title(name: str, shown: NDArray[np.int64], whole: NDArray[np.int64]) -> str:
    return name if shown.shape == whole.shape else f"{name}, top left corner"
