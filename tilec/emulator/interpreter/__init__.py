"""The interpreter: runs tile IR on NumPy, one program after another unless they wait, checking as it goes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import config

# Importing these gives the ops their meanings.
from tilec.emulator.interpreter import access, debugging, elementwise, folds, hardware, inline_ptx, shapes  # noqa: F401
from tilec.emulator.interpreter.control import Block, Translator
from tilec.emulator.interpreter.debugger import Session, lines_of
from tilec.emulator.interpreter.program import Observer, Program
from tilec.emulator.memory import GlobalMemory
from tilec.emulator.races import ProgramOrder, RaceDetector
from tilec.emulator.residency import BLOCKS_PER_MULTIPROCESSOR, MULTIPROCESSORS, Index, indices, run_tasks
from tilec.emulator.spin_loops import Strand
from tilec.errors import CompilationError, LaunchError
from tilec.ir.context import ir_scope
from tilec.ir.module import kernel_of, parameters_of
from tilec.ir.semantics import Array, Dtype, numpy_dtype, round_float
from tilec.ir.verify import is_lowered, parse_module, verify

__all__ = ["interpret"]


@dataclass(frozen=True)
class _Kernel:
    parameters: list[tuple[str, Dtype]]
    body: Block
    value_count: int
    lines: dict[Any, frozenset[int]]


class _Task:
    def __init__(self, program: Program, running: Iterator[None]) -> None:
        self._program, self._running = program, running

    def resume(self) -> bool:
        return any(True for _ in self._running)

    def strands(self) -> list[tuple[Index, Strand]]:
        return [(self._program.id, self._program.strand)]


@functools.lru_cache(maxsize=128)
def _translate(module_text: str, checks_nan: bool) -> _Kernel:
    with ir_scope():
        module = parse_module(module_text, "<tile IR>")
        verify(module)
        if is_lowered(module):
            raise CompilationError("the interpreter runs tile IR, and this module is already lowered")
        kernel = kernel_of(module)
        translator = Translator(kernel, checks_nan=checks_nan)
        parameters = [(parameter.name, numpy_dtype(parameter.type)) for parameter in parameters_of(kernel)]
        return _Kernel(parameters, translator.block(kernel.body), len(translator.slots), lines_of(kernel))


def _scalar(number: int | float, dtype: Dtype) -> Array:
    if dtype.kind in "ib":
        return np.array(int(number) % 2**64, np.uint64).astype(dtype)
    return np.asarray(round_float(np.array(float(number)), dtype))


def interpret(
    module_text: str,
    grid: tuple[int, int, int],
    arguments: Sequence[int | float],
    memory: GlobalMemory,
    observe: Observer | None = None,
    races: RaceDetector | None = None,
) -> None:
    """Runs a kernel over the grid, x fastest. A pointer argument is an address in `memory`.

    Each time that a value is computed, `observe` gets its index in `traverse.values_in(kernel)` and its contents.
    """
    kernel = _translate(module_text, "nan" in config.checks())
    if len(arguments) != len(kernel.parameters):
        raise LaunchError(f"the kernel takes {len(kernel.parameters)} arguments, not {len(arguments)}")
    session = Session(kernel.lines) if kernel.lines else None

    @np.errstate(all="ignore")
    def run() -> None:
        scalars = [_scalar(number, dtype) for number, (_, dtype) in zip(arguments, kernel.parameters)]
        owned = access.memory_by_argument(memory, [name for name, _ in kernel.parameters], arguments)
        undefined = [np.empty(0)] * kernel.value_count

        def start(index: Index) -> _Task:
            order = ProgramOrder(races, index) if races else None
            program = Program(undefined.copy(), index, grid, memory, owned, arguments, observe, order, debugger=session)
            return _Task(program, kernel.body(program, scalars))

        run_tasks(map(start, indices(grid)), MULTIPROCESSORS * BLOCKS_PER_MULTIPROCESSOR)

    session.run(run) if session else run()
