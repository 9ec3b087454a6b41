"""A profile in words and figures, and its timeline as a trace that Perfetto opens."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tilec.explain.tables import Row, Table, place_name
from tilec.profiler.measure import Profile
from tilec.profiler.timeline import DOT, OTHER, Site, Timeline

FORMAT, VERSION = "tilec timeline", 1
_NEAR_A_BOUND, _LAUNCH_MICROSECONDS = 0.75, 10
_THREADS = 10_000
"""More than a timeline has tracks. As in a real system, no two processes share a thread's number."""
_BAR, _LEAST_SHARE = 25, 0.005


def tables_of(profile: Profile) -> list[Table]:
    if not (time := profile.microseconds):
        return [Table("Not measured", (), [Row((profile.failure or "it took no time",))])]
    facts = {"Time": f"{time:,.1f} us"}
    if work := profile.work:
        facts |= {
            "Memory": f"{work.bytes / 1e6:,.1f} MB at {work.bytes / time / 1e3:,.0f} GB/s, "
            f"{work.memory_microseconds / time:.0%} of a copy's rate",
            "Tensor cores": f"{work.flops / 1e9:,.1f} GFLOP at {work.flops / time / 1e6:,.0f} TFLOP/s, "
            f"{work.tensor_microseconds / time:.0%} of a large matmul's rate",
            "Bound": _verdict(profile),
        }
    else:
        facts["Bound"] = f"Its work could not be counted: {profile.failure}"
    if timeline := profile.timeline:
        cost, cut = profile.probed_microseconds / time - 1, "; only its first part was kept" * timeline.is_cut
        facts["Timeline"] = f"spans {timeline.microseconds:,.1f} us, and its probes cost {cost:+.1%}{cut}"
    return [Table("Measured", (), list(map(Row, facts.items()))), *([_waits(timeline)] if timeline else [])]


def _verdict(profile: Profile) -> str:
    assert profile.work and profile.compiled
    bounds = {"memory": profile.work.memory_microseconds, "the tensor cores": profile.work.tensor_microseconds}
    if bounds[nearer := max(bounds, key=bounds.__getitem__)] >= _NEAR_A_BOUND * profile.microseconds:
        return f"It is bound by {nearer}."
    if profile.microseconds < _LAUNCH_MICROSECONDS:
        return "It is too short to fill the GPU, so starting it takes much of its time."
    spills = f", and each thread spills {profile.compiled.spill_bytes} bytes" * bool(profile.compiled.spill_bytes)
    if not profile.timeline:
        return f"It reaches neither bound{spills}; --timeline shows what it waits for."
    causes = Counter[str]()
    for site, share in profile.timeline.shares().items():
        causes[site.awaits] += share * (site.role != "producer")  # type: ignore[assignment]
    cause, part = causes.most_common(1)[0]
    doing = "in its dots" if cause == DOT else f"on {cause}" if cause == OTHER else f"waiting for {cause}"
    return f"It reaches neither bound{spills}; its warps spend {part:.0%} of their time {doing}."


def _waits(timeline: Timeline) -> Table:
    shares = sorted(timeline.shares().items(), key=lambda pair: pair[0].role)
    rows = [
        Row((f"{share:.0%}", site.role, site.awaits, "█" * round(share * _BAR)), site.places)
        for site, share in shares
        if share >= _LEAST_SHARE
    ]
    return Table("Where the cycles go", ("share", "of role", "waits for", ""), rows, 1)


def trace_of(profiles: Sequence[Profile]) -> str:
    """In Chrome's trace format. Each kernel is a process, and each warpgroup a thread."""
    events = [event for number, profile in enumerate(profiles, 1) for event in _events(profile, number)]
    return json.dumps({"traceEvents": events, "otherData": {"format": FORMAT, "version": VERSION}})


def _events(profile: Profile, process: int) -> Iterator[dict[str, Any]]:
    if not (timeline := profile.timeline):
        return
    cycle, busy_until = timeline.microseconds * 1e3 / max(timeline.cycles, 1), dict[tuple[int, int], int]()
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{profile.name}({profile.arguments})"}}
    for track in sorted(timeline.tracks, key=lambda track: track.start):
        # Blocks that follow one another share a row, and those that run together do not.
        free = (key for key, end in busy_until.items() if key[1] == track.warp and end <= track.start)
        busy_until[row := next(free, (len(busy_until) + 1, track.warp))] = track.end
        where = {"pid": process, "tid": process * _THREADS + row[0]}
        yield {"ph": "M", **where, "name": "thread_name", "args": {"name": f"{track.role}, warp {track.warp}"}}
        for start, end, site in [(track.start, track.end, Site(track.role, "block")), *track.waits]:
            name = f"{site.awaits} {place_name(site.places)}".strip()
            # Perfetto rounds a start and a length apart, to nanoseconds, which would make spans that touch overlap.
            first, last = round(start * cycle), round(end * cycle)
            yield {"ph": "X", **where, "name": name, "ts": first / 1e3, "dur": (last - first) / 1e3}
