"""The state of a running program, and the table that gives each op its meaning."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from mlir import ir

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.races import ProgramOrder
from tilec.emulator.spin_loops import Strand
from tilec.ir.semantics import Array, Operator

Observer: TypeAlias = Callable[[int, Array], None]


@dataclass
class Program:
    values: list[Array]
    """One for each IR value. A scalar is a 0-d array, and no array is ever changed in place."""
    id: tuple[int, int, int]
    grid: tuple[int, int, int]
    memory: GlobalMemory
    memory_of_argument: Mapping[int, GlobalMemory]
    arguments: Sequence[int | float]
    observe: Observer | None = None
    order: ProgramOrder | None = None
    """Only when races are checked."""
    strand: Strand = field(default_factory=Strand)
    producer: Iterable[None] = ()
    """What is left to run of the producer's role."""
    producer_is_blocked: bool = False


class Fault(Exception):
    """What an op did wrong. The block that ran it adds the line and the program id."""


Meaning: TypeAlias = Callable[..., Sequence[Array]]
"""From the program and an op's operands to its results. It outlives the IR, so it holds no handle to it."""

MEANINGS: dict[str, Callable[[ir.Operation], Meaning]] = {}


def meaning_of(*names: str) -> Callable[[Callable[[ir.Operation], Meaning]], None]:
    return lambda translate: MEANINGS.update(dict.fromkeys(names, translate))


def function_of(*names: str) -> Callable[[Callable[[ir.Operation], Operator]], None]:
    """For ops whose one result depends on nothing but their operands."""

    def register(translate: Callable[[ir.Operation], Operator]) -> None:
        @meaning_of(*names)
        def _(op: ir.Operation) -> Meaning:
            function = translate(op)
            return lambda program, *operands: (function(*operands),)

    return register


def describe_element(flat_index: int, shape: tuple[int, ...]) -> str:
    """A phrase to append to a message; empty for a scalar."""
    index = ", ".join(map(str, np.unravel_index(flat_index, shape))) if shape else ""
    return f" (at index [{index}] of the tile)" if shape else ""
