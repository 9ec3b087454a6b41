"""`torch.ops.tilec.launch`: a launch of a user's kernel, as an operator that says which tensors it writes."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tilec.errors import LaunchError, OutOfResources, StaticAssertionError, detached
from tilec.inductor.aliases import byte_offset, carrier_of, cut_from, keep_reads_alive
from tilec.inductor.gemm_operator import library
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.readers import element_type, require_resolved
from tilec.runtime.wrappers import KernelWrapper
from tilec.torch_private import after_each_call, example_of
from tilec.tuning.autotune import Autotuner

VALUE, TUPLE, DESCRIPTOR, HELD = "value", "tuple", "descriptor", "held"
"""The tags of a packed argument."""
Packed = tuple[str, Any]
_WRITTEN, _READ, _SIZES = range(3)
"""The operator's lists of arguments."""

_EXPORTED = int.from_bytes(os.urandom(7))
_held: dict[int, Any] = {}
"""Kernels and constants that graphs refer to, by id."""

# The kernel is handed strides as numbers, so its tensors must keep theirs.
library.define(
    "launch(int call, Tensor(a!)[] written, Tensor[] read, SymInt[] sizes) -> ()", tags=(torch.Tag.needs_exact_strides,)
)


@dataclass(frozen=True)
class _Slot:
    """Stands for an argument of the operator."""

    group: int
    place: int


@dataclass(frozen=True)
class _Cut:
    """Stands for a tensor that lies within an argument of the operator. These are the arguments of `cut_from`."""

    parts: Packed


@dataclass(frozen=True)
class _Call:
    kernel: Any
    args: Packed
    keywords: list[tuple[str, Packed]]
    grids: list[tuple[dict[str, Any], Packed]]
    """Each with the keywords of the configs that it is for."""


_calls: dict[int, _Call] = {}
"""Tracing fills this, even when Inductor then takes the graph from its cache."""


def hold(value: Any) -> None:
    _held[id(value)] = value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def add(
    process: str, handle: int, args: Packed, keywords: Sequence[tuple[str, Packed]], variants: Sequence[Any]
) -> None:
    """Runs while the graph is traced, and turns into the operator. A variant is configs, a grid and more keywords.

    `process` is only for the key of AOTAutograd's cache: a hit from another process would skip this function.
    """
    kernel = _held[handle]
    written = _written(kernel, args, keywords, [added for _, _, added in variants])
    groups: tuple[list[Any], ...] = [], [], []

    leaves: list[Any] = []
    _mapped((TUPLE, [args, *(value for _, value in keywords)]), leaves.append)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def slot_for(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return slot_in(_SIZES, value) if isinstance(value, torch.SymInt) else _specialized(value)
        carrier = carrier_of(value, written, tensors)
        if carrier is None or carrier is value:
            return slot_in(_READ if carrier is None else _WRITTEN, value)
        first = slot_in(_WRITTEN, carrier), value.dtype, slot_for(byte_offset(value) - byte_offset(carrier))
        return _Cut((TUPLE, [*((VALUE, part) for part in first), sizes(value.shape), sizes(value.stride())]))

    def sizes(numbers: Sequence[Any]) -> Packed:
        return TUPLE, [(VALUE, slot_for(number)) for number in numbers]

    def slot_in(group: int, value: Any) -> _Slot:
        if not any(value is each for each in groups[group]):
            groups[group].append(value)
        return _Slot(group, next(place for place, each in enumerate(groups[group]) if each is value))

    grids = [(_keywords_of(kernel, places), sizes(grid)) for places, grid, _ in variants]
    named = [(name, _mapped(value, slot_for)) for name, value in keywords]
    # A graph that was saved by another process must not find some other call under its number.
    number = len(_calls) + _EXPORTED * torch.compiler.is_exporting()
    _calls[number] = _Call(kernel, _mapped(args, slot_for), named, grids)
    with torch.no_grad():  # As in eager mode, autograd does not see a kernel.
        torch.ops.tilec.launch.default(number, *groups)


def _run(number: int, *groups: Sequence[Any]) -> None:
    if (call := _calls.get(number)) is None:
        raise LaunchError("this graph was exported by another process; to save one, put its launches in a triton_op")

    filled = functools.partial(_filled, groups)

    def grid_for(named: dict[str, Any]) -> Any:
        for config, grid in call.grids:
            if all(named.get(name, value) == value for name, value in config.items()):
                return _unpacked(grid, filled)
        raise LaunchError(f"the configs of {call.kernel.__name__} have changed since its model was compiled")

    grid = grid_for if len(call.grids) > 1 else _unpacked(call.grids[0][1], filled)
    call.kernel[grid](*_unpacked(call.args, filled), **{name: _unpacked(each, filled) for name, each in call.keywords})


def _filled(groups: Sequence[Sequence[Any]], value: Any) -> Any:
    """Not a closure, whose recursion would be a cycle: CUDA graphs need the tensors freed without the collector."""
    if type(value) is _Cut:
        return cut_from(*_unpacked(value.parts, functools.partial(_filled, groups)))
    return groups[value.group][value.place] if type(value) is _Slot else value


def _written(kernel: Any, args: Packed, keywords: Sequence[Any], completions: Sequence[Any]) -> list[Any]:
    """The tensors that any config may write, from the kernel's IR."""
    while isinstance(kernel, KernelWrapper):
        kernel = kernel.fn
    tensors: dict[int, Any] = {}
    arrays = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return max(example_of(value) or 0, 2)  # A 1 would become a constant, and might fold a store away.
        if not isinstance(value, torch.Tensor):
            return _specialized(value)
        try:
            require_resolved(value)
        except ValueError as error:
            raise LaunchError(f"an argument of {kernel.__name__}: {error}") from None
        arrays.append(np.empty(1, element_type(value.dtype).numpy))
        tensors[id(arrays[-1])] = value
        return arrays[-1]

    def unpacked(name: str | None, packed: Packed) -> Any:
        return _unpacked(packed, _specialized if name in kernel.constexpr_names else stand_in)

    names = [*kernel.arg_names, *[None] * len(args[1])]
    written, refusals = [], []
    for added in completions:
        named = {name: unpacked(name, packed) for name, packed in (*keywords, *added)}
        try:
            found = kernel.written_arrays(*map(unpacked, names, args[1]), warmup=True, **named)
        except (OutOfResources, StaticAssertionError) as refusal:  # Tuning skips such a config too.
            refusals.append(detached(refusal))
        else:
            written += [tensors[id(array.owner)] for array in found]
    if len(refusals) == len(completions):
        raise refusals[0]
    return written


def _keywords_of(kernel: Any, places: Sequence[int]) -> dict[str, Any]:
    remaining = list(places)
    keywords: dict[str, Any] = {}
    while isinstance(kernel, KernelWrapper):
        if isinstance(kernel, Autotuner):
            keywords |= kernel.configs[remaining.pop(0)].all_kwargs()
        kernel = kernel.fn
    return keywords


def _specialized(value: Any) -> Any:
    """A symbol's value now. The graph is then compiled again for any other."""
    for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool)):
        if isinstance(value, symbolic):
            return plain(value)
    return value


def _mapped(packed: Packed, change: Callable[[Any], Any]) -> Packed:
    tag, content = packed
    if tag in (TUPLE, DESCRIPTOR):
        return tag, [_mapped(item, change) for item in content]
    return VALUE, _held[content] if tag == HELD else change(content)


def _unpacked(packed: Packed, change: Callable[[Any], Any]) -> Any:
    tag, content = packed
    if tag in (TUPLE, DESCRIPTOR):
        items = [_unpacked(item, change) for item in content]
        return tuple(items) if tag == TUPLE else TensorDescriptor(*items)
    return _held[content] if tag == HELD else change(content)


library.impl("launch", _run, "CompositeExplicitAutograd")
torch.library.register_fake("tilec::launch", lambda *arguments: None, lib=library)
after_each_call(torch.ops.tilec.launch.default, keep_reads_alive)
