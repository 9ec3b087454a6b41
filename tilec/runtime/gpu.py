"""A compiled kernel on one GPU: loading it once, then launching it with as little work as possible."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.dtypes import DType
from tilec.errors import LaunchError, OutOfResources
from tilec.launch_plan import Grid, LaunchPlan, evaluate, is_mappable
from tilec.runtime import driver
from tilec.runtime.driver import check
from tilec.runtime.grid import MAX_X, checked_grid
from tilec.runtime.memo import remember
from tilec.runtime.tensor_maps import MAP_BYTES, MapEncoder

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

SHARED_WITHOUT_OPT_IN = 48 * 1024
PORTABLE_CLUSTER = 8
_SLOT_BYTES = 8
_FLOAT_FORMATS = {"fp32": "f4x", "fp64": "d", "fp16": "e6x"}
# CUlaunchConfig is the blocks, threads and shared bytes; then the stream; then the attributes and their count.
_CONFIG_SHAPE, _CONFIG_ATTRIBUTES = struct.Struct("<7I4x"), struct.Struct("<QI4x")
_CONFIG_BYTES = _CONFIG_SHAPE.size + _SLOT_BYTES + _CONFIG_ATTRIBUTES.size
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_EARLY_START = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)  # A CUlaunchAttribute.


class _Scratch(threading.local):
    """What the driver reads and writes during a launch. Threads launch at once, so each has its own.

    It holds the tensor maps, a persistent kernel's grid, the CUlaunchConfig, and the kernel's own parameters.
    """

    def __init__(self, plan: LaunchPlan, own_parameters: int) -> None:
        maps, extents = len(plan.tensor_maps), 3 * plan.persistent
        sizes = [MAP_BYTES] * maps + [_SLOT_BYTES] * extents + [_CONFIG_BYTES] + [_SLOT_BYTES] * own_parameters
        storage = ctypes.create_string_buffer(sum(sizes) + MAP_BYTES)
        skipped = -ctypes.addressof(storage) % MAP_BYTES
        places = list(itertools.accumulate(sizes[:-1], initial=ctypes.addressof(storage) + skipped))
        added, (config, *own) = places[: maps + extents], places[maps + extents :]
        table, context = (ctypes.c_void_p * len(places))(*own, *added), ctypes.c_void_p()
        self.maps = [ctypes.c_void_p(place) for place in added[:maps]]
        self.parts = memoryview(storage)[skipped:], ctypes.c_void_p(config), table, context, ctypes.byref(context)


class LoadedKernel:
    """Launches that it cannot serve go to `without(feature)`. The code is loaded at the first that it can."""

    def __init__(
        self,
        compiled: CompiledKernel,
        device: driver.Device,
        types: Sequence[DType],
        without: Callable[[str], LoadedKernel],
        starts_early: bool = False,
    ) -> None:
        """`starts_early` is `launch_pdl`. Code for sm_80 has no `gdc_wait`, so it always waits its turn."""
        plan = compiled.plan
        self._compiled, self._plan, self._device, self._types = compiled, plan, device, types
        self._without = functools.cache(without)
        self._calls, self._context = driver.direct_calls(), int(device.context)
        is_early = starts_early and compiled.options.is_hopper
        self._attributes = _CONFIG_ATTRIBUTES.pack(ctypes.addressof(_EARLY_START) if is_early else 0, is_early)
        self._scratch = _Scratch(plan, len(types))
        prepared_bytes = MAP_BYTES * len(plan.tensor_maps) + 3 * _SLOT_BYTES * plan.persistent + _CONFIG_SHAPE.size
        self._leading_format = f"<{prepared_bytes}sQ{_CONFIG_ATTRIBUTES.size}s"
        self._pack = struct.Struct(self._leading_format + "".join(map(_slot_format, types))).pack_into

        self._sizes_in = _getter(plan.size_arguments)
        self._sizes_and_addresses_in = _getter(plan.size_arguments | plan.address_arguments)
        self._shaped: dict[Any, tuple[list[MapEncoder], bytes]] = {}
        self._prepared: dict[Any, bytes | LoadedKernel] = {}
        """All that comes before the stream in the scratch; or who serves instead."""

    def launch(self, grid: tuple[Any, ...], stream: int, parameters: Sequence[Any]) -> CompiledKernel | None:
        """Every launch on a GPU ends here. It neither allocates nor waits."""
        storage, config, table, context, context_pointer = self._scratch.parts
        calls = self._calls
        if calls.get_context(context_pointer) or context.value != self._context:
            with self._device.current():
                return self.launch(grid, stream, parameters)
        try:
            prepared = self._prepared.get((grid, self._sizes_and_addresses_in(parameters)))
        except TypeError:
            prepared = None
        if type(prepared) is not bytes:
            prepared = prepared or self._prepare(grid, parameters)
            if isinstance(prepared, LoadedKernel):
                return prepared.launch(grid, stream, parameters)
            if prepared is None:
                return None
        try:
            self._pack(storage, 0, prepared, stream, self._attributes, *parameters)
        except (OverflowError, struct.error):
            self._pack_with_numpy(storage, prepared, stream, parameters)
        if status := calls.launch(config, self._function, table, None):
            driver.check_status(status, f"launching {self._plan.name}")
        return self._compiled

    def _prepare(self, grid: tuple[Any, ...], parameters: Sequence[Any]) -> bytes | LoadedKernel | None:
        plan, extents = self._plan, checked_grid(grid)
        if 0 in extents:
            return None
        addresses = [evaluate(each.address, parameters) for each in plan.tensor_maps]
        sizes = extents, self._sizes_in(parameters)
        shaped = self._shaped.get(sizes)
        key = extents[: len(grid)], self._sizes_and_addresses_in(parameters)
        if shaped is None or not all(map(is_mappable, addresses)):
            if feature := plan.refused_feature(parameters, extents):
                return remember(self._prepared, key, self._without(feature))
            shaped = remember(self._shaped, sizes, self._shape(extents, parameters))
        encoders, rest = shaped
        for encoder, place, address in zip(encoders, self._scratch.maps, addresses):
            encoder.encode(place, address)
        return remember(self._prepared, key, self._scratch.parts[0][: MAP_BYTES * len(encoders)].tobytes() + rest)

    def _shape(self, grid: Grid, parameters: Sequence[Any]) -> tuple[list[MapEncoder], bytes]:
        plan = self._plan
        blocks = plan.blocks(grid, self._resident_blocks)
        if blocks[0] > MAX_X:
            raise LaunchError(f"the grid {grid} is too long for programs of {plan.blocks_per_program} blocks each")
        extents = struct.pack("<3q", *grid) if plan.persistent else b""
        encoders = [MapEncoder(each.bind(parameters)) for each in plan.tensor_maps]
        return encoders, extents + _CONFIG_SHAPE.pack(*blocks, plan.threads, 1, 1, plan.shared_bytes)

    def _pack_with_numpy(self, storage: Any, prepared: bytes, stream: int, parameters: Sequence[Any]) -> None:
        """For floats that `struct` has no format for, or will not round to infinity."""
        with np.errstate(over="ignore"):
            slots = [np.array(value).astype(dtype.numpy).tobytes() for value, dtype in zip(parameters, self._types)]
        layout = self._leading_format + f"{_SLOT_BYTES}s" * len(slots)
        struct.pack_into(layout, storage, 0, prepared, stream, self._attributes, *slots)

    @functools.cached_property
    def _function(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(int(load_function(self._compiled, self._device)))

    @functools.cached_property
    def _resident_blocks(self) -> int:
        return _count_resident_blocks(self._compiled, self._device) if self._plan.persistent else 0


def load_function(compiled: CompiledKernel, device: driver.Device) -> Any:
    """The context is current. Code is never unloaded, as a CUDA graph may hold it, but equal code is loaded once."""
    api, plan = driver.cuda(), compiled.plan
    doing = f"loading {plan.name}"
    digest = hashlib.sha256(f"{compiled.options.enable_fp_fusion} {compiled.asm['ptx']}".encode()).digest()
    if digest not in device.modules:
        loaded = None
        if device.runs_cubins_of(compiled.options.target):
            loaded = api.cuModuleLoadData(compiled.asm["cubin"])
        if loaded is None or loaded[0]:  # A later GPU, or a driver older than ptxas: the driver assembles the PTX.
            loaded = api.cuModuleLoadData(compiled.asm["ptx"].encode() + b"\0")
        device.modules.setdefault(digest, check(loaded, doing))
    function = check(api.cuModuleGetFunction(device.modules[digest], plan.name.encode()), doing)

    def allow(name: str, value: int) -> None:
        attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        check(api.cuFuncSetAttribute(function, attribute, value), doing)

    if plan.shared_bytes > SHARED_WITHOUT_OPT_IN:
        allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", plan.shared_bytes)
    if plan.cluster > PORTABLE_CLUSTER:
        allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
    return function


def _count_resident_blocks(compiled: CompiledKernel, device: driver.Device) -> int:
    api, plan, function = driver.cuda(), compiled.plan, load_function(compiled, device)
    doing = f"asking how many blocks of {plan.name} fit"
    if plan.cluster == 1:
        result = api.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, plan.threads, plan.shared_bytes)
        blocks = int(check(result, doing)) * device.multiprocessors
    else:
        cluster = api.CUlaunchAttribute()
        cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = plan.cluster, 1, 1
        shape = api.CUlaunchConfig()
        shape.gridDimX, shape.gridDimY, shape.gridDimZ = plan.cluster * device.multiprocessors, 1, 1
        shape.blockDimX, shape.blockDimY, shape.blockDimZ = plan.threads, 1, 1
        shape.sharedMemBytes, shape.attrs, shape.numAttrs = plan.shared_bytes, [cluster], 1
        blocks = int(check(api.cuOccupancyMaxActiveClusters(function, shape), doing)) * plan.cluster
    if not blocks:
        raise OutOfResources(
            f"no block of {plan.name} fits on this GPU, with {plan.threads} threads and {plan.shared_bytes} bytes "
            "of shared memory; use fewer warps, fewer stages or smaller tiles"
        )
    return blocks


def _getter(positions: Collection[int]) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(*sorted(positions)) if positions else len


def _slot_format(dtype: DType) -> str:
    """The driver reads as many of a slot's first bytes as the parameter has, which for an integer are its low ones."""
    if dtype.is_floating():
        return _FLOAT_FORMATS.get(dtype.name, f"{_SLOT_BYTES}s")
    return "q" if dtype.is_int_signed() else "Q"
