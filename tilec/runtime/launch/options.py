"""Separates a launch's options, such as `num_warps`, from its other keywords."""

import re
from collections.abc import Mapping
from typing import Any

from tilec.errors import LaunchError
from tilec.options import LAUNCH_OPTIONS, Options
from tilec.passes.registry import find_pass, revision_of
from tilec.targets import TARGETS, WARP_SIZE, target_for

# Triton's hints for its own compiler or for other GPUs. A kernel means the same without them.
_IGNORED = frozenset(
    {
        "cluster_dims",
        "instrumentation_mode",
        "num_buffers_warp_spec",
        "num_consumer_groups",
        "reg_dec_producer",
        "reg_inc_consumer",
        "extern_libs",
        "kpack",
        "matrix_instr_nonkdim",
        "max_num_imprecise_acc_default",
        "num_ctas",
        "ptx_options",
        "ptx_version",
        "sanitize_overflow",
        "waves_per_eu",
    }
)
_ONLY_AS = {"warp_size": WARP_SIZE, "backend_name": "cuda", "ir_override": None}
"""Triton's options that are taken only with their defaults."""
NOT_COMPILED_FOR = ("launch_pdl", "stream")
_ALSO_WHEN_PARAMETERS = ("num_warps", "num_stages")


def options_from(
    keywords: Mapping[str, Any], unbound: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Options, dict[str, Any]]:
    """The options, and the keywords left over. `unbound` are the keywords that are no parameter of the kernel."""
    given = {name: keywords[name] for name in _ALSO_WHEN_PARAMETERS if name in keywords}
    unknown = {}
    for name, value in unbound.items():
        if name == "pipeline" and value is not None:
            given[name] = _joined(value)
        elif name in LAUNCH_OPTIONS:
            given[name] = value
        elif name == "launch_cooperative_grid":
            if value:  # Its programs wait for one another, so they cannot take turns on one block.
                given["persistent"] = False
        elif name in _ONLY_AS:
            if value != _ONLY_AS[name]:
                raise LaunchError(f"{name} can only be {_ONLY_AS[name]!r} in tilec, not {value!r}")
        elif name not in _IGNORED and name != "arch" and name not in NOT_COMPILED_FOR:
            unknown[name] = value
    return Options(**{**defaults, **{name: value for name, value in given.items() if value is not None}}), unknown


def target_of_arch(arch: Any) -> str:
    """Triton's `arch=` is "sm90" or 90. A target's own name does too."""
    if arch in TARGETS:
        return str(arch)
    if not (found := re.fullmatch(r"(?:sm_?)?(\d+)(\d)[af]?", str(arch))) or int(found[1]) < 8:
        raise LaunchError(f"arch must name an NVIDIA GPU from 'sm80' on, not {arch!r}")
    return target_for((int(found[1]), int(found[2]))).name


def _joined(passes: Any) -> str:
    if not isinstance(passes, list | tuple) or not passes:
        raise LaunchError(f"pipeline must be a list of passes, such as tilec.default_pipeline(), not {passes!r}")
    for name in passes:
        if isinstance(name, str) and (found := find_pass(name)) and found.is_outside:
            raise LaunchError(f"give the pass {name} as its function, so that a new definition of it is noticed")
    return ";".join(name if isinstance(name, str) else revision_of(name) for name in passes)
