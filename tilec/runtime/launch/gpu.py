"""A compiled kernel on one GPU: loading it once, then launching it with as little work as possible."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.dtypes import DType
from tilec.errors import LaunchError, OutOfResources
from tilec.launch_plan import Grid, LaunchPlan, evaluate
from tilec.runtime import driver
from tilec.runtime.driver import check
from tilec.runtime.grid import MAX_X, checked_grid
from tilec.runtime.launch.generated import define, listed
from tilec.runtime.launch.memo import remember
from tilec.runtime.launch.tensor_maps import MAP_BYTES, MapsByAddress, Unmappable

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

SHARED_WITHOUT_OPT_IN = 48 * 1024
PORTABLE_CLUSTER = 8
_NO_SUCH_CLUSTER = "CUDA_ERROR_INVALID_CLUSTER_SIZE"
_WRONG_PLACE = ("CUDA_ERROR_INVALID_HANDLE", "CUDA_ERROR_INVALID_CONTEXT", _NO_SUCH_CLUSTER)
"""What a launch may get for a stream of another context."""
_SLOT_BYTES = 8
_FLOAT_FORMATS = {"fp32": "f4x", "fp64": "d", "fp16": "e6x"}
# CUlaunchConfig is the blocks, threads and shared bytes; then the stream; then the attributes and their count.
_CONFIG_SHAPE, _CONFIG_ATTRIBUTES = struct.Struct("<7I4x"), struct.Struct("<QI4x")
_CONFIG_BYTES = _CONFIG_SHAPE.size + _SLOT_BYTES + _CONFIG_ATTRIBUTES.size
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_EARLY_START = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)  # A CUlaunchAttribute.

_TEMPLATE = """
def launch(grid, stream, {parameters}):
    storage, config, table, context, context_pointer = scratch.parts
    if calls.get_context(context_pointer) or context.value != {context}:
        return in_current_context(grid, stream, {parameters})
    try:
        shape = shapes.get(({key}))
    except TypeError:
        shape = None
    if type(shape) is not tuple:
        shape = shape or find_shape(grid, ({parameters}))
        if type(shape) is not tuple:
            return shape(grid, stream, {parameters})
    function, blocks, {maps} = shape
    try:
        pack(storage, 0, {encoded}blocks, stream, attributes, {parameters})
    except (Unmappable, ZeroDivisionError):
        return without("tma")(grid, stream, {parameters})
    except (OverflowError, PackingError):
        pack_with_numpy(storage, ({encoded}blocks, stream, attributes), ({parameters}))
    if status := calls.launch(config, function, table, None):
        return after_failure(status, grid, stream, {parameters})
    return compiled
"""
Launch = Callable[..., "CompiledKernel | None"]


class _Scratch(threading.local):
    """What the driver reads and writes during a launch. Threads launch at once, so each has its own.

    It holds the tensor maps, a persistent kernel's grid, the CUlaunchConfig, and the kernel's own parameters.
    """

    def __init__(self, plan: LaunchPlan, own_parameters: int) -> None:
        maps, extents = len(plan.tensor_maps), 3 * plan.persistent
        sizes = [MAP_BYTES] * maps + [_SLOT_BYTES] * extents + [_CONFIG_BYTES] + [_SLOT_BYTES] * own_parameters
        storage, start = driver.aligned_buffer(sum(sizes), MAP_BYTES)
        places = list(itertools.accumulate(sizes[:-1], initial=start))
        added, (config, *own) = places[: maps + extents], places[maps + extents :]
        table, context = (ctypes.c_void_p * len(places))(*own, *added), ctypes.c_void_p()
        self.parts = storage, driver.pointer(config), ctypes.byref(table), context, ctypes.byref(context)


class LoadedKernel:
    """Launches that it cannot serve go to `without(feature)`, and others to `for_grid(grid)` if that offers a variant.

    The code is loaded at the first launch that it keeps.
    It is for the device's primary context, and has a sibling for each other context that a launch is made in.
    """

    def __init__(
        self,
        compiled: CompiledKernel,
        device: driver.Device,
        types: Sequence[DType],
        without: Callable[[str], Launch],
        for_grid: Callable[[Grid], Launch | None],
        starts_early: bool = False,
        context: driver.Context | None = None,
    ) -> None:
        """`starts_early` is `launch_pdl`. Code for a target with no `gdc_wait` always waits its turn."""
        plan = compiled.plan
        self._compiled, self._plan, self._device, self._types = compiled, plan, device, types
        self._context, self._starts_early = context or device.primary, starts_early
        self._siblings, self._for_grid = {self._context: self}, for_grid
        self._without, self._sizes = functools.cache(without), sorted(plan.size_arguments)
        self._shapes: dict[Any, tuple[Any, ...] | Launch] = {}
        """For a grid and sizes: the function, its blocks as packed, and its tensor maps. Or what launches instead."""
        block_bytes = 3 * _SLOT_BYTES * plan.persistent + _CONFIG_SHAPE.size
        self._leading_format = f"<{f'{MAP_BYTES}s' * len(plan.tensor_maps)}{block_bytes}sQ{_CONFIG_ATTRIBUTES.size}s"
        self.launch = self._write_launch(starts_early and compiled.options.gpu.has_dependent_launch)
        """Takes the grid, the stream and then the parameters. It neither allocates nor waits."""

    def _write_launch(self, is_early: bool) -> Launch:
        parameters = listed(f"p{index}" for index in range(len(self._types)))
        addresses = [
            f"p{each.address[1]}"
            if isinstance(each.address, Sequence) and each.address[0] == "argument"
            else f"evaluate({each.address!r}, ({parameters}))"
            for each in self._plan.tensor_maps
        ]
        source = _TEMPLATE.format(
            parameters=parameters,
            context=int(self._context.handle),
            key=", ".join(["grid", *(f"p{index}" for index in self._sizes)]),
            maps=listed(f"maps{index}" for index in range(len(addresses))),
            encoded=listed(f"maps{index}[{address}]" for index, address in enumerate(addresses)),
        )
        namespace = {
            "after_failure": self._after_failure,
            "attributes": _CONFIG_ATTRIBUTES.pack(ctypes.addressof(_EARLY_START) if is_early else 0, is_early),
            "calls": driver.direct_calls(),
            "compiled": self._compiled,
            "evaluate": evaluate,
            "find_shape": self._find_shape,
            "in_current_context": self._in_current_context,
            "pack": struct.Struct(self._leading_format + "".join(map(_slot_format, self._types))).pack_into,
            "pack_with_numpy": self._pack_with_numpy,
            "PackingError": struct.error,
            "scratch": _Scratch(self._plan, len(self._types)),
            "shapes": self._shapes,
            "Unmappable": Unmappable,
            "without": self._without,
        }
        return define(source, namespace)

    def _in_current_context(self, *arguments: Any) -> CompiledKernel | None:
        """Launches in the thread's context, or in the primary one if that is not a context of this device."""
        if (context := self._device.current_context()) is None:
            with driver.in_context(self._device.primary.handle):
                return self.launch(*arguments)
        if context not in self._siblings:
            same = self._compiled, self._device, self._types, self._without, self._for_grid, self._starts_early
            self._siblings[context] = LoadedKernel(*same, context)
        return self._siblings[context].launch(*arguments)

    def _after_failure(self, status: int, grid: Any, stream: int, *parameters: Any) -> CompiledKernel | None:
        """Retries if the stream is of another context or the cluster is too large. Both are too rare to check ahead."""
        error = driver.bindings().CUresult(status).name
        if error in _WRONG_PLACE and (context := driver.other_context_of(stream)) is not None:
            with driver.in_context(context):
                if self._device.current_context():
                    return self._in_current_context(grid, stream, *parameters)
        if error == _NO_SUCH_CLUSTER and self._plan.cluster > 1:
            self._resident_blocks = 0
            self._shapes.clear()
            return self.launch(grid, stream, *parameters)
        driver.check_status(status, f"launching {self._plan.name}")
        return None

    def _find_shape(self, asked: tuple[Any, ...], parameters: Sequence[Any]) -> tuple[Any, ...] | Launch:
        plan, grid = self._plan, checked_grid(asked)
        if 0 in grid:
            return lambda *arguments: None
        key = (grid[: len(asked)], *[parameters[index] for index in self._sizes]) if self._sizes else grid[: len(asked)]
        if suited := self._for_grid(grid):
            return remember(self._shapes, key, suited)
        if feature := plan.refused_feature(parameters, grid):
            if feature == "tma" and not plan.has_mappable_addresses(parameters):  # The key says nothing of those.
                return self._without(feature)
            return remember(self._shapes, key, self._without(feature))
        if plan.cluster > 1 and not self._resident_blocks:
            smaller = "cluster_limit" if plan.blocks_per_program > 1 else "multicast"
            return remember(self._shapes, key, self._without(smaller))
        blocks = plan.blocks(grid, self._resident_blocks)
        if blocks[0] > MAX_X:
            raise LaunchError(f"the grid {grid} is too long for programs of {plan.blocks_per_program} blocks each")
        extents = struct.pack("<3q", *grid) if plan.persistent else b""
        packed = extents + _CONFIG_SHAPE.pack(*blocks, plan.threads, 1, 1, plan.shared_bytes)
        maps = [MapsByAddress(each.bind(parameters)) for each in plan.tensor_maps]
        return remember(self._shapes, key, (self._function, packed, *maps))

    def _pack_with_numpy(self, storage: Any, leading: Sequence[Any], parameters: Sequence[Any]) -> None:
        """For floats that `struct` has no format for, or will not round to infinity."""
        with np.errstate(over="ignore"):
            slots = [np.array(value).astype(dtype.numpy).tobytes() for value, dtype in zip(parameters, self._types)]
        struct.pack_into(self._leading_format + f"{_SLOT_BYTES}s" * len(slots), storage, 0, *leading, *slots)

    @functools.cached_property
    def _function(self) -> Any:
        return driver.pointer(int(load_function(self._compiled, self._device)))

    @functools.cached_property
    def _resident_blocks(self) -> int:
        """How many blocks run at once, where that matters. It is 0 if the context has no room for one cluster."""
        if self._plan.programs_per_block > 1 or (self._plan.cluster == 1 and not self._plan.persistent):
            return 0
        return count_resident_blocks(self._compiled, self._device, self._context.multiprocessors)


def load_function(compiled: CompiledKernel, device: driver.Device) -> Any:
    """Loads it into the current context, once for equal code. It is never unloaded, as a CUDA graph may hold it."""
    api, plan, modules = driver.cuda(), compiled.plan, (device.current_context() or device.primary).modules
    doing = f"loading {plan.name}"
    digest = hashlib.sha256(f"{compiled.options.enable_fp_fusion} {compiled.asm['ptx']}".encode()).digest()
    if digest not in modules:
        loaded = None
        if device.runs_cubins_of(compiled.options.gpu):
            loaded = api.cuModuleLoadData(compiled.asm["cubin"])
        if loaded is None or loaded[0]:  # A later GPU, or a driver older than ptxas: the driver assembles the PTX.
            loaded = api.cuModuleLoadData(compiled.asm["ptx"].encode() + b"\0")
        modules.setdefault(digest, check(loaded, doing))
    function = check(api.cuModuleGetFunction(modules[digest], plan.name.encode()), doing)

    def allow(name: str, value: int) -> None:
        attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        check(api.cuFuncSetAttribute(function, attribute, value), doing)

    if plan.shared_bytes > SHARED_WITHOUT_OPT_IN:
        allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", plan.shared_bytes)
    if plan.cluster > PORTABLE_CLUSTER:
        allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
    return function


def count_resident_blocks(compiled: CompiledKernel, device: driver.Device, multiprocessors: int) -> int:
    api, plan, function = driver.cuda(), compiled.plan, load_function(compiled, device)
    doing = f"asking how many blocks of {plan.name} fit"

    def count_lone_blocks() -> int:
        result = api.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, plan.threads, plan.shared_bytes)
        return int(check(result, doing)) * multiprocessors

    if plan.cluster > 1:
        cluster = api.CUlaunchAttribute()
        cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = plan.cluster, 1, 1
        shape = api.CUlaunchConfig()
        shape.gridDimX, shape.gridDimY, shape.gridDimZ = plan.cluster * multiprocessors, 1, 1
        shape.blockDimX, shape.blockDimY, shape.blockDimZ = plan.threads, 1, 1
        shape.sharedMemBytes, shape.attrs, shape.numAttrs = plan.shared_bytes, [cluster], 1
        result = api.cuOccupancyMaxActiveClusters(function, shape)
        clusters = 0 if result[0].name == _NO_SUCH_CLUSTER else int(check(result, doing))
        if multiprocessors < device.multiprocessors:  # The driver may have counted the whole device's multiprocessors.
            clusters = min(clusters, count_lone_blocks() // plan.cluster)
        return clusters * plan.cluster
    if not (blocks := count_lone_blocks()):
        raise OutOfResources(
            f"no block of {plan.name} fits on this GPU, with {plan.threads} threads and {plan.shared_bytes} bytes "
            "of shared memory; use fewer warps, fewer stages or smaller tiles"
        )
    return blocks


def _slot_format(dtype: DType) -> str:
    """The driver reads as many of a slot's first bytes as the parameter has, which for an integer are its low ones."""
    if dtype.is_floating():
        return _FLOAT_FORMATS.get(dtype.name, f"{_SLOT_BYTES}s")
    return "q" if dtype.is_int_signed() else "Q"
