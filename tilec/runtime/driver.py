"""The CUDA driver: starting it, its errors, its devices and their contexts. Nothing here runs at import."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilec.errors import KernelFault, LaunchError, OutOfResources
from tilec.target import target_named

_FAULTS = (
    "CUDA_ERROR_ASSERT",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE",
    "CUDA_ERROR_LAUNCH_FAILED",
    "CUDA_ERROR_MISALIGNED_ADDRESS",
)


def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _why_no_gpu() -> str | None:
    try:
        (status,) = bindings().cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        return f"the NVIDIA driver did not load ({error})"
    if status:
        return f"the NVIDIA driver did not start ({status.name})"
    return None if check(bindings().cuDeviceGetCount()) else "the NVIDIA driver sees no GPU"


def has_gpu() -> bool:
    """Starts the driver, after which CUDA does not work in a forked child."""
    return _why_no_gpu() is None


def cuda() -> Any:
    """The driver's API, started."""
    if reason := _why_no_gpu():
        raise LaunchError(f"there is no GPU to run on: {reason}. TILEC_BACKEND=interp runs kernels on the CPU")
    return bindings()


def check(result: tuple[Any, ...], doing: str = "calling the driver") -> Any:
    """The value that a driver call gave, if it gave one."""
    status = result[0]
    if not status:
        return result[-1]
    if status.name in _FAULTS:
        raise KernelFault(
            f"a kernel failed on the GPU ({status.name}), and CUDA cannot be used again in this process. "
            "Run with TILEC_BACKEND=interp to find the line"
        )
    if status.name in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        raise OutOfResources(f"{status.name} while {doing}")
    hint = (
        ". CUDA does not work after fork; use the spawn method" if status.name == "CUDA_ERROR_NOT_INITIALIZED" else ""
    )
    raise LaunchError(f"{status.name} while {doing}{hint}")


@dataclass(frozen=True, eq=False)
class Device:
    ordinal: int
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that a block can opt in to."""
    context: Any

    def name(self) -> str:
        api = cuda()
        padded: bytes = check(api.cuDeviceGetName(256, check(api.cuDeviceGet(self.ordinal))))
        return padded.partition(b"\0")[0].decode(errors="replace").strip()

    def target(self, asked: str | None) -> str:
        gpu = f"GPU {self.ordinal} has compute capability {self.capability[0]}.{self.capability[1]}"
        if self.capability < (8, 0):
            raise LaunchError(f"{gpu}, and tilec needs 8.0 or later. TILEC_BACKEND=interp runs kernels on the CPU")
        is_hopper = self.capability == (9, 0)
        if asked and target_named(asked).is_hopper and not is_hopper:
            raise LaunchError(f"TILEC_TARGET is {asked}, which runs only on Hopper, but {gpu}")
        return asked or ("sm_90a" if is_hopper else "sm_80")

    def shared_limit(self, target: str) -> int | None:
        return self.shared_bytes if self.shared_bytes < target_named(target).shared_bytes else None

    def runs_cubins_of(self, target: str) -> bool:
        return self.capability[0] == (9 if target_named(target).is_hopper else 8)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current in this thread, and then restores the caller's."""
        check(cuda().cuCtxPushCurrent(self.context), f"switching to GPU {self.ordinal}")
        try:
            yield
        finally:
            cuda().cuCtxPopCurrent()


def device_attribute(ordinal: int, name: str) -> int:
    api = cuda()
    attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(api.cuDeviceGetAttribute(attribute, check(api.cuDeviceGet(ordinal)))))


@functools.cache
def device(ordinal: int) -> Device:
    api = cuda()
    handle = check(api.cuDeviceGet(ordinal), f"looking for GPU {ordinal}")
    ask = functools.partial(device_attribute, ordinal)
    return Device(
        ordinal,
        (ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")),
        ask("MULTIPROCESSOR_COUNT"),
        ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        check(api.cuDevicePrimaryCtxRetain(handle), f"starting GPU {ordinal}"),
    )


def current_device() -> Device:
    """This thread's device, or the first if it has none."""
    status, ordinal = cuda().cuCtxGetDevice()
    return device(0 if status else int(ordinal))


def device_holding(address: int) -> int:
    api = cuda()
    status, ordinal = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError(f"CUDA does not know its address ({status.name})")
    return int(ordinal)


def order_streams(first: int, then: int) -> None:
    """Makes later work on `then` wait for what is on `first` now. Needs the context to be current."""
    api = cuda()
    event = check(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    try:
        check(api.cuEventRecord(event, first), "ordering two streams")
        check(api.cuStreamWaitEvent(then, event, 0), "ordering two streams")
    finally:
        api.cuEventDestroy(event)
