"""The MLIR context. Handles to IR are good only inside `with ir_scope():`; text is what leaves it."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from mlir import ir

from tilec import forks
from tilec.ir.declare import DECLARATIONS
from tilec.ir.irdl import load_tile_dialect

Function = TypeVar("Function", bound=Callable[..., Any])

# A context never frees its types and attributes, so it is replaced now and then.
_SCOPES_PER_CONTEXT = 256
_UPSTREAM_DIALECTS = ["arith", "math", "scf", "func", "irdl", "llvm", "nvvm"]

_context: ir.Context | None = None
_declared: list[type] = []
"""The ops that the context knows. A dialect cannot gain one, so one that is declared later needs a new context."""
_depth = 0
_scopes = 0
_memoised: list[Any] = []
_abandoned: list[ir.Context | None] = []
_was_collecting = True


def _abandon() -> None:
    """In the child of a fork, where another thread was inside. Its IR is half built, and must not be freed."""
    global _context, _depth
    _abandoned.append(_context)
    if _depth and _was_collecting:
        gc.enable()
    _context, _depth = None, 0


_lock = forks.Lock(on_loss=_abandon)


def per_context(function: Function) -> Function:
    """Memoises a function whose arguments or results belong to the context."""
    cached = functools.cache(function)
    _memoised.append(cached)
    return cast(Function, cached)


def _new_context() -> ir.Context:
    for cached in _memoised:
        cached.cache_clear()
    context = ir.Context(load_on_create_dialects=_UPSTREAM_DIALECTS)
    context.enable_multithreading(False)  # Its thread pool would hang a forked child.
    with context, ir.Location.unknown():
        load_tile_dialect()
    return context


@contextmanager
def ir_scope() -> Iterator[ir.Context]:
    """Makes the context current. Scopes nest, and one thread at a time is inside."""
    global _context, _depth, _scopes, _was_collecting
    with _lock:
        if _depth == 0:
            if _scopes % _SCOPES_PER_CONTEXT == 0 or _context is None or _declared != list(DECLARATIONS.values()):
                with forks.postponed():
                    _context, _declared[:] = _new_context(), DECLARATIONS.values()
            _scopes += 1
            _was_collecting = gc.isenabled()
        assert _context is not None
        _depth += 1
        # A compilation makes many objects and few cycles, and a full collection can take as long as all its passes.
        gc.disable()
        try:
            with _context, ir.Location.unknown():
                yield _context
        finally:
            _depth -= 1
            if _was_collecting and not _depth:
                gc.enable()
