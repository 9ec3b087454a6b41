"""What packages read from kernels, and do with them, on the host."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.namespace import TRITON as triton


def describe(grid, metadata, arguments):
    return {"bytes": arguments["n"] * 4 * grid[0], "warps": metadata.num_warps}


@triton.jit(do_not_specialize=["n"], launch_metadata=describe)
def fill(out, BLOCK: tl.constexpr, n: tl.int64, value=7):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, value, i < n)


@triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=["n"])
@triton.heuristics({"value": lambda named: named["n"]})
@triton.jit
def tuned(out, n, value, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), value)


@pytest.fixture
def out():
    return np.zeros(4, np.int32)


def test_parameters():
    found = [(p.num, p.name, p.is_constexpr, p.annotation, p.do_not_specialize, p.has_default) for p in fill.params]
    assert found == [
        (0, "out", False, "", False, False),
        (1, "BLOCK", True, "constexpr", False, False),
        (2, "n", False, "i64", True, False),
        (3, "value", False, "", False, True),
    ]
    assert fill.constexprs == [1] and fill.cache_key != tuned.fn.fn.cache_key


def test_a_subclass_of_the_interface_is_launched(out):
    class Doubling(triton.KernelInterface[object]):
        def run(self, out, **keywords):
            return fill.run(out, 4, 2, 14, **keywords)

    Doubling()[(1,)](out)
    assert out.tolist() == [14, 14, 0, 0]
    assert all(isinstance(each, triton.runtime.KernelInterface) for each in (fill, tuned, tuned.fn))


@pytest.mark.parametrize("kernel", [fill, tuned, tuned.fn, tuned.fn.fn])
def test_a_kernel_is_pickled_by_name(kernel, monkeypatch):
    monkeypatch.setattr("importlib.import_module", lambda name: SimpleNamespace(**globals()))
    data = pickle.dumps(kernel)
    assert pickle.loads(data) is kernel


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_autotuner_can_have_other_configs(out, how):
    other = how(tuned)
    other.configs = tuned.configs[1:]
    other[(1,)](out, 3)
    assert out.tolist() == [3] * 4 and len(tuned.configs) == 2


def test_a_library_may_fill_the_autotuners_cache(out):
    other = copy.deepcopy(tuned)
    other.cache[5, "int32"] = other.configs[1]
    other[(1,)](out, 5)
    other.nargs = {"out": out, "n": 5}
    assert other.best_config.kwargs == {"BLOCK": 4} and other.prune_configs({}) == other.configs


def test_a_compiled_kernel_is_launched_with_or_without_its_constants(out):
    compiled = fill.warmup(out, 4, 3, 5, num_warps=2)
    assert compiled[(1, 1, 1)](out, 4, 3, 5) is compiled and out.tolist() == [5, 5, 5, 0]
    compiled[(1, 1, 1)](out[1:], 2, 1)  # It was compiled for neither this address nor a 1.
    assert out.tolist() == [5, 1, 1, 0]
    assert (compiled.metadata.name, compiled.metadata.num_warps, compiled.metadata.shared) == ("fill", 2, 0)
    with pytest.raises(tilec.LaunchError, match="takes out, n, value, not 1 arguments"):
        compiled[(1,)](out)


def test_compiling_from_a_signature(out):
    source = triton.compiler.ASTSource(
        fill, {"out": "*i32", "BLOCK": "constexpr", "n": "i64", "value": "i32"}, {(1,): 4}
    )
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 86, 32), {"num_warps": 1})
    assert ".target sm_80" in compiled.asm["ptx"]


@pytest.mark.parametrize(("arch", "target"), [("sm80", "sm_80"), ("sm89", "sm_89"), (90, "sm_90a"), ("sm_90a",) * 2])
def test_arch(arch, target):
    assert fill.warmup(triton.MockTensor(tl.int32), 4, 3, arch=arch).options.target == target


def test_another_vendors_arch(out):
    with pytest.raises(tilec.LaunchError, match="not 'gfx942'"):
        fill[(1,)](out, 4, 3, arch="gfx942")


def test_launch_hooks(out):
    seen, runtime = [], triton.knobs.runtime

    def before(metadata):
        seen.append((metadata.get()["name"], metadata.get().get("bytes"), out.sum()))

    with runtime.scope():
        runtime.launch_enter_hook.add(before)
        runtime.launch_exit_hook = lambda metadata: seen.append(out.sum())
        fill[lambda _: (2,)](out, 4, 3)
        tuned[(1,)](out, 9)
        runtime.launch_enter_hook.remove(before)
    fill[(1,)](out, 4, 3)
    assert seen == [("fill", 24, 0), 21, ("tuned", None, 21), 25]


def test_a_kernels_own_hooks_come_before_each_launch(out):
    seen, kernel = [], triton.jit(fill.fn)
    kernel.add_pre_run_hook(lambda array, *args, **keywords: seen.append((array.sum(), args, keywords)))
    kernel[(1,)](out, 4, 3, num_warps=2)
    kernel.run(out, 4, 2, grid=(1,), warmup=False)
    assert seen == [(0, (4, 3), {"num_warps": 2}), (21, (4, 2), {})]


def test_a_knob_is_its_variable(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    with triton.knobs.language.scope():
        assert triton.knobs.language.fp32_default == "ieee"
        triton.knobs.language.fp32_default, triton.knobs.language.default_fp_fusion = None, False
        assert (triton.knobs.language.fp32_default, triton.knobs.language.default_fp_fusion) == (None, False)
    assert (triton.knobs.language.fp32_default, triton.knobs.language.default_fp_fusion) == ("ieee", True)


def test_an_array_as_a_type_of_another_width(backend):
    out = np.zeros(2, np.int32)
    fill[(1,)](triton.reinterpret(triton.reinterpret(out, np.int8), tl.int16), 4, 3)
    assert out.view(np.int16).tolist() == [7, 7, 7, 0]


@pytest.mark.parametrize("where", ["interp", "sim"])
@pytest.mark.parametrize("more", [{}, {"shape": (4,), "stride": lambda: (1,)}])
def test_an_object_with_an_address(out, monkeypatch, where, more):
    monkeypatch.setenv("TILEC_BACKEND", where)
    fill[(1,)](SimpleNamespace(data_ptr=lambda: out.ctypes.data, dtype=tl.int32, **more), 4, 3)
    assert out.tolist() == [7, 7, 7, 0]


def test_a_subclass_of_the_autotuner_times_configs_itself(backend, out):
    class Searching(triton.runtime.autotuner.Autotuner):
        def run(self, *args, **keywords):
            self.times = [self._bench(*args, config=config, **keywords) for config in self.configs]
            best = self.configs[self.times.index(min(self.times))]
            return self.fn.run(*args, **keywords, **best.all_kwargs())

    @triton.jit
    def increment(out, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK <= 4)
        tl.atomic_add(out + tl.arange(0, BLOCK), 1)

    searching = Searching(increment, increment.arg_names, [triton.Config({"BLOCK": n}) for n in (8, 4)], [])
    searching[(1,)](out)
    assert out.tolist() == [1] * 4 and np.isfinite(searching.times).tolist() == [[False] * 3, [True] * 3]


def test_inner_modules_have_the_names_that_they_import():
    runtime = triton.runtime
    assert runtime.autotuner.JITFunction is triton.JITFunction and runtime.jit.driver is runtime.driver
    assert runtime.errors.TritonError is triton.compiler.errors.TritonError is triton.TritonError


def test_an_autotuner_takes_what_triton_lets_pass(out):
    with pytest.warns(UserWarning, match="'topk' is ignored"):
        untuned = triton.autotune(None, None, prune_configs_by={"topk": 1})(fill)
    untuned[(1,)](out, 4, 3)
    untuned.post_hook({}, exception=None)
    assert out.tolist() == [7, 7, 7, 0]


def test_rarer_knobs_are_the_real_ones(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_ENABLE_ASAN", "1")
    triton.knobs.refresh_knobs()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.enable_asan = False
        assert not triton.knobs.compilation.enable_asan
    assert triton.knobs.compilation.enable_asan and not hasattr(triton.knobs.nvidia, "ptxas")


def test_a_program_may_raise_out_of_resources_as_triton_spells_it():
    errors = triton.OutOfResources(9, 4, "rows"), triton.OutOfResources(required=9, limit=4, name="rows")
    assert set(map(str, errors)) == {"out of rows: 9 are needed, and the limit is 4"}
    assert {(error.required, error.limit, error.name) for error in errors} == {(9, 4, "rows")}


def test_options_that_only_repeat_tritons_defaults(out):
    kernel = triton.jit(fn=fill.fn)
    kernel[(1,)](out, 4, 3, warp_size=32, ir_override=None, max_num_imprecise_acc_default=0)
    assert out.tolist() == [7, 7, 7, 0]
    with pytest.raises(triton.TritonError, match="warp_size can only be 32 in tilec, not 64"):
        kernel[(1,)](out, 4, 3, warp_size=64)
