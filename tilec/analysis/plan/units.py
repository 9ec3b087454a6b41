"""What a dot, a reduction and a barrier need of a multiprocessor's units."""

import math
from dataclasses import dataclass

from tilec.analysis.dot_tiling import tile_over
from tilec.analysis.plan.tiles import elements_held, layout_in
from tilec.analysis.plan.workload import Folding, Multiplication
from tilec.layout.tiling import FMA, WGMMA
from tilec.targets import PARTITIONS, WARPGROUP_WARPS, Target
from tilec.targets.rates import BARRIER_CYCLES


@dataclass
class Cost:
    """Of one trip or one program, in cycles of a multiprocessor."""

    instructions: float = 0
    """Of each warp. Not cycles."""
    tensor: float = 0
    shared: float = 0
    dram: float = 0
    l2: float = 0
    waits: float = 0
    """When a warp has nothing to issue, loads aside."""

    def add(self, other: "Cost", times: float) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + times * value)


def slowest(*cycles: float) -> float:
    """Things that overlap take as long as the slowest, and longer when others come near it."""
    return float(sum(part**4 for part in cycles) ** (1 / 4))


def cost_of_barrier(warps: int, gpu: Target) -> Cost:
    return Cost(instructions=BARRIER_CYCLES, waits=gpu.per_cycle.barrier_latency) if warps > 1 else Cost()


def cost_of_fold(fold: Folding, warps: int, gpu: Target) -> Cost:
    layout, rates = layout_in(fold.place.frame, warps, gpu), gpu.per_cycle
    elements = elements_held(fold.place, warps, gpu)
    results = max(elements // len(layout.offsets_along(fold.axis)), 1) * fold.operands
    lanes, parts = (
        math.prod(d.mode.extent for d in layout.digits if d.mode.axis == fold.axis and d.is_lane == is_lane)
        for is_lane in (True, False)
    )
    steps, reads = math.log2(lanes), min(parts, 2 + math.log2(parts)) * (parts > 1)
    exchanged = results * (steps + reads) * (2 if fold.is_scan else 1)
    cost = Cost(elements * fold.operands + 2 * exchanged, shared=exchanged * warps)
    cost.waits = (steps + 2 * (parts > 1)) * rates.shuffle_latency
    cost.add(cost_of_barrier(parts, gpu), 2)
    return cost


def cost_of_dot(dot: Multiplication, warps: int, gpu: Target) -> Cost:
    form, rates = dot.form, gpu.per_cycle
    tiling = tile_over(form, warps, gpu)[0]
    (down, across), products = tiling.grid, form.m * form.n * form.k * (3 if form.precision == "tf32x3" else 1)
    a_bytes, b_bytes = form.m * form.k * form.width, form.k * form.n * form.width
    has_room = not form.is_decoded or form.keeps_rows or form.a_fits_in_registers(warps)
    in_registers = dot.a_in_registers and has_room and across == 1 and tiling.unit != FMA
    staged = dot.staged_bytes + a_bytes * (dot.a_in_registers and not in_registers)
    if tiling.unit == FMA:
        reads = (form.m / down + form.n / across) * form.k / 4
        cost = Cost(products / (down * across) + reads, shared=2 * reads * warps)
    elif tiling.unit == WGMMA:
        repeats = warps / WARPGROUP_WARPS / (down * across)
        read = repeats * (a_bytes * across * (not in_registers) + b_bytes * form.m / tiling.atom.shape[0])
        cost = Cost(form.k * form.width / 8, shared=read / rates.shared_bytes, waits=rates.wgmma_latency)
        cost.tensor = max(repeats * products * form.width / 2 / rates.wgmma_products, cost.shared)
    else:
        repeats = warps / (down * across)
        read = repeats * (a_bytes * across * (not in_registers) + b_bytes * max(down, form.batches))
        tensor = repeats * products * form.width / 2 / rates.mma_products
        instructions = products / (down * across) / math.prod(tiling.atom.shape) + read / warps / 256
        cost = Cost(instructions, tensor, read / rates.shared_bytes)
        cost.waits = 2 * rates.shuffle_latency + tensor * max(PARTITIONS / warps - 1, 0)
    cost.add(cost_of_staging(staged, warps, gpu), bool(staged))
    return cost


def cost_of_staging(size: int, warps: int, gpu: Target) -> Cost:
    """Of bytes that threads store to shared memory, for other threads to read."""
    rates = gpu.per_cycle
    cost = Cost(size / warps / 256, shared=size / rates.shared_bytes, waits=rates.shuffle_latency)
    cost.add(cost_of_barrier(warps, gpu), 2)
    return cost


def cycles_alone(cost: Cost, warps: int, gpu: Target, in_step: bool = True) -> float:
    """A partition has one issue port, and warpgroups that are not in step hide one another's waits."""
    sharing = warps / PARTITIONS
    busy, streams = cost.instructions * max(sharing, gpu.per_cycle.issue_interval), 1 if in_step else max(sharing, 1)
    return slowest((busy + cost.waits + cost.tensor) / streams, busy, cost.tensor, cost.shared)
