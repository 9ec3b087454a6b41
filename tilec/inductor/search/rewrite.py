"""Decides on each group of regions, puts calls of the operator in the place of those that win, and reports them all."""

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilec.errors import Error, KernelFault
from tilec.inductor import gemms
from tilec.inductor.choice import MARGIN
from tilec.inductor.fusion import is_barrier, nodes_after, stream_of
from tilec.inductor.gemms import Unsupported
from tilec.inductor.pointwise import Apply
from tilec.inductor.reporting import Searched, first_line, record
from tilec.inductor.rewrite import add_call
from tilec.inductor.samples import Layout, empty, layout_of
from tilec.inductor.search import region_operator, timing
from tilec.inductor.search.formula import Formula, formula_of
from tilec.inductor.search.meanings import matrix_shape
from tilec.inductor.search.regions import Region, groups_in
from tilec.inductor.search.searches import findings_for
from tilec.inductor.search.timing import AS_IT_IS, SEARCHED, Rival, Task
from tilec.superopt.picks import Pick, steps_of
from tilec.torch_private import real_tensors

_MOST_OPERATIONS, _MOST_INPUTS, _MOST_SIDE_BY_SIDE = 32, 8, 8
_MOST_ROWS = 128
"""With more, products are bound by arithmetic, which a fused kernel repeats in every block."""
_reshape, _permute = torch.ops.aten.reshape.default, torch.ops.aten.permute.default

Rivals = Mapping[Any, Rival | None]
"""For the node of each GEMM that tilec could run. None where nothing is timed."""


class _Replacement(NamedTuple):
    roots: list[Any]
    inputs: list[Any]
    text: str
    kernels: str


def take_regions(graph: Any, rivals: Rivals) -> None:
    try:
        groups = groups_in(graph)
    except Exception as error:  # A graph that we misread must not fail the model.
        record(Searched("the graph", "inductor", reason=f"tilec could not read it: {first_line(error)}"))
        return
    replaced: dict[Any, Any] = {}
    # All are decided first, since a rewrite erases nodes that later regions read.
    for replacement in [each for group in groups for each in _decide(group, rivals)]:
        _rewrite(replacement, replaced)
    for root in replaced:
        _erase_unused(root)


def _decide(group: Sequence[Region], rivals: Rivals) -> list[_Replacement]:
    """Reports the group. Gives nothing if it stays as it is."""
    name = " + ".join(gemms.describe(product) for region in group for product in region.products)
    operations = []
    try:
        for region in group:
            _check(region, rivals)
        formulas, inputs = zip(*map(formula_of, group))
        operations = list(dict.fromkeys(each for formula in formulas for each in formula.operations))
        roots, inputs, tasks = _tasks(group, formulas, inputs)
        with real_tensors():
            picks, microseconds = _tune(group, tasks, rivals)
            replacements = list(map(_replacement, roots, tasks, picks, inputs))
    except KernelFault:
        raise  # CUDA is lost to the process, so there is nothing to fall back on.
    except Exception as error:
        reason = str(error) if isinstance(error, Unsupported) else f"it could not be searched: {first_line(error)}"
        record(Searched(name, "inductor", operations, reason=reason))
        return []
    kernels = [each.kernels for each in replacements]
    speedup = microseconds[AS_IT_IS] / microseconds[SEARCHED] if microseconds else None
    reason = "its searched kernels are no faster" if speedup and speedup < MARGIN else ""
    record(Searched(name, "inductor" if reason else "tilec", operations, kernels, speedup, reason, microseconds))
    return [] if reason else replacements


def _check(region: Region, rivals: Rivals) -> None:
    """Raises Unsupported."""
    nodes, root = region.meanings, region.root
    if not all(product in rivals for product in region.products):
        raise Unsupported("tilec cannot run one of its products, whose own line says why")
    if len(region.products) == 1 and not region.prologue:
        raise Unsupported("it is one product and its epilogue, which need no search")
    if any(product.meta["val"].dtype != root.meta["val"].dtype for product in region.products):
        raise Unsupported("its products are of different types")
    if not all(isinstance(size, int) for node in nodes for size in node.meta["val"].shape):
        raise Unsupported("its shapes are dynamic, and a searched kernel is for one set of sizes")
    if matrix_shape(root)[0] > _MOST_ROWS:
        raise Unsupported(f"it has more than {_MOST_ROWS} rows")
    between = itertools.takewhile(lambda node: node < root, nodes_after(min(nodes)))
    if any(map(is_barrier, between)) or len(set(map(stream_of, nodes))) > 1:
        raise Unsupported("it crosses a write to a tensor, or a change of stream")
    if sum(isinstance(meaning, Apply) for meaning in nodes.values()) > _MOST_OPERATIONS:
        raise Unsupported(f"it is too large, with more than {_MOST_OPERATIONS} operators")


def _tasks(
    group: Sequence[Region], formulas: Sequence[Formula], inputs: Sequence[list[Any]]
) -> tuple[list[list[Any]], Sequence[list[Any]], list[Task]]:
    """With the roots and the inputs of each. That is one for the whole group, if its regions can run side by side."""
    if _may_run_side_by_side(group, formulas, inputs):
        every = list(itertools.chain(*inputs))
        with contextlib.suppress(Error, Unsupported):  # As when they share a bias, which fits no joined weights.
            return [[region.root for region in group]], [every], [_task(formulas[0], every)]
    return [[region.root] for region in group], inputs, list(map(_task, formulas, inputs))


def _may_run_side_by_side(group: Sequence[Region], formulas: Sequence[Formula], inputs: Sequence[list[Any]]) -> bool:
    """Whether they differ only in their weights, as queries, keys and values do, and all can be had at the first."""
    first = min(region.root for region in group)
    if (
        not 1 < len(group) <= _MOST_SIDE_BY_SIDE
        or len(set(formulas)) > 1
        or not all(_can_precede(node, first) for own in inputs for node in own)
    ):
        return False
    widths = [matrix_shape(region.root)[1] for region in group]
    depths = {matrix_shape(inputs[0][at])[0] for at in formulas[0].weights}  # An adapter's weights do not line up.
    return (
        min(widths) > 1
        and len(depths) == 1
        and all(
            [matrix_shape(node)[1] for node in alike] == widths if at in formulas[0].weights else len(set(alike)) == 1
            for at, alike in enumerate(zip(*inputs, strict=True))
        )
    )


def _can_precede(node: Any, point: Any) -> bool:
    """A weight's transpose may come later, since `_rewrite` moves it up."""
    return bool(node < point or (node.target is _permute and node.args[0] < point))


def _task(formula: Formula, inputs: Sequence[Any]) -> Task:
    if len(formula.each_region(inputs)[0]) > _MOST_INPUTS:
        raise Unsupported(f"it is too large, with more than {_MOST_INPUTS} inputs")
    if formula.cancels:
        raise Unsupported("it takes a value from itself, which leaves only what a cast rounded off")
    values = [_as_matrix(node) for node in inputs]
    if not all(isinstance(size, int) for value in values for size in (*value.shape, *value.stride())):
        raise Unsupported("its shapes are dynamic, and a searched kernel is for one set of sizes")
    layouts, device = tuple(map(layout_of, values)), values[0].device
    with real_tensors():
        operands = region_operator.operands_of([empty(layout, device) for layout in timing.joined(formula, layouts)])
        return Task(formula, findings_for(formula, operands), layouts, device)


def _tune(group: Sequence[Region], tasks: Sequence[Task], rivals: Rivals) -> tuple[list[Pick], dict[str, float]]:
    of_regions = [[rival for product in region.products if (rival := rivals[product])] for region in group]
    if not any(of_regions):
        return list(map(timing.untimed_pick, tasks)), {}
    # Inductor would write one kernel for all that comes before the products, and one for each unfused epilogue.
    others = [_dense_layout(max(prologue)) for prologue in [set().union(*(x.prologue for x in group))] if prologue]
    for region, own in zip(group, of_regions):
        if any(problem.fused and not (candidate and candidate.is_fused) for problem, candidate in own):
            others.append(_dense_layout(region.root))
    picks = list(map(timing.timed_pick, tasks))
    return picks, timing.compare(tasks, picks, [rival for own in of_regions for rival in own], others)


def _dense_layout(node: Any) -> Layout:
    rows, columns = matrix_shape(node)
    return layout_of(node.meta["val"])._replace(shape=(rows, columns), strides=(columns, 1), offset=0)


def _replacement(roots: list[Any], task: Task, pick: Pick, inputs: list[Any]) -> _Replacement:
    operands = region_operator.operands_of([empty(layout, task.device) for layout in task.as_one().layouts])
    kernels = "; then ".join(str(step.instance) for step in steps_of(task.findings, pick, operands))
    kernels += f", for {len(roots)} regions side by side" * (len(roots) > 1)
    return _Replacement(roots, inputs, region_operator.encode(task.formula, task.findings, pick), kernels)


def _as_matrix(node: Any) -> Any:
    with (value := node.meta["val"]).fake_mode:
        return value.reshape(matrix_shape(node))


def _rewrite(replacement: _Replacement, replaced: dict[Any, Any]) -> None:
    """`replaced` has the new node for each root that was rewritten, and gains this one's."""
    first, results = min(replacement.roots), [_new_matrix(root) for root in replacement.roots]
    for node in dict.fromkeys(replacement.inputs):
        if first < node:
            first.prepend(node)
    with first.graph.inserting_before(first):
        matrices = [
            add_call(_reshape, (replaced.get(node, node), list(matrix_shape(node))), _as_matrix(node), first)
            for node in replacement.inputs
        ]
        call = add_call(region_operator.region, (matrices, replacement.text), results, first)
        for index, (root, result) in enumerate(zip(replacement.roots, results, strict=True)):
            item, shape = add_call(operator.getitem, (call, index), result, root), list(root.meta["val"].shape)
            with result.fake_mode:
                replaced[root] = add_call(_reshape, (item, shape), result.view(shape), root)
    for root in replacement.roots:
        root.replace_all_uses_with(replaced[root])


def _new_matrix(node: Any) -> Any:
    with (value := node.meta["val"]).fake_mode:
        return value.new_empty(matrix_shape(node))


def _erase_unused(root: Any) -> None:
    waiting = {root}
    while waiting:
        waiting.remove(node := max(waiting))
        if not node.users and node.op == "call_function":
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)
