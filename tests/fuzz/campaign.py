"""Runs many seeds on several workers, groups what goes wrong, and writes a reproducer for each kind of failure."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from tests.fuzz.choices import Choices
from tests.fuzz.generate import generate
from tests.fuzz.shrink import shrink
from tests.fuzz.worker import Outcome, Worker


@dataclass(frozen=True)
class Result:
    seed: int
    family: str
    outcome: Outcome


@dataclass(frozen=True)
class Campaign:
    backends: tuple
    jobs: int = 1
    timeout: float = 120
    family: str | None = None
    target: str | None = None
    crowded: bool = False

    def make(self, choices):
        return generate(choices, self.family, self.target, crowded=self.crowded)

    def _map(self, work, items, seconds=None):
        """`work(worker, item)` for each item that starts in time."""
        waiting, done = collections.deque(items), []
        deadline = time.monotonic() + seconds if seconds else float("inf")

        def drain():
            with closing(Worker(self.timeout)) as worker:
                while time.monotonic() < deadline:
                    try:
                        item = waiting.popleft()
                    except IndexError:
                        return
                    done.append(work(worker, item))

        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                for future in [pool.submit(drain) for _ in range(self.jobs)]:
                    future.result()
            finally:
                waiting.clear()  # After an interrupt, each thread only finishes its item.
        return done

    def run(self, seeds, seconds=None, report=lambda result: None):
        def work(worker, seed):
            case = self.make(Choices(seed))
            result = Result(seed, case.family, worker.check(case, self.backends))
            report(result)
            return result

        return sorted(self._map(work, seeds, seconds), key=lambda result: result.seed)

    def write_reproducers(self, results, folder, seconds):
        """Shrinks each result for up to `seconds`, and gives the path of its script by seed."""

        def work(worker, result):
            outcome = result.outcome
            backends = [name for name in self.backends if name == outcome.backend]

            def fails(case):
                nonlocal outcome
                again = worker.check(case, backends)
                is_same = (again.verdict, again.signature) == (outcome.verdict, outcome.signature)
                outcome = again if is_same else outcome
                return is_same

            case = shrink(result.seed, self.make, fails, seconds) if seconds else self.make(Choices(result.seed))
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"seed_{result.seed}.py"
            note = f"Seed {result.seed} ({result.family}) fails under {outcome.backend}.\n\n{outcome.details}"
            path.write_text(case.script(backends, note))
            return result.seed, path

        return dict(self._map(work, results))


def grouped(results, verdict):
    """The results with that verdict by signature, the commonest first."""
    groups = collections.defaultdict(list)
    for result in results:
        if result.outcome.verdict == verdict:
            groups[f"{result.outcome.signature}{_family_note(result)}"].append(result)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _family_note(result):
    """A wrong result says nothing about its cause, so those are told apart by family."""
    return f" ({result.family})" if result.outcome.message.startswith("Mismatch") else ""


def summary(results, reproducers):
    counts = collections.Counter(result.outcome.verdict for result in results)
    lines = [f"{len(results)} kernels: " + ", ".join(f"{counts[v]} {v}" for v in ("passed", "refused", "failed"))]
    for verdict in ("refused", "failed"):
        for signature, group in grouped(results, verdict).items():
            seeds = " ".join(str(result.seed) for result in group[:8]) + (" ..." if len(group) > 8 else "")
            lines += [f"{len(group):4} {verdict}  {signature}", f"     seeds {seeds}"]
            lines += [f"     {reproducers[result.seed]}" for result in group if result.seed in reproducers]
    return "\n".join(lines)
