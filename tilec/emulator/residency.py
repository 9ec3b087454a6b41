"""Runs a grid as a GPU does: programs that wait stay resident while later ones start, up to a limit."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

from tilec import config
from tilec.emulator.spin_loops import Strand, now
from tilec.errors import KernelFault, SourceLocation

Index: TypeAlias = tuple[int, int, int]

# Those of an H100.
MULTIPROCESSORS, BLOCKS_PER_MULTIPROCESSOR = 132, 32
_STARTS_IN_A_ROUND = 256
_NAMED_PROGRAMS = 8
_NAP_SECONDS = 0.005


class Task(Protocol):
    """What starts as one: a program, or a cluster of blocks."""

    def resume(self) -> bool:
        """Runs until it may be waiting for another task. False once it has ended."""

    def strands(self) -> Iterable[tuple[Index, Strand]]:
        """Each with the id of its program."""


def indices(grid: Sequence[int]) -> Iterator[Index]:
    """With x fastest. `itertools.product` would first list every index of each axis."""
    return ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))


def place(location: SourceLocation | None) -> str:
    """A line, and the calls that lead to it."""
    if location is None:
        return "an unknown line"
    return f"{location}, called from {place(location.caller)}" if location.caller else str(location)


def run_tasks(tasks: Iterator[Task], most_resident: int) -> None:
    upcoming, resident = next(tasks, None), list[Task]()
    changed_at, stuck_since = 0, None
    # Rounds go to and fro, so that a chain of waits unwinds in one round whichever way it points.
    for step in itertools.cycle((1, -1)):
        all_wait = all(strand.is_waiting for task in resident for _, strand in task.strands())
        wanted = min(len(resident) + max(len(resident) * all_wait, 1), most_resident)
        for _ in range(_STARTS_IN_A_ROUND + len(resident)):
            if upcoming is None or len(resident) == wanted:
                break
            if upcoming.resume():
                resident.append(upcoming)
            upcoming, changed_at = next(tasks, None), now()
        running = [task for task in resident[::step] if task.resume()][::step]
        if len(running) < len(resident):
            resident, changed_at = running, now()
        if upcoming is None and not resident:
            return
        if not (resident and _are_stuck([strand for task in resident for _, strand in task.strands()], changed_at)):
            stuck_since = None
            continue
        # Another thread of the host may yet write what they wait for.
        stuck_since = stuck_since or time.monotonic()
        if threading.active_count() == 1 or time.monotonic() - stuck_since >= config.deadlock_seconds():
            raise _deadlock(resident, is_full=upcoming is not None)
        time.sleep(_NAP_SECONDS)


def _are_stuck(strands: list[Strand], since: int) -> bool:
    """Whether there is a time after which no strand did anything new, though every one had its turns."""
    while True:
        latest = since
        for strand in strands:
            starts = [start for start, end in strand.idle_spans() if end > since]
            if not starts:
                return False
            latest = max(latest, min(starts))
        if latest == since:
            return True
        since = latest


def _deadlock(resident: list[Task], is_full: bool) -> KernelFault:
    waiting: dict[SourceLocation | None, set[Index]] = defaultdict(set)
    for task in resident:
        for program, strand in task.strands():
            if loop := strand.spinning_loop():
                waiting[loop.location].add(program)
    lines = ["deadlock: every running program waits, and none writes what would end a wait"]
    for location, programs in waiting.items():
        who = ", ".join(f"program {program}" for program in sorted(programs)[:_NAMED_PROGRAMS])
        others = f" and {len(programs) - _NAMED_PROGRAMS} more" * (len(programs) > _NAMED_PROGRAMS)
        lines.append(f"  in the loop at {place(location)}: {who}{others}")
    if is_full:
        lines.append("  They fill the GPU, so the rest of the grid cannot start until one of them ends.")
    return KernelFault("\n".join(lines), next(iter(waiting), None))
