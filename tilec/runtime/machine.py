"""What heuristics and models know of the GPU that will run a kernel."""

import functools
from typing import NamedTuple

from tilec import config
from tilec.runtime import driver
from tilec.targets import DEFAULT_TARGET, Target, target_named


class Machine(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    gpu: Target


def machine_for(device: int | None) -> Machine:
    """For arrays on this GPU, or on the host."""
    return _machine(device, config.backend(), config.target())


def typical_machine(target: str = DEFAULT_TARGET) -> Machine:
    """Does not start the driver."""
    gpu = target_named(target)
    return Machine(gpu.multiprocessors, gpu.shared_bytes, gpu)


@functools.cache
def _machine(ordinal: int | None, backend: str | None, asked: str | None) -> Machine:
    if (backend or driver.active_backend()) != "cuda":
        return typical_machine(asked or DEFAULT_TARGET)
    device = driver.current_device() if ordinal is None else driver.device(ordinal)
    target = target_named(device.target(asked))
    return Machine(device.multiprocessors, min(device.shared_bytes, target.shared_bytes), target)
