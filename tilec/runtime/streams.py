"""Which stream a launch goes to, and what keeps it in order with the streams of its arrays."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from tilec.errors import LaunchError
from tilec.runtime import driver
from tilec.runtime.arrays import DEFAULT_STREAM, Array
from tilec.runtime.driver import check

_borrowed: deque[tuple[Any, list[Any]]] = deque()
"""Exported arrays that kernels may still be using, each list with an event that follows its kernel."""
_returning = threading.Lock()


def stream_handle(stream: Any) -> int:
    """Of what `stream=` was given."""
    handle = stream
    if type(stream) is not int:
        if hasattr(stream, "cuda_stream"):
            handle = stream.cuda_stream
        elif hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        elif hasattr(stream, "getPtr"):  # Of cuda.bindings.
            handle = int(stream)
        elif hasattr(stream, "ptr"):
            handle = stream.ptr
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise LaunchError(f"'stream' must be a stream of PyTorch, CuPy or cuda-python, or its handle, not {stream!r}")
    return handle


def streams_for(arrays: Sequence[Array], asked: int | None) -> list[int]:
    """The launch's stream, and then those to keep in order with it. `asked` stands in for a framework's current one."""
    found = [array.stream() for array in arrays if asked is None or not array.kind.current_stream]
    return [stream for stream in dict.fromkeys([asked, *found]) if stream is not None] or [DEFAULT_STREAM]


def order_streams(first: int, then: int) -> None:
    """Makes later work on `then` wait for what is on `first` now. Like the rest, it needs the context to be current."""
    event = _event_after(first)
    try:
        check(driver.cuda().cuStreamWaitEvent(then, event, 0), "ordering two streams")
    finally:
        driver.cuda().cuEventDestroy(event)


def is_capturing(stream: int) -> bool:
    return bool(check(driver.cuda().cuStreamIsCapturing(stream), "asking about graph capture"))


def hold_until_done(exported: list[Any], stream: int) -> None:
    """A DLPack producer may reuse memory as soon as its capsule goes. A later call lets go of these."""
    if is_capturing(stream):
        return
    api = driver.cuda()
    with _returning:
        while _borrowed and not api.cuEventQuery(_borrowed[0][0])[0]:
            api.cuEventDestroy(_borrowed.popleft()[0])
        _borrowed.append((_event_after(stream), exported))


def _event_after(stream: int) -> Any:
    api = driver.cuda()
    event = check(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    if (recorded := api.cuEventRecord(event, stream))[0]:
        api.cuEventDestroy(event)
        check(recorded, "recording an event")
    return event
