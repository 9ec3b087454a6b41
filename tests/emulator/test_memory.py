"""Global memory reads and writes real arrays, and refuses what a GPU would fault on or silently corrupt."""

import ml_dtypes
import numpy as np
import pytest

from tilec.emulator.memory import BadAccess, GlobalMemory


def test_one_access_may_reach_several_arrays():
    small, large = np.arange(4, dtype=np.int32), np.arange(1 << 18, dtype=np.int32)
    memory = GlobalMemory({"small": small, "large": large})
    addresses = np.array([[memory.address("small") + 12], [memory.address("large") + 4000]])
    assert memory.read(addresses, np.int32).tolist() == [[3], [1000]]
    memory.write(addresses, np.array(-1, np.int32))
    assert (small[3], large[1000]) == (-1, -1)


def test_reversed_view_owns_the_bytes_before_its_start():
    memory = GlobalMemory({"x": np.arange(10).astype(ml_dtypes.bfloat16)[7:1:-2]})
    assert memory.read(memory.address("x") - np.array([0, 4, 8]), ml_dtypes.bfloat16).tolist() == [7, 5, 3]
    with pytest.raises(BadAccess, match="element 1 of 'x', which has 3 elements at offsets -4 to 0"):
        memory.read(np.array([memory.address("x") + 2]), ml_dtypes.bfloat16)


def test_out_of_bounds_names_the_nearest_argument_and_writes_nothing():
    both = np.zeros(100, np.float32)
    memory = GlobalMemory({"x": both[:10], "y": both[50:60]})
    with pytest.raises(BadAccess, match="out-of-bounds write of 4 bytes at element 10 of 'y', which has 10") as caught:
        memory.write(memory.address("y") + 4 * np.arange(8, 12), np.ones(4, np.float32))
    assert caught.value.position == 2
    assert not both.any()


@pytest.mark.parametrize("address", [0, -8, -(2**63), 2**63 - 4])
def test_wild_addresses(address):
    with pytest.raises(BadAccess, match="out-of-bounds read"):
        GlobalMemory({"x": np.zeros(4, np.float32)}).read(np.array([address]), np.float32)


def test_misaligned():
    memory = GlobalMemory({"x": np.zeros(4, np.float32)})
    with pytest.raises(BadAccess, match=r"misaligned read.*element 1 \(plus 2 bytes\) of 'x'"):
        memory.read(np.array([memory.address("x") + 6]), np.float32)


def test_read_only():
    x = np.ones(4, np.int8)
    x.flags.writeable = False
    memory = GlobalMemory({"x": x})
    assert memory.read(np.array(memory.address("x")), np.int8) == 1
    with pytest.raises(BadAccess, match="read-only"):
        memory.write(np.array([memory.address("x")]), np.zeros(1, np.int8))


def test_empty_array_allows_only_an_empty_access():
    memory = GlobalMemory({"x": np.zeros(0, np.float32)})
    assert memory.read(np.zeros(0, np.int64), np.float32).shape == (0,)
    with pytest.raises(BadAccess, match="which has 0 elements"):
        memory.read(np.array([memory.address("x")]), np.float32)
