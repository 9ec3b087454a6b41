"""Chooses how programs run: their warps, their stages, a producer or none, and how many share a block.

    } attributes {tile.options = {num_warps = 4}}  ->  } attributes {tile.options = {num_warps = 1},
                                                                     tile.programs_per_block = 4, tile.plans = [...]}

It prices a few plans around the launch's `num_warps` and `num_stages`, and keeps the cheapest that fits. Those hints
may come from timing, which the model cannot match, so another plan must win by more than the model's error. The grid
plays no part, since the number of warps sets the order of a program's sums.
"""

import dataclasses
import itertools
import math

from mlir import ir

from tilec.analysis.plan.pricing import Model, Plan, Price
from tilec.analysis.plan.workload import Workload
from tilec.analysis.strategy import why_one_block_each
from tilec.ir import hardware
from tilec.ir.declare import Trait
from tilec.ir.gpu_ops import IsProducer
from tilec.ir.module import kernel_of, options_of, record, remark, set_fact, set_options
from tilec.ir.ops import ProgramId
from tilec.ir.traverse import walk
from tilec.options import FEATURES, Options
from tilec.passes.registry import tile_pass
from tilec.targets import MAX_WARPS
from tilec.targets.rates import MODEL_ERROR

_SHOWN_PLANS = 8


@tile_pass(needs=["pad-tiles"])
def choose_plan(module: ir.Module) -> None:
    """Price several ways to run the kernel, and keep the cheapest."""
    kernel, options = kernel_of(module), options_of(module)
    if (
        options.planning == "given"
        or walk(kernel, Trait.EXPLICIT, IsProducer)
        or hardware.blocks_per_program(module) > 1
    ):
        return
    model = Model(Workload(module), options)
    hinted = Plan(options.num_warps, max(options.num_stages, 1), _may_have_producer(model, options, options.num_warps))
    if pinned := _why_pinned(module, options):
        remark(module, kernel, f"plan: as the launch gives it, since {pinned}")
        plans = [hinted]
    else:
        plans = _candidates(model, hinted, has_grid=bool(walk(kernel, ProgramId)))
    prices = {plan: model.price(plan) for plan in plans}
    unit = next((price for price in prices.values() if price.resident_blocks), None)
    if unit is None:
        return  # `fit-rings` knows the sizes exactly, and may still find room.
    times = {plan: price.relative_to(unit) for plan, price in prices.items()}
    ranked = sorted(times, key=lambda plan: times[plan] * (1 + MODEL_ERROR) ** _distance(plan, hinted, model))
    # A launch may turn features off for its grid or its strides, which must not change the warps.
    warps = _distinct(ranked, options.plan_rank).warps
    allowed = [plan for plan in ranked if plan.warps == warps and _is_allowed(plan, options)]
    wanted = _distinct(ranked, options.plan_rank)
    chosen = wanted if wanted in allowed else next(iter(allowed), hinted)
    for plan in dict.fromkeys([chosen, *ranked[:_SHOWN_PLANS], hinted]):
        record(module, hardware.PLANS, _row(plan, prices[plan], times[plan]))
    if chosen != hinted:
        remark(module, kernel, f"plan: {chosen}, in place of {hinted}, which {_fault(prices[hinted])}")
    _apply(module, options, chosen, hinted)
    set_fact(module, hardware.PLANNED_BLOCKS, max(prices[chosen].resident_blocks, 1))
    set_fact(module, hardware.PLANNED_PRODUCER, chosen.has_producer)
    set_fact(module, hardware.SPARE_REGISTERS, prices[chosen].spare_registers)


def _why_pinned(module: ir.Module, options: Options) -> str | None:
    if options.maxnreg is not None or any(getattr(options, name) for name in FEATURES):
        return "it sets maxnreg or turns a feature on"
    return why_one_block_each(module)


def _may_have_producer(model: Model, options: Options, warps: int) -> bool:
    return options.warp_specialize is not False and model.may_have_producer(warps)


def _candidates(model: Model, hinted: Plan, has_grid: bool) -> list[Plan]:
    warps = {1, *(count for shift in (1, 2) for count in (hinted.warps << shift, hinted.warps >> shift))}
    warps = {count for count in warps if count <= MAX_WARPS and count.bit_count() == 1} | {hinted.warps}
    stages = {hinted.stages, *(range(1, 5) if model.has_rings else ())}
    plans = [hinted]
    for count, depth in itertools.product(sorted(warps), sorted(stages)):
        plans += [Plan(count, depth)] + [Plan(count, depth, True)] * (depth > 1 and model.may_have_producer(count))
        plans += [Plan(count, depth, avoids_tma=True)] * model.may_use_tma(count)
        plans += [Plan(count, depth, False, programs) for programs in (4, 8) if count == 1 and has_grid]
    return plans


def _distance(plan: Plan, hinted: Plan, model: Model) -> float:
    """In multiples of the model's error: how much a plan must gain to be trusted."""
    if model.most_trips < hinted.stages:  # The model underrates a producer only in a loop that fills its rings.
        hinted = hinted._replace(has_producer=plan.has_producer)
    leaps = 0 if model.is_tiny else (plan != hinted) + abs(math.log2(plan.warps / hinted.warps))
    return leaps / 2 + abs(plan.stages - hinted.stages) / 4 + plan.programs_per_block / 32


def _distinct(ranked: list[Plan], rank: int) -> Plan:
    """Plans that differ only in their stages are too alike for both to be timed."""
    kinds: dict[Plan, Plan] = {}
    for plan in ranked:
        kinds.setdefault(plan._replace(stages=0, programs_per_block=min(plan.programs_per_block, 2)), plan)
    return list(kinds.values())[min(rank, len(kinds) - 1)]


def _is_allowed(plan: Plan, options: Options) -> bool:
    if plan.has_producer:
        return options.warp_specialize is not False
    return plan.programs_per_block == 1 or options.persistent is not False


def _fault(price: Price) -> str:
    if not price.resident_blocks:
        return f"would need about {price.shared_bytes:,} bytes of shared memory"
    return f"would spill about {price.spilled} registers" if price.spilled else f"would be bound by {price.bound}"


def _row(plan: Plan, price: Price, time: float) -> list[str]:
    figures = price.registers + price.spilled, f"{price.shared_bytes:,}", price.resident_blocks
    return [f"{time:.2f}" if price.resident_blocks else "no room", *map(str, figures), price.bound, str(plan)]


def _apply(module: ir.Module, options: Options, plan: Plan, hinted: Plan) -> None:
    if plan == hinted:
        return
    options = dataclasses.replace(options, num_warps=plan.warps, num_stages=plan.stages)
    if not plan.has_producer:
        options = dataclasses.replace(options, warp_specialize=False)
    if plan.avoids_tma:
        options = dataclasses.replace(options, tma=False)
    if plan.programs_per_block > 1:  # One thread sets up a block's mbarriers, so such programs do without them.
        options = dataclasses.replace(options, tma=False)
        set_fact(module, hardware.PROGRAMS_PER_BLOCK, plan.programs_per_block)
    set_options(module, options)
