"""What users stored with a release opens whole, and gives the right results."""

import json
import shutil

import numpy as np
import pytest

import tilec
from tests.release.support import command
from tests.runtime.conftest import fake_gpu  # noqa: F401


def target_of(backend):
    return backend.partition("-")[2] or "sm_90a"


def check_saved_kernels(programs, stored, target):
    for name, (kind, _, calls) in programs.SAVED.items():
        kernel = tilec.load(stored / f"kernels/{name}-{target}.tilec")
        ran = [programs.KERNELS[target][kind][2](**changes).check(kernel) for changes in calls]
        assert all(compiled.asm["cubin"].startswith(b"\x7fELF") for compiled in ran)


def test_saved_kernels(programs, stored, backend):
    check_saved_kernels(programs, stored, target_of(backend))


def test_saved_kernels_through_the_driver(programs, stored, fake_gpu):  # noqa: F811
    check_saved_kernels(programs, stored, "sm_90a")
    assert len(fake_gpu.launches) == sum(len(calls) for *_, calls in programs.SAVED.values())
    assert fake_gpu.tensor_maps


@pytest.mark.parametrize("kind", ["matmul", "attention", "reduction", "explicit"])
def test_ir_from_every_stage(programs, stored, backend, kind):
    target = target_of(backend)
    for stage in programs.STAGES:
        if (backend, stage) != ("interp", "lowered"):
            name = f"ir/{kind}-{target}-{stage}.mlir"
            programs.KERNELS[target][kind][2]().check(tilec.from_ir((stored / name).read_text(), filename=name))


def test_tilec_opt_carries_on_from_every_stage(programs, stored, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    for stage in programs.STAGES:
        lowered = command("tilec-opt", stored / f"ir/reduction-sm_90a-{stage}.mlir", "--emit=nvvm")
        programs.row_sums_call().check(tilec.from_ir(lowered))


def check_that_nothing_is_timed(programs):
    kernel = programs.tuned(lambda call, quantiles: pytest.fail("the saved tuning was not used"))
    programs.increment_call().check(kernel)
    assert kernel.best_config.kwargs == {"BLOCK": 128}


def test_exported_tunings(programs, stored, cache_dir, fake_gpu):  # noqa: F811
    command("tilec", "tunings", "import", stored / "tunings.json")
    assert "BLOCK: 128" in command("tilec", "tunings")
    check_that_nothing_is_timed(programs)


@pytest.mark.gpu
def test_exported_tunings_on_a_gpu(programs, stored, cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    call = programs.increment_call()
    if call.check(programs.tuned(lambda call, quantiles: 1.0)).options.target != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    gpu, record = command("tilec", "tunings").splitlines()[0], json.loads((stored / "tunings.json").read_text())
    (results,) = record["gpus"].values()
    record["gpus"] = {gpu: results}
    (tmp_path / "renamed.json").write_text(json.dumps(record))
    command("tilec", "tunings", "clear")
    command("tilec", "tunings", "import", tmp_path / "renamed.json")
    check_that_nothing_is_timed(programs)


def test_a_cache_folder_keeps_its_tunings_and_can_be_cleared(programs, stored, cache_dir, fake_gpu):  # noqa: F811
    old = list(shutil.copytree(stored / "cache", cache_dir).rglob("*.kernel"))
    command("tilec", "cache")
    check_that_nothing_is_timed(programs)
    command("tilec", "cache", "clear")
    assert old and not any(path.exists() for path in old)


def test_an_old_cache_entry_in_the_place_of_a_new_one_does_no_harm(programs, stored, cache_dir, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    programs.increment_call().check(tilec.jit(programs.increment), BLOCK=128)
    (entry,) = cache_dir.rglob("*.kernel")
    for old in (stored / "cache").rglob("*.kernel"):
        shutil.copy(old, entry)
        programs.increment_call().check(tilec.jit(programs.increment), BLOCK=128)


def test_a_search(programs, stored, backend):
    fused, x, w = tilec.superopt.load(stored / "search"), programs.integers(8, 128), programs.integers(128, 64)
    exact = programs.searched(x.astype(float), w.astype(float))
    # An operand and the result may each be rounded to fp16.
    np.testing.assert_allclose(fused(x, w), exact, rtol=2**-10, atol=2**-10 * (abs(x) @ abs(w)).max())
    assert fused.is_fused


@pytest.mark.filterwarnings("error:tilec leaves")
def test_recipes(stored, backend):
    """A graph in Inductor's cache holds this call."""
    torch = pytest.importorskip("torch")
    import tilec.inductor  # noqa: F401

    device = "cuda" if backend.startswith("cuda") else "cpu"
    for tensors, recipe, expected in torch.load(stored / "recipes.pt").values():
        (result,) = torch.ops.tilec.gemm([tensor.to(device) for tensor in tensors], recipe)
        assert result.dtype == expected.dtype and torch.equal(result.cpu(), expected)
