"""The passes that take a kernel from the frontend's tile IR to NVVM, in order."""

from collections.abc import Sequence

from tilec.backend.lowering.kernel import lower_to_nvvm
from tilec.options import Options
from tilec.passes.finalize.allocate_shared import allocate_shared
from tilec.passes.schedule.assign_layouts import assign_layouts
from tilec.passes.memory.assign_rings import assign_rings
from tilec.passes.schedule.assign_roles import assign_roles
from tilec.passes.canonical.check_schedule import check_schedule
from tilec.passes.mapping.defer_scales import defer_scales
from tilec.passes.memory.demand_tma import demand_tma
from tilec.passes.memory.fetch_small_loads import fetch_small_loads
from tilec.passes.finalize.insert_barriers import insert_barriers
from tilec.passes.schedule.interleave_dots import interleave_dots
from tilec.passes.schedule.load_ahead import load_ahead
from tilec.passes.schedule.make_persistent import make_persistent
from tilec.passes.mapping.map_tensor_cores import map_tensor_cores
from tilec.passes.schedule.multicast import multicast
from tilec.passes.canonical.normalize_loops import normalize_loops
from tilec.passes.schedule.overlap_dots import overlap_dots
from tilec.passes.canonical.pad_tiles import pad_tiles
from tilec.passes.schedule.pipeline import pipeline as prefetch
from tilec.passes.mapping.promote_to_shared import promote_to_shared
from tilec.passes.canonical.prove_signs import prove_signs
from tilec.passes.memory.recognize_views import recognize_views
from tilec.passes.registry import name_of
from tilec.passes.schedule.schedule_mma import schedule_mma
from tilec.passes.canonical.simplify import simplify
from tilec.passes.mapping.skip_masks import skip_masks
from tilec.passes.schedule.specialize_warps import specialize_warps
from tilec.passes.schedule.spend_registers import spend_registers
from tilec.passes.canonical.split_batched_dots import split_batched_dots
from tilec.passes.mapping.split_wide_tiles import split_wide_tiles
from tilec.passes.finalize.stagger_warpgroups import stagger_warpgroups
from tilec.passes.mapping.swap_operands import swap_operands
from tilec.passes.mapping.trim_rows import trim_rows
from tilec.passes.canonical.widen_offsets import widen_offsets

_PASSES = (
    check_schedule,
    widen_offsets,
    simplify,
    prove_signs,
    normalize_loops,
    split_batched_dots,
    pad_tiles,
    simplify,
    split_wide_tiles,
    trim_rows,
    swap_operands,
    map_tensor_cores,
    promote_to_shared,
    defer_scales,
    skip_masks,
    demand_tma,
    recognize_views,
    fetch_small_loads,
    simplify,
    assign_rings,
    make_persistent,
    assign_roles,
    specialize_warps,
    multicast,
    overlap_dots,
    interleave_dots,
    spend_registers,
    assign_layouts,
    load_ahead,
    schedule_mma,
    prefetch,
    allocate_shared,
    insert_barriers,
    stagger_warpgroups,
    lower_to_nvvm,
)
_FOR_HOPPER = {
    name_of(run)
    for run in (
        trim_rows,
        swap_operands,
        demand_tma,
        recognize_views,
        fetch_small_loads,
        assign_roles,
        specialize_warps,
        multicast,
        overlap_dots,
        interleave_dots,
        schedule_mma,
        stagger_warpgroups,
    )
}


def default_pipeline() -> list[str]:
    """The names of the passes, in order, to edit and give as the launch option `pipeline`."""
    return list(map(name_of, _PASSES))


def for_target(names: Sequence[str], options: Options) -> list[str]:
    return [name for name in names if options.is_hopper or name not in _FOR_HOPPER]


def pipeline(options: Options) -> list[str]:
    return for_target(options.passes or default_pipeline(), options)
