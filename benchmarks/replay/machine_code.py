"""What `ptxas` makes of PTX: registers, spills, and the length of the hot loop in SASS."""

import collections
import contextlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from benchmarks.replay.launches import Launch, ReplayError, digest_of, write_whole

_TRIPS = 8
"""How many times a loop is taken to run for each run of the code around it."""
_LONGEST_WAIT = 8
_SASS_LINE = re.compile(r"^(\.L\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)


class Figures(NamedTuple):
    registers: int = 0
    spill_bytes: int = 0
    hot_loop: int = 0
    """Instructions. Those of the whole kernel, if it has no loop."""
    failure: str = ""


def figures_of(ptx: str, launch: Launch, folder: Path, limit_seconds: float) -> Figures:
    """They are kept in `folder`."""
    flags = ["-v", f"--gpu-name={launch.target}"] + ["--fmad=false"] * (
        launch.keywords.get("enable_fp_fusion") is False
    )
    path = folder / f"{digest_of([ptx, flags])}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Figures(*json.loads(path.read_bytes()))
    with tempfile.TemporaryDirectory() as scratch:

        def run(tool: str, *words: str) -> str:
            if not (found := pathfinder.find_nvidia_binary_utility(tool)):
                raise ReplayError(f"{tool} is missing: run `pip install '.[dev]'`, or pass --no-figures")
            settings = {"cwd": scratch, "timeout": limit_seconds, "text": True, "check": True}
            return subprocess.run([found, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **settings).stdout

        Path(scratch, "kernel.ptx").write_text(ptx)
        try:
            log = run("ptxas", *flags, "kernel.ptx", "-o", "kernel.cubin")
            sass = run("nvdisasm", "--print-code", "kernel.cubin")
        except subprocess.TimeoutExpired as error:
            return Figures(failure=f"{Path(error.cmd[0]).name} timed out")
        except subprocess.CalledProcessError as error:
            return Figures(failure=error.stdout.strip() or str(error))
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
    figures = Figures(*(max(map(int, re.findall(pattern, log)), default=0) for pattern in patterns), hot_loop(sass))
    write_whole(path, json.dumps(figures).encode())
    return figures


def hot_loop(sass: str) -> int:
    """The length of the loop that runs the most tensor-core instructions, or if none has any, the most of all kinds."""
    instructions, successors = _control_flow(sass)
    loops = _loops(successors)
    depths = collections.Counter(at for loop in loops for at in loop)

    def heat(loop: set[int]) -> tuple[int, int]:
        depth = min(depths[at] for at in loop)
        own = [instructions[at] for at in loop if depths[at] == depth]
        return _TRIPS**depth * sum("MMA" in text for text in own), _TRIPS**depth * len(own)

    working = [loop for loop in loops if not _only_waits([instructions[at] for at in loop])]
    return len(max(working, key=heat)) if working else sum(not text.startswith("NOP") for text in instructions)


def _only_waits(loop: list[str]) -> bool:
    """As for an mbarrier, or as the branch to itself that ends every kernel does."""
    text = " ".join(loop)
    return len(loop) == 1 or (len(loop) < _LONGEST_WAIT and "TRYWAIT" in text and "MMA" not in text)


def _control_flow(sass: str) -> tuple[list[str], list[list[int]]]:
    instructions, labels = [], {}
    for label, text in _SASS_LINE.findall(sass):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(text)
    successors = []
    for at, text in enumerate(instructions):
        branch = re.search(r"\bBRA\b.*\((\.L\w+)\)", text)
        always_leaves = re.match(r"EXIT|RET|BRA(\.U)? +`", text)
        following = [at + 1] * (not always_leaves) + ([labels[branch[1]]] if branch else [])
        successors.append([place for place in following if place < len(instructions)])
    return instructions, successors


def _loops(successors: list[list[int]]) -> list[set[int]]:
    """The natural loops. An edge to an instruction on the path of a depth-first search closes one."""
    predecessors, latches = collections.defaultdict(list), collections.defaultdict(list)
    seen, path = {0}, {0: iter(successors[0])}
    while path:
        at = next(reversed(path))
        if (following := next(path[at], None)) is None:
            del path[at]
            continue
        predecessors[following].append(at)
        if following in path:
            latches[following].append(at)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(successors[following])
    loops = []
    for header, pending in latches.items():
        loops.append(body := {header})
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += predecessors[at]
    return loops
