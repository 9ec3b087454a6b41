"""Times models under torch.compile with tilec's backend and with its peers, and writes pytorch.json and .md."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import many_processes, report
from benchmarks.harness.machine import GpuLock
from benchmarks.harness.many_processes import Entrant, Entry

CASES = ("layer-1", "layer-16", "layer-128", "layer-4096", "mlp-training", "linear-gelu")
_MODELS = ("decoder", "encoder", "vit", "convnet", "flex-causal", "flex-window", "flex-documents", "flex-alibi")
CASES += tuple(name + mode for name in _MODELS for mode in ("", "-training"))
PEERS = ("tilec", "max-autotune", "inductor", "eager", "unsearched")
"""The last is tilec with the search off, for a run with `--search`."""
_ROUNDS = 5


class Peer(Entrant):
    """One peer on one case, with empty caches."""

    def __init__(self, case: str, peer: str, device: str, verbose: bool, searches: Path | None = None) -> None:
        super().__init__([(("models", case), peer)], device)
        self._case, self._peer, self._verbose = case, peer, verbose
        self._searches = searches if peer == "tilec" else None

    def prepare(self, scratch: Path, lock: GpuLock) -> dict[Entry, dict[str, Any]]:
        for variable in ("TILEC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(scratch / variable)
        if self._searches:
            shutil.copytree(self._searches, scratch / "TILEC_CACHE_DIR" / "searches")
        from benchmarks.pytorch import compiled_model  # Importing Inductor may start CUDA.

        compiled_model.take_turns_at_timing(scratch, lock)
        self._microseconds, facts = compiled_model.compile_and_check(
            self._case, self._peer, self.device, self._verbose, lock, searches=bool(self._searches)
        )
        return dict.fromkeys(self.entries, facts)

    def time(self) -> dict[Entry, float]:
        return dict.fromkeys(self.entries, self._microseconds())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch", description=__doc__)
    cases_help = f"of {', '.join(CASES)}; CASE=PEER,PEER gives one its own peers"
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="CASE", help=cases_help)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:-1])
    search_help = "turn tilec's search on, with the searches in this folder; what it lacks needs egglog"
    parser.add_argument("--search", type=Path, metavar="FOLDER", help=search_help)
    parser.add_argument("--jobs", type=int, default=1, help="compiles at once; more than 1 lengthens each one's time")
    parser.add_argument("--seconds", type=float, default=3600, help="leave out what is not compiled by then")
    parser.add_argument("--verbose", action="store_true", help="print the time of every candidate for every GEMM")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses on tiny models")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    wanted = {}
    for case, _, own in (text.partition("=") for text in flags.cases):
        wanted[case] = list(dict.fromkeys(own.split(",") if own else flags.peers))
        if case not in CASES or not set(wanted[case]) <= set(PEERS):
            parser.error(f"the cases are {', '.join(CASES)}, and the peers are {', '.join(PEERS)}")
    if flags.search and not flags.search.is_dir():
        parser.error(f"{flags.search} is no folder")
    if flags.jobs < 1:
        parser.error("--jobs must be at least 1")
    entrants = [
        Peer(case, peer, flags.device, flags.verbose, flags.search) for case, peers in wanted.items() for peer in peers
    ]
    # Training is sensitive to a busy host, so nothing is timed beside a compile unless its memory is needed.
    waits = flags.jobs >= len(entrants)
    rows = many_processes.measure(entrants, jobs=flags.jobs, seconds=flags.seconds, rounds=_ROUNDS, wait_for_all=waits)
    return report.exit_status(report.record(rows, flags.out / "pytorch", speed_ups=True))


if __name__ == "__main__":
    sys.exit(main())
