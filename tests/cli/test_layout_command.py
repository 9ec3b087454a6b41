"""`tilec layout`, as it is used from a shell."""

import io
import re
import sys
from contextlib import suppress

import pytest

from tests.mutations import mutations
from tilec.cli.main import main
from tilec.errors import LayoutError
from tilec.layout import Layout, Swizzle, SwizzledLayout, draw, ldmatrix_atom, mma_sync_atom, wgmma_atom
from tilec.layout.expression import read_expression


@pytest.fixture
def layout(capsys):
    def run(*arguments, status=0):
        found, printed = main(["layout", *arguments]), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize(
    "text, subject",
    [
        ("(4,8):(1,4)", Layout((4, 8))),
        ("Swizzle(2, 0, -2) o (4,4)", SwizzledLayout(Swizzle(2, 0, -2), Layout((4, 4)))),
        ("mma_sync_atom('tf32')", mma_sync_atom("tf32")),
        ("wgmma_atom(e4m3, 8)", wgmma_atom("e4m3", 8)),
        ("ldmatrix_atom(2, True)", ldmatrix_atom(2, True)),
    ],
)
def test_it_draws_what_python_would(layout, text, subject):
    assert layout(text) == f"{draw(subject)}\n"


def test_flags_reach_the_picture(layout):
    picture = draw(
        Layout((4, 2)), tile=(2, 4), row_major=True, memory=Layout((2, 4), (64, 1)), element_bytes=2, show_banks=True
    )
    flags = "--tile 2x4 --row-major --memory (2,4):(64,1) --element-bytes 2 --banks --format latex"
    assert layout("(4,2)", *flags.split()) == picture.latex()


@pytest.mark.parametrize("name, start", [("a.svg", "<svg"), ("a.tex", "\\documentclass"), ("a.txt", "4:1")])
def test_the_suffix_picks_the_format(layout, tmp_path, name, start):
    assert layout("4", "-o", str(tmp_path / name)) == ""
    assert (tmp_path / name).read_text().startswith(start)


def test_windows_text_on_standard_input(layout, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf(4,8):\r\n(1,4)\r\n")))
    assert layout("-") == layout("(4,8)")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["(4,8):(1,"], "line 1, column 10: expected"),
        (["wgmma(f16, 8)"], "column 1: wgmma is none of"),
        (["wgmma_atom(f16)"], "missing a required argument: 'n'"),
        (["wgmma_atom(f16, f16)"], "column 17: n must be an integer"),
        (["wgmma_atom(f16, 7)"], "column 1: wgmma needs n"),
        (["Swizzle(3,3,3)"], "goes before a layout"),
        (["Swizzle(3,3,3) o (4294967296,4294967296)"], "column 18: a layout's size"),
        (["4\x1b[2J"], "4\ufffd[2J\n     ^"),
        (["(" * 5000], "at most 4096 characters"),
        (["(65536,65536)"], "at most 16384 cells"),
        (["4", "--memory", "cp_async_atom(4)"], "not an atom"),
        (["4", "-o", "picture.png"], "give --format"),
        (["4", "-o", "no/such/folder.svg"], "No such file"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input(layout, arguments, message):
    assert message in layout(*arguments, status=1)


def test_damaged_text_is_drawn_or_located():
    texts = ["(4,(2,3)):(2,(1,8))", "Swizzle(1,1,1) o (4,4):(4,1)", "mma_sync_atom(f64)", "cp_async_atom(16, 2)"]
    for text in mutations(texts, 400):
        try:
            subject = read_expression(text)
        except LayoutError as error:
            assert re.match(r"malformed layout at line \d+, column \d+: ", str(error)) and "\x1b" not in str(error)
            continue
        with suppress(LayoutError):
            assert draw(subject).panels
