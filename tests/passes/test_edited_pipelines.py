"""Dropping a pass, or adding an upstream one anywhere, gives the right result or a refusal that names the pass.

The tests take a sample of the edits. `python -m tests.passes.test_edited_pipelines [KERNEL ...]` tries them all.
"""

import functools
import multiprocessing
import os
import sys
from unittest import mock

import numpy as np
import pytest

import tilec
from tests.passes import kernels
from tilec.errors import CompilationError, InternalError, OutOfResources

UPSTREAM = "canonicalize", "cse", "loop-invariant-code-motion", "sccp", "control-flow-sink", "remove-dead-values"
HALF, FLOAT = np.float16, np.float32
LAUNCHES = {
    "matmul": (kernels.matmul, (2, 2), [HALF, HALF, FLOAT, 128], {}),
    "matmul-sm_80": (kernels.matmul, (2, 2), [HALF, HALF, FLOAT, 128], {}),
    "turns": (kernels.matmul, (2, 2), [HALF, HALF, FLOAT, 128], {"warp_specialize": True, "ping_pong": True}),
    "attention": (kernels.attention, (3,), [HALF, HALF, HALF, FLOAT], {"warp_specialize": True, "overlap": True}),
    "chain": (kernels.chain, (1,), [HALF, HALF, HALF, FLOAT, 192], {"num_warps": 8, "warp_specialize": True}),
    "scaled": (kernels.scaled, (1,), [HALF, HALF, FLOAT, FLOAT, 192], {}),
    "powers": (kernels.powers, (1,), [HALF, 128], {}),
    "quantised": (kernels.quantised, (1,), [HALF, np.int8, FLOAT, 128], {}),
    "rows": (kernels.centre_rows, (1,), [FLOAT, FLOAT, 4, 1024], {}),
    "wide-row": (kernels.scale_row, (1,), [HALF, HALF, FLOAT], {}),
}
PASSES = tilec.default_pipeline()
DROPS = [(place, None) for place in range(len(PASSES))]
ADDITIONS = [(place, name) for name in UPSTREAM for place in range(len(PASSES) + 1)]


def results(launch, backend, **more):
    kernel, grid, parameters, options = LAUNCHES[launch]
    rng = np.random.default_rng(0)
    arguments = [
        each if isinstance(each, int) else (rng.integers(-8, 9, 2**16) / (1 if each is np.int8 else 32)).astype(each)
        for each in parameters
    ]
    target = "sm_80" if launch.endswith("sm_80") else "sm_90a"
    with mock.patch.dict(os.environ, TILEC_BACKEND=backend, TILEC_TARGET=target):
        kernel[grid](*arguments, **options, **more)
    return np.concatenate([each.astype(FLOAT) for each in arguments if isinstance(each, np.ndarray)])


expected = functools.cache(functools.partial(results, backend="interp"))


def outcome(launch, place, added):
    passes = list(PASSES)
    name = added or passes.pop(place)
    passes[place:place] = [added] if added else []
    try:
        found = results(launch, "sim", pipeline=passes)
    except (CompilationError, OutOfResources) as error:
        return "refused" if name in error.message and not isinstance(error, InternalError) else error.message
    except tilec.Error as error:
        return error.message
    return "right" if np.allclose(found, expected(launch), rtol=2e-3, atol=2e-3) else "a wrong result"


@pytest.mark.parametrize(("place", "added"), DROPS, ids=PASSES)
def test_a_pass_left_out(place, added):
    assert outcome("attention", place, added) in ("right", "refused")


@pytest.mark.parametrize("before", ["assign-layouts", "pipeline", "insert-barriers", "lower-to-nvvm"])
@pytest.mark.parametrize("launch", ["turns", "matmul-sm_80"])
def test_canonicalize_leaves_roles_and_rings_alone(launch, before):
    assert outcome(launch, PASSES.index(before), "canonicalize") == "right"


def test_an_upstream_pass_that_aborts_is_refused():
    assert outcome("rows", 0, "remove-dead-values") == "refused"


def test_barriers_are_missed_only_by_a_kernel_that_needs_them():
    assert outcome("rows", PASSES.index("insert-barriers"), None) == "refused"
    assert outcome("scaled", PASSES.index("schedule-mma"), None) == "right"


if __name__ == "__main__":
    edits = [(launch, *edit) for launch in sys.argv[1:] or LAUNCHES for edit in DROPS + ADDITIONS]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        outcomes = pool.starmap(outcome, edits, chunksize=8)
    for (launch, place, added), found in zip(edits, outcomes):
        if found != "right":
            print(launch, f"{added} before" if added else "without", [*PASSES, "the end"][place], "->", found[:300])
    print(f"{len(edits)} edits: {outcomes.count('right')} right, {outcomes.count('refused')} refused")
