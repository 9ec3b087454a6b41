"""What the compiler tells a kernel's author: remarks, and what to shrink when a kernel does not fit."""

import inspect

import numpy as np
import pytest

import tilec
import tilec.language as tl


@pytest.fixture(params=["sm_90a", "sm_80"])
def target(request, monkeypatch):
    """Compiles as far as NVVM."""
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_TARGET", request.param)
    return request.param


@tilec.jit
def matmul(a, b, bias, c, trips, pitch, M: tl.constexpr = 64, K: tl.constexpr = 32, FILL: tl.constexpr = 0.0):
    i, j, k = tl.arange(0, M), tl.arange(0, 64), tl.arange(0, K)
    total = tl.zeros((M, 64), tl.float32)
    for trip in range(trips):
        x = tl.load(a + i[:, None] * pitch + trip * K + k[None, :], mask=i[:, None] < trips, other=FILL)
        y = tl.load(b + (trip * K + k[:, None]) * 64 + j[None, :])
        total = tl.dot(x, y, total)
    total += tl.load(bias + j)[None, :]
    tl.store(c + i[:, None] * 64 + j[None, :], total)


def compile_matmul(pitch=4096, **options):
    return matmul.warmup(np.float16, np.float16, np.float32, np.float32, 8, pitch, **options)


def line_of(text):
    lines, first = inspect.getsourcelines(matmul.fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


def said_at(compiled, text):
    return "\n".join(remark for remark in compiled.remarks if remark.startswith(f"{__file__}:{line_of(text)}:"))


@pytest.mark.parametrize("options", [{}, {"num_stages": 1, "tma": False}], ids=["default", "one stage"])
def test_each_load_and_dot_has_a_remark_at_its_line(target, options):
    compiled = compile_matmul(**options)
    for text in ("tl.load(a", "tl.load(b ", "tl.load(bias"):
        assert " load: " in said_at(compiled, text), text
    assert ("dot: wgmma" if target == "sm_90a" else "dot: mma.sync") in said_at(compiled, "tl.dot")


@pytest.mark.parametrize("target", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"pitch": 4100}, "tl.load(a", "no TMA, as its rows do not all start on a multiple of 16 bytes"),
        ({"FILL": 1.0}, "tl.load(a", "no TMA, as TMA fills with zeros"),
        ({"M": 32}, "tl.dot", "wgmma needs a multiple of 64 rows, not 32"),
    ],
    ids=["unaligned", "fill", "few rows"],
)
def test_a_remark_says_why_the_fast_path_was_missed(target, options, text, reason):
    assert reason in said_at(compile_matmul(**options), text)


def test_too_many_stages(target):
    with pytest.raises(tilec.OutOfResources, match=r"needs [\d,]+ bytes of shared memory.*lower num_stages") as caught:
        compile_matmul(K=256, num_stages=8)
    assert (caught.value.location.file, caught.value.location.line) == (__file__, line_of("tl.load(a"))


def test_operands_that_are_each_too_large(target):
    @tilec.jit
    def square(x, out):
        i, k = tl.arange(0, 128), tl.arange(0, 1024)
        rows = tl.load(x + i[:, None] * 1024 + k)
        tl.store(out + i[:, None] * 128 + i, tl.dot(rows, rows.T))

    with pytest.raises(tilec.OutOfResources, match="262,144 bytes; shrink the tiles") as caught:
        square.warmup(np.float16, np.float32)
    assert "rows = tl.load" in str(caught.value)
