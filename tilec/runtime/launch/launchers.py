"""The ways to run a specialised kernel: on the GPU, in the interpreter, or in the simulator."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec import config
from tilec.errors import LaunchError
from tilec.launch_plan import Grid
from tilec.runtime import driver
from tilec.runtime.arrays import streams
from tilec.runtime.arrays.device_array import live_arrays
from tilec.runtime.arrays.readers import DEFAULT_STREAM, UNKNOWN_SPAN, Array
from tilec.runtime.arrays.staging import ALIGNMENT, Mirror
from tilec.runtime.driver import check
from tilec.runtime.launch.arguments import Arguments
from tilec.runtime.launch.gpu import Launch, LoadedKernel
from tilec.runtime.launch.specialization import Specialization

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel
    from tilec.emulator.memory import GlobalMemory
    from tilec.emulator.races import RaceDetector

_SIMULATED_CLUSTERS = 2  # Few, so that a persistent kernel's loop takes several trips.
# A cast from an integer to a pointer, or a pointer to pointers: with neither, a kernel reaches only its arguments.
_MAKES_POINTERS = re.compile(r'"tile\.ptr_cast"\(\S+\) : \((tensor<[\dx]+)?i64|ptr<!tile\.ptr')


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
        frameworks = {array.kind.current_stream for array in self._local(arguments)} - {None}
        self.current_stream: Callable[[], int] | None = None
        """The stream of a call that names none, unless the arrays are of several frameworks."""
        if len(frameworks) < 2:
            ask = next(iter(frameworks), None)
            self.current_stream = functools.partial(ask, device.ordinal) if ask else lambda: DEFAULT_STREAM

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        loaded = self.loaded(self.specialization.variant(arguments, grid))
        stream, *others = streams.streams_for(self._local(arguments), stream)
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

    def _local(self, arguments: Arguments) -> list[Array]:
        """Another GPU's streams mean nothing here."""
        return [array for array in arguments.arrays if array.kind.device in (None, self.device.ordinal)]

    def loaded(self, compiled: CompiledKernel) -> LoadedKernel:
        if compiled not in self._loaded:

            def without(feature: str) -> Launch:
                return self.loaded(self.specialization.without(compiled, feature)).launch

            def for_grid(grid: Grid) -> Launch | None:
                suited = self.specialization.for_grid(compiled, grid)
                return None if suited is compiled else self.loaded(suited).launch

            types = self.specialization.types
            self._loaded[compiled] = LoadedKernel(compiled, self.device, types, without, for_grid, self._starts_early)
        return self._loaded[compiled]


class MixedGpuLauncher(GpuLauncher):
    """For arrays of which some are pinned on the host, or lie on a peer GPU. Only their addresses show that."""

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        names = [self.specialization.names[position] for position in arguments.positions]
        require_reachable(list(zip(names, arguments.arrays)), self.device.ordinal)
        return super().launch(arguments, grid, stream)


def require_reachable(named: Sequence[tuple[str, Array]], ordinal: int | None) -> None:
    filled = [(name, array) for name, array in named if array.low < array.high]
    if ordinal is not None:
        filled = [(name, x) for name, x in filled if x.kind.device == ordinal or not driver.reaches(ordinal, x.low)]
    first_on = {array.kind.device: name for name, array in reversed(filled)}
    if len(first_on) > 1:
        places = [(name, array.kind.device) for name, array in filled if name in first_on.values()]
        listed = " and ".join(f"'{name}' is on {'the host' if at is None else f'GPU {at}'}" for name, at in places)
        raise LaunchError(f"a kernel's arrays must be on one device, or else pinned or on a peer of it, but {listed}")


class StagedGpuLauncher(GpuLauncher):
    """For arrays on the host: copies them in, runs the kernel, and copies back those that it writes."""

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        if any(array.high - array.low == UNKNOWN_SPAN for array in arguments.arrays):
            raise LaunchError("an argument on the host gives only its address, so it cannot be copied to the GPU")
        api, mirror = driver.cuda(), Mirror(arguments.arrays)
        compiled = self.specialization.variant(arguments, grid)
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
    """Runs on the host's memory. Arrays that are on a GPU are copied out and back, and keep their addresses."""

    def launch(self, arguments: Arguments, grid: Grid, stream: int | None) -> CompiledKernel | None:
        from tilec.emulator.memory import GlobalMemory

        compiled = self.specialization.variant(arguments)
        names = [self.specialization.names[position] for position in arguments.positions]
        arrays = dict(zip(names, arguments.arrays))
        follows_tables = bool(_MAKES_POINTERS.search(compiled.asm["tile"]))
        if follows_tables:
            for array in live_arrays():
                arrays[f"the array at {array.address:#x}"] = array
        shifts: dict[str, int] = {}
        with contextlib.ExitStack() as stack:
            for ordinal in {array.kind.device for array in arrays.values()}:
                if ordinal is not None:
                    there = {name: array for name, array in arrays.items() if array.kind.device == ordinal}
                    written = [names[index] for index in self.specialization.written_arrays(arguments)]
                    shifts |= stack.enter_context(on_host(ordinal, there, there if follows_tables else written))
            views = {name: _as_numpy(array, array.address + shifts.get(name, 0)) for name, array in arrays.items()}
            return self.run(compiled, arguments.parameters, grid, GlobalMemory(views, shifts, follows_tables))

    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        raise NotImplementedError


class InterpreterLauncher(EmulatedLauncher):
    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        from tilec.emulator.interpreter import interpret

        interpret(
            compiled.interpretable(), grid, parameters, memory, races=_race_detector(compiled, parameters, grid, memory)
        )
        return compiled


class SimulatorLauncher(EmulatedLauncher):
    def run(
        self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
    ) -> CompiledKernel:
        from tilec.emulator.simulator import simulate

        compiled = self.specialization.accepting(compiled, parameters, grid)
        races = _race_detector(compiled, parameters, grid, memory)
        simulated = compiled
        if races:
            races.order_as_in(compiled.asm["tile"])
        if races and compiled.plan.persistent:
            # Lowered code does not say which program an access is of, unless each program has its own blocks.
            simulated = self.specialization.accepting(
                self.specialization.without(compiled, "persistent"), parameters, grid
            )
        plan = simulated.lowered_plan
        compiled.profile = simulate(
            simulated.asm["nvvm"],
            plan.blocks(grid, _SIMULATED_CLUSTERS * plan.cluster),
            [*parameters, *plan.extra_parameters(parameters, grid)],
            memory,
            shared_bytes=plan.shared_bytes,
            seed=config.sim_seed(),
            profile=config.sim_profile(),
            blocks_per_program=plan.blocks_per_program,
            races=races,
        )
        if compiled.profile:
            print(f"{compiled.name} on a grid of {grid}:\n{compiled.profile}", file=sys.stderr)
        return compiled


def _race_detector(
    compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid, memory: GlobalMemory
) -> RaceDetector | None:
    from tilec.emulator.races import RaceDetector

    if "races" not in config.checks():
        return None
    return RaceDetector(memory, grid, None if memory.follows_tables else [parameters[at] for at in compiled.written])


@contextlib.contextmanager
def on_host(ordinal: int, arrays: Mapping[str, Array], written: Container[str]) -> Iterator[dict[str, int]]:
    """Copies one GPU's arrays out, gives the distance from each to its copy, and then copies back those written."""
    api, device, mirror = driver.cuda(), driver.device(ordinal), Mirror(list(arrays.values()))
    storage = np.empty(mirror.size + ALIGNMENT, np.uint8)
    block = storage.ctypes.data + -storage.ctypes.data % ALIGNMENT
    with device.current():
        check(api.cuCtxSynchronize(), "waiting for the arguments")
        for address, offset, length in mirror.regions:
            check(api.cuMemcpyDtoH(block + offset, address, length), "copying the arguments out")
    yield {name: block + mirror.offset(index) - array.address for index, (name, array) in enumerate(arrays.items())}
    changed = [index for index, (name, array) in enumerate(arrays.items()) if name in written and array.kind.writable]
    with device.current():
        for address, offset, length in mirror.spans(changed):
            check(api.cuMemcpyHtoD(address, block + offset, length), "copying the results back")
        check(api.cuCtxSynchronize(), "copying the results back")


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
