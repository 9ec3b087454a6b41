"""A `score_mod`, its derivative or a `mask_mod` as plain data, and that data as a tile function.

Floats are fp32 throughout, as in Inductor's templates. Integers keep their types.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import tilec
from tilec.inductor import pointwise
from tilec.inductor.epilogue import define
from tilec.inductor.gemms import Unsupported
from tilec.inductor.pointwise import COMPARISONS, LOGIC, Apply, aten, type_name

_TYPES = {"bool": "int1", **{name: name for name in ("float32", "int8", "uint8", "int16", "int32", "int64")}}
_ON_INTEGERS = {
    **{name: pointwise.OPERATIONS[name] for name in ("clone", "add", "sub", "mul", "where", "abs", *COMPARISONS)},
    "neg": "-{}",
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "trunc_divide": "{} // {}",
    "fmod": "{} % {}",
    "floor_divide": "{0} // {1} - (({0} % {1} != 0) & (({0} < 0) != ({1} < 0)))",
    "remainder": "{0} % {1} + tl.where(({0} % {1} != 0) & (({0} < 0) != ({1} < 0)), {1}, 0)",
    **LOGIC,
}
_ON_BOOLS = {name: _ON_INTEGERS[name] for name in ("clone", "where", "eq", "ne", *LOGIC)}
_OPERATIONS = {"float32": pointwise.OPERATIONS, "bool": _ON_BOOLS}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.div: lambda x, y, rounding_mode=None: Apply(_DIVISIONS[rounding_mode], (x, y)),
    **{getattr(aten, name): lambda *xs, name=name: Apply(name, xs) for name in ("floor_divide", "remainder", "fmod")},
    **{getattr(aten, name): lambda *xs, name=name: Apply(name, xs) for name in COMPARISONS},
    **dict.fromkeys((aten.alias, aten.detach), lambda x: x),
}


class Step(NamedTuple):
    operation: str
    """One of the tables' above, or else "argument", "constant" or "load"."""
    operands: tuple[int, ...]
    """Earlier steps. An argument has its place, and a load has its buffer's place before its indices."""
    dtype: str
    """That it is computed in. A comparison's result is a bool, whatever this is."""
    constant: str = ""


Mod = tuple[Step, ...]
"""The last step is the result."""


class _View(NamedTuple):
    """A captured tensor, with steps that index its first axes."""

    buffer: int
    indices: tuple[int, ...] = ()


def _working_type(dtype: Any) -> str:
    name = "float32" if dtype.is_floating_point and dtype != torch.float64 else type_name(dtype)
    if name not in _TYPES:
        raise Unsupported(f"a mod computes in {name}")
    return name


def _value_of(operand: Any) -> Any:
    return operand.meta["val"] if isinstance(operand, torch.fx.Node) else operand


def _result_type(step: Step) -> str:
    return "bool" if step.operation in COMPARISONS else step.dtype


def read_mod(graph: Any, arguments: int, buffers: Sequence[Any], first_buffer: int) -> Mod:
    """The graph takes `arguments` scalars and then `buffers`, which are the kernel's from `first_buffer` on."""
    steps: list[Step] = []
    known: dict[Any, int | _View] = {}

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def viewed(view: _View) -> int | _View:
        tensor = buffers[view.buffer - first_buffer]
        is_element = len(view.indices) == tensor.ndim
        return add(Step("load", (view.buffer, *view.indices), _working_type(tensor.dtype))) if is_element else view

    def is_loaded(operand: Any) -> bool:
        return isinstance(at := known.get(operand), int) and steps[at].operation == "load"

    def step_of(term: Any, dtype: str) -> int:
        if isinstance(term, torch.fx.Node):
            if not isinstance(step := known[term], int):
                raise Unsupported("a mod computes with a whole captured tensor")
            return step
        if not isinstance(term, Apply):
            limits = None if dtype in ("float32", "bool") else torch.iinfo(getattr(torch, dtype))
            if limits and not limits.min <= term <= limits.max:
                raise Unsupported(f"a mod has the constant {term}, which does not fit {dtype}")
            return add(Step("constant", (), dtype, repr(float(term) if dtype == "float32" else int(term))))
        if term.operation in COMPARISONS:
            dtype = _working_type(common := torch.result_type(*map(_value_of, term.operands)))
            if dtype == "float32" and any(is_loaded(operand) for operand in term.operands):
                # As when the block mask was made, so that a bf16 0.1 equals 0.1.
                operands = (x if isinstance(x, torch.fx.Node) else pointwise.rounded(x, common) for x in term.operands)
                term = term._replace(operands=tuple(operands))
        if term.operation not in _OPERATIONS.get(dtype, _ON_INTEGERS):
            raise Unsupported(f"a mod takes {term.operation} of {dtype}")
        return add(Step(term.operation, tuple(step_of(operand, dtype) for operand in term.operands), dtype))

    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        if place < arguments:
            known[node] = add(Step("argument", (place,), _working_type(node.meta["val"].dtype)))
        else:
            known[node] = viewed(_View(first_buffer + place - arguments))
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        packet = getattr(node.target, "overloadpacket", None)
        if packet in (aten.index, aten.select) and isinstance(view := known[node.args[0]], _View):
            indices = node.args[1] if packet is aten.index else [None] * node.args[1] + [node.args[2]]
            if None in indices or any(getattr(_value_of(x), "dtype", None) == torch.bool for x in indices):
                raise Unsupported("a mod indexes a tensor with a slice or a mask")
            known[node] = viewed(_View(view.buffer, (*view.indices, *(step_of(index, "int32") for index in indices))))
            continue
        term = _TRANSLATIONS[packet](*node.args, **node.kwargs) if packet in _TRANSLATIONS else pointwise.term_of(node)
        if term is None or node.meta["val"].ndim:
            raise Unsupported(f"a mod uses {node.target}")
        term = term if isinstance(term, Apply) else Apply("clone", (term,))
        known[node] = step_of(term, _working_type(node.meta["val"].dtype))
    (result,) = graph.output_node().args
    last = step_of(result[0] if isinstance(result, list | tuple) else result, "float32")
    return (*steps, Step("clone", (last,), _result_type(steps[last])))


def is_identity(mod: Mod, argument: int = 0) -> bool:
    step = mod[-1]
    while step.operation == "clone" and step.dtype == "float32":
        step = mod[step.operands[0]]
    return step == Step("argument", (argument,), "float32")


def function_of(mod: Mod) -> tilec.JITFunction:
    """It takes a tuple of arguments, and one with the pointer, shape and strides of each buffer."""

    def converted(at: int, dtype: str) -> str:
        return f"v{at:d}" if _result_type(mod[at]) == dtype else f"v{at:d}.to(tl.{_TYPES[dtype]})"

    def index(at: int, size: str) -> str:
        return f"v{at:d}" if mod[at].operation == "argument" else f"tl.where(v{at:d} < 0, v{at:d} + {size}, v{at:d})"

    def expression(step: Step) -> str:
        dtype = f"tl.{_TYPES[step.dtype]}"
        if step.operation == "argument":
            return f"tl.cast(arguments[{step.operands[0]:d}], {dtype})"
        if step.operation == "constant":
            number = float(step.constant) if step.dtype == "float32" else int(step.constant)
            return f"tl.full((), {number if math.isfinite(number) else f'float({str(number)!r})'}, {dtype})"
        if step.operation == "load":  # Rows and columns past the end reach a mod too, so every index is checked.
            buffer = f"buffers[{step.operands[0]:d}]"
            axes = [
                (index(at, size := f"{buffer}[1][{axis}]"), size, axis) for axis, at in enumerate(step.operands[1:])
            ]
            offsets = "".join(f" + {i} * {buffer}[2][{axis}]" for i, _, axis in axes)
            inside = " & ".join(f"({i} >= 0) & ({i} < {size})" for i, size, _ in axes) or True
            return f"tl.load({buffer}[0]{offsets}, {inside}, 0).to({dtype})"
        types = ["bool" if step.operation == "where" else step.dtype] + [step.dtype] * 2
        return _OPERATIONS.get(step.dtype, _ON_INTEGERS)[step.operation].format(*map(converted, step.operands, types))

    lines = [*(f"v{at} = {expression(step)}" for at, step in enumerate(mod)), f"return v{len(mod) - 1}"]
    return define("mod", "def mod(arguments, buffers):\n" + "".join(f"    {line}\n" for line in lines))
