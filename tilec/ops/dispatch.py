"""What every op does first: it goes to PyTorch's operator if PyTorch must see the call, and takes `stream=`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from tilec.runtime.arrays.streams import stream_handle
from tilec.torch_private import break_graph_at, is_tracing

Op = Callable[..., Any]

through_torch: dict[str, Op] = {}
"""For each op's name, a function with its parameters that calls operators. Filled once PyTorch is imported."""
asked_stream: ContextVar[int | None] = ContextVar("stream", default=None)


def op(plain: Op) -> Op:
    name = plain.__name__

    @functools.wraps(plain)
    def dispatch(*args: Any, stream: Any = None, **keywords: Any) -> Any:
        values = (*args, *keywords.values())
        if through_torch and _concerns_torch(values):
            if stream is None:
                return through_torch[name](*args, **keywords)
            return run_plainly(through_torch[name], args, keywords, stream)
        return run_plainly(plain, args, keywords, stream)

    return dispatch


def run_plainly(function: Op, args: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> Any:
    """Dynamo does not follow this: plans come from addresses and exact sizes, which a graph does not have."""
    if stream is None:
        return function(*args, **keywords)
    with _current(stream_handle(stream), next(_arrays_in((*args, *keywords.values())), None)):
        return function(*args, **keywords)


break_graph_at(run_plainly)


def _arrays_in(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _arrays_in(tuple(value))
        elif hasattr(value, "shape"):
            yield value


def _concerns_torch(values: tuple[Any, ...]) -> bool:
    """An operator costs some microseconds, so a call skips it unless gradients, autocast or tracing are in play."""
    torch = sys.modules["torch"]
    first = values[0][0] if values and isinstance(values[0], tuple | list) and values[0] else values and values[0]
    if not isinstance(first, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or is_tracing() or torch.is_autocast_enabled("cuda" if first.is_cuda else "cpu"):
        return True
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in _arrays_in(values))


@contextlib.contextmanager
def _current(stream: int, array: Any) -> Iterator[None]:
    """A framework must allocate on that stream too, or it would reuse a temporary array too early."""
    framework: Any = contextlib.nullcontext()
    if getattr(array, "is_cuda", False):
        cuda = sys.modules["torch"].cuda
        framework = cuda.stream(
            cuda.ExternalStream(stream, array.device) if stream else cuda.default_stream(array.device)
        )
    elif type(array).__module__.startswith("cupy"):
        framework = sys.modules["cupy"].cuda.ExternalStream(stream)
    token = asked_stream.set(stream)
    try:
        with framework:
            yield
    finally:
        asked_stream.reset(token)
