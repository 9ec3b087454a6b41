"""How an op becomes an operator, and what the families of operators share."""

import inspect
from typing import Any

import torch

from tilec import LaunchError
from tilec.ops.dispatch import Op, through_torch

operators = torch.ops.tilec
_library = torch.library.Library("tilec", "FRAGMENT")
plain = inspect.unwrap


def define(schema: str, run: Op, fake: Op, backward: Op | None = None, saves_output: bool = False) -> None:
    """`backward` takes the gradients, the inputs and the outputs. With none, asking for a gradient raises."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilec::{name}", fake, lib=_library)
    if "!" in schema:
        return

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = *inputs, *((output if isinstance(output, tuple) else (output,)) if saves_output else ())
        ctx.others = [None if isinstance(each, torch.Tensor) else each for each in kept]
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in kept))

    def differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        needed = ctx.needs_input_grad
        found = backward(needed, gradients, *saved) if backward else refused(name, needed, gradients, saved)
        return (*found, *[None] * len(needed))[: len(needed)]

    torch.library.register_autograd(f"tilec::{name}", differentiate, setup_context=save, lib=_library)


def refused(name: str, needed: Any, gradients: Any, inputs: Any) -> list[Any]:
    """An operator raises, and not this, so that a graph which never runs its backward pass still compiles."""
    return [operators.no_gradient(gradients[-1], x, name) if wanted else None for wanted, x in zip(needed, inputs)]


def _raise_for_gradient(gradient: Any, x: Any, name: str) -> Any:
    raise LaunchError(f"tilec.ops has no gradient for {name}; run it under torch.no_grad(), or detach its inputs")


def like(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


def dense(*tensors: Any) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def autocast(*tensors: Any) -> list[Any]:
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [x.to(torch.get_autocast_dtype(kind)) if _is_castable(x) else x for x in tensors]


def _is_castable(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16, torch.float32)


def route(function: Op) -> Op:
    """Takes the op of the same name when PyTorch must see a call."""

    def checked(*args: Any, **keywords: Any) -> Any:
        for name, value in (*zip(names, args), *keywords.items()):
            if type(value).__name__ in ("ndarray", "DeviceArray"):
                raise LaunchError(f"the arrays must be of one kind, but '{name}' is not a PyTorch tensor")
        return function(*args, **keywords)

    names = list(inspect.signature(function).parameters)
    through_torch[function.__name__] = checked
    return function


def into(out: Any, result: Any) -> Any:
    if out is not None and out.shape != result.shape:
        raise LaunchError(f"'out' must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
    return result if out is None else out.copy_(result)


define("no_gradient(Tensor gradient, Tensor like, str name) -> Tensor", _raise_for_gradient, lambda _, x, name: like(x))
