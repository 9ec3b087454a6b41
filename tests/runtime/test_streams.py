"""Devices and streams: `stream=`, tilec's own arrays, DLPack, graph capture, threads and fork."""

import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings.driver import CUresult, CUstream

import tilec
import tilec.language as tl
from tilec import ops
from tilec.ops import fp8
from tilec.runtime.arrays import dlpack


def double_source(x, out):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i) * 2)


@pytest.fixture
def double():
    return tilec.jit(double_source)


def only_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


@pytest.mark.parametrize("dtype", [np.int16, ml_dtypes.bfloat16])
def test_arrays_without_a_framework(fake_gpu, double, dtype):
    host = np.arange(16).astype(dtype).reshape(2, 8).T
    x, out = tilec.to_device(host, device=1), tilec.empty((8, 2), dtype, device=1)
    double[(2,)](x, out)
    assert np.array_equal(np.asarray(out), host * 2) and (out.shape, out.dtype) == ((8, 2), dtype)
    exported = dlpack.export(out, 1)
    assert exported[1:] == (out.address, tilec.dtypes.from_numpy(out.dtype), 1, True, [8, 2], exported.strides)
    del x, out
    assert list(fake_gpu.memory) == [exported.address]
    del exported
    assert fake_gpu.memory == {} and np.asarray(tilec.to_device(host[:0])).shape == (0, 2)


def test_ops_take_and_give_them(fake_gpu, rng):
    host = rng.integers(-3, 4, (6, 256)).astype(np.float16)
    x = tilec.to_device(host, device=1)
    gram = ops.matmul(x, tilec.to_device(host.T, device=1), out_dtype=np.float32)
    assert gram.kind.device == 1 and np.array_equal(np.asarray(gram), host.astype(np.float32) @ host.T)
    _, scales = fp8.per_token_cast_to_fp8(x)
    assert np.array_equal(np.asarray(scales), np.full((6, 2), np.float32(3) / 448))
    assert list(dlpack.export(scales, 1).strides) == [1, 8]
    with pytest.raises(tilec.LaunchError, match="'a' is a tilec array and 'b' is a NumPy array"):
        ops.matmul(x, host.T)


def test_they_are_numpys_where_kernels_run_on_the_host(interpreter, double):
    host = np.arange(8)
    x = tilec.to_device(host)
    double[(1,)](x, x)
    assert np.array_equal(x, 2 * host) and tilec.empty(3, tl.float16).dtype == np.float16


@pytest.mark.parametrize(
    "arguments, message",
    [((-1, "f4"), "'shape'"), ((2.5, "f4"), "'shape'"), ((2, complex), "'dtype'"), ((2, "f4", 2), "no GPU 2")],
)
def test_a_bad_allocation(fake_gpu, arguments, message):
    with pytest.raises(tilec.LaunchError, match=message):
        tilec.empty(*arguments)


def test_stream_takes_any_frameworks_and_waits_for_a_producer(fake_gpu, double):
    x = tilec.to_device(np.ones(8))
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, 7))
    for stream in (7, SimpleNamespace(cuda_stream=7), SimpleNamespace(ptr=7), protocol, CUstream(7)):
        double[(1,)](x, x, stream=stream)
    assert fake_gpu.waits == []
    double[(1,)](fake_gpu.array(np.ones(8), stream=9), x, stream=7)
    assert [launch.stream for launch in fake_gpu.launches] == [7] * 6 and fake_gpu.waits == [(7, 9), (9, 7)]


def test_a_parameter_named_stream_is_only_that(fake_gpu):
    @tilec.jit
    def put(out, stream):
        tl.store(out, stream)

    out = tilec.empty(1, np.int32)
    for value in (3, 5, 7):
        put[(1,)](out, stream=value)
    assert np.asarray(out) == 7 and {launch.stream for launch in fake_gpu.launches} == {0}


def test_an_exported_array_is_held_until_its_kernel_ends(fake_gpu, double):
    x, out = tilec.to_device(np.ones(8)), tilec.empty(8, np.float64)
    alive, fake_gpu.is_busy = weakref.ref(x), True
    double[(1,)](only_dlpack(x), out)
    del x
    double[(1,)](only_dlpack(out), out)
    assert alive()
    fake_gpu.is_busy = False
    double[(1,)](only_dlpack(out), out)
    assert not alive() and (np.asarray(out) == 8).all()


def test_jax_arrays_are_read_only(interpreter, double, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, out = pytest.importorskip("jax"), np.zeros(8, np.int32)
    x = jax.device_put(np.arange(8, dtype=np.int32), jax.devices("cpu")[0])
    double[(1,)](x, out)
    assert np.array_equal(out, 2 * np.arange(8))
    with pytest.raises(tilec.LaunchError, match="'out' is read-only"):
        double[(1,)](out, x)


def test_a_driver_that_is_too_old(fake_gpu, double):
    fake_gpu.version = 12020
    with pytest.raises(tilec.LaunchError, match="is for CUDA 12.2; install one for 12.4"):
        double[(1,)](np.ones(8), np.ones(8))


def test_an_earlier_fault_is_reported_by_the_next_launch(fake_gpu, double):
    fake_gpu.launch_status, x = CUresult.CUDA_ERROR_MISALIGNED_ADDRESS, tilec.to_device(np.ones(8))
    with pytest.raises(tilec.KernelFault, match="TILEC_BACKEND=interp"):
        double[(1,)](x, x)


def test_a_kernel_defined_again_is_not_loaded_again(fake_gpu):
    for _ in range(2):
        tilec.jit(double_source)[(1,)](np.ones(8), np.ones(8))
    assert fake_gpu.images == ["cubin"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("gpu", ["fake_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def test_a_forked_child_is_told_why_it_cannot_launch(gpu, request, double):
    def child():
        for use in (lambda: double[(1,)](x, x), lambda: double[(1,)](np.ones(8), np.ones(8)), lambda: np.asarray(x)):
            with pytest.raises(tilec.LaunchError, match='forked.*"spawn"'):
                use()

    request.getfixturevalue(gpu)
    x = tilec.to_device(np.ones(8))
    for _ in range(3):
        double[(1,)](x, x)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    double[(1,)](x, x)
    assert process.exitcode == 0 and (np.asarray(x) == 16).all()


@pytest.fixture
def real_gpu(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")


@pytest.mark.gpu
def test_real_threads_each_on_a_stream(real_gpu, double):
    def work(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((8,), start, dtype=torch.float64, device="cuda")
            for _ in range(500):
                double[(1,)](x, x)
            return x.tolist()

    torch = pytest.importorskip("torch")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [[start * 2.0**500] * 8 for start in range(1, 5)]


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda(real_gpu, double):
    x = tilec.to_device(np.ones(8))
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda _: double[(1,)](x, x), range(4)))
    assert (np.asarray(x) == 16).all()


@pytest.mark.gpu
def test_a_graph_captures_a_cold_and_a_warm_matmul_on_a_named_stream(real_gpu):
    torch = pytest.importorskip("torch")
    a, b = torch.randint(-2, 3, (2, 256, 256), device="cuda").half()
    outs, side, graph = torch.zeros_like(a).repeat(4, 1, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, double = tilec.to_device(np.ones(8)), tilec.jit(double_source)
    with torch.cuda.graph(graph, stream=side):
        for out in outs:
            tilec.ops.matmul(a, b, out=out)
            double[(1,)](x, x, stream=side)
    assert not outs.any() and (np.asarray(x) == 1).all()
    graph.replay()
    assert (outs == a @ b).all() and (np.asarray(x) == 16).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy", "jax.numpy"])
def test_real_frameworks_through_dlpack(real_gpu, double, monkeypatch, name):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, out = pytest.importorskip(name), tilec.empty(1 << 20, np.float32)
    x = module.from_dlpack(tilec.to_device(np.arange(1 << 20, dtype=np.float32))) + 1
    double[(1 << 17,)](x if name == "jax.numpy" else only_dlpack(x), out)
    assert (module.from_dlpack(out) == 2 * x).all() and np.asarray(out)[-1] == 2 << 20


@pytest.mark.gpu
def test_a_real_fault_points_to_the_interpreter(real_gpu, tmp_path):
    (script := tmp_path / "fault.py").write_text(
        "import numpy as np, tilec, tilec.language as tl\n"
        "@tilec.jit\n"
        "def stray(x, at): tl.store(x + at, 1)\n"
        "stray[(1,)](np.zeros(1), 2**40)\n"
    )
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(script)!r})"]
    done = subprocess.run(command, cwd=Path(tilec.__file__).parent.parent, capture_output=True, text=True)
    assert "KernelFault" in done.stderr and "TILEC_BACKEND=interp" in done.stderr
