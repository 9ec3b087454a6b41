"""Turns a region of the graph into a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilec.inductor.fusion import Region, is_reshape
from tilec.inductor.gemms import PRODUCT, Unsupported
from tilec.inductor.placement import place
from tilec.inductor.pointwise import Apply, result_type, term_of, type_name
from tilec.inductor.recipe import AtenCall, Input, Recipe, Step


@dataclass
class Translation:
    region: Region
    recipe: Recipe
    tensors: list[Any]
    """The nodes that the operator is given."""
    results: dict[Any, int]
    """For each of the region's outputs, which of the operator's it is a reshaping of."""

    @property
    def operations(self) -> list[str]:
        """The names in the graph of what is fused, each once."""
        nodes = sorted({*self.region.chain[1:], *self.region.drawn_in})
        names = (node.target.__name__.partition(".")[0] for node in nodes if not is_reshape(node))
        return list(dict.fromkeys("cast" if name == "convert_element_type" else name for name in names))


def translate(region: Region) -> Translation:
    """Raises Unsupported."""
    gemm, writer = region.gemm, _Writer(region)
    result = writer.compute(gemm.node, gemm.term, writer.shape)
    steps = writer.in_chain
    steps[gemm.node] = result
    for node in region.chain[1:]:
        is_view = is_reshape(node)
        steps[node] = steps[node.args[0]] if is_view else writer.compute(node, term_of(node), node.meta["val"].shape)
    outputs = tuple(dict.fromkeys(steps[node] for node in region.outputs))
    aten = AtenCall(gemm.operator, gemm.arguments, result)
    recipe = Recipe(aten, gemm.product, tuple(writer.inputs), tuple(writer.steps), outputs)
    return Translation(region, recipe, writer.tensors, {node: outputs.index(steps[node]) for node in region.outputs})


class _Writer:
    def __init__(self, region: Region) -> None:
        self._region, self.shape = region, region.gemm.node.meta["val"].shape
        self.tensors = list(region.gemm.tensors)
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self.in_chain: dict[Any, int] = {}
        self._drawn_in: dict[tuple[Any, str], int] = {}

    def compute(self, node: Any, term: Any, view: Sequence[Any]) -> int:
        """The step that holds a node's value, where it is broadcast to `view`."""
        dtype = type_name(node.meta["val"].dtype)
        if isinstance(term, Apply):
            return self._apply(term, view, dtype)
        # Every node has a step of its own, so that two outputs never share their memory.
        self.steps.append(Step("clone", (self._term(term, view),), dtype))
        return len(self.steps) - 1

    def _apply(self, term: Apply, view: Sequence[Any], dtype: str) -> int:
        self.steps.append(Step(term.operation, tuple(self._term(each, view) for each in term.operands), dtype))
        return len(self.steps) - 1

    def _term(self, term: Any, view: Sequence[Any]) -> int:
        if term is PRODUCT:
            return self._shared(Step("product"))
        if isinstance(term, Apply):
            return self._apply(term, view, term.dtype or result_type(term.operation))
        if not isinstance(term, torch.fx.Node):
            return self._shared(Step("constant", constant=repr(float(term))))
        if term in self.in_chain:
            return self.in_chain[term]
        if term not in self._region.drawn_in or not self.in_chain:
            return self._read(term, view)
        if (key := (term, str(view))) not in self._drawn_in:
            self._drawn_in[key] = self.compute(term, term_of(term), view)
        return self._drawn_in[key]

    def _read(self, node: Any, view: Sequence[Any]) -> int:
        value = node.meta["val"]
        if (axes := place(value.shape, view, self.shape)) is None:
            raise Unsupported("its bias does not broadcast to its result")
        spec = Input(_index_in(self.tensors, node), *axes)
        return self._shared(Step("input", (_index_in(self.inputs, spec),), type_name(value.dtype)))

    def _shared(self, step: Step) -> int:
        return _index_in(self.steps, step)


def _index_in(items: list[Any], item: Any) -> int:
    """Adds the item if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)
