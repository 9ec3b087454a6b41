"""The least time that memory and the tensor cores allow a launch, from a run that counts its bytes and products."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from mlir import ir

import tilec
from tilec.analysis.memory import parameters_behind
from tilec.backend.compiler import CompiledKernel
from tilec.ir import builder
from tilec.ir.context import ir_scope
from tilec.ir.declare import Op
from tilec.ir.module import kernel_of, parameters_of
from tilec.ir.ops import Access, AnyAtomic, Atomic, Dot, Load, PtrCast, Store
from tilec.ir.rewrite import erase, sweep
from tilec.ir.traverse import walk
from tilec.ir.types import bytes_of, named, pointee_of, pointer_to, size_of
from tilec.ir.upstream import While
from tilec.testing import do_bench

_COPIED_BYTES, _SIDE = 1 << 28, 8192


def writes_through_tables(compiled: CompiledKernel) -> bool:
    """Whether it writes at addresses that it loads, which may lie outside any copy of its arguments."""
    with ir_scope():
        module = ir.Module.parse(compiled.asm["tile"])
        return any(parameters_behind(op.pointer) is None for op in walk(kernel_of(module), Store, AnyAtomic))


class Work(NamedTuple):
    bytes: int
    flops: int
    memory_microseconds: float
    tensor_microseconds: float
    """The least that each would take."""


def count_work(kernel: tilec.JITFunction, grid: Any, arguments: Mapping[str, Any]) -> Work:
    """It may write the arguments."""
    counters = torch.zeros(2 * _most_parameters(arguments) + 2, dtype=torch.int64, device="cuda")
    names, start = list[str](), counters.data_ptr()

    def count(op: Op, index: int, amount: int) -> None:
        with builder.before(op):
            address = builder.constant(start + 8 * index, "i64")
            pointer, always = PtrCast(address, pointer_to(named("i64"))).result, builder.constant(1, "i1")
            Atomic(pointer, always, builder.constant(amount, "i64"), named("i64"), "add", order="relaxed")

    @tilec.tile_pass
    def add_counters(module: ir.Module) -> None:
        function = kernel_of(module)
        names[:] = [parameter.name for parameter in parameters_of(function)]
        for op in walk(function, Access):
            for parameter in sorted(parameters_behind(op.pointer) or ())[:1]:
                size = size_of(op.pointer) * bytes_of(pointee_of(op.pointer))
                count(op, 2 + 2 * parameter + (not isinstance(op, Load)), size)
        for dot in walk(function, Dot):
            if dot.precision != "ieee":
                products = size_of(dot.result) * len(dot.depths)
                count(dot, 0, products * bytes_of(dot.a) * (1 + 2 * (dot.precision == "tf32x3")))
                count(dot, 1, 2 * products)
        for store in [] if walk(function, While) else walk(function, Store):
            erase(store)  # Then little is left to compile.
        sweep(function)

    kernel[grid](**{**arguments, "planning": "given", "pipeline": [add_counters, *tilec.default_pipeline()]})
    products, flops, *counted = counters.tolist()
    sizes = [_bytes_in(_argument_named(name, arguments)) for name in names for _ in ("read", "written")]
    moved = sum(map(min, sizes, counted))
    return Work(moved, flops, moved / _bytes_per_microsecond(), products / _products_per_microsecond())


def _argument_named(name: str, arguments: Mapping[str, Any]) -> Any:
    """An item of a tuple is named as `pair[0]`."""
    whole, *path = name.replace("]", "").split("[")
    found = arguments.get(whole)
    for step in path:
        found = found[int(step)] if isinstance(found, tuple) and step.isdigit() else found
    return found


def _most_parameters(value: Any) -> int:
    if isinstance(value, tuple | Mapping):
        return sum(map(_most_parameters, value.values() if isinstance(value, Mapping) else value))
    return 1 + 2 * len(value.shape) if isinstance(value, tilec.TensorDescriptor) else 1


def _bytes_in(value: Any) -> int:
    """However often a tensor is read, only its distinct elements must come from memory."""
    if not isinstance(value := getattr(value, "base", value), torch.Tensor):
        return 0
    return int(torch.Size(n for n, stride in zip(value.shape, value.stride()) if stride).numel() * value.itemsize)


@functools.cache
def _bytes_per_microsecond() -> float:
    source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device="cuda")
    return float(2 * _COPIED_BYTES / do_bench(lambda: target.copy_(source), 1, 5, return_mode="min") / 1e3)


@functools.cache
def _products_per_microsecond() -> float:
    """Weighted by the bytes of an operand's element, as the tensor cores' rates are."""
    generator = torch.Generator("cuda")  # The program's own random numbers must not change.
    a, b = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device="cuda", generator=generator)
    return float(2 * _SIDE**3 / do_bench(lambda: a @ b, 1, 10, return_mode="min") / 1e3)
