"""Decides which nodes after a GEMM become its epilogue.

The chain is the pointwise nodes and reshapes that follow from the GEMM. Pointwise nodes that only feed the chain, such
as an activation's derivative, are drawn in with it. No other node is moved.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilec.inductor.gemms import Gemm, has_examples, is_gemm, is_row_major
from tilec.inductor.placement import place
from tilec.inductor.pointwise import TYPES, leaves_of, term_of, type_name
from tilec.torch_private import are_equal, schema_of

aten = torch.ops.aten

_RESHAPES = (aten.reshape.default, aten.view.default)
_MOST_NODES, _MOST_INPUTS, _MOST_OUTPUTS = 64, 6, 4


@dataclass
class Region:
    """What one call of the operator replaces."""

    gemm: Gemm
    chain: list[Any]
    """It starts with the GEMM's node."""
    drawn_in: set[Any]
    outputs: list[Any]
    """Those of the chain that other nodes use."""
    needs_own_kernel: bool = False
    """Left to Inductor, the chain would be a kernel of its own, and not be fused into a reduction or the like."""
    obstacle: str = ""
    """What ended the chain, if it is something that the user might change."""

    @property
    def inputs(self) -> list[Any]:
        """Tensors, and the sizes of reshapes."""
        inside = {*self.chain, *self.drawn_in}
        computed = [*self.chain, *(node for node in sorted(self.drawn_in) if _tensors_of(node))]
        return list(dict.fromkeys(x for node in computed for x in node.all_input_nodes if x not in inside))

    def is_in_order(self, replaced: Mapping[Any, Any]) -> bool:
        """Whether all that it reads is made before any of its outputs is used."""
        users = [user for node in self.outputs for user in node.users if user not in self.chain]
        return bool(users) and bool(max(replaced.get(node, node) for node in self.inputs) < min(users))


@dataclass
class Claims:
    """The nodes that earlier GEMMs have fused. One that only feeds a chain may be recomputed in another."""

    chains: set[Any] = field(default_factory=set)
    all: set[Any] = field(default_factory=set)

    def add(self, region: Region) -> None:
        self.chains.update(region.chain)
        self.all.update(region.chain, region.drawn_in)


def alone(gemm: Gemm) -> Region:
    return Region(gemm, [gemm.node], set(), [gemm.node])


def fuse(gemm: Gemm, claimed: Claims) -> Region:
    """Extends the chain to the values that must be stored anyway, and further while that stores no more bytes."""
    chain, obstacle = _longest_chain(gemm, claimed)
    needed: set[Any] = set()
    for node in reversed(chain):
        if not needed.isdisjoint(node.users) or _must_be_stored(node, chain):
            needed.add(node)
    chain.sort(key=lambda node: node not in needed)
    regions = [_region(gemm, chain[:length], claimed) for length in range(len(chain), 1, -1)]

    def cost(region: Region) -> tuple[int, int]:
        stored = {computed_by(node, region.chain) for node in region.outputs}
        return len(needed.difference(region.chain)), sum(_value(node).element_size() for node in stored)

    best = min([*filter(_is_possible, regions), alone(gemm)], key=cost)
    computing = [node for node in best.chain[1:] if not is_reshape(node)]
    best = best if computing else alone(gemm)
    best.needs_own_kernel, best.obstacle = not needed.isdisjoint(computing), obstacle
    return best


def is_reshape(node: Any) -> bool:
    return node.target in _RESHAPES


def computed_by(node: Any, chain: Collection[Any]) -> Any:
    """The node of the chain whose elements this one has."""
    while is_reshape(node) and node.args[0] in chain:
        node = node.args[0]
    return node


def _longest_chain(gemm: Gemm, claimed: Claims) -> tuple[list[Any], str]:
    chain, later, waiting, obstacle = [gemm.node], {gemm.node}, set(gemm.node.users), ""
    for node in nodes_after(gemm.node):
        if not waiting or len(chain) == _MOST_NODES or is_barrier(node):
            break
        if (
            node in waiting
            and node not in claimed.all
            and later.isdisjoint(set(node.all_input_nodes).difference(chain))
        ):
            if (reason := _why_not_in_chain(node, chain, gemm)) is None:
                chain.append(node)
                waiting.update(node.users)
            elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
                obstacle = obstacle or f"{node.target.__name__.partition('.')[0]} {reason}"
        waiting.discard(node)
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    return chain, obstacle


def _why_not_in_chain(node: Any, chain: Collection[Any], gemm: Gemm) -> str | None:
    if is_reshape(node):
        return None if node.args[0] in chain and has_examples(_value(node)) else "has a size that depends on data"
    if reason := _why_not_pointwise(node, gemm):
        return reason
    value, shape = _value(node), _value(gemm.node).shape
    if not any(source in chain for source in _tensors_of(node)):
        return "does not use the product"
    for source in _tensors_of(node):
        if source in chain and not _have_one_shape(_value(source), value):
            return "broadcasts the product"
        if source not in chain and place(_value(source).shape, value.shape, shape) is None:
            return "has an input that is broadcast across the product's rows and columns"
    return None if is_row_major(value) else "has a result that is not row-major"


def _why_not_pointwise(node: Any, gemm: Gemm) -> str | None:
    if (term := term_of(node)) is None:
        return "is not among the operations of an epilogue"
    if stream_of(node) != stream_of(gemm.node):
        return "runs on another stream"
    for leaf in (node, *leaves_of(term)):
        if isinstance(leaf, int | float):
            continue
        if not isinstance(leaf, torch.fx.Node) or not isinstance(value := _value(leaf), torch.Tensor):
            return "has an operand that is neither a tensor nor a constant"
        if type_name(value.dtype) not in TYPES:
            return f"works on {type_name(value.dtype)}"
        if value.device != _value(gemm.node).device or not has_examples(value):
            return "has an operand on another device, or of a size that depends on data"
    return None


def _region(gemm: Gemm, chain: list[Any], claimed: Claims) -> Region:
    outputs = [node for node in chain if any(user not in chain for user in node.users)]
    return Region(gemm, chain, _drawn_in(gemm, chain, claimed), outputs)


def _drawn_in(gemm: Gemm, chain: list[Any], claimed: Claims) -> set[Any]:
    inside, views = set(chain), {}  # type: ignore[var-annotated]
    for node in chain[1:]:
        for source in () if is_reshape(node) else _tensors_of(node):
            views.setdefault(source, []).append(_value(node).shape)
    # From the last, so that a node's users have been decided before it is.
    while waiting := views.keys() - inside:
        node = max(waiting)
        shapes = views.pop(node)
        if len(inside) < 2 * _MOST_NODES and node not in claimed.chains and _is_better_inside(node, inside, gemm):
            sources, product = _tensors_of(node), _value(gemm.node).shape
            if all(place(_value(source).shape, shape, product) for source in sources for shape in shapes):
                inside.add(node)
                for source in sources:
                    views.setdefault(source, []).extend(shapes)
    return inside.difference(chain)


def _is_better_inside(node: Any, inside: set[Any], gemm: Gemm) -> bool:
    if _why_not_pointwise(node, gemm):
        return False
    sources, size = _tensors_of(node), _value(node).element_size()
    if any(map(is_barrier, itertools.takewhile(lambda later: later < gemm.node, nodes_after(node)))):
        return False
    if not sources or (len(sources) == 1 and _value(sources[0]).element_size() < size):
        return True  # A constant, or a widening, is cheaper to repeat than to read.
    # Inductor would never have stored a wider source that it computes, as dropout's random numbers are.
    is_wider = (x.op != "placeholder" and term_of(x) is None and _value(x).element_size() > size for x in sources)
    return inside.issuperset(node.users) and not any(is_wider)


def _is_possible(region: Region) -> bool:
    tensors = [node for node in region.inputs if isinstance(_value(node), torch.Tensor)]
    is_small = len(tensors) - len(region.gemm.tensors) <= _MOST_INPUTS and len(region.outputs) <= _MOST_OUTPUTS
    return is_small and region.is_in_order({})


def _must_be_stored(node: Any, chain: Collection[Any]) -> bool:
    """Whether the node, or a view of it, goes to something that Inductor cannot fuse its computation into."""
    for user in node.users:
        schema = schema_of(user.target)
        if user in chain:
            continue
        if schema is None or is_gemm(user) or user.target.namespace not in ("aten", "prims"):
            return True
        if "attention" in schema.name or "convolution" in schema.name:
            return True
        if user.target.is_view and _must_be_stored(user, chain):
            return True
    return False


def is_barrier(node: Any) -> bool:
    """Whether it writes a tensor or orders streams, so that no read may be moved past it."""
    if schema := schema_of(node.target):
        return bool(schema.is_mutable or schema.name.startswith("streams::"))
    return node.op == "call_function" and any(word in str(node.target) for word in ("mutation", "control_deps"))


def stream_of(node: Any) -> int:
    return node.meta.get("custom", {}).get("stream") or 0


def nodes_after(node: Any) -> Iterable[Any]:
    while (node := node.next).op != "root":
        yield node


def _tensors_of(node: Any) -> list[Any]:
    """Those that a pointwise node reads."""
    return list(dict.fromkeys(leaf for leaf in leaves_of(term_of(node)) if isinstance(leaf, torch.fx.Node)))


def _have_one_shape(x: Any, y: Any) -> bool:
    return len(x.shape) == len(y.shape) and all(map(are_equal, x.shape, y.shape))


def _value(node: Any) -> Any:
    return node.meta.get("val")
