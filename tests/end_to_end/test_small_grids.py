"""The variant for a grid of few programs, which must give the bits of the usual one."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper
from tilec import config


def centre_in_place(x, width, rows, STEP: tl.constexpr):
    columns = tl.arange(0, 256)
    for row in range(tl.program_id(0) * rows, (tl.program_id(0) + 1) * rows, STEP):
        if row % 5 != 3:
            values = tl.load(x + row * width + columns, columns < width, 0.0)
            tl.store(x + row * width + columns, values - tl.sum(values) / width, columns < width)


def decay(x, width, rows, STEP: tl.constexpr):
    columns, state = tl.arange(0, 256), tl.zeros((256,), tl.float32)
    for row in range(tl.program_id(0) * rows, (tl.program_id(0) + 1) * rows, STEP):
        state = (state + tl.load(x + row * width + columns, columns < width, 0.0)) * 0.7
    tl.store(x + tl.program_id(0) * rows * width + columns, state, columns < width)


@on_hopper
@pytest.mark.parametrize(("function", "step"), [(centre_in_place, 1), (centre_in_place, 2), (decay, 1)])
def test_a_program_has_the_same_bits_on_any_grid(backend, rng, monkeypatch, function, step):
    many = rng.standard_normal((300 if "cuda" in backend else 2, 19, 208), np.float32)
    few = many[:2].copy()
    usual = tilec.jit(function)[(len(many),)](many, 208, 19, step, planning="model")
    if "sim" in backend:  # It runs the usual variant on any grid.
        monkeypatch.setattr(config, "options_from_triton", lambda: {"few_programs": True})
    small = tilec.jit(function)[(2,)](few, 208, 19, step, planning="model")
    assert_equal(few, many[:2])
    assert "prefetch.global.L2" in small.asm["ptx"] and "prefetch" not in usual.asm["ptx"]


def test_a_product_that_the_next_trip_adds_to_is_never_fused():
    ptx = tilec.jit(decay).warmup(tl.float32, 208, 19, 1, grid=(300,)).asm["ptx"]
    assert "mul.rn.f32" in ptx and "mul.f32" not in ptx and "fma" not in ptx


def decay_from_the_top(x, rows, AS_COLUMN: tl.constexpr):
    columns, state = tl.arange(0, 256), tl.zeros((256, 1) if AS_COLUMN else (256,), tl.float32)
    for row in range(rows):
        state = ((state.reshape(256) + tl.load(x + row * 256 + columns)) * 0.7).reshape(state.shape)
    tl.store(x + columns, state.reshape(256))


@pytest.mark.parametrize("as_column", [False, True])
def test_nor_is_it_where_trips_are_batched(as_column):
    compiled = tilec.jit(decay_from_the_top).warmup(tl.float32, 19, as_column, grid=(2,), planning="model")
    assert "mul.f32" not in compiled.asm["ptx"] and "fma" not in compiled.asm["ptx"]
    assert any("trips start together" in remark for remark in compiled.remarks)


def test_only_a_loop_on_a_small_grid_gets_the_variant():
    def has_few_programs(kernel, programs):
        return kernel.warmup(tl.float32, 208, 19, 1, grid=(programs,)).options.few_programs

    def straight(x, width, rows, STEP: tl.constexpr):
        tl.store(x, 1.0)

    looped = tilec.jit(decay)
    assert [has_few_programs(looped, programs) for programs in (1, 2, 264, 265)] == [False, True, True, False]
    assert not has_few_programs(tilec.jit(straight), 2)


@pytest.mark.parametrize("order", [(2, 300), (300, 2)])
def test_a_pipelined_matmul_is_compiled_once_for_both_kinds_of_grid(order):
    @tilec.jit
    def matmul(a, b, c, depth):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        rows = tl.program_id(0) * 64 + i[:, None]
        for start in range(0, depth, 64):
            total += tl.dot(tl.load(a + rows * depth + start + i), tl.load(b + (start + i[:, None]) * 64 + i))
        tl.store(c + rows * 64 + i, total)

    first, second = (matmul.warmup(tl.float16, tl.float16, tl.float32, 1024, grid=(count,)) for count in order)
    assert first is second


def test_so_is_a_kernel_whose_programs_span_clusters():
    @tilec.jit
    def centre_long_rows(x, rows):
        for row in range(tl.program_id(0), rows, tl.num_programs(0)):
            at = x + row * 65536 + tl.arange(0, 65536)
            tl.store(at, tl.load(at) - tl.sum(tl.load(at)))

    few, many = (centre_long_rows.warmup(tl.float32, 999, grid=(count,), arch="sm90") for count in (16, 300))
    assert few is many and few.plan.cluster > 1 and "prefetch" not in few.asm["ptx"]
