"""The passes that take a kernel from the frontend's tile IR to NVVM, in order."""

from collections.abc import Sequence

from tilec.backend.lowering.kernel import lower_to_nvvm
from tilec.options import Options
from tilec.passes.allocate_shared import allocate_shared
from tilec.passes.assign_layouts import assign_layouts
from tilec.passes.assign_rings import assign_rings
from tilec.passes.assign_roles import assign_roles
from tilec.passes.check_schedule import check_schedule
from tilec.passes.defer_scales import defer_scales
from tilec.passes.demand_tma import demand_tma
from tilec.passes.fetch_small_loads import fetch_small_loads
from tilec.passes.insert_barriers import insert_barriers
from tilec.passes.interleave_dots import interleave_dots
from tilec.passes.load_ahead import load_ahead
from tilec.passes.make_persistent import make_persistent
from tilec.passes.map_tensor_cores import map_tensor_cores
from tilec.passes.multicast import multicast
from tilec.passes.normalize_loops import normalize_loops
from tilec.passes.overlap_dots import overlap_dots
from tilec.passes.pad_tiles import pad_tiles
from tilec.passes.pipeline import pipeline as prefetch
from tilec.passes.promote_to_shared import promote_to_shared
from tilec.passes.prove_signs import prove_signs
from tilec.passes.recognize_views import recognize_views
from tilec.passes.registry import name_of
from tilec.passes.schedule_mma import schedule_mma
from tilec.passes.simplify import simplify
from tilec.passes.skip_masks import skip_masks
from tilec.passes.specialize_warps import specialize_warps
from tilec.passes.spend_registers import spend_registers
from tilec.passes.split_batched_dots import split_batched_dots
from tilec.passes.split_wide_tiles import split_wide_tiles
from tilec.passes.stagger_warpgroups import stagger_warpgroups
from tilec.passes.swap_operands import swap_operands
from tilec.passes.trim_rows import trim_rows
from tilec.passes.widen_offsets import widen_offsets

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
