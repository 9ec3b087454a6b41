"""A picture as a LaTeX document that needs only TikZ."""

from tilec.layout.picture.model import PALETTE, Figure
from tilec.layout.picture.placement import FONT_SIZE, place

_POINTS_PER_PIXEL = 0.75
_LARGEST_POINTS = 14000
"""TeX's lengths end at 16,384 points, and a PDF's pages at 14,400."""
_LABEL_STYLES = {"title": "anchor=base west", "note": "anchor=base west", "axis": "text=black!60", "cell": ""}


def latex_text(picture: Figure) -> str:
    sheet = place(picture)
    unit = min(_POINTS_PER_PIXEL, _LARGEST_POINTS / max(sheet.width, sheet.height))

    def point(x: int, y: int) -> str:
        return f"({x * unit:.2f}pt,{-y * unit:.2f}pt)"

    # TeX's typewriter face is narrower than a browser's.
    font = rf"\font\cellfont=cmtt10 at {FONT_SIZE * unit * 1.15:.2f}pt"
    styles = "".join(f", {kind}/.style={{{style}}}" for kind, style in _LABEL_STYLES.items())
    lines = [
        r"\documentclass{article}",
        rf"\usepackage[paperwidth={sheet.width * unit + 1:.0f}pt, paperheight={sheet.height * unit + 2:.0f}pt,"
        " margin=0pt]{geometry}",
        r"\usepackage{tikz}",
        r"\pagestyle{empty}",
        r"\begin{document}\noindent",
        rf"\begin{{tikzpicture}}[anchor=base, inner sep=0pt, font=\cellfont{styles}]",
        font,
        *(rf"\definecolor{{c{number}}}{{HTML}}{{{code}}}" for number, code in enumerate(PALETTE)),
        rf"\useasboundingbox (0,0) rectangle {point(sheet.width, sheet.height)};",
        *(
            rf"\filldraw[white, fill=c{colour}] {point(x, y)} rectangle {point(x + width, y + height)};"
            for x, y, width, height, colour in sheet.boxes
        ),
        *(rf"\node[{kind}] at {point(x, y)} {{{_escaped(text)}}};" for x, y, text, kind in sheet.labels),
        r"\end{tikzpicture}",
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """The typewriter face has every ASCII character at its own code, and no others."""
    ascii_text = text.encode("ascii", "replace").decode()
    return "".join(
        character if character.isalnum() or character in "(),.:+-" else _special(character) for character in ascii_text
    )


def _special(character: str) -> str:
    return r"\ " if character == " " else rf"\symbol{{{ord(character)}}}"
