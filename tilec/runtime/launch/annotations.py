"""The type that a parameter's annotation gives its argument, by Triton's rules."""

from typing import Any

from tilec import dtypes
from tilec.dtypes import DType, PointerType

_OTHER_NAMES = {"int": "int32", "float": "fp32", "double": "fp64", "half": "fp16", "uint1": "int1"}


def annotated_type(annotation: Any) -> DType | None:
    """None if it names no type that a kernel has. Under `from __future__ import annotations` it is still text."""
    if isinstance(annotation, DType):
        return annotation
    if isinstance(annotation, type):
        return _named(annotation.__name__)
    return _named(annotation) if isinstance(annotation, str) else None


def _named(text: str) -> DType | None:
    """The type for an annotation's text, such as `float`, `tl.int64`, `uint8_t`, `*fp16` or `const float*`."""
    text = text.strip(" '\"").removeprefix("const ").strip()
    if text.startswith("*") or text.endswith("*"):
        element = _named(text[1:] if text.startswith("*") else text[:-1])
        return element and PointerType(element)
    name = text.rpartition(".")[2].removesuffix("_t")
    try:
        return dtypes.from_name(_OTHER_NAMES.get(name, name))
    except ValueError:
        return None
