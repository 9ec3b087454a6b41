"""A warm launch must do just what the general path would, and must notice all that the general path would."""

import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tilec
import tilec.language as tl
from tilec.backend.compiler import CompiledKernel, Products
from tilec.launch_plan import LaunchPlan, evaluate
from tilec.runtime.arrays import readers
from tilec.runtime.launch import gpu, memo
from tilec.runtime.launch.launchable import Launchable

STEP = 1


def add_source(x, out, n, by=2.0, BLOCK: tl.constexpr = 32):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + by * STEP, mask=i < n)


@pytest.fixture
def general_launches(monkeypatch):
    """Grows with each launch that takes the general path."""
    seen, launch = [], Launchable._launch_generally
    monkeypatch.setattr(Launchable, "_launch_generally", lambda *given: seen.append(1) or launch(*given))
    return seen


class CupyArray:
    def __init__(self, host):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data, device_id=0)
        self.dtype, self.shape, self.strides, self.nbytes = host.dtype, host.shape, host.strides, host.nbytes
        self._c_contiguous = host.flags.c_contiguous


@pytest.fixture(params=["torch", "cupy"])
def framework(request, fake_gpu, monkeypatch):
    """`wrap` makes a NumPy array pass for one of the framework's on GPU 0, whose current stream is `stream`."""
    state = SimpleNamespace(stream=5)
    if request.param == "torch":
        state.wrap, ask = pytest.importorskip("torch").from_numpy, lambda device: state.stream
        monkeypatch.setattr(readers, "torch_kind", lambda dtype, device: readers.kind_of(dtype, 0, True, ask))
    else:
        state.wrap = CupyArray
        cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=state.stream))
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CupyArray, cuda=cuda))
    return state


def test_it_decides_as_the_general_path_does(framework, general_launches, monkeypatch):
    def anything(x, y, n, *rest, wide: tl.int64 = 7, flag=True, C: tl.constexpr = 1):
        pass

    def compile_nothing(descriptions, options, *rest):
        about = tuple(descriptions.items()), options
        return CompiledKernel(about, options, Products({"tile": ""}, LaunchPlan("anything", 32), [], [0]))

    def reporting(loaded, is_early):
        return lambda grid, stream, *parameters: (loaded._compiled.name, (*grid, 1, 1)[:3], stream, parameters)

    kernel, wrap = tilec.jit(anything), framework.wrap
    monkeypatch.setattr(gpu.LoadedKernel, "_write_launch", reporting)
    kernel.compile = compile_nothing
    base, other = np.zeros(64, np.float32), wrap(np.zeros(8, np.float32))
    x = wrap(base[16:32])
    views = [base[:16], base[:17], base[31:], base[32:], base[1:], base[:18:2], base[:16:3], base[:16].view(np.int16)]
    views += [base[20:20], *([base[40:30:-1], base[40:31:-1]] if wrap is CupyArray else [])]
    views += [np.lib.stride_tricks.as_strided(base[32:], (2,), (4 * n,)) for n in (2**29, 2**31 - 2, 2**31 - 1)]
    numbers = [*range(-2, 4), 16, 2**30, 2**31 - 16, 2**31, -(2**31), -(2**31) - 16, 2**63, 1.0, 2.5, True, None]
    calls = [((x, wrap(view), 3), {}) for view in views] + [((x, other, n), {}) for n in numbers]
    calls += [((x, other, 3), {"C": c}) for c in (1, True, 1.0, 0.0, -0.0, "a", (1,), (True,), tl.int8, tl.int16)]
    calls += [((x, None, 1, *rest), {}) for rest in ((), (1, 2), (2, 1), ((1, other), ()), ((x, 1), ()), (tl.int8,))]
    calls += [((x,), {"n": 1, "y": other, **more}) for more in ({}, {"wide": 1}, {"wide": 2**40}, {"flag": False})]
    calls += [((x, other, 3), more) for more in ({"num_warps": 2}, {"num_warps": 8}, {"stream": 9}, {"stream": None})]
    for shape, block in (([2, 4], [2, 4]), ([1, 8], [2, 4]), ([2, 4], [1, 4])):
        calls.append(((x, tilec.TensorDescriptor(other, shape, [4, 1], block), 3), {}))

    def grid(named):
        return len(named), 1 + (named["y"] is None)

    expected = [kernel._launch_generally(grid, *call)[2] for call in calls]
    for _ in range(3):
        general_launches.clear()
        assert [kernel[grid](*args, **keywords) for args, keywords in calls] == expected
    assert general_launches == []


@pytest.fixture
def warm(fake_gpu):
    """A kernel that has launched on its arguments until it is warm."""
    kernel, x, out = tilec.jit(add_source), tilec.to_device(np.ones(32, np.float32)), tilec.empty(32, np.float32)
    for _ in range(3):
        kernel[(1,)](x, out, 32)
    return kernel, x, out


def test_it_only_launches(warm, fake_gpu, general_launches):
    kernel, x, out = warm
    fake_gpu.contexts.append(100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tilec.runtime.driver, "bindings", None)
        kernel[(2, 3)](out, x, 16)
    assert general_launches == [] and fake_gpu.launches[-1].blocks == (2, 3, 1)
    assert np.asarray(x).tolist() == [5] * 16 + [1] * 16


def test_it_notices_a_global_and_the_environment(warm, fake_gpu, monkeypatch):
    kernel, x, out = warm
    monkeypatch.setitem(globals(), "STEP", 3)
    kernel[(1,)](x, out, 32)
    assert (np.asarray(out) == 7).all()
    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    assert kernel[(1,)](x, out, 32).options.target == "sm_80"
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    fake_gpu.launches.clear()
    kernel[(1,)](x, out, 32)
    assert fake_gpu.launches == []


def test_it_refuses_what_a_cold_launch_would(warm, fake_gpu):
    kernel, x, out = warm
    fake_gpu.launches.clear()
    for grid, args, keywords, message in [
        ((1,), (x, out), {}, "missing 1 required positional argument: 'n'"),
        ((1,), (x, out, 32), {"n": 32}, "multiple values for argument 'n'"),
        ((1,), (x, out, 2**64), {}, "'n' is 18446744073709551616"),
        ((1,), (x, [0], 32), {}, "'out' is of type list"),
        ((1,), (x, np.ones(32), 32), {}, "'x' is on GPU 0 and 'out' is on the host"),
        ((1,), (x, tilec.empty(32, np.float32, device=1), 32), {}, "'out' is on GPU 1"),
        ((1,), (x, out, 32), {"stream": "main"}, "'stream' must be a stream"),
        *((grid, (x, out, 32), {}, "the grid") for grid in ((2**31,), (1, 65536), (-1,), (), ([1],), (2.5,), 1, None)),
    ]:
        with pytest.raises(tilec.LaunchError, match=message):
            kernel[grid](*args, **keywords)
        assert kernel[(3, 0)](x, out, 32) is None
    assert fake_gpu.launches == []


def test_the_frameworks_stream_is_read_at_every_launch(framework, fake_gpu):
    kernel, x = tilec.jit(add_source), framework.wrap(fake_gpu.array(np.zeros(32, np.float32)).host)
    own = tilec.empty(32, np.float32)
    for framework.stream in range(3, 8):
        kernel[(1,)](own, x, 32)
    kernel[(1,)](own, x, 32, stream=2)
    assert [launch.stream for launch in fake_gpu.launches] == [3, 4, 5, 6, 7, 2] and fake_gpu.waits == []


def test_threads_do_not_mix_up_their_arguments(warm, fake_gpu):
    def launch_when_all_have_packed(*arguments):
        everyone.wait(10)
        return fake_gpu.launch(*arguments)

    (kernel, x, out), everyone = warm, threading.Barrier(4)
    tilec.runtime.driver.direct_calls().launch, fake_gpu.runs_kernels = launch_when_all_have_packed, False
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: kernel[(n,)](x, out, n), [16, 32, 48, 64]))
    launched = sorted((launch.blocks[0], launch.parameters[2]) for launch in fake_gpu.launches[3:])
    assert launched == [(n, n) for n in (16, 32, 48, 64)]


def test_ever_new_values_leave_memory_flat(warm, fake_gpu, monkeypatch):
    (kernel, x, out), counts = warm, itertools.count(1)
    monkeypatch.setattr(memo, "_MOST_ENTRIES", 16)
    tilec.runtime.driver.direct_calls().launch = lambda *arguments: 0

    def blocks_after(launches):
        for n in itertools.islice(counts, launches):
            kernel[(n,)](x, out, 16 * n)
        return sys.getallocatedblocks()

    assert -blocks_after(500) + blocks_after(2000) < 1000


FORMULAS = st.recursive(
    st.integers(-5, 5) | st.tuples(st.sampled_from(["argument", "program"]), st.integers(0, 1)),
    lambda inner: st.tuples(st.sampled_from(["add", "sub", "mul", "div", "min", "max", "and"]), inner, inner),
    max_leaves=6,
)


@given(FORMULAS, st.lists(st.integers(-9, 9), min_size=2, max_size=2), st.integers(1, 4), st.integers(1, 4))
@example(("add", 1, ("div", 0, 0)), [0, 0], 1, 1)
@example(("max", 0, ("div", ("argument", 0), ("program", 1))), [3, 0], 1, 2)
def test_assumptions_hold_only_if_they_do_in_every_program(formula, arguments, x, y):
    def value(programs):
        try:
            return evaluate(formula, arguments, programs)
        except ZeroDivisionError:
            return -math.inf

    truth = all(value(programs) >= 0 for programs in itertools.product(range(x), range(y)))
    assert LaunchPlan("any", 32, not_negative=[formula]).assumptions_hold(arguments, (x, y, 1)) == truth


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_views_of_real_arrays_stay_warm(name, monkeypatch, general_launches):
    module = pytest.importorskip(name)
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    kernel, x = tilec.jit(add_source), module.zeros(128, **{"device": "cuda"} if name == "torch" else {})
    for _ in range(3):
        general_launches.clear()
        aliased = [kernel[(1,)](view, x[64:96], 16).options.aliased for view in (x[:64], x[:66:2], x[:64:2], x[64:])]
    assert aliased == [False, True, False, True] and general_launches == []
    assert x.tolist() == [0] * 64 + [4] * 16 + [0] * 48


@pytest.mark.parametrize("framework", ["torch"], indirect=True)
def test_dynamo_does_not_follow_a_warm_launch_that_was_bound_beforehand(framework, fake_gpu, general_launches):
    import torch

    fake_gpu.runs_kernels = False
    kernel, x, graphs = tilec.jit(add_source), torch.zeros(32), []
    for _ in range(3):
        kernel[(1,)](x, x, 32)
    bound = kernel[(1,)]
    general_launches.clear()
    pytest.importorskip("tilec.inductor")

    def function(x):
        doubled = x * 2
        bound(doubled, doubled, 32)
        return doubled + 1

    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 2 and len(fake_gpu.launches) == 4 and not general_launches
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(bound.__func__.__code__)


@pytest.mark.parametrize("framework", ["torch"], indirect=True)
def test_a_pending_negation_or_conjugation_is_refused(framework, fake_gpu):
    import torch

    fake_gpu.runs_kernels = False
    kernel, z = tilec.jit(add_source), torch.zeros(32, dtype=torch.complex64)
    for _ in range(4):
        with pytest.raises(tilec.LaunchError, match=r"'x': .*resolve_neg"):
            kernel[(1,)](z.conj().imag, z.real, 32)
        with pytest.raises(tilec.LaunchError, match="'x': .*complex64"):
            kernel[(1,)](z.conj(), z.real, 32)
        kernel[(1,)](z.imag, z.real, 32)


def test_an_empty_array_belongs_to_no_device(fake_gpu):
    class Lent:
        __dlpack__, __dlpack_device__ = np.empty(0, np.float32).__dlpack__, np.empty(0).__dlpack_device__

    described = {"version": 3, "shape": (0,), "typestr": "<f4", "stream": 9}
    empties = [np.empty((4, 0), np.float32), Lent(), tilec.empty(0, np.float32, device=0)]
    empties += [SimpleNamespace(__cuda_array_interface__=described | {"data": (at, False)}) for at in (0, 64)]
    kernel, on_gpu = tilec.jit(add_source), tilec.empty(32, np.float32, device=1)
    for empty in empties:
        kernel[(1,)](empty, on_gpu, 0)
        assert (fake_gpu.launches[-1].context, fake_gpu.launches[-1].parameters[:2]) == (101, [0, on_gpu.address])
        kernel[(1,)](empty, np.zeros(32, np.float32), 0)
    assert len(fake_gpu.launches) == 10 and fake_gpu.waits == []
    with pytest.raises(tilec.LaunchError, match="'x' is on the host"):
        kernel[(1,)](np.zeros(4, np.float32), on_gpu, 0)


def test_tuning_runs_where_the_arrays_with_elements_are(fake_gpu):
    from tilec.tuning.places import place_of

    given = np.empty(0), fake_gpu.array(np.zeros(4), stream=7, device=1)
    device, stream = place_of([readers.reader_for(each)(each) for each in given], None)
    assert (device.ordinal, stream) == (1, 7)


def test_an_empty_array_of_another_device_stays_warm_only_while_it_is_empty(fake_gpu, general_launches):
    kernel, empty, out = tilec.jit(add_source), tilec.empty(0, np.float32, device=1), tilec.empty(32, np.float32)
    for _ in range(3):
        general_launches.clear()
        kernel[(1,)](empty, out, 0)
    assert general_launches == [] and fake_gpu.launches[-1].parameters[0] == 0
    with pytest.raises(tilec.LaunchError, match="'x' is on GPU 1"):
        kernel[(1,)](tilec.empty(32, np.float32, device=1), out, 0)


def test_a_warm_launch_follows_the_size_of_the_grid(fake_gpu):
    def count(out, trips):
        for _ in range(trips):
            tl.atomic_add(out, 1)

    kernel, out = tilec.jit(count), tilec.to_device(np.zeros(1, np.int32))
    grids = [2, 2, 2, 1, 3, 1, 2]
    assert [kernel[(n,)](out, 2).options.few_programs for n in grids] == [n > 1 for n in grids]
    assert np.asarray(out).sum() == 2 * sum(grids)
