"""Matrix products in the many ways that people write them. Operands are small integers, so results are exact."""

import math
from dataclasses import dataclass

from tests.fuzz.bounds import any_condition, below, far_range
from tests.fuzz.dtypes import BF16, DOT_OPERANDS, F16, F32, I8, I32
from tests.fuzz.writer import round_up

TILES = {
    (16, 16, 1): 1, (16, 32, 2): 1, (32, 32, 4): 2, (32, 64, 4): 1, (64, 16, 4): 1, (64, 64, 4): 8, (64, 128, 4): 3,
    (128, 64, 4): 3, (128, 64, 8): 4, (128, 128, 8): 4, (64, 128, 8): 1, (64, 56, 4): 1, (128, 112, 8): 1,
    (192, 32, 12): 1, (256, 32, 8): 1, (24, 40, 2): 1,
}  # fmt: skip
"""Rows, columns and warps."""
MAX_STEPS = 36
"""Trips of the main loop over all programs."""


@dataclass(frozen=True)
class Matrix:
    name: str
    strides: tuple
    """Of rows and of columns, as text."""
    is_transposed: bool

    def at(self, rows, columns):
        terms = [
            x if s == "1" else f"{x} * {s}" for x, s in zip((f"{rows}[:, None]", f"{columns}[None, :]"), self.strides)
        ]
        return " + ".join([self.name, *terms])

    def step(self, axis):
        return "BK" if self.strides[axis] == "1" else f"BK * {self.strides[axis]}"


def draw_extent(choices, tile, tiles, alignment):
    """One that needs `tiles` tiles. An alignment of 0 asks for whole tiles."""
    if not alignment or not tiles:
        return tile * tiles
    return min(round_up(tile * tiles - choices.integer(0, tile - 1), alignment), tile * tiles)


def _matrix(writer, name, dtype, shape, batches, alignment, is_output=False):
    choices = writer.choices
    is_transposed = choices.chance(0.15 if is_output else 0.4)
    outer, inner = shape[::-1] if is_transposed else shape
    pitch = max(inner, 1) + choices.pick(0, 0, alignment or 16)
    if not is_output and choices.chance(0.06):  # Rows that overlap, or are all the same.
        pitch = choices.pick(0, 16, 8, 1)
    allocate = writer.output if is_output else writer.input
    size = (batches * outer - 1) * pitch + inner
    allocate(name, dtype, size, bound=3, skewed=0.3 if alignment in (1, 2, 4) else 0.03)
    terms = [f"batch * {writer.size(f'{name}_batch', outer * pitch)}"] if batches > 1 else []
    if outer and choices.chance(0.06):  # Rows that run backwards.
        terms.append(writer.size(f"{name}_last", (outer - 1) * pitch))
        pitch = -pitch
    strides = writer.size(f"{name}_pitch", pitch), writer.size(f"{name}_unit", 1) if choices.chance(0.5) else "1"
    if terms:
        writer.line(f"{name}_base = {' + '.join([name, *terms])}")
    return Matrix(f"{name}_base" if terms else name, strides[::-1] if is_transposed else strides, is_transposed)


def _program_order(writer, tiles_m, tiles_n, depth, depth_name):
    """Defines tile_m, tile_n and maybe the third index, and gives the grid."""
    order = writer.choices.weighted({"axes": 4, "swapped": 1, "linear": 2, "grouped": 3})
    if order in ("axes", "swapped"):
        axes = (0, 1) if order == "axes" else (1, 0)
        writer.line(f"tile_m, tile_n = tl.program_id({axes[0]}), tl.program_id({axes[1]})")
        grid = (tiles_m, tiles_n) if order == "axes" else (tiles_n, tiles_m)
    else:
        writer.line("pid, tiles_m, tiles_n = tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, BN)")
        grid = (tiles_m * tiles_n,)
    if order == "linear":
        writer.line("tile_m, tile_n = pid // tiles_n, pid % tiles_n")
    if order == "grouped":
        writer.constexprs(GROUP=writer.choices.pick(2, 8))
        writer.line(
            "first = pid // (GROUP * tiles_n) * GROUP",
            "height = tl.minimum(tiles_m - first, GROUP)",
            "tile_m, tile_n = first + pid % (GROUP * tiles_n) % height, pid % (GROUP * tiles_n) // height",
        )
    if depth == 1:
        return grid
    writer.line(f"{depth_name} = tl.program_id({len(grid)}){writer.choices.pick('', '.to(tl.int64)')}")
    return (*grid, depth)


def _keywords(conditions):
    return f", mask={' & '.join(conditions)}, other=0" if conditions else ""


def _inside(writer, index, extent):
    return below(writer, index, writer.arguments[extent]) if writer.choices.chance(0.12) else f"({index} < {extent})"


def _narrowed(writer, conditions, **indices):
    """Sometimes adds a bound that has nothing to do with the matrix's own, on the index along M, N or K."""
    if not writer.choices.chance(0.2):
        return conditions
    extent = writer.choices.pick(*indices)
    return [*conditions, any_condition(writer, indices[extent], writer.arguments[extent])]


def _pointer_loop(writer, a, b, whole, splits, accumulate):
    choices = writer.choices
    edges = choices.weighted({"masked": 4, "wrapped": 2, "clamped": 2} | ({"bare": 4} if whole else {}))
    form = {"wrapped": "{0} % {1}", "clamped": choices.pick("tl.where({0} < {1}, {0}, 0)", "tl.minimum({0}, {1} - 1)")}
    rows, columns = "rows", "columns"
    if edges in form:
        rows, columns = "a_rows", "b_columns"
        writer.line(f"a_rows, b_columns = {form[edges].format('rows', 'M')}, {form[edges].format('columns', 'N')}")
    writer.line(f"ks = {'part * BK + ' if splits > 1 else ''}tl.arange(0, BK)")
    stride, times = (f"{splits} * BK", f"{splits} * ") if splits > 1 else ("BK", "")
    header, done = choices.pick(
        (f"for k in range(0, K, {stride})", "k"),
        (f"for step in range(tl.cdiv(K, {stride}))", f"step * {stride}"),
        (f"for left in range(K, 0, -{stride})", "(K - left)"),
    )
    if choices.chance(0.12):
        far, trip = far_range(writer, -(-writer.arguments["K"] // (splits * writer.arguments["BK"])))
        header, done = f"for far in {far}", f"{trip.format('far')} * {stride}"
    is_carried, flips_b = choices.chance(0.5), choices.chance(0.2)
    ks = "ks" if is_carried else "at"
    b_at = Matrix(b.name, b.strides[::-1], False).at(columns, ks) if flips_b else b.at(ks, columns)
    a_at = a.at(rows, ks)
    across, down = ("[:, None]", "[None, :]") if flips_b else ("[None, :]", "[:, None]")
    a_mask, b_mask = [], []
    if edges == "masked":
        a_mask, b_mask = [_inside(writer, "rows[:, None]", "M")], [_inside(writer, f"columns{across}", "N")]
    if not whole or splits > 1 or choices.chance(0.3):
        test = f"(ks{{}} < K - {done})" if is_carried else _inside(writer, "at{}", "K")
        a_mask, b_mask = [*a_mask, test.format("[None, :]")], [*b_mask, test.format(down)]
    a_mask = _narrowed(writer, a_mask, M="rows[:, None]", K=f"{ks}[None, :]")
    b_mask = _narrowed(writer, b_mask, N=f"columns{across}", K=f"{ks}{down}")
    if is_carried:
        writer.line(f"a_tile = {a_at}", f"b_tile = {b_at}")
        a_at, b_at = "a_tile", "b_tile"
    with writer.block(header):
        if not is_carried:
            writer.line(f"at = {done} + ks")
        writer.line(f"x = tl.load({a_at}{_keywords(a_mask)})")
        writer.line(f"y = tl.load({b_at}{_keywords(b_mask)}){'.T' if flips_b else ''}", *accumulate)
        if is_carried:
            writer.line(f"a_tile += {times}{a.step(1)}", f"b_tile += {times}{b.step(0)}")


def _block_pointer_loop(writer, a, b, accumulate):
    for name, matrix, shape, origin, block in (
        ("a_block", a, "(M, K)", "(tile_m * BM, 0)", "(BM, BK)"),
        ("b_block", b, "(K, N)", "(0, tile_n * BN)", "(BK, BN)"),
    ):
        order, strides = (0, 1) if matrix.is_transposed else (1, 0), ", ".join(matrix.strides)
        writer.line(f"{name} = tl.make_block_ptr({matrix.name}, {shape}, ({strides}), {origin}, {block}, {order})")
    with writer.block("for k in range(0, K, BK)"):
        writer.line(
            'x = tl.load(a_block, boundary_check=(0, 1), padding_option="zero")',
            'y = tl.load(b_block, boundary_check=(0, 1), padding_option="zero")',
            *accumulate,
            "a_block, b_block = tl.advance(a_block, (0, BK)), tl.advance(b_block, (BK, 0))",
        )


def _epilogue(writer, c, columns, accumulator, whole):
    choices, result = writer.choices, "acc"
    indices = {"M": "rows[:, None]", "N": "columns[None, :]"}
    edges = [] if whole and choices.chance(0.5) else [_inside(writer, index, name) for name, index in indices.items()]
    mask = _keywords(_narrowed(writer, edges, **indices)).removesuffix(", other=0")
    if choices.chance(0.35):
        writer.input("bias", I32 if accumulator == I32 else choices.pick(F32, F16), columns)
        result = writer.assign("z", f"{result} + tl.load(bias + columns, mask=columns < N)[None, :]")
    if choices.chance(0.25):
        result = writer.assign(
            "z", choices.pick("tl.maximum({0}, 0)", "tl.where({0} > 0, {0}, {0} * 2)").format(result)
        )
    if choices.chance(0.1):
        result = writer.assign("z", f"{result} - tl.max({result}, 1)[:, None]")
    if choices.chance(0.15):
        result = writer.assign("z", f"{result} + tl.load({c.at('rows', 'columns')}{mask})")
    writer.line(f"tl.store({c.at('rows', 'columns')}, {result}{mask})")


def _plain(writer, dot, accumulator, trips):
    return [writer.choices.pick(f"acc = {dot.replace('x, y', 'x, y, acc')}", f"acc += {dot}")]


def matmul(writer):
    return product(writer, TILES, _plain)


def product(writer, tiles, accumulation):
    """`accumulation` gives the lines of a trip that add the dot of `x` and `y` to `acc`."""
    choices = writer.choices
    dtype = choices.weighted(DOT_OPERANDS)
    bm, bn, writer.num_warps = choices.weighted(tiles)
    bk = choices.pick(16, 32) if dtype == F32 else choices.pick(32, 64, 64, 128 if dtype.limit < 256 else 16)
    alignment = choices.weighted({0: 5, 16: 7, 8: 2, 4: 1, 2: 1, 1: 3})
    batches, splits = choices.weighted({(1, 1): 7, (2, 1): 2, (3, 1): 1, (1, 2): 1})
    tiles_m, tiles_n = choices.weighted({(1, 1): 2, (2, 1): 2, (1, 2): 1, (2, 2): 4, (3, 2): 1, (4, 1): 1, (3, 3): 1})
    most_trips = max(MAX_STEPS // (tiles_m * tiles_n * batches), 1)
    trips = min(choices.pick(1, 0, 2, 3, 3, 4, 5, 6, 7, 9), most_trips)
    if batches > 1 and trips <= 3 and bm * bn <= 64 * 128:
        batches = writer.many(batches, 300 // (tiles_m * tiles_n), chance=0.5)
    m, n, k = (draw_extent(choices, *axis, alignment) for axis in ((bm, tiles_m), (bn, tiles_n), (bk, trips)))
    for name, extent in zip("MNK", (m, n, k)):
        writer.size(name, extent)
    writer.constexprs(BM=bm, BN=bn, BK=bk)
    grid = _program_order(writer, tiles_m, tiles_n, batches * splits, "batch" if batches > 1 else "part")

    accumulator = I32 if dtype == I8 else F32
    stored = accumulator if dtype == I8 or splits > 1 else choices.pick(F32, F16, BF16)
    a = _matrix(writer, "a", dtype, (m, k), batches, alignment)
    b = _matrix(writer, "b", dtype, (k, n), batches, alignment)
    c = _matrix(writer, "c", stored, (m, n), batches, alignment, is_output=True)
    wide = choices.weighted({"{}": 4, "({}).to(tl.int64)": 1})
    writer.line(
        f"rows = {wide.format('tile_m * BM + tl.arange(0, BM)')}",
        f"columns = {wide.format('tile_n * BN + tl.arange(0, BN)')}",
        f"acc = tl.full((BM, BN), {choices.pick(0, 0, 0, 5)}, {accumulator})",
    )
    is_ieee = dtype == F32 and math.prod((bm, bn, bk)) <= 2**15 and choices.chance(0.3)
    extras = ', input_precision="ieee"' if is_ieee else ", out_dtype=tl.int32" if dtype == I8 else ""
    accumulate = accumulation(writer, f"tl.dot(x, y{extras})", accumulator, trips)
    if splits == 1 and choices.chance(0.12):
        _block_pointer_loop(writer, a, b, accumulate)
    else:
        _pointer_loop(writer, a, b, not alignment, splits, accumulate)
    if splits > 1:
        writer.line(f"tl.atomic_add({c.at('rows', 'columns')}, acc, mask=(rows[:, None] < M) & (columns[None, :] < N))")
    else:
        _epilogue(writer, c, n, accumulator, not alignment)
    return grid
