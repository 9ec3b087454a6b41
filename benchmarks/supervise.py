"""Runs the cases in a child process, so that a kernel that faults or hangs costs one result and not the run."""

import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.cases import Case, Launch

_STRIKES = 2
"""A peer that brings the child down this often is left out of the rest of its suite."""
_OUR_SECONDS, _OTHER_SECONDS = 15, 90


def measure_all(
    cases: Sequence[Case], uncompiled: Mapping[Any, str], machine: dict[str, str]
) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Each case with its peers' results. Adds what it learns of the GPU to `machine`."""
    remaining, excused, strikes = list(cases), {}, Counter()
    while remaining:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=_serve, args=(remaining, uncompiled, excused, sender)
        )
        child.start()
        sender.close()
        running, trouble = "", ""
        try:
            while remaining and not trouble:
                kind, content = _receive(receiver, _OUR_SECONDS if running.startswith("tilec") else _OTHER_SECONDS)
                if kind == "machine":
                    machine.update(content)
                elif kind == "running":
                    running = content
                elif kind == "result":
                    yield remaining.pop(0), content
                else:
                    trouble = content
        finally:
            child.kill()
            child.join()
        if not trouble:
            return
        case = remaining[0]
        print(f"{case.suite}, {case.name}, {running or 'all'}: {trouble}", file=sys.stderr)
        if "card" not in machine:
            raise SystemExit("These suites need a GPU that PyTorch can use. --suite compile and --plot-only do not.")
        if not running:
            yield remaining.pop(0), {peer: {"tried": {}, "failed": {"all": trouble}} for peer in case.peers}
            continue
        strikes[case.suite, running] += 1
        excused[case.suite, case.name, running] = trouble
        if strikes[case.suite, running] >= _STRIKES:
            for later in remaining:
                excused.setdefault((case.suite, later.name, running), f"left out after: {trouble}")


def _receive(receiver: Connection, seconds: float) -> tuple[str, Any]:
    try:
        return receiver.recv() if receiver.poll(seconds) else ("trouble", f"no answer for {seconds} s")
    except EOFError:
        return "trouble", "the process died"


def _serve(
    cases: Sequence[Case], uncompiled: Mapping[Any, str], excused: Mapping[Any, str], sender: Connection
) -> None:
    try:
        from benchmarks import measure

        sender.send(("machine", measure.describe_machine()))
        for case in cases:

            def excuse(peer: str, candidate: Any, case: Case = case) -> str | None:
                not_ready = uncompiled.get(candidate.binary_key) if isinstance(candidate, Launch) else None
                return not_ready or excused.get((case.suite, case.name, peer))

            sender.send(("result", measure.measure(case, excuse, lambda peer: sender.send(("running", peer)))))
    except Exception as error:
        sender.send(("trouble", f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"))
