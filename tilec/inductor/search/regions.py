"""Grows regions of a graph, each with one result, out of the nodes that the superoptimizer can trace.

From each product, a region goes forward to the last node that all uses of the product pass through. Products that meet
on the way share a region. It then goes back over the nodes that nothing else needs, such as a norm. Several regions may
each repeat such a node, and then it is saved only if all are taken, so they form a group.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tilec.inductor.fusion import is_reshape
from tilec.inductor.gemms import is_row_major
from tilec.inductor.pointwise import Apply
from tilec.inductor.search.meanings import PRODUCTS, matrix_shape, meaning_of, reduced_sources_of, sources_of
from tilec.torch_private import example_of

_MOST_HELD_COLUMNS, _LEAST_NARROWING = 128, 4
"""A kernel has one loop, so it can reduce a product again only if a block holds all its columns, as of an adapter."""


@dataclass(eq=False)
class Region:
    root: Any
    """The one node whose value is used outside."""
    meanings: dict[Any, Any]
    """Of each of its nodes."""
    prologue: set[Any] = field(default_factory=set)
    """Those that compute the operands of its products."""

    @property
    def products(self) -> list[Any]:
        return sorted(node for node in self.meanings if node.target in PRODUCTS)


def groups_in(graph: Any) -> list[list[Region]]:
    grower = _Grower(graph)
    groups: list[list[Region]] = []
    for region in grower.regions():
        sharing = [group for group in groups if any(region.prologue & other.prologue for other in group)]
        groups = [group for group in groups if group not in sharing]
        groups.append([*(other for group in sharing for other in group), region])
    return groups


class _Grower:
    def __init__(self, graph: Any) -> None:
        self._meanings: dict[Any, Any] = {}
        self._users: dict[Any, set[Any]] = defaultdict(set)
        """By meaning, so the pieces of an activation are neither users nor used."""
        for node in reversed(graph.nodes):
            if node.users and not self._users[node]:
                continue
            if (meaning := meaning_of(node)) is not None:
                self._meanings[node] = meaning
            for source in node.all_input_nodes if meaning is None else sources_of(meaning):
                self._users[source].add(node)

    def regions(self) -> list[Region]:
        chains: list[set[Any]] = []
        for product in sorted(node for node in self._meanings if node.target in PRODUCTS):
            chain = self._chain_from(product)
            met = [other for other in chains if other & chain]
            chains = [*(other for other in chains if other not in met), chain.union(*met)]
        regions = [Region(max(chain), {node: self._meanings[node] for node in chain}) for chain in chains]
        self._draw_in(regions)
        return sorted(regions, key=lambda region: region.root)

    def _chain_from(self, product: Any) -> set[Any]:
        passed, chain, waiting = {product}, {product}, set(self._users[product])
        while waiting:
            waiting.remove(node := min(waiting))
            if node not in self._meanings or not self._can_follow(node, passed, product):
                break
            passed.add(node)
            value = node.meta["val"]
            if (
                not waiting
                and not is_reshape(node)
                and value.dtype == product.meta["val"].dtype
                and is_row_major(value)
            ):
                chain = set(passed)
            waiting |= self._users[node]
        return chain

    def _can_follow(self, node: Any, passed: set[Any], product: Any) -> bool:
        depth = example_of(matrix_shape(product.args[-2])[1]) or 0
        widths = (matrix_shape(source)[1] for source in passed.intersection(reduced_sources_of(self._meanings[node])))
        return all((example_of(width) or 0) <= min(_MOST_HELD_COLUMNS, depth // _LEAST_NARROWING) for width in widths)

    def _draw_in(self, regions: list[Region]) -> None:
        owners = {node: {region} for region in regions for node in region.meanings}
        before_products: set[Any] = set()
        for node, meaning in self._meanings.items():  # From the last, so its users have been decided.
            users = self._users[node]
            if node in owners or not users or not users <= owners.keys():
                continue
            wanting = set().union(*(owners[user] for user in users))
            if all(user in before_products or node in reduced_sources_of(self._meanings[user]) for user in users):
                before_products.add(node)
            elif len(wanting) > 1:
                continue
            owners[node] = wanting
            for region in wanting:
                region.meanings[node] = meaning
                if node in before_products and isinstance(meaning, Apply):
                    region.prologue.add(node)
