"""Runs kernels block by block and trip by trip, in any arithmetic. Every parallel dimension has size 2."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilec.superopt.arithmetics import Arithmetic
from tilec.superopt.lowering import SPLIT, Kernel
from tilec.superopt.program import Extents
from tilec.superopt.terms import FOLDS, READS, Stage, Term, View, extent_symbol

PIECES = 2
_COMBINERS = {"accumulate": "add", "accumulate_max": "maximum"}


def evaluate(kernels: Sequence[Kernel], arrays: Mapping[str, Any], extents: Extents, arithmetic: Arithmetic) -> Any:
    """The array that the last kernel writes. Raises ValueError if tiles do not line up."""
    arrays, extents = dict(arrays), {**extents, SPLIT: PIECES}
    for kernel in kernels:
        dimensions = [*sorted(kernel.grid), *[SPLIT] * bool(kernel.split)]
        # Backwards, so that where several blocks write an element, the first block's value stays.
        for place in itertools.product(range(PIECES)[::-1], repeat=len(dimensions)):
            with np.errstate(all="ignore"):
                _Block(kernel, dict(zip(dimensions, place)), arrays, extents, arithmetic).run()
    return arrays[kernels[-1].stores[0][0].array]


def shape_of(view: View, extents: Extents) -> tuple[int, ...]:
    return tuple(extents[extent_symbol(axis)] if axis else 1 for axis in view.axes)


class _Block:
    """A tile has a dimension for each of the kernel's axes, of extent 1 where it lacks that one."""

    def __init__(
        self, kernel: Kernel, place: dict[str, int], arrays: dict[str, Any], extents: Extents, arithmetic: Arithmetic
    ) -> None:
        self._kernel, self._arrays, self._extents, self._arithmetic = kernel, arrays, extents, arithmetic
        self._axes = sorted({*kernel.axes, *place})
        self._ranges = {axis: range(extents[extent_symbol(axis)]) for axis in self._axes}
        for axis, index in (place | dict.fromkeys(kernel.split, place.get(SPLIT, 0))).items():
            self._ranges[axis] = _piece(self._ranges[axis], index)
        self._tiles: dict[Term, Any] = {}
        self._trip = 0

    def run(self) -> None:
        terms, tiles = self._kernel.terms, self._tiles
        accumulators = [term for term in terms if term.op.startswith("accumulate")]
        for term in (term for term in terms if term.stage == Stage.BEFORE):
            tiles[term] = self._value(term)
        for self._trip in range(PIECES):
            before = dict(tiles)
            for term in (term for term in terms if term.stage == Stage.LOOP):
                tiles[term] = self._value(term)
            for term in accumulators:
                tiles[term] = self._accumulated(term, before) if self._trip else tiles[term.args[0]]
        for term in (term for term in terms if term not in tiles):
            tiles[term] = self._value(term)
        for view, term in self._kernel.stores:
            self._store(view, tiles[term])

    def _value(self, term: Term) -> Any:
        op, args, arithmetic = term.op, [self._tiles[arg] for arg in term.args], self._arithmetic
        if op in READS:
            ranges = dict(self._ranges)
            for axis in self._kernel.loop & term.axes if op == "stream" else ():
                ranges[axis] = _piece(ranges[axis], self._trip)
            return self._window(term.detail, ranges)
        if not args:
            number = arithmetic.constant(term.detail if op == "constant" else float(self._extents[term.detail]))
            return number[(None,) * len(self._axes)]
        if op == "matmul":
            op, args = "sum", [arithmetic.apply("multiply", *map(arithmetic.factor, args))]
        if op in FOLDS:
            return arithmetic.fold(op, args[0], self._axes.index(term.detail))
        if op == "running_max" and self._trip:
            return arithmetic.apply("maximum", self._tiles[term], args[0])
        return args[0] if op in ("running_max", "finite") else arithmetic.apply(op, *args)

    def _accumulated(self, term: Term, before: dict[Term, Any]) -> Any:
        apply, total = self._arithmetic.apply, before[term]
        if term.op == "accumulate_faded":
            running = term.args[1]
            total = apply("multiply", total, apply("exp", apply("subtract", before[running], self._tiles[running])))
        return apply(_COMBINERS.get(term.op, "add"), total, self._tiles[term.args[0]])

    def _store(self, view: View, tile: Any) -> None:
        if view.array not in self._arrays:
            shape = shape_of(view, self._extents) + tile.shape[len(self._axes) :]
            self._arrays[view.array] = np.zeros(shape, tile.dtype)
        self._window(view, self._ranges)[...] = tile

    def _window(self, view: View, ranges: dict[str, range]) -> Any:
        index: Any = (*(slice(ranges[axis].start, ranges[axis].stop) if axis else 0 for axis in view.axes), ...)
        window, named = self._arrays[view.array][index], view.named
        order = sorted(range(len(named)), key=named.__getitem__)
        window = window.transpose(*order, *range(len(named), window.ndim))
        return window[(*(slice(None) if axis in named else None for axis in self._axes), ...)]


def _piece(whole: range, index: int) -> range:
    length = len(whole) // PIECES
    return whole[index * length : (index + 1) * length]
