"""Matrix products in which each trip's dot is scaled by vectors and scalars that the trip loads."""

from tests.fuzz.bounds import any_condition
from tests.fuzz.dtypes import F16, F32, I32
from tests.fuzz.families.matmul import product
from tests.fuzz.writer import round_up

TILES = {(64, 16, 4): 4, (64, 64, 4): 3, (128, 48, 8): 3, (64, 64, 8): 1, (192, 32, 12): 1, (128, 64, 4): 1}
"""Rows, columns and warps."""


def _address(writer, name, offset, step):
    """Recomputed on every trip, or carried. Gives the address and the lines that advance it."""
    if writer.choices.chance(0.3):
        pointer = writer.assign("pointer", f"{name} + {offset}")
        return pointer, [f"{pointer} += {step}"]
    return f"{name} + {offset} + trip * {step}", []


def _folded(writer, index, count):
    """An index that may wrap or be clamped, at the matrix's edge or before it, where what it reads is still stored."""
    choices = writer.choices
    if not count or not choices.chance(0.4):
        return index
    limit = choices.pick(count, count, min(16, count), round_up(count // 2 + 1, 4), choices.integer(1, count))
    form = choices.pick("({0} % {1})", "tl.minimum({0}, {1} - 1)", "tl.where({0} < {1}, {0}, 0)", "(({0} + 16) % {1})")
    return form.format(index, writer.size(writer.name("n"), min(limit, count)))


def _vector(writer, dtype, index, extent, trips):
    choices, name = writer.choices, writer.name("scales")
    count = writer.arguments[extent]
    if choices.chance(0.8):
        unit, pitch = 1, round_up(count, choices.pick(16, 16, 4, 1))
    else:
        unit, pitch = max(trips, 1), 1
    writer.input(name, dtype, (count - 1) * unit + (trips - 1) * pitch + 1, bound=3, skewed=0.05)
    spread = "[:, None]" if index == "rows" else "[None, :]"
    inside, outside = choices.pick(("", spread), (spread, ""))
    folded = _folded(writer, index, count)
    at, advance = _address(writer, name, f"{folded}{inside} * {unit}", writer.size(f"{name}_pitch", pitch))
    conditions = [f"({index}{inside} < {extent})"] if folded == index or choices.chance(0.3) else []
    conditions += choices.pick([], [], ["(trip != 1)"])
    if choices.chance(0.2):
        conditions.append(any_condition(writer, f"{index}{inside}", count))
    mask = f", mask={' & '.join(conditions)}, other={choices.pick(0, 0, 0, 1)}" if conditions else ""
    return f"tl.load({at}{mask}){outside}", advance


def _scalar(writer, dtype, trips):
    choices, name = writer.choices, writer.name("scales")
    writer.input(name, dtype, 4 + 3 * trips, bound=3)
    at, advance = _address(writer, name, choices.pick("tile_n", "tile_m", "0"), choices.pick(1, 3))
    return f"tl.load({at}{choices.pick('', '', ', mask=trip != 2, other=0', ', mask=trip != 0, other=1')})", advance


def _scaled(writer, dot, accumulator, trips):
    choices, loads, factors, advances = writer.choices, [], [], []
    writer.line("trip = 0")
    for kind in choices.pick(("rows", "one"), ("one",), ("rows",), ("columns", "rows"), ("one", "one", "rows")):
        dtype = I32 if accumulator == I32 else choices.pick(F32, F32, F16)
        extent = {"rows": "M", "columns": "N"}.get(kind)
        load, advance = _vector(writer, dtype, kind, extent, trips) if extent else _scalar(writer, dtype, trips)
        factors.append(writer.name("scale"))
        loads.append(f"{factors[-1]} = {load}")
        advances += advance
    factor = " * ".join(factors)
    body = choices.pick(
        [*loads, f"acc += {dot} * {factor}"],
        [*loads, f"factor = {factor}", f"acc += {dot} * factor"],
        [f"term = {dot}", *loads, f"acc += tl.maximum(term * {factor}, 0)"],
        [*loads, f"acc += {dot}", f"acc += {factor}"],
    )
    return [*body, *advances, "trip += 1"]


def scaled_matmul(writer):
    return product(writer, TILES, _scaled)
