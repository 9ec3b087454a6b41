"""Keeps the tensors of one launch aliased in a compiled graph, as they are in eager mode.

A graph may copy what an operator writes, and hand it the copy. It makes one copy for each base, and derives from that
only the views that are declared as written. So whatever shares memory with a written tensor is declared so too.
`detach()`, `.data` and `view(dtype)` share memory but not a base: those are cut from a tensor that covers them.

The converse can happen too. Inductor drops a `clone()`, and then lets an operator write in place to a tensor that has
no later use, even if the operator also reads it. `keep_alive` is that later use.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilec.errors import LaunchError
from tilec.inductor.gemm_operator import library
from tilec.torch_private import base_of, emit_no_code_for, share_storage

library.define("keep_alive(Tensor[] tensors) -> ()")
library.impl("keep_alive", lambda tensors: None, "CompositeExplicitAutograd")
torch.library.register_fake("tilec::keep_alive", lambda tensors: None, lib=library)
emit_no_code_for(torch.ops.tilec.keep_alive.default)


def keep_reads_alive(launch: Any) -> None:
    """`launch` is a node of Inductor's graph."""
    if read := list(launch.kwargs["read"]):
        with launch.graph.inserting_after(launch):
            launch.graph.call_function(torch.ops.tilec.keep_alive.default, (read,)).meta["val"] = None


def carrier_of(tensor: Any, written: Sequence[Any], every: Sequence[Any]) -> Any:
    """The written argument to pass the operator for this tensor: itself, or a base. None if no write can reach it."""
    writers = [each for each in written if share_storage(tensor, each)]
    if not writers:
        return None
    sharers = [*writers, *(each for each in every if share_storage(tensor, each))]
    bases = [base_of(each) for each in sharers]
    if all(base is bases[0] for base in bases):
        return tensor
    for base in bases:
        low, high = _span(base)
        if high - low == base.numel() * base.itemsize and all(low <= a and b <= high for a, b in map(_span, sharers)):
            return base
    if any(base_of(each) is not base_of(tensor) and _overlap(each, tensor) for each in writers):
        raise LaunchError(
            "a kernel writes a tensor that overlaps another of its arguments, and the graph cannot keep them so. "
            "Slice after detach() or view(dtype), not before, or launch it under torch.compiler.disable"
        )
    return tensor if any(base_of(each) is base_of(tensor) for each in writers) else None


def byte_offset(tensor: Any) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def cut_from(carrier: Any, dtype: Any, distance: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A tensor whose first element is `distance` bytes past the carrier's."""
    offset = (byte_offset(carrier) + distance) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=carrier.device).set_(carrier.untyped_storage(), offset, shape, strides)


def _span(tensor: Any) -> tuple[Any, Any]:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
    return byte_offset(tensor), byte_offset(tensor) + (last + 1) * tensor.itemsize


def _overlap(x: Any, y: Any) -> bool:
    (x_low, x_high), (y_low, y_high) = _span(x), _span(y)
    return bool(x_low < y_high and y_low < x_high)
