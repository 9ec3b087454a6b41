"""Which of a program's exponentials may be divided by their largest, before a sum that weights them.

That flushes the smaller ones to zero, and where the largest has no weight they are the whole result. It loses nothing
only if the program does as much itself: it subtracts the maximum, or it divides by the sum before it weights them.
"""

import functools
import itertools
from typing import Any

import numpy as np

from tilec.superopt.arithmetics import Floats
from tilec.superopt.evaluation import evaluate, shape_of
from tilec.superopt.lowering import Kernel, Levelling, arrays_in
from tilec.superopt.terms import Term, View, extent_symbol, views_in, walk

_TRIAL_SCALES = (0.1, 1.0, -1.0, 3.0)
_EXTENT = 3


@functools.lru_cache(1024)
def levelling_of(target: Term) -> Levelling:
    terms, allowed, bare = walk(target), set[tuple[frozenset[str], str]](), set[frozenset[str]]()
    for term in (term for term in terms if term.op == "exp" and term.axes):
        users = [user for user in terms if term in user.args]
        symbols = _peak_symbols(term.args[0])
        weighted = [user for user in users if user.op != "sum"]
        if not symbols and weighted:
            symbols = set.intersection(*(_normalised_symbols(term, user) for user in weighted))
        allowed |= {(arrays_in(term), symbol) for symbol in symbols}
        if not symbols and (weighted or not users):
            bare.add(arrays_in(term))
    return Levelling(frozenset(allowed), frozenset(bare))


def _peak_symbols(exponent: Term) -> set[str]:
    """The symbols of the axes over which the exponent has had its maximum subtracted."""
    symbols = {extent_symbol(term.detail) for term in walk(exponent) if term.op == "max"}
    return _symbols_where(exponent, symbols, "max", 0.0)


def _normalised_symbols(exponential: Term, user: Term) -> set[str]:
    """The symbols of the axes over which the program divides the exponential by its sum."""
    if user.op != "divide" or user.args[0] is not exponential:
        return set()
    symbols = {extent_symbol(term.detail) for term in walk(user.args[1]) if term.op == "sum"}
    return _symbols_where(user, symbols, "sum", 1.0) if user.args[1].op == "sum" else set()


def _symbols_where(term: Term, symbols: set[str], fold: str, expected: float) -> set[str]:
    """The symbols of the fewest axes over which the reduction gives that number. It is tried on numbers."""
    axes = sorted(axis for axis in term.axes if extent_symbol(axis) in symbols)
    for chosen in (each for count in range(len(axes)) for each in itertools.combinations(axes, count + 1)):
        folded = functools.reduce(lambda inner, axis: Term(fold, inner, detail=axis), chosen, term)
        results = np.concatenate([_tried(folded, scale).ravel() for scale in _TRIAL_SCALES])
        if len(results := results[~np.isnan(results)]) and np.allclose(results, expected, 0, 1e-9):
            return set(map(extent_symbol, chosen))
    return set()


def _tried(term: Term, scale: float) -> Any:
    generator, views = np.random.default_rng(0), views_in(term)
    extents = {each.detail: _EXTENT for each in walk(term) if each.op == "extent"}
    extents |= {extent_symbol(axis): _EXTENT for view in views for axis in view.named}
    arrays = {view.array: scale * generator.uniform(0.1, 1, shape_of(view, extents)) for view in views}
    kernel = Kernel(((View("", tuple(sorted(term.axes))), term),))
    return evaluate([kernel], arrays, extents, Floats(np.float64))
