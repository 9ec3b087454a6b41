"""Computes a recipe with ATen: the rival in timing, the check on a new kernel, and the fallback if one fails."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.inductor.pointwise import operand_types
from tilec.inductor.recipe import Recipe
from tilec.inductor.shapes import axes_of_input, shape_of


def aten_call(recipe: Recipe, tensors: Sequence[Any]) -> Callable[[], Any]:
    def decoded(value: dict[str, Any]) -> Any:
        if value.keys() == {"tensor"}:
            return tensors[value["tensor"]]
        return getattr(torch, value["dtype"]) if value.keys() == {"dtype"} else value

    name, overload = recipe.aten.operator.split(".")
    operator = getattr(getattr(torch.ops.aten, name), overload)
    return functools.partial(operator, **json.loads(recipe.aten.arguments, object_hook=decoded))


def evaluate(recipe: Recipe, tensors: Sequence[Any], rows: slice = slice(None)) -> list[Any]:
    """Computes these rows of each output."""
    shape, result = shape_of(recipe.product, tensors), aten_call(recipe, tensors)()

    @functools.cache
    def value_of(index: int) -> Any:
        step = recipe.steps[index]
        if index == recipe.aten.result:
            return result[..., rows, :]
        if step.operation == "input":
            spec = recipe.inputs[step.operands[0]]
            axes = [axis for group in axes_of_input(spec, tensors[spec.tensor], shape) for axis in zip(*group)]
            spread = tensors[spec.tensor].as_strided([extent for extent, _ in axes], [stride for _, stride in axes])
            return spread.reshape(shape)[..., rows, :]
        if step.operation == "constant":
            value = torch.full((), float(step.constant), dtype=torch.float64, device=result.device).float()
        else:
            kinds = operand_types(step.operation, len(step.operands))
            operands = [value_of(at).to(getattr(torch, kind)) for at, kind in zip(step.operands, kinds)]
            value = getattr(torch, step.operation)(*operands)
        return value.to(getattr(torch, step.dtype))

    outputs = [value_of(step).clone(memory_format=torch.contiguous_format) for step in recipe.outputs]
    value_of.cache_clear()  # It refers to itself, so only the collector would free its tensors.
    return outputs
