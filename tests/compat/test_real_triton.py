"""Kernels that name the real Triton's helpers, types and modules."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.translation import Translator

triton = pytest.importorskip("triton")
theirs = pytest.importorskip("triton.language")
OFFSET = theirs.constexpr(1)


@triton.jit
def shifted(x, TYPE: theirs.constexpr = theirs.float32):
    return theirs.maximum(x.to(TYPE), 0) + OFFSET + triton.cdiv(3, 2)


@tilec.jit
def apply(x, HELPER: tl.constexpr = shifted):
    at = x + theirs.arange(0, 4)
    tl.store(at, HELPER(tl.load(at), theirs.int32))


def applied():
    x = np.array([-1.5, 0, 1.5, 2], np.float32)
    apply[(1,)](x)
    return x.tolist()


def test_a_helper_and_a_change_of_its_global(monkeypatch):
    assert applied() == [3, 3, 4, 5]
    assert not any(launcher.is_stale() for launcher in apply._launchers.values())
    monkeypatch.setitem(globals(), "OFFSET", theirs.constexpr(2))
    assert applied() == [4, 4, 5, 6]


def test_inductors_helpers(backend, rng):
    helpers = pytest.importorskip("torch._inductor.runtime.triton_helpers")

    @tilec.jit
    def kernel(out, x):
        i = tl.arange(0, 16)[None, :]
        row = tl.load(x + i)
        ordered, _ = helpers.sort_with_index(row, i.to(tl.int16), None, 1, stable=False, descending=False)
        mean, _, _ = helpers.welford(row, tl.zeros_like(row), tl.full(row.shape, 1, tl.float32), 1)
        tl.store(out + i, helpers.maximum(ordered, 0.0) + helpers.max2(row, 1)[:, None] + mean[:, None])

    x, out = rng.normal(size=16).astype(np.float32), np.zeros(16, np.float32)
    kernel[(1,)](out, x)
    np.testing.assert_allclose(out, np.maximum(np.sort(x), 0) + x.max() + x.mean(), rtol=1e-5)


def test_its_wrapper_of_a_tensor():
    torch = pytest.importorskip("torch")
    x = torch.tensor([-1.5, 0, 1.5, 2]).view(torch.int32)
    apply[(1,)](triton.reinterpret(x, theirs.float32))
    assert x.view(torch.float32).tolist() == [3, 3, 4, 5]


@theirs.constexpr
def wider(kind):
    return theirs.float32 if kind.is_floating() else theirs.int64


def test_a_plain_function_under_constexpr_and_a_grid_of_four():
    @triton.jit
    def total(x, out):
        theirs.store(out, theirs.sum(theirs.load(x + theirs.arange(0, 4)).to(wider(x.dtype.element_ty))))

    out = np.zeros(1, np.float32)
    Translator()(total)[(1, 1, 1, 1)](np.full(4, 60_000, np.float16), out)
    assert out[0] == 240_000


@theirs.core._aggregate
class Window:
    start: theirs.tensor
    SIZE: theirs.constexpr

    @triton.constexpr_function
    def __init__(self, start, SIZE):
        self.start, self.SIZE = start, theirs.constexpr(SIZE)

    @triton.constexpr_function
    def size(self):
        return self.SIZE.value

    @theirs.core.builtin
    def first(self, _semantic=None):
        return self.start

    @staticmethod
    @triton.jit
    def create(SIZE: theirs.constexpr):
        return Window(theirs.program_id(0) * SIZE, SIZE)

    @triton.jit
    def offsets(self):
        return self.first() + theirs.arange(0, self.size())


@triton.jit
def count(out):
    at = Window.create(4).offsets()
    theirs.store(out + at, at)


def test_an_aggregate_of_tritons(backend):
    compiled = Translator()(count)[(2,)](out := np.zeros(8, np.int32))
    assert out.tolist() == list(range(8)) and not any("frontend again" in each for each in compiled.remarks)
