"""`triton.tools.ragged_tma` touches only the segment that it is given."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.namespace import TRITON
from tilec.compat.translation import Translator

ragged = TRITON.tools.ragged_tma


@tilec.jit
def move(source, stored, added, seen, start, length, first, AXIS: tl.constexpr):
    coords = [first, 0] if AXIS == 0 else [1, first, 0]
    block = ragged.load_ragged(source, start, length, coords, AXIS)
    tl.store(seen + tl.arange(0, 128), block.reshape(128))
    ragged.store_ragged(stored, start, length, coords, block + 1, AXIS)
    ragged.atomic_add_ragged(added, start, length, coords, block + 1, ragged_dim=AXIS)


@pytest.mark.parametrize("axis", [0, -2])
def test_an_access_stays_in_its_segment(backend, axis):
    shape, block, plane = ((20, 16), [8, 16], ...) if axis == 0 else ((2, 20, 16), [1, 8, 16], 1)
    source = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    for start, length, first in (3, 5, 0), (3, 12, 6), (17, 3, 0), (4, 0, 0), (5, 4, -2):
        stored, added, seen = np.zeros_like(source), np.ones_like(source), np.ones((8, 16), np.float32)
        descriptors = (ragged.create_ragged_descriptor(each, block, axis) for each in (source, stored, added))
        move[(1,)](*descriptors, seen, start, length, first, axis)
        expected, rows = np.zeros_like(source), slice(start + max(first, 0), start + min(first + 8, length))
        expected[plane][rows] = source[plane][rows] + 1
        np.testing.assert_array_equal(stored, expected)
        np.testing.assert_array_equal(added, expected + 1)
        padding = (max(-first, 0), max(first + 8 - length, 0)), (0, 0)
        np.testing.assert_array_equal(seen, np.pad(source[plane][rows], padding))


@pytest.mark.parametrize("axis", [1, -1, 2, -3])
def test_the_ragged_axis_must_be_a_leading_one(axis):
    with pytest.raises(tilec.LaunchError, match="ragged_dim must be"):
        ragged.create_ragged_descriptor(np.zeros((4, 4), np.float32), [2, 2], axis)


def test_names_that_need_no_compiler_are_tritons_own():
    pytest.importorskip("torch")
    cache, mxfp = (pytest.importorskip(f"triton.{name}") for name in ("runtime.cache", "tools.mxfp"))
    assert TRITON.runtime.cache.FileCacheManager is cache.FileCacheManager
    assert TRITON.tools.mxfp.MXFP4Tensor is mxfp.MXFP4Tensor


@pytest.mark.parametrize("helpers", ["ours", "translated", "called"])
def test_a_descriptor_that_triton_made(backend, helpers):
    torch, real = pytest.importorskip("torch"), pytest.importorskip("triton.tools.ragged_tma")
    module = ragged if helpers == "ours" else real
    load, store = module.load_ragged, module.store_ragged
    if helpers == "translated":
        load, store = Translator()((load, store))

    @tilec.jit
    def shift(source, stored, start, length):
        store(stored, start, length, [1, 2, 0], load(source, start, length, [1, 2, 0], 1) + 1, 1)

    source, stored = torch.arange(640.0).reshape(2, 20, 16), torch.zeros(2, 20, 16)
    shift[(1,)](*(Translator()(real.create_ragged_descriptor(x, [1, 8, 16], 1)) for x in (source, stored)), 3, 6)
    expected = torch.zeros_like(source)
    expected[1, 5:9] = source[1, 5:9] + 1
    assert torch.equal(stored, expected)
