"""Runs a lowered NVVM module thread by thread on NumPy, and reports what a GPU would get silently wrong."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.races import RaceDetector
from tilec.emulator.simulator.launch import Launch
from tilec.emulator.simulator.profile import Profile
from tilec.emulator.simulator.scheduler import run_grid
from tilec.emulator.simulator.translate import translate
from tilec.launch_plan import TensorMap

__all__ = ["Profile", "simulate"]

_translate_once = functools.lru_cache(maxsize=16)(translate)


def simulate(
    nvvm_text: str,
    grid: tuple[int, int, int],
    parameters: Sequence[int | float | np.generic | TensorMap],
    memory: GlobalMemory,
    *,
    shared_bytes: int,
    seed: int = 0,
    profile: bool = False,
    blocks_per_program: int = 1,
    races: RaceDetector | None = None,
) -> Profile | None:
    """Runs the module's kernel on a grid of blocks. `seed` picks the order of warps. Faults raise `KernelFault`."""
    # Lanes that are masked off compute garbage, and integers wrap.
    with np.errstate(all="ignore"):
        launch = Launch(
            _translate_once(nvvm_text), grid, parameters, memory, shared_bytes, seed, profile, blocks_per_program, races
        )
        run_grid(launch)
    return launch.profile
