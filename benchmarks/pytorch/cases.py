"""The cases by name. One whose name ends in "-training" also finds gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.pytorch import models, whole_models


class Case(NamedTuple):
    builder: Callable[[bool], whole_models.Built]
    trains: bool

    def build(self, device: str) -> whole_models.Built:
        """In bf16, and tiny on the CPU. Every process gets the same values."""
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = self.builder(device == "cpu")
        return model.bfloat16().train(self.trains), self.converted(inputs, torch.bfloat16)

    def converted(self, inputs: list[Any], dtype: Any) -> list[Any]:
        """Beside tokens, the other inputs are constants."""
        learns = self.trains and inputs[0].is_floating_point()
        return [each.detach().to(dtype).requires_grad_(learns) if each.is_floating_point() else each for each in inputs]

    def stepper(self, run: Callable[..., Any], model: nn.Module, inputs: list[Any]) -> Callable[[], list[Any]]:
        """A step gives the output, or else the gradients of the inputs and the weights."""
        if not self.trains:
            return torch.no_grad()(lambda: [run(*inputs)])
        leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
        return lambda: list(
            torch.autograd.grad(result := run(*inputs), leaves, _slope(result.shape, result.dtype, result.device))
        )


@functools.cache
def _slope(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(1), device=device).bfloat16().to(dtype)


def case_named(name: str) -> Case:
    stem = name.removesuffix("-training")
    if stem.startswith("layer-"):
        return Case(
            functools.partial(models.build, models.DecoderLayer, int(stem.removeprefix("layer-"))), stem != name
        )
    parts = {"mlp": models.Mlp, "linear-gelu": models.LinearGelu}
    builder = functools.partial(models.build, parts[stem], 4096) if stem in parts else whole_models.BUILDERS[stem]
    return Case(builder, stem != name)
