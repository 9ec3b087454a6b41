"""Atomic updates of global memory.

Each gives the old values. `sem` is "relaxed", "acquire", "release" or "acq_rel" (the default), and `scope` is
"cta", "gpu" (the default) or "sys". Sums, maxima and minima take fp16 and bf16 too. A block pointer takes
`boundary_check` in place of `mask`.
"""

from typing import Any

from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.emitter import emit
from tilec.language.memory import addresses_of, in_memory, mask_of, pointee, write_operands
from tilec.language.shapes import stretch_all
from tilec.language.values import Operand, choice, method, tensor

Word = str | None


def _ordering(sem: Word, scope: Word) -> dict[str, str]:
    return {
        "order": choice(sem or "acq_rel", ("relaxed", "acquire", "release", "acq_rel"), "sem"),
        "scope": choice(scope or "gpu", ("cta", "gpu", "sys"), "scope"),
    }


def _update(name: str, pointer: Operand, val: Operand, mask: Operand, sem: Word, scope: Word, bounds: Any) -> tensor:
    pointer, mask = addresses_of(pointer, mask, bounds)
    element = pointee(pointer)
    is_half = name in ("add", "max", "min") and element.is_floating() and element.itemsize == 2
    if element.itemsize < 4 and not is_half:
        raise CompilationError(f"tl.atomic_{name} needs elements of 32 or 64 bits, not {element}")
    if element.is_floating() and name in ("and", "or", "xor"):
        raise CompilationError(f"tl.atomic_{name} needs integers, not {element}")
    kind = name
    if element.is_floating() and name != "xchg":
        kind = f"f{name}"
    elif element.is_int_unsigned() and name in ("min", "max"):
        kind = f"u{name}"
    return emit("tile.atomic", write_operands(pointer, mask, val), element, kind=kind, **_ordering(sem, scope))


@method
def atomic_add(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Adds `val` to memory indivisibly, and gives the old values."""
    return _update("add", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_max(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Raises memory to `val` indivisibly, and gives the old values."""
    return _update("max", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_min(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Lowers memory to `val` indivisibly, and gives the old values."""
    return _update("min", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_and(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Does `memory &= val` indivisibly, and gives the old values."""
    return _update("and", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_or(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Does `memory |= val` indivisibly, and gives the old values."""
    return _update("or", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_xor(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Does `memory ^= val` indivisibly, and gives the old values."""
    return _update("xor", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_xchg(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None, boundary_check: Any = ()
) -> tensor:
    """Stores `val` indivisibly, and gives the old values."""
    return _update("xchg", pointer, val, mask, sem, scope, boundary_check)


@method
def atomic_cas(pointer: Operand, cmp: Operand, val: Operand, sem: Word = None, scope: Word = None) -> tensor:
    """Stores `val` where memory has the bits of `cmp`, indivisibly, and gives the old values."""
    element = pointee(pointer)
    if element.itemsize < 2:
        raise CompilationError(f"tl.atomic_cas needs elements of 16, 32 or 64 bits, not {element}")
    return emit("tile.atomic_cas", write_operands(pointer, None, cmp, val), element, **_ordering(sem, scope))


def _one_sided(sem: Word, side: str, scope: Word) -> dict[str, str]:
    return _ordering(choice(sem or side, ("relaxed", side), "sem"), scope)


@method
def atomic_load(pointer: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Reads each element indivisibly, or zero where `mask` is off. `sem` is "acquire" (default) or "relaxed"."""
    element = pointee(pointer)
    operands = stretch_all(pointer, mask_of(mask), in_memory(0, element))
    loaded = emit("tile.atomic", operands, operands[2].dtype, kind="load", **_one_sided(sem, "acquire", scope))
    return convert(loaded, element)


@method
def atomic_store(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> None:
    """Writes each element indivisibly. `sem` is "release" (the default) or "relaxed"."""
    operands = write_operands(pointer, mask, val)
    emit("tile.atomic", operands, operands[2].dtype, kind="store", **_one_sided(sem, "release", scope))
