"""Enumerates block graphs from their leaves up, cheapest first, with every mapping still open.

A structure is built once, from its last operator and its operands, which is the canonical order. Its abstract
expression is what it computes when every parallel dimension has size 1, so that accumulators and merges do nothing. An
operator is applied only where the target's e-graph holds that expression.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tilec.superopt.counts import Counts
from tilec.superopt.egraph import Node, Prover
from tilec.superopt.matching import Facts, Operand, Tables
from tilec.superopt.program import Extents
from tilec.superopt.terms import (
    ACCUMULATORS,
    BINARY,
    FOLDS,
    MERGES,
    READS,
    UNARY,
    Axes,
    Stage,
    Term,
    extent_symbol,
    reduced_in,
    spanned,
    stage_of,
    walk,
)

_ALIKE_KEPT = 2
_SPARE_OPERATORS = 2
_MOST_EXTRA_WORK = 4
_TENSOR_CORE_SPEED = 32
_OPERATOR_WORK = 64
_COMMUTATIVE = ("add", "multiply", "matmul")


class Traits(NamedTuple):
    """All that later operators can tell of a structure, so that only the cheapest with the same traits need go on."""

    expression: Hashable
    stage: Stage
    loop: Facts
    split: Facts
    is_maximum: bool
    reduced: Axes
    held: Axes
    """The reduced axes that some load holds whole, which bounds the shapes that it can serve."""


class Structure(NamedTuple):
    term: Term
    traits: Traits
    subterms: frozenset[Term]
    work: float


class Enumeration:
    def __init__(self, target: Term, prover: Prover, extents: Extents, counts: Counts) -> None:
        self._prover, self._extents, self._counts = prover, extents, counts
        self._reducible = reduced_in(target)
        self.tables = Tables(self._reducible)
        written = walk(target)
        reductions = sum(bool(term.reduced_axis) for term in written)
        # Each reduction may need an accumulator and a merge, and each array a second read.
        self._most_subterms = len(written) + 2 * reductions + _SPARE_OPERATORS + sum(t.op in READS for t in written)
        self._most_work = _MOST_EXTRA_WORK * sum(self._work(term.op, spanned(term), Stage.LOOP) for term in written)
        self._uses: dict[Hashable, list[Node]] = defaultdict(list)
        unordered = {
            (n.op, n.detail, frozenset(n.operands) if n.op in _COMMUTATIVE else n.operands): n for n in prover.nodes
        }
        for node in unordered.values():
            for operand in dict.fromkeys(node.operands):
                self._uses[operand].append(node)
        self._built: dict[Hashable, list[Structure]] = defaultdict(list)
        self._built_count = 0
        self._alike = Counter[Traits]()
        self._work_of: dict[Term, float] = {}
        self._queue: list[tuple[float, int, str, Any, Sequence[Structure], Traits, float]] = []
        self._ticket = itertools.count()

    def complete(self, deadline: float) -> Iterator[Structure]:
        """Those whose abstract expression is the target's."""
        for node in self._prover.nodes:
            if not node.operands:
                self._offer_leaf(node)
        while self._queue and time.monotonic() < deadline:
            work, _, op, detail, operands, traits, own_work = heapq.heappop(self._queue)
            if not self._counts.passes("structure", self._alike[traits] < _ALIKE_KEPT):
                continue
            term = Term(op, *(operand.term for operand in operands), detail=detail)
            if term in self._work_of:
                continue
            self._alike[traits] += 1
            self._work_of[term] = own_work
            structure = Structure(term, traits, frozenset([term]).union(*(each.subterms for each in operands)), work)
            self._extend(structure)
            if traits.expression == self._prover.target and traits.stage != Stage.LOOP:
                yield structure

    def _offer_leaf(self, node: Node) -> None:
        axes, tables = Term(node.op, detail=node.detail).axes, self.tables
        split, nothing = Facts(tables.splitting(axes), 0), frozenset[str]()
        traits = Traits(node.result, Stage.BEFORE, tables.free, split, False, nothing, axes & self._reducible)
        self._offer(node.op, node.detail, (), traits, axes)
        if tables.cut(axes):
            loop = Facts(tables.cut(axes) & tables.splitting(axes), 0)
            self._offer("stream", node.detail, (), traits._replace(stage=Stage.LOOP, loop=loop, held=nothing), axes)

    def _extend(self, new: Structure) -> None:
        """Tries every operator on it, alone and with each structure so far."""
        expression = new.traits.expression
        self._built[expression].append(new)
        self._built_count += 1
        applied = 0
        for node in self._uses[expression]:
            choices: list[Sequence[Structure]] = [(new,)]
            if len(node.operands) == 2:
                left, right = node.operands
                choices = [(new, other) for other in self._built[right] if left == expression]
                if right == expression and (left != right or node.op not in _COMMUTATIVE):
                    choices += [(other, new) for other in self._built[left] if other is not new]
            applied += len(choices)
            matched = sum(self._apply(node, operands) for operands in choices)
            self._counts.note("dimensions", len(choices), matched)
        axes = len(new.term.axes)
        with_another = 2 * len(BINARY) - 2 + axes  # Subtract and divide count twice, once for each order.
        self._counts.note("expression", len(UNARY) + len(FOLDS) * axes + with_another * self._built_count, applied)
        if new.traits.stage in (Stage.LOOP, Stage.AFTER):
            self._counts.passes("dimensions", self._combine(new))

    def _apply(self, node: Node, operands: Sequence[Structure]) -> bool:
        first, last = operands[0], operands[-1]
        stages = first.traits.stage, last.traits.stage
        stage = max(stages)
        if min(stages) not in (Stage.BEFORE, stage):
            return False
        axes, tables = first.term.axes | last.term.axes, self.tables
        loops, splits = [], []
        for each in operands:
            traits = each.traits
            loop, split = traits.loop, traits.split
            if traits.stage != stage:  # It is outside the loop, or the second kernel computes it afresh.
                loop = Facts(loop.allowed & ~tables.cut(each.term.axes), 0) if stage == Stage.LOOP else loop
                split = tables.free if stage == Stage.SECOND else split
            loops.append(Operand(loop, traits.is_maximum))
            splits.append(Operand(split, traits.is_maximum))
        loop = tables.apply(node.op, node.detail, axes, loops) if stage == Stage.LOOP else _both(loops)
        split = tables.apply(node.op, node.detail, axes, splits) if stage != Stage.SECOND else _both(splits)
        if not loop.allowed or not split.allowed:
            return False
        reduced = first.traits.reduced | last.traits.reduced
        reduced = reduced | {node.detail} if node.detail else reduced
        held = first.traits.held | last.traits.held
        traits = Traits(node.result, stage, loop, split, node.op == "max", reduced, held)
        self._offer(node.op, node.detail, operands, traits, axes)
        return True

    def _combine(self, share: Structure) -> bool:
        """Ends the loop with an accumulator, or the first kernel with a merge."""
        traits, in_loop = share.traits, share.traits.stage == Stage.LOOP
        whole = Facts((traits.loop if in_loop else traits.split).partial, 0)
        if whole.allowed:
            op = list(ACCUMULATORS if in_loop else MERGES)[traits.is_maximum]
            traits = traits._replace(loop=whole) if in_loop else traits._replace(split=whole)
            self._offer(op, None, (share,), traits._replace(stage=stage_of(op, [])), share.term.axes)
        return bool(whole.allowed)

    def _offer(self, op: str, detail: Any, operands: Sequence[Structure], traits: Traits, axes: Axes) -> None:
        if self._alike[traits] < _ALIKE_KEPT:
            own_work = work = self._work(op, axes, traits.stage)
            size = 1
            if operands:
                first = operands[0]
                added = operands[-1].subterms - first.subterms
                work += first.work + math.fsum(map(self._work_of.__getitem__, added))
                size += len(first.subterms) + len(added)
            if size <= self._most_subterms and work <= self._most_work:
                heapq.heappush(self._queue, (work, next(self._ticket), op, detail, operands, traits, own_work))
                return
        self._counts.passes("structure", False)

    def _work(self, op: str, axes: Axes, stage: Stage) -> float:
        """Elements touched at the example's shapes. It only orders structures that have the same traits."""
        elements = math.prod(self._extents[extent_symbol(axis)] for axis in axes)
        work = _OPERATOR_WORK + elements / (_TENSOR_CORE_SPEED if op == "matmul" else 1)
        return work * 2 if stage == Stage.LOOP and op not in READS else work


def _both(operands: Sequence[Operand]) -> Facts:
    return Facts(operands[0].facts.allowed & operands[-1].facts.allowed, 0)
