"""The model: how long programs take under a plan.

A program needs so many cycles of each unit of a multiprocessor, and takes so long when it runs alone. The programs that
are resident together hide one another's waits, until a unit is full.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tilec.analysis.dot_tiling import tile_over
from tilec.analysis.occupancy import occupancy
from tilec.analysis.plan.pressure import Moment
from tilec.analysis.plan.tiles import elements_held, layout_in
from tilec.analysis.plan.workload import Folding, Multiplication, Stretch, Workload
from tilec.analysis.strategy import MOST_CONSUMER_WARPS
from tilec.layout.tiling import FMA, WGMMA
from tilec.options import Options
from tilec.targets import PARTITIONS, REGISTER_GRAIN, REGISTERS_PER_BLOCK, THREAD_REGISTERS, WARP_SIZE, WARPGROUP_WARPS
from tilec.targets.rates import BARRIER_CYCLES

# Fitted to what `ptxas` gives, which they miss by a fifth on average.
_OTHER_REGISTERS, _WORKING_SHARE = 13, 1.25
"""A thread needs these beside its tiles, and this many times their registers to work on them."""
_ACCESS_REGISTERS, _FRAGMENT_REGISTERS = 4, 24
"""For the address and mask of each access in a loop, and for the operands of dots that are not `wgmma`."""
_PRODUCER_REGISTERS = 40
_PROGRAMS_PER_MULTIPROCESSOR = 1, 4, 32, 256
"""The plan must not depend on the grid, so it is priced for each of these."""


class Plan(NamedTuple):
    warps: int
    stages: int
    has_producer: bool = False
    programs_per_block: int = 1

    def __str__(self) -> str:
        words = [f"{self.warps} warp{'s' * (self.warps > 1)}", f"{self.stages} stage{'s' * (self.stages > 1)}"]
        words += ["a producer"] * self.has_producer
        return ", ".join(words + [f"{self.programs_per_block} programs to a block"] * (self.programs_per_block > 1))


class Price(NamedTuple):
    cycles: list[float]
    """Of launches on small and large grids. Infinite if the plan does not fit."""
    registers: int
    spilled: int
    shared_bytes: int
    resident_blocks: int
    bound: str
    spare_registers: int = 0
    """What a thread can take besides, without a spill or the loss of a resident block."""

    def relative_to(self, other: "Price") -> float:
        """The mean ratio, and again any loss on one grid, so that a plan which suits only some grids is not taken."""
        ratios = [mine / theirs for mine, theirs in zip(self.cycles, other.cycles, strict=True)]
        return float(math.prod(ratios) ** (1 / len(ratios)) * max(*ratios, 1))


@dataclass
class _Cost:
    """Of one trip or one program, in cycles of a multiprocessor."""

    instructions: float = 0
    """Of each warp. Not cycles."""
    tensor: float = 0
    shared: float = 0
    dram: float = 0
    l2: float = 0
    waits: float = 0
    """When a warp has nothing to issue, loads aside."""

    def add(self, other: "_Cost", times: float) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + times * value)


def _slowest(*cycles: float) -> float:
    """Things that overlap take as long as the slowest, and longer when others come near it."""
    return float(sum(part**4 for part in cycles) ** (1 / 4))


class Model:
    def __init__(self, workload: Workload, options: Options) -> None:
        self._work, self._options, self._gpu, self._rates = workload, options, options.gpu, options.gpu.per_cycle
        self._trip = functools.cache(self._cost_of_trip)
        self.registers = functools.cache(self._registers)

    def may_have_producer(self, warps: int) -> bool:
        """Whether TMA can feed wgmma in a loop."""
        is_chained = any(dot.form.keeps_rows for stretch in self._work.stretches for dot in stretch.dots)
        # One warpgroup leaves the tensor cores idle between its chained dots; it needs other blocks beside it instead.
        if not self._gpu.has_warp_roles or warps > MOST_CONSUMER_WARPS or (is_chained and warps == WARPGROUP_WARPS):
            return False
        return any(
            any(each.is_prefetched and not each.is_gathered for each in stretch.transfers)
            and any(tile_over(dot.form, warps, self._gpu)[0].unit == WGMMA for dot in stretch.dots)
            for stretch in self._work.stretches
        )

    @property
    def has_rings(self) -> bool:
        return any(each.is_prefetched for stretch in self._work.stretches for each in stretch.transfers)

    @property
    def is_tiny(self) -> bool:
        """Whether one warp could run it straight through, in so few registers that they never limit the blocks."""
        body, *loops = self._work.stretches
        return not loops and not body.dots and self.registers(1) * self._gpu.resident_threads <= REGISTERS_PER_BLOCK

    @property
    def most_trips(self) -> float:
        return max(stretch.trips for stretch in self._work.stretches)

    def _resident_blocks(self, plan: Plan, registers: int) -> int:
        threads, shared = (
            size * plan.programs_per_block for size in (plan.warps * WARP_SIZE, self._shared_bytes(plan))
        )
        return occupancy(self._options, threads=threads, registers=registers, shared_bytes=shared).blocks

    def price(self, plan: Plan) -> Price:
        rates, threads = self._rates, plan.warps * WARP_SIZE * plan.programs_per_block
        consumers = 2 if plan.has_producer and self._takes_turns(plan) else 1
        pool = REGISTERS_PER_BLOCK - plan.has_producer * _PRODUCER_REGISTERS * WARPGROUP_WARPS * WARP_SIZE
        most = min(pool // (threads * consumers) // REGISTER_GRAIN * REGISTER_GRAIN, THREAD_REGISTERS)
        wanted, shared = self.registers(plan.warps), self._shared_bytes(plan) * plan.programs_per_block
        registers, spilled = min(wanted, most), max(wanted - most, 0)
        resident = self._resident_blocks(plan, registers)
        if not resident:
            return Price([math.inf] * len(_PROGRAMS_PER_MULTIPROCESSOR), registers, spilled, shared, 0, "shared memory")
        resident = 1 if plan.has_producer else resident
        spare = min(most, REGISTERS_PER_BLOCK // (resident * threads) // REGISTER_GRAIN * REGISTER_GRAIN) - registers
        total, alone, in_loops = self._cost_of_program(plan, spilled)
        if consumers > 1:  # One consumer is in its loops while the other is in its epilogue.
            steady = max(in_loops, (alone - rates.load_latency) / 2)
        elif plan.has_producer and self._is_persistent:
            steady = alone - rates.load_latency
        else:
            steady = alone + rates.block_latency
        units = {
            "instructions": total.instructions * plan.warps / PARTITIONS,
            "tensor cores": total.tensor,
            "shared memory": total.shared,
            "starting blocks": rates.block_interval / plan.programs_per_block,
        }
        times = []
        for programs in _PROGRAMS_PER_MULTIPROCESSOR:
            waves = max(programs / (resident * plan.programs_per_block), 1)
            # On a small grid, full blocks leave some multiprocessors idle and give the others more to do.
            most = max(programs, plan.programs_per_block)
            busy = (programs * total.dram, most * total.l2, *(most * cycles for cycles in units.values()))
            times.append(rates.launch + _slowest(alone + (waves - 1) * steady, *busy))
        units["memory"] = max(total.dram, total.l2)
        units["latency"] = steady / (resident * plan.programs_per_block)
        return Price(times, registers, spilled, shared, resident, max(units, key=units.__getitem__), spare)

    @functools.cached_property
    def _is_persistent(self) -> bool:
        return self._work.has_even_programs

    def _takes_turns(self, plan: Plan) -> bool:
        return plan.warps == WARPGROUP_WARPS and self._is_persistent

    def _registers(self, warps: int) -> int:
        stretches = self._work.stretches
        tiles = max((self.registers_at(moment, warps) for moment in self._work.moments), default=0)
        accesses = max((sum(stretch.transfers.values()) for stretch in stretches if stretch.is_loop), default=0)
        units = {tile_over(dot.form, warps, self._gpu)[0].unit for stretch in stretches for dot in stretch.dots}
        fragments = _FRAGMENT_REGISTERS * bool(units - {WGMMA})
        return _OTHER_REGISTERS + tiles + round(accesses * _ACCESS_REGISTERS) + fragments

    def registers_at(self, moment: Moment, warps: int) -> int:
        words = sum(elements_held(place, warps, self._gpu) * width / 4 for place, width in moment.held.items())
        return round(words * _WORKING_SHARE)

    def _slots(self, stretch: Stretch, plan: Plan) -> int:
        stages = stretch.stages or plan.stages
        return max(stages if plan.has_producer else min(stages, int(stretch.trips)), 1)

    def _shared_bytes(self, plan: Plan) -> int:
        extra = {
            stretch.op: (self._slots(stretch, plan) - 1)
            * sum(t.bytes * n for t, n in stretch.transfers.items() if t.is_prefetched)
            for stretch in self._work.stretches
        }
        in_rings = max(
            extra[s.op] + sum(t.bytes * n for t, n in s.transfers.items() if t.is_prefetched)
            for s in self._work.stretches
        )
        return int(
            max([in_rings, *(moment.shared_bytes + extra.get(moment.op.parent, 0) for moment in self._work.moments)])
        )

    def _cost_of_program(self, plan: Plan, spilled: int) -> tuple[_Cost, float, float]:
        """Its needs, how long it takes alone, and how much of that is in loops with dots."""
        rates, total, alone, in_loops = self._rates, _Cost(), 0.0, 0.0
        for index, stretch in enumerate(self._work.stretches):
            trip = _Cost()
            trip.add(self._trip(index, plan.warps, plan.has_producer), 1)
            if stretch.dots or stretch.folds or stretch.is_loop:
                trip.add(_Cost(instructions=2, shared=2 * plan.warps, waits=rates.spill_latency), spilled)
            # A partition has one issue port, and consumers that are not in step hide one another's waits.
            sharing = plan.warps / PARTITIONS
            busy = trip.instructions * max(sharing, rates.issue_interval)
            streams = max(sharing, 1) if plan.has_producer else 1
            time = _slowest((busy + trip.waits + trip.tensor) / streams, busy, trip.tensor, trip.shared)
            streamed = sum(each.bytes * count for each, count in stretch.transfers.items() if each.is_prefetched)
            other = sum(each.bytes * count for each, count in stretch.transfers.items()) - streamed
            time += stretch.load_rounds * rates.load_latency + other / rates.l2_bytes
            supply = (rates.load_latency + streamed / rates.l2_bytes) * bool(streamed)
            if (slots := self._slots(stretch, plan)) > 1:
                ahead = 4 if plan.has_producer and self._is_persistent else slots - 1
                whole = supply + stretch.trips * _slowest(time, supply / max(ahead, slots - 1))
            else:
                whole = stretch.trips * (time + supply)
            total.add(trip, stretch.entries * stretch.trips)
            alone += stretch.entries * whole
            in_loops += stretch.entries * (whole - supply) * (stretch.is_loop and bool(stretch.dots))
        return total, alone, in_loops

    def _cost_of_trip(self, index: int, warps: int, has_producer: bool) -> _Cost:
        stretch, gpu, rates = self._work.stretches[index], self._gpu, self._rates
        cost = _Cost(instructions=rates.loop_instructions)
        for place, count in stretch.arithmetic.items():
            elements = elements_held(place, warps, gpu)
            cost.instructions += count * elements
            cost.waits += count * max(rates.dependent_latency - elements * rates.issue_interval, 0) / 2
        for transfer, count in stretch.transfers.items():
            by_tma = transfer.is_fetch and gpu.has_tma and not transfer.is_gathered and warps >= WARPGROUP_WARPS
            accesses = max(elements_held(transfer.place, warps, gpu) / transfer.vector, 1) * (not by_tma)
            moved = _Cost(instructions=2 * accesses, shared=max(accesses * warps, transfer.bytes / rates.shared_bytes))
            moved.l2, moved.dram = (
                transfer.bytes / rates.l2_bytes,
                transfer.bytes / rates.dram_bytes * (not transfer.is_reused),
            )
            cost.add(moved, count)
        if any(transfer.is_fetch for transfer in stretch.transfers) and not has_producer:
            cost.add(self._barrier(warps), 2)
        for fold, count in stretch.folds.items():
            cost.add(self._fold(fold, warps), count)
        for dot, count in stretch.dots.items():
            cost.add(self._dot(dot, warps), count)
        return cost

    def _barrier(self, warps: int) -> _Cost:
        return _Cost(instructions=BARRIER_CYCLES, waits=self._rates.barrier_latency) if warps > 1 else _Cost()

    def _fold(self, fold: Folding, warps: int) -> _Cost:
        layout, rates = layout_in(fold.place.frame, warps, self._gpu), self._rates
        elements = elements_held(fold.place, warps, self._gpu)
        results = max(elements // len(layout.offsets_along(fold.axis)), 1) * fold.operands
        lanes, parts = (
            math.prod(d.mode.extent for d in layout.digits if d.mode.axis == fold.axis and d.is_lane == is_lane)
            for is_lane in (True, False)
        )
        steps, reads = math.log2(lanes), min(parts, 2 + math.log2(parts)) * (parts > 1)
        exchanged = results * (steps + reads) * (2 if fold.is_scan else 1)
        cost = _Cost(elements * fold.operands + 2 * exchanged, shared=exchanged * warps)
        cost.waits = (steps + 2 * (parts > 1)) * rates.shuffle_latency
        cost.add(self._barrier(parts), 2)
        return cost

    def _dot(self, dot: Multiplication, warps: int) -> _Cost:
        form, rates = dot.form, self._rates
        tiling = tile_over(form, warps, self._gpu)[0]
        (down, across), products = tiling.grid, form.m * form.n * form.k * (3 if form.precision == "tf32x3" else 1)
        a_bytes, b_bytes = form.m * form.k * form.width, form.k * form.n * form.width
        in_registers = dot.a_in_registers and across == 1 and tiling.unit != FMA
        staged = dot.staged_bytes + a_bytes * (dot.a_in_registers and not in_registers)
        if tiling.unit == FMA:
            reads = (form.m / down + form.n / across) * form.k / 4
            cost = _Cost(products / (down * across) + reads, shared=2 * reads * warps)
        elif tiling.unit == WGMMA:
            repeats = warps / WARPGROUP_WARPS / (down * across)
            read = repeats * (a_bytes * across * (not in_registers) + b_bytes * form.m / tiling.atom.shape[0])
            cost = _Cost(form.k * form.width / 8, shared=read / rates.shared_bytes, waits=rates.wgmma_latency)
            cost.tensor = max(repeats * products * form.width / 2 / rates.wgmma_products, cost.shared)
        else:
            repeats = warps / (down * across)
            read = repeats * (a_bytes * across * (not in_registers) + b_bytes * down)
            tensor = repeats * products * form.width / 2 / rates.mma_products
            instructions = products / (down * across) / math.prod(tiling.atom.shape) + read / warps / 256
            cost = _Cost(instructions, tensor, read / rates.shared_bytes)
            cost.waits = 2 * rates.shuffle_latency + tensor * max(PARTITIONS / warps - 1, 0)
        if staged:
            cost.add(_Cost(staged / warps / 256, shared=staged / rates.shared_bytes, waits=rates.shuffle_latency), 1)
            cost.add(self._barrier(warps), 2)
        return cost
