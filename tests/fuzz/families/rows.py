"""Row-wise normalisation: a row in one tile or in chunks, one row to a program or several."""

from tests.fuzz.dtypes import BF16, F16, F32

LENGTHS = {1: 1, 20: 2, 64: 2, 96: 2, 200: 2, 512: 3, 931: 3, 1024: 4, 2504: 2, 4096: 2, 5003: 1, 32768: 1, 70000: 0.3}
SUMMATION_ERROR = 2e-5
"""Covers an f32 sum of one of these rows in any order, and the approximate exp, rsqrt and division."""

# The statistics of each kind, as (name, reduction, term, what a masked lane adds), and then its result.
KINDS = {
    "centre": ([("peak", "max", "v", -99), ("total", "sum", "v", 0)], "v - peak + total"),
    "softmax": ([("peak", "max", "v", -99), ("total", "sum", "tl.exp(v - peak)", 0)], "tl.exp(v - peak) / total"),
    "rms": ([("energy", "sum", "v * v", 0)], "v * tl.rsqrt(energy / n + 1e-5)"),
    "layer": (
        [("total", "sum", "v", 0), ("energy", "sum", "(v - total / n) * (v - total / n)", 0)],
        "(v - total / n) / tl.sqrt(energy / n + 1e-5)",
    ),
}


def rows(writer):
    choices = writer.choices
    kind, dtype, n = choices.pick(*KINDS), choices.pick(F32, F16, BF16), choices.weighted(LENGTHS)
    statistics, result = KINDS[kind]
    is_chunked = 64 < n <= 5003 and choices.chance(0.3)
    block = choices.pick(1 << (n - 1).bit_length(), n)
    block = max(1 << (n // choices.pick(2, 5)).bit_length() - 1, 16) if is_chunked else block
    height = choices.pick(1, 1, 2, 8) if block <= 512 else 1
    writer.num_warps = choices.pick(4, 1, 2, 8) if block * height <= 2048 else choices.pick(8, 16)
    programs = choices.integer(1, 3 if n < 10_000 else 2)
    if block * height <= 512 and not is_chunked:  # Many of these small blocks fit a multiprocessor.
        programs = writer.many(programs + 2, 4500 // writer.num_warps * min(writer.num_warps, 2), chance=0.3)
    count, pitch = programs * height - choices.integer(0, height - 1), n + choices.pick(0, 0, 16, 3)

    # In a layer norm the subtraction cancels, so its error is absolute; results and weights are at most about 7.
    tolerance = {"rtol": dtype.epsilon + SUMMATION_ERROR, "atol": 7 * SUMMATION_ERROR if kind == "layer" else 2**-24}
    writer.input("x", dtype, (count - 1) * pitch + n)
    writer.output("out", dtype, count * pitch, **({} if kind == "centre" else tolerance))
    writer.size("n", n)
    writer.size("pitch", pitch)
    writer.constexprs(BLOCK=block)
    first = f"tl.program_id(0){choices.pick('', '.to(tl.int64)')}"
    if height > 1:
        writer.line(f"row = {first} * {height} + tl.arange(0, {height})[:, None]")
        lane, inside = "tl.arange(0, BLOCK)[None, :]", f"(j < n) & (row < {writer.size('count', count)})"
        axis = "axis=1, keep_dims=True"
    else:
        writer.line(f"row = {first}")
        lane, inside, axis = "tl.arange(0, BLOCK)", "j < n", "axis=0"
    if choices.chance(0.5) and kind != "centre":
        result = f"{result} * tl.load({writer.input('weight', dtype, n)} + j, mask=j < n)"
    load = f"v = tl.load(x + row * pitch + j, mask={inside}, other={choices.pick(0.0, 2.0)}).to(tl.float32)"
    store = f"tl.store(out + row * pitch + j, {result}, mask={inside})"

    if not is_chunked:
        writer.line(f"j = {lane}", load)
        for name, reduction, term, neutral in statistics:
            writer.line(f"{name} = tl.{reduction}(tl.where(j < n, {term}, {neutral}), {axis})")
        writer.line(store)
        return (programs,)
    for name, reduction, term, neutral in statistics:
        writer.line(
            f"{name}_lanes = tl.full(({f'{height}, BLOCK' if height > 1 else 'BLOCK,'}), {neutral}, tl.float32)"
        )
        with writer.block("for start in range(0, n, BLOCK)"):
            merge = "{}_lanes + {}" if reduction == "sum" else "tl.maximum({}_lanes, {})"
            writer.line(f"j = start + {lane}", load)
            writer.line(f"{name}_lanes = {merge.format(name, f'tl.where(j < n, {term}, {neutral})')}")
        writer.line(f"{name} = tl.{reduction}({name}_lanes, {axis})")
    with writer.block("for start in range(0, n, BLOCK)"):
        writer.line(f"j = start + {lane}", load, store)
    return (programs,)
