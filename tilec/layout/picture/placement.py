"""Where each box and each text of a picture goes on a page, in pixels from the top left, for a fixed-width font."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilec.layout.picture.model import Figure, Panel
from tilec.text import printable

FONT_SIZE = 11
_CHARACTER, _LINE = 6.8, 13
_MARGIN, _GAP = 12, 24
_SMALLEST_CELL = 24
WIDEST_ROW = 1300


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    colour: int


class Label(NamedTuple):
    """`y` is the baseline. A title or a note starts at `x`; the others are centred on it."""

    x: int
    y: int
    text: str
    kind: Literal["title", "note", "axis", "cell"]


@dataclass
class Sheet:
    width: int = 0
    height: int = 0
    boxes: list[Box] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


def place(picture: Figure, widest_row: int = WIDEST_ROW) -> Sheet:
    """Panels run left to right, and on to a new row where they would get too wide."""
    sheet = Sheet(height=_MARGIN)
    _add_line(sheet, picture.title, "title")
    left, top = _MARGIN, sheet.height + _MARGIN // 2
    # One height for all, so that the rows of neighbouring panels line up.
    height = max(max(panel.cell_size[1] for panel in picture.panels) * _LINE + 5, _SMALLEST_CELL)
    for panel in picture.panels:
        if left > _MARGIN and left + _width(panel) > widest_row:
            left, top = _MARGIN, sheet.height + _MARGIN
        sheet.height = max(sheet.height, _add_panel(sheet, panel, left, top, height))
        sheet.width = max(sheet.width, left + _width(panel) + _MARGIN)
        left += _width(panel) + _GAP
    sheet.height += _MARGIN * bool(picture.notes)
    for note in picture.notes:
        _add_line(sheet, note, "note")
    sheet.height += _MARGIN
    return sheet


def _pixels(characters: int) -> int:
    return math.ceil(characters * _CHARACTER)


def _cell_width(panel: Panel) -> int:
    return max(_pixels(panel.cell_size[0]) // 2 * 2 + 8, _SMALLEST_CELL)


def _axis_pixels(panel: Panel) -> int:
    return _pixels(len(panel.row_labels[-1])) + 8


def _width(panel: Panel) -> int:
    return max(_axis_pixels(panel) + _cell_width(panel) * len(panel.rows[0]), _pixels(len(panel.title)))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _add_line(sheet: Sheet, text: str, kind: Literal["title", "note"]) -> None:
    if text:
        sheet.labels.append(Label(_MARGIN, sheet.height + FONT_SIZE, _one_line(text), kind))
        sheet.width = max(sheet.width, 2 * _MARGIN + _pixels(len(text)))
        sheet.height += _LINE + 2


def _add_panel(sheet: Sheet, panel: Panel, left: int, top: int, height: int) -> int:
    """`height` is a cell's. Gives its bottom edge."""
    width, axis = _cell_width(panel), _axis_pixels(panel)
    if panel.title:
        sheet.labels.append(Label(left, top + FONT_SIZE, _one_line(panel.title), "note"))
        top += _LINE + 4
    for column, label in enumerate(panel.column_labels):
        sheet.labels.append(Label(left + axis + column * width + width // 2, top + FONT_SIZE, label, "axis"))
    top += _LINE + 3
    for label, row in zip(panel.row_labels, panel.rows):
        sheet.labels.append(Label(left + axis // 2 - 1, top + height // 2 + 4, label, "axis"))
        for column, cell in enumerate(row):
            x, first = left + axis + column * width, top + (height - len(cell.lines) * _LINE) // 2 + FONT_SIZE
            sheet.boxes.append(Box(x, top, width, height, cell.colour))
            for number, line in enumerate(cell.lines):
                sheet.labels.append(Label(x + width // 2, first + number * _LINE, _one_line(line), "cell"))
        top += height
    return top
