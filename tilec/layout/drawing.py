"""Turns a layout, an atom or a tiled one into a picture, with its bank conflicts in the notes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilec.errors import LayoutError
from tilec.layout import banks
from tilec.layout.atoms import CopyAtom, MmaAtom
from tilec.layout.core import Layout
from tilec.layout.picture import Picture
from tilec.layout.picture.model import COLOURS, EMPTY, Cell, Panel
from tilec.layout.swizzle import SwizzledLayout, unswizzled
from tilec.layout.tiled import TiledCopy, TiledMma, require_thread_value

MAX_CELLS = 2**14
"""In one panel: the accumulator of the widest wgmma."""
_Table = NDArray[np.int64]


class _Access(NamedTuple):
    """How threads read or write a tile, and the lengths of vector to count conflicts for."""

    layout: Layout
    shape: tuple[int, int]
    row_major: bool
    element_bytes: int
    vectors: list[int]


def draw(
    subject: object,
    *,
    tile: tuple[int, int] | None = None,
    row_major: bool = False,
    memory: Layout | SwizzledLayout | None = None,
    element_bytes: int | None = None,
    show_banks: bool = False,
) -> Picture:
    """A picture of a layout, a swizzled one, an atom, a `TiledMma` or a `TiledCopy`.

    With a `tile` of (rows, columns), the layout takes (thread, value) to an index in it: column-major, or `row_major`.
    `memory` says where that tile, or a copy's, lies in shared memory; the picture then counts the bank conflicts.
    `element_bytes` is 4 by default, or a copy atom's own. `show_banks` prints banks in place of offsets.
    """
    if element_bytes is not None:
        banks.require_element_bytes(element_bytes)
    if tile is not None:
        shape = require_thread_value(subject, tile)
        assert isinstance(subject, Layout)
        panel = _holders("", subject, shape, row_major)
        picture = Picture(f"{subject} on a tile of {shape[0]} x {shape[1]}", [panel], _copies_note(subject))
        access = _Access(subject, shape, row_major, element_bytes or 4, _vectors(element_bytes or 4))
        return _with_memory(picture, memory, access, show_banks)
    if row_major:
        raise LayoutError("only a thread-value layout can be row-major; give its tile")
    if isinstance(subject, CopyAtom | TiledCopy):
        picture, access = _copy(subject)
        if element_bytes not in (None, access.element_bytes):
            raise LayoutError(f"this copy moves elements of {access.element_bytes} bytes, not {element_bytes}")
        return _with_memory(picture, memory, access, show_banks)
    if memory is not None:
        raise LayoutError("a layout in memory goes with a copy, or with a thread-value layout and its tile")
    if isinstance(subject, MmaAtom | TiledMma):
        if show_banks:
            raise LayoutError("an MMA's operands are in registers, which have no banks to show")
        return _mma(subject)
    if isinstance(subject, Layout | SwizzledLayout):
        return _offsets(subject, element_bytes or 4, show_banks)
    raise LayoutError(f"there is no picture of {subject!r}; draw takes layouts, atoms and tiled atoms")


def _notebook_svg(subject: object) -> str | None:
    """None, for what is too large to draw, makes a notebook show the `repr`."""
    try:
        return draw(subject).svg()
    except LayoutError:
        return None


for _drawable in (Layout, SwizzledLayout, MmaAtom, CopyAtom, TiledMma, TiledCopy):
    setattr(_drawable, "_repr_svg_", _notebook_svg)  # noqa: B010 - the hook by which IPython asks for a picture


def first_holders(layout: Layout, size: int) -> tuple[_Table, _Table]:
    """For each index of a tile, the lowest thread that holds it, and as which value; -1 if none does."""
    by_thread = layout.table().reshape(-1, layout[0].size).T.ravel()
    indices, first = np.unique(by_thread, return_index=True)
    threads, values = np.full((2, size), -1)
    threads[indices], values[indices] = np.divmod(first, layout[1].size)
    return threads, values


def holder_cells(threads: _Table, values: _Table) -> list[list[Cell]]:
    return [
        [Cell((f"T{t}", f"V{v}"), t % COLOURS) if t >= 0 else Cell((), EMPTY) for t, v in zip(*row)]
        for row in zip(threads.tolist(), values.tolist())
    ]


def offset_cells(offsets: _Table, element_bytes: int, show_banks: bool = False) -> list[list[Cell]]:
    """Each colour is four banks, which is what one 16-byte access covers."""
    bank = banks.bank_of(offsets, element_bytes)
    labels, colours = bank if show_banks else offsets, bank // (banks.BANKS // COLOURS)
    rows = zip(labels.tolist(), colours.tolist())
    return [[Cell((str(label),), colour) for label, colour in zip(*row)] for row in rows]


def _require_drawable(cells: int) -> None:
    if cells > MAX_CELLS:
        raise LayoutError(f"a picture has at most {MAX_CELLS} cells, and this would have {cells}; draw one tile of it")


def _holders(title: str, layout: Layout, shape: tuple[int, int], row_major: bool = False) -> Panel:
    _require_drawable(shape[0] * shape[1])
    if layout.size > banks.MAX_ACCESSED:
        raise LayoutError(f"{layout} has {layout.size} values, and a picture takes at most 2**20")
    tables = first_holders(layout, shape[0] * shape[1])
    return Panel(title, holder_cells(*(table.reshape(shape, order="C" if row_major else "F") for table in tables)))


def _copies_note(*layouts: Layout) -> list[str]:
    is_shared = any(len(np.unique(layout.table())) < layout.size for layout in layouts)
    return ["T is the thread and V its value." + " Of several that hold an element, the first is shown." * is_shared]


def _table(layout: Layout | SwizzledLayout) -> _Table:
    """The first mode runs down and all others across, except that a lone mode runs across."""
    _require_drawable(layout.size)
    modes = unswizzled(layout)
    return layout.table().reshape(-1, modes[0].size if modes.rank > 1 else 1).T


def _offsets(layout: Layout | SwizzledLayout, element_bytes: int, show_banks: bool) -> Picture:
    table = _table(layout)
    panel = Panel("", offset_cells(table, element_bytes, show_banks))
    notes = [f"Size {layout.size}, cosize {layout.cosize}. {_legend(show_banks)}"]
    if layout.cosize <= banks.MAX_OFFSET:
        walks = {"lanes along rows": False} | ({"lanes down columns": True} if len(table) > 1 else {})
        ways = {
            name: [_walk_conflict(table, element_bytes, vector, down) for vector in _vectors(element_bytes)]
            for name, down in walks.items()
        }
        notes += _conflict_table(ways, element_bytes, _vectors(element_bytes))
    return Picture(str(layout), [panel], notes)


def _legend(show_banks: bool) -> str:
    return f"Cells show {'banks' if show_banks else 'offsets'}; each colour is four banks."


def _vectors(element_bytes: int) -> list[int]:
    return [width // element_bytes for width in banks.ACCESS_BYTES if width >= element_bytes]


def _walk_conflict(table: _Table, element_bytes: int, vector: int, down: bool) -> int | None:
    """Neighbouring lanes take neighbouring vectors, which run along whichever axis they can."""
    for lines, is_across in ((table, down), (table.T, not down)):
        if lines.shape[1] % vector == 0:
            vectors = lines.reshape(len(lines), -1, vector)
            by_lane = (vectors.swapaxes(0, 1) if is_across else vectors).reshape(-1, vector)
            if ways := banks.worst_conflict(by_lane, element_bytes, vector):
                return ways
    return None


def _conflict_table(ways: Mapping[str, list[int | None]], element_bytes: int, vectors: list[int]) -> list[str]:
    rows = {"bytes a lane": [str(vector * element_bytes) for vector in vectors]}
    for name, counts in ways.items():
        rows[name] = ["-" if count is None else "none" if count == 1 else f"{count}-way" for count in counts]
    margin = max(map(len, rows))
    lines = [f"  {name:{margin}}{''.join(f'{entry:>8}' for entry in row)}" for name, row in rows.items()]
    if any(None in counts for counts in ways.values()):
        lines.append("  A dash: the elements do not lie in aligned runs of that many bytes.")
    return [f"Bank conflicts, with {element_bytes}-byte elements:", *lines]


def _mma(mma: MmaAtom | TiledMma) -> Picture:
    m, n, k = mma.shape
    operands = {"A": (mma.a, "m", m, "k", k), "B": (mma.b, "n", n, "k", k), "C": (mma.c, "m", m, "n", n)}
    panels, notes = [], []
    for name, (layout, down, rows, across, columns) in operands.items():
        notes.append(f"{name}: {layout or 'read from shared memory'}")
        if layout:
            panels.append(_holders(f"{name}: {down} down, {across} across", layout, (rows, columns)))
    title = mma.instruction if isinstance(mma, MmaAtom) else f"{mma.atom.instruction} on a grid of {mma.grid}"
    return Picture(title, panels, [*_copies_note(*filter(None, (mma.a, mma.b, mma.c))), *notes])


def _copy(copy: CopyAtom | TiledCopy) -> tuple[Picture, _Access]:
    atom = copy if isinstance(copy, CopyAtom) else copy.atom
    vector = (atom.destination if atom.from_registers else atom.source)[1].size
    if isinstance(copy, TiledCopy):
        title, shape = f"{atom.instruction} by {copy.threads} threads", copy.shape
    else:  # An atom numbers its elements along the rows that its addresses point to.
        title, shape = atom.instruction, (-(-atom.source.cosize // vector), vector)
    row_major = copy is atom
    sides = {"source": copy.source, "destination": copy.destination}
    panels = [_holders(name, layout, shape, row_major) for name, layout in sides.items()]
    notes = [*_copies_note(*sides.values()), *(f"{name}: {layout}" for name, layout in sides.items())]
    in_memory = copy.destination if atom.from_registers else copy.source
    return Picture(title, panels, notes), _Access(in_memory, shape, row_major, atom.element_bytes, [vector])


def _with_memory(picture: Picture, memory: object, access: _Access, show_banks: bool) -> Picture:
    if memory is None:
        if show_banks:
            raise LayoutError("to show banks, give the tile's layout in memory")
        return picture
    if not isinstance(memory, Layout | SwizzledLayout):
        raise LayoutError(f"a tile's place in memory is a layout, not {memory!r}")
    layout, shape, row_major, element_bytes, vectors = access
    table = _table(memory)
    if table.shape != shape:
        raise LayoutError(f"the tile is {shape[0]} by {shape[1]}, but {memory} is {len(table)} by {len(table[0])}")
    banks.require_small_offsets(memory)
    offsets = table.ravel("C" if row_major else "F")[layout.table()].reshape(-1, layout[0].size).T
    ways = {"these threads": [banks.worst_conflict(offsets, element_bytes, vector) for vector in vectors]}
    panel = Panel("memory", offset_cells(table, element_bytes, show_banks))
    notes = [f"memory: {memory}. {_legend(show_banks)}", *_conflict_table(ways, element_bytes, vectors)]
    return Picture(picture.title, [*picture.panels, panel], [*picture.notes, *notes])
