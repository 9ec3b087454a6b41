"""What a picture holds, whatever it is drawn in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# Pale enough for black text; neighbours differ in hue. The last is for a cell that holds nothing.
PALETTE = ("A8CDF0", "FFD59E", "B5E3B0", "F7B5B5", "D3C2F0", "FBF0A0", "A5E3DF", "F3C4E3", "F2F2F2")
COLOURS = EMPTY = len(PALETTE) - 1


class Cell(NamedTuple):
    lines: tuple[str, ...]
    colour: int
    """An index of `PALETTE`."""


@dataclass(frozen=True)
class Panel:
    title: str
    rows: Sequence[Sequence[Cell]]
    steps: tuple[int, int] = (1, 1)
    """How far the coordinates in the margins advance from one row, and one column, to the next."""

    @property
    def row_labels(self) -> list[str]:
        return [str(row * self.steps[0]) for row in range(len(self.rows))]

    @property
    def column_labels(self) -> list[str]:
        return [str(column * self.steps[1]) for column in range(len(self.rows[0]))]

    @cached_property
    def cell_size(self) -> tuple[int, int]:
        """The characters across and the lines down that fit any cell, and a column's label."""
        cells = [cell.lines for row in self.rows for cell in row]
        widest = max((len(line) for lines in cells for line in lines), default=1)
        return max(widest, len(self.column_labels[-1])), max(map(len, cells))


@dataclass(frozen=True, repr=False)
class Figure:
    title: str
    panels: Sequence[Panel]
    notes: Sequence[str] = ()
