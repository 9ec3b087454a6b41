"""Atomic updates of global memory.

Each gives the old values. `sem` is "relaxed", "acquire", "release" or "acq_rel" (the default), and `scope` is
"cta", "gpu" (the default) or "sys".
"""

from tilec.errors import CompilationError
from tilec.language.emitter import emit
from tilec.language.memory import pointee, write_operands
from tilec.language.values import Operand, choice, method, tensor

Word = str | None


def _ordering(sem: Word, scope: Word) -> dict[str, str]:
    return {
        "order": choice(sem or "acq_rel", ("relaxed", "acquire", "release", "acq_rel"), "sem"),
        "scope": choice(scope or "gpu", ("cta", "gpu", "sys"), "scope"),
    }


def _update(name: str, pointer: Operand, val: Operand, mask: Operand, sem: Word, scope: Word) -> tensor:
    element = pointee(pointer)
    is_half_sum = name == "add" and element.is_floating() and element.itemsize == 2
    if element.itemsize < 4 and not is_half_sum:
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
def atomic_add(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Adds `val` to memory indivisibly, and gives the old values. It alone also takes fp16 and bf16."""
    return _update("add", pointer, val, mask, sem, scope)


@method
def atomic_max(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Raises memory to `val` indivisibly, and gives the old values."""
    return _update("max", pointer, val, mask, sem, scope)


@method
def atomic_min(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Lowers memory to `val` indivisibly, and gives the old values."""
    return _update("min", pointer, val, mask, sem, scope)


@method
def atomic_and(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Does `memory &= val` indivisibly, and gives the old values."""
    return _update("and", pointer, val, mask, sem, scope)


@method
def atomic_or(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Does `memory |= val` indivisibly, and gives the old values."""
    return _update("or", pointer, val, mask, sem, scope)


@method
def atomic_xor(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Does `memory ^= val` indivisibly, and gives the old values."""
    return _update("xor", pointer, val, mask, sem, scope)


@method
def atomic_xchg(pointer: Operand, val: Operand, mask: Operand = None, sem: Word = None, scope: Word = None) -> tensor:
    """Stores `val` indivisibly, and gives the old values."""
    return _update("xchg", pointer, val, mask, sem, scope)


@method
def atomic_cas(pointer: Operand, cmp: Operand, val: Operand, sem: Word = None, scope: Word = None) -> tensor:
    """Stores `val` where memory has the bits of `cmp`, indivisibly, and gives the old values."""
    element = pointee(pointer)
    if element.itemsize < 2:
        raise CompilationError(f"tl.atomic_cas needs elements of 16, 32 or 64 bits, not {element}")
    return emit("tile.atomic_cas", write_operands(pointer, None, cmp, val), element, **_ordering(sem, scope))
