"""The callable: its arrays, its tuning, its file and its descriptions."""

import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilec
from tests.runtime.conftest import OK, fake_gpu  # noqa: F401
from tests.superopt.programs import error, findings_of, norm_matmul, random_arrays
from tilec import LaunchError, superopt
from tilec.superopt import saved, steps, tuning


@pytest.fixture
def optimized():
    return superopt.Optimized(findings_of(norm_matmul))


@pytest.fixture
def few_candidates(monkeypatch):
    monkeypatch.setattr(tuning, "_SHORTLIST", 2)
    monkeypatch.setattr(tuning, "_REFINEMENTS", 1)


@pytest.mark.parametrize("dtype, rows, tolerance", [(np.float16, 1, 2e-3), (bfloat16, 5, 1e-2), (np.float32, 5, 1e-5)])
def test_types_shapes_and_strides(optimized, rng, dtype, rows, tolerance):
    x, w = random_arrays(norm_matmul, rng, dtype, m=rows)
    arrays = [x[:, ::-1], np.asfortranarray(w)]
    got = optimized(*arrays)
    assert got.dtype == dtype and error(norm_matmul, arrays, got) < tolerance
    assert optimized.is_fused and "Ranked by the cost model and not timed, since no GPU" in optimized.report()


def test_it_returns_a_tensor_for_tensors(optimized, rng):
    torch, arrays = pytest.importorskip("torch"), random_arrays(norm_matmul, rng)
    assert error(norm_matmul, arrays, optimized(*map(torch.from_numpy, arrays)).numpy()) < 2e-3


@pytest.mark.parametrize(
    "shapes, dtype, message",
    [
        ([(2, 3)], np.float16, r"takes 2 arrays \(x, w\), not 1"),
        ([(2, 3), (4, 5)], np.float16, r"'w' has shape \(4, 5\), but its dimension 0 must be 3, since 'x' has shape"),
        ([(3,), (3, 5)], np.float16, "was traced with 2 dimensions"),
        ([(0, 3), (3, 5)], np.float16, "takes no empty array"),
        ([(2, 3), (3, 5)], np.int32, "'x' must hold fp16, bf16 or fp32"),
    ],
)
def test_bad_arrays(optimized, shapes, dtype, message):
    with pytest.raises(LaunchError, match=message):
        optimized(*(np.zeros(shape, dtype) for shape in shapes))


@pytest.mark.parametrize(
    "shapes, seconds, message",
    [([], 1, "needs an example"), ([(2,)], -1, "'seconds' must be"), ([(0,)], 1, "takes no empty array")],
)
def test_bad_requests(shapes, seconds, message):
    with pytest.raises(LaunchError, match=message):
        superopt.optimize(superopt.relu, *(np.zeros(shape, np.float32) for shape in shapes), seconds=seconds)


def test_a_timer_overrules_the_model(optimized, rng, few_candidates):
    arrays, seen = random_arrays(norm_matmul, rng), []

    def timer(candidate):
        assert error(norm_matmul, arrays, candidate(*arrays)) < 2e-3
        seen.append(str(candidate))
        return 1.5 if len(seen) == 2 else 9

    report = optimized.tune(*arrays, timer=timer).report()
    assert len(set(seen)) == 3 and "fastest of 3 timed candidates, at 1.5 µs" in report and f"; {seen[1]}\n" in report


def test_with_a_gpu_it_times_stand_ins_for_host_arrays(optimized, rng, few_candidates, fake_gpu, request):  # noqa: F811
    steps._defined.cache_clear()
    request.addfinalizer(steps._defined.cache_clear)  # Its kernels are loaded into the stand-in.
    fake_gpu.cuEventElapsedTime = lambda start, end: (OK, 0.004)
    fake_gpu.cuMemsetD32Async = lambda *arguments: (OK,)
    fake_gpu.is_busy = True
    fake_gpu.runs_kernels, arrays = False, random_arrays(norm_matmul, rng, n=2)
    assert "fastest of 3 timed candidates, at 4.0 µs" in optimized.tune(*arrays).report()
    fake_gpu.runs_kernels, launches = True, len(fake_gpu.launches)
    assert error(norm_matmul, arrays, optimized(*arrays)) < 2e-3 and len(fake_gpu.launches) == launches + 1


@pytest.mark.gpu
def test_on_the_gpu_in_a_graph(optimized, rng, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    torch, arrays = pytest.importorskip("torch"), random_arrays(norm_matmul, rng, m=8, k=2048, n=512)
    tensors, graph = [torch.from_numpy(array).cuda() for array in arrays], torch.cuda.CUDAGraph()
    assert "timed candidates" in optimized.tune(*tensors).report()
    with torch.cuda.graph(graph):
        got = optimized(*tensors)
    graph.replay()
    assert error(norm_matmul, arrays, got.cpu().numpy()) < 2e-3


def test_a_saved_search_needs_no_egglog(optimized, rng, tmp_path, monkeypatch):
    optimized.save(tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "egglog", None)
    loaded, arrays = superopt.load(tmp_path / "saved"), random_arrays(norm_matmul, rng)
    assert saved.read(tmp_path / "saved") == findings_of(norm_matmul)
    with pytest.raises(tilec.Error, match="no kernels until it has seen arrays"):
        loaded.source
    assert error(norm_matmul, arrays, loaded(*arrays)) < 2e-3 and loaded.is_fused
    with pytest.raises(tilec.Error, match=r"pip install 'tilec\[superopt\]'"):
        superopt.optimize(norm_matmul, *arrays)


def test_bad_files(optimized, tmp_path):
    optimized.save(path := tmp_path / "saved")
    content, record = path.read_bytes(), saved.FORMAT.read(path)
    for changed, message in ((content[:-1], "damaged"), (content.replace(b"search 1", b"search 2"), "a newer tilec")):
        path.write_bytes(changed)
        with pytest.raises(tilec.Error, match=message):
            superopt.load(path)
    for change in ({"name": "f(); g"}, {"terms": [["print", None]]}, {"result": ["out", ["i)"]]}, {"targets": [999]}):
        saved.FORMAT.write(path, record | change)
        with pytest.raises(tilec.Error, match="does not hold a valid search"):
            superopt.load(path)


def test_odd_names_stay_out_of_the_source_and_the_drawing(rng):
    def function(out, tl, größe):
        return out * tl - größe

    function.__name__ = '"""<b>'
    arrays = [rng.random(8, np.float32) for _ in range(3)]
    optimized = superopt.optimize(function, *arrays, seconds=0)
    assert error(function, arrays, optimized(*arrays)) < 1e-6
    assert "<b>" not in optimized.source and "load tl" in ElementTree.fromstring(optimized.drawing()).itertext()


def test_the_example():
    pytest.importorskip("egglog")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "superoptimize.py"))
    arrays = example["random_arrays"](4, 64, 16)
    fused = superopt.optimize(example["adapted_layer"], *arrays)
    assert fused.is_fused and example["error_against_numpy"](fused, arrays) < 2e-3
