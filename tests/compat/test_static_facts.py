"""A plain function, or a `constexpr_function`, may read the types and shapes of what is computed at run time."""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.namespace import TRITON
from tilec.compat.translation import Translator


class Pair(NamedTuple):
    first: object
    second: object


@TRITON.constexpr_function
def bits(x):
    if isinstance(x, tuple):
        return sum(map(bits, x))
    if isinstance(x, tl.tensor_descriptor):
        return x.type.block_type.numel * x.dtype.primitive_bitwidth
    return math.prod(x.shape) * (x.dtype.element_ty if x.dtype.is_ptr() else x.type.scalar).primitive_bitwidth


def rows(x):
    return x.shape[0].value


def wider(a, b):
    return a if a.dtype.itemsize > b.dtype.itemsize else b


def test_types_and_shapes(backend):
    @tilec.jit
    def kernel(out, x, window):
        tile = tl.load(x + tl.arange(0, 4))
        facts = bits(x), bits(x=tile), bits(window), bits((x, Pair(tile, window))), bits(tl.full((), 3, tl.int8))
        for at, fact in enumerate(facts):
            tl.store(out + at, fact)
        tl.store(out + 5 + tl.arange(0, rows(tile)), wider(tile, tile.to(tl.float32) + 1))

    x, out = np.arange(8, dtype=np.float16), np.zeros(9, np.int32)
    kernel[(1,)](out, x, tilec.TensorDescriptor.from_tensor(x, [8]))
    assert out.tolist() == [16, 64, 128, 208, 8, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "use", [lambda x: x + 1, lambda x: 1 if x else 2, lambda x: x > 0, int, range, math.sqrt, lambda x: [1, 2][x]]
)
def test_a_value_is_refused(use):
    def plain(x):
        return use(x)

    @tilec.jit
    def kernel(out, n):
        tl.store(out, plain(n))

    with pytest.raises(tilec.CompilationError, match=r"plain is plain Python, .* at run time(.|\n)*plain\(n\)"):
        kernel[(1,)](np.zeros(1, np.int32), 5)


def test_the_call_is_repeated_at_a_launch_without_the_frontend(monkeypatch):
    def scaled(x, window):
        return bits((x, window)) * int(os.environ["SCALE"])

    @tilec.jit
    def kernel(out, window):
        tl.store(out, scaled(out, window))

    out = np.zeros(4, np.int32)
    for scale in 1, 2:
        monkeypatch.setenv("SCALE", str(scale))
        kernel[(1,)](out, tilec.TensorDescriptor.from_tensor(np.zeros(4, np.int32), [4]))
        assert out[0] == 160 * scale
        assert not any(launcher.is_stale() for launcher in kernel._launchers.values())


@pytest.mark.parametrize("is_translated", [False, True])
def test_a_function_that_triton_decorated(is_translated):
    triton, theirs = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.constexpr_function
    def element(x):
        return x.dtype.element_ty if isinstance(x, theirs.tensor) else None

    def body(out):
        theirs.store(out, element(out).primitive_bitwidth)

    kernel = Translator()(triton.jit(body)) if is_translated else tilec.jit(body)
    kernel[(1,)](out := np.zeros(1, np.int16))
    assert out[0] == 16


@pytest.mark.parametrize("decorate", [TRITON.aggregate, TRITON.language.core._aggregate])
def test_a_constexpr_field_has_a_value(decorate):
    @decorate
    class Span:
        start: tl.tensor
        SIZE: tl.constexpr

        @TRITON.constexpr_function
        def __init__(self, start, SIZE):
            self.start, self.SIZE = start, tl.constexpr(SIZE)

        @TRITON.constexpr_function
        def half(self):
            return self.SIZE.value // 2

    @tilec.jit
    def kernel(out, n):
        span = Span(tl.program_id(0), 4)
        for _ in range(n):
            span = Span(span.start + 1, span.SIZE.value)
        tl.store(out + tl.arange(0, span.half()), span.start)

    kernel[(1,)](out := np.zeros(4, np.int32), 3)
    assert out.tolist() == [3, 3, 0, 0]
