"""Kernels on a GPU with little shared memory, which small tiles can fill."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import E4M3, assert_equal, case_id, product, row_major, says, small_integers
from tilec.options import Options

compiled_backends = pytest.mark.parametrize(
    "backend", ["sim-sm_90a", "sim-sm_80", pytest.param("cuda-sm_90a", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def limited(monkeypatch):
    """Gives a copy of a kernel that compiles for blocks of this many bytes."""

    def copy_of(kernel, limit):
        monkeypatch.setattr(Options, "shared_bytes", limit)
        return tilec.jit(kernel.fn)

    return copy_of


@tilec.jit
def widened(out, a, b, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, HOW: tl.constexpr):
    left, right = tl.load(a + row_major(M, K)).to(tl.float32) * 2, tl.load(b + row_major(K, N)).to(tl.float32) + 1
    tl.store(out + row_major(M, N), tl.dot(left, right, tl.full((M, N), 5, tl.float32), input_precision=HOW))


@compiled_backends
@pytest.mark.parametrize(
    ("shape", "dtype", "precision"),
    [
        ((16, 16, 256), np.float16, "ieee"),
        ((16, 16, 200), np.float16, "ieee"),
        ((16, 16, 512), np.int8, "ieee"),
        ((64, 64, 128), np.float16, "tf32"),
        ((64, 64, 128), np.float16, "tf32x3"),
    ],
    ids=case_id,
)
def test_operands_that_fit_only_as_loaded_are_taken_in_parts(backend, rng, limited, shape, dtype, precision):
    m, n, k = shape
    a, b, out = small_integers(rng, (m, k), dtype), small_integers(rng, (k, n), dtype), np.zeros((m, n), np.float32)
    compiled = limited(widened, 20_000)[(1,)](out, a, b, m, n, k, precision)
    assert_equal(out, 5 + product(2 * a, b + 1))
    assert says(compiled, "of k at a time")
    assert says(compiled, "awaited early") == says(compiled, "dot: wgmma")


def test_widened_operands_that_triton_fits_fit(monkeypatch):
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    compiled = widened.warmup(np.float32, np.float16, np.float16, 64, 64, 512, "ieee", num_warps=8, grid=(1,))
    assert says(compiled, "of k at a time") and compiled.shared_bytes <= 232_448


@tilec.jit
def two_products(out, x, w, v, trips):
    first, second = tl.load(w + row_major(64, 64)), tl.load(v + row_major(64, 64))
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        rows = tl.load(x + (tl.program_id(0) * trips + trip) * 4096 + row_major(64, 64))
        total = tl.dot(rows, tl.trans(second), tl.dot(rows, first, total))
    tl.store(out + tl.program_id(0) * 4096 + row_major(64, 64), total - tl.max(total, 0))


@compiled_backends
@pytest.mark.parametrize("limit", [20_000, 28_000, 32_000])
@pytest.mark.parametrize("options", [{"planning": "model"}, {"num_stages": 2, "warp_specialize": True}], ids=case_id)
def test_a_kernel_gives_way_to_any_limit(backend, rng, limited, limit, options):
    x, (w, v) = small_integers(rng, (3, 3, 64, 64), np.float16), small_integers(rng, (2, 64, 64), np.float16)
    out = np.zeros((3, 64, 64), np.float32)
    compiled = limited(two_products, limit)[(3,)](out, x, w, v, 3, **options)
    total = product(x, w + v.T).sum(1)
    assert_equal(out, total - total.max(1, keepdims=True))
    assert compiled.shared_bytes <= limit and says(compiled, "shared memory")
    assert says(compiled, "waits in registers") == (limit < 3 * 8192)


@compiled_backends
def test_two_loops_keep_a_ring_each_where_one_would_be_in_the_way_between_them(backend, rng, limited):
    @tilec.jit
    def around(out, a, b, trips):
        total = tl.zeros((64, 64), tl.float32)
        for trip in range(trips):
            at = trip * 4096 + row_major(64, 64)
            total = tl.dot(tl.load(a + at), tl.load(b + at), total)
        total = tl.dot(tl.load(a + row_major(64, 256)), tl.load(b + row_major(256, 64)), total)
        for trip in range(trips):
            at = trip * 4096 + row_major(64, 64)
            total = tl.dot(tl.load(b + at), tl.load(a + at), total)
        tl.store(out + row_major(64, 64), total)

    (a, b), out = small_integers(rng, (2, 4, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = limited(around, 76_000)[(1,)](out, a, b, 4)
    assert says(compiled, "a ring of its own") == says(compiled, "load: TMA")
    assert_equal(out, (product(a, b) + product(b, a)).sum(0) + product(a.reshape(64, 256), b.reshape(256, 64)))


def test_the_loads_of_a_single_trip_need_not_fit_together(monkeypatch):
    @tilec.jit
    def once(out, a, b):
        total = tl.zeros((128, 96), tl.float32)
        for trip in range(1):
            left = tl.load(a + trip * 32768 + row_major(128, 256))
            right = tl.load(b + trip * 24576 + row_major(256, 96))
            total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
        tl.store(out + row_major(128, 96), total)

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    options = {"num_warps": 8, "warp_specialize": True, "planning": "model"}
    compiled = once.warmup(np.float32, np.float16, np.float16, grid=(1000,), **options)
    assert compiled.shared_bytes <= 232_448 and says(compiled, "a slot of its own")


@compiled_backends
def test_fp8_that_is_multiplied_as_fp16_is_taken_in_parts(backend, rng, limited):
    @tilec.jit
    def multiply(out, a, b):
        tl.store(out + row_major(32, 32), tl.dot(tl.load(a + row_major(32, 512)), tl.load(b + row_major(512, 32))))

    a, b = small_integers(rng, (32, 512), E4M3), small_integers(rng, (512, 32), E4M3)
    out = np.zeros((32, 32), np.float32)
    assert says(limited(multiply, 20_000)[(1,)](out, a, b), "of k at a time")
    assert_equal(out, product(a, b))
