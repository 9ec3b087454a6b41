"""The model: how long programs take under a plan.

A program needs so many cycles of each unit of a multiprocessor, and takes so long when it runs alone. The programs that
are resident together hide one another's waits, until a unit is full.
"""

import functools
import math
from typing import NamedTuple

from tilec.analysis.dot_tiling import tile_over
from tilec.analysis.occupancy import occupancy
from tilec.analysis.plan.pressure import Moment
from tilec.analysis.plan.tiles import elements_held
from tilec.analysis.plan.units import Cost, cost_of_barrier, cost_of_dot, cost_of_fold, cycles_alone, slowest
from tilec.analysis.plan.workload import Stretch, Workload
from tilec.analysis.strategy import MOST_CONSUMER_WARPS, PRODUCER_REGISTERS
from tilec.layout.tiling import WGMMA
from tilec.options import Options
from tilec.targets import PARTITIONS, REGISTER_GRAIN, REGISTERS_PER_BLOCK, THREAD_REGISTERS, WARP_SIZE, WARPGROUP_WARPS

# Fitted to what `ptxas` gives, which they miss by a fifth on average.
_OTHER_REGISTERS, _WORKING_SHARE = 13, 1.25
"""A thread needs these beside its tiles, and this many times their registers to work on them."""
_ACCESS_REGISTERS, _FRAGMENT_REGISTERS = 4, 24
"""For the address and mask of each access in a loop, and for the operands of dots that are not `wgmma`."""
_PROGRAMS_PER_MULTIPROCESSOR = 1, 8, 64, 512
"""The plan must not depend on the grid, so it is priced for each of these."""


class Plan(NamedTuple):
    warps: int
    stages: int
    has_producer: bool = False
    programs_per_block: int = 1
    avoids_tma: bool = False
    """Threads copy what TMA could."""

    def __str__(self) -> str:
        words = [f"{self.warps} warp{'s' * (self.warps > 1)}", f"{self.stages} stage{'s' * (self.stages > 1)}"]
        words += ["a producer"] * self.has_producer + ["no TMA"] * self.avoids_tma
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


class Model:
    def __init__(self, workload: Workload, options: Options) -> None:
        self._work, self._options, self._gpu, self._rates = workload, options, options.gpu, options.gpu.per_cycle
        self._trip = functools.cache(self._cost_of_trip)
        self.registers = functools.cache(self._registers)

    def may_have_producer(self, warps: int) -> bool:
        is_chained = any(dot.form.keeps_rows for stretch in self._work.stretches for dot in stretch.dots)
        # One warpgroup leaves the tensor cores idle between its chained dots; it needs other blocks beside it instead.
        if not self._gpu.has_warp_roles or warps > MOST_CONSUMER_WARPS or (is_chained and warps == WARPGROUP_WARPS):
            return False
        return self.may_use_tma(warps)

    def may_use_tma(self, warps: int) -> bool:
        """Whether it can feed wgmma in a loop."""
        return self._gpu.has_tma and any(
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
        pool = REGISTERS_PER_BLOCK - plan.has_producer * PRODUCER_REGISTERS * WARPGROUP_WARPS * WARP_SIZE
        most = min(pool // (threads * consumers) // REGISTER_GRAIN * REGISTER_GRAIN, THREAD_REGISTERS)
        wanted, shared = self.registers(plan.warps), self._shared_bytes(plan) * plan.programs_per_block
        registers, spilled = min(wanted, most), max(wanted - most, 0)
        resident = self._resident_blocks(plan, registers)
        if not resident:
            return Price([math.inf] * len(_PROGRAMS_PER_MULTIPROCESSOR), registers, spilled, shared, 0, "shared memory")
        resident = 1 if plan.has_producer else resident
        spare = min(most, REGISTERS_PER_BLOCK // (resident * threads) // REGISTER_GRAIN * REGISTER_GRAIN) - registers
        total, alone, in_loops = self._cost_of_program(plan, spilled)
        if consumers > 1 and self._has_one_stream:  # One consumer is in its loops while the other is in its epilogue.
            steady = max(in_loops, (alone - rates.load_latency) / 2)
        elif plan.has_producer and self._is_persistent:
            steady = alone - rates.load_latency + rates.program_overhead * (not self._has_one_stream)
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
            times.append(rates.launch + slowest(alone + (waves - 1) * steady, *busy))
        units["memory"] = max(total.dram, total.l2)
        units["latency"] = steady / (resident * plan.programs_per_block)
        return Price(times, registers, spilled, shared, resident, max(units, key=units.__getitem__), spare)

    @functools.cached_property
    def _is_persistent(self) -> bool:
        return self._work.has_even_programs

    @functools.cached_property
    def _has_one_stream(self) -> bool:
        """A consumer keeps its turn from its first ring to its last, so only what follows them all overlaps."""
        return sum(any(each.is_fetch for each in stretch.transfers) for stretch in self._work.stretches) == 1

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
        if not plan.has_producer and any(each.needs_producer for each in stretch.transfers):
            return 1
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

    def _cost_of_program(self, plan: Plan, spilled: int) -> tuple[Cost, float, float]:
        """Its needs, how long it takes alone, and how much of that is in loops with dots."""
        rates, uses_tma = self._rates, not plan.avoids_tma and self.may_use_tma(plan.warps)
        total, alone, in_loops = Cost(), rates.tma_start * (uses_tma and not plan.has_producer), 0.0
        for index, stretch in enumerate(self._work.stretches):
            trip = Cost()
            trip.add(self._trip(index, plan.warps, plan.has_producer, uses_tma), 1)
            if stretch.dots or stretch.folds or stretch.is_loop:
                trip.add(Cost(instructions=2, shared=2 * plan.warps, waits=rates.spill_latency), spilled)
            time = cycles_alone(trip, plan.warps, self._gpu, in_step=not plan.has_producer)
            streamed = sum(each.bytes * count for each, count in stretch.transfers.items() if each.is_prefetched)
            other = sum(each.bytes * count for each, count in stretch.transfers.items()) - streamed
            time += stretch.load_rounds * rates.load_latency + other / rates.l2_bytes
            supply = (rates.load_latency + streamed / rates.l2_bytes) * bool(streamed)
            if (slots := self._slots(stretch, plan)) > 1:
                ahead = 4 if plan.has_producer and self._is_persistent else slots - 1
                whole = supply + stretch.trips * slowest(time, supply / max(ahead, slots - 1))
            else:
                whole = stretch.trips * (time + supply)
            total.add(trip, stretch.entries * stretch.trips)
            alone += stretch.entries * whole
            in_loops += stretch.entries * (whole - supply) * (stretch.is_loop and bool(stretch.dots))
        return total, alone, in_loops

    def _cost_of_trip(self, index: int, warps: int, has_producer: bool, uses_tma: bool) -> Cost:
        stretch, gpu, rates = self._work.stretches[index], self._gpu, self._rates
        cost = Cost(instructions=rates.loop_instructions)
        for place, count in stretch.arithmetic.items():
            elements = elements_held(place, warps, gpu)
            cost.instructions += count * elements
            cost.waits += count * max(rates.dependent_latency - elements * rates.issue_interval, 0) / 2
        for transfer, count in stretch.transfers.items():
            by_tma = transfer.is_fetch and uses_tma and not transfer.is_gathered
            accesses = max(elements_held(transfer.place, warps, gpu) / transfer.vector, 1) * (not by_tma)
            moved = Cost(instructions=2 * accesses, shared=max(accesses * warps, transfer.bytes / rates.shared_bytes))
            moved.l2, moved.dram = (
                transfer.bytes / rates.l2_bytes,
                transfer.bytes / rates.dram_bytes * (not transfer.is_reused),
            )
            cost.add(moved, count)
        if any(transfer.is_fetch for transfer in stretch.transfers) and not has_producer:
            cost.add(cost_of_barrier(warps, gpu), 2)
        for fold, count in stretch.folds.items():
            cost.add(cost_of_fold(fold, warps, gpu), count)
        for dot, count in stretch.dots.items():
            cost.add(cost_of_dot(dot, warps, gpu), count)
        return cost
