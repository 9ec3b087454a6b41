"""The CUDA driver: starting it, its errors, its devices and their contexts. Nothing here runs at import."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tilec import config
from tilec.errors import KernelFault, LaunchError, OutOfResources
from tilec.targets import Target, target_for, target_named

OLDEST_DRIVER = (12, 4)  # The first to read the PTX version that Hopper's kernels use.
_SECOND_ELAPSED_TIME = (12, 8)  # Added cuEventElapsedTime_v2, the only version that recent bindings look for.
_DEFAULT_STREAMS = (0, 1, 2)  # Null, legacy and per-thread: each means that of the current context.
_LIBRARY = "libcuda.so.1"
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
    quick, blocking = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)
    return DirectCalls(quick.cuCtxGetCurrent, blocking.cuLaunchKernelEx, quick.cuTensorMapEncodeTiled)


pointer: Callable[[int], Any] = ctypes.c_void_p.from_param
"""An address in the form that a direct call takes fastest. A plain integer would be cut to 32 bits."""


def aligned_buffer(size: int, alignment: int) -> tuple[memoryview, int]:
    """A buffer on the host, and its address."""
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
    """As `check`, for the integer that a call through ctypes returns."""
    check((bindings().CUresult(status),), doing)


def elapsed_milliseconds(start: Any, end: Any) -> float:
    """The time between two events that the GPU has passed."""
    if version() >= _SECOND_ELAPSED_TIME:
        return float(check(cuda().cuEventElapsedTime(start, end), "timing"))
    elapsed, first_version = ctypes.c_float(), ctypes.CDLL(_LIBRARY).cuEventElapsedTime
    check_status(first_version(ctypes.byref(elapsed), pointer(int(start)), pointer(int(end))), "timing")
    return elapsed.value


@contextmanager
def in_context(handle: Any) -> Iterator[None]:
    """Makes a context current in this thread, and then restores the caller's."""
    check(cuda().cuCtxPushCurrent(handle), "switching contexts")
    try:
        yield
    finally:
        cuda().cuCtxPopCurrent()


def other_context_of(stream: int) -> Any:
    """The handle of the context that a stream was made in. None if that is the current one."""
    if stream in _DEFAULT_STREAMS:
        return None
    status, handle = cuda().cuStreamGetCtx(stream)
    return None if status or int(handle) == int(check(cuda().cuCtxGetCurrent())) else handle


@dataclass(frozen=True, eq=False)
class Context:
    handle: Any
    multiprocessors: int
    """A green context has only some of its device's."""
    modules: dict[bytes, Any] = field(default_factory=dict)
    """The code that is loaded, by its digest."""


@dataclass(frozen=True, eq=False)
class Device:
    ordinal: int
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that a block can opt in to."""
    primary: Context
    _others: dict[tuple[int, int], Context] = field(default_factory=dict)
    """By handle and id, since a new context may get the handle of one that was destroyed."""

    def name(self) -> str:
        api = cuda()
        padded: bytes = check(api.cuDeviceGetName(256, check(api.cuDeviceGet(self.ordinal))))
        return padded.partition(b"\0")[0].decode(errors="replace").strip()

    def target(self, asked: str | None) -> str:
        gpu = f"GPU {self.ordinal} has compute capability {self.capability[0]}.{self.capability[1]}"
        target = target_named(asked) if asked else target_for(self.capability)
        if not target.runs_on(self.capability):
            needed = "{}.{}".format(*target.compute_capability) + " or later" * target.is_portable
            if asked:
                raise LaunchError(f"the target {asked} runs only on {needed}, but {gpu}")
            raise LaunchError(f"{gpu}, and tilec needs {needed}. TILEC_BACKEND=interp runs kernels on the CPU")
        return target.name

    def shared_limit(self, target: str) -> int | None:
        return self.shared_bytes if self.shared_bytes < target_named(target).shared_bytes else None

    def runs_cubins_of(self, target: Target) -> bool:
        """Of a target that runs on it. Machine code carries over only within a major version."""
        return self.capability[0] == target.compute_capability[0]

    def current_context(self) -> Context | None:
        """This thread's, if it is one of this device's."""
        api = cuda()
        handle = check(api.cuCtxGetCurrent())
        if int(handle) == int(self.primary.handle):
            return self.primary
        if not int(handle) or int(check(api.cuCtxGetDevice())) != self.ordinal:
            return None
        key = int(handle), int(check(api.cuCtxGetId(handle)))
        if key not in self._others:
            status, share = api.cuCtxGetDevResource(handle, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
            self._others.setdefault(key, Context(handle, self.multiprocessors if status else share.sm.smCount))
        return self._others[key]

    def current(self) -> AbstractContextManager[None]:
        """Stays in this thread's context if that is one of this device's, and else enters the primary one."""
        return nullcontext() if self.current_context() else in_context(self.primary.handle)

    def synchronize(self) -> None:
        """Waits for the primary context, which includes the green ones, and for this thread's."""
        for context in {self.primary, self.current_context() or self.primary}:
            with in_context(context.handle):
                check(cuda().cuCtxSynchronize(), "waiting for the GPU")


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
    primary = Context(
        check(api.cuDevicePrimaryCtxRetain(handle), f"starting GPU {ordinal}"), ask("MULTIPROCESSOR_COUNT")
    )
    return Device(
        ordinal,
        (ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")),
        primary.multiprocessors,
        ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        primary,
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


def reaches(ordinal: int, address: int) -> bool:
    """Whether a GPU's kernels can use this address, as they can that of pinned memory or of a peer's."""
    api = cuda()
    with device(ordinal).current():
        status, seen = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
    return not status and int(seen) == address
