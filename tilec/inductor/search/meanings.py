"""What a node computes, in the superoptimizer's operators.

Every tensor is read as a matrix: its last axis is the columns, and the others are the rows. So the reshapes around a
linear layer mean nothing, and nor do casts, since the proofs are over the real numbers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tilec.inductor.fusion import is_reshape
from tilec.inductor.gemms import has_examples
from tilec.inductor.pointwise import HALVES, Apply, leaves_of, scaled, term_of, type_name
from tilec.inductor.search.activations import activation_at
from tilec.torch_private import are_equal

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default)
REDUCTIONS = {aten.sum.dim_IntList: "sum", aten.mean.dim: "mean", aten.amax.default: "amax"}
_FLOATS = ("float32", *HALVES)
_AS_THEY_ARE = ("add", "sub", "div", "exp", "sqrt")
_REWRITTEN: dict[str, Callable[..., Any]] = {
    "mul": lambda x, y: Apply("square", (x,)) if x == y else Apply("mul", (x, y)),
    "neg": lambda x: Apply("mul", (x, -1)),
    "reciprocal": lambda x: Apply("div", (1, x)),
    "rsqrt": lambda x: Apply("div", (1, Apply("sqrt", (x,)))),
    "sigmoid": lambda x: Apply("div", (1, Apply("add", (Apply("exp", (Apply("mul", (x, -1)),)), 1)))),
    "maximum": lambda x, y: Apply("relu", (x,)) if y == 0 else None,
}


def meaning_of(node: Any) -> Any:
    """A term over other nodes, or the one node whose values it has. None if the superoptimizer cannot say it."""
    if node.op != "call_function":
        return None
    if node.target is operator.getitem:
        return _statistic(node) if node.args[0].target is aten.var_mean.correction else None
    if not _is_float_tensor(node):
        return None
    term = _unchecked_meaning(node)
    sources = sources_of(term)
    if not sources or not all(_is_float_tensor(each) and _device(each) == _device(node) for each in sources):
        return None
    if node.target in PRODUCTS or node.target in REDUCTIONS:
        return term
    rows, columns = matrix_shape(node)
    if is_reshape(node):
        return term if are_equal(matrix_shape(node.args[0])[1], columns) else None
    has_whole_rows = (are_equal(matrix_shape(each)[0], rows) or are_equal(matrix_shape(each)[0], 1) for each in sources)
    return term if all(has_whole_rows) else None


def sources_of(term: Any) -> list[Any]:
    return list(dict.fromkeys(leaf for leaf in leaves_of(term) if isinstance(leaf, torch.fx.Node)))


def reduced_sources_of(term: Any) -> list[Any]:
    """Those that it needs whole rows or columns of."""
    if not isinstance(term, Apply):
        return []
    if term.operation in ("matmul", *REDUCTIONS.values()):
        return sources_of(term)
    return [source for operand in term.operands for source in reduced_sources_of(operand)]


def matrix_shape(node: Any) -> tuple[Any, Any]:
    shape = [1, *node.meta["val"].shape]
    return math.prod(shape[:-1]), shape[-1]


def _unchecked_meaning(node: Any) -> Any:
    if is_reshape(node):
        return node.args[0]
    if node.target in PRODUCTS:
        return _product(*node.args, **node.kwargs)
    if node.target in REDUCTIONS:
        is_along_rows = _is_along_rows(node, node.meta["val"])
        return Apply(REDUCTIONS[node.target], node.args[:1]) if is_along_rows else None
    return activation_at(node) or _pointwise(term_of(node))


def _product(*operands: Any, alpha: Any = 1, beta: Any = 1) -> Any:
    if not all(isinstance(factor, int | float) and factor for factor in (alpha, beta)):  # At 0, ATen ignores a NaN.
        return None
    product = scaled(Apply("matmul", operands[-2:]), alpha)
    return Apply("add", (product, scaled(operands[0], beta))) if len(operands) == 3 else product


def _pointwise(term: Any) -> Any:
    if not isinstance(term, Apply):
        return term if isinstance(term, torch.fx.Node | int | float) else None
    operands = tuple(map(_pointwise, term.operands))
    if any(operand is None for operand in operands):
        return None
    if term.operation in _REWRITTEN:
        return _REWRITTEN[term.operation](*operands)
    return Apply(term.operation, operands) if term.operation in _AS_THEY_ARE else None


def _statistic(item: Any) -> Any:
    """The variance or the mean of a layer norm."""
    call, index = item.args
    x = call.args[0]
    if not _is_float_tensor(x) or not _is_along_rows(call, item.meta["val"]) or call.kwargs.get("correction") != 0:
        return None
    mean = Apply("mean", (x,))
    return mean if index else Apply("mean", (Apply("square", (Apply("sub", (x, mean)),)),))


def _is_along_rows(reduction: Any, result: Any) -> bool:
    """Whether it reduces the last axis alone, and keeps it."""
    rank, axes = reduction.args[0].meta["val"].dim(), (*reduction.args, None)[1]
    return bool(rank and result.dim() == rank and [axis % rank for axis in axes or ()] == [rank - 1])


def _is_float_tensor(node: Any) -> bool:
    value = node.meta.get("val")
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_strided and type_name(value.dtype) in _FLOATS and has_examples(value)


def _device(node: Any) -> Any:
    return node.meta["val"].device
