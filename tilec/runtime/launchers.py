"""The ways to run a specialised kernel: on the GPU, in the interpreter, or in the simulator."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec import config
from tilec.errors import LaunchError
from tilec.launch_plan import Grid
from tilec.runtime import driver, streams
from tilec.runtime.arguments import Arguments
from tilec.runtime.arrays import DEFAULT_STREAM, Array
from tilec.runtime.driver import check
from tilec.runtime.gpu import Launch, LoadedKernel
from tilec.runtime.specialization import Specialization
from tilec.runtime.staging import ALIGNMENT, Mirror

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel
    from tilec.emulator.memory import GlobalMemory

_SIMULATED_CLUSTERS = 2  # Few, so that a persistent kernel's loop takes several trips.


class Launcher:
    """Serves every call that has the key of the one it was made for."""

    def __init__(self, specialization: Specialization, device: driver.Device | None, arguments: Arguments) -> None:
        self.specialization, self.device = specialization, device
        self.is_stale = specialization.is_stale
        self._check_writable(arguments)

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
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
        self._loaded: dict[CompiledKernel, LoadedKernel] = {}
        frameworks = {array.kind.current_stream for array in arguments.arrays} - {None}
        self.current_stream: Callable[[], int] | None = None
        """The stream of a call that names none, unless the arrays are of several frameworks."""
        if len(frameworks) < 2:
            ask = next(iter(frameworks), None)
            self.current_stream = functools.partial(ask, device.ordinal) if ask else lambda: DEFAULT_STREAM

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        loaded = self.loaded(self.specialization.variant(arguments))
        stream, *others = streams.streams_for(arguments.arrays, stream)
        lent = [array.owner for array in arguments.arrays if array.kind.is_lent]
        if not (others or lent):
            return loaded.launch(grid, stream, *arguments.parameters)
        with self.device.current():
            for other in others:
                streams.order_streams(other, stream)
            compiled = loaded.launch(grid, stream, *arguments.parameters)
            for other in others:
                streams.order_streams(stream, other)
            if lent:
                streams.hold_until_done(lent, stream)
        return compiled

    def loaded(self, compiled: CompiledKernel) -> LoadedKernel:
        if compiled not in self._loaded:

            def without(feature: str) -> Launch:
                return self.loaded(self.specialization.without(compiled, feature)).launch

            types = self.specialization.types
            self._loaded[compiled] = LoadedKernel(compiled, self.device, types, without, self._starts_early)
        return self._loaded[compiled]


class StagedGpuLauncher(GpuLauncher):
    """For arrays on the host: copies them in, runs the kernel, and copies back those that it writes."""

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        api, mirror = driver.cuda(), Mirror(arguments.arrays)
        compiled = self.specialization.variant(arguments)
        with self.device.current():
            if stream is not None:
                check(api.cuStreamSynchronize(stream), "waiting for the stream")
            block = int(check(api.cuMemAlloc(mirror.size + ALIGNMENT), "making room for the arguments"))
            try:
                for address, offset, length in mirror.regions:
                    check(api.cuMemcpyHtoD(block + offset, address, length), "copying the arguments in")
                parameters = arguments.moved([block + mirror.offset(index) for index in range(len(arguments.arrays))])
                ran = self.loaded(compiled).launch(grid, DEFAULT_STREAM, *parameters)
                check(api.cuStreamSynchronize(DEFAULT_STREAM), f"running {compiled.name}")
                for address, offset, length in mirror.spans(self.specialization.written_arrays(arguments)):
                    check(api.cuMemcpyDtoH(address, block + offset, length), "copying the results back")
            finally:
                api.cuMemFree(block)
        return ran


class EmulatedLauncher(Launcher):
    """Runs on the host's memory. Arrays that are on a GPU are copied out and back."""

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        compiled = self.specialization.variant(arguments)
        if self.device is None:
            return self._run_at(compiled, arguments, [array.address for array in arguments.arrays], grid)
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
