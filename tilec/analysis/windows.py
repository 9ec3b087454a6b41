"""Whether rectangles of one strided array are apart, from one store to another or from trip to trip."""

import itertools
from collections.abc import Sequence

from mlir import ir

from tilec.analysis.affine import Conditions, NotAffine, Reader, Sum, Term
from tilec.ir.hardware import PROGRAMS
from tilec.ir.ops import Access
from tilec.ir.traverse import ancestors, counts_trips, is_defined_in
from tilec.ir.types import shape_of
from tilec.ir.upstream import For, Loop


def room_to_be_apart(accesses: Sequence[Access], inner: int) -> int | None:
    """The least stride between rows at which no two of the accesses touch one element. None if no stride will do.

    They must be matrices of one shape and stride, contiguous along `inner`. Only a lone access may stand in a loop,
    and only the trips of its innermost one count.
    """
    shape = shape_of(accesses[0].pointer)
    loops = [
        op for each in accesses for op in ancestors(each) if isinstance(op, Loop) and PROGRAMS not in op.attributes
    ]
    if any(shape_of(each.pointer) != shape for each in accesses) or (loops and len(accesses) > 1):
        return None
    try:
        reader = Reader()
        bases, offsets = zip(*(reader.address(each.pointer, *loops[:1]) for each in accesses), strict=True)
    except NotAffine:
        return None
    stride, starts = offsets[0].along(1 - inner), [offset.along(None) for offset in offsets]
    if len(set(bases)) > 1 or reader.assumed != Conditions():
        return None
    if any((offset.along(inner), offset.along(1 - inner)) != (Sum.of(1), stride) for offset in offsets):
        return None
    rows, columns = shape[1 - inner], shape[inner]
    if loops:
        step = _step_of(loops[0], bases[0], starts[0])
        return columns if step and _clears_rows(step, stride, rows) else None
    room = columns
    for distance in (second - first for first, second in itertools.combinations(starts, 2)):
        if (across := abs(distance.number or 0)) >= columns and not _clears_rows(distance, stride, rows):
            room = max(room, across + columns)
        elif not _clears_rows(distance, stride, rows):
            return None
    return room


def _clears_rows(distance: Sum, stride: Sum, rows: int) -> bool:
    """Whether it is at least this many strides, in either direction."""
    if stride.number is not None:
        return abs(distance.number or 0) >= rows * stride.number > 0
    term, count = next(iter(stride.terms.items()))
    multiple = distance.terms.get(term, 0) // count
    return abs(multiple) >= rows and distance == stride * Sum.of(multiple)


def _step_of(loop: Loop, base: ir.Value, start: Sum) -> Sum | None:
    """How far a start moves on each trip, if that is always the same."""
    if not isinstance(loop, For) or not counts_trips(loop) or is_defined_in(base, loop):
        return None
    step = Sum()
    for term, count in start.terms.items():
        changing = [factor for factor in term.factors if is_defined_in(factor, loop)]
        if changing == [loop.index]:
            step += Sum({Term(None, tuple(factor for factor in term.factors if factor != loop.index)): count})
        elif changing:
            return None
    return step
