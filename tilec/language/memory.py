"""Loads and stores."""

from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.shapes import item, stretch_all
from tilec.language.values import Aggregate, Operand, choice, describe, element_type, method, tensor


def pointee(pointer: Operand) -> DType:
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
        raise CompilationError(f"expected a pointer or a tile of pointers, not {describe(pointer)}")
    return element_type(pointer.dtype.element_ty)


def in_memory(value: Operand, element: DType) -> tensor:
    """A value as memory holds it: of the pointee's type, with booleans as bytes."""
    return convert(convert(to_tensor(value), element), dtypes.int8 if element.is_bool() else element)


def mask_of(mask: Operand | None) -> tensor:
    given = to_tensor(True if mask is None else mask)
    if not given.dtype.is_bool():
        raise CompilationError(f"a mask must be boolean, not {describe(mask)}; compare it, as in `mask != 0`")
    return given


def write_operands(pointer: Operand, mask: Operand | None, *values: Operand) -> list[tensor]:
    """The pointer, the mask and the values of a store or an atomic, at one shape."""
    element = pointee(pointer)
    if pointer.dtype.const:
        raise CompilationError("cannot write through a pointer that is declared tl.const")
    rest = [mask_of(mask), *(in_memory(value, element) for value in values)]
    if pointer.shape:
        return stretch_all(pointer, *rest)
    for operand in rest:
        if operand.numel > 1:
            raise CompilationError(f"cannot write a tile of shape {list(operand.shape)} through a single pointer")
    return [pointer, *map(item, rest)]


def _hints(cache_modifier: str | None, eviction_policy: str | None, *modifiers: str) -> dict[str, str]:
    cache = choice(cache_modifier or "", ("", *modifiers), "cache_modifier")
    evict = choice(eviction_policy or "", ("", "evict_first", "evict_last", "evict_normal"), "eviction_policy")
    return {"cache": cache.lstrip("."), "evict": "" if evict == "evict_normal" else evict}


def _is_block_pointer(pointer: Any, masked: bool, bounded: bool) -> bool:
    is_block = isinstance(pointer, Aggregate) and hasattr(pointer, "advance")
    if is_block and masked:
        raise CompilationError("a block pointer takes boundary_check and padding_option, not mask or other")
    if bounded and not is_block:
        raise CompilationError("boundary_check and padding_option are for block pointers; use mask and other")
    return is_block


def addresses_of(pointer: Any, mask: Operand | None, boundary_check: Any) -> tuple[Operand, Operand | None]:
    """The pointers and the mask of a write, which may go through a block pointer."""
    is_block = _is_block_pointer(pointer, mask is not None, boundary_check not in ((), None))
    return pointer.addresses(boundary_check) if is_block else (pointer, mask)


def load(
    pointer: Operand,
    mask: Operand | None = None,
    other: Operand | None = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """Reads memory where `mask` holds, and gives `other`, or zero, elsewhere.

    A block pointer takes `boundary_check`, the axes to mask, and a `padding_option` of "zero" or "nan" instead.
    `cache_modifier` is ".ca", ".cg", ".cs" or ".cv"; `eviction_policy` is "evict_first" or "evict_last".
    """
    bounded = boundary_check not in ((), None) or bool(padding_option)
    if _is_block_pointer(pointer, mask is not None or other is not None, bounded):
        other = pointer.fill(padding_option)
        pointer, mask = pointer.addresses(boundary_check)
    element = pointee(pointer)
    operands = stretch_all(pointer, mask_of(mask), in_memory(0 if other is None else other, element))
    hints = _hints(cache_modifier, eviction_policy, ".ca", ".cg", ".cs", ".cv")
    return convert(emit("tile.load", operands, operands[2].dtype, volatile=bool(volatile), **hints), element)


@method
def store(
    pointer: Operand,
    value: Operand,
    mask: Operand | None = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Writes `value`, cast to the pointee's type, where `mask` holds. A block pointer takes `boundary_check` instead.

    `cache_modifier` is ".wb", ".cg", ".cs" or ".wt"; `eviction_policy` is "evict_first" or "evict_last".
    """
    pointer, mask = addresses_of(pointer, mask, boundary_check)
    hints = _hints(cache_modifier, eviction_policy, ".wb", ".cg", ".cs", ".wt")
    emitter().emit("tile.store", write_operands(pointer, mask, value), [], **hints)
