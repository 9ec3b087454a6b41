"""The ways to run a specialised kernel: on the GPU, in the interpreter, or in the simulator."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec import config
from tilec.errors import LaunchError
from tilec.launch_plan import Grid
from tilec.runtime import driver
from tilec.runtime.arguments import Arguments
from tilec.runtime.arrays import DEFAULT_STREAM, Array
from tilec.runtime.driver import check
from tilec.runtime.gpu import LoadedKernel
from tilec.runtime.specialization import Specialization
from tilec.runtime.staging import ALIGNMENT, Mirror

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel
    from tilec.emulator.memory import GlobalMemory

_PREPARED_LAUNCHES = 1024
_SIMULATED_CLUSTERS = 2  # Few, so that a persistent kernel's loop takes several trips.


class Launcher:
    """Serves every call that has the key of the one it was made for."""

    def __init__(self, specialization: Specialization, device: driver.Device | None, arguments: Arguments) -> None:
        self.specialization, self.device = specialization, device
        self.is_stale = specialization.dependencies.changed

    def launch(self, arguments: Arguments, grid: Grid) -> CompiledKernel:
        raise NotImplementedError

    def _check_writable(self, arguments: Arguments) -> None:
        if all(array.kind.writable for array in arguments.arrays):
            return
        for index in self.specialization.written_arrays(arguments):
            if not arguments.arrays[index].kind.writable:
                name = self.specialization.names[arguments.positions[index]]
                raise LaunchError(f"argument '{name}' is read-only, and the kernel writes to it")


class GpuLauncher(Launcher):
    """For arrays that are on the GPU. It neither allocates nor waits."""

    device: driver.Device

    def __init__(
        self, specialization: Specialization, device: driver.Device, arguments: Arguments, starts_early: bool = False
    ) -> None:
        super().__init__(specialization, device, arguments)
        self._starts_early = starts_early
        self._check_writable(arguments)
        frameworks = {array.kind.current_stream for array in arguments.arrays}
        self._only_stream = frameworks.pop() if len(frameworks) == 1 else None
        self._loaded: dict[CompiledKernel, LoadedKernel] = {}
        self._plain: dict[CompiledKernel, LoadedKernel] = {}
        """Those that take the grid and the parameters as they are."""
        self._prepared: dict[tuple[Any, ...], tuple[LoadedKernel, Grid, list[bytes | int]]] = {}

    def launch(self, arguments: Arguments, grid: Grid) -> CompiledKernel:
        compiled = self.specialization.variant(arguments)
        if self._only_stream:
            return self._enqueue(compiled, arguments.parameters, grid, self._only_stream(self.device.ordinal))
        stream, *others = dict.fromkeys(array.stream() for array in arguments.arrays) or [DEFAULT_STREAM]
        with self.device.current():
            for other in others:
                driver.order_streams(other, stream)
            compiled = self._enqueue(compiled, arguments.parameters, grid, stream)
            for other in others:
                driver.order_streams(stream, other)
        return compiled

    def _enqueue(self, compiled: CompiledKernel, parameters: list[Any], grid: Grid, stream: int) -> CompiledKernel:
        loaded = self._plain.get(compiled)
        if loaded and (not loaded.plan.not_negative or loaded.plan.assumptions_hold(parameters, grid)):
            loaded.launch(grid, parameters, (), stream)
            return compiled
        key = (compiled, grid, *parameters)
        loaded, blocks, extras = self._prepared.get(key) or self._prepare(key, compiled, parameters, grid)
        loaded.launch(blocks, parameters, extras, stream)
        return loaded.compiled

    def _prepare(
        self, key: tuple[Any, ...], compiled: CompiledKernel, parameters: list[Any], grid: Grid
    ) -> tuple[LoadedKernel, Grid, list[bytes | int]]:
        chosen = self.specialization.accepting(compiled, parameters, grid)
        if chosen not in self._loaded:
            self._loaded[chosen] = LoadedKernel(chosen, self.device, self.specialization.types, self._starts_early)
        loaded, plan = self._loaded[chosen], chosen.plan
        if not (plan.tensor_maps or plan.persistent or plan.blocks_per_program > 1):
            self._plain[chosen] = loaded
        if len(self._prepared) >= _PREPARED_LAUNCHES:
            self._prepared.clear()
        prepared = self._prepared[key] = (loaded, *loaded.prepare(parameters, grid))
        return prepared


class StagedGpuLauncher(GpuLauncher):
    """For arrays on the host: copies them in, runs the kernel, and copies back those that it writes."""

    def launch(self, arguments: Arguments, grid: Grid) -> CompiledKernel:
        api, mirror = driver.cuda(), Mirror(arguments.arrays)
        compiled = self.specialization.variant(arguments)
        with self.device.current():
            block = int(check(api.cuMemAlloc(mirror.size + ALIGNMENT), "making room for the arguments"))
            try:
                for address, offset, length in mirror.regions:
                    check(api.cuMemcpyHtoD(block + offset, address, length), "copying the arguments in")
                parameters = arguments.moved([block + mirror.offset(index) for index in range(len(arguments.arrays))])
                compiled = self._enqueue(compiled, parameters, grid, DEFAULT_STREAM)
                check(api.cuStreamSynchronize(DEFAULT_STREAM), f"running {compiled.name}")
                for address, offset, length in mirror.spans(self.specialization.written_arrays(arguments)):
                    check(api.cuMemcpyDtoH(address, block + offset, length), "copying the results back")
            finally:
                api.cuMemFree(block)
        return compiled


class EmulatedLauncher(Launcher):
    """Runs on the host's memory. Arrays that are on a GPU are copied out and back."""

    def launch(self, arguments: Arguments, grid: Grid) -> CompiledKernel:
        compiled = self.specialization.variant(arguments)
        if self.device is None:
            return self._run_at(compiled, arguments, [array.address for array in arguments.arrays], grid)
        self._check_writable(arguments)
        api, mirror = driver.cuda(), Mirror(arguments.arrays)
        storage = np.empty(mirror.size + ALIGNMENT, np.uint8)
        block = storage.ctypes.data + -storage.ctypes.data % ALIGNMENT
        with self.device.current():
            check(api.cuCtxSynchronize(), "waiting for the arguments")
            for address, offset, length in mirror.regions:
                check(api.cuMemcpyDtoH(block + offset, address, length), "copying the arguments out")
            addresses = [block + mirror.offset(index) for index in range(len(arguments.arrays))]
            compiled = self._run_at(compiled, arguments, addresses, grid)
            for address, offset, length in mirror.spans(self.specialization.written_arrays(arguments)):
                check(api.cuMemcpyHtoD(address, block + offset, length), "copying the results back")
            check(api.cuCtxSynchronize(), "copying the results back")
        return compiled

    def _run_at(
        self, compiled: CompiledKernel, arguments: Arguments, addresses: list[int], grid: Grid
    ) -> CompiledKernel:
        from tilec.emulator.memory import GlobalMemory

        names = [self.specialization.names[position] for position in arguments.positions]
        memory = GlobalMemory(dict(zip(names, map(_as_numpy, arguments.arrays, addresses))))
        return self.run(compiled, arguments.moved(addresses), grid, memory)

    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        raise NotImplementedError


class InterpreterLauncher(EmulatedLauncher):
    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        from tilec.emulator.interpreter import interpret

        interpret(compiled.interpretable(), grid, parameters, memory)
        return compiled


class SimulatorLauncher(EmulatedLauncher):
    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        from tilec.emulator.simulator import simulate

        compiled = self.specialization.accepting(compiled, parameters, grid)
        plan = compiled.plan
        compiled.profile = simulate(
            compiled.asm["nvvm"],
            plan.blocks(grid, _SIMULATED_CLUSTERS * plan.cluster),
            [*parameters, *plan.extra_parameters(parameters, grid)],
            memory,
            shared_bytes=plan.shared_bytes,
            seed=config.sim_seed(),
            profile=config.sim_profile(),
        )
        if compiled.profile:
            print(f"{compiled.name} on a grid of {grid}:\n{compiled.profile}", file=sys.stderr)
        return compiled


def _as_numpy(array: Array, address: int) -> Any:
    """A view of the array's span, when its first element is at `address`."""
    if isinstance(array.owner, np.ndarray):
        return array.owner
    return np.asarray(_Span(array, address))


class _Span:
    def __init__(self, array: Array, address: int) -> None:
        kind = array.kind
        self.__array_interface__ = {
            "version": 3,
            "shape": ((array.high - array.low) // kind.itemsize,),
            "typestr": f"<u{kind.itemsize}",
            # An empty tensor may have no address, and NumPy wants one.
            "data": (address - (array.address - array.low) or ALIGNMENT, not kind.writable),
        }
