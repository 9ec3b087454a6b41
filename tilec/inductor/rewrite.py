"""Puts a call of the operator in the place of a region."""

import operator
from typing import Any

import torch

from tilec.inductor.fusion import is_reshape
from tilec.inductor.gemm_operator import gemm
from tilec.inductor.recipe import Schedule, encode
from tilec.inductor.translate import Translation
from tilec.torch_private import keep_strides

_KEPT_METADATA = ("stack_trace", "nn_module_stack", "from_node", "custom")


def rewrite(translation: Translation, schedule: Schedule, replaced: dict[Any, Any]) -> None:
    """`replaced` has the new node for each that an earlier rewrite removed, and gains this one's."""
    region, node = translation.region, translation.region.gemm.node
    graph, tensors = node.graph, [replaced.get(tensor, tensor) for tensor in translation.tensors]
    values = [tensor.meta["val"] for tensor in tensors]
    is_dynamic = any(not isinstance(size, int) for value in values for size in value.shape)
    text = encode(translation.recipe, schedule, is_dynamic)
    with values[0].fake_mode:
        results = gemm(values, text)

    substitutes = {}
    with graph.inserting_before(max(node, *(replaced.get(each, each) for each in region.inputs)).next):
        call = add_call(gemm, (tensors, text), results, node)
        product = translation.recipe.product
        if product.a_scales is not None or product.grouping:  # Only those strides suit fp8, or ATen if it takes over.
            keep_strides(call, (values, text))
        items = [add_call(operator.getitem, (call, index), result, node) for index, result in enumerate(results)]
        for output, index in translation.results.items():
            substitutes[output] = items[index]
            if view := _reshape_behind(output, region.chain):
                with values[0].fake_mode:
                    value = results[index].view(output.meta["val"].shape)
                substitutes[output] = add_call(
                    torch.ops.aten.reshape.default, (items[index], view.args[1]), value, output
                )
    # The graph changes its meaning only from here on, where nothing can fail.
    replaced.update(substitutes)
    for output, substitute in substitutes.items():
        output.replace_all_uses_with(substitute)
    for old in sorted({*region.chain, *region.drawn_in}, reverse=True):
        if not old.users:
            graph.erase_node(old)


def add_call(target: Any, arguments: tuple[Any, ...], value: Any, origin: Any) -> Any:
    """A new node, which is traced to the same line of the model as `origin`."""
    added = origin.graph.call_function(target, arguments)
    added.meta = {key: origin.meta[key] for key in _KEPT_METADATA if key in origin.meta} | {"val": value}
    return added


def _reshape_behind(node: Any, chain: list[Any]) -> Any:
    """The reshape that gave a node of the chain its shape. None if it has the product's shape."""
    while node is not chain[0] and not is_reshape(node):
        node = next(source for source in node.all_input_nodes if source in chain)
    return node if is_reshape(node) else None
