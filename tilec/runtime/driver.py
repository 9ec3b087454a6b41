"""The CUDA driver: starting it, its errors, its devices and their contexts. Nothing here runs at import."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilec import config
from tilec.errors import KernelFault, LaunchError, OutOfResources
from tilec.target import target_named

OLDEST_DRIVER = (12, 4)  # The first to read the PTX version that Hopper's kernels use.
_AFTER_FORK = (
    "CUDA was started before this process was forked, and does not work in it. "
    'Start processes with the "spawn" method, or fork before the first use of the GPU'
)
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


@dataclass
class DirectCalls:
    """What launches call. Through ctypes, with arguments converted ahead, they skip most of the bindings' cost."""

    get_context: Callable[..., int]
    launch: Callable[..., int]
    encode_tensor_map: Callable[..., int]


@functools.cache
def direct_calls() -> DirectCalls:
    # A launch blocks while the queue is full, so it alone lets other threads run.
    quick, blocking = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
    return DirectCalls(quick.cuCtxGetCurrent, blocking.cuLaunchKernelEx, quick.cuTensorMapEncodeTiled)


pointer: Callable[[int], Any] = ctypes.c_void_p.from_param
"""An address in the form that a direct call takes fastest. A plain integer would be cut to 32 bits."""


def aligned_buffer(size: int, alignment: int) -> tuple[memoryview, int]:
    """On the host, with its address."""
    storage = ctypes.create_string_buffer(size + alignment)
    skipped = -ctypes.addressof(storage) % alignment
    return memoryview(storage)[skipped : skipped + size], ctypes.addressof(storage) + skipped


_is_forked = False


def _refuse_after_fork(*arguments: Any) -> int:
    raise LaunchError(_AFTER_FORK)


def _note_fork() -> None:
    global _is_forked
    _is_forked = True
    if direct_calls.cache_info().currsize:
        direct_calls().get_context = _refuse_after_fork


@functools.cache
def _why_no_gpu() -> str | None:
    try:
        (status,) = bindings().cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        return f"the NVIDIA driver did not load ({error})"
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":  # As when a framework started it in the parent.
        return f"the NVIDIA driver did not start ({status.name}), perhaps because {_AFTER_FORK}"
    if status:
        return f"the NVIDIA driver did not start ({status.name})"
    os.register_at_fork(after_in_child=_note_fork)
    return None if check(bindings().cuDeviceGetCount()) else "the NVIDIA driver sees no GPU"


def has_gpu() -> bool:
    """Starts the driver, after which CUDA does not work in a forked child."""
    return _why_no_gpu() is None


def active_backend() -> str:
    """What a launch would run on now: "cuda", "interp" or "sim"."""
    return config.backend() or ("cuda" if has_gpu() else "interp")


def cuda() -> Any:
    """The driver's API, started."""
    if reason := _why_no_gpu():
        raise LaunchError(f"there is no GPU to run on: {reason}. TILEC_BACKEND=interp runs kernels on the CPU")
    if _is_forked:
        _refuse_after_fork()
    return bindings()


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. Raises LaunchError if that is too old."""
    number = int(check(cuda().cuDriverGetVersion()))
    major, minor = number // 1000, number % 1000 // 10
    if (major, minor) < OLDEST_DRIVER:
        raise LaunchError(
            f"the NVIDIA driver is for CUDA {major}.{minor}; install one for {OLDEST_DRIVER[0]}.{OLDEST_DRIVER[1]} "
            "or newer. TILEC_BACKEND=interp runs kernels on the CPU"
        )
    return major, minor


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
    raise LaunchError(f"{status.name} while {doing}")


def check_status(status: int, doing: str) -> None:
    """For a direct call."""
    check((bindings().CUresult(status),), doing)


@dataclass(frozen=True, eq=False)
class Device:
    ordinal: int
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that a block can opt in to."""
    context: Any
    modules: dict[bytes, Any] = field(default_factory=dict)
    """The code that is loaded, by its digest."""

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
    version()
    count = check(api.cuDeviceGetCount())
    if not isinstance(ordinal, int) or not 0 <= ordinal < count:
        raise LaunchError(f"there is no GPU {ordinal!r}; the last is GPU {count - 1}")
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
    api = cuda()
    # Asking for the device of no context would do, but compute-sanitizer counts that as an error.
    has_context = int(check(api.cuCtxGetCurrent()))
    return device(int(check(api.cuCtxGetDevice())) if has_context else 0)


def device_holding(address: int) -> int:
    api = cuda()
    status, ordinal = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError(f"CUDA does not know its address ({status.name})")
    return int(ordinal)
