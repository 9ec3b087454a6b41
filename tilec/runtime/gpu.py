"""A compiled kernel on one GPU: loading it once, then launching it with as little work as possible."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.dtypes import DType
from tilec.errors import LaunchError, OutOfResources
from tilec.launch_plan import Grid, TensorMap
from tilec.runtime import driver
from tilec.runtime.driver import check
from tilec.runtime.grid import MAX_X

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

_SLOT_BYTES = 8
_TENSOR_MAP_BYTES = 128
_SHARED_WITHOUT_OPT_IN = 48 * 1024
_PORTABLE_CLUSTER = 8
_FLOAT_FORMATS = {"fp32": "f4x", "fp64": "d", "fp16": "e6x"}


class _Parameters(threading.local):
    """The parameters' bytes, and a table of their addresses. The driver reads them with the GIL released."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.storage = ctypes.create_string_buffer(sum(sizes) + 1)
        start = ctypes.addressof(self.storage)
        self.table = (ctypes.c_void_p * (len(sizes) + 1))(*(start + sum(sizes[:count]) for count in range(len(sizes))))
        self.both = self.storage, ctypes.addressof(self.table)


class LoadedKernel:
    def __init__(
        self, compiled: CompiledKernel, device: driver.Device, types: Sequence[DType], starts_early: bool = False
    ) -> None:
        """`starts_early` is `launch_pdl`. Code for sm_80 has no `gdc_wait`, so it always waits its turn."""
        self._starts_early = starts_early and compiled.options.is_hopper
        self.compiled, self.plan, self.device, self._types = compiled, compiled.plan, device, types
        self._api = driver.cuda()
        self._context = int(device.context)
        with device.current():
            self._function = self._load()
            self._resident_blocks = self._count_resident_blocks() if self.plan.persistent else 0

        maps, grid_extents = len(self.plan.tensor_maps), 3 * self.plan.persistent
        self._parameters = _Parameters(
            [_SLOT_BYTES] * len(types) + [_TENSOR_MAP_BYTES] * maps + [_SLOT_BYTES] * grid_extents
        )
        self._tail_format = f"{_TENSOR_MAP_BYTES}s" * maps + "q" * grid_extents
        self._pack = struct.Struct("<" + "".join(map(_slot_format, types)) + self._tail_format).pack_into

    def prepare(self, parameters: Sequence[Any], grid: Grid) -> tuple[Grid, list[bytes | int]]:
        """The grid of blocks, and the parameters that follow the kernel's own."""
        blocks = self.plan.blocks(grid, self._resident_blocks)
        if blocks[0] > MAX_X:
            raise LaunchError(f"the grid {grid} is too long for programs of {self.plan.blocks_per_program} blocks each")
        extras = self.plan.extra_parameters(parameters, grid)
        return blocks, [_encode(extra, self.device) if isinstance(extra, TensorMap) else extra for extra in extras]

    def launch(self, blocks: Grid, parameters: Sequence[Any], extras: Sequence[bytes | int], stream: int) -> None:
        api, plan = self._api, self.plan
        status, context = api.cuCtxGetCurrent()
        if status or int(context) != self._context:
            with self.device.current():
                return self.launch(blocks, parameters, extras, stream)
        storage, table = self._parameters.both
        try:
            self._pack(storage, 0, *parameters, *extras)
        except (OverflowError, struct.error):
            self._pack_with_numpy(storage, parameters, extras)
        if self._starts_early:
            result = api.cuLaunchKernelEx(self._early_start(blocks, stream), self._function, table, 0)
        else:
            result = api.cuLaunchKernel(
                self._function, *blocks, plan.threads, 1, 1, plan.shared_bytes, stream, table, 0
            )
        if result[0]:
            check(result, f"launching {plan.name}")

    def _early_start(self, blocks: Grid, stream: int) -> Any:
        """Lets the kernel start before the one ahead of it on the stream has ended."""
        api = self._api
        overlap = api.CUlaunchAttribute()
        overlap.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        launch = api.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.plan.threads, 1, 1
        launch.sharedMemBytes, launch.hStream = self.plan.shared_bytes, stream
        launch.attrs, launch.numAttrs = [overlap], 1
        return launch

    def _pack_with_numpy(self, storage: Any, parameters: Sequence[Any], extras: Sequence[bytes | int]) -> None:
        """For floats that `struct` has no format for, or will not round to infinity."""
        with np.errstate(over="ignore"):
            slots = [np.array(value).astype(dtype.numpy).tobytes() for value, dtype in zip(parameters, self._types)]
        struct.pack_into("<" + f"{_SLOT_BYTES}s" * len(slots) + self._tail_format, storage, 0, *slots, *extras)

    def _load(self) -> Any:
        api, plan, compiled = self._api, self.plan, self.compiled
        doing = f"loading {plan.name}"
        loaded = None
        if self.device.runs_cubins_of(compiled.options.target):
            loaded = api.cuModuleLoadData(compiled.asm["cubin"])
        if loaded is None or loaded[0]:  # A later GPU, or a driver older than ptxas: the driver assembles the PTX.
            loaded = api.cuModuleLoadData(compiled.asm["ptx"].encode() + b"\0")
        function = check(api.cuModuleGetFunction(check(loaded, doing), plan.name.encode()), doing)

        def allow(name: str, value: int) -> None:
            attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            check(api.cuFuncSetAttribute(function, attribute, value), doing)

        if plan.shared_bytes > _SHARED_WITHOUT_OPT_IN:
            allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", plan.shared_bytes)
        if plan.cluster > _PORTABLE_CLUSTER:
            allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return function

    def _count_resident_blocks(self) -> int:
        api, plan = self._api, self.plan
        doing = f"asking how many blocks of {plan.name} fit"
        if plan.cluster == 1:
            result = api.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, plan.threads, plan.shared_bytes)
            blocks = int(check(result, doing)) * self.device.multiprocessors
        else:
            cluster = api.CUlaunchAttribute()
            cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = plan.cluster, 1, 1
            shape = api.CUlaunchConfig()
            shape.gridDimX, shape.gridDimY, shape.gridDimZ = plan.cluster * self.device.multiprocessors, 1, 1
            shape.blockDimX, shape.blockDimY, shape.blockDimZ = plan.threads, 1, 1
            shape.sharedMemBytes, shape.attrs, shape.numAttrs = plan.shared_bytes, [cluster], 1
            blocks = int(check(api.cuOccupancyMaxActiveClusters(self._function, shape), doing)) * plan.cluster
        if not blocks:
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


@functools.lru_cache(maxsize=4096)
def _encode(tensor_map: TensorMap, device: driver.Device) -> bytes:
    api, rank = driver.cuda(), len(tensor_map.extents)
    # Elements are only moved, and the fill is zero, so their width is all that matters.
    element = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor_map.element_bytes}")
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle > 16 else "NONE"
    with device.current():
        result = api.cuTensorMapEncodeTiled(
            element,
            rank,
            tensor_map.address,
            [api.cuuint64_t(extent) for extent in tensor_map.extents],
            [api.cuuint64_t(stride) for stride in tensor_map.strides or (16,)],  # Rank 1 has none, but wants a list.
            [api.cuuint32_t(extent) for extent in tensor_map.box],
            [api.cuuint32_t(1)] * rank,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(check(result, f"encoding {tensor_map}").getPtr(), _TENSOR_MAP_BYTES)
