"""Puts tilec's operator in the place of each FlexAttention that it can run."""

from typing import Any

import torch
from torch.fx.node import map_aggregate

from tilec.inductor.flex.launches import Recipe, flex, launches
from tilec.inductor.flex.mods import is_identity, read_mod
from tilec.inductor.gemms import Unsupported, check_device
from tilec.inductor.reporting import Kernel, first_line, record
from tilec.inductor.samples import layout_of
from tilec.runtime.arrays.readers import element_type
from tilec.runtime.machine import machine_for
from tilec.torch_private import example_of, real_tensors

_FORWARD, _BACKWARD = "flex_attention", "flex_attention_backward"
_FEWEST_QUERIES, _TILE, _MOST_ON_GRID_AXIS = 128, 64, 65_535
_IGNORED_OPTIONS = {"PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "OUTPUT_LOGSUMEXP"}
_USUAL_OPTIONS = {"BACKEND": "AUTO", "WRITE_DQ": True, "OUTPUT_MAX": False}


def take_attention(graph: Any) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and (name := getattr(node.target, "__name__", "")) in (_FORWARD, _BACKWARD):
            try:
                _replace(node, name == _BACKWARD)
                record(Kernel(name, "tilec"))
            except Unsupported as reason:
                record(Kernel(name, "inductor", str(reason)))
            except Exception as error:  # A graph that we misread must not fail the model.
                record(Kernel(name, "inductor", f"tilec could not compile it: {first_line(error)}"))


def _replace(node: Any, is_backward: bool) -> None:
    *arrays, score, mask, scale, options, of_score, of_mask = node.args
    slope, score = (score, arrays.pop()) if is_backward else (None, score)
    tensors = [*arrays, *mask[6 if is_backward else 2 :][:4], *of_score, *of_mask]
    values = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in tensors]
    if not all(value is None or isinstance(value, torch.Tensor) for value in values) or not isinstance(scale, float):
        raise Unsupported("a mod or the scale depends on a size that varies")
    _check(node, values, options, mask[-3:-1], is_backward)

    def read(mod: Any, arguments: int, first: int, count: int) -> Any:
        buffers = values[len(arrays) + 4 + first :][:count]
        return read_mod(getattr(node.graph.owning_module, mod.target).graph, arguments, buffers, first)

    score, slope = read(score, 5, 0, len(of_score)), slope and read(slope, 6, 0, len(of_score))
    results = node.meta["val"][: 3 if is_backward else 1]
    orders = tuple((*sorted(range(3), key=lambda axis: -layout_of(x).strides[axis]), 3) for x in results)
    text = Recipe(
        is_backward, scale, mask[-3:-1], orders, None if is_identity(score) and scale > 0 else score,
        read(mask[-1], 4, len(of_score), len(of_mask)), None if not slope or is_identity(slope, 5) else slope,
    ).encode()  # fmt: skip
    _compile(values, text)
    with values[0].fake_mode:
        node.meta["val"] = flex(values, text)
    node.target, node.args = flex, (tensors, text)
    node.meta.pop("eager_input_vals", None)
    for user in node.users:
        user.meta["val"] = node.meta["val"][user.args[1]]


def _check(node: Any, values: list[Any], options: dict[str, Any], blocks: Any, is_backward: bool) -> None:
    q, k, v = values[:3]
    check_device(q.device)
    given = [name for name in options.keys() - _IGNORED_OPTIONS if options[name] != _USUAL_OPTIONS.get(name)]
    sizes, widest = (q.shape[3], v.shape[3]), 128 if is_backward else 256
    if not machine_for(q.device.index).gpu.is_tuned:
        raise Unsupported("tilec is not tuned for this GPU")
    if given:
        raise Unsupported(f"its kernel options set {', '.join(sorted(given))}")
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise Unsupported("its inputs are not all fp16 or all bf16")
    if not all(isinstance(size, int) and size % 16 == 0 and 0 < size <= widest for size in sizes):
        raise Unsupported(f"a head's size is not a fixed multiple of 16, up to {widest}")
    if not all(isinstance(size, int) and size % _TILE == 0 for size in blocks):
        raise Unsupported(f"the mask's blocks are not fixed multiples of {_TILE}")
    if (example_of(q.shape[2]) or 0) < _FEWEST_QUERIES or not example_of(k.shape[2]):
        raise Unsupported(f"it has no keys, or under {_FEWEST_QUERIES} queries, for which Inductor splits the keys")
    if example_of(q.shape[0]) != example_of(k.shape[0]) or max(layout_of(q).shape[:2]) > _MOST_ON_GRID_AXIS:
        raise Unsupported("its keys are shared by the batch, or the batch is too long")
    if any(user.args[1] >= (3 if is_backward else 2) for user in node.users):
        raise Unsupported("a captured tensor needs a gradient" if is_backward else "it gives the largest scores")
    if is_backward and (values[5] is None or values[7] is None):
        raise Unsupported("only the log-sum-exp has a gradient, or the mask lists no blocks by key")
    counts, tiled = (values[7], k) if is_backward else (values[3], q)
    if layout_of(counts).shape[2] * blocks[is_backward] < layout_of(tiled).shape[2]:
        raise Unsupported("the mask lists fewer blocks than the sequence has")
    if is_backward and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("in deterministic mode the queries' gradient must be summed in a fixed order")


def _compile(values: list[Any], text: str) -> None:
    """Now, while a kernel that tilec refuses can still be left to Inductor."""
    with real_tensors():
        layouts = [None if value is None else (layout_of(value), value.dtype) for value in values]
        examples = [x and torch.empty_strided(x[0].shape, x[0].strides, dtype=x[1], device="meta") for x in layouts]
        for launch in launches(examples, text, flex(examples, text)):
            types = map_aggregate(launch.trailing, lambda x: element_type(x.dtype) if torch.is_tensor(x) else x)
            launch.kernel.warmup(*types, grid=launch.grid, **launch.pinned_keywords)
