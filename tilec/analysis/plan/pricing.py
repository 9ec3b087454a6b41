"""The model: how long programs take under a plan.

A program needs so many cycles of each unit of a multiprocessor, and takes so long when it runs alone. The programs that
are resident together hide one another's waits, until a unit is full.
"""

import functools
import math
from typing import NamedTuple

from tilec.analysis.dot_tiling import tile_over
from tilec.analysis.occupancy import occupancy, registers_for
from tilec.analysis.plan.pressure import Moment
from tilec.analysis.plan.tiles import elements_held
from tilec.analysis.plan.units import Cost, cost_of_barrier, cost_of_dot, cost_of_fold, cycles_alone, slowest
from tilec.analysis.plan.workload import Multiplication, Stretch, Workload
from tilec.analysis.run_ahead import registers_for_early_loads
from tilec.analysis.strategy import MOST_CONSUMER_WARPS, PRODUCER_REGISTERS
from tilec.layout.tiling import WGMMA
from tilec.options import Options
from tilec.targets import PARTITIONS, REGISTER_GRAIN, REGISTERS_PER_BLOCK, THREAD_REGISTERS, WARP_SIZE, WARPGROUP_WARPS
from tilec.targets.rates import FEW_PROGRAMS, REGISTERS_BESIDE_TILES, SPILLS_BESIDE_A_PRODUCER_BYTES, SPILLS_IN_L1_BYTES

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
    blocks: int = 0
    """If set, threads make do with as few registers as let a multiprocessor hold this many."""
    cluster: int = 1
    """The blocks that share each program's rows."""

    def __str__(self) -> str:
        words = [f"{self.warps} warp{'s' * (self.warps > 1)}", f"{self.stages} stage{'s' * (self.stages > 1)}"]
        words += ["a producer"] * self.has_producer + ["no TMA"] * self.avoids_tma
        words += [f"registers for {self.blocks} blocks"] * bool(self.blocks)
        words += [f"a cluster of {self.cluster} blocks"] * (self.cluster > 1)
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
        # One warpgroup leaves the tensor cores idle while it makes an operand; it needs other blocks beside it instead.
        makes_operands = any(dot.makes_a for dot in self._dots)
        if not self._gpu.has_warp_roles or warps > MOST_CONSUMER_WARPS or (makes_operands and warps == WARPGROUP_WARPS):
            return False
        return self.may_use_tma(warps) and (self.has_streams or self._is_persistent)

    def may_use_tma(self, warps: int) -> bool:
        """Whether it can feed wgmma in a loop, be that the loop over programs."""
        return self._gpu.has_tma and any(
            any(each.is_prefetched and each.is_window for each in stretch.transfers)
            and any(tile_over(dot.form, warps, self._gpu)[0].unit == WGMMA for dot in stretch.dots)
            for stretch in self._work.stretches
        )

    def fits_twice(self, warps: int, stages: int) -> bool:
        """Whether two blocks of two warpgroups fit a multiprocessor, in a loop that computes its dots' operands.

        Such arithmetic outweighs the dots, and four warpgroups hide more of it than a producer's two consumers do.
        """
        loops = [stretch for stretch in self._work.stretches if stretch.is_loop]
        computes = any(dot.makes_a or dot.staged_bytes for stretch in loops for dot in stretch.dots)
        if warps != 2 * WARPGROUP_WARPS or not computes or not self.may_use_tma(warps):
            return False
        if any(tile_over(dot.form, warps, self._gpu)[0].unit != WGMMA for dot in self._dots):
            return False
        by_threads = (each for stretch in loops for each in stretch.transfers if each.is_load and not each.is_window)
        if any(each.place and sum(extent > 1 for extent in each.place.shape) > 1 for each in by_threads):
            return False  # Its addresses would need too many registers.
        return self._resident_blocks(Plan(warps, stages), self._least_registers(warps)) >= 2

    @property
    def _dots(self) -> list[Multiplication]:
        return [dot for stretch in self._work.stretches for dot in stretch.dots]

    @property
    def has_few_programs(self) -> bool:
        """A kernel with dots keeps its plan on such a grid, where it would gain too little to be compiled again."""
        return self._options.few_programs and not self._dots

    @property
    def has_rings(self) -> bool:
        return any(each.is_prefetched for stretch in self._work.stretches for each in stretch.transfers)

    @property
    def has_streams(self) -> bool:
        """Whether a loop of the program's own prefetches."""
        return any(each.is_prefetched for stretch in self._work.stretches[1:] for each in stretch.transfers)

    def looks_ahead(self, plan: Plan) -> bool:
        """Whether a loop would have a second trip to fetch for, and a slot to fetch it into."""
        loops = [each for each in self._work.stretches[1:] if each.streamed_bytes]
        return any(each.trips > 1 and (each.stages or plan.stages) > 1 for each in loops)

    def loads_early(self, plan: Plan) -> bool:
        """Whether a loop that reduces would have the registers to load a trip ahead."""
        threads = plan.warps * WARP_SIZE
        for stretch in self._work.stretches[1:]:
            loads = [(each.bytes, count) for each, count in stretch.transfers.items() if each.is_load]
            registers = sum(math.ceil(size / plan.cluster / threads / 4) * count for size, count in loads)
            if stretch.folds and not stretch.dots and 0 < registers <= registers_for_early_loads(threads, False):
                return True
        return False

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
        most = self._most_registers(plan)
        wanted, shared = self.registers(plan.warps * plan.cluster), self._shared_bytes(plan) * plan.programs_per_block
        wanted = min(wanted, registers_for(plan.blocks, threads)) if plan.blocks else wanted
        needed = min(wanted, self.registers(plan.warps * plan.cluster, is_pressed=True))
        registers, spilled = min(wanted, most), max(needed - most, 0)
        resident = self._resident_blocks(plan, registers)
        if not resident:
            return Price([math.inf] * len(_PROGRAMS_PER_MULTIPROCESSOR), registers, spilled, shared, 0, "shared memory")
        resident = 1 if plan.has_producer else resident
        blocks = min(resident, FEW_PROGRAMS) if self.has_few_programs and plan.cluster == 1 else resident
        spare = min(most, REGISTERS_PER_BLOCK // (blocks * threads) // REGISTER_GRAIN * REGISTER_GRAIN) - registers
        total, alone, in_loops = self._cost_of_program(plan, spilled)
        if self._takes_turns(plan) and self._has_one_stream:  # One consumer loops while the other is in its epilogue.
            steady = max(in_loops, (alone - rates.busy_load_latency) / 2)
        elif plan.has_producer and self._is_persistent:
            steady = alone - rates.busy_load_latency + rates.program_overhead * (not self._has_one_stream)
        else:
            steady = alone + rates.block_latency
        units = {
            "instructions": total.instructions * plan.warps / PARTITIONS,
            "tensor cores": total.tensor,
            "shared memory": total.shared,
            "starting blocks": rates.block_interval / plan.programs_per_block,
        }
        times = []
        for programs in (count * plan.cluster for count in _PROGRAMS_PER_MULTIPROCESSOR):
            waves = max(programs / (resident * plan.programs_per_block), 1)
            # On a small grid, full blocks leave some multiprocessors idle and give the others more to do.
            most = max(programs, plan.programs_per_block)
            busy = (programs * total.dram, most * total.l2, *(most * cycles for cycles in units.values()))
            times.append(rates.launch + slowest(alone + (waves - 1) * steady, *busy))
        units["memory"] = max(total.dram, total.l2)
        units["latency"] = steady / (resident * plan.programs_per_block)
        return Price(times, registers, spilled, shared, blocks, max(units, key=units.__getitem__), spare)

    @functools.cached_property
    def _is_persistent(self) -> bool:
        return self._work.has_even_programs

    @functools.cached_property
    def _has_one_stream(self) -> bool:
        """A consumer keeps its turn from its first ring to its last, so only what follows them all overlaps."""
        return sum(any(each.is_fetch for each in stretch.transfers) for stretch in self._work.stretches) == 1

    def _takes_turns(self, plan: Plan) -> bool:
        return plan.has_producer and plan.warps == WARPGROUP_WARPS and self._is_persistent

    def _registers(self, warps: int, is_pressed: bool = False) -> int:
        stretches, moments = self._work.stretches, self._work.moments
        moments = [each._replace(held=each.held - each.deferrable) for each in moments] if is_pressed else moments
        tiles = max((self.registers_at(moment, warps) for moment in moments), default=0)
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
        stretches = self._work.stretches
        rings = {each.op: slots * each.streamed_bytes for each in stretches if (slots := self._slots(each, plan)) > 1}
        needs = [
            moment.shared_bytes + (rings[parent] - moment.in_slots if (parent := moment.op.parent) in rings else 0)
            for moment in self._work.moments
        ]
        # A producer may fill any of its rings at any time. Loops whose slots are alike share one.
        needs += [sum(set(rings.values()))] if plan.has_producer else rings.values()
        return int(max([*needs, *(each.streamed_bytes for each in stretches)]))

    def _spills_past_l1(self, plan: Plan, spilled: int, stretch: Stretch) -> float:
        """Bytes in a trip. A producer's rings take nearly all of L1, so tiles that cannot fit leave it at each dot."""
        threads = plan.warps * WARP_SIZE
        overflow: float = 4 * spilled * threads - SPILLS_IN_L1_BYTES
        if plan.has_producer and spilled:
            sure = self._least_registers(plan.warps) - self._most_registers(plan)
            overflow = max(overflow, (4 * sure * threads - SPILLS_BESIDE_A_PRODUCER_BYTES) * sum(stretch.dots.values()))
        return max(overflow, 0)

    def _least_registers(self, warps: int) -> int:
        """With no room to work on the tiles."""
        tiles = max(self.registers_at(moment, warps) for moment in self._work.moments) / _WORKING_SHARE
        return int(tiles) + REGISTERS_BESIDE_TILES

    def _most_registers(self, plan: Plan) -> int:
        threads = plan.warps * WARP_SIZE * plan.programs_per_block
        consumers = 2 if self._takes_turns(plan) else 1
        pool = REGISTERS_PER_BLOCK - plan.has_producer * PRODUCER_REGISTERS * WARPGROUP_WARPS * WARP_SIZE
        return min(pool // (threads * consumers) // REGISTER_GRAIN * REGISTER_GRAIN, THREAD_REGISTERS)

    def _cost_of_program(self, plan: Plan, spilled: int) -> tuple[Cost, float, float]:
        """Of each of its blocks: the needs, the time alone, and how much of that goes by between waits for rings."""
        rates, may_stream = self._rates, self.has_streams or plan.has_producer
        uses_tma = may_stream and not plan.avoids_tma and self.may_use_tma(plan.warps)
        total, alone, in_loops = Cost(), rates.tma_start * (uses_tma and not plan.has_producer), 0.0
        for index, stretch in enumerate(self._work.stretches):
            trip = Cost()
            trip.add(self._trip(index, plan.warps * plan.cluster, plan.has_producer, uses_tma), 1)
            if plan.cluster > 1:
                trip.shared, trip.l2, trip.dram = (each / plan.cluster for each in (trip.shared, trip.l2, trip.dram))
                trip.waits += sum(stretch.folds.values()) * rates.cluster_latency
            if stretch.dots or stretch.folds or stretch.is_loop:
                trip.add(Cost(instructions=2, shared=2 * plan.warps, waits=rates.spill_latency), spilled)
                trip.dram += 2 * self._spills_past_l1(plan, spilled, stretch) / rates.dram_bytes
            time = cycles_alone(trip, plan.warps, self._gpu, in_step=not plan.has_producer or stretch.has_barriers)
            streamed = stretch.streamed_bytes
            other = sum(each.bytes * count for each, count in stretch.transfers.items()) - streamed
            time += stretch.load_rounds * rates.busy_load_latency + other / plan.cluster / rates.l2_bytes
            supply = (rates.busy_load_latency + streamed / rates.l2_bytes) * bool(streamed)
            if (slots := self._slots(stretch, plan)) > 1:
                ahead = 4 if plan.has_producer and self._is_persistent else slots - 1
                whole = supply + stretch.trips * slowest(time, supply / max(ahead, slots - 1))
            else:
                # With one slot, the fetches for each dot wait for memory by themselves.
                rounds = min(
                    sum(n for each, n in stretch.transfers.items() if each.is_prefetched), sum(stretch.dots.values())
                )
                whole = stretch.trips * (time + supply + max(rounds - 1, 0) * rates.busy_load_latency * stretch.is_loop)
            total.add(trip, stretch.entries * stretch.trips)
            alone += stretch.entries * whole
            dots = sum(stretch.dots.values())
            share = bool(dots) if stretch.is_loop else (not self.has_streams) * max(dots - 1, 0) / max(dots, 1)
            in_loops += stretch.entries * (whole - supply) * share
        return total, alone, in_loops

    def _cost_of_trip(self, index: int, warps: int, has_producer: bool, uses_tma: bool) -> Cost:
        stretch, gpu, rates = self._work.stretches[index], self._gpu, self._rates
        cost = Cost(instructions=rates.loop_instructions)
        for place, count in stretch.arithmetic.items():
            elements = elements_held(place, warps, gpu)
            cost.instructions += count * elements
            cost.waits += count * max(rates.dependent_latency - elements * rates.issue_interval, 0) / 2
        for transfer, count in stretch.transfers.items():
            by_tma = uses_tma and transfer.is_window
            accesses = max(elements_held(transfer.place, warps, gpu) / transfer.vector, 1) * (not by_tma)
            moved = Cost(instructions=2 * accesses, shared=max(accesses * warps, transfer.bytes / rates.shared_bytes))
            moved.l2, moved.dram = (
                transfer.bytes / rates.l2_bytes,
                transfer.bytes / rates.dram_bytes * (not transfer.is_reused),
            )
            cost.add(moved, count)
        if any(transfer.is_fetch for transfer in stretch.transfers) and not has_producer:
            cost.add(cost_of_barrier(warps, gpu), 2)
            cost.waits += uses_tma * rates.tma_issue * sum(n for each, n in stretch.transfers.items() if each.is_window)
        for fold, count in stretch.folds.items():
            cost.add(cost_of_fold(fold, warps, gpu), count)
        for dot, count in stretch.dots.items():
            cost.add(cost_of_dot(dot, warps, gpu), count)
        return cost
