"""How many candidates each stage of a search saw, and pruned."""

from collections import Counter
from dataclasses import dataclass, field

STAGES = {
    "expression": "operators whose abstract expression is in nothing equal to the target",
    "dimensions": "operators whose dimensions match under no mapping",
    "structure": "structures that repeat a cheaper one's result, or are too large",
    "mapping": "mappings that break an equality, or that another includes",
    "ranking": "graphs that rank below those that were kept",
    "proof": "graphs that the e-graph did not prove",
    "field": "graphs that failed over finite fields",
    "float": "graphs that failed on large floating-point values",
}


@dataclass
class Counts:
    seen: Counter[str] = field(default_factory=Counter)
    pruned: Counter[str] = field(default_factory=Counter)

    def note(self, stage: str, seen: int, kept: int) -> None:
        self.seen[stage] += seen
        self.pruned[stage] += seen - kept

    def passes(self, stage: str, is_kept: bool) -> bool:
        self.note(stage, 1, is_kept)
        return is_kept

    def __str__(self) -> str:
        rows = (f"{s:11}{self.seen[s]:>13,}{self.pruned[s]:>13,}  {meaning}" for s, meaning in STAGES.items())
        return "\n".join([f"{'stage':11}{'seen':>13}{'pruned':>13}", *rows])
