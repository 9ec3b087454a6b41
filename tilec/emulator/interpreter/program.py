"""The state of a running program, and the table that gives each op its meaning."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.races import ProgramOrder
from tilec.emulator.spin_loops import Strand
from tilec.errors import CompilationError
from tilec.ir.declare import Op
from tilec.ir.locations import source_location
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
    printed: list[Any] = field(default_factory=list)
    """The values of a `print` that is not complete."""
    debugger: Any = None
    """Only in a kernel that has a breakpoint."""


class Fault(Exception):
    """What an op did wrong. The block that ran it adds the line and the program id."""


Meaning: TypeAlias = Callable[..., Sequence[Array]]
"""From the program and an op's operands to its results. It outlives the IR, so it holds no handle to it."""

MEANINGS: dict[type[Op], Callable[[Any], Meaning]] = {}


def meaning_of(*kinds: type[Op]) -> Callable[[Callable[[Any], Meaning]], None]:
    return lambda translate: MEANINGS.update(dict.fromkeys(kinds, translate))


def function_of(*kinds: type[Op]) -> Callable[[Callable[[Any], Operator]], None]:
    """For ops whose one result depends on nothing but their operands."""

    def register(translate: Callable[[Any], Operator]) -> None:
        @meaning_of(*kinds)
        def _(op: Op) -> Meaning:
            function = translate(op)
            return lambda program, *operands: (function(*operands),)

    return register


def meaning_for(op: Op) -> Meaning:
    """That of its class, or else of the nearest base class."""
    for kind in type(op).__mro__:
        if kind in MEANINGS:
            return MEANINGS[kind](op)
    raise CompilationError(f"the interpreter runs tile IR, and '{op.name}' is not part of it", source_location(op))


def describe_element(flat_index: int, shape: tuple[int, ...]) -> str:
    """A phrase to append to a message; empty for a scalar."""
    index = ", ".join(map(str, np.unravel_index(flat_index, shape))) if shape else ""
    return f" (at index [{index}] of the tile)" if shape else ""
