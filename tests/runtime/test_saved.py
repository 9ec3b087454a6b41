"""`tilec compile`, `tilec.load` and the C launcher. The C runs against the stand-in driver of conftest.py."""

import ctypes
import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda import pathfinder

import tilec
from tilec.cli import c_launcher
from tilec.cli.main import main
from tilec.runtime import saved

KERNELS = """
import tilec, tilec.language as tl

@tilec.jit
def product(a, b, out, K, steps, scale, BLOCK: tl.constexpr):
    rows, i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        left = tl.load(a + rows * steps[0] + (start + i[None, :]) * steps[1])
        total = tl.dot(left, tl.load(b + (start + i[:, None]) * BLOCK + i[None, :]), total)
    tl.store(out + rows * BLOCK + i[None, :], total * scale)
"""
SIGNATURE = "*fp16:16, *fp16:16, *fp16:16, i32:16, (i32:16, i32:1), fp32, BLOCK=64"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "kernels.py").write_text(KERNELS)
    command = ["compile", f"{folder}/kernels.py:product", "-s", SIGNATURE, "--target=sm_90a", "--c"]
    assert main([*command, "-o", f"{folder}/product.tilec"]) == 0
    return folder


@pytest.fixture
def kernel(folder):
    return tilec.load(folder / "product.tilec")


def operands(rng, blocks=2):
    a, b = (rng.integers(-2, 3, (rows, 64)).astype(np.float16) for rows in (64 * blocks, 64))
    return a, b, np.zeros_like(a)


@pytest.mark.parametrize("where", ["interpreter", "fake_gpu", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_saved_kernel_runs(kernel, rng, request, where):
    if where != "real":
        request.getfixturevalue(where)
    a, b, out = map(tilec.to_device, operands(rng))
    compiled = kernel[lambda named: (128 // named["BLOCK"],)](a, b, out, 64, steps_0=64, steps_1=1, scale=0.5)
    assert np.array_equal(out, np.asarray(a) @ np.asarray(b) / 2) and compiled is kernel.variants[0]
    assert list(kernel.parameters) == ["a", "b", "out", "K", "steps_0", "steps_1", "scale"]


def test_it_loads_with_no_compiler(folder):
    script = f"""
import sys
sys.modules.update(mlir=None, llvmlite=None, lark=None)
import tilec
kernel = tilec.load({str(folder / "product.tilec")!r})
assert all(each.asm["cubin"] and each.asm["ptx"] and each.plan and each.written == [2] for each in kernel.variants)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(tilec.__file__).parent.parent, check=True)


def test_arguments_that_it_was_not_saved_for(kernel, rng, fake_gpu):
    a, b, out = (fake_gpu.array(x) for x in operands(rng))
    good = {"a": a, "b": b, "out": out, "K": 64, "steps_0": 64, "steps_1": 1, "scale": 1.0}
    for change, message in [
        ({"b": fake_gpu.array(np.ones(8))}, "'b' is an array of fp64.*saved for an array of fp16"),
        ({"a": a[0, 4:]}, "'a' is an array of fp16 that is aligned to 8 bytes"),
        ({"a": 3}, "'a' is a number"),
        ({"K": 24}, "'K' is a number of type int32 that is a multiple of 8, .* multiple of 16"),
        ({"K": 2**31}, "'K' is 2147483648, which does not fit in int32"),
        ({"steps_1": 2}, "'steps_1' .* was saved for 1"),
        ({"BLOCK": 32}, "'BLOCK' is 32, but product was saved for 64"),
        ({"num_warps": 8}, "no parameter 'num_warps'"),
    ]:
        with pytest.raises(tilec.LaunchError, match=message):
            kernel[(2,)](**good | change)
    assert fake_gpu.launches == []


def test_a_gpu_that_it_was_not_saved_for(kernel, rng, fake_gpu):
    fake_gpu.capability = (8, 0)
    with pytest.raises(tilec.LaunchError, match="saved for sm_90a; GPU 0 needs --target=sm_80"):
        kernel[(2,)](*operands(rng), 64, 64, 1, 1.0)


def test_a_bad_file(folder, tmp_path):
    good, path = (folder / "product.tilec").read_bytes(), tmp_path / "bad.tilec"
    with pytest.raises(tilec.Error, match="cannot read .*bad.tilec"):
        tilec.load(path)
    for bad, message in [(good[:-9], "damaged"), (good.replace(b" 2 ", b" 3 ", 1), "newer"), (b"", "not a tilec")]:
        path.write_bytes(bad)
        with pytest.raises(tilec.Error, match=message):
            tilec.load(path)
    saved.FORMAT.write(path, {"name": "product"})
    with pytest.raises(tilec.Error, match="damaged"):
        tilec.load(path)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["kernels.py"], "FILE.py:KERNEL"),
        (["kernels.py:other"], "no kernel named 'other'"),
        (["kernels.py:product"], "Give them with --signature"),
        (["kernels.py:product", "-o", "kernels.py"], "cannot save as kernels.py"),
        (["kernels.py:product", "-o", "no/such.tilec"], "a folder that exists"),
        (["kernels.py:product", "--c", "-o", "a-b.tilec"], "no name in C"),
        (["kernels.py:product", "--c", "-o", "mine.tilec"], "mine.c exists and tilec did not write it"),
    ],
)
def test_a_bad_command(folder, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(folder)
    Path("mine.c").write_text("int main() {}")
    assert main(["compile", *flags]) == 1 and message in capsys.readouterr().err


def build(folder, prefix, *flags):
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if not (shutil.which("cc") and headers):
        pytest.skip("needs a C compiler and cuda.h")
    command = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-isystem", headers]
    subprocess.run([*command, f"{prefix}.c", "-o", f"{prefix}.so", *flags], cwd=folder, check=True)
    return ctypes.CDLL(folder / f"{prefix}.so")


def in_c(folder, prefix, kernel, fake):
    """Gives the launch function. A macro turns each function of cuda.h into a pointer, which is aimed at `fake`."""

    def put(kind, value):
        return lambda into, *rest: setattr(kind.from_address(into), "value", value) or 0

    def get_function(into, module, name):
        fake.functions.append(SimpleNamespace(compiled=next(variants), context=100))
        return put(ctypes.c_void_p, len(fake.functions))(into)

    def set_attribute(function, attribute, value):
        return int(fake.cuFuncSetAttribute(function, fake.CUfunction_attribute(attribute), value)[0])

    variants, types = iter(kernel.variants), {"p": ctypes.c_void_p, "i": ctypes.c_int, "s": ctypes.c_size_t}
    calls = {
        "cuModuleLoadData": ("pp", put(ctypes.c_void_p, 1)),
        "cuModuleUnload": ("p", lambda module: 0),
        "cuModuleGetFunction": ("ppp", get_function),
        "cuFuncSetAttribute": ("pii", set_attribute),
        "cuCtxGetDevice": ("p", put(ctypes.c_int, 0)),
        "cuDeviceGetAttribute": ("p", put(ctypes.c_int, 4)),
        "cuOccupancyMaxActiveBlocksPerMultiprocessor": ("p", put(ctypes.c_int, 1)),
        "cuOccupancyMaxActiveClusters": ("p", put(ctypes.c_int, 2)),
        "cuTensorMapEncodeTiled": ("piipppppiiii", fake.encode_tensor_map),
        "cuLaunchKernel": ("piiiiiiispp", fake.launch_kernel),
    }
    library = build(folder, prefix, *(f"-D{name}=(*to_{name})" for name in calls))
    fake.callbacks = [ctypes.CFUNCTYPE(ctypes.c_int, *map(types.get, kinds))(call) for kinds, call in calls.values()]
    for name, callback in zip(calls, fake.callbacks):
        ctypes.c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
    fake.contexts.append(100)
    return launcher_of(library, prefix)


def launcher_of(library, prefix):
    def launch(grid, a, b, out, K, row, column, scale):
        pointers = (ctypes.c_uint64(x.address) for x in (a, b, out))
        return library[f"{prefix}_launch"](state, None, *grid, *pointers, K, row, column, ctypes.c_float(scale))

    state = ctypes.create_string_buffer(256)
    assert library[f"{prefix}_load"](state) == 0
    return launch


def test_c_launches_just_as_python_does(folder, kernel, fake_gpu, rng):
    launch, fake_gpu.runs_kernels = in_c(folder, "product", kernel, fake_gpu), False
    a, b, out = map(tilec.to_device, operands(rng))
    chosen = []
    for grid, result, row in [
        ((10, 1, 1), out, 64),
        ((3, 1, 1), out, 64),
        ((2, 2, 1), out, 64),
        ((2, 1, 1), a, 64),
        ((2, 1, 1), out, 0),
        ((2, 1, 1), out, 2**30),
    ]:
        chosen.append(kernel.variants.index(kernel[grid](a, b, result, 64, row, 1, 0.5)))
        assert launch(grid, a, b, result, 64, row, 1, 0.5) == 0 and fake_gpu.launches[-1] == fake_gpu.launches[-2]
    assert chosen == [0, 1, 2, 2, 2, 2] and len(fake_gpu.launches) == 12
    refused = [launch(grid, a, b, out, *sizes, 0.5) for grid, sizes in [
        ((0, 1, 1), (64, 64, 1)), ((1, 65536, 1), (64, 64, 1)), ((2, 1, 1), (8, 64, 1)), ((2, 1, 1), (64, 64, 2))
    ]]  # fmt: skip
    assert refused == [0, 1, 1, 1] and len(fake_gpu.launches) == 12


def test_c_checks_assumptions_in_every_program(kernel, fake_gpu, tmp_path, rng):
    plan = kernel.variants[0].plan
    left = ("sub", ("div", 256, ("argument", 3)), ("min", ("program", 0), 100))
    kernel.variants[0].products.plan = dataclasses.replace(plan, not_negative=[left])
    for suffix, write in (("c", c_launcher.source), ("h", c_launcher.header)):
        (tmp_path / f"checked.{suffix}").write_text(write(kernel, "checked"))
    launch, fake_gpu.runs_kernels = in_c(tmp_path, "checked", kernel, fake_gpu), False
    a, b, out = map(tilec.to_device, operands(rng))
    assert [launch((count, 1, 1), a, b, out, K, 64, 1, 1.0) for count, K in ((4, 80), (6, 80), (2, 0))] == [0] * 3
    assert [each.compiled is kernel.variants[0] for each in fake_gpu.launches] == [True, False, False]


@pytest.mark.gpu
def test_c_on_a_real_gpu(folder, rng, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # So the launcher need not be linked to it.
    shutil.copy(folder / "product.c", folder / "real.c")
    with tilec.runtime.driver.current_device().current():
        launch = launcher_of(build(folder, "real"), "product")
        for blocks, in_place in ((2, False), (3, False), (2, True)):
            host = operands(rng, blocks)
            a, b, out = map(tilec.to_device, host)
            assert launch((blocks, 1, 1), a, b, a if in_place else out, 64, 64, 1, 0.5) == 0
            assert np.array_equal(a if in_place else out, host[0] @ host[1] / 2)
