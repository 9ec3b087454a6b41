"""What packages ask of `triton.runtime.driver.active`. With no GPU, the answers describe the target."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from tilec import config
from tilec.language.target_info import GPUTarget
from tilec.runtime import driver
from tilec.runtime.arrays.readers import DEFAULT_STREAM
from tilec.targets import DEFAULT_TARGET, REGISTERS_PER_BLOCK, WARP_SIZE, target_named
from tilec.testing import do_bench

_FLUSHED_BYTES = 2**28
_ASKED_OF_THE_GPU = {
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}


class ActiveDriver:
    @staticmethod
    def is_active() -> bool:
        return True

    @property
    def utils(self) -> "ActiveDriver":
        return self

    def get_current_device(self) -> int:
        if torch := _torch_on_gpu():
            return int(torch.cuda.current_device())
        return driver.current_device().ordinal if driver.has_gpu() else 0

    def get_current_stream(self, device: int | None = None) -> int:
        torch = _torch_on_gpu()
        return int(torch.cuda.current_stream(device).cuda_stream) if torch else DEFAULT_STREAM

    def get_current_target(self) -> GPUTarget:
        if not driver.has_gpu():
            target = GPUTarget.named(config.target() or DEFAULT_TARGET)
            # Packages take the backend for PyTorch's device, and would then ask PyTorch about a GPU that is not there.
            return target._replace(backend="cpu") if "torch" in sys.modules and not _torch_on_gpu() else target
        major, minor = driver.device(self.get_current_device()).capability
        return GPUTarget("cuda", 10 * major + minor, WARP_SIZE)

    def get_active_torch_device(self) -> Any:
        torch = importlib.import_module("torch")
        return torch.device("cuda", self.get_current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        return importlib.import_module("torch").cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        """A tensor larger than any L2 cache, for a package's own timer to give to `clear_cache`."""
        torch = importlib.import_module("torch")
        return torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()

    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        fixed = {"max_num_regs": REGISTERS_PER_BLOCK, "warpSize": WARP_SIZE}
        if not driver.has_gpu():
            shared_bytes = target_named(config.target() or DEFAULT_TARGET).shared_bytes
            return fixed | {"max_shared_mem": shared_bytes, "multiprocessor_count": 1}
        device = driver.device(ordinal)
        asked = {name: driver.device_attribute(ordinal, attribute) for name, attribute in _ASKED_OF_THE_GPU.items()}
        return fixed | asked | {"max_shared_mem": device.shared_bytes, "multiprocessor_count": device.multiprocessors}


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None
