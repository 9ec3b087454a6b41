"""Child processes that do a benchmark's work, so that a fault or a hang costs one result and not the run."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Collection
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_parent: Connection | None = None


class Failure(Exception):
    """The worker raised, died or ran out of time, and is gone."""


class Worker:
    """A forked copy of `served`, whose methods can be called from here. Arguments and results are pickled."""

    def __init__(self, served: Any) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self.told: list[Any] = []
        """What it has passed to `tell`."""
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(served, theirs)
        theirs.close()

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        self.ask(method, *arguments)
        return self.answer(seconds)

    def ask(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` will find that it has died.
            self._pipe.send((method, arguments))

    def answer(self, seconds: float) -> Any:
        deadline, reason = time.monotonic() + seconds, "it ran out of time"
        try:
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                kind, content = self._pipe.recv()
                if kind == "returned":
                    return content
                if kind == "raised":
                    reason, details = content
                    print(details, file=sys.stderr, flush=True)
                    break
                self.told.append(content)
        except (EOFError, OSError):
            reason = "its process died"
        self.stop()
        raise Failure(reason)

    def stop(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)  # And whatever it started, such as ptxas.
            os.waitpid(self._pid, 0)

    def fileno(self) -> int:
        return self._pipe.fileno()


def answering(workers: Collection[Worker], deadline: float) -> list[Worker]:
    """Waits for the first answers. From the deadline on it gives every worker, so that each can answer or fail."""
    return wait(list(workers), max(deadline - time.monotonic(), 0)) or list(workers)


def tell(fact: Any) -> None:
    """From inside a worker: sends a result at once, so that a later failure does not lose it."""
    _parent.send(("told", fact))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _serve(served: Any, parent: Connection) -> NoReturn:
    global _parent
    try:
        _parent = parent
        os.setpgrp()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A hung kernel must not outlive the run.
        while True:
            method, arguments = parent.recv()
            result = getattr(served, method)(*arguments)
            sys.stdout.flush()
            parent.send(("returned", result))
    except BaseException as error:
        sys.stdout.flush()
        parent.send(("raised", (describe(error), "".join(traceback.format_exception(error, limit=-8)))))
    finally:
        os._exit(1)
