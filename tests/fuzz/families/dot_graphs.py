"""One loop of up to five dots that feed one another in any way, with vectors, masks, stores and atomics among them."""

from contextlib import contextmanager, nullcontext

from tests.fuzz.dtypes import BF16, F16, F32, I32

TILES = {(64, 64, 4): 5, (128, 64, 8): 4, (64, 32, 4): 2, (16, 64, 4): 1, (32, 32, 2): 1}
"""Rows, columns and warps. Every dot sums over one of these two extents, or over DEPTH."""
DEPTH, MOST_TRIPS, PROGRAMS = 32, 7, 3


class _Graph:
    """Tiles hold small integers, so that every order of summing gives the same bits."""

    def __init__(self, writer, dtype, extents):
        self.writer, self.choices, self.dtype, self.extents = writer, writer.choices, dtype, extents
        self.tiles = []
        """Names and shapes of the fp32 tiles that this trip has made, and of those that the loop carries."""
        self.loaded = []

    def shape(self):
        return self.choices.pick("mn", "mn", "nm", "mk", "nk")

    def address(self, array, shape, step):
        rows, columns = (self.extents[axis] for axis in shape)
        pitch = self.writer.number(columns + self.choices.pick(0, 0, 16), "pitch")
        return f"{array} + ({step} * {rows} + {shape[0]}[:, None]) * {pitch} + {shape[1]}[None, :]"

    def load(self, shape):
        choices = self.choices
        if (alike := [tile for tile in self.loaded if sorted(tile[1]) == sorted(shape)]) and choices.chance(0.5):
            name, stored = choices.pick(*alike)
        else:
            stored, step = choices.pick(shape, shape[::-1]), choices.pick("trip", "trip", "trip", "page", "pid")
            name = self.writer.assign("x", f"tl.load({self.address('matrices', stored, step)})")
            self.loaded.append((name, stored))
        return name if stored == shape else f"{name}.T"

    def operand(self, shape):
        made = [tile for tile in self.tiles if sorted(tile[1]) == sorted(shape)]
        if not made or self.choices.chance(0.35):
            return self.load(shape)
        name, stored = self.choices.pick(*made)
        return f"tl.clamp({name}, -2, 3).to({self.dtype}){'' if stored == shape else '.T'}"

    def vector(self, shape):
        place = self.choices.pick(0, 1)
        index = self.choices.pick("{}", "{} * 3", "{} // 16", "{} * 0", "({} * 5) % 61").format(shape[place])
        step = self.choices.pick("trip * 128", "trip", "page * 16")
        return f"tl.load(vectors + {step} + {index})[{'None, :' if place else ':, None'}]"

    def adjusted(self, value, shape):
        choices = self.choices
        seen = (
            f"{shape[0]}[:, None] + {choices.pick(0, 40, 200)} {choices.pick('>=', '<')} {shape[1]}[None, :] + trip * 8"
        )
        forms = {"{}": 4, "{} * {v}": 2, "{} * {v} * {w}": 2, "{} - {v}": 2, "tl.where({m}, {}, 2.0)": 1}
        forms |= {"tl.where({m}, -1.0, {})": 1, "{} + tl.where({m}, 0.0, -5.0)": 1, "{} * 2.0 * gain": 1}
        return choices.weighted(forms).format(value, v=self.vector(shape), w=self.vector(shape), m=seen)

    def dot(self, carried):
        choices, writer = self.choices, self.writer
        total, shape = choices.pick(*carried) if choices.chance(0.55) else (None, self.shape())
        (depth,) = {"m", "n", "k"} - set(shape)
        product = f"tl.dot({self.operand(shape[0] + depth)}, {self.operand(depth + shape[1])})"
        if total:
            writer.line(f"{total} += {self.adjusted(product, shape) if choices.chance(0.3) else product}")
            return
        name = writer.assign("s", self.adjusted(product, shape))
        if choices.chance(0.3):
            name = writer.assign("s", f"{name} - tl.max({name}, {choices.pick(1, 1, 0)}, keep_dims=True)")
        self.tiles.append((name, shape))
        if choices.chance(0.35):
            self.write(name, shape, "trip")

    def write(self, name, shape, step):
        choices, writer = self.choices, self.writer
        size = (MOST_TRIPS + 1) * self.extents[shape[0]] * (self.extents[shape[1]] + 16)
        array = writer.output(writer.name("out"), F32, PROGRAMS * size, skewed=0.02)
        if choices.chance(0.5):
            at = self.address(array, shape, choices.pick(step, step, "0"))
            order = choices.pick("", ', sem="relaxed"')
            writer.line(f"tl.atomic_add({at}, {name}{order})")
            return
        at = writer.assign("p", self.address(f"{array} + pid * {size}", shape, choices.pick(step, step, "0")))
        writer.line(f"tl.store({at}, {name})")
        if choices.chance(0.3):  # Onto the first store, beside it or below it.
            distance = choices.pick(16, self.extents[shape[1]], size // (MOST_TRIPS + 1))
            writer.line(f"tl.store({at} + {distance}, -{name})")


@contextmanager
def _loop(writer):
    choices = writer.choices
    count = choices.pick(writer.number(choices.integer(0, MOST_TRIPS), "trips"), f"{MOST_TRIPS} - pid * 3", "5")
    kind = choices.weighted({"for": 7, "while": 1, "if": 1})
    if kind == "while":
        writer.line("trip = 0")
    with writer.block(f"while trip < {count}" if kind == "while" else f"for trip in range({count})"):
        writer.line("page = tl.abs(tl.load(pages + trip))")
        with writer.block("if page != 2") if kind == "if" else nullcontext():
            yield
        if kind == "while":
            writer.line("trip += 1")


def dot_graphs(writer):
    choices = writer.choices
    dtype, (m, n, writer.num_warps) = choices.pick(F16, BF16), choices.weighted(TILES)
    graph = _Graph(writer, dtype, {"m": m, "n": n, "k": DEPTH})
    writer.input("matrices", dtype, MOST_TRIPS * max(m, n) * (max(m, n) + 16), bound=2, skewed=0.02)
    writer.input("vectors", F32, (MOST_TRIPS + 3) * 128, bound=2, skewed=0.05)
    writer.input("pages", I32, MOST_TRIPS, bound=MOST_TRIPS - 1)
    writer.argument("gain", choices.pick(0.5, 2.0, -1.0))
    writer.line("pid = tl.program_id(0)", f"m, n, k = tl.arange(0, {m}), tl.arange(0, {n}), tl.arange(0, {DEPTH})")
    carried = []
    for _ in choices.repeat(1, 2):
        shape = graph.shape()
        zeros = f"tl.zeros(({graph.extents[shape[0]]}, {graph.extents[shape[1]]}), tl.float32)"
        carried.append((writer.assign("total", zeros), shape))
    graph.tiles += carried * choices.chance(0.3)
    with _loop(writer):
        for _ in choices.repeat(1, 5):
            graph.dot(carried)
    for name, shape in carried:
        graph.write(name, shape, "1")
    return (PROGRAMS,)
