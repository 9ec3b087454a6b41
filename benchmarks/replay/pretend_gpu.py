"""Lets a PyTorch program that was written for a GPU reach its launches on a machine with none, at its real sizes.

PyTorch and Triton describe an H100. Tensors asked for on it are made on the CPU, and large ones are never computed or
touched, so they take neither time nor memory. Small ones, such as lengths and indices, get their true values.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

LARGE_ELEMENTS = 1 << 20
_NAME, _MULTIPROCESSORS, _SHARED_BYTES, _REGISTERS = "NVIDIA H100 80GB HBM3", 132, 232_448, 65_536


def pretend_gpu() -> contextlib.ExitStack:
    """The description of the GPU stays for the life of the process."""
    properties = SimpleNamespace(name=_NAME, major=9, minor=0, multi_processor_count=_MULTIPROCESSORS, warp_size=32)
    vars(properties).update(total_memory=80 << 30, shared_memory_per_block_optin=_SHARED_BYTES)
    of_torch = {
        "current_device": 0,
        "device_count": 1,
        "get_device_capability": (9, 0),
        "get_device_name": _NAME,
        "get_device_properties": properties,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "synchronize": None,
    }
    vars(torch.cuda).update(_answering(of_torch), device=contextlib.nullcontext)
    torch.Tensor.is_cuda = property(lambda tensor: True)
    limits = {"multiprocessor_count": _MULTIPROCESSORS, "max_shared_mem": _SHARED_BYTES, "max_num_regs": _REGISTERS}
    of_triton = {
        "get_active_torch_device": torch.device("cpu"),
        "get_current_device": 0,
        "get_current_stream": 0,
        "get_current_target": GPUTarget("cuda", 90, 32),
    }
    utilities = SimpleNamespace(**_answering({"get_device_properties": limits | {"warpSize": 32}}))
    triton.runtime.driver.set_active(SimpleNamespace(**_answering(of_triton), utils=utilities))
    modes = contextlib.ExitStack()
    modes.enter_context(_OnTheCpu())
    modes.enter_context(_SkipLargeTensors())
    return modes


def _answering(answers: dict[str, Any]) -> dict[str, Any]:
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(item: Any) -> Any:
            return "cpu" if isinstance(item, str | torch.device) and str(item).startswith("cuda") else item

        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(moved, args), **{name: moved(item) for name, item in (kwargs or {}).items()})


class _SkipLargeTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            written = kwargs.get("out", args[0])
            return written if isinstance(written, torch.Tensor) and _is_large(written) else operator(*args, **kwargs)
        with contextlib.suppress(RuntimeError):  # The shape of the result depends on the data.
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _like_on("meta"), (args, kwargs))
            results = operator(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            if "empty" in operator.__name__ or any(map(_is_large, tree_leaves((args, kwargs, results)))):
                return tree_map_only(torch.Tensor, _blank, results)
        return operator(*args, **kwargs)


def _is_large(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() > LARGE_ELEMENTS


def _like_on(device: str) -> Any:
    return lambda tensor: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _blank(described: torch.Tensor) -> torch.Tensor:
    """A small one is zeroed, since the program may use as an index what a kernel would have written there."""
    tensor = _like_on("cpu")(described)
    if not _is_large(tensor):
        tensor.untyped_storage().fill_(0)
    return tensor
