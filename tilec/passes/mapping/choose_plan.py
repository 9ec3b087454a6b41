"""Chooses how programs run: their warps, their stages, a producer or none, and how they share or span blocks.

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

from tilec.analysis.occupancy import registers_for
from tilec.analysis.plan.pricing import Model, Plan, Price
from tilec.analysis.plan.workload import Workload
from tilec.analysis.strategy import why_one_block_each
from tilec.ir import hardware
from tilec.ir.declare import Trait, set_attribute
from tilec.ir.gpu_ops import IsProducer
from tilec.ir.module import kernel_of, options_of, record, remark, set_fact, set_options
from tilec.ir.ops import Dot, ProgramId
from tilec.ir.traverse import walk
from tilec.ir.upstream import Loop
from tilec.options import FEATURES, Options
from tilec.passes.mapping.split_wide_tiles import ROW_WARPS, cluster_sizes
from tilec.passes.mapping.trim_rows import trim_rows
from tilec.passes.registry import tile_pass
from tilec.targets import MAX_WARPS, WARP_SIZE
from tilec.targets.rates import MODEL_ERROR

_SHOWN_PLANS = 8


@tile_pass(needs=["pad-tiles"])
def choose_plan(module: ir.Module) -> None:
    """Price several ways to run the kernel, and keep the cheapest."""
    kernel, options = kernel_of(module), options_of(module)
    if walk(kernel, Trait.EXPLICIT, IsProducer) or hardware.CLUSTER_IS_ASKED in module.operation.attributes:
        return
    if options.planning == "given" and not any(walk(loop, Dot) for loop in walk(kernel, Loop)):
        return
    model = Model(Workload(module), options)
    hinted = _hinted(model, options, hardware.blocks_per_program(module))
    if options.planning == "given":
        _settle_producer(module, hinted)
        return
    if pinned := _why_pinned(module, options):
        remark(module, kernel, f"plan: as the launch gives it, since {pinned}")
        # A producer leaves room for one block, and pays only if that block can go on to other programs.
        is_alone = options.warp_specialize is None and why_one_block_each(module)
        plans = [hinted := hinted._replace(has_producer=hinted.has_producer and not is_alone)]
    else:
        plans = _candidates(model, hinted, has_grid=bool(walk(kernel, ProgramId))) + _clusters(module, hinted)
    prices = {plan: model.price(plan) for plan in plans}
    unit = next((price for price in prices.values() if price.resident_blocks), None)
    if unit is None:
        # `fit-rings` knows the sizes exactly, and may still find room, in rings that no producer fills.
        _settle_producer(module, hinted._replace(has_producer=False, blocks=0))
        return
    times = {plan: price.relative_to(unit) for plan, price in prices.items()}
    ranked = sorted(times, key=lambda plan: times[plan] * (1 + MODEL_ERROR) ** _distance(plan, hinted, model))
    # A launch may turn features off for its grid or its strides, which must not change the warps.
    wanted = _distinct(ranked, options.plan_rank)
    alike = [plan for plan in ranked if (plan.warps, plan.cluster) == (wanted.warps, wanted.cluster)]
    allowed = [plan for plan in alike if _is_allowed(plan, options)]
    chosen = wanted if wanted in allowed else next(iter(allowed), hinted)
    if model.has_few_programs and chosen.programs_per_block > 1:
        chosen = next((plan for plan in allowed if plan.programs_per_block == 1), chosen)
    for plan in dict.fromkeys([chosen, *ranked[:_SHOWN_PLANS], hinted]):
        record(module, hardware.PLANS, _row(plan, prices[plan], times[plan]))
    if chosen != hinted:
        remark(module, kernel, f"plan: {chosen}, in place of {hinted}, which {_fault(prices[hinted])}")
    _apply(module, options, chosen, hinted)
    set_fact(module, hardware.PLANNED_BLOCKS, max(prices[chosen].resident_blocks, 1))
    _settle_producer(module, chosen)
    set_fact(module, hardware.SPARE_REGISTERS, prices[chosen].spare_registers)


def _why_pinned(module: ir.Module, options: Options) -> str | None:
    if options.maxnreg is not None or any(getattr(options, name) for name in FEATURES):
        return "it sets maxnreg or turns a feature on"
    return why_one_block_each(module)


def _hinted(model: Model, options: Options, cluster: int) -> Plan:
    """The launch's warps and stages, with whatever overlaps their loops best."""
    plan = Plan(options.num_warps, max(options.num_stages, 1), cluster=cluster)
    if not options.warp_specialize and options.maxnreg is None and model.fits_twice(plan.warps, plan.stages):
        return _as_two_blocks(model, plan)
    is_wanted = model.looks_ahead(plan) if options.warp_specialize is None else options.warp_specialize
    return plan._replace(has_producer=is_wanted and model.may_have_producer(plan.warps))


def _as_two_blocks(model: Model, plan: Plan) -> Plan:
    has_room = model.registers(plan.warps) <= registers_for(3, plan.warps * WARP_SIZE)
    return plan if has_room else plan._replace(blocks=2)


def _candidates(model: Model, hinted: Plan, has_grid: bool) -> list[Plan]:
    warps = {1, *(count for shift in (1, 2) for count in (hinted.warps << shift, hinted.warps >> shift))}
    warps = {count for count in warps if count <= MAX_WARPS and count.bit_count() == 1} | {hinted.warps}
    stages = {hinted.stages, *(range(1, 5) if model.has_rings else ())}
    plans = [hinted]
    for count, depth in itertools.product(sorted(warps), sorted(stages)) if hinted.cluster == 1 else ():
        if model.fits_twice(count, depth):
            plans.append(_as_two_blocks(model, Plan(count, depth)))
        else:
            plans += [Plan(count, depth)] + [Plan(count, depth, True)] * (depth > 1 and model.may_have_producer(count))
        plans += [Plan(count, depth, avoids_tma=True)] * (model.has_streams and model.may_use_tma(count))
        plans += [Plan(count, depth, False, programs) for programs in (4, 8) if count == 1 and has_grid]
    return plans


def _clusters(module: ir.Module, hinted: Plan) -> list[Plan]:
    """More blocks than `split-wide-tiles` has found that the rows need, for a kernel that holds several at once."""
    sizes = [size for size in cluster_sizes(module) if size > hinted.cluster]
    return [hinted._replace(warps=ROW_WARPS, cluster=size) for size in sizes]


def _distance(plan: Plan, hinted: Plan, model: Model) -> float:
    """In multiples of the model's error: how much a plan must gain to be trusted."""
    if model.most_trips <= 1:  # The model overrates TMA and a producer where one fetch is all that they do.
        hinted = hinted._replace(avoids_tma=model.has_streams and model.may_use_tma(hinted.warps))
    elif model.most_trips < hinted.stages:  # It underrates a producer only in a loop that fills its rings.
        hinted = hinted._replace(has_producer=plan.has_producer)
    leaps = 0 if model.is_tiny else (plan != hinted) + abs(math.log2(plan.warps / hinted.warps)) / 2
    leaps += math.log2(plan.cluster / hinted.cluster)
    leaps += 4 * (model.loads_early(hinted) and not model.loads_early(plan))  # Prices leave that gain out.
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
    if plan.cluster != hinted.cluster:
        set_attribute(module.operation, hardware.BLOCKS_PER_PROGRAM, plan.cluster)
        trim_rows(module)


def _settle_producer(module: ir.Module, plan: Plan) -> None:
    set_fact(module, hardware.PLANNED_PRODUCER, plan.has_producer)
    if plan.blocks:
        set_fact(module, hardware.RESIDENT_BLOCKS, plan.blocks)
        set_fact(module, hardware.BUDGET, "looser")
