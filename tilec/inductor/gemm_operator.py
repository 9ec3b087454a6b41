"""`torch.ops.tilec.gemm`, which compiled graphs call."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tilec.errors import Error, KernelFault
from tilec.inductor import reference
from tilec.inductor.plan import Plan
from tilec.inductor.recipe import decode
from tilec.inductor.reporting import Entry, record_fallback
from tilec.inductor.schedules import suited
from tilec.inductor.shapes import shape_of
from tilec.runtime.launch.memo import remember
from tilec.runtime.machine import machine_for

# `torch.library.custom_op` would add a layer of Python to every call, for checks and gradients that are not needed.
library = torch.library.Library("tilec", "FRAGMENT")
library.define("gemm(Tensor[] tensors, str recipe) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
gemm = torch.ops.tilec.gemm.default

_decode = functools.lru_cache(4096)(decode)
_plans: dict[Hashable, Callable[[Sequence[Any]], list[Any]]] = {}


def _run(tensors: Sequence[Any], text: str) -> list[Any]:
    key = text, *[(tensor.shape, tensor.stride()) for tensor in tensors]
    try:
        return (_plans.get(key) or remember(_plans, key, _plan(tensors, text)))(tensors)
    except KernelFault:
        raise  # CUDA is lost to the process, so there is nothing to fall back on.
    except Error as error:
        # A new size or alignment compiles a new variant, long after the graph could have been left to Inductor.
        recipe = _decode(text)[0]
        name = f"{recipe.aten.operator.partition('.')[0]} {'×'.join(map(str, shape_of(recipe.product, tensors)))}"
        record_fallback(Entry, name, error)
        return remember(_plans, key, functools.partial(reference.evaluate, recipe))(tensors)


def _plan(tensors: Sequence[Any], text: str) -> Plan:
    recipe, schedule, is_dynamic = _decode(text)
    if is_dynamic:
        schedule = suited(schedule, recipe.product, tensors, machine_for(tensors[0].device.index))
    return Plan(recipe, schedule, tensors)


def _results_like(tensors: Sequence[Any], text: str) -> list[Any]:
    recipe = _decode(text)[0]
    shape = shape_of(recipe.product, tensors)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, recipe.steps[step].dtype)) for step in recipe.outputs]


library.impl("gemm", _run, "CompositeExplicitAutograd")
torch.library.register_fake(gemm, _results_like, lib=library)
