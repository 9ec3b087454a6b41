"""`tilec layout`: draws a layout or an atom, and counts its bank conflicts."""

import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tilec.errors import Error

if TYPE_CHECKING:
    from tilec.layout.picture import Picture

SUMMARY = "draw a layout, a thread-value layout or an atom, with its bank conflicts"
_SUFFIXES = {".svg": "svg", ".tex": "latex", ".txt": "text"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    examples = "'(4,8):(1,4)', 'Swizzle(3,3,3) o (8,64):(64,1)' or 'mma_sync_atom(bf16)'"
    add("layout", metavar="LAYOUT", help=f"such as {examples}; - for standard input")
    add("--tile", type=_tile, metavar="ROWSxCOLUMNS", help="read it as (thread, value) to an index in this tile")
    add("--row-major", action="store_true", help="that index is row-major, as in tile IR, and not column-major")
    add("--memory", metavar="LAYOUT", help="where that tile, or a copy atom's, lies in shared memory")
    add("--element-bytes", type=int, metavar="N", help="for the banks; 4 by default, or a copy atom's own")
    add("--banks", action="store_true", help="print each element's bank in place of its offset")
    add("--format", choices=list(_SUFFIXES.values()), help="text by default, or what the output's suffix says")
    add("-o", "--output", type=Path, metavar="FILE", help="standard output by default")


def run(flags: argparse.Namespace) -> int:
    from tilec.layout import Layout, SwizzledLayout, draw
    from tilec.layout.expression import read_expression

    subject = read_expression(_standard_input() if flags.layout == "-" else flags.layout)
    memory = None if flags.memory is None else read_expression(flags.memory)
    if not isinstance(memory, Layout | SwizzledLayout | None):
        raise Error("--memory takes a layout, not an atom")
    picture = draw(
        subject,
        tile=flags.tile,
        row_major=flags.row_major,
        memory=memory,
        element_bytes=flags.element_bytes,
        show_banks=flags.banks,
    )
    _write(picture, flags.format, flags.output)
    return 0


def _tile(text: str) -> tuple[int, int]:
    extents = re.fullmatch(r"\s*\(?([0-9]{1,9})\s*[x,]\s*([0-9]{1,9})\)?\s*", text)
    if not extents:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxCOLUMNS, such as 16x8")
    return int(extents[1]), int(extents[2])


def _standard_input() -> str:
    from tilec.layout.notation import MAX_TEXT_LENGTH

    return sys.stdin.buffer.read(MAX_TEXT_LENGTH + 1).decode("utf-8-sig", errors="replace")


def _write(picture: "Picture", form: str | None, output: Path | None) -> None:
    from rich.console import Console

    if output and not form and output.suffix.lower() not in _SUFFIXES:
        raise Error(f"{output} ends in none of {', '.join(_SUFFIXES)}, so give --format")
    form = form or (_SUFFIXES[output.suffix.lower()] if output else "text")
    console = Console()
    if form == "text" and console.is_terminal and not output:
        console.print(picture)
        return
    text = picture.svg() if form == "svg" else picture.latex() if form == "latex" else f"{picture}\n"
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        sys.stdout.write(text)
