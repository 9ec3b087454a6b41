"""Loads, stores, atomics, block pointers, descriptors, and printing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
import tilec.language as tl


def test_fills_and_stored_values_take_the_pointees_type(backend):
    @tilec.jit
    def kernel(x, flags, out):
        i = tl.arange(0, 4)
        tl.store(out + i, tl.load(x + i, i < 2, 2.75, cache_modifier=".cg") + 0.5, eviction_policy="evict_last")
        (out + 4 + i).store(tl.load(i + x, mask=i == 1))
        tl.store(flags + 3 - i.to(tl.uint8), i * 256)

    flags, out = np.zeros(4, bool), np.zeros(8, np.float16)
    kernel[(1,)](np.array([5, 6], np.int8), flags, out)
    assert out.tolist() == [5.5, 6.5, 2.5, 2.5, 0, 6, 0, 0] and flags.view(np.uint8).tolist() == [1, 1, 1, 0]


def test_pointers_are_cast_compared_and_chosen(backend):
    @tilec.jit
    def kernel(x, y, out):
        i = tl.arange(0, 2)
        bits = x.to(tl.int64).to(tl.pointer_type(tl.int32))
        tl.store(out + i, tl.load(tl.where(i == 0, bits, y)) + (x + 1 > x))

    out = np.zeros(2, np.int32)
    kernel[(1,)](np.ones(2, np.float32), np.array([7], np.int32), out)
    assert out.tolist() == [0x3F800001, 8]


@pytest.mark.parametrize("compare", ["i < n", "n > 0", "n == 1.0"])
def test_a_pointer_is_not_taken_for_what_it_points_to(compare):
    @tilec.jit
    def kernel(n, COMPARE: tl.constexpr):
        i = tl.arange(0, 2)
        tl.store(n + i, 0, mask=i < n if COMPARE == "i < n" else n > 0 if COMPARE == "n > 0" else n == 1.0)

    with pytest.raises(tilec.CompilationError, match="cannot compare a pointer with"):
        kernel.warmup(tl.int32, compare, grid=(1,))


@tilec.jit
def update(memory, values, old, ATOMIC: tl.constexpr):
    i = tl.arange(0, 4)
    tl.store(old + i, ATOMIC(memory + i, tl.load(values + i), mask=i < 3, sem="relaxed", scope="gpu"), mask=i < 3)


@pytest.mark.parametrize(
    "atomic, model, dtype",
    [
        *((tl.atomic_add, np.add, dtype) for dtype in (np.int32, np.float16, np.float64)),
        *((tl.atomic_max, np.maximum, dtype) for dtype in (np.int32, np.uint32, np.float32)),
        *((tl.atomic_min, np.minimum, dtype) for dtype in (np.int64, np.uint64, np.float32)),
        (tl.atomic_and, np.bitwise_and, np.int32),
        (tl.atomic_or, np.bitwise_or, np.int64),
        (tl.atomic_xor, np.bitwise_xor, np.uint32),
        (tl.atomic_xchg, lambda _, new: new, np.float32),
    ],
)
def test_atomics(backend, atomic, model, dtype):
    before, values = np.array([5, -6, -7, 8]).astype(dtype), np.array([-3, 9, -2, 1]).astype(dtype)
    memory, old = before.copy(), np.zeros(4, dtype)
    update[(1,)](memory, values, old, atomic)
    assert_array_equal(memory, np.r_[model(before, values)[:3], before[3:]])
    assert_array_equal(old[:3], before[:3])


def test_a_lock_made_of_compare_and_swap(backend):
    @tilec.jit
    def kernel(lock, total):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total, tl.load(total, volatile=True) + tl.program_id(0))
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)

    total = np.zeros(1, np.int32)
    kernel[(5,)](np.zeros(1, np.int32), total)
    assert total[0] == 10


def test_a_block_pointer_walks_and_pads(backend):
    @tilec.jit
    def kernel(x, out, rows, columns):
        source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (-1, 0), (8, 4), (1, 0))
        target = tl.make_block_ptr(out, (12, 8), (8, 1), (0, 0), (4, 8), order=(1, 0))
        for _ in range(tl.cdiv(columns, 4)):
            block = tl.load(source, boundary_check=(0, 1), padding_option="nan")
            tl.store(target, block.T.to(target.dtype.element_ty))
            source, target = tl.advance(source, (0, 4)), target.advance([4, 0])

    x, out = np.arange(50, dtype=np.float32).reshape(5, 10), np.zeros((12, 8), np.float16)
    kernel[(1,)](x, out, 5, 10)
    assert_array_equal(out, np.pad(x, ((1, 2), (0, 2)), constant_values=np.nan).T)


@tilec.jit
def shift_blocks(source, out, rows, columns):
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], source.block_shape)
    at = [tl.program_id(0) * 4, tl.program_id(1) * 8]
    target.atomic_add(at, source.load([at[0] + 1, at[1]]).to(target.dtype))


def test_descriptors_from_the_host_and_from_the_kernel(backend):
    x, out = np.arange(72, dtype=np.float32).reshape(6, 12), np.ones((6, 12), np.float32)
    shift_blocks[2, 2](tilec.TensorDescriptor(x, [6, 12], [12, 1], [4, 8]), out, 6, 12)
    assert_array_equal(out, np.r_[x[1:], np.zeros((1, 12))] + 1)


def test_a_descriptor_gathers_and_scatters_rows(backend):
    @tilec.jit
    def kernel(x):
        rows = tl.make_tensor_descriptor(x, [8, 4], [4, 1], [1, 4])
        rows.scatter(rows.gather(tl.arange(0, 2) * 9 + 1, 0), tl.arange(6, 8), 0)
        rows.store([0, 2], -1)

    x = np.arange(32, dtype=np.int32).reshape(8, 4)
    kernel[(1,)](x)
    assert x[[0, 6, 7]].tolist() == [[0, 1, -1, -1], [4, 5, 6, 7], [0, 0, 0, 0]]


@tilec.jit
def noisy(n):
    tl.static_print("compiling", tl.arange(0, 2), f"{n.dtype}")
    print("value", tl.arange(0, 2) + n)
    assert n < 50, "n is too large"


def test_printing_and_asserting(monkeypatch, capfd):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    noisy[(1,)](70)
    printed = capfd.readouterr().out
    assert "compiling int32[2] int32" in printed and "value [70 71]" in printed
    with pytest.raises(tilec.Error, match="n is too large"):
        noisy[(1,)](70, debug=True)
