"""What Dynamo traces in place of `kernel[grid](...)`, so that a user's kernel breaks no graph.

Dynamo follows this file's Python, the grid function and any heuristics. It records one call of `launch_operator.add`.
"""

import functools
import os
from typing import Any

import numpy as np
import torch

from tilec.dtypes import DType
from tilec.errors import LaunchError
from tilec.inductor import launch_operator
from tilec.inductor.launch_operator import DESCRIPTOR, HELD, TUPLE, VALUE
from tilec.language.constants import constexpr
from tilec.language.function import TileFunction
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.jit import JITFunction
from tilec.runtime.launch import generated
from tilec.runtime.launch.launchable import Launchable
from tilec.runtime.wrappers import Heuristics
from tilec.torch_private import comptime, never_trace, traced_object
from tilec.tuning.autotune import Autotuner

_RUN = os.urandom(8).hex()


def install() -> None:
    # Dynamo would follow these into the launcher, and give it the addresses of tensors that it then frees.
    for launch in (JITFunction.run, JITFunction.warmup, Autotuner.run, Heuristics.run, Launchable._launch_any_form):
        never_trace(launch)
    generated.watch(never_trace)


def on_grid(self: Any, grid: Any) -> Any:
    return functools.partial(_launch, self, grid)


def _launch(kernel: Any, grid: Any, /, *args: Any, **keywords: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() or not _is_traceable(kernel) or not _has_plain(args, keywords):
        return _launch_outside_the_graph(kernel, grid, args, keywords)
    return _add(kernel, grid, args, keywords)


def record(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """For a launch on fake tensors that Dynamo does not see, as in a `triton_op` or under `torch.export`."""
    if not _is_traceable(kernel) or not _has_plain(args, keywords):
        raise LaunchError(
            f"PyTorch cannot trace this launch of {kernel.__name__}: it has a stream, a hook, pruning, a subclass of a "
            "wrapper, or an argument that no graph can hold. Put it in a torch.library.custom_op"
        )
    _add(kernel, grid, args, keywords)


def _add(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    variants = []
    for config, added in _completions(kernel, args, keywords):
        extents = grid(_by_name(kernel, args, keywords, added)) if callable(grid) else grid
        variants.append((config, tuple(extents), _packed_keywords(added)))
    launch_operator.add(_process(), _handle_of(kernel), _packed(args), _packed_keywords(keywords), variants)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _launch_outside_the_graph(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kernel[grid](*_with_scalars(args), **{name: _with_scalars(value) for name, value in keywords.items()})


def _with_scalars(value: Any) -> Any:
    """Dynamo turns NumPy's scalars into arrays of no axes, which a kernel would take for pointers."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_with_scalars, value))
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _process() -> str:
    return f"{_RUN} {os.getpid()}"


def _is_traceable(kernel: Any) -> bool:
    """A subclass may launch in any way, and a kernel from a file has no source to find its writes in."""
    if type(kernel) is Autotuner and kernel.early_config_prune is not None:
        return False  # It may make configs that have no grid here.
    if type(kernel) is Autotuner and any(config.pre_hook is not None for config in kernel.configs):
        return False  # It may write to any argument, or set the block shapes that the kernel needs to compile.
    return _is_traceable(kernel.fn) if type(kernel) in (Autotuner, Heuristics) else isinstance(kernel, JITFunction)


def _has_plain(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    return "stream" not in keywords and all(_is_plain(value) for value in (*args, *keywords.values()))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_plain(item) for item in value)
    if isinstance(value, TensorDescriptor):
        return isinstance(value.base, torch.Tensor)
    numbers = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
    return value is None or isinstance(value, (torch.Tensor, *numbers, str, DType, TileFunction, constexpr))


def _completions(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """For each way in which the wrappers may launch: the configs' places, and the keywords that they add."""
    if isinstance(kernel, JITFunction):
        return [((), {})]
    found = []
    if isinstance(kernel, Autotuner):
        choices = [((place,), config.all_kwargs()) for place, config in enumerate(kernel.configs)]
    else:
        computed: dict[str, Any] = {}
        for name, compute in kernel.values.items():
            computed[name] = compute({**dict(zip(kernel.arg_names, args)), **keywords, **computed})
        choices = [((), computed)]  # type: ignore[list-item]
    for places, added in choices:
        for inner_places, inner_added in _completions(kernel.fn, args, {**keywords, **added}):
            found.append((places + inner_places, {**added, **inner_added}))
    return found


def _by_name(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    function = kernel.fn if isinstance(kernel, JITFunction) else kernel.base_fn
    defaults = dict(zip(reversed(kernel.arg_names), reversed(function.__defaults__ or ())))
    return {**defaults, **dict(zip(kernel.arg_names, args)), **keywords, **added}


def _packed(value: Any) -> tuple[Any, ...]:
    """An argument as tagged lists of plain values, which a graph can hold."""
    if isinstance(value, tuple):
        return TUPLE, [_packed(item) for item in value]
    if isinstance(value, TensorDescriptor):
        parts = value.base, tuple(value.shape), tuple(value.strides), tuple(value.block_shape), value.padding
        return DESCRIPTOR, [_packed(part) for part in parts]
    if isinstance(value, (DType, TileFunction, constexpr)):
        return HELD, _handle_of(value)
    return VALUE, value


def _packed_keywords(keywords: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, _packed(value)) for name, value in keywords.items()]


def _handle_of(value: Any) -> int:
    if torch.compiler.is_dynamo_compiling():
        comptime(lambda context: launch_operator.hold(traced_object(context, "value")))
    else:
        launch_operator.hold(value)
    return id(value)  # Calling id() makes Dynamo guard on the object's identity.
