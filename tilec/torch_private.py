"""Every private name of PyTorch that tilec uses. They hold from 2.11 to 2.13.

Each is imported when it is needed, so that the runtime can import this file without importing PyTorch.
"""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from tilec import import_hooks

FIRST_UNTESTED = 2, 14
PASS_OPTION = "post_grad_custom_post_pass"
OTHER_GEMMS = ("_int_mm", "_weight_int4pack_mm", "_weight_int8pack_mm", "_scaled_grouped_mm_v2", "mm_plus_mm")

_OBJECTS = {
    "CachingAutotuner": "torch._inductor.runtime.triton_heuristics:CachingAutotuner",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "InferenceAwarePass": "torch._inductor.custom_graph_pass:CustomInferenceAwareGraphPass",
    "comptime": "torch._dynamo.comptime:comptime",
    "register_backend": "torch._dynamo:register_backend",
    "SCALED_MM": "torch:ops.aten._scaled_mm",
    "SCALED_MM_V2": "torch:ops.aten._scaled_mm_v2",
    "GROUPED_MM": "torch:ops.aten._grouped_mm",
    "SCALED_GROUPED_MM": "torch:ops.aten._scaled_grouped_mm",
}


def __getattr__(name: str) -> Any:
    if name not in _OBJECTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "InferenceAwarePass":  # Only later versions tell a pass whether its graph is for inference.
        with contextlib.suppress(AttributeError):
            return resolve_name(_OBJECTS[name])
        name = "CustomGraphPass"
    return resolve_name(_OBJECTS[name])


def is_tracing() -> bool:
    """Whether PyTorch has a dispatch mode on, as it does when it traces."""
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._len_torch_dispatch_stack() > 0


def stream_getter() -> Callable[[int], int]:
    """Gives a device's current stream. The public `current_stream()` builds an object, and takes far longer."""
    return getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", _public_stream)


def _public_stream(device: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def break_graph_at(function: Callable[..., Any]) -> None:
    """Dynamo does not follow a call of it."""
    vars(function)["_torchdynamo_disable"] = True


def trace_instead(function: Callable[..., Any], substitute: Callable[..., Any]) -> None:
    vars(function)["_torchdynamo_inline"] = substitute


def let_through_wrap_triton(kind: type) -> None:
    """Makes `wrap_triton` give such kernels back. Its code is replaced, since a program may hold the function."""

    def wrap_triton(triton_kernel: Any, /) -> Any:
        return globals()["_wrap_with_tilec"](triton_kernel)

    def replace(module: Any) -> None:
        function = module.wrap_triton
        original = type(function)(function.__code__, vars(module), function.__name__)
        module._wrap_with_tilec = lambda kernel: kernel if isinstance(kernel, kind) else original(kernel)
        function.__code__ = wrap_triton.__code__

    import_hooks.when_imported("torch._library.triton", replace)


def inductor(mode: str | None, options: Mapping[str, Any]) -> Any:
    """The compiler that `backend="inductor"` stands for. It checks the mode and the options."""
    import torch

    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


def free_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def setting(options: Mapping[str, Any], name: str) -> Any:
    """One of Inductor's, as `options` leave it."""
    from torch._inductor import config

    return options.get(name, getattr(config, name))


def cached_counters() -> Counter[str]:
    """What a compilation adds to these is saved with its graph, and is added again when that comes from the cache."""
    from torch._dynamo.utils import counters

    found: Counter[str] = counters["inductor"]
    return found


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Runs operators plainly, from within a compilation."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def are_equal(x: Any, y: Any) -> bool:
    """Whether two sizes are equal for all inputs. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(x == y))


def example_of(size: Any) -> int | None:
    """A size's value in the call that is being compiled. None if it depends on data."""
    example: int | None = size if isinstance(size, int) else size.node.hint
    return example


def emit_no_code_for(operator: Any) -> None:
    """It stays in a graph through all of Inductor's passes, although it has no result, and then vanishes."""
    import torch
    from torch._inductor.lowering import register_lowering

    torch.fx.node.has_side_effect(operator)
    register_lowering(operator, type_promotion_kind=None)(lambda *arguments: None)


def after_each_call(operator: Any, act: Callable[[Any], None]) -> None:
    """Gives `act` each node of an operator that writes, before Inductor decides what it may write in place."""
    import torch
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    pattern = CallFunctionVarArgs(torch.ops.higher_order.auto_functionalized_v2)
    register_graph_pattern(pattern, lambda match: match.nodes[0].args[0] is operator, pass_dict=pass_patterns[-1])(
        lambda match, *_, **__: act(match.nodes[0])
    )


def base_of(tensor: Any) -> Any:
    """What functionalization takes a tensor to be a view of, which may be itself."""
    import torch

    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def share_storage(x: Any, y: Any) -> bool:
    import torch

    return bool(torch._C._is_alias_of(x, y))


def schema_of(operator: Any) -> Any:
    """None for what is not an operator of the dispatcher."""
    import torch

    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def keep_strides(call: Any, arguments: tuple[Any, ...]) -> None:
    """Inductor gives a node the strides of these fake arguments. Without them, it gives whatever suits it."""
    call.meta["eager_input_vals"] = arguments, {}


def never_trace(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, but in place, and at no cost outside a compiled model."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    break_graph_at(function)
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def traced_object(context: Any, name: str) -> Any:
    """The object behind a local variable of the function that called `comptime`."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return variable.realize().value


def _function_of(tuner: Any) -> Any:
    """A tuner that comes from a worker or a cache has lost its Python function."""
    if tuner.fn.fn is None:
        tuner.fn = tuner._reload_kernel().fn
    return tuner.fn


def settle(tuner: Any, arguments: Sequence[Any]) -> None:
    """Makes one of Inductor's tuners choose its config, as its first call would. It puts back what the trials write."""
    if not tuner.launchers:
        tuner.precompile()
    if len(tuner.launchers) > 1:
        tuner.autotune_to_one_config(*arguments)


def settled_kernel(tuner: Any) -> tuple[Any, Any]:
    """Triton's function, and the config."""
    return _function_of(tuner), tuner.launchers[0].config


def stand_for(wrapper: Any, launcher: Any) -> None:
    """Gives it the attributes of one of Inductor's launchers, but has Inductor call it as a plain function."""
    vars(wrapper).update(vars(launcher), _is_static=False)


def name_of(tuner: Any) -> str:
    return str(tuner.inductor_meta.get("kernel_name", tuner.fn.__name__))


def generated_launch(tuner: Any, config: Any, arguments: Sequence[Any]) -> tuple[dict[str, Any], Sequence[int]]:
    """The keywords and the grid. Inductor passes no config, may leave out constants, and may add the grid's sizes."""
    from torch._inductor.runtime.triton_heuristics import GridExpr

    parameters, for_grid = tuner.fn.arg_names, tuner.inductor_meta.get("extra_launcher_args", [])
    known = dict(config.kwargs)
    if sum(name not in known for name in parameters) + len(for_grid) > len(arguments):
        known = tuner.triton_meta["constants"] | known
    passed = [name for name in parameters if name not in known] + for_grid
    values = known | dict(zip(passed, arguments, strict=True))
    grid = GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(dict(values))
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return {name: values[name] for name in parameters} | options, grid


class GeneratedKernel:
    """One config of a Triton kernel that Inductor wrote."""

    def __init__(self, tuner: Any, config: Any) -> None:
        self.tuner, self.config = tuner, config
        self.name, self.mode = name_of(tuner), tuner.inductor_meta["tilec"]
        self.is_first_choice = tuner.configs is not None
        """Whether it is among the configs that Inductor starts from."""
        self.keeps_cubin = bool(tuner.inductor_meta.get("store_cubin"))
        self._meta = meta = tuner._create_compile_meta(config)
        self.arch = meta["cc"] if meta["device_type"] != "cpu" else None
        self.options = tuner._create_compile_options(config, meta)
        self.constants = meta["constants"]
        names = tuner.fn.arg_names
        self.types = {name: "constexpr" if name in self.constants else meta["signature"][name] for name in names}
        self.aligned = {names[at[0]] for at, facts in meta["configs"][0].items() if ["tt.divisibility", 16] in facts}

    @property
    def function(self) -> Any:
        return _function_of(self.tuner)

    def compile_with_triton(self) -> Any:
        assert self.function
        return self.tuner._precompile_without_tilec(self.config)

    def launcher(self, run: Callable[..., Any]) -> Any:
        """Takes what Inductor passes, and gives `run` the grid, the stream and a value for each parameter."""
        import torch
        from torch._inductor.runtime.triton_heuristics import CompileResult

        result, function = CompileResult(None, self.config, self._meta, self.tuner.inductor_meta), self.function
        passed, taken, _ = result._get_arg_lists(function.arg_names, function.constexprs)
        scope = {"runner": run, "math": math, "torch": torch, "triton": sys.modules["triton"]}
        return result._gen_launcher_code(scope, taken, ["(grid_0, grid_1, grid_2)", "stream", *passed])

    @contextlib.contextmanager
    def rehearsal(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Iterator[Callable[[], tuple[list[Any], dict[str, Any]]]]:
        """Gives what makes the arguments for one more run. Those that the kernel updates are copied, or put back."""
        tuner, saved = self.tuner, self.tuner.copy_args_to_cpu_if_needed(*arguments, **keywords)

        def fresh() -> tuple[list[Any], dict[str, Any]]:
            tuner.restore_args_from_cpu(saved)
            tuner.reset_to_zero_args(*arguments, **keywords)
            return tuple(tuner.maybe_clone_args(saved, *arguments, **keywords))

        try:
            yield fresh
        finally:
            tuner.restore_args_from_cpu(saved)

    @property
    def chosen(self) -> Any:
        """The launcher that Inductor has settled on, if it has."""
        return self.tuner.launchers[0] if len(self.tuner.launchers) == 1 else None


def take_generated_kernels(mark: Callable[[], Mapping[str, Any]], compile: Callable[[GeneratedKernel], Any]) -> None:
    """What `mark` gives is written into each kernel's text. Those that have "tilec" there go to `compile`.

    Their launchers time themselves, with `milliseconds(arguments, keywords)`.
    """
    from torch._inductor.codegen.triton import TritonKernel
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    describe, precompile_given = TritonKernel.inductor_meta_common.__func__, CachingAutotuner.precompile

    def precompile(tuner: Any, config: Any) -> Any:
        if "tilec" in tuner.inductor_meta:
            return compile(GeneratedKernel(tuner, config))
        return tuner._precompile_without_tilec(config)

    def precompile_all(tuner: Any, warm_cache_only: bool = False, **keywords: Any) -> None:
        precompile_given(tuner, warm_cache_only, **keywords)
        if warm_cache_only and "tilec" in tuner.inductor_meta:
            # Inductor adds configs by their registers, one at a time in the parent. Ours are known without a GPU.
            tuner._make_launchers = lambda: None
            tuner._dynamic_scale_rblock()
            del tuner._make_launchers

    def bench(tuner: Any, launcher: Any, *arguments: Any, with_profiler: bool = False, **keywords: Any) -> Any:
        if "tilec" in tuner.inductor_meta and tuner.device_props.type == "cuda" and not with_profiler:
            with contextlib.suppress(RuntimeError):  # Inductor knows which errors only rule out the config.
                return launcher.milliseconds(arguments, keywords)
        return bench_given(tuner, launcher, *arguments, with_profiler=with_profiler, **keywords)

    bench_given, CachingAutotuner.bench = CachingAutotuner.bench, bench
    CachingAutotuner.precompile = precompile_all
    TritonKernel.inductor_meta_common = classmethod(lambda kind: describe(kind) | dict(mark()))
    CachingAutotuner._precompile_without_tilec = CachingAutotuner._precompile_config
    CachingAutotuner._precompile_config = precompile
