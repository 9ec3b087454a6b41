"""Launches in contexts other than the primary one, and on GPUs or drivers that lack something."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda import pathfinder
from cuda.bindings import driver as real

import tilec
import tilec.language as tl
from tilec.options import Options
from tilec.runtime import driver, saved
from tilec.runtime.arrays import streams
from tilec.signature import Constant, Pointer


def bump_source(x):
    tl.store(x, tl.load(x) + 1)


def product_source(a, b, out, K):
    i = tl.arange(0, 64)
    rows, total = tl.program_id(0) * 64 + i[:, None], tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(tl.load(a + rows * K + k + i[None, :]), tl.load(b + (k + i[:, None]) * 64 + i[None, :]), total)
    tl.store(out + rows * 64 + i[None, :], total)


def row_source(x, out, WIDTH: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, WIDTH))))


def product_arrays(blocks):
    shapes = (64 * blocks, 64), (64, 64), (64 * blocks, 64)
    return [tilec.to_device(np.ones(shape, np.float16)) for shape in shapes]


def test_a_launch_stays_in_any_context_of_its_device(fake_gpu):
    kernel, x = tilec.jit(bump_source), tilec.to_device(np.zeros(1))
    for handle in [100, 100, 100, fake_gpu.new_context(7), 7, 100, fake_gpu.new_context(8, device=1), 101, 7]:
        fake_gpu.contexts[:] = [handle]
        kernel[(1,)](x)
        assert fake_gpu.contexts == [handle]
    assert [launch.context for launch in fake_gpu.launches] == [100, 100, 100, 7, 7, 100, 100, 100, 7]
    assert len(fake_gpu.images) == 2
    fake_gpu.new_context(7)  # The old one's code went with it.
    kernel[(1,)](x)
    kernel[(1,)](np.zeros(1))
    assert len(fake_gpu.images) == 3 and fake_gpu.launches[-1].context == 7
    fake_gpu.synchronized.clear()
    assert np.asarray(x) == 10 and set(fake_gpu.synchronized) == {7, 100}


def test_a_stream_of_another_context_takes_the_launch_there(fake_gpu):
    kernel, x = tilec.jit(bump_source), fake_gpu.array(np.zeros(1), stream=6)
    fake_gpu.stream_contexts |= {5: fake_gpu.new_context(7), 6: 100, 9: 101}
    kernel[(1,)](x, stream=5)
    fake_gpu.contexts.append(7)
    kernel[(1,)](x)
    assert [launch.context for launch in fake_gpu.launches] == [7, 100] and fake_gpu.waits == [(5, 6), (6, 5)]
    with pytest.raises(tilec.LaunchError, match="INVALID_HANDLE"):
        kernel[(1,)](fake_gpu.array(np.zeros(1)), stream=9)


def test_events_of_a_destroyed_context_are_left_alone(fake_gpu):
    for _ in range(2):
        fake_gpu.contexts[:] = [fake_gpu.new_context(7)]
        streams.hold_until_done([], 0)
    assert [len(held) for held in streams._borrowed.values()] == [1, 1]


@pytest.mark.parametrize("multicast", [False, True])
def test_a_persistent_grid_fits_the_context(fake_gpu, multicast):
    kernel, arrays, fake_gpu.runs_kernels = tilec.jit(product_source), product_arrays(8), False
    for handle in (100, fake_gpu.new_context(7, multiprocessors=2), fake_gpu.new_context(8, multiprocessors=1)):
        fake_gpu.contexts[:] = [handle]
        kernel[(8,)](*arrays, 64, persistent=True, multicast=multicast)
    assert [launch.blocks[0] for launch in fake_gpu.launches] == [4, 2, 1]
    assert [launch.compiled.plan.cluster for launch in fake_gpu.launches] == [1 + multicast] * 2 + [1]


@pytest.mark.parametrize(("largest", "claimed"), [(16, None), (8, None), (8, 16)])
def test_a_row_gets_the_largest_cluster_that_runs(fake_gpu, largest, claimed):
    fake_gpu.largest_cluster, fake_gpu.queried_cluster, fake_gpu.runs_kernels = largest, claimed, False
    kernel, x = tilec.jit(row_source), tilec.empty(2**18, np.float32)
    assert [kernel[(1,)](x, x, 2**18).plan.cluster for _ in range(3)] == [largest] * 3
    assert [launch.blocks[0] for launch in fake_gpu.launches] == [largest] * 3


def test_a_cluster_that_was_asked_for_shrinks_to_none(fake_gpu):
    from tilec.language import hopper

    @tilec.jit
    def kernel(x, out):
        hopper.cluster(4)
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, 1024))))

    fake_gpu.largest_cluster, out = 1, np.zeros(1, np.float32)
    compiled = kernel[(1,)](np.ones(1024, np.float32), out)
    assert out == 1024 and compiled.plan.cluster == 1 and "no room for a cluster" in " ".join(compiled.remarks)


def test_a_saved_kernel_shrinks_its_cluster_too(fake_gpu, tmp_path):
    array = Pointer(tl.float32, 16)
    described = {"x": array, "out": array, "WIDTH": Constant(2**15)}
    saved.compile_ahead(tilec.jit(row_source), described, Options()).save(tmp_path / "row")
    kernel, out = tilec.load(tmp_path / "row"), tilec.empty(1, np.float32)
    fake_gpu.largest_cluster = 2
    assert kernel.variants[0].plan.cluster > 2
    assert kernel[(1,)](tilec.to_device(np.ones(2**15, np.float32)), out).plan.cluster == 2
    assert np.asarray(out) == 2**15


def ends_source(out, numbers):
    tl.store(out, numbers[0] + numbers[-1])


def test_more_than_4_kb_of_parameters(backend):
    out = np.zeros(1, np.int64)
    tilec.jit(ends_source)[(1,)](out, tuple(range(2**40, 2**40 + 600)))
    assert out == 2**41 + 599


def test_thousands_of_arrays(fake_gpu):
    @tilec.jit
    def kernel(out, arrays):
        tl.store(out, tl.load(arrays[-1]))

    fake_gpu.capability, out = (8, 0), tilec.empty(1, np.int64)
    kernel[(1,)](out, (tilec.to_device(np.array([3])),) * 3200)
    assert np.asarray(out) == 3


def test_parameters_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    kernel = tilec.jit(ends_source)
    with pytest.raises(tilec.OutOfResources, match="take 32,768 bytes, and a GPU accepts 32,764"):
        kernel.warmup(tl.int64, (2**40,) * 4095)
    assert not kernel.variants


@pytest.mark.parametrize(("limit", "maps", "is_persistent"), [(32, 0, False), (100, 0, True), (300, 1, True)])
def test_tensor_maps_and_the_grid_give_way_to_the_kernels_own_parameters(monkeypatch, limit, maps, is_persistent):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setattr("tilec.targets.MAX_PARAMETER_BYTES", limit)
    plan = tilec.jit(product_source).warmup(tl.float16, tl.float16, tl.float16, 64, persistent=True).plan
    assert (len(plan.tensor_maps), plan.persistent) == (maps, is_persistent)


def test_timing_on_a_driver_before_12_8(fake_gpu, monkeypatch):
    def first_version(elapsed, start, end):
        start, end = (ctypes.cast(event, ctypes.c_void_p).value for event in (start, end))
        ctypes.cast(elapsed, ctypes.POINTER(ctypes.c_float))[0] = end - start
        return 0

    fake_gpu.version = 12070
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuEventElapsedTime=first_version))
    assert driver.elapsed_milliseconds(real.CUevent(2**40), real.CUevent(2**40 + 3)) == 3


def test_no_other_driver_call_is_newer_than_the_oldest_driver():
    """The bindings ask for a call's newest version, unless they offer that under a name of its own."""
    header = Path(pathfinder.find_nvidia_header_directory("cudart"), "cudaTypedefs.h").read_text()
    source = "".join(path.read_text() for path in Path(tilec.__file__).parent.rglob("*.py"))
    oldest, newer = 1000 * driver.OLDEST_DRIVER[0] + 10 * driver.OLDEST_DRIVER[1], set()
    for name in set(re.findall(r'[."](cu[A-Z]\w+)', source)):
        versions = [int(number) for number in re.findall(rf"PFN_{name}_v(\d+)", header)]
        if (min if hasattr(real, f"{name}_v2") else max)(versions) > oldest:
            newer.add(name)
    assert newer <= {"cuEventElapsedTime"}


@pytest.fixture
def green_context(monkeypatch):
    """Makes one of 16 multiprocessors current."""
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    check, device = driver.check, driver.device(0)
    handle = check(real.cuDeviceGet(0))
    whole = check(real.cuDeviceGetDevResource(handle, real.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    status, groups, *_ = real.cuDevSmResourceSplitByCount(1, whole, 0, 16)
    assert not status
    flags = int(real.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    green = check(real.cuGreenCtxCreate(check(real.cuDevResourceGenerateDesc(groups[:1], 1)), handle, flags))
    with driver.in_context(check(real.cuCtxFromGreenCtx(green))):
        yield device.current_context()
        device.synchronize()


@pytest.mark.gpu
def test_kernels_stay_within_a_real_green_context(green_context):
    @tilec.jit
    def where_it_runs(out):
        found = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
        tl.store(out + tl.program_id(0), found)

    places, arrays, total = tilec.empty(4096, np.int32), product_arrays(256), tilec.empty(1, np.float32)
    for _ in range(4):
        where_it_runs[(4096,)](places)
        assert len(set(np.asarray(places))) <= green_context.multiprocessors < driver.device(0).multiprocessors
    tilec.jit(product_source)[(256,)](*arrays, 64, persistent=True)
    tilec.jit(row_source)[(1,)](tilec.to_device(np.ones(2**18, np.float32)), total, 2**18)
    assert (np.asarray(arrays[2]) == 64).all() and np.asarray(total) == 2**18


@pytest.mark.gpu
def test_the_first_version_of_elapsed_time_on_a_real_driver(monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: (12, 4))
    with driver.device(0).current():
        start, end = (streams.record_event(0, timed=True) for _ in range(2))
        driver.device(0).synchronize()
        expected = driver.check(real.cuEventElapsedTime(start, end))
        assert driver.elapsed_milliseconds(start, end) == pytest.approx(expected, abs=0.01)
