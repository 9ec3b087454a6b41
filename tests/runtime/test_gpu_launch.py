"""The driver calls of a launch, against the stand-in driver of conftest.py."""

import functools
import threading

import numpy as np
import pytest
from cuda.bindings.driver import CUresult

import tilec
import tilec.language as tl
from tilec.backend.compiler import CompiledKernel, Products
from tilec.launch_plan import LaunchPlan, TensorMap, TensorMapPlan

TENSOR_MAP = "!llvm.ptr {llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"


def scale_source(x, out, n, factor, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


@pytest.fixture
def scale():
    return tilec.jit(scale_source)


def test_host_arrays_go_in_and_only_written_elements_come_back(fake_gpu, scale):
    x, out = np.arange(100, dtype=np.float32), np.full(120, -1, np.float32)
    scale[(2,)](x, out[3:103], 100, 0.5)
    assert tilec.active_backend() == "cuda"
    assert np.array_equal(out, np.r_[[-1] * 3, x / 2, [-1] * 17])
    assert fake_gpu.copies_back == [(out[3:].ctypes.data, 400)]
    assert fake_gpu.launches[0].parameters[1] % 256 == out[3:].ctypes.data % 256
    assert fake_gpu.memory == {} and fake_gpu.contexts == []


def test_host_arrays_that_overlap_still_do(fake_gpu, scale):
    x = np.arange(40, dtype=np.float32)
    compiled = scale[(1,)](x[8:], x[:32], 32, 2.0)
    source, destination = fake_gpu.launches[0].parameters[:2]
    assert compiled.options.aliased and source - destination == 32
    assert np.array_equal(x[:32], 2 * np.arange(8, 40))


def test_a_warm_launch_loads_and_allocates_nothing(fake_gpu, scale):
    x, out = fake_gpu.array(np.ones(48, np.float32)), fake_gpu.array(np.zeros(48, np.float32))
    fake_gpu.cuMemAlloc = fake_gpu.cuStreamSynchronize = None
    for factor in (2.0, 3.0):
        scale[(1,)](x, out, 48, factor)
        assert (out.host == factor).all()
    assert fake_gpu.images == ["cubin"]


def test_scalars_of_every_width_arrive(fake_gpu):
    @tilec.jit
    def keep(out, small, large, flag, single, huge, double: tl.float64):
        tl.store(out, small)
        tl.store(out + 1, large)
        tl.store(out + 2, flag)
        tl.store(out + 3, single)
        tl.store(out + 4, huge)
        tl.store(out + 5, double)

    out = np.zeros(6)
    for huge, rounded in ((2.0, 2.0), (-1e300, -np.inf)):
        keep[(1,)](out, -7, -(2**40) - 1, True, 0.1, huge, 0.1)
        assert out.tolist() == [-7, -(2**40) - 1, 1, float(np.float32(0.1)), rounded, 0.1]


def test_the_launch_follows_its_arrays_streams(fake_gpu, scale):
    def launch(first, second):
        scale[(1,)](
            fake_gpu.array(np.ones(8, np.float32), first), fake_gpu.array(np.ones(8, np.float32), second), 8, 1.0
        )
        return fake_gpu.launches[-1].stream

    assert (launch(None, None), launch(77, 77), fake_gpu.waits) == (0, 77, [])
    assert (launch(77, 88), fake_gpu.waits) == (77, [(77, 88), (88, 77)])


def test_the_device_comes_from_the_arrays_in_any_thread(fake_gpu, scale):
    x = fake_gpu.array(np.ones(8, np.float32), device=1)
    fake_gpu.contexts.append(100)
    scale[(1,)](x, x, 8, 2.0)
    worker = threading.Thread(target=scale[(1,)], args=(x, x, 8, 3.0))
    worker.start()
    worker.join()
    assert (x.host == 6).all() and fake_gpu.contexts == [100]


def test_arrays_in_two_places_are_refused_by_name(fake_gpu, scale):
    host = np.ones(8, np.float32)
    with pytest.raises(tilec.LaunchError, match="'x' is on GPU 0 and 'out' is on GPU 1"):
        scale[(1,)](fake_gpu.array(host), fake_gpu.array(host, device=1), 8, 1.0)
    with pytest.raises(tilec.LaunchError, match="'x' is on the host and 'out' is on GPU 0"):
        scale[(1,)](host, fake_gpu.array(host), 8, 1.0)
    assert fake_gpu.launches == []


def test_pinned_and_peer_memory_may_stand_beside_local_arrays(fake_gpu, scale):
    fake_gpu.runs_kernels = False
    pinned, pageable = np.ones((2, 8), np.float32)
    out, peer = fake_gpu.array(pinned), fake_gpu.array(pinned, device=1)
    fake_gpu.reachable = {pinned.ctypes.data, peer.host.ctypes.data}
    for x in (pinned, pinned, peer):
        scale[(1,)](x, out, 8, 1.0)
    assert [launch.parameters[0] for launch in fake_gpu.launches] == [pinned.ctypes.data] * 2 + [peer.host.ctypes.data]
    assert {launch.context for launch in fake_gpu.launches} == {100}
    with pytest.raises(tilec.LaunchError, match="'x' is on the host"):
        scale[(1,)](pageable, out, 8, 1.0)


def test_a_read_only_array_may_be_read_but_not_written(fake_gpu, scale):
    frozen, free = np.ones(8, np.float32), np.ones(8, np.float32)
    frozen.flags.writeable = False
    scale[(1,)](frozen, free, 8, 2.0)
    with pytest.raises(tilec.LaunchError, match="'out' is read-only"):
        scale[(1,)](free, frozen, 8, 2.0)
    assert len(fake_gpu.launches) == 1


def test_an_old_driver_gets_the_ptx(fake_gpu, scale):
    fake_gpu.refuses_cubins, x = True, np.ones(8, np.float32)
    scale[(1,)](x, x, 8, 2.0)
    assert fake_gpu.images == ["cubin", "ptx"] and (x == 2).all()


@pytest.mark.parametrize("capability, asked, image", [((8, 9), "", "cubin"), ((9, 0), "sm_89", "ptx")])
def test_ada_gets_sm_89_and_later_gpus_take_its_ptx(fake_gpu, scale, monkeypatch, capability, asked, image):
    fake_gpu.capability, x = capability, np.ones(8, np.float32)
    monkeypatch.setenv("TILEC_TARGET", asked)
    assert (scale[(1,)](x, x, 8, 2.0).options.target, fake_gpu.images) == ("sm_89", [image])


@pytest.mark.parametrize("capability, image", [((8, 6), "cubin"), ((12, 0), "ptx")])
def test_other_gpus_get_sm_80_and_their_own_shared_limit(fake_gpu, scale, capability, image):
    fake_gpu.capability, fake_gpu.shared_bytes, x = capability, 101_376, np.ones(8, np.float32)
    options = scale[(1,)](x, x, 8, 2.0).options
    assert (options.target, options.shared_bytes, fake_gpu.images) == ("sm_80", 101_376, [image])


@pytest.mark.parametrize(
    "capability, target, cause",
    [
        ((7, 5), "", "8.0 or later"),
        ((8, 0), "sm_90a", "only on 9.0, but"),
        ((10, 0), "sm_90a", "only on 9.0, but"),
        ((8, 6), "sm_89", "only on 8.9 or later"),
    ],
)
def test_a_gpu_that_cannot_run_the_target(fake_gpu, scale, monkeypatch, capability, target, cause):
    fake_gpu.capability, x = capability, np.ones(8, np.float32)
    monkeypatch.setenv("TILEC_TARGET", target)
    with pytest.raises(tilec.LaunchError, match=cause):
        scale[(1,)](x, x, 8, 2.0)


def test_a_fault_points_to_the_interpreter(fake_gpu, scale):
    fake_gpu.synchronize_status, x = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, np.ones(8, np.float32)
    with pytest.raises(tilec.KernelFault, match="TILEC_BACKEND=interp"):
        scale[(1,)](x, x, 8, 2.0)


def test_with_no_gpu_the_default_is_the_interpreter(fake_gpu, scale, monkeypatch):
    fake_gpu.cuInit, x = lambda flags: (CUresult.CUDA_ERROR_NO_DEVICE,), np.ones(8, np.float32)
    scale[(1,)](x, x, 8, 2.0)
    assert tilec.active_backend() == "interp" and (x == 2).all()
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    with pytest.raises(tilec.LaunchError, match="no GPU to run on.*CUDA_ERROR_NO_DEVICE"):
        scale[(1,)](x, x, 8, 2.0)


def test_warmup_does_not_start_the_driver(fake_gpu, scale):
    fake_gpu.cuInit = None
    assert scale.warmup(np.float32, np.ones(8, np.float32), 8, 2.0, grid=(1,)).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("emulator", ["interp", "sim"])
def test_the_emulators_take_arrays_on_the_gpu(fake_gpu, scale, monkeypatch, emulator):
    monkeypatch.setenv("TILEC_BACKEND", emulator)
    x = fake_gpu.array(np.arange(20, dtype=np.float32))
    scale[(1,)](x[10:], x[1:6], 5, 2.0)
    assert x.host[:7].tolist() == [0, 20, 22, 24, 26, 28, 6] and fake_gpu.launches == []


def with_plan(kernel, **features):
    """Gives `scale` an empty body and a plan with these features, each for as long as its option is on."""

    @functools.cache
    def variant(options):
        on = {"cluster": options.multicast, "tensor_maps": options.tma, "not_negative": options.natural_arguments}
        plan = LaunchPlan("empty", 32, **{name: value for name, value in features.items() if on.get(name) is not False})
        maps = [TENSOR_MAP] * len(plan.tensor_maps)
        kinds = ["!llvm.ptr<1>", "!llvm.ptr<1>", "i32", "f32", *maps, *["i32"] * 3 * plan.persistent]
        parameters = ", ".join(f"%arg{index}: {kind}" for index, kind in enumerate(kinds))
        attributes = "nvvm.kernel, nvvm.reqntid = array<i32: 32>"
        text = f"llvm.func @empty({parameters}) attributes {{{attributes}}} {{ llvm.return }}"
        return CompiledKernel("empty", options, Products({"tile": text, "nvvm": text}, plan, [], []))

    kernel.compile = lambda descriptions, options, *rest: variant(options)
    return kernel


def test_tensor_maps_are_encoded_once_for_each_set_of_values(fake_gpu, scale):
    rows = TensorMapPlan(("argument", 0), 4, [32, ("argument", 2)], [128], [32, 8], 128)
    x, kernel = fake_gpu.array(np.ones(512, np.float32)), with_plan(scale, tensor_maps=[rows])
    for count in (3, 5, 3):
        kernel[(1,)](x, x, count, 0.5)
    expected = [TensorMap(x.host.ctypes.data, 4, (32, count), (128,), (32, 8), 128) for count in (3, 5, 3)]
    assert [launch.parameters[4] for launch in fake_gpu.launches] == expected
    assert len(fake_gpu.tensor_maps) == 2


def test_a_map_follows_its_address_and_one_that_tma_cannot_take_spoils_no_other(fake_gpu, monkeypatch):
    monkeypatch.setattr("tilec.runtime.launch.tensor_maps._MOST_KEPT", 2)
    rows = TensorMapPlan(("add", ("argument", 0), ("argument", 2)), 4, [32], [], [32], 0)
    x = tilec.empty(64, np.float32)
    kernel = with_plan(tilec.jit(do_not_specialize=["n"])(scale_source), tensor_maps=[rows])
    shifts = [24, 16, 40, 32, 48, 16, 24, 48]
    for shift in shifts:
        kernel[(1,)](x, x, shift, 0.5)
    found = [[each.address - x.address for each in launch.parameters[4:]] for launch in fake_gpu.launches]
    assert found == [[] if shift % 16 else [shift] for shift in shifts]


def test_values_that_a_feature_cannot_take_get_a_variant_without_it(fake_gpu, scale):
    rows = TensorMapPlan(("argument", 0), 4, [("argument", 2)], [], [32], 0)
    x, kernel = (
        fake_gpu.array(np.ones(64, np.float32)),
        with_plan(scale, tensor_maps=[rows], not_negative=[("argument", 2)]),
    )
    options = [kernel[(1,)](x, x, count, 0.5).options for count in (16, 0, -16, 32)]
    assert [(each.tma, each.natural_arguments) for each in options] == [
        (None, True),
        (False, True),
        (False, False),
        (None, True),
    ]


def test_a_warm_launch_still_checks_signs(fake_gpu, scale):
    x, kernel = fake_gpu.array(np.ones(64, np.float32)), with_plan(scale, not_negative=[("argument", 2)])
    assert [kernel[(1,)](x, x, n, 0.5).options.natural_arguments for n in (3, 5, -3, 7)] == [True, True, False, True]


def test_a_persistent_grid_fits_the_device_and_its_clusters(fake_gpu, scale):
    x, kernel = fake_gpu.array(np.ones(64, np.float32)), with_plan(scale, persistent=True, cluster=2)
    clusters = [kernel[grid](x, x, 3, 0.5).plan.cluster for grid in ((5, 2), (2,), (3, 1, 3))]
    assert clusters == [2, 2, 1]
    launched = [(launch.blocks[0], launch.parameters[4:]) for launch in fake_gpu.launches]
    assert launched == [(4, [5, 2, 1]), (2, [2, 1, 1]), (4, [3, 1, 3])]


def test_large_clusters_and_shared_memory_are_opted_in(fake_gpu, scale):
    x = fake_gpu.array(np.ones(64, np.float32))
    kernel = with_plan(scale, cluster=16, blocks_per_program=16, shared_bytes=50_000)
    kernel[2, 3](x, x, 3, 0.5)
    assert fake_gpu.launches[0].blocks == (32, 3, 1)
    assert fake_gpu.attributes == {"MAX_DYNAMIC_SHARED_SIZE_BYTES": 50_000, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1}
    with pytest.raises(tilec.LaunchError, match="too long for programs of 16 blocks"):
        kernel[(2**28,)](x, x, 3, 0.5)


def dependent_source(x):
    tl.extra.cuda.gdc_wait()
    tl.store(x, tl.load(x) + 1)
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.parametrize("capability, attributes", [((9, 0), ["PROGRAMMATIC_STREAM_SERIALIZATION"]), ((8, 0), [])])
def test_only_hopper_starts_a_dependent_launch_early(fake_gpu, capability, attributes):
    fake_gpu.capability, seen = capability, fake_gpu.launch_attributes
    kernel, x = tilec.jit(dependent_source), fake_gpu.array(np.zeros(1, np.int32), stream=7)
    kernel[(1,)](x, launch_pdl=True)
    kernel[(1,)](x, launch_pdl=False)
    assert seen == attributes and x.host[0] == 2 and [launch.stream for launch in fake_gpu.launches] == [7, 7]


@pytest.mark.gpu
def test_a_chain_of_dependent_launches(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    kernel, x = tilec.jit(dependent_source), torch.zeros(1, dtype=torch.int32, device="cuda")
    for _ in range(100):
        kernel[(1,)](x, launch_pdl=True)
    assert x.item() == 100
