"""What one program does, counted from its IR in terms that hold for any number of warps."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlir import ir

from tilec.analysis.dot_tiling import DotForm
from tilec.analysis.memory import Memory
from tilec.analysis.operands import is_transposed_in_loop, memory_axis
from tilec.analysis.plan.pressure import Moment, moments_of
from tilec.analysis.plan.tiles import Place, Tiles
from tilec.analysis.run_ahead import why_not_ahead
from tilec.analysis.strategy import control_around
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.hardware import NUM_STAGES, most_trips
from tilec.ir.module import kernel_of
from tilec.ir.ops import Access, Dot, Extern, Fold, Load, Permute, ProgramId, Scan
from tilec.ir.traverse import ancestors, blocks_of, constant_of, is_elementwise, ops_in, producer, walk
from tilec.ir.types import bits_of, bytes_of, is_tile, pointee_of, shape_of, size_of, total_bytes
from tilec.ir.upstream import Arithmetic, Control, For, If, Loop
from tilec.targets.rates import INSTRUCTIONS, LIBRARY_INSTRUCTIONS, UNKNOWN_TRIPS


class Transfer(NamedTuple):
    """An access to global memory."""

    place: Place | None
    vector: int
    bytes: int
    is_load: bool
    is_fetch: bool
    is_prefetched: bool
    needs_producer: bool
    """It is prefetched only by a producer, as it stands under an `if`, in a `while`, or in a kernel with no loop."""
    is_window: bool
    """It is a fetch that TMA can do."""
    is_reused: bool
    """Other programs read the same bytes, so they come from L2."""


class Folding(NamedTuple):
    place: Place
    axis: int
    operands: int
    is_scan: bool


class Multiplication(NamedTuple):
    form: DotForm
    a_in_registers: bool
    staged_bytes: int
    """Of operands that threads must first store to shared memory."""
    makes_a: bool = False
    """Whether threads compute or transpose A before a wgmma can start."""


def instructions_of(op: Op) -> float:
    """For one element of an elementwise op."""
    count: float = LIBRARY_INSTRUCTIONS if isinstance(op, Extern) else 1
    if isinstance(op, Arithmetic):
        count = INSTRUCTIONS.get(op.operator, 1) if constant_of(op.operands[-1]) is None else 1
    return count * (2 if bits_of(op.results[0]) == 64 else 1)


def times_run(op: Op) -> float:
    """In one program."""
    return math.prod(most_trips(outer) or UNKNOWN_TRIPS for outer in ancestors(op) if isinstance(outer, Loop))


def _counts() -> dict[Any, float]:
    return defaultdict(float)


@dataclass
class Stretch:
    """The ops of one loop's body, or those outside every loop."""

    op: Op
    entries: float
    trips: float
    stages: int | None = None
    arithmetic: dict[Place | None, float] = field(default_factory=_counts)
    """Instructions for each element."""
    transfers: dict[Transfer, float] = field(default_factory=_counts)
    folds: dict[Folding, float] = field(default_factory=_counts)
    dots: dict[Multiplication, float] = field(default_factory=_counts)
    load_rounds: float = 0
    """How many times it waits for loads that are not prefetched."""

    @property
    def is_loop(self) -> bool:
        return isinstance(self.op, Loop)

    @property
    def has_barriers(self) -> bool:
        """Whether all its warps meet in each trip, to share an operand that they have made."""
        return any(dot.staged_bytes for dot in self.dots)

    @property
    def streamed_bytes(self) -> float:
        """Of one slot of its rings."""
        return sum(each.bytes * count for each, count in self.transfers.items() if each.is_prefetched)


class Workload:
    def __init__(self, module: ir.Module) -> None:
        kernel = kernel_of(module)
        self._tiles, self._memory = Tiles(module), cached(Memory, module)
        self.moments: list[Moment] = moments_of(kernel, self._tiles)
        self.stretches = [Stretch(kernel, 1, 1)]
        self._of_program: set[ir.Value] = set()
        """The values that differ from one program to another."""
        trips = control_around(walk(kernel, Dot), Loop)
        self.has_even_programs = not any(isinstance(op, Load) for op in trips.ops)
        """Whether no load decides how many dots a program does."""
        self._fetches_in_loops = any(load in self._tiles.fetches for loop in walk(kernel, Loop) for load in walk(loop))
        self._block(kernel.body, self.stretches[0], 1)

    def _block(self, block: ir.Block, stretch: Stretch, share: float) -> None:
        """`share` is the part of the stretch's trips that run this block."""
        rounds, is_open = 0, False
        depths: dict[ir.Value, int] = {}
        for op in ops_in(block):
            operands, results = list(op.operands), list(op.results)
            depth = max((depths.get(operand, 0) for operand in operands), default=0)
            if isinstance(op, ProgramId | Control) or not self._of_program.isdisjoint(operands):
                self._of_program.update(results)
            if isinstance(op, Control):
                self._control(op, stretch, share)
                is_open = False
            elif isinstance(op, Access):
                transfer = self._transfer(op)
                stretch.transfers[transfer] += share
                if transfer.is_load and not transfer.is_prefetched and not self._comes_early(op):
                    # Loads start together, unless one needs another, or a barrier or a store comes between.
                    rounds += not is_open or depth == rounds
                    depth, is_open = rounds, True
                is_open &= transfer.is_load
            elif isinstance(op, Dot):
                stretch.dots[self._multiplication(op)] += share
                is_open = False
            elif isinstance(op, Fold) and (place := self._tiles.place_of(op.tiles[0])):
                axis = (
                    [axis for axis, is_kept in enumerate(place.kept) if is_kept][-1]
                    if not all(place.kept) and any(place.kept)
                    else min(op.axis, len(place.kept) - 1)
                )
                stretch.folds[Folding(place, axis, len(operands), isinstance(op, Scan))] += share
                is_open = False
            elif is_elementwise(op):
                stretch.arithmetic[self._tiles.place_of(results[0])] += share * self._instructions(op, results[0])
            if depth:
                depths.update(dict.fromkeys(results, depth))
        stretch.load_rounds += share * rounds

    def _control(self, op: Control, outer: Stretch, share: float) -> None:
        blocks = blocks_of(op)
        self._of_program.update(
            argument for block in blocks for argument in list(block.arguments)[isinstance(op, For) :]
        )
        if isinstance(op, If):
            busy = [block for block in blocks if len(block.operations) > 1]
            for block in busy:
                self._block(block, outer, share / len(busy))
            return
        trips = most_trips(op)
        entries = outer.entries * outer.trips * share
        stretch = Stretch(op, entries, UNKNOWN_TRIPS if trips is None else trips, attribute(op, NUM_STAGES))
        self.stretches.append(stretch)
        for block in blocks:
            self._block(block, stretch, 1)

    def _instructions(self, op: Op, result: ir.Value) -> float:
        count = instructions_of(op)
        return count / 8 if result in self._tiles.addresses and is_tile(result) else count

    def _comes_early(self, load: Access) -> bool:
        """Whether it is a vector or a scalar that is fetched with the operands of its loop's dots."""
        loop, is_vector = load.parent, size_of(load.pointer) == max(shape_of(load.pointer), default=1)
        return (
            is_vector
            and isinstance(loop, For)
            and bool(walk(loop, Dot))
            and not why_not_ahead(self._memory, [load], loop)
        )

    def _transfer(self, op: Access) -> Transfer:
        tiles, pointer = self._tiles, op.pointer
        is_fetch = op in tiles.fetches
        is_prefetched = is_fetch and isinstance(op.parent, For) and not why_not_ahead(self._memory, [op], op.parent)
        *outer, kernel, _ = ancestors(op)
        is_in_loop = any(isinstance(each, Loop) for each in outer)
        is_irregular = not isinstance(op.parent, For) and (is_in_loop or not self._fetches_in_loops)
        needs_producer = is_fetch and is_irregular and not why_not_ahead(self._memory, [op], kernel)
        facts = tiles.facts[pointer].axes
        distinct = size_of(pointer) // max(axis.constant for axis in facts)
        # Each element of such a load has an index of its own, so it is most likely from a small table.
        is_lookup = (
            isinstance(op, Load)
            and is_tile(pointer)
            and pointer not in tiles.formulas
            and tiles.facts.memory_axis(pointer) is None
        )
        return Transfer(
            tiles.place_of(op.result if isinstance(op, Load) else pointer),
            tiles.vector_of(op),
            distinct * bytes_of(pointee_of(pointer)),
            isinstance(op, Load),
            is_fetch,
            is_prefetched or needs_producer,
            needs_producer,
            is_fetch and tiles.is_window(op),
            is_fetch or pointer not in self._of_program or is_lookup,
        )

    def _multiplication(self, dot: Dot) -> Multiplication:
        in_registers, staged = dot in self._tiles.takes_a_from_registers, 0
        for operand in (dot.a, dot.b)[in_registers:]:
            while permute := producer(operand, Permute):
                operand = permute.source
            if operand not in self._tiles.fetched and (op := producer(operand)) and op.block == dot.block:
                staged += total_bytes(operand)
        makes_a = in_registers or is_transposed_in_loop(dot, memory_axis(dot.a, self._tiles.facts))
        return Multiplication(self._tiles.forms[dot], in_registers, staged, makes_a)
