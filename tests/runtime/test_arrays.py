"""Arrays from each source, and their copies on the other side of the bus."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilec
import tilec.language as tl
from tilec.runtime.arrays.readers import reader_for
from tilec.runtime.arrays.staging import Mirror

VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, 2:5],
    "reversed": lambda x: x[::-1, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[1], (9, 6)),
    "scalar": lambda x: x[2, 3, ...],
}


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


@tilec.jit
def double(x, out, stride):
    i = tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i * stride).to(tl.float32) * 2)


def read(value):
    return reader_for(value)(value)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
@pytest.mark.parametrize("view", VIEWS)
def test_the_span_is_numpys(view, wrap):
    x = VIEWS[view](np.zeros((4, 6), np.int16))
    array = read(wrap(x))
    assert (array.address, array.low, array.high) == (x.ctypes.data, *np.lib.array_utils.byte_bounds(x))
    assert (array.kind.dtype, array.kind.device, array.kind.writable) == (tl.int16, None, x.flags.writeable)


def test_an_empty_array_overlaps_nothing():
    x = np.zeros((4, 6))
    assert not read(x[:, 2:2]).overlaps(read(x))


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack])
def test_a_kernel_on_dlpack_arrays(backend, wrap):
    x, out = np.arange(16, dtype=np.uint8), np.zeros(8, np.float32)
    double[(1,)](wrap(x[::-2]), wrap(out), -2)
    assert np.array_equal(out, 2 * x[::-2])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_narrow_floats_in_numpy(backend, dtype):
    out = np.zeros(8, np.float32)
    double[(1,)](np.arange(8).astype(dtype), out, 1)
    assert np.array_equal(out, 2 * np.arange(8))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64"])
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDlpack], ids=["tensor", "dlpack"])
def test_torch(backend, dtype, wrap):
    torch = pytest.importorskip("torch")
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        x, out = torch.arange(16, device=device).to(getattr(torch, dtype)), torch.zeros(8, device=device)
        double[(1,)](wrap(x[1::2]), wrap(out), 2)
        assert out.tolist() == list(range(2, 32, 4))


@pytest.mark.gpu
def test_torch_streams_and_graphs(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    double[(1,)](x, x, 1)
    with torch.cuda.graph(graph):  # Captures on a side stream, so a launch on any other would be lost.
        double[(1,)](x, x, 1)
    graph.replay()
    graph.replay()
    assert x.tolist() == [8] * 8


@pytest.mark.gpu
def test_cupy(backend):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, out = cupy.arange(16, dtype=cupy.float16), cupy.zeros(8, cupy.float32)
        double[(1,)](x[::-2], out, -2)
        assert out.tolist() == list(range(30, 0, -4))


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 600)), max_size=6))
def test_a_mirror_keeps_contents_overlaps_and_alignment(pieces):
    memory = np.zeros(2600, np.uint8)
    arrays = [read(memory[start : start + length][::-1]) for start, length in pieces]
    mirror = Mirror(arrays)
    origins = np.zeros(mirror.size, np.int64)
    for address, offset, length in mirror.regions:
        assert not np.isin(address + np.arange(length), origins).any()
        origins[offset : offset + length] = address + np.arange(length)
    for index, array in enumerate(arrays):
        low = mirror.offset(index) - (array.address - array.low)
        assert mirror.offset(index) % 256 == array.address % 256
        assert np.array_equal(origins[low : low + array.high - array.low], np.arange(array.low, array.high))


def test_device_arrays_have_the_cuda_array_interface(fake_gpu, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    array = tilec.to_device(np.arange(6, dtype=np.int16).reshape(2, 3))
    shared = np.asarray(SimpleNamespace(__array_interface__=array.__cuda_array_interface__))
    assert shared.tolist() == [[0, 1, 2], [3, 4, 5]] and shared.ctypes.data == array.address and fake_gpu.synchronized
    assert not hasattr(tilec.empty(2, tl.bfloat16), "__cuda_array_interface__")
