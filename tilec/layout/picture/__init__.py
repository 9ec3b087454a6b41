"""Grids of coloured, labelled cells, and their forms for a terminal, a browser and LaTeX."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilec.layout.picture.model import Figure

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult


class Picture(Figure):
    """`print` shows it as plain text, `rich.print` in colour, and a notebook as SVG."""

    # Every compile imports the layouts and few draw one, so a renderer and its libraries load when first used.

    def svg(self) -> str:
        """An SVG file that refers to no other."""
        from tilec.layout.picture.svg import svg_text

        return svg_text(self)

    def latex(self) -> str:
        """A whole document, with one TikZ picture."""
        from tilec.layout.picture.latex import latex_text

        return latex_text(self)

    def __repr__(self) -> str:
        from tilec.layout.picture.terminal import terminal_lines

        return "\n".join(line.plain.rstrip() for line in terminal_lines(self, width=None))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        from tilec.layout.picture.terminal import terminal_lines

        return terminal_lines(self, options.max_width)

    _repr_svg_ = svg
