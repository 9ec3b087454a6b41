"""Types of the `tile` dialect. Each query takes a type or a value.

A scalar has a builtin type or is a `!tile.ptr<T>`. A tile is a ranked tensor of those, and from `assign-layouts` on
its encoding is a `#tile.registers<"layout">`. A buffer in shared memory is a memref in `#tile.shared<axis, bytes>`.
"""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlir import ir

from tilec.ir.context import per_context

if TYPE_CHECKING:
    from tilec.layout.registers import RegisterLayout
    from tilec.layout.shared import SharedLayout

INTEGER_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}
FLOAT_BITS = {"f8E4M3FN": 8, "f8E5M2": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
POINTER = "ptr"
ELEMENT_BITS = {**INTEGER_BITS, **FLOAT_BITS, POINTER: 64}
MAX_TILE_ELEMENTS = 2**20


class _Parts(NamedTuple):
    shape: tuple[int, ...]
    element: ir.Type
    name: str
    kind: str


@per_context
def _split(type_: ir.Type) -> _Parts:
    kind = "tile" if isinstance(type_, ir.RankedTensorType) else "buffer" if isinstance(type_, ir.MemRefType) else ""
    shape, element = (tuple(type_.shape), type_.element_type) if kind else ((), type_)
    name = str(element)
    return _Parts(shape, element, POINTER if name.startswith("!tile.ptr<") else name, kind)


def _type(item: ir.Type | ir.Value) -> ir.Type:
    return getattr(item, "type", item)


def shape_of(item: ir.Type | ir.Value) -> tuple[int, ...]:
    """Empty for a scalar."""
    return _split(_type(item)).shape


def size_of(item: ir.Type | ir.Value) -> int:
    return math.prod(shape_of(item))


def element_of(item: ir.Type | ir.Value) -> ir.Type:
    return _split(_type(item)).element


def element_name(item: ir.Type | ir.Value) -> str:
    """A key of `ELEMENT_BITS`."""
    return _split(_type(item)).name


def is_tile(item: ir.Type | ir.Value) -> bool:
    return _split(_type(item)).kind == "tile"


def is_buffer(item: ir.Type | ir.Value) -> bool:
    return _split(_type(item)).kind == "buffer"


def is_float(item: ir.Type | ir.Value) -> bool:
    return element_name(item) in FLOAT_BITS


def is_integer(item: ir.Type | ir.Value) -> bool:
    return element_name(item) in INTEGER_BITS


def is_pointer(item: ir.Type | ir.Value) -> bool:
    return element_name(item) == POINTER


def bits_of(item: ir.Type | ir.Value) -> int:
    return ELEMENT_BITS[element_name(item)]


def bytes_of(item: ir.Type | ir.Value) -> int:
    """Of one element."""
    return max(bits_of(item) // 8, 1)


def total_bytes(item: ir.Type | ir.Value) -> int:
    return size_of(item) * bytes_of(item)


@per_context
def named(text: str) -> ir.Type:
    """The type that MLIR spells `text`, such as "f32"."""
    return ir.Type.parse(text)


def pointer_to(pointee: ir.Type) -> ir.Type:
    return named(f"!tile.ptr<{pointee}>")


@per_context
def _pointee(pointer: ir.Type) -> ir.Type:
    return named(str(pointer).removeprefix("!tile.ptr<").removesuffix(">"))


def pointee_of(item: ir.Type | ir.Value) -> ir.Type:
    return _pointee(element_of(item))


def tile_type(shape: Sequence[int], element: ir.Type, layout: "RegisterLayout | None" = None) -> ir.Type:
    """A scalar type if `shape` is empty."""
    if not shape:
        return element
    return ir.RankedTensorType.get(list(shape), element, _encoding(layout) if layout else None)


def with_layout(item: ir.Type | ir.Value, layout: "RegisterLayout") -> ir.Type:
    """The same element, in this layout and its shape."""
    return tile_type(layout.shape, element_of(item), layout)


def with_element(item: ir.Type | ir.Value, element: ir.Type) -> ir.Type:
    """The same shape and layout, holding another element."""
    type_ = _type(item)
    return ir.RankedTensorType.get(type_.shape, element, type_.encoding) if is_tile(type_) else element


@per_context
def _encoding(layout: "RegisterLayout") -> ir.Attribute:
    encoding = ir.Attribute.parse(f'#tile.registers<"{layout.mapping}">')
    _encoded_layouts()[layout.shape, encoding] = layout
    return encoding


@per_context
def _encoded_layouts() -> "dict[tuple[tuple[int, ...], ir.Attribute], RegisterLayout]":
    """Spares a compile the parser, which only IR that came as text needs."""
    return {}


@per_context
def _register_layout(type_: ir.Type) -> "RegisterLayout | None":
    from tilec.layout.registers import RegisterLayout

    if not is_tile(type_) or type_.encoding is None:
        return None
    if known := _encoded_layouts().get((shape_of(type_), type_.encoding)):
        return known
    text = str(type_.encoding).removeprefix('#tile.registers<"').removesuffix('">')
    return RegisterLayout.parse(shape_of(type_), text)


def has_layout(item: ir.Type | ir.Value) -> bool:
    return _register_layout(_type(item)) is not None


def layout_of(item: ir.Type | ir.Value) -> "RegisterLayout":
    layout = _register_layout(_type(item))
    assert layout is not None, f"{_type(item)} has no layout yet"
    return layout


def buffer_type(element: ir.Type, layout: "SharedLayout") -> ir.Type:
    space = ir.Attribute.parse(f"#tile.shared<{layout.contiguous_axis} : i32, {layout.swizzle_bytes} : i32>")
    return ir.MemRefType.get(list(layout.shape), element, memory_space=space)


@per_context
def _shared_layout(type_: ir.Type) -> "SharedLayout":
    from tilec.layout.shared import SharedLayout

    axis, swizzle_bytes = map(int, re.findall(r"(\d+) : i32", str(type_.memory_space)))
    rows, columns = shape_of(type_)
    return SharedLayout((rows, columns), bytes_of(type_), axis, swizzle_bytes)


def shared_layout_of(item: ir.Type | ir.Value) -> "SharedLayout":
    return _shared_layout(_type(item))
