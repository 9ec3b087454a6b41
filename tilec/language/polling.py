"""Waiting for a value that another program will store."""

from typing import Any

from tilec.errors import CompilationError
from tilec.language.atomics import Word, atomic_load
from tilec.language.emitter import emitter
from tilec.language.extra.cuda import globaltimer
from tilec.language.function import TileFunction
from tilec.language.memory import in_memory, pointee
from tilec.language.reductions import min
from tilec.language.values import Operand, method


@TileFunction
def _poll(pointer: Any, expected: Any, sem: Word, scope: Word, timeout: Any) -> Any:
    if timeout is not None:
        start = globaltimer()
    seen = atomic_load(pointer, None, sem, scope) == expected
    while min(seen) == 0 and (timeout is None or globaltimer() - start < timeout):
        seen |= atomic_load(pointer, ~seen, sem, scope) == expected
    return seen


@method
def atomic_poll(
    pointer: Operand, expected_value: Operand, sem: Word = None, scope: Word = None, timeout_ns: Operand = None
) -> Any:
    """Loads atomically until each element has been seen to equal the value, or time is up. Gives which were."""
    if not (element := pointee(pointer)).is_int():
        raise CompilationError(f"tl.atomic_poll needs integers, not {element}")
    return emitter().call(_poll, pointer, in_memory(expected_value, element), sem, scope, timeout_ns)
