"""Keeps a forked child able to compile. Of the parent's threads it has only one, so what the others held is lost.

A fork waits while another thread is at work in the compiler, since native code and imports cannot be resumed. It does
not wait for the user's code that a compile runs, which may be waiting for the fork. The child then gets fresh locks.
"""

import contextlib
import faulthandler
import importlib
import logging  # noqa: F401 - its hook takes a lock that a compile may need, so it must be older, and run after ours
import os
import resource
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE_SECONDS = 30

_gate = threading.Condition()
_working: set[int] = set()
_native_locks: list[Any] = []
_held = threading.local()


@contextlib.contextmanager
def _state(is_working: bool) -> Iterator[None]:
    thread = threading.get_ident()

    def become(is_working: bool) -> None:
        with _gate:
            (_working.add if is_working else _working.discard)(thread)
            _gate.notify_all()

    was_working = thread in _working
    become(is_working)
    try:
        yield
    finally:
        become(was_working)


def postponed() -> contextlib.AbstractContextManager[None]:
    """Other threads' forks wait until this block ends."""
    return _state(True)


def allowed() -> contextlib.AbstractContextManager[None]:
    """Lifts `postponed`, around what may wait for another thread."""
    return _state(False)


def hold_while_forking(lock: Any) -> None:
    """For a library's lock around its native code. A fork waits for it without a limit."""
    _native_locks.append(lock)


def ends_the_process(work: Callable[[], object]) -> bool:
    """Tries native code, which may abort or crash, in a child that prints nothing."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About forking with threads.
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


class Lock:
    """Re-entrant. If another thread has it at a fork, the child calls `on_loss` and finds it free."""

    def __init__(self, on_loss: Callable[[], None] = lambda: None) -> None:
        self._lock, self._on_loss = threading.RLock(), on_loss
        os.register_at_fork(after_in_child=self._recover)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            with allowed():
                self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _recover(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
            self._on_loss()


def _before() -> None:
    _held.locks = []
    # Parts of tilec are imported at first use. Importing one waits for the thread that has begun to.
    for name, module in list(sys.modules.items()):
        if name.startswith("tilec.") and getattr(getattr(module, "__spec__", None), "_initializing", False):
            importlib.import_module(name)
    with allowed():
        _gate.acquire()
        _held.locks.append(_gate)
        _gate.wait_for(lambda: not _working, _PATIENCE_SECONDS)
    for lock in _native_locks:
        lock.__enter__()
        _held.locks.append(lock)


def _after() -> None:
    while getattr(_held, "locks", None):
        _held.locks.pop().__exit__(None, None, None)


def _after_in_child() -> None:
    global _gate
    _after()
    _gate = threading.Condition()
    _working.intersection_update({threading.get_ident()})


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
