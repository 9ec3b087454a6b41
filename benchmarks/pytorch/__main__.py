"""Times models under torch.compile with tilec's backend and with its peers, and writes pytorch.json."""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

CASES = ("layer-1", "layer-16", "layer-128", "layer-4096", "mlp-training", "linear-gelu")
PEERS = ("tilec", "max-autotune", "inductor", "eager")
_ROUNDS, _ROUND_SECONDS = 5, 10


class Entrant:
    """A worker process. Its `facts` stay empty until it has compiled or failed."""

    def __init__(self, case: str, peer: str, flags: argparse.Namespace, scratch: Path) -> None:
        self.case, self.peer, self.facts = case, peer, dict[str, Any]()
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = case, peer, flags, scratch, theirs
        self._process = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
        self._process.start()
        theirs.close()

    def receive(self, seconds: float) -> Any:
        try:
            message = self.pipe.recv() if self.pipe.poll(seconds) else {"failed": "it ran out of time"}
        except (EOFError, OSError):
            message = {"failed": "its process died"}
        if isinstance(message, dict):
            self.facts |= message
        if "failed" in self.facts:
            self.stop()
        return message

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Its compile workers too.
        self._process.kill()


def _work(case: str, peer: str, flags: argparse.Namespace, scratch: Path, parent: Connection) -> None:
    os.setpgid(0, 0)
    for variable in ("TILEC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = tempfile.mkdtemp(dir=scratch)
    os.environ["TILEC_BACKEND"] = "cuda" if flags.device == "cuda" else "interp"
    with (scratch / f"{case}-{peer}.log").open("w") as log:
        os.dup2(log.fileno(), 2)  # max-autotune prints every choice.
    try:
        from benchmarks.pytorch.worker import serve  # Only now, since PyTorch must not be forked.

        serve(case, peer, flags.device, flags.verbose, scratch / "gpu.lock", parent)
    except Exception:
        parent.send({"failed": "\n".join(traceback.format_exc().splitlines()[-25:])})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch", description=__doc__)
    cases_help = f"of {', '.join(CASES)}; CASE=PEER,PEER gives one its own peers"
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="CASE", help=cases_help)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--jobs", type=int, default=1, help="compiles at once; more than 1 lengthens each one's time")
    parser.add_argument("--seconds", type=float, default=3600, help="leave out what is not compiled by then")
    parser.add_argument("--verbose", action="store_true", help="print the time of every candidate for every GEMM")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, tiny and untimed")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    flags = parser.parse_args()
    wanted = {}
    for case, _, own in (text.partition("=") for text in flags.cases):
        wanted[case] = list(dict.fromkeys(own.split(",") if own else flags.peers))
        if case not in CASES or not set(wanted[case]) <= set(PEERS):
            parser.error(f"the cases are {', '.join(CASES)}, and the peers are {', '.join(PEERS)}")
    if flags.jobs < 1:
        parser.error("--jobs must be at least 1")
    flags.out.mkdir(parents=True, exist_ok=True)
    entrants: list[Entrant] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            _run(wanted, flags, Path(scratch), entrants)
        finally:
            for entrant in entrants:
                entrant.stop()


def _run(wanted: dict[str, list[str]], flags: argparse.Namespace, scratch: Path, entrants: list[Entrant]) -> None:
    start, results = time.monotonic(), {}
    queue = [(case, peer) for case, peers in wanted.items() for peer in peers]
    while len(results) < len(wanted):
        left = start + flags.seconds - time.monotonic()
        while left > 0 and queue and sum(not each.facts for each in entrants) < flags.jobs:
            entrants.append(Entrant(*queue.pop(0), flags, scratch))
        compiling = {each.pipe: each for each in entrants if not each.facts}
        for pipe in wait(list(compiling), left) if left > 0 else compiling:
            compiling[pipe].receive(0)
            _print_compiled(compiling[pipe], time.monotonic() - start)
        for case, peers in wanted.items():
            ready = [each for each in entrants if each.case == case and each.facts]
            if case not in results and (len(ready) == len(peers) or left <= 0):
                results[case] = _measure(ready)
                print(f"[{time.monotonic() - start:3.0f} s] {case}: {_summary(results[case])}", flush=True)
                (flags.out / "pytorch.json").write_text(json.dumps({"version": 1, "cases": results}, indent=1))
    print("", *(f"{case}: {_summary(results[case])}" for case in wanted), sep="\n")


def _measure(entrants: list[Entrant]) -> dict[str, Any]:
    """The order rotates, so that all meet the same clocks and temperatures."""
    order, rounds = list(entrants), {entrant: [] for entrant in entrants}
    for _ in range(_ROUNDS):
        for entrant in (each for each in order if "failed" not in each.facts):
            with contextlib.suppress(OSError):
                entrant.pipe.send(True)
            if isinstance(microseconds := entrant.receive(_ROUND_SECONDS), float):
                rounds[entrant].append(microseconds)
        order = order[1:] + order[:1]
    for entrant in entrants:
        entrant.stop()
        if len(rounds[entrant]) == _ROUNDS:
            entrant.facts |= {"microseconds": statistics.median(rounds[entrant]), "rounds": rounds[entrant]}
    return {entrant.peer: entrant.facts for entrant in entrants}


def _print_compiled(entrant: Entrant, seconds: float) -> None:
    facts = entrant.facts
    outcome = facts.get("failed") or f"compiled in {facts['compile_seconds']:.1f} s, error {facts['error']:.1e}"
    lines = [f"[{seconds:3.0f} s] {entrant.case}, {entrant.peer}: {outcome}", facts.get("report")]
    print(*filter(None, lines), sep="\n", flush=True)


def _summary(peers: dict[str, Any]) -> str:
    ours, parts = peers.get("tilec", {}).get("microseconds"), []
    for peer, facts in peers.items():
        if "microseconds" not in facts:
            parts.append(f"{peer} {facts['failed'].splitlines()[-1][:100] if 'failed' in facts else 'not timed'}")
            continue
        notes = [f"{min(facts['rounds']):.0f} to {max(facts['rounds']):.0f}"]
        if peer == "tilec":
            notes.append(f"won {facts['won']} of {facts['gemms']} GEMMs")
        elif ours:
            notes.append(f"tilec is {facts['microseconds'] / ours:.3f}×")
        parts.append(f"{peer} {facts['microseconds']:.1f} µs ({', '.join(notes)})")
    return "; ".join([*parts, *{facts["card"] for facts in peers.values() if "card" in facts}])


if __name__ == "__main__":
    main()
