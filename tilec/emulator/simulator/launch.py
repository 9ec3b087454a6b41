"""One launch: its checked parameters, and the state that all its blocks share."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.races import RaceDetector
from tilec.emulator.simulator.hardware.addresses import TENSOR_MAP_WINDOW
from tilec.emulator.simulator.hardware.global_writes import GlobalWrites
from tilec.emulator.simulator.hardware.tensor_maps import TileCopier
from tilec.emulator.simulator.profile import Profile
from tilec.emulator.simulator.program import Program
from tilec.emulator.simulator.values import I1, SIGNED, wrapped
from tilec.errors import LaunchError
from tilec.launch_plan import TensorMap

_MAX_SHARED_BYTES = 232_448


class Launch:
    def __init__(
        self,
        program: Program,
        grid: tuple[int, int, int],
        parameters: Sequence[Any],
        memory: GlobalMemory,
        shared_bytes: int,
        seed: int,
        profile: bool,
        blocks_per_program: int,
        races: RaceDetector | None,
    ) -> None:
        if len(parameters) != len(program.parameters):
            raise LaunchError(f"the kernel takes {len(program.parameters)} parameters, but got {len(parameters)}")
        if any(blocks % size for blocks, size in zip(grid, program.cluster, strict=True)):
            raise LaunchError(f"clusters of {program.cluster} blocks do not divide the grid {grid}")
        if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise LaunchError(f"a block can have up to {_MAX_SHARED_BYTES} bytes of shared memory, not {shared_bytes}")
        self.program: Program = program
        self.grid = grid
        self.blocks_per_program = blocks_per_program
        self.memory = memory
        self.races = races
        self.shared_bytes: int = shared_bytes
        self.random = random.Random(seed)
        self.cluster_numbers = itertools.count()
        self.profile = Profile(program) if profile else None
        self.tensor_maps: dict[int, TileCopier] = {}
        self.registers = program.registers.copy()
        """What each block starts from."""

        regions = {}
        for (slot, parameter_type), parameter in zip(program.parameters, parameters, strict=True):
            if slot in program.pointers.roots:
                regions[slot] = memory.region(parameter.address if isinstance(parameter, TensorMap) else int(parameter))
            if isinstance(parameter, TensorMap):
                address = TENSOR_MAP_WINDOW + 128 * len(self.tensor_maps)
                self.tensor_maps[address] = TileCopier(parameter)
                parameter = address
            dtype = parameter_type.element
            is_integer = dtype == I1 or dtype in SIGNED.values()
            self.registers[slot] = wrapped(int(parameter), dtype) if is_integer else dtype.type(parameter)
        self.order_matters = program.pointers.order_matters(regions)
        """Whether warps must interleave at global accesses, and asynchronous copies read global memory late."""
        self.global_writes = GlobalWrites(memory) if self.order_matters and self.tensor_maps else None

        self.registers[program.thread_index] = np.arange(program.threads, dtype=np.int32)
        for step in program.prologue:
            step(None, self.registers)
