"""Finds an order for a block's ops in which its wgmmas run under its arithmetic.

A warpgroup issues its instructions in order, and waits for a wgmma only when it needs the result. So a schedule is an
order of *steps*, each an op of some trip. For a loop this is decomposed software pipelining: first give each op a
stage, or unroll, and then order one trip of the new loop. Each order is timed on the model, and the quickest that fits
the registers wins.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.plan.workload import instructions_of
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, FromShared, RingRelease, RingWait, ToShared
from tilec.ir.hardware import is_wgmma
from tilec.ir.ops import Access, Fold
from tilec.ir.traverse import constant_of, counts_trips, is_elementwise, is_pure, walk
from tilec.ir.types import bytes_of, is_buffer, is_tile, size_of, total_bytes
from tilec.ir.upstream import Loop
from tilec.targets import REGISTER_GRAIN, WARP_SIZE, WARPGROUP_WARPS
from tilec.targets.rates import MODEL_ERROR, PerCycle

UNROLLED_TRIPS = 4
"""`ptxas` serialises a result that is in flight across a back edge, so only trips unrolled together overlap."""
_REGISTERS_OF_AN_UNROLLED_DOT = 8
"""Each after the first keeps its descriptors and factors for two trips."""
_MOST_DOTS = 16
"""The search takes time with the cube of their number."""


class Step(NamedTuple):
    op: Op
    trip: int
    """Counted from the first that the new loop's trip stands for. -1 is the one before."""


class Schedule(NamedTuple):
    steps: list[Step]
    cycles: float
    """Of one trip of the source, for one warpgroup."""
    registers: float
    """The most that a thread's tiles take at once."""
    tensor: float
    arithmetic: float
    """The cycles in which the tensor cores are busy, and those in which the warps issue instructions."""

    @property
    def trips(self) -> int:
        return 1 + max(step.trip for step in self.steps)

    @property
    def delayed(self) -> set[Op]:
        return {step.op for step in self.steps if step.trip < 0}


class _Timing(NamedTuple):
    cycles: float
    registers: float
    stalls: list[int]
    """The places in the order at which it waits for a wgmma."""


class Scheduler:
    def __init__(self, graph: Dependences, threads: int, rates: PerCycle) -> None:
        self.graph, self.threads, self.rates = graph, threads, rates
        self.issue = {op: self._issue_cycles(op) for op in graph.nodes}
        self.tensor: dict[Op, float] = {op: self._tensor_cycles(op) for op in graph.nodes if is_wgmma(op)}
        self._as_given = _Body(self, [Step(op, 0) for op in graph.nodes])
        self.as_given = self._as_given.schedule(list(range(len(graph.nodes))))
        self.lacks_registers = False
        """Whether a quicker order was passed over for that reason."""

    @property
    def gains_from_turns(self) -> bool:
        """Whether a dot waits for arithmetic. Only a warpgroup out of step can use the tensor cores meanwhile."""
        awaited = {before for dot in self.tensor for before, _ in self.graph.after[dot]}
        return any(self.issue[op] for op in awaited - self.tensor.keys())

    def best(self, registers: float) -> Schedule:
        """More code must win by more: the gain has to stand clear of the model's error."""
        self.lacks_registers = self.as_given.registers > registers and len(self.tensor) > 1
        if len(self.tensor) > _MOST_DOTS or self.as_given.registers > registers + REGISTER_GRAIN:
            return self.as_given
        registers = max(registers, self.as_given.registers)
        found = [(1.0, self.as_given), (1 + MODEL_ERROR / 8, self._as_given.improved(registers))]
        found += [(1 + MODEL_ERROR / 2, _Body(self, steps).improved(registers)) for steps in self._stagings()]
        fitting = [(margin * each.cycles, each) for margin, each in found if each.registers <= registers]
        self.lacks_registers |= len(fitting) < len(found)
        return min(fitting, key=lambda pair: pair[0])[1]

    def _stagings(self) -> Iterator[list[Step]]:
        graph, dots = self.graph, list(self.tensor)
        if not graph.loop or not graph.may_mix_trips or walk(graph.loop, Loop) or not counts_trips(graph.loop):
            return
        if (trips := constant_of(graph.loop.stop)) is not None and trips < UNROLLED_TRIPS:
            return
        for late in dict.fromkeys(map(self._delayed_with, dots[1:])):
            if late and not late.issuperset(dots):
                early = [op for op in graph.nodes if op not in late]
                # What only the next trip reads is made last, once the registers that it replaces are free.
                needed = {before for op in early for before, distance in graph.after[op] if not distance}
                early.sort(
                    key=lambda op: is_pure(op) and op not in needed and any((op, 0) in graph.after[x] for x in late)
                )
                yield [*(Step(op, -1) for op in graph.nodes if op in late), *(Step(op, 0) for op in early)]
        if all(isinstance(before, RingWait) for dot in dots for before, _ in graph.after[dot]):
            yield [Step(op, trip) for trip in range(UNROLLED_TRIPS) for op in graph.nodes]

    def _delayed_with(self, dot: Op) -> frozenset[Op]:
        """All that must wait for the dot, and the waits that only they need. Empty if a buffer would cross trips."""
        graph, late = self.graph, {dot}
        # A wait follows the release of two trips ago, which a delay of one trip leaves in order.
        binding = {op: {x for x, n in graph.after[op] if n < 2 or not isinstance(x, RingRelease)} for op in graph.nodes}
        while more := {op for op in graph.nodes if binding[op] & late} - late:
            late |= more
        for op in reversed(graph.nodes):
            users = [user for user in graph.nodes if not graph.inputs[user].isdisjoint(op.results)]
            if (
                isinstance(op, RingWait | FromShared)
                and late.issuperset(users)
                and graph.outputs.isdisjoint(op.results)
            ):
                followers = {user for user in graph.nodes if user != op and op in binding[user]}
                late.update([op] * late.issuperset(followers))
        crossing = (value for op in late for value in graph.inputs[op] if graph.maker.get(value, dot) not in late)
        return frozenset(() if any(map(is_buffer, crossing)) else late)

    def words(self, value: ir.Value) -> float:
        """A thread's registers for it."""
        return total_bytes(value) / 4 / self.threads if is_tile(value) else 0

    def _issue_cycles(self, op: Op) -> float:
        rates, tiles = self.rates, [size_of(value) for value in (*op.operands, *op.results) if is_tile(value)]
        elements = max(tiles, default=0) / self.threads
        if is_elementwise(op):
            return instructions_of(op) * elements * rates.issue_interval
        if isinstance(op, Fold):
            return elements * rates.issue_interval + 2 * rates.shuffle_latency
        if isinstance(op, Access | ToShared | FromShared):
            return elements * rates.issue_interval / 2 + 2 * rates.barrier_latency * isinstance(op, ToShared)
        return max(map(self._issue_cycles, walk(op)), default=0)

    def _tensor_cycles(self, dot: AnyMma) -> float:
        products = size_of(dot.result) * len(dot.depths) * bytes_of(dot.b) / 2
        return products / self.rates.wgmma_products / (self.threads // WARP_SIZE // WARPGROUP_WARPS)


class _Body:
    """One trip of the new loop, as plain numbers. A step is its index in the order that the source implies."""

    def __init__(self, scheduler: Scheduler, steps: list[Step]) -> None:
        self._scheduler, self._steps, graph = scheduler, steps, scheduler.graph
        self._trips = 1 + max((step.trip for step in steps), default=0)
        index = {step: place for place, step in enumerate(steps)}
        self._after = [
            {
                index[before]
                for op, distance in graph.after[step.op]
                if (before := Step(op, step.trip - distance)) in index
            }
            for step in steps
        ]
        self._issue = [scheduler.issue[step.op] for step in steps]
        self._tensor = [scheduler.tensor.get(step.op, 0) for step in steps]
        self._reads = [{held for x in graph.inputs[op] for held in self._held(x, trip)} for op, trip in steps]
        self._writes = [{(result, trip) for result in op.results if is_tile(result)} for op, trip in steps]
        later = (Step(op, trip + self._trips) for op, trip in steps)
        kept = {held for op, trip in later for x in graph.inputs[op] for held in self._held(x, trip)}
        kept |= {held for value in graph.outputs for held in self._held(value, self._trips - 1)}
        self._kept = kept & set().union(*self._writes)
        """What the next trip reads."""
        self._words = {held: scheduler.words(held[0]) for each in (*self._reads, *self._writes) for held in each}
        self._awaits = [self._awaited(place) for place in range(len(steps))]
        self._needs_whole_tiles = [not is_elementwise(op) and not walk(op) for op, _ in steps]

    def _held(self, value: ir.Value, trip: int) -> list[tuple[ir.Value, int]]:
        """The tiles of the block that a value stands for, each with the trip that made it."""
        graph = self._scheduler.graph
        if value in graph.following:
            return [(x, trip - 1) for x in graph.behind(graph.following[value]) if x in graph.maker and is_tile(x)]
        return [(value, trip)] * (value in graph.maker and is_tile(value))

    def _awaited(self, place: int) -> list[int]:
        """The wgmmas that must have finished before a step."""
        op, dots = self._steps[place].op, [dot for dot, cycles in enumerate(self._tensor) if cycles]
        if isinstance(op, Loop) or walk(op, Loop, AnyMma):
            return dots
        replaced = {(value, trip - self._trips) for value, trip in self._writes[place]}
        is_continued = is_wgmma(op) and self._held(op.accumulator, self._steps[place].trip)
        reads = self._reads[place] - set(is_continued or ())
        return [dot for dot in dots if dot != place and (reads & self._writes[dot] or replaced & self._reads[dot])]

    def _time(self, order: list[int]) -> _Timing:
        now = busy_until = 0.0
        lands: dict[int, float] = {}
        waited_at, stalls = {}, []
        for place, step in enumerate(order):
            if awaited := [lands[dot] for dot in self._awaits[step] if dot in lands]:
                stalls.append(place)
                now = max(now, *awaited)
                for dot in [dot for dot, time in lands.items() if time <= max(awaited)]:
                    waited_at[dot] = place
                    del lands[dot]
            now += self._issue[step]
            if self._tensor[step]:
                busy_until = max(now, busy_until) + self._tensor[step]
                lands[step] = busy_until + self._scheduler.rates.wgmma_latency
        return _Timing(max([now, *lands.values()]) / self._trips, self._most_registers(order, waited_at), stalls)

    def _most_registers(self, order: list[int], waited_at: dict[int, int]) -> float:
        """Between dots, loads and reductions, `ptxas` takes elementwise work a few elements at a time."""
        end = len(order)
        born, dies = dict.fromkeys(self._words, 0), dict.fromkeys(self._words, 0)
        for place, step in enumerate(order):
            born.update(dict.fromkeys(self._writes[step], place))
            op, trip = self._steps[step]
            in_flight = self._held(op.a, trip) if self._tensor[step] and isinstance(op, AnyMma) else ()
            for held in self._reads[step]:
                dies[held] = max(dies[held], waited_at.get(step, end) if held in in_flight else place)
        dies.update(dict.fromkeys(self._kept, end))
        changes = [0.0] * (end + 1)
        for held, words in self._words.items():
            changes[born[held]] += words
            changes[max(dies[held], born[held])] -= words
        live = zip(order, itertools.accumulate(changes), strict=False)
        return max((words for step, words in live if self._needs_whole_tiles[step]), default=0)

    def _hoisted(self, order: list[int], step: int, place: int) -> list[int]:
        """With a step, and what it needs, moved up to a place."""
        moved, end = {step}, order.index(step)
        for other in reversed(order[place : end + 1]):
            moved |= self._after[other] if other in moved else set()
        return [*order[:place], *sorted(order[place:], key=lambda other: other not in moved)]

    def _sunk(self, order: list[int], step: int, user: int) -> list[int]:
        """With a step, and the releases that follow it, moved down to just before its user."""
        start, end, moved = order.index(step), order.index(user), [step]
        moved += [other for other in order[start + 1 : end] if step in self._after[other]]
        stays = [other for other in order[start:end] if other not in moved]
        if any(self._after[other].intersection(moved) for other in stays):
            return order
        return [*order[:start], *stays, *moved, *order[end:]]

    def improved(self, registers: float) -> Schedule:
        """Starts each dot in turn at the place that gains most. Buffers are read late, and released early."""
        order = list(range(len(self._steps)))
        timing = self._time(order)
        for dot in [step for step in order if self._tensor[step]]:
            starts = (place for place, step in enumerate(order) if self._tensor[step])
            places = sorted((place for place in {0, *timing.stalls, *starts} if place < order.index(dot)), reverse=True)
            for other in [self._hoisted(order, dot, place) for place in places]:
                if (tried := self._time(other)).cycles < timing.cycles:
                    fits = tried.registers <= max(registers, timing.registers)
                    order, timing = (other, tried) if fits else (order, timing)
                    self._scheduler.lacks_registers |= not fits
        for read in [step for step in reversed(order) if isinstance(self._steps[step].op, FromShared)]:
            users = [step for step in order if self._reads[step] & self._writes[read]]
            order = self._sunk(order, read, users[0]) if users else order
        for release in [step for step in order if isinstance(self._steps[step].op, RingRelease)]:
            order.remove(release)
            order.insert(1 + max(map(order.index, self._after[release]), default=-1), release)
        return self.schedule(order)

    def schedule(self, order: list[int]) -> Schedule:
        cycles, registers, _ = self._time(order)
        busy = (sum(each) / self._trips for each in (self._tensor, self._issue))
        registers += _REGISTERS_OF_AN_UNROLLED_DOT * (len(self._scheduler.tensor) - 1) * (self._trips > 1)
        return Schedule([self._steps[step] for step in order], cycles, registers, *busy)
