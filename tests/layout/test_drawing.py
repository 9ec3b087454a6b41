"""Pictures of layouts: what the cells say, and that each form says it."""

import dataclasses
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from rich.console import Console

from tilec.errors import LayoutError
from tilec.layout import (
    Layout,
    Swizzle,
    SwizzledLayout,
    TiledCopy,
    TiledMma,
    cp_async_atom,
    draw,
    ldmatrix_atom,
    mma_sync_atom,
    stmatrix_atom,
    wgmma_atom,
)

ATOM = mma_sync_atom("f64")
ROWS = Layout((8, 64), (64, 1))
HOSTILE = dataclasses.replace(ATOM, instruction="<b>&\\input{x}%$_^~# [bold]\x1b[2J\x00é")


def cells(panel):
    return [["".join(cell.lines) for cell in row] for row in panel.rows]


def conflicts(picture, name):
    return next(note for note in picture.notes if name in note).removeprefix(f"  {name}").split()


def test_the_first_mode_runs_down_and_the_others_across():
    assert cells(draw(Layout((2, 2, 2), (1, 10, 100))).panels[0]) == [
        ["0", "10", "100", "110"],
        ["1", "11", "101", "111"],
    ]
    assert cells(draw(Layout(3, 33), show_banks=True).panels[0]) == [["0", "1", "2"]]


def test_a_thread_value_layout_shows_first_holders_and_gaps():
    layout = Layout(((2, 2), 2), ((0, 1), 4))
    assert cells(draw(layout, tile=(2, 3)).panels[0]) == [["T0V0", "", "T0V1"], ["T2V0", "", "T2V1"]]
    assert cells(draw(layout, tile=(2, 3), row_major=True).panels[0]) == [["T0V0", "T2V0", ""], ["", "T0V1", "T2V1"]]
    assert "the first is shown" in str(draw(layout, tile=(2, 3)))


def test_an_atom_has_a_panel_for_each_operand_in_registers():
    a, b, c = draw(mma_sync_atom("bf16")).panels
    assert (cells(a)[9][10], cells(b)[1][3], cells(c)[9][3]) == ("T5V6", "T5V1", "T5V3")
    assert [panel.title[0] for panel in draw(wgmma_atom("f16", 8)).panels] == ["A", "C"]


def test_conflicts_of_a_tile_and_of_its_swizzle():
    plain, swizzled = (draw(tile, element_bytes=2) for tile in (ROWS, SwizzledLayout(Swizzle(3, 3, 3), ROWS)))
    assert conflicts(plain, "lanes along rows") == conflicts(swizzled, "lanes down columns") == ["none"] * 4
    assert conflicts(plain, "lanes down columns") == ["8-way"] * 4
    assert conflicts(draw(Layout((32, 32), (1, 32))), "lanes along rows") == ["32-way", "16-way", "8-way"]
    assert conflicts(draw(Layout((32, 32), (33, 1))), "lanes down columns") == ["none", "-", "-"]


def test_conflicts_of_an_access():
    rows = Layout((16, 8), (32, 1))
    assert conflicts(draw(mma_sync_atom("f16").c, tile=(16, 8), memory=rows), "these threads") == [
        "8-way",
        "4-way",
        "-",
    ]
    for atom in (ldmatrix_atom(2), stmatrix_atom(2, True)):
        assert conflicts(draw(atom, memory=rows), "these threads") == ["4-way"]


def test_svg_and_latex_hold_every_cell():
    picture = draw(Layout((3, 4), (1000, 7)))
    wanted = [text for row in cells(picture.panels[0]) for text in row]
    assert [text.text for text in ElementTree.fromstring(picture.svg())[-1]] == wanted
    assert re.findall(r"\\node\[cell\].*\{(\d+)\};", picture.latex()) == wanted


def test_a_narrow_terminal_gets_bands_in_colour():
    console = Console(file=io.StringIO(), width=40, force_terminal=True, color_system="truecolor", no_color=False)
    console.print(draw(Layout((1, 16), (0, 1000))))
    assert re.findall(r"48;2;\d+;\d+;\d+m *(\d+) ", console.file.getvalue()) == [str(1000 * n) for n in range(16)]
    assert console.file.getvalue().count("\n\n") == 5


def test_text_stays_text():
    picture, shown = draw(HOSTILE), "<b>&\\input{x}%$_^~# [bold]\ufffd[2J\ufffdé"
    console = Console(file=io.StringIO())
    console.print(picture)
    assert console.file.getvalue().startswith(shown) and str(picture).startswith(shown)
    assert shown in ElementTree.fromstring(picture.svg()).itertext()
    title = re.search(r"\\node\[title\] at \S+ \{(.*)\};", picture.latex())[1]
    assert re.fullmatch(r"(\\symbol\{\d+\}|\\ |[a-zA-Z0-9])+", title)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_to_one_page(tmp_path):
    (tmp_path / "atom.tex").write_text(draw(HOSTILE).latex())
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "atom.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    if "tikz.sty' not found" in log:
        pytest.skip("needs TikZ")
    assert "(1 page" in log, log


@pytest.mark.parametrize(
    "subject",
    [
        ROWS,
        SwizzledLayout(Swizzle(3, 3, 3), ROWS),
        ATOM,
        cp_async_atom(16),
        TiledMma(ATOM, (2, 2)),
        TiledCopy.blocked(cp_async_atom(8, 4), (4, 2), (1, 2)),
    ],
    ids=lambda subject: type(subject).__name__,
)
def test_a_notebook_gets_the_picture(subject):
    assert subject._repr_svg_() == draw(subject)._repr_svg_() == draw(subject).svg()
    assert ElementTree.fromstring(subject._repr_svg_()).tag == "{http://www.w3.org/2000/svg}svg"


def test_a_notebook_gets_no_picture_of_a_huge_layout():
    assert Layout((2**30, 2**30))._repr_svg_() is None


@pytest.mark.parametrize(
    "subject, settings, message",
    [
        ("4:1", {}, "no picture of '4:1'"),
        (Layout((129, 128)), {}, "at most 16384 cells"),
        (Layout((2**30, 2), (0, 1)), {"tile": (1, 2)}, "at most 2\\*\\*20"),
        (ROWS, {"tile": (8, 8)}, "outside a tile of 8 by 8"),
        (ROWS, {"tile": 8}, "is \\(rows, columns\\)"),
        (ROWS, {"row_major": True}, "give its tile"),
        (ROWS, {"memory": ROWS}, "goes with a copy"),
        (ROWS, {"element_bytes": 0}, "at least 1"),
        (ATOM, {"tile": (8, 8)}, "has its own tile"),
        (ATOM, {"show_banks": True}, "no banks"),
        (ldmatrix_atom(1), {"memory": ROWS}, "the tile is 8 by 8"),
        (ldmatrix_atom(1), {"element_bytes": 4}, "elements of 2 bytes"),
    ],
)
def test_misuse_names_its_cause(subject, settings, message):
    with pytest.raises(LayoutError, match=message):
        draw(subject, **settings)
