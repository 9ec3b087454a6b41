"""Packages and scripts that import Triton get tilec. `install` lasts for a process, so these run in their own."""

import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.namespace import TRITON

ROOT = Path(tilec.__file__).parents[1]
LIBRARY = """
import importlib, importlib.util

import triton
import triton.language as tl
import triton.language.core as core
from triton import language
from triton.compiler.errors import CompilationError
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_wait
from triton.language.extra.cuda.libdevice import rsqrt
from triton.language.math import exp2
from triton.language.standard import _log2
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import driver as the_same_driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

assert importlib.import_module("triton").__version__ == "3.9.0" and importlib.util.find_spec("triton.language")
assert core is language is tl and driver is the_same_driver
assert importlib.util.find_spec("triton.only_real") is None
for statement in ("import triton.only_real", "from triton import only_real"):
    try:
        exec(statement)
    except ImportError:
        continue
    raise AssertionError(statement)
triton.set_allocator(lambda size, alignment, stream: None)


@triton.constexpr_function
def doubled(n):
    return 2 * n


@triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=[])
@triton.jit
def kernel(x, BLOCK: tl.constexpr, FIRST: tl.constexpr = tl.core.CONSTEXPR_0):
    at = x + tl.arange(FIRST, doubled(BLOCK))
    tl.store(at, rsqrt(tl.load(at)) + triton.cdiv(BLOCK, 2))


def imported_late():
    import triton

    return triton
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python beside a stand-in for the real Triton, a package that uses it, and one with a similar name."""
    files = {
        "triton/__init__.py": "__version__ = 'real'",
        "triton/only_real.py": "",
        "library/__init__.py": "",
        "library/kernels.py": LIBRARY,
        "library_of_others.py": "import triton.only_real",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(script, *before, after=(), **variables):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        path = os.pathsep.join([str(ROOT), *sys.path])
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{path}", "TILEC_BACKEND": "interp"}
        environment |= variables
        command = [sys.executable, *before, "script.py", *after]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_only_the_named_packages_get_tilec(python):
    done = python("""
        import numpy as np, tilec, library_of_others
        tilec.compat.install(packages=["library"])
        import importlib, triton
        from library import kernels

        x = np.full(4, 4, np.float32)
        kernels.kernel[(1,)](x)
        print(x, triton.__version__, importlib.import_module("triton").__version__, kernels.imported_late().__version__)
        tilec.compat.install(packages=["library_of_others"])
    """)
    assert done.stdout == "[1.5 1.5 1.5 1.5] real real 3.9.0\n", done.stderr
    assert "library_of_others has imported Triton already" in done.stderr


def test_a_script(python):
    script = """
        import sys, triton, library.kernels, library_of_others
        print(triton.__version__, library_of_others.triton.__version__, __name__, sys.argv)
        sys.exit(3)
    """
    done = python(script, "-m", "tilec.compat", "-p", "library", after=["-p", "x"])
    assert (done.returncode, done.stdout) == (3, "3.9.0 real __main__ ['script.py', '-p', 'x']\n"), done.stderr


@pytest.mark.parametrize("name", ["liger-kernel", "", None, "triton"])
def test_bad_package_names(name):
    with pytest.raises(tilec.Error, match="packages"):
        tilec.compat.install([name])


def test_the_driver_describes_the_gpu_or_the_target():
    active = TRITON.runtime.driver.active
    target, properties = active.get_current_target(), active.utils.get_device_properties(active.get_current_device())
    assert target.warp_size == 32 and target.arch >= 80
    assert properties["max_shared_mem"] > 48 * 1024 and properties["multiprocessor_count"] >= 1


def test_a_missing_name_says_whose_it_is():
    with pytest.raises(AttributeError, match="triton.profiler is not in tilec"):
        TRITON.profiler


def test_a_kernel_can_ask_for_its_target(backend):
    @tilec.jit
    def architecture(out):
        tl.store(out, tl.target_info.current_target().arch)

    out = np.zeros(1, np.int32)
    compiled = architecture[(1,)](out)
    assert compiled.options.target.startswith(f"sm_{out[0]}")


def test_the_version_can_be_chosen(python):
    script = "import tilec; tilec.compat.install(['__main__']{}); import triton; print(triton.__version__)"
    assert python(script.format(", version='3.4.0'")).stdout == "3.4.0\n"
    assert python(script.format(""), TILEC_COMPAT_VERSION="3.5.1").stdout == "3.5.1\n"
    assert "version must be a string such as" in python(script.format(", version=3.6")).stderr


SPAWNING = """
    import multiprocessing
    import triton

    def versions():
        import library.kernels, library_of_others
        print(triton.__version__, library.kernels.triton.__version__, library_of_others.triton.__version__)

    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=versions)
        worker.start()
        worker.join()
"""


def test_the_variable_reaches_spawned_workers(python):
    done = python("import tilec" + textwrap.dedent(SPAWNING), TILEC_COMPAT="library, __main__")
    assert done.stdout == "3.9.0 3.9.0 real\n", done.stderr


@pytest.mark.skipif(
    not Path(sysconfig.get_path("purelib"), "tilec_compat.pth").exists(), reason="tilec is not installed"
)
def test_an_installed_tilec_needs_no_import_in_any_process(python):
    assert python(SPAWNING, TILEC_COMPAT="library").stdout == "real 3.9.0 real\n"
    assert python(SPAWNING, "-m", "tilec.compat", "-p", "library").stdout == "3.9.0 3.9.0 real\n"


def test_tritons_variables_count_once_tilec_stands_in(python):
    script = """
        import numpy as np, tilec, tilec.config, tilec.language as tl

        @tilec.jit
        def square(x):
            at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
            tl.store(at, tl.dot(tl.load(at), tl.load(at)))

        print(tilec.config.backend())
        tilec.compat.install(["__main__"])
        import triton
        x = np.eye(16, dtype=np.float32) * (1 + 2**-20)
        square[(1,)](x)
        print(tilec.config.backend(), triton.knobs.runtime.interpret, x[0, 0] > 1)
    """
    done = python(script, TILEC_BACKEND="", TRITON_INTERPRET="1", TRITON_F32_DEFAULT="ieee")
    assert done.stdout == "None\ninterp True True\n", done.stderr


@pytest.mark.parametrize(
    ("statement", "language"),
    [
        ("from triton.experimental import gluon", "Gluon"),
        ("import triton.experimental.gluon.language", "Gluon"),
        ("import triton.language.extra.tlx as tlx", "TLX"),
        ("from triton.language.extra import tlx", "TLX"),
    ],
)
def test_other_languages_are_refused_by_name(python, statement, language):
    assert f"does not compile {language}" in python(statement, "-m", "tilec.compat").stderr


def test_two_processes_train_together_on_one_cold_cache(python, tmp_path):
    pytest.importorskip("torch")
    script = """
        import os, sys, torch, torch.distributed as dist, torch.multiprocessing as processes
        sys.modules["triton"] = None  # PyTorch must not mistake the stand-in for Triton.
        import tilec, triton, triton.language as tl

        @triton.jit
        def multiply(out, x, y):
            i = tl.arange(0, 4)
            tl.store(out + i, tl.load(x + i) * tl.load(y + i))

        def product(x, y):
            multiply[(1,)](out := torch.empty_like(x), x, y)
            return out

        class Square(torch.autograd.Function):
            forward = staticmethod(lambda context, x: context.save_for_backward(x) or product(x, x))
            backward = staticmethod(lambda context, g: 2 * product(g.contiguous(), *context.saved_tensors))

        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(layer := torch.nn.Linear(1, 4, bias=False))
            torch.nn.init.ones_(layer.weight)
            Square.apply(model(torch.tensor([rank + 1.0]))).sum().backward()
            os.write(1, f"{layer.weight.grad.flatten().tolist()}\\n".encode())

        if __name__ == "__main__":
            processes.spawn(train, nprocs=2)
    """
    cache = tmp_path / "cache"
    done = python(
        script, TILEC_COMPAT="__main__", TILEC_BACKEND="sim", TILEC_CACHE_DIR=str(cache), GLOO_SOCKET_IFNAME="lo"
    )
    assert done.stdout == "[5.0, 5.0, 5.0, 5.0]\n" * 2, done.stderr
    assert any(cache.rglob("*"))
