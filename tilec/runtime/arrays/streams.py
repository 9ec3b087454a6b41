"""Which stream a launch goes to, and what keeps it in order with the streams of its arrays."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from tilec.errors import LaunchError
from tilec.runtime import driver
from tilec.runtime.arrays.readers import DEFAULT_STREAM, Array
from tilec.runtime.driver import check

_borrowed: defaultdict[driver.Context | None, deque[tuple[Any, list[Any]]]] = defaultdict(deque)
"""Exported arrays that kernels may still be using, each list with an event that follows its kernel.

They are kept by context, because an event must not be touched once its context is destroyed.
"""
_returning = threading.Lock()


def stream_handle(stream: Any) -> int:
    """The driver's handle for the value of `stream=`."""
    handle = stream
    if type(stream) is not int:
        if hasattr(stream, "cuda_stream"):
            handle = stream.cuda_stream
        elif hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        elif hasattr(stream, "getPtr"):  # A CUstream of cuda.bindings.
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
    event = record_event(first)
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
        held = _borrowed[driver.current_device().current_context()]
        while held and not api.cuEventQuery(held[0][0])[0]:
            api.cuEventDestroy(held.popleft()[0])
        held.append((record_event(stream), exported))


def record_event(stream: int, timed: bool = False) -> Any:
    """A new event, which follows what is on the stream now."""
    api = driver.cuda()
    event = check(api.cuEventCreate(0 if timed else int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    if (recorded := api.cuEventRecord(event, stream))[0]:
        api.cuEventDestroy(event)
        if (context := driver.other_context_of(stream)) is not None:  # An event must be of its stream's context.
            with driver.in_context(context):
                return record_event(stream, timed)
        check(recorded, "recording an event")
    return event
