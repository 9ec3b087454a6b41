"""A picture as lines of coloured text."""

from collections.abc import Iterator

from rich.text import Text

from tilec.layout.picture.model import PALETTE, Figure, Panel
from tilec.text import printable


def terminal_lines(picture: Figure, width: int | None) -> Iterator[Text]:
    """A panel wider than `width` is cut into bands of columns, one under another."""
    yield Text(printable(picture.title), "bold")
    for panel in picture.panels:
        yield from _panel(panel, width)
    if picture.notes:
        yield Text()
        yield from (Text(printable(note)) for note in picture.notes)


def _panel(panel: Panel, width: int | None) -> Iterator[Text]:
    labels, columns = panel.row_labels, panel.column_labels
    texts = [[printable("".join(cell.lines)) or "." for cell in row] for row in panel.rows]
    margin, cell_width = len(labels[-1]), max(len(text) for row in (columns, *texts) for text in row)
    band = len(columns) if width is None else max((width - margin - 1) // (cell_width + 1), 1)
    if band < len(columns):
        band = 1 << band.bit_length() - 1  # Layouts mostly repeat at powers of two.
    for first in range(0, len(columns), band):
        shown = slice(first, first + band)
        yield Text()
        if panel.title and not first:
            yield Text(printable(panel.title))
        yield Text(" " * (margin + 1) + "".join(f"{label:>{cell_width}} " for label in columns[shown]), "dim")
        for label, row, row_texts in zip(labels, panel.rows, texts):
            line = Text.assemble((f"{label:>{margin}} ", "dim"))
            for cell, text in zip(row[shown], row_texts[shown]):
                line.append(f"{text:>{cell_width}} ", f"#000000 on #{PALETTE[cell.colour]}")
            yield line
