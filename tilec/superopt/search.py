"""The search: structures, then mappings, then proofs, for the whole program and if need be for pieces of it."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tilec.ops.operands import Operand
from tilec.runtime.machine import machine_for
from tilec.superopt import plans
from tilec.superopt.checks import agrees_in_floats, agrees_over_fields
from tilec.superopt.counts import Counts
from tilec.superopt.egraph import Prover
from tilec.superopt.graph import Graph, Piece, Plan
from tilec.superopt.mappings import mappings
from tilec.superopt.program import Program
from tilec.superopt.proof import parallel_term
from tilec.superopt.sampling import Sampler
from tilec.superopt.structures import Enumeration
from tilec.superopt.terms import Axes, Term, View, extent_symbol, reduced_in, spanned, views_in, walk
from tilec.superopt.tiling import Setting
from tilec.tuning import cost

Progress = Callable[[str], None]

_MOST_REDUCED_AXES, _MOST_AXES = 8, 16
_MOST_SPANNED_AXES = 10
"""The limit for one operator. Each axis multiplies the time and memory of the checks by four."""
_FAMILIES_RANKED, _FAMILIES_KEPT = 16, 5
_GRAPHS_TRIED, _GRAPHS_KEPT = 6, 2
"""For each family: the graphs that have the same mapping."""
_NEAR_ENOUGH = 1.25
"""Pieces are searched only if the whole is this far from the best that two kernels could do."""
_UNFUSED_OPERATOR = 1e9
"""The estimate for an unfused operator: so high that any graph that fits does better."""
_STAGE_ENDS = (0.15, 0.45, 0.65, 0.8)
"""As shares of the time that is left when a piece is begun."""


@dataclass(frozen=True)
class Findings:
    program: Program
    plans: tuple[Plan, ...]
    """The proved ones. The unfused program is not among them."""
    counts: Counts
    is_complete: bool
    """False if the time ran out."""


def search(program: Program, examples: Sequence[Operand], seconds: float, progress: Progress) -> Findings:
    """The examples only guide it. What it finds is right for every shape."""
    searcher = _Searcher(program, examples, time.monotonic() + seconds, progress)
    found = searcher.run()
    return Findings(program, tuple(found), searcher.counts, searcher.is_complete)


def is_verified(graph: Graph, target: Term, result: View, prover: Prover, counts: Counts) -> bool:
    return (
        counts.passes("proof", prover.proves(parallel_term(graph)))
        and counts.passes("field", agrees_over_fields(graph, target, result))
        and counts.passes("float", agrees_in_floats(graph, target, result))
    )


class _Searcher:
    def __init__(self, program: Program, examples: Sequence[Operand], deadline: float, progress: Progress) -> None:
        self._program, self._examples, self._deadline, self._progress = program, examples, deadline, progress
        self._pieces: dict[tuple[Term, View], tuple[float, Piece]] = {}
        self.counts = Counts()
        self.is_complete = True

    def run(self) -> list[Plan]:
        # However hard the whole program is, half the time is left for its pieces.
        halfway = (time.monotonic() + self._deadline) / 2
        found = [self._plan(target, (), halfway) for target in self._program.targets]
        read = sum(math.prod(each.shape) * each.dtype.itemsize for each in self._examples)
        least = cost.least_time(2, read, machine_for(self._examples[0].device))
        if min(microseconds for microseconds, _ in found) > _NEAR_ENOUGH * least:
            found.append(self._in_pieces(self._program.targets[0]))
        return list(dict.fromkeys(plan for _, plan in found if plan))

    def _in_pieces(self, target: Term) -> tuple[float, Plan]:
        """Starts with every cut, and removes each one without which the estimate is better."""
        cuts, tried = plans.natural_cuts(target), None
        best = self._plan(target, cuts, self._deadline)
        while tried != cuts:
            tried = cuts
            for mended in tried:
                if self._is_late(self._deadline):
                    return best
                fewer = [each for each in cuts if each is not mended]
                if (plan := self._plan(target, fewer, self._deadline))[0] < best[0]:
                    best, cuts = plan, fewer
        return best

    def _plan(self, target: Term, cuts: Collection[Term], deadline: float) -> tuple[float, Plan]:
        """The plan for these cuts, and its estimate. A piece with no graph stays unfused. With none, it is empty."""
        parts = plans.cut(target, self._program.result, cuts)
        setting = plans.setting_for(self._program, self._examples, {view: term for term, view in parts})
        microseconds, plan, is_proved = 0.0, list[Piece](), False
        for part in parts:
            if part not in self._pieces:
                self._pieces[part] = self._piece(*part, setting, deadline)
            estimate, piece = self._pieces[part]
            microseconds += min(estimate, _UNFUSED_OPERATOR * max(len(plans.operators_of(piece.target)), 1))
            plan += [piece] if piece.graphs else plans.unfused(*part)
            is_proved |= bool(piece.graphs)
        return microseconds, tuple(plan) * is_proved

    def _is_late(self, deadline: float) -> bool:
        is_late = time.monotonic() >= deadline
        self.is_complete &= not is_late
        return is_late

    def _piece(self, target: Term, result: View, setting: Setting, deadline: float) -> tuple[float, Piece]:
        axes = {axis for view in views_in(target) for axis in view.named}
        is_too_wide = len(axes) > _MOST_AXES or max(len(spanned(term)) for term in walk(target)) > _MOST_SPANNED_AXES
        if len(reduced_in(target)) > _MOST_REDUCED_AXES or is_too_wide or self._is_late(deadline):
            return math.inf, Piece(target, result, ())
        # No stage may take so long that the later ones, or other pieces, get nothing.
        now, label = time.monotonic(), f"piece {len(self._pieces) + 1}"
        saturated, enumerated, rated, proved = (now + share * (deadline - now) for share in _STAGE_ENDS)
        self._progress(f"{label}: finding equal expressions")
        prover = Prover(target, saturated)
        self._is_late(saturated)
        self._progress(f"{label}: enumerating structures over {len(prover.nodes):,} operators")
        enumeration = Enumeration(target, prover, setting.extents, self.counts)
        families: dict[tuple[Axes, ...], list[Graph]] = defaultdict(list)
        for structure in enumeration.complete(enumerated):
            for graph in mappings(structure, enumeration.tables, self.counts):
                families[graph.grid, graph.loop, graph.split, structure.traits.held].append(graph)
        self._is_late(enumerated)

        self._progress(f"{label}: ranking {sum(map(len, families.values())):,} graphs")
        ranked: list[tuple[cost.Estimate, list[Graph]]] = []
        # Families that load the fewest axes whole are the likeliest to fit, and come first.
        for key in sorted(families, key=lambda key: _elements(key[-1], setting))[:_FAMILIES_RANKED]:
            if not ranked or not self._is_late(rated):
                ranked.append(
                    (Sampler(families[key][0], target, result, setting).instances()[0].estimate, families[key])
                )
        ranked.sort(key=lambda pair: pair[0])

        self._progress(f"{label}: proving")
        kept: list[Graph] = []
        best, proofs, room = math.inf, self.counts.seen["proof"], _FAMILIES_KEPT
        for estimate, family in ranked:
            if not room or (kept and self._is_late(proved)):
                break
            verified = (g for g in family[:_GRAPHS_TRIED] if is_verified(g, target, result, prover, self.counts))
            if graphs := list(itertools.islice(verified, _GRAPHS_KEPT)):
                kept, room = kept + graphs, room - 1
                best = min(best, math.inf if estimate.excess else estimate.microseconds)
        self.counts.note("ranking", sum(map(len, families.values())), self.counts.seen["proof"] - proofs)
        return best, Piece(target, result, tuple(kept))


def _elements(axes: Axes, setting: Setting) -> int:
    return math.prod(setting.extents[extent_symbol(axis)] for axis in axes)
