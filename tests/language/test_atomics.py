"""Atomic loads, stores and polls, atomics on halves, and atomics through block pointers."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as tl


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.uint64])
def test_load_and_store(backend, dtype):
    @tilec.jit
    def copy(out, x):
        i = tl.arange(0, 64)
        tl.atomic_store(out + i, tl.atomic_load(x + i, i % 3 != 0, "relaxed"), i < 60, scope="sys")
        (out + 63).atomic_store(tl.atomic_load(x + 5))

    x, out = np.arange(64).astype(dtype), np.zeros(64, dtype)
    x.flags.writeable = False
    copy[(1,)](out, x)
    wanted = np.where((np.arange(64) % 3 != 0) & (np.arange(64) < 60), x, 0).astype(dtype)
    wanted[63] = x[5]
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("flags", [1, 4])
def test_a_poll_orders_what_a_store_released(backend, monkeypatch, flags):
    @tilec.jit
    def hand_over(out, data, ready, FLAGS: tl.constexpr):
        i = tl.arange(0, 256)
        flags = ready if FLAGS == 1 else ready + tl.arange(0, FLAGS)
        if tl.program_id(0) == 0:
            tl.atomic_poll(flags, 7)
            tl.store(out + i, tl.load(data + 255 - i))
        else:
            tl.store(data + i, i)
            tl.atomic_store(flags, 7)

    monkeypatch.setenv("TILEC_CHECK", "races")
    out = np.zeros(256, np.int32)
    hand_over[(2,)](out, np.zeros(256, np.int32), np.zeros(4, np.int32), flags)
    assert out.tolist() == list(range(256))[::-1]


def test_a_poll_gives_up(backend):
    @tilec.jit
    def poll(out, x):
        i = tl.arange(0, 64)
        tl.store(out + i, tl.atomic_poll(x + i, 0, timeout_ns=2000))

    x, out = np.arange(64, dtype=np.int16) % 2, np.zeros(64, np.bool_)
    poll[(1,)](out, x)
    np.testing.assert_array_equal(out, x == 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_extremes_of_halves(backend, rng, dtype):
    @tilec.jit
    def pool(high, low, x):
        i = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.atomic_max(high + i % 7, tl.load(x + i))
        tl.atomic_min(low + i % 7, tl.load(x + i), i % 7 != 3)

    x, high, low = rng.integers(-99, 99, 448).astype(dtype), np.full(7, -np.inf, dtype), np.full(7, 120, dtype)
    pool[(7,)](high, low, x)
    columns = x.astype(np.float32).reshape(-1, 7)
    assert high.tolist() == columns.max(0).tolist()
    assert low.tolist() == np.where(np.arange(7) == 3, 120, columns.min(0)).tolist()


def test_through_a_block_pointer(backend):
    @tilec.jit
    def add(out):
        block = tl.make_block_ptr(out, (5, 6), (8, 1), (2, 4), (4, 4), (1, 0))
        tl.atomic_add(block, tl.full((4, 4), 1.5, tl.float32), boundary_check=(0, 1))
        tl.atomic_max(tl.advance(block, (-2, -4)), 1.0)

    out, wanted = np.zeros((2, 8, 8), np.float32)
    add[(2,)](out)
    wanted[2:5, 4:6], wanted[:4, :4] = 3, 1
    np.testing.assert_array_equal(out, wanted)


def test_the_interpreter_reads_no_freed_ir():
    """glibc overwrites what is freed, so such a read crashes every time."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "poll and interp"]
    finished = subprocess.run(command, env=os.environ | {"MALLOC_PERTURB_": "165"}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
