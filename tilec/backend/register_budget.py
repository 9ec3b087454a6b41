"""Settles how many registers a thread gets, by asking `ptxas`, which alone knows what a budget will spill.

A budget is a number of blocks that a multiprocessor must hold (`.minnctapersm`). It changes no result.
"""

import contextlib
import re
from collections.abc import Callable

from tilec.analysis.occupancy import occupancy, registers_for
from tilec.backend.toolkit import Cubin
from tilec.errors import OutOfResources
from tilec.launch_plan import LaunchPlan
from tilec.options import Options
from tilec.targets import THREAD_REGISTERS, WARP_SIZE
from tilec.targets.rates import (
    FEW_PROGRAMS,
    FEW_WARPS,
    HARMLESS_SPILL_BYTES,
    LEAST_REGISTER_SHARE,
    MODEL_ERROR,
    SPILL_BYTES_WORTH_A_BLOCK,
)

LOADS_STARTED = "// loads started"
_NEVER_TAKEN = "{ .reg .pred p; .reg .b32 n; mov.u32 n, %nctaid.x; setp.eq.s32 p, n, 0; @p trap; }"
"""`ptxas` moves nothing across a branch. So a budget that cannot hold all of a trip's loads spills, and is dropped."""
_BUDGET = re.compile(r"^(\.reqntid .*\n)(?:\.minnctapersm (\d+)\n)?", re.MULTILINE)


def assemble_in_budget(
    ptx: str, plan: LaunchPlan | None, options: Options, assemble: Callable[[str], Cubin]
) -> tuple[str, Cubin]:
    """After a spill it tries looser budgets. Otherwise it tries a tighter one, if that would add resident blocks."""
    best, found = (ptx, assemble(ptx)), _BUDGET.search(ptx)
    if not plan or plan.budget == "fixed" or not found:
        return best
    asked = int(found[2] or 0)

    def attempt(blocks: int) -> tuple[str, Cubin]:
        text = ptx[: found.end(1)] + f".minnctapersm {blocks}\n" * bool(blocks) + ptx[found.end() :]
        text = text.replace(LOADS_STARTED, _NEVER_TAKEN) if blocks > 1 and blocks != asked else text
        return text, assemble(text)

    if best[1].spill_bytes > (SPILL_BYTES_WORTH_A_BLOCK if asked == 2 else HARMLESS_SPILL_BYTES):
        # With no budget, `ptxas` picks a number of blocks itself, and may spill to reach it.
        for blocks in [0] * (asked > 1) + [1] * (asked != 1):
            if best[1].registers >= min(registers_for(1, plan.threads), THREAD_REGISTERS):  # No budget gives more.
                break
            best = min(best, attempt(blocks), key=lambda each: each[1].spill_bytes)
            if best[1].spill_bytes <= HARMLESS_SPILL_BYTES:
                break
        # A number of blocks between this one and the one that spilled may still do.
        is_between = min(_more_blocks(best[1].registers, plan, options), default=asked) < asked
        if plan.budget != "near" or best[1].spill_bytes or not is_between:
            return best
    if plan.budget != "looser":
        more = _more_blocks(best[1].registers, plan, options)
        tries = more[-1:] + more[:1] if plan.budget == "any" else more[:1]
        if plan.budget == "next":
            tries = [blocks for blocks in tries if blocks > (blocks - 1) * (1 + MODEL_ERROR)]
        for blocks in dict.fromkeys(tries):
            tolerated = HARMLESS_SPILL_BYTES * (plan.budget == "any")
            if blocks == more[0] and (blocks == 2 or (blocks - 1) * plan.threads <= FEW_WARPS * WARP_SIZE):
                tolerated = SPILL_BYTES_WORTH_A_BLOCK
            with contextlib.suppress(OutOfResources):  # One instruction may need more than that.
                cubin = (tighter := attempt(blocks))[1]
                if cubin.spill_bytes <= tolerated and not cubin.serializes_wgmma:
                    return tighter
    return best


def _more_blocks(registers: int, plan: LaunchPlan, options: Options) -> list[int]:
    """Each number that could be resident, above today's, if `ptxas` made do with fewer registers."""

    def resident(count: int) -> int:
        return occupancy(options, threads=plan.threads, registers=count, shared_bytes=plan.shared_bytes).blocks

    fewest = registers * LEAST_REGISTER_SHARE
    most = min(resident(1), FEW_PROGRAMS) if options.few_programs and plan.follows_grid else resident(1)
    steps = range(resident(registers) + 1, most + 1)
    return [blocks for blocks in steps if registers_for(blocks, plan.threads) >= fewest]
