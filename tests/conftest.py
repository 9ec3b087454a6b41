"""Fixtures for every test: the backends that a kernel should agree on, and seeded random numbers."""

import faulthandler
import gc
import os
import sys

import numpy as np
import pytest

from tilec.runtime import driver

# Set here, so that they hold for fixtures of every scope and for child processes.
os.environ["TILEC_CACHE_DIR"] = "off"
os.environ["TILEC_JOBS"] = "1"

GPU_TEST_SECONDS = 120
BACKENDS = [
    "interp",
    "sim-sm_90a",
    "sim-sm_80",
    pytest.param("cuda-sm_90a", marks=pytest.mark.gpu),
    pytest.param("cuda-sm_80", marks=pytest.mark.gpu),
]


def pytest_configure():
    gc.set_threshold(20_000, 20, 20)  # The compiler and the simulator make many objects that die young.


def pytest_collection_finish():
    """What the imports made, PyTorch's above all, lives to the end: the collector need not walk it again."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    """With no GPU, the GPU's half of a test is left out. A test that is only for the GPU shows as skipped."""
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu or driver.has_gpu():
        return
    twins = {item for item in on_gpu if "backend" in item.fixturenames}
    for item in on_gpu:
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    config.hook.pytest_deselected(items=list(twins))
    items[:] = [item for item in items if item not in twins]


@pytest.fixture(autouse=True)
def verify_every_pass(monkeypatch):
    monkeypatch.setenv("TILEC_VERIFY", "1")


@pytest.fixture(autouse=True)
def pin_warps_and_stages(request, monkeypatch):
    """These tests aim at one pass or one kind of launch, which the model might not choose for their small kernels."""
    if request.path.parent.name in ("end_to_end", "runtime", "replay", "tuning"):
        monkeypatch.setenv("TILEC_PLANNING", "given")


@pytest.fixture(autouse=True)
def gpu_time_limit(request):
    """A kernel that hangs cannot be interrupted, so this prints where, and ends the process."""
    limited = request.node.get_closest_marker("gpu")
    if limited:
        faulthandler.dump_traceback_later(GPU_TEST_SECONDS, exit=True, file=sys.__stderr__)
    yield
    if limited:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test on each backend, and gives its id. What the simulator runs must also assemble."""
    from tilec.runtime.launch import launchers

    name, _, target = request.param.partition("-")
    if request.param == "cuda-sm_90a" and driver.current_device().capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("TILEC_BACKEND", name)
    monkeypatch.setenv("TILEC_TARGET", target)
    simulate = launchers.SimulatorLauncher.run

    def simulate_and_assemble(*arguments):
        compiled = simulate(*arguments)
        assert compiled.asm["cubin"]
        return compiled

    monkeypatch.setattr(launchers.SimulatorLauncher, "run", simulate_and_assemble)
    return request.param


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """Turns the disk cache on, in an empty folder."""
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)
