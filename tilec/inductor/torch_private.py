"""Every private name of PyTorch that the backend uses. They hold from 2.11 to 2.13."""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import register_backend
from torch._dynamo.comptime import comptime
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch._inductor import config, custom_graph_pass
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.lowering import register_lowering
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, CompileResult
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["CustomGraphPass", "comptime", "register_backend"]

InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)
"""A pass that is also told whether its graph is for inference, in the versions that have such passes."""

FIRST_UNTESTED = 2, 14
PASS_OPTION = "post_grad_custom_post_pass"
SCALED_MM, SCALED_MM_V2 = torch.ops.aten._scaled_mm, torch.ops.aten._scaled_mm_v2
GROUPED_MM, SCALED_GROUPED_MM = torch.ops.aten._grouped_mm, torch.ops.aten._scaled_grouped_mm
OTHER_GEMMS = ("_int_mm", "_weight_int4pack_mm", "_weight_int8pack_mm", "_scaled_grouped_mm_v2", "mm_plus_mm")


def inductor(mode: str | None, options: Mapping[str, Any]) -> Any:
    """The compiler that `backend="inductor"` stands for. It checks the mode and the options."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


def free_cuda_graphs() -> None:
    reset_cudagraph_trees()


def setting(options: Mapping[str, Any], name: str) -> Any:
    """One of Inductor's, as `options` leave it."""
    return options.get(name, getattr(config, name))


def cached_counters() -> Counter[str]:
    """What a compilation adds to these is saved with its graph, and is added again when that comes from the cache."""
    found: Counter[str] = counters["inductor"]
    return found


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Runs operators plainly, from within a compilation."""
    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def are_equal(x: Any, y: Any) -> bool:
    """Whether two sizes are equal for all inputs. It adds no guard."""
    return bool(statically_known_true(x == y))


def example_of(size: Any) -> int | None:
    """A size's value in the call that is being compiled. None if it depends on data."""
    example: int | None = size if isinstance(size, int) else size.node.hint
    return example


def emit_no_code_for(operator: Any) -> None:
    """It stays in a graph through all of Inductor's passes, although it has no result, and then vanishes."""
    torch.fx.node.has_side_effect(operator)
    register_lowering(operator, type_promotion_kind=None)(lambda *arguments: None)


def after_each_call(operator: Any, act: Callable[[Any], None]) -> None:
    """Gives `act` each node of an operator that writes, before Inductor decides what it may write in place."""
    pattern = CallFunctionVarArgs(torch.ops.higher_order.auto_functionalized_v2)
    register_graph_pattern(pattern, lambda match: match.nodes[0].args[0] is operator, pass_dict=pass_patterns[-1])(
        lambda match, *_, **__: act(match.nodes[0])
    )


def base_of(tensor: Any) -> Any:
    """What functionalization takes a tensor to be a view of, which may be itself."""
    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def share_storage(x: Any, y: Any) -> bool:
    return bool(torch._C._is_alias_of(x, y))


def schema_of(operator: Any) -> Any:
    """None for what is not an operator of the dispatcher."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def keep_strides(call: Any, arguments: tuple[Any, ...]) -> None:
    """Inductor gives a node the strides of these fake arguments. Without them, it gives whatever suits it."""
    call.meta["eager_input_vals"] = arguments, {}


def never_trace(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, but in place, and at no cost outside a compiled model."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def traced_object(context: Any, name: str) -> Any:
    """The object behind a local variable of the function that called `comptime`."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return variable.realize().value


class GeneratedKernel:
    """One config of a Triton kernel that Inductor wrote."""

    compile_plainly = staticmethod(CachingAutotuner._precompile_config)

    def __init__(self, tuner: Any, config: Any) -> None:
        self.tuner, self.config = tuner, config
        self.name, self.mode = tuner.inductor_meta.get("kernel_name", tuner.fn.__name__), tuner.inductor_meta["tilec"]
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
        """A tuner that comes from a worker has lost its Python function."""
        if self.tuner.fn.fn is None:
            self.tuner.fn = self.tuner._reload_kernel().fn
        return self.tuner.fn

    def compile_with_triton(self) -> Any:
        assert self.function
        return self.compile_plainly(self.tuner, self.config)

    def launcher(self, run: Callable[..., Any]) -> Any:
        """Takes what Inductor passes, and gives `run` the grid, the stream and a value for each parameter."""
        result, function = CompileResult(None, self.config, self._meta, self.tuner.inductor_meta), self.function
        passed, taken, _ = result._get_arg_lists(function.arg_names, function.constexprs)
        scope = {"runner": run, "math": math, "torch": torch, "triton": sys.modules["triton"]}
        return result._gen_launcher_code(scope, taken, ["(grid_0, grid_1, grid_2)", "stream", *passed])

    def milliseconds(self, launcher: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> float:
        """On copies of the arguments that the kernel updates."""
        return float(self.tuner.bench(launcher, *arguments, **keywords))

    @property
    def chosen(self) -> Any:
        """The launcher that Inductor has settled on, if it has."""
        return self.tuner.launchers[0] if len(self.tuner.launchers) == 1 else None


def take_generated_kernels(mark: Callable[[], Mapping[str, Any]], compile: Callable[[GeneratedKernel], Any]) -> None:
    """What `mark` gives is written into each kernel's text. Those that have "tilec" there go to `compile`."""
    describe = TritonKernel.inductor_meta_common.__func__

    def precompile(tuner: Any, config: Any) -> Any:
        if "tilec" in tuner.inductor_meta:
            return compile(GeneratedKernel(tuner, config))
        return GeneratedKernel.compile_plainly(tuner, config)

    TritonKernel.inductor_meta_common = classmethod(lambda kind: describe(kind) | dict(mark()))
    CachingAutotuner._precompile_config = precompile
