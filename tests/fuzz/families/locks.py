"""Programs that add up their parts of a tile, and order that by atomics. Every order of programs gives the same sum."""

from dataclasses import dataclass

from tests.fuzz.bounds import any_condition
from tests.fuzz.dtypes import BF16, F16, F32, I32, I64, U32

TILES = {(64, 32, 4): 5, (64, 64, 4): 3, (128, 32, 8): 2, (16, 16, 1): 1, (32, 32, 2): 1}
"""Rows, columns and warps."""
DEPTH = 32
BANDS = 3
"""Of `a`'s rows. Tiles share them, so that inputs stay small on any grid."""
SEMANTICS = {
    "acquire": (None, "acquire", "acquire", "acq_rel"),
    "release": (None, "release", "release", "acq_rel"),
    "both": (None, "acq_rel"),
    "none": ("relaxed", "relaxed", "acquire", "release", "acq_rel"),
}
"""Those that are strong enough for each need."""


@dataclass(frozen=True)
class Flags:
    """The zeroed words that belong to one tile of the result."""

    writer: object
    pointer: str
    dtype: object
    lanes: int
    """0 for a scalar."""

    @staticmethod
    def draw(writer, tiles, *lane_counts):
        lanes, dtype = writer.choices.pick(*lane_counts), writer.choices.pick(I32, I32, U32, I64)
        buffer = writer.output(writer.name("flags"), dtype, tiles * max(lanes, 1), bound=0)
        pointer = f"{buffer} + tile * {lanes} + tl.arange(0, {lanes})" if lanes else f"{buffer} + tile"
        return Flags(writer, writer.assign("flag", pointer), dtype, lanes)

    def atomic(self, kind, *values, need):
        choices = self.writer.choices
        keywords = {"sem": choices.pick(*SEMANTICS[need]), "scope": choices.pick(None, None, "gpu", "sys")}
        if kind == "cas" and self.lanes:
            values = [f"tl.full(({self.lanes},), {value}, {self.dtype})" for value in values]
        given = [self.pointer, *map(str, values), *(f"{name}={word!r}" for name, word in keywords.items() if word)]
        return f"tl.atomic_{kind}({', '.join(given)})"

    def least(self, expression):
        return f"tl.min({expression})" if self.lanes else expression

    def release(self, kind, value):
        if self.writer.choices.chance(0.2):
            self.writer.line("tl.debug_barrier()")
        self.writer.line(self.atomic(kind, value, need="release"))

    def wait_for(self, count):
        """Spins with acquires, or with none and then acquires once."""
        need = self.writer.choices.pick("acquire", "acquire", "none")
        kind = self.writer.choices.pick("add", "max", "or")
        with self.writer.block(f"while {self.least(self.atomic(kind, 0, need=need))} < {count}"):
            pass
        if need == "none":
            self.writer.line(self.atomic("add", 0, need="acquire"))


@dataclass(frozen=True)
class Sum:
    writer: object
    tiles: int
    parts: int
    bm: int
    bn: int

    def compute(self):
        """Defines `acc`, this program's part, and `at`, the offsets of its tile in `c`."""
        writer, choices, bm, bn = self.writer, self.writer.choices, self.bm, self.bn
        dtype, depth = choices.pick(F16, BF16), DEPTH * choices.pick(self.parts, self.parts + 1, 2 * self.parts)
        writer.input("a", dtype, BANDS * bm * depth, bound=3, skewed=0.02)
        writer.size("K", depth)
        writer.line(f"rows = tile % {BANDS} * {bm} + i", f"at = (tile * {bm} + i)[:, None] * {bn} + j[None, :]")
        if choices.chance(0.25):
            writer.line("acc = tl.load(a + rows[:, None] * K + (part + j)[None, :] % K).to(tl.float32)")
            return
        writer.input("b", dtype, depth * bn, bound=3, skewed=0.02)
        mask = f", mask={any_condition(writer, 'rows[:, None]', BANDS * bm)}, other=0" if choices.chance(0.15) else ""
        writer.line(f"acc = tl.zeros(({bm}, {bn}), tl.float32)")
        with writer.block(f"for k in range(part * {DEPTH}, K, {self.parts * DEPTH})"):
            writer.line(
                f"ks = k + tl.arange(0, {DEPTH})",
                f"x = tl.load(a + rows[:, None] * K + ks[None, :]{mask})",
                f"acc += tl.dot(x, tl.load(b + ks[:, None] * {bn} + j[None, :]))",
            )

    @property
    def size(self):
        return self.tiles * self.bm * self.bn

    def store_part(self):
        """Gives the type that the parts are kept in. Each is below 2**11."""
        dtype = self.writer.choices.pick(F32, F16)
        self.writer.output("partial", dtype, self.parts * self.size, skewed=0.03)
        self.writer.line(f"tl.store(partial + part * {self.size} + at, acc)")
        return dtype

    def add_parts(self, dtype, to="c + at", mask=""):
        """Half-precision parts may go through a dot, so that copies into shared memory must wait as well."""
        writer = self.writer
        writer.line(f"total = tl.zeros(({self.bm}, {self.bn}), tl.float32)")
        term = f"tl.load(partial + other * {self.size} + at{mask}{', other=0' * bool(mask)})"
        if dtype == F16 and writer.choices.chance(0.7):
            writer.line("eye = (j[:, None] == j[None, :]).to(tl.float16)")
            term = f"tl.dot({term}, eye)"
        with writer.block(f"for other in {writer.choices.pick('range', 'tl.static_range')}({self.parts})"):
            writer.line(f"total += {term}")
        writer.line(f"tl.store({to}, total{mask})")


def _last_one_sums(writer, work):
    work.compute()
    flags, dtype = Flags.draw(writer, work.tiles, 0, 1, 1, 4, 32, work.bm), work.store_part()
    writer.line(f"arrived = {flags.atomic('add', 1, need='both')}")
    if flags.lanes == work.bm:  # A counter for each row, and each may have another last program.
        work.add_parts(dtype, mask=f", mask=(arrived == {work.parts - 1})[:, None]")
        return
    first = f"tl.sum(tl.where(tl.arange(0, {flags.lanes}) == 0, arrived, 0))"
    with writer.block(f"if {({0: 'arrived', 1: 'tl.sum(arrived)'}).get(flags.lanes, first)} == {work.parts - 1}"):
        work.add_parts(dtype)


def _under_a_lock(writer, work):
    work.compute()
    flags = Flags.draw(writer, work.tiles, 0, 1)
    attempt = writer.choices.pick(("cas", 0, 1), ("xchg", 1), ("or", 1))
    with writer.block(f"while {flags.least(flags.atomic(*attempt, need='acquire'))} != 0"):
        pass
    writer.line("tl.store(c + at, tl.load(c + at) + acc)")
    flags.release(writer.choices.pick("xchg", "and"), 0)


def _in_turns(writer, work):
    """Each waits for the part before it, so the update need not commute."""
    work.compute()
    flags = Flags.draw(writer, work.tiles, 0, 1, 4, 256)
    flags.wait_for("part")
    writer.line(f"tl.store(c + at, {writer.choices.pick('acc - tl.load(c + at)', 'acc')})")
    flags.release(*writer.choices.pick(("add", 1), ("xchg", "part + 1"), ("max", "part + 1")))


def _after_a_barrier(writer, work):
    """All parts of a tile wait for one another, and then each has the whole sum."""
    work.compute()
    flags, dtype = Flags.draw(writer, work.tiles, 0, 1, 4), work.store_part()
    flags.release("add", 1)
    flags.wait_for(work.parts)
    work.add_parts(dtype, to=f"c + part * {work.size} + at")


def _by_ticket(writer, work):
    """A program learns its part from a counter."""
    flags = Flags.draw(writer, work.tiles, 0, 1)
    writer.line(f"part = {flags.least(flags.atomic('add', 1, need='none'))}.to(tl.int32)")
    work.compute()
    writer.line(f"tl.store(c + part * {work.size} + at, acc)")


PROTOCOLS = {_last_one_sums: 5, _under_a_lock: 2, _in_turns: 3, _by_ticket: 1, _after_a_barrier: 2}
NEED_ALL_RESIDENT = (_in_turns, _after_a_barrier)


def locks(writer):
    choices = writer.choices
    protocol, (bm, bn, writer.num_warps) = choices.weighted(PROTOCOLS), choices.weighted(TILES)
    tiles, parts = choices.pick((1, 2), (2, 2), (3, 2), (1, 3), (2, 3), (1, 4))
    if protocol not in NEED_ALL_RESIDENT:
        tiles = writer.many(tiles, 330 // parts, chance=0.3)
    work, axes = Sum(writer, tiles, parts, bm, bn), choices.pick((0, 1), (1, 0))
    writer.output("c", F32, work.size * (parts if protocol in (_after_a_barrier, _by_ticket) else 1), skewed=0.03)
    writer.line(
        f"tile, part = tl.program_id({axes[0]}), tl.program_id({axes[1]})",
        f"i, j = tl.arange(0, {bm}), tl.arange(0, {bn})",
    )
    protocol(writer, work)
    return (tiles, parts) if axes == (0, 1) else (parts, tiles)
