"""A report in words and figures, as the tables that both the terminal and the page show."""

import os
import re
from typing import NamedTuple

from tilec.errors import SourceLocation
from tilec.explain.listings import Place, places_of
from tilec.explain.report import Report
from tilec.targets import WARP_SIZE

_MOST_SPILLING_LINES = 8
_PLAN_COLUMNS = "time", "registers", "shared bytes", "blocks", "bound by", "plan (estimates; the first was chosen)"


class Row(NamedTuple):
    cells: tuple[str, ...]
    places: tuple[Place, ...] = ()


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    """Empty for a table with no head. Any rows that have places get a column for them, in front."""
    rows: list[Row]
    numeric_columns: int = 0
    """How many of the first columns hold numbers."""


def tables_of(report: Report) -> list[Table]:
    """Those that have any rows."""
    spills = report.spills().most_common(_MOST_SPILLING_LINES)
    tables = [
        Table("Resources", (), [Row(pair) for pair in _resources(report).items()]),
        Table("Plans weighed", _PLAN_COLUMNS, [Row(tuple(plan)) for plan in report.plans], 4),
        Table("Shared memory", ("offset", "bytes", "holds"), _buffers(report), 2),
        Table("Spills", ("loads and stores",), [Row((str(count),), (place,)) for place, count in spills], 1),
        Table("Remarks", (), _remarks(report)),
    ]
    return [table for table in tables if table.rows]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _resources(report: Report) -> dict[str, str]:
    compiled, plan, occupancy = report.compiled, report.compiled.plan, report.occupancy
    launch = [f"{plan.threads} threads ({_counted(plan.threads // WARP_SIZE, 'warp')})"]
    launch += [f"in clusters of {plan.cluster}"] * (plan.cluster > 1)
    launch += (
        [f"{plan.programs_per_block} programs"] if plan.programs_per_block > 1 else ["persistent"] * plan.persistent
    )
    launch += [_counted(len(plan.tensor_maps), "tensor map")] * bool(plan.tensor_maps)
    dealt = dict(re.findall(r"setmaxnreg\.(dec|inc)\S*\s+(\d+)", compiled.asm["ptx"]))
    roles = (
        f" at launch; then {dealt['dec']} for a producer and {dealt['inc']} for a consumer" if len(dealt) > 1 else ""
    )
    loaded = report.from_ptxas(r"(\d+) bytes spill loads")
    stack = report.from_ptxas(r"(\d+) bytes stack frame")
    spills = f"{compiled.spill_bytes:,} bytes stored and {loaded:,} loaded" if compiled.spill_bytes else "none"
    most_warps = compiled.options.gpu.resident_threads // WARP_SIZE
    allowed = ", ".join(f"{resource} {blocks}" for resource, blocks in occupancy.limits.items())
    return {
        "Block": ", ".join(launch),
        "Registers": f"{compiled.registers} a thread{roles}",
        "Spills": spills + f"; a stack frame of {stack:,} bytes" * bool(stack),
        "Shared memory": f"{compiled.shared_bytes:,} of {compiled.options.shared_bytes:,} bytes",
        "Occupancy": f"{_counted(occupancy.blocks, 'block')} a multiprocessor, {occupancy.warps} of {most_warps} "
        f"warps ({occupancy.warps / most_warps:.0%}); limited by {' and '.join(occupancy.limited_by)}",
        "Blocks allowed": allowed,
    }


def _buffers(report: Report) -> list[Row]:
    rows, reached = [], 0
    for buffer in report.buffers:
        purpose = buffer.purpose + " (reuses bytes)" * (buffer.offset < reached)
        rows.append(Row((f"{buffer.offset:,}", f"{buffer.bytes:,}", purpose), places_of(buffer.location)))
        reached = max(reached, buffer.end)
    return rows


def _remarks(report: Report) -> list[Row]:
    rows = []
    for remark in report.compiled.remarks:
        located = re.fullmatch(r"(.*?):(\d+):\d+: (.*)", remark, re.DOTALL)
        assert located, remark
        place = SourceLocation(located[1], int(located[2])) if int(located[2]) else None
        rows.append(Row((located[3],), places_of(place)))
    warnings = re.findall(r"^ptxas (?:warning\s*: |info\s*: (?=\(C\d+\)))(.*)", report.compiled.cubin.log, re.MULTILINE)
    return list(dict.fromkeys([*rows, *(Row((f"ptxas: {warning}",)) for warning in warnings)]))


def place_name(places: tuple[Place, ...]) -> str:
    """The innermost, and the kernel's own line if that is a call: `attention.py:18 from 41`."""
    if not places:
        return ""
    (file, line), (outer_file, outer_line) = places[0], places[-1]
    outer = f"{os.path.basename(outer_file)}:" * (outer_file != file) + str(outer_line)
    return f"{os.path.basename(file)}:{line}" + f" from {outer}" * (len(places) > 1)
