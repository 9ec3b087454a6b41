"""Finds SiLU and GELU, which reach the graph in pieces, by their values and not by their spelling.

Only analytic operators are followed. A function made of those has no kink to hide between the points that are tried.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tilec.inductor.pointwise import HALVES, Apply, leaves_of, term_of, type_name
from tilec.superopt.arithmetics import ACTIVATIONS
from tilec.torch_private import are_equal

_ANALYTIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(np, name) for name in ("exp", "tanh", "reciprocal")},
    "div": np.divide,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_MAGNITUDES = np.concatenate([np.linspace(0.1, 8, 16), np.geomspace(1e-30, 1e38, 32)])
_POINTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_TOLERANCE = 2.0**-24
"""Of the argument's size: the rounding of fp32."""
_MOST_NODES = 10


def activation_at(node: Any) -> Apply | None:
    """The node as an activation of an earlier one, if it is that."""
    terms: dict[Any, Any] = {}
    waiting = {node}
    while waiting and len(terms) < _MOST_NODES:
        waiting.remove(latest := max(waiting))
        if not _is_analytic(term := term_of(latest), node):
            break
        terms[latest] = term
        waiting.update(leaf for leaf in leaves_of(term) if isinstance(leaf, torch.fx.Node))
        if len(waiting) == 1 and len(terms) > 1 and (name := _name_of(node, terms)):
            return Apply(name, tuple(waiting))
    return None


def _is_analytic(term: Any, result: Any) -> bool:
    if isinstance(term, Apply):
        return term.operation in _ANALYTIC and all(_is_analytic(operand, result) for operand in term.operands)
    if not isinstance(term, torch.fx.Node):
        return isinstance(term, int | float)
    value, shape = term.meta.get("val"), result.meta["val"].shape
    if not isinstance(value, torch.Tensor) or type_name(value.dtype) not in ("float32", *HALVES):
        return False
    return value.dim() == len(shape) and all(map(are_equal, value.shape, shape))


def _name_of(node: Any, terms: Mapping[Any, Any]) -> str | None:
    """`terms` lead from the node back to one other, which is the argument."""

    def value_of(term: Any) -> Any:
        if isinstance(term, Apply):
            return _ANALYTIC[term.operation](*map(value_of, term.operands))
        if isinstance(term, torch.fx.Node):
            return value_of(terms[term]) if term in terms else _POINTS
        return np.float64(term)

    with np.errstate(all="ignore"):
        values = value_of(node)
        matches = (name for name in ("silu", "gelu") if all(abs(values - _exact(name)) <= _TOLERANCE * abs(_POINTS)))
        return next(matches, None)


@functools.cache
def _exact(name: str) -> Any:
    return ACTIVATIONS[name](_POINTS)
