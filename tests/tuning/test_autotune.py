"""Autotuning, heuristics and timing. Tuning runs against the stand-in driver with a made-up clock."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings.driver import CUresult, CUstreamCaptureStatus

import tilec
import tilec.language as tl
from tilec.cli.main import main
from tilec.testing import do_bench
from tilec.tuning import results, timer

OK = CUresult.CUDA_SUCCESS
CONFIGS = [tilec.Config({"BLOCK": size}, num_warps=1) for size in (32, 128, 64)]


def increment(x, out, n, stride, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32, "the block is too small")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i * stride, tl.load(x + i * stride, mask=i < n) + 1, mask=i < n)


def tuned(configs=CONFIGS, **settings):
    return tilec.autotune(configs, key=["n"], **{"warmup": 0, "rep": 0, **settings})(tilec.jit(increment))


def grid(meta):
    return (tilec.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.fixture
def gpu(fake_gpu, monkeypatch):
    """Adds what timing needs. Each block of a launch takes a millisecond."""
    monkeypatch.setattr(timer, "_FLUSH_BYTES", 1024)

    def record(event, stream):
        event.stream, event.clock = stream, sum(launch.blocks[0] for launch in fake_gpu.launches)
        return (OK,)

    def copy(to, source, size, stream):
        assert fake_gpu.contexts
        ctypes.memmove(to, source, size)
        return (OK,)

    fake_gpu.cuEventRecord, fake_gpu.is_busy = record, True
    fake_gpu.cuEventElapsedTime = lambda start, end: (OK, end.clock - start.clock)
    fake_gpu.cuMemsetD32Async = lambda *arguments: (OK,)
    fake_gpu.cuMemcpyDtoDAsync = fake_gpu.cuMemcpyDtoHAsync = fake_gpu.cuMemcpyHtoDAsync = copy
    return fake_gpu


def test_it_takes_the_fastest_once_for_each_key_and_leaves_no_trace(gpu):
    kernel, x = tuned(), gpu.array(np.zeros(256, np.float32), stream=7)
    kernel[grid](x, x, 256, 1)
    assert (x.host == 1).all() and kernel.best_config is CONFIGS[1] and list(gpu.memory) == [x.host.ctypes.data]
    assert list(kernel.configs_timings.values()) == [8, 2, 4] and {launch.stream for launch in gpu.launches} == {7}
    gpu.launches.clear()
    kernel[grid](x, x, n=256, stride=1)
    assert (x.host == 2).all() and len(gpu.launches) == 1
    kernel[grid](x, x, 32, 1)
    assert x.host.tolist() == [3] * 32 + [2] * 224 and len(kernel.cache) == 2


@pytest.mark.parametrize("where", ["host", "gpu", "full gpu"])
def test_strided_and_overlapping_arguments_are_restored(gpu, where):
    base = np.arange(200, dtype=np.int32)
    expected = base + np.tile([1, 0], 100)
    if where != "host":
        base = gpu.array(base)
    if where == "full gpu":
        gpu.cuMemAlloc = lambda size: (CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    tuned()[grid](base[::2], base[::2], 100, 2)
    assert np.array_equal(getattr(base, "host", base), expected)


def test_arguments_are_restored_when_tuning_fails(gpu):
    def give_up(named, exception):
        raise KeyboardInterrupt

    x = gpu.array(np.zeros(64, np.float32))
    with pytest.raises(KeyboardInterrupt):
        tuned(post_hook=give_up)[grid](x, x, 64, 1)
    assert gpu.launches and not x.host.any() and len(gpu.memory) == 1 and gpu.contexts == []


def test_four_threads_tune_one_kernel(gpu):
    kernel, arrays = tuned(), [gpu.array(np.zeros(n, np.float32)) for n in (64, 64, 96, 96)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: kernel[grid](x, x, len(x.host), 1), arrays))
    assert all((x.host == 1).all() for x in arrays) and len(kernel.cache) == 2


def test_graph_capture_times_nothing_and_settles_nothing(gpu):
    kernel, x = tuned(), gpu.array(np.zeros(256, np.float32), stream=7)
    gpu.capture = CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    kernel[grid](x, x, 256, 1)
    assert len(gpu.launches) == 1 and kernel.cache == {}


def trial_runs(gpu, kernel, n=256):
    x, before = gpu.array(np.zeros(n, np.float32)), len(gpu.launches)
    kernel[grid](x, x, n, 1)
    assert (x.host == 1).all()
    return len(gpu.launches) - before - 1


def test_results_are_saved_for_one_gpu_key_and_list_of_configs(gpu, cache_dir):
    assert trial_runs(gpu, tuned())
    again = tuned()
    assert not trial_runs(gpu, again) and again.best_config is CONFIGS[1]
    assert {variant.options.aliased for variant in again.fn.variants.values()} == {False, True}
    assert len(again.fn.variants) == 2
    assert trial_runs(gpu, tuned(), n=64) and trial_runs(gpu, tuned(CONFIGS[:2]))
    without_the_best = {"early_config_prune": lambda configs, named, **keywords: configs[::2]}
    assert trial_runs(gpu, tuned(prune_configs_by=without_the_best))
    gpu.name = "Another GPU"
    assert trial_runs(gpu, tuned()) and list(map(len, results.saved().values())) == [1, 3]


def test_results_are_exported_and_imported(gpu, cache_dir, tmp_path, capsys):
    file = tmp_path / "exported.json"
    trial_runs(gpu, tuned())
    assert main(["tunings"]) == 0 and "Stand-in GPU\n  increment(n=256): BLOCK: 128" in capsys.readouterr().out
    assert main(["tunings", "export", str(file)]) == main(["tunings", "clear"]) == 0 and results.saved() == {}
    assert main(["tunings", "import", str(file)]) == 0 and not trial_runs(gpu, tuned())
    good = file.read_text()
    for bad, message in [
        (good[:-20], "damaged"),
        (good.replace('"index": 1', '"index": -1'), "damaged"),
        (good.replace('"version": 1', '"version": 2'), "newer tilec"),
    ]:
        file.write_text(bad)
        assert main(["tunings", "import", str(file)]) == 1 and message in capsys.readouterr().err
    (cache_dir / "tunings-1.json").write_text(good[:-20])
    assert trial_runs(gpu, tuned()) and not trial_runs(gpu, tuned())


def test_the_bar_shows_only_on_a_terminal(gpu, capsys, monkeypatch):
    trial_runs(gpu, tuned(), n=32)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    trial_runs(gpu, tuned(), n=32)
    shown = capsys.readouterr().err
    assert "Compiling increment" in shown and "Timing increment" in shown and "3/3" in shown


def test_workers_compile_the_configs_and_report_those_that_do_not_fit(cache_dir, monkeypatch):
    def gram(a, out, trips, K: tl.constexpr):
        i, k, total = tl.arange(0, 64), tl.arange(0, K), tl.zeros((64, 64), tl.float32)
        for trip in range(trips):
            tile = tl.load(a + (trip * 64 + i[:, None]) * K + k[None, :])
            total = tl.dot(tile, tl.trans(tile), total)
        tl.store(out + i[:, None] * 64 + i[None, :], total)

    def warm_up(sizes):
        kernel = tilec.autotune([tilec.Config({"K": k}) for k in sizes], key=[])(tilec.jit(gram))
        return kernel.warmup(tl.float16, tl.float32, 2, grid=(1,))

    monkeypatch.setenv("TILEC_JOBS", "2")
    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    monkeypatch.delenv("TILEC_BACKEND", raising=False)
    monkeypatch.setattr("tilec.backend.compiler.CompiledKernel._lower", None)  # This process cannot compile.
    compiled = warm_up((16, 2048, 32, 64))
    assert len(compiled) == 3 and all(each.asm["cubin"] and each.written == [1] for each in compiled)
    assert warm_up((16, 32))[1].asm["cubin"] == compiled[1].asm["cubin"]


def test_the_work_of_workers_that_die_is_done_in_the_process(gpu, monkeypatch):
    monkeypatch.setenv("TILEC_JOBS", "2")
    monkeypatch.setattr("tilec.tuning.workers._START", "raise SystemExit(1)")
    kernel = tuned([*CONFIGS, tilec.Config({"BLOCK": 256})])
    assert trial_runs(gpu, kernel) and len(kernel.configs_timings) == 4


def test_hooks_and_zeroing(gpu):
    seen = []
    configs = [tilec.Config({"BLOCK": size}, pre_hook=lambda named: seen.append(named["BLOCK"])) for size in (32, 64)]
    kernel, x = tuned(configs, reset_to_zero=["x"]), np.full(64, 5, np.float32)
    kernel[grid](x, x, 64, 1)
    assert (x == 1).all() and len(seen) == len(gpu.launches) and set(seen) == {32, 64} and seen[-1] == 64
    kernel[grid](x, x, 64, 1)
    assert (x == 2).all()


def test_tilecs_own_arrays_are_zeroed(gpu):
    gpu.cuMemsetD8Async = lambda address, value, size, stream: (OK, ctypes.memset(address, value, size))
    x = tilec.to_device(np.full(64, 5, np.float32))
    tuned(reset_to_zero=["x"])[grid](x, x, 64, 1)
    assert (np.asarray(x) == 1).all()


def test_each_device_and_element_type_has_a_key_of_its_own(gpu):
    kernel, zeros = tuned(CONFIGS[:2]), np.zeros(32, np.float32)
    arrays = zeros, gpu.array(zeros), gpu.array(zeros, device=1), gpu.array(zeros.astype(np.int32))
    for count, x in enumerate(arrays, 1):
        kernel[grid](x, x, 32, 1)
        kernel[grid](x, x, 32, 1)
        assert len(kernel.cache) == count


def test_restore_value_covers_what_a_hook_changes(gpu):
    def spoil(named, reset_only=False):
        named["x"][0] += not reset_only

    x, out = np.zeros(64, np.float32), np.zeros(64, np.float32)
    tuned(pre_hook=spoil, restore_value=["x"])[grid](x, out, 64, 1)
    assert not x.any() and (out == 1).all()


def test_pruning_and_a_timer_of_ones_own(gpu):
    def slowest_first(call, quantiles):
        call()
        return [-gpu.launches[-1].blocks[0]] * len(quantiles)

    pruning = {
        "early_config_prune": lambda configs, named, **keywords: [c for c in configs if c.kwargs["BLOCK"] < named["n"]],
        "perf_model": lambda BLOCK, **others: -BLOCK,
        "top_k": 2,
    }
    configs = [tilec.Config({"BLOCK": size}) for size in (32, 64, 128, 256)]
    kernel, x = tuned(configs, prune_configs_by=pruning, do_bench=slowest_first), np.zeros(256, np.float32)
    kernel[grid](x, x, 256, 1)
    assert list(kernel.configs_timings) == [configs[2], configs[1]] and kernel.best_config is configs[1]
    assert (x == 1).all()


def test_configs_that_cannot_run_are_skipped(backend):
    @tilec.autotune([tilec.Config({"K": k}, num_stages=4) for k in (8, 2048, 16)], key=[])
    @tilec.jit
    def gram(a, out, trips, K: tl.constexpr):
        tl.static_assert(K >= 16)
        i, k, total = tl.arange(0, 64), tl.arange(0, K), tl.zeros((64, 64), tl.float32)
        for trip in range(trips):
            tile = tl.load(a + (trip * 64 + i[:, None]) * 16 + k[None, :], mask=k[None, :] < 16)
            total = tl.dot(tile, tl.trans(tile), total)
        tl.store(out + i[:, None] * 64 + i[None, :], total)

    out = np.zeros((64, 64), np.float32)
    gram[(1,)](np.ones((128, 16), np.float16), out, 2)
    assert (out == 32).all() and gram.best_config.kwargs["K"] == (2048 if backend == "interp" else 16)


def test_heuristics_see_the_config_and_each_other(interpreter):
    @tilec.autotune([tilec.Config({"HALF": 16}), tilec.Config({"HALF": 32})], key=["n"])
    @tilec.heuristics(
        {"BLOCK": lambda named: 2 * named["HALF"], "EVEN": lambda named: named["n"] % named["BLOCK"] == 0}
    )
    @tilec.jit
    def report(out, n, HALF: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(out, BLOCK + EVEN)

    out = np.zeros(1, np.int32)
    report[(1,)](out, 64)
    assert out[0] == 33 and len(report.warmup(tl.int32, 64, grid=(1,))) == 2


def test_a_hook_may_shape_a_descriptor(interpreter):
    def shape(named):
        named["rows"].block_shape = [named["ROWS"], 8]

    @tilec.autotune([tilec.Config({"ROWS": rows}, pre_hook=shape) for rows in (2, 4)], key=[])
    @tilec.jit
    def fill(rows, ROWS: tl.constexpr):
        rows.store([0, 0], tl.full((ROWS, 8), 1, tl.float32))

    x = np.zeros((4, 8), np.float32)
    fill[(1,)](tilec.TensorDescriptor.from_tensor(x, [1, 1]))
    assert x.sum(1).tolist() == [8, 8, 0, 0]


@pytest.mark.parametrize(
    "settings, keywords, message",
    [
        ({}, {"BLOCK": 32}, "'BLOCK' is set both"),
        ({"reset_to_zero": ["y"]}, {}, "'y', which increment does not have"),
        ({"prune_configs_by": {"early_config_prune": lambda *a, **k: []}}, {}, "with no config"),
        ({"configs": [tilec.Config({"BLOCK": 8}), tilec.Config({"BLOCK": 16})]}, {}, "the block is too small"),
    ],
)
def test_mistakes(interpreter, settings, keywords, message):
    x = np.zeros(64, np.float32)
    with pytest.raises(tilec.Error, match=message):
        tuned(**settings)[grid](x, x, 64, 1, **keywords)


@pytest.mark.parametrize(
    "decorator, message",
    [
        (tilec.autotune([{"BLOCK": 32}], key=["n"]), "must be a tilec.Config"),
        (tilec.autotune(CONFIGS, key="stride"), "key must be a list of names"),
        (tilec.heuristics({"BLOCK": 32}), "heuristic for 'BLOCK' must be a function"),
    ],
)
def test_a_decorator_refuses_settings_of_the_wrong_type(decorator, message):
    with pytest.raises(TypeError, match=message):
        decorator(tilec.jit(increment))


def test_the_decorators_go_above_jit():
    with pytest.raises(TypeError, match="goes above @tilec.jit"):
        tilec.autotune(CONFIGS, key=[])(increment)


def test_do_bench_summarises_the_gpus_times(gpu):
    kernel, x, blocks = tilec.jit(increment), gpu.array(np.zeros(96, np.float32)), 3
    run = lambda: kernel[(blocks,)](x, x, 96, 1, 32)  # noqa: E731
    assert do_bench(run, 0, 0) == 3 and do_bench(run, 0, 0, quantiles=[0.2, 0.8]) == [3, 3]
    assert do_bench(run, 0, 0, return_mode="all") == [3] and len(gpu.memory) == 1
    with pytest.raises(ValueError, match="return_mode"):
        do_bench(run, return_mode="mode")


def test_do_bench_clears_gradients():
    class Weight:
        grad = 1

    weight = Weight()
    assert do_bench(lambda: None, 0, 0, grad_to_none=[weight]) >= 0 and weight.grad is None


@pytest.mark.gpu
def test_tuning_on_a_real_gpu_and_under_capture(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    kernel, x, graph = tuned(), torch.zeros(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        kernel[grid](x[::2], x[::2], len(x) // 2, 2)
    with torch.cuda.graph(graph):
        kernel[grid](x, x, len(x), 1)
    graph.replay()
    assert (x[::2] == 2).all() and (x[1::2] == 1).all() and len(kernel.cache) == 1
    assert do_bench(lambda: kernel[grid](x, x, len(x), 1), 1, 1) > 0


def test_a_key_that_is_no_parameter_gets_a_warning_at_the_users_line():
    with pytest.warns(UserWarning, match="the key 'size' is ignored") as caught:
        tilec.autotune(CONFIGS, key=["n", "maxnreg", "size"])(tilec.jit(increment))
    assert caught[0].filename == __file__


def _mark(out, B: tl.constexpr):
    tl.store(out, B)


def test_a_fraction_is_of_what_early_pruning_left(interpreter):
    pruning = {"early_config_prune": lambda configs, _, **__: configs[:4], "perf_model": lambda B, **_: B, "top_k": 0.5}
    tuned = tilec.autotune([tilec.Config({"B": b}) for b in range(8)], [], pruning)(tilec.jit(_mark))
    assert len(tuned.warmup(tl.int32)) == 2


def test_configs_differ_by_type_and_bits(interpreter):
    configs = [tilec.Config({"B": b}) for b in (1, True, 1.0, 0.0, -0.0)]
    assert len(tilec.autotune(configs, [])(tilec.jit(_mark)).warmup(tl.float32)) == 5


def test_an_object_in_the_key_counts_by_its_attributes(interpreter):
    class Settings:
        pass

    pruning = {"early_config_prune": lambda configs, named, **_: [configs[named["settings"].choice]]}
    configs = [tilec.Config({"B": b}) for b in range(2)]

    @tilec.autotune(configs, ["settings"], pruning)
    @tilec.jit
    def tuned(out, settings: tl.constexpr, B: tl.constexpr):
        tl.store(out, B)

    settings, out = Settings(), np.zeros(1, np.int32)
    for settings.choice in (0, 1):
        tuned[(1,)](out, settings)
        assert out[0] == settings.choice
