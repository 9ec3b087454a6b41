"""Accesses of one program that meet in memory through strides known only at run time, so that their order matters."""

import math

from tests.fuzz.bounds import counting
from tests.fuzz.dtypes import F32, I32, I64
from tests.fuzz.scope import SMALL
from tests.fuzz.views import along


def _strides(choices, shape):
    """Of either sign, and such that no two elements of the tile meet."""
    strides, span = [0] * len(shape), choices.pick(1, 1, 2, 3)
    for axis in choices.shuffled(range(len(shape))[::-1]):
        strides[axis] = -span if choices.chance(0.2) else span
        span = span * shape[axis] + choices.pick(0, 0, 1, 16)
    return strides


def _distance(choices, strides, shape):
    """From one access to the next: nothing, a few elements, or a whole number of rows."""
    axis = choices.integer(0, len(shape) - 1)
    rows = choices.pick(1, 1, shape[axis] // 2, shape[axis] - 1, shape[axis])
    return choices.pick(1, 0, 4, strides[axis] * rows, strides[axis] * rows) * choices.pick(1, 1, -1)


def overlapping_updates(scope):
    choices, writer = scope.choices, scope.writer
    dtype = choices.pick(F32, I32, I64)
    shape = choices.pick((256,), (1024,), (16, 32), (96,), (64, 8), scope.tile().shape)
    strides, rank = _strides(choices, shape), len(shape)
    trips, is_loop = choices.pick(2, 3, 4), choices.chance(0.7)
    distance = _distance(choices, strides, shape)
    if has_twins := choices.chance(0.15):  # Elements that share an address store the same value, in any order.
        strides[choices.integer(0, rank - 1)] = 0
    value = scope.tame(scope.shaped(tuple(n if stride else 1 for n, stride in zip(shape, strides)), dtype))

    reaches = [stride * (extent - 1) for stride, extent in zip([distance, *strides], [trips, *shape])]
    first = -sum(reach for reach in reaches if reach < 0)
    region = -(-(sum(map(abs, reaches)) + 1) // 16) * 16
    buffer = writer.output(writer.name("updated"), dtype, scope.programs * region)
    rows = [f"tl.arange(0, {extent}){along(axis, rank)}" for axis, extent in enumerate(shape)]
    terms = [f"{row} * {writer.size(writer.name('s'), stride)}" for row, stride in zip(rows, strides)]
    tile = writer.assign("p", " + ".join([buffer, f"pid * {region}", str(first), *terms]))
    step = writer.size(writer.name("s"), distance)
    mask = f", mask={rows[0]} < {writer.number(shape[0] - 1)}" if choices.chance(0.2) else ""

    # Each cell grows by at most SMALL in each update, so it stays exact.
    forms = {"add": 6, "overwrite": 2, "exchange": 2} | ({} if has_twins else {"atomic": 2})
    form, total = choices.weighted(forms), writer.name("seen")
    if form in ("exchange", "atomic"):
        writer.line(f"{total} = tl.zeros({shape}, {dtype})")

    def update(at, trip):
        if form == "add":
            writer.line(f"tl.store({at}, tl.load({at}{mask}) + {value}{mask})")
        elif form == "overwrite":
            writer.line(f"tl.store({at}, {value} + {trip}{mask})")
        elif form == "exchange":
            writer.line(f"{total} += tl.load({at}{mask})", f"tl.store({at}, {value} + {trip}{mask})")
        else:
            writer.line(f"{total} += tl.atomic_xchg({at}, {value} + {trip}, sem={choices.pick('relaxed', None)!r})")

    if not is_loop:
        for trip in range(trips):
            update(writer.assign("p", f"{tile} + {trip} * {step}"), trip)
    else:
        index, is_carried = writer.name("t"), choices.chance(0.3)
        with counting(writer, index, trips):
            update(tile if is_carried else writer.assign("p", f"{tile} + {index} * {step}"), index)
            if is_carried:
                writer.line(f"{tile} += {step}")
    if form in ("exchange", "atomic") and math.prod(shape) <= scope.max_elements:
        scope.add(total, dtype, shape, trips * (SMALL + trips))
