"""The passes that take a kernel from the frontend's tile IR to NVVM, in order, and what an edited order lacks."""

import importlib
import itertools
from collections.abc import Sequence

from tilec.options import Options
from tilec.passes.registry import PASSES, find_pass, with_successors

STAGES = {
    "canonical": "check-schedule widen-offsets simplify count-whiles nest-loops hoist-loads prove-signs "
    "narrow-arithmetic normalize-loops split-batched-dots flatten-accesses pad-tiles simplify",
    "mapping": "compact-loads split-wide-tiles trim-rows swap-operands choose-plan map-tensor-cores "
    "promote-to-shared defer-scales skip-masks",
    "memory": "demand-tma recognize-views fetch-small-loads simplify assign-rings",
    "schedule": "make-persistent start-longest-first assign-roles specialize-warps multicast overlap-dots batch-loads "
    "spend-registers assign-layouts fuse-reductions fit-rings load-ahead schedule-mma pipeline warm-cache",
    "finalize": "allocate-shared insert-barriers stagger-warpgroups",
}
"""The pass `some-name` of a stage is the file `passes/STAGE/some_name.py`."""

ANYWHERE = ("simplify", "prove-signs")
"""These may run at any point, or not at all."""

SINCE_RELEASE = (
    "count-whiles",
    "nest-loops",
    "hoist-loads",
    "narrow-arithmetic",
    "flatten-accesses",
    "compact-loads",
    "choose-plan",
    "start-longest-first",
    "batch-loads",
    "fuse-reductions",
    "fit-rings",
    "warm-cache",
)
"""IR and pipelines from the first release lack these, and are whole without them."""

for _stage, _names in STAGES.items():
    for _name in _names.split():
        if _name not in PASSES:
            importlib.import_module(f"tilec.passes.{_stage}.{_name.replace('-', '_')}")
importlib.import_module("tilec.backend.lowering.kernel")


def default_pipeline() -> list[str]:
    """The names of the passes, in order, to edit and give as the launch option `pipeline`."""
    return [*" ".join(STAGES.values()).split(), "lower-to-nvvm"]


def for_target(names: Sequence[str], options: Options) -> list[str]:
    return [name for name in names if not ((found := find_pass(name)) and found.only_if) or found.only_if(options.gpu)]


def pipeline(options: Options) -> list[str]:
    return for_target(with_successors(options.passes) or default_pipeline(), options)


def departures(done: Sequence[str], options: Options) -> str:
    """How these passes differ from the start of the default pipeline, such as "leaves out pad-tiles and adds cse"."""
    order = [name for name in for_target(default_pipeline(), options) if name not in ANYWHERE]
    done = [name.partition("@")[0] for name in with_successors(done) if name not in ANYWHERE]
    places = [order.index(name) for name in done if name in order]
    changes = {
        "leaves out": [name for name in order[: max(places, default=0)] if name not in (*done, *SINCE_RELEASE)],
        "adds": [name for name in done if name not in order],
        "moves or repeats": [order[place] for last, place in itertools.pairwise(places) if place <= last],
    }
    return " and ".join(f"{verb} {', '.join(dict.fromkeys(names))}" for verb, names in changes.items() if names)
