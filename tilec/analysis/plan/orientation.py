"""Which dots are cheaper as their transposes: A·B is also (Bᵀ·Aᵀ)ᵀ.

Only A can stay in registers, wgmma needs 64 rows, and a reduction along a row stays within a warp. Tiles that meet in
elementwise ops or in control flow share a layout, so such a *group* is transposed as a whole.
"""

import itertools
import math
from collections.abc import Set
from typing import NamedTuple

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.dot_tiling import DotForm, form_of, tile_over
from tilec.analysis.formulas import formulas_in
from tilec.analysis.operands import is_computed_in_loop, is_loaded_in_loop, is_small, memory_axis
from tilec.analysis.plan.tiles import Frame, Place
from tilec.analysis.plan.units import Cost, cost_of_dot, cost_of_fold, cost_of_staging, cycles_alone
from tilec.analysis.plan.workload import Folding, Multiplication, times_run
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Dot, Fold, Load, Permute, Scan, Store
from tilec.ir.traverse import (
    ancestors,
    is_elementwise,
    owner_of,
    owners_in,
    producer,
    sources_of,
    targets_of,
    walk,
)
from tilec.ir.types import bytes_of, shape_of, total_bytes
from tilec.ir.upstream import Condition, For, Yield
from tilec.layout.tiling import FMA, WGMMA, wgmma_width
from tilec.targets.rates import MODEL_ERROR

Group = frozenset[ir.Value]
_ROWS_OF_A_WARP = 16
_MOST_GROUPS = 6
"""Every choice among this many is priced. Among more, only each alone and all together."""


class _Operand(NamedTuple):
    tile: ir.Value
    """Before any transposes."""
    is_transposed: bool
    follows_k: bool
    """Whether it is read from memory along the axis that the dot sums over."""


def groups_to_transpose(module: ir.Module) -> list[Group]:
    pricing = _Pricing(module)
    groups = pricing.movable_groups()
    counts = range(1, len(groups) + 1) if len(groups) <= _MOST_GROUPS else (1, len(groups))
    choices = [(), *(chosen for count in counts for chosen in itertools.combinations(groups, count))]
    if len(choices) == 1:
        return []
    margin = 1 + MODEL_ERROR / 3  # Both sides do the same products, so most of the model's error cancels.
    return list(min(choices, key=lambda chosen: pricing.cycles(set(chosen)) * margin ** len(chosen)))


def _groups(kernel: Op) -> dict[ir.Value, Group]:
    """Of the matrices that share a layout with a dot's result."""
    formulas, linked = formulas_in(kernel), dict[ir.Value, list[ir.Value]]()
    ties = [targets_of(op, index) for op in walk(kernel, For, Yield, Condition) for index in range(len(op.operands))]
    for tile, op in owners_in(kernel).items():
        if len(shape_of(tile)) == 2 and tile not in formulas:
            made = [op.accumulator] if isinstance(op, Dot) else op.operands if is_elementwise(op) else sources_of(tile)
            ties += [[tile, other] for other in made if other not in formulas]
    for tie in ties:
        for tile, other in itertools.permutations(tie, 2):
            linked.setdefault(tile, []).append(other)
    groups: dict[ir.Value, Group] = {}
    for dot in walk(kernel, Dot):
        found, work = set[ir.Value](), [dot.result] * (dot.result not in groups)
        while work:
            if (tile := work.pop()) not in found:
                found.add(tile)
                work += linked.get(tile, ())
        groups.update(dict.fromkeys(found, frozenset(found)))
    return groups


class _Pricing:
    def __init__(self, module: ir.Module) -> None:
        kernel, options, facts = kernel_of(module), options_of(module), cached(Contiguity, module)
        self._warps, self._gpu, self._groups = options.num_warps, options.gpu, _groups(kernel)
        self._shared_bytes = options.shared_bytes
        self._operands = {dot: (_operand(dot.a, 1, facts), _operand(dot.b, 0, facts)) for dot in walk(kernel, Dot)}
        self._forms = {dot: form_of(dot, None, False) for dot in self._operands}
        self._folds = [op for op in walk(kernel, Fold) if op.tiles[0] in self._groups]
        tiles = {op: op.result if isinstance(op, Load) else op.value for op in walk(kernel, Load, Store)}
        self._accesses = [
            (op, tile, facts.memory_axis(op.pointer)) for op, tile in tiles.items() if tile in self._groups
        ]
        self._times = {op: times_run(op) for op in (*self._operands, *self._folds, *tiles)}

    def movable_groups(self) -> list[Group]:
        def may_move(form: DotForm) -> bool:
            is_regular = form.element != "f64" and tile_over(form, self._warps, self._gpu)[0].unit != FMA
            return (
                is_regular and form.batches == 1 and form.n % _ROWS_OF_A_WARP == 0 and wgmma_width(form.m) is not None
            )

        fixed = {self._groups[dot.result] for dot, form in self._forms.items() if not may_move(form)}
        return [group for group in dict.fromkeys(self._groups[dot.result] for dot in self._forms) if group not in fixed]

    def cycles(self, transposed: Set[Group]) -> float:
        def is_turned(tile: ir.Value) -> bool:
            return self._groups.get(tile) in transposed

        def is_chained(dot: Dot) -> bool:
            a = self._operands[dot][is_turned(dot.result)]
            return a.tile in self._groups and a.is_transposed == (is_turned(dot.result) != is_turned(a.tile))

        total, staged, forms = Cost(), set[ir.Value](), dict[Group, DotForm]()
        keeps_rows = any(map(is_chained, self._operands))
        for dot, operands in self._operands.items():
            (a, b), form = operands[:: -1 if is_turned(dot.result) else 1], self._forms[dot]
            form = form._replace(m=form.n, n=form.m) if is_turned(dot.result) else form
            is_decoded = a.tile not in self._groups and is_computed_in_loop(dot, a.tile) and a.follows_k
            forms[self._groups[dot.result]] = form = form._replace(is_decoded=is_decoded, keeps_rows=keeps_rows)
            needs_work = is_decoded or (bytes_of(a.tile) == 4 and self._is_crossways(dot, form, a))
            in_registers = is_chained(dot) or (needs_work and is_small(a.tile, self._warps))
            if not is_decoded and self._is_wgmma(self._forms[dot]) and not self._is_wgmma(form):
                return math.inf  # It would lose TMA and a producer too, which are not priced here.
            if total_bytes(b.tile) > self._shared_bytes:
                return math.inf  # Only A can stay in registers.
            tiles = {each.tile for each in (a, b)[in_registers:] if self._is_staged(dot, form, each)} - staged
            staged |= tiles
            size = sum(map(total_bytes, tiles))
            total.add(cost_of_dot(Multiplication(form, in_registers, size), self._warps, self._gpu), self._times[dot])
        for fold in self._folds:
            form = forms[self._groups[fold.tiles[0]]]
            place = Place(Frame((form.m, form.n), form, 1, 2), (True, True))
            folding = Folding(place, fold.axis ^ is_turned(fold.tiles[0]), len(fold.tiles), isinstance(fold, Scan))
            total.add(cost_of_fold(folding, self._warps, self._gpu), self._times[fold])
        for op, tile, axis in self._accesses:  # Neighbours in an accumulator's registers lie along its rows.
            if axis is not None and axis == is_turned(tile):
                total.add(cost_of_staging(2 * total_bytes(tile), self._warps, self._gpu), self._times[op])
        return cycles_alone(total, self._warps, self._gpu)

    def _is_wgmma(self, form: DotForm) -> bool:
        return tile_over(form, self._warps, self._gpu)[0].unit == WGMMA

    def _is_crossways(self, dot: Dot, form: DotForm, operand: _Operand) -> bool:
        """wgmma can transpose only 16-bit elements on their way out of shared memory."""
        is_loaded = is_loaded_in_loop(dot, operand.tile)
        return self._is_wgmma(form) and form.width != 2 and not operand.follows_k and is_loaded

    def _is_staged(self, dot: Dot, form: DotForm, operand: _Operand) -> bool:
        """Whether threads store it to shared memory each time the dot runs."""
        maker = owner_of(operand.tile)
        is_fresh = (maker in ancestors(dot) and operand.tile in self._groups) or maker.block == dot.block
        return self._is_crossways(dot, form, operand) or (is_fresh and not isinstance(maker, Load))


def _operand(tile: ir.Value, k_axis: int, facts: Contiguity) -> _Operand:
    follows_k, is_transposed = memory_axis(tile, facts) == k_axis, False
    while permute := producer(tile, Permute):
        tile, is_transposed = permute.source, not is_transposed
    return _Operand(tile, is_transposed, follows_k)
