"""Ada, and targets that are defined outside the package."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import tilec
import tilec.language as tl
from tilec.analysis.occupancy import occupancy
from tilec.options import Options
from tilec.runtime import driver
from tilec.runtime.cache import store
from tilec.runtime.machine import typical_machine
from tilec.targets import TARGETS
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles


@pytest.fixture(autouse=True)
def forget_targets():
    own = dict(TARGETS)
    yield
    TARGETS.clear()
    TARGETS.update(own)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_ada(request, monkeypatch):
    """Any GPU from Ada on runs its PTX."""
    if request.param == "cuda" and driver.current_device().capability < (8, 9):
        pytest.skip("needs compute capability 8.9 or later")
    monkeypatch.setenv("TILEC_BACKEND", request.param)
    monkeypatch.setenv("TILEC_TARGET", "sm_89")


def matmul(a_ptr, b_ptr, out_ptr, K):
    rows, steps = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        a = tl.load(a_ptr + rows[:, None] * K + (k + steps)[None, :])
        b = tl.load(b_ptr + tl.arange(0, 64)[None, :] * K + (k + steps)[:, None])
        total = tl.dot(a, b, total)
    tl.store(out_ptr + rows[:, None] * 64 + tl.arange(0, 64)[None, :], total)


def checked_matmul(rng, dtype):
    """Small integers, so that every unit gives the exact sum."""
    a, b = (rng.integers(-2, 3, (rows, 192)).astype(np.float32) for rows in (128, 64))
    out = np.zeros((128, 64), np.float32)
    compiled = tilec.jit(matmul)[(2,)](a.astype(dtype), b.astype(dtype), out, 192)
    assert np.array_equal(out, a @ b.T) and compiled.asm["cubin"]
    return compiled


@tilec.jit
def convert(x_ptr, out_ptr):
    at = tl.arange(0, 256)
    tl.store(out_ptr + at, tl.load(x_ptr + at).to(out_ptr.dtype.element_ty))


@pytest.mark.parametrize("dtype, kind", [(float8_e4m3fn, "e4m3"), (float8_e5m2, "e5m2")])
def test_ada_multiplies_fp8_on_its_tensor_cores(on_ada, rng, dtype, kind):
    ptx = checked_matmul(rng, dtype).asm["ptx"]
    assert ".target sm_89" in ptx and f"mma.sync.aligned.m16n8k32.row.col.f32.{kind}.{kind}.f32" in ptx


@pytest.mark.parametrize(
    "source, result, instruction",
    [
        (np.float32, float8_e4m3fn, "cvt.rn.satfinite.e4m3x2.f32"),
        (np.float32, float8_e5m2, "cvt.rn.satfinite.e5m2x2.f32"),
        (float8_e4m3fn, np.float32, "cvt.rn.f16x2.e4m3x2"),
        (np.int32, bfloat16, "cvt.rz.f32.f64"),
    ],
)
def test_ada_has_the_fp8_conversions_but_not_those_to_bf16(on_ada, rng, source, result, instruction):
    x, out = rng.uniform(-400, 400, 256).astype(source), np.zeros(256, result)
    compiled = convert[(1,)](x, out)
    assert np.array_equal(out, x.astype(result)) and instruction in compiled.asm["ptx"] and compiled.asm["cubin"]


def test_occupancy_and_cost_follow_the_target():
    def blocks(target, threads):
        return occupancy(Options(target=target), threads=threads, registers=16, shared_bytes=0, barriers=1).blocks

    assert [blocks(target, threads) for target in ("sm_80", "sm_89") for threads in (32, 512)] == [32, 4, 24, 3]
    gemm, tiling, ampere = Gemm(4096, 4096, 4096, 2), Tiling(128, 128, 32, 4, 3), typical_machine("sm_80")
    slower = ampere._replace(gpu=TARGETS["sm_89"])
    assert estimate_cycles(gemm, tiling, slower) > 1.5 * estimate_cycles(gemm, tiling, ampere)


@pytest.mark.parametrize(
    "like, changes, present, absent",
    [
        ("sm_80", {"architecture": "sm_86", "shared_bytes": 101_376}, ".target sm_86", "wgmma"),
        ("sm_89", {"architecture": "sm_120", "ptx_version": 87, "has_stmatrix": True}, ".target sm_120", "wgmma"),
        ("sm_90a", {"has_tma": False}, "wgmma", "cp.async.bulk"),
        ("sm_90a", {"has_wgmma": False}, "mma.sync", "wgmma"),
        ("sm_90a", {"has_warp_roles": False}, "wgmma", "setmaxnreg"),
        ("sm_90a", {"has_clusters": False, "has_stmatrix": False}, "cp.async.bulk", "stmatrix"),
    ],
)
def test_an_outside_target_gets_what_it_has(monkeypatch, rng, like, changes, present, absent):
    tilec.define_target("mine", like=like, **changes)
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_TARGET", "mine")
    ptx = checked_matmul(rng, np.float16).asm["ptx"]
    assert present in ptx and absent not in ptx


def test_the_cache_tells_two_definitions_of_a_name_apart(cache_dir, monkeypatch):
    def compiled_for(architecture):
        """As in a new process."""
        TARGETS.pop("mine", None)
        tilec.define_target("mine", like="sm_80", architecture=architecture)
        return tilec.jit(convert.fn).warmup(tl.float32, tl.float16)

    monkeypatch.setenv("TILEC_TARGET", "mine")
    kernels = [compiled_for(architecture) for architecture in ("sm_86", "sm_87", "sm_86")]
    assert [kernel.asm["ptx"].split(".target ")[1][:5] for kernel in kernels] == ["sm_86", "sm_87", "sm_86"]
    assert len(store.entries(store.folder())) == 2 and "frontend" not in kernels[2].seconds


def test_a_name_can_be_defined_again_only_as_it_was():
    first = tilec.define_target("mine", like="sm_80", shared_bytes=50_000)
    assert tilec.define_target("mine", like="sm_80", shared_bytes=50_000) is first
    for name in ("mine", "sm_80"):
        with pytest.raises(tilec.Error, match=f"a target named {name} already"):
            tilec.define_target(name, like="sm_80", shared_bytes=60_000)


@pytest.mark.parametrize(
    "like, changes, message",
    [
        ("sm_70", {}, "unknown target 'sm_70'"),
        ("sm_80", {"shared": 1}, "no field 'shared'; its fields are name, architecture"),
        ("sm_80", {"shared_bytes": "99K"}, "must be of type int"),
        ("sm_80", {"multiprocessors": 0}, "must be positive"),
        ("sm_80", {"architecture": "sm_75"}, "sm_80 or later"),
        ("sm_80", {"has_fp8_conversions": True}, "sm_80 needs has_fp8_conversions=False"),
        ("sm_90a", {"architecture": "sm_100a"}, "sm_100a needs has_wgmma=False"),
        ("sm_80", {"mma_sync_operands": ("f16",)}, "its mma_sync_operands must be"),
        ("sm_80", {"architecture": "sm_89"}, "ptx_version of 84 or more"),
        ("sm_89", {"architecture": "sm_120"}, "cannot compile for the target mine: ptxas failed"),
        ("sm_89", {"architecture": "sm_99"}, "cannot compile for the target mine: ptxas failed"),
    ],
)
def test_an_impossible_target_is_refused(monkeypatch, like, changes, message):
    monkeypatch.setenv("TILEC_TARGET", "mine")
    with pytest.raises(tilec.Error, match=message):
        tilec.define_target("mine", like=like, **changes)
        tilec.jit(convert.fn).warmup(tl.float32, tl.float16)
