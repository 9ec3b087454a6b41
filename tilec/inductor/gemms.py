"""Recognises the GEMMs of a graph, and says why one must stay with Inductor."""

import json
from dataclasses import dataclass
from typing import Any

import torch

from tilec import cdiv, config, torch_private
from tilec.errors import Error
from tilec.inductor.pointwise import FP8, HALVES, TYPES, Apply, scaled, type_name
from tilec.inductor.recipe import Grouping, Product
from tilec.inductor.reporting import first_line
from tilec.ops.kernels.gemm import SCALE_SPAN
from tilec.runtime import driver
from tilec.runtime.machine import machine_for
from tilec.torch_private import GROUPED_MM, SCALED_GROUPED_MM, SCALED_MM, SCALED_MM_V2, are_equal, example_of

aten = torch.ops.aten

_PLAIN, _ADDING = (aten.mm, aten.bmm), (aten.addmm, aten.baddbmm)
_KNOWN = (*_PLAIN, *_ADDING, SCALED_MM, SCALED_MM_V2, GROUPED_MM, SCALED_GROUPED_MM)
_GROUPINGS: dict[tuple[int, int], Grouping] = {(2, 3): "rows", (3, 2): "columns", (2, 2): "depth"}
_WHOLE_TENSOR, _EACH_ROW = 0, 1  # Of `torch.nn.functional.ScalingType`.
_MOST_GROUPS = 4096

PRODUCT = object()
"""Stands for A·B in a GEMM's term."""


class Unsupported(Exception):
    """Its message is the report's reason."""


@dataclass
class Gemm:
    node: Any
    tensors: list[Any]
    """The nodes that it reads."""
    product: Product
    term: Any
    """Its result, from `PRODUCT` and its bias."""
    operator: str
    arguments: str
    """These two are as in `AtenCall`."""


def is_gemm(node: Any) -> bool:
    if node.op != "call_function":
        return False
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return getattr(node.target, "overloadpacket", None) in _KNOWN or name in torch_private.OTHER_GEMMS


def describe(node: Any) -> str:
    """As `addmm bfloat16 M×N×K`, with the example's value of a size that varies."""
    name = node.target.__name__.partition(".")[0].lstrip("_")
    values = [argument.meta["val"] for argument in node.args if isinstance(argument, torch.fx.Node)]
    if not values:
        return str(name)
    a = values[getattr(node.target, "overloadpacket", None) in _ADDING]
    sizes = [(size, example_of(size)) for size in (*node.meta["val"].shape, a.shape[-1])]
    texts = ["?" if example is None else f"{'' if isinstance(size, int) else '~'}{example}" for size, example in sizes]
    return f"{name} {type_name(a.dtype)} {'×'.join(texts)}"


def recognise(node: Any) -> Gemm:
    """Raises Unsupported."""
    kind = getattr(node.target, "overloadpacket", None)
    if kind not in _KNOWN:
        raise Unsupported("tilec has no kernel for this operator")
    parameters = torch_private.schema_of(node.target).arguments
    named = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
    tensors = list(node.all_input_nodes)
    if not all(isinstance(tensor.meta.get("val"), torch.Tensor) for tensor in tensors):
        raise Unsupported("one of its factors is known only at run time")
    a, b = node.args[1:3] if kind in _ADDING else node.args[:2]
    is_scaled = kind in (SCALED_MM, SCALED_MM_V2, SCALED_GROUPED_MM)
    _check_tensors(node, a, b, FP8 if is_scaled else HALVES)

    product = Product(tensors.index(a), tensors.index(b))
    if (offsets := named.get("offs")) is not None:
        if (example_of(offsets.meta["val"].shape[0]) or 0) > _MOST_GROUPS:
            raise Unsupported(f"it has more than {_MOST_GROUPS} groups")
        grouping = _GROUPINGS[a.meta["val"].dim(), b.meta["val"].dim()]
        product = product._replace(offsets=tensors.index(offsets), grouping=grouping)
    if is_scaled:
        product = _with_scales(product, kind, named, tensors)

    term: Any = PRODUCT
    if kind in _ADDING:
        term = scaled(PRODUCT, named.get("alpha", 1))
        if named.get("alpha") == 0:
            raise Unsupported("alpha is 0, so the product is not used")
        if named.get("beta") != 0:  # At 0, ATen ignores the bias, even a NaN in it.
            term = Apply("add", (term, scaled(named["self"], named.get("beta", 1))))
    elif named.get("bias") is not None:
        term = Apply("add", (PRODUCT, named["bias"]))

    def encoded(value: Any) -> dict[str, Any]:
        return {"dtype": type_name(value)} if isinstance(value, torch.dtype) else {"tensor": tensors.index(value)}

    return Gemm(node, tensors, product, term, node.target.__name__, json.dumps(named, default=encoded))


def is_row_major(tensor: Any) -> bool:
    expected = 1
    for extent, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if not (are_equal(extent, 1) or are_equal(stride, expected) or example_of(stride - expected) == 0):
            return False
        expected *= extent
    return True


def has_examples(tensor: Any) -> bool:
    return None not in map(example_of, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def _check_tensors(node: Any, a: Any, b: Any, types: tuple[str, ...]) -> None:
    result = node.meta["val"]
    for name in (type_name(operand.meta["val"].dtype) for operand in (a, b)):
        if name not in types:
            raise Unsupported(f"its operands are {name}, and tilec takes {' or '.join(types)}")
    if type_name(result.dtype) not in TYPES:
        raise Unsupported(f"its result is {type_name(result.dtype)}")
    for tensor in (result, *(each.meta["val"] for each in node.all_input_nodes)):
        if tensor.layout != torch.strided or tensor.device != result.device:
            raise Unsupported("its tensors are not all strided and on one device")
        if not has_examples(tensor):
            raise Unsupported("a size depends on data, so there is none to time it at")
        if 0 in map(example_of, tensor.shape):
            raise Unsupported("it is empty")
    if not is_row_major(result):
        raise Unsupported("the rows of its result are padded")


def _with_scales(product: Product, kind: Any, named: dict[str, Any], tensors: list[Any]) -> Product:
    scales = [named["scale_a"], named["scale_b"]]
    if kind is SCALED_MM_V2:
        is_plain = all(list(named[name]) in ([_WHOLE_TENSOR], [_EACH_ROW]) for name in ("recipe_a", "recipe_b"))
        if not is_plain or named.get("contraction_dim"):
            raise Unsupported("of scaled_mm's recipes, tilec takes TensorWise and RowWise, with no contraction_dim")
        scales = [each[0] for each in scales]
    of_a, of_b = (each.meta["val"] for each in scales)
    if of_a.dtype != torch.float32 or of_b.dtype != torch.float32:
        raise Unsupported("its scales are not float32")
    if named.get("scale_result") is not None:
        raise Unsupported("it has a scale for its result")
    a_scales, b_scales = map(tensors.index, scales)
    product = product._replace(a_scales=a_scales, b_scales=b_scales, promotes=not named.get("use_fast_accum"))
    if kind is SCALED_GROUPED_MM:
        return product
    (M, K), N = tensors[product.a].meta["val"].shape, tensors[product.b].meta["val"].shape[1]

    def fits(scale: Any, *shape: Any) -> bool:
        return scale.dim() == len(shape) and all(map(are_equal, scale.shape, shape))

    if (are_equal(of_a.numel(), 1) or fits(of_a, M, 1)) and (are_equal(of_b.numel(), 1) or fits(of_b, 1, N)):
        return product
    steps = cdiv(K, SCALE_SPAN)
    for a_block, b_block in ((1, SCALE_SPAN), (1, 1), (SCALE_SPAN, 1)):
        if kind is SCALED_MM and fits(of_a, cdiv(M, a_block), steps) and fits(of_b, steps, cdiv(N, b_block)):
            return product._replace(a_block=a_block, b_block=b_block, promotes=False)
    raise Unsupported("its scales are not for the whole tensor, for each row, or for blocks of 128")


def check_device(device: Any) -> None:
    is_emulated = config.backend() in ("interp", "sim")
    if device.type != "cuda" and not (device.type == "cpu" and is_emulated):
        raise Unsupported(f"it is on the {device.type}, and tilec's kernels are for CUDA")
    try:
        if not is_emulated and driver.active_backend() != "cuda":
            raise Unsupported("tilec finds no NVIDIA GPU; `tilec doctor` says why")
        machine_for(device.index)
    except Error as error:
        raise Unsupported(first_line(error)) from None
