"""Several loops of dots, whose trips differ from one program to the next, on more programs than there are blocks."""

from contextlib import nullcontext

from tests.fuzz.bounds import any_condition, counting
from tests.fuzz.dtypes import BF16, F16, F32, I32

TILES = {(64, 32, 4): 6, (64, 64, 4): 3, (128, 32, 8): 2, (16, 16, 1): 1, (32, 32, 2): 1}
"""Rows, columns and warps."""
DEPTH = 32
MOST_TRIPS = 3
BANDS = 3
"""Of `a`'s rows and of `b`'s columns. Programs share them, so that inputs stay small on any grid."""
UNEVEN = (
    "pid % 4", "3 - pid % 3", "pid // 2 % 3 + 1", "tile_m % 3 + 1", "tile_n % 2 * 2", "pid * 3 // programs + 1",
    "tl.minimum(programs - 1 - pid, 3)", "pid % 5 - 1", "tl.load(lengths + pid % 8)",
)  # fmt: skip
"""Counts of trips, none above MOST_TRIPS. Some are negative."""


def _mask(writer, *indices):
    conditions = [any_condition(writer, *index) for index in indices if writer.choices.chance(0.2)]
    return f", mask={' & '.join(conditions)}" if conditions else ""


def _loop(writer):
    choices, trip = writer.choices, writer.name("trip")
    if choices.chance(0.45):
        return trip, counting(writer, trip, choices.pick(2, 1, 3, 0))
    count = choices.pick(*UNEVEN)
    if "lengths" in count:
        writer.input("lengths", I32, 8, bound=MOST_TRIPS)
    header = choices.pick(f"range({count})", f"range({count} - 1, -1, -1)", f"range(3 - ({count}), 3)")
    return trip, writer.block(f"for {trip} in {header}")


def _operands(writer, dtype, trip, bm, bn):
    """Loads the two, or only one and computes the other, or computes both."""
    kind, ks = writer.choices.weighted({"both": 5, "neither": 2, "a": 1, "b": 1}), f"({trip} * {DEPTH} + ks)"
    x, y = (f"(({index}) % 3 - 1).to({dtype})" for index in ("i[:, None] + ks[None, :]", "ks[:, None] + j[None, :]"))
    if kind in ("both", "a"):
        mask = _mask(writer, ("rows[:, None]", BANDS * bm), (f"{ks}[None, :]", MOST_TRIPS * DEPTH))
        x = f"tl.load(a + rows[:, None] * a_pitch + {ks}[None, :]{mask}{', other=0' * bool(mask)})"
    if kind in ("both", "b"):
        mask = _mask(writer, ("columns[None, :]", BANDS * bn))
        y = f"tl.load(b + {ks}[:, None] * b_pitch + columns[None, :]{mask}{', other=0' * bool(mask)})"
    return f"{x}, {y}"


def _output(writer, programs, bm, bn, trip=None):
    """Stores the accumulator. In a loop, each trip's tile may lie partly or wholly on the last one's."""
    choices, name = writer.choices, writer.name("c")
    pitch = choices.pick(bn, bn, bn + 16, -bn)
    step = choices.pick(0, pitch, 8 * pitch, -8 * pitch, 16, bm * pitch) if trip else 0
    reaches = (bm - 1) * pitch, (MOST_TRIPS - 1) * step
    first, region = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + bn
    writer.output(name, F32, programs * region, skewed=0.03)
    at = f"{name} + pid * {region} + {first} + i[:, None] * {writer.size(f'{name}_pitch', pitch)} + j[None, :]"
    at = writer.assign("p", at + (f" + {trip} * {writer.size(f'{name}_step', step)}" if trip else ""))
    mask = _mask(writer, ("i[:, None]", bm), ("j[None, :]", bn))
    writer.line(f"tl.store({at}, acc{f' + tl.load({at})' if choices.chance(0.4 if trip else 0.1) else ''}{mask})")


def dot_loops(writer):
    choices = writer.choices
    dtype, (bm, bn, writer.num_warps) = choices.pick(F16, BF16), choices.weighted(TILES)
    width, height = choices.weighted({(2, 2): 2, (1, 3): 1, (1, 5): 1, (2, 3): 2, (4, 2): 3, (2, 5): 1, (4, 3): 1})
    height = writer.many(height, choices.pick(280, 408, 552) // width, chance=0.5)
    programs = width * height
    writer.size("programs", programs)
    if choices.chance(0.5):
        grid = (programs,)
        writer.line("pid = tl.program_id(0)", f"tile_m, tile_n = pid // {width}, pid % {width}")
    else:
        grid = (width, height)
        writer.line("tile_m, tile_n = tl.program_id(1), tl.program_id(0)", f"pid = tile_m * {width} + tile_n")
    writer.input("a", dtype, BANDS * bm * MOST_TRIPS * DEPTH, bound=3, skewed=0.02)
    writer.input("b", dtype, MOST_TRIPS * DEPTH * BANDS * bn, bound=3, skewed=0.02)
    writer.size("a_pitch", MOST_TRIPS * DEPTH)
    writer.size("b_pitch", BANDS * bn)
    writer.line(
        f"i, j, ks = tl.arange(0, {bm}), tl.arange(0, {bn}), tl.arange(0, {DEPTH})",
        f"rows, columns = tile_m % {BANDS} * {bm} + i, tile_n % {BANDS} * {bn} + j",
        f"acc = tl.full(({bm}, {bn}), {choices.pick(0, 5)}, tl.float32)",
    )
    for _ in choices.repeat(2, 3):
        between = choices.weighted({"nothing": 8, "store": 1, "branch": 1, "exit": 1})
        if between == "store":
            _output(writer, programs, bm, bn)
        if between == "exit":
            with writer.block("if pid % 5 == 3"):
                writer.line("return")
        with writer.block("if pid % 3 != 1") if between == "branch" else nullcontext():
            trip, loop = _loop(writer)
            with loop:
                operands = _operands(writer, dtype, trip, bm, bn)
                writer.line(choices.pick(f"acc = tl.dot({operands}, acc)", f"acc += tl.dot({operands})"))
                if choices.chance(0.12):
                    _output(writer, programs, bm, bn, trip)
    _output(writer, programs, bm, bn)
    return grid
