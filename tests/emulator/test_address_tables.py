"""Kernels that reach arrays through addresses which they load."""

import numpy as np
import pytest

import tilec
import tilec.language as tl


def address_of(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.address


def table_of(*arrays):
    return tilec.to_device(np.array([address_of(array) for array in arrays], np.int64))


@tilec.jit
def double_and_count(table):
    i = tl.arange(0, 16)
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    target = tl.load(table + 1).to(tl.pointer_type(tl.float32))
    tl.store(target + i, 2 * tl.load(source + i))  # here
    tl.atomic_add(tl.load(table + 2).to(tl.pointer_type(tl.int32)), 1)


def test_loads_stores_and_atomics(backend):
    x = np.arange(16, dtype=np.float32)
    source, target, count = tilec.to_device(x), tilec.empty(16, np.float32), tilec.to_device(np.int32([5]))
    double_and_count[(1,)](table_of(source, target, count))
    assert np.asarray(target).tolist() == (2 * x).tolist() and np.asarray(count) == 6


def test_a_view_keeps_its_array_within_reach(emulator):
    rows, count = tilec.to_device(np.ones((3, 16), np.float32))[1:], tilec.to_device(np.int32([0]))
    double_and_count[(1,)](table_of(rows[0], rows[1], count))
    assert rows.base[:, 0].tolist() == [1, 1, 2]


def test_a_tile_of_addresses(emulator):
    @tilec.jit
    def gather(table, out):
        i = tl.arange(0, 4)
        tl.store(out + i, tl.load(tl.load(table + i).to(tl.pointer_type(tl.int16)) + 1))

    held, out = [tilec.to_device(np.int16([0, n])) for n in range(4)], np.zeros(4, np.int16)
    gather[(1,)](table_of(*held), out)
    assert out.tolist() == [0, 1, 2, 3]


def test_descriptors(emulator, rng):
    @tilec.jit
    def square(table):
        source = tl.load(table).to(tl.pointer_type(tl.float16))
        target = tl.load(table + 1).to(tl.pointer_type(tl.float32))
        x = tl.make_tensor_descriptor(source, [64, 64], [64, 1], [64, 64]).load([0, 0])
        tl.make_tensor_descriptor(target, [64, 64], [64, 1], [64, 64]).store([0, 0], tl.dot(x, x))

    x, out = tilec.to_device(rng.integers(-2, 3, (64, 64)).astype(np.float16)), tilec.empty((64, 64), np.float32)
    square[(1,)](table_of(x, out))
    np.testing.assert_array_equal(out, x @ x)


@pytest.mark.parametrize("case", ["freed", "unknown", "null"])
def test_an_address_of_no_live_array_is_a_fault(emulator, case):
    memory = np.zeros(16, np.float32) if case == "unknown" else tilec.empty(16, np.float32)
    target, count = tilec.empty(16, np.float32), tilec.empty(1, np.int32)
    table = table_of(memory, target, count)
    if case == "freed":
        del memory
    elif case == "null":
        table[0] = 0
    with pytest.raises(tilec.KernelFault, match=f"read .* {table[0]:#x}, which is in no argument") as caught:
        double_and_count[(1,)](table)
    assert "# here" in str(caught.value)
