"""The GEMMs that epilogues are fused into, and the loads and stores that epilogues are made of.

An epilogue takes a tile of the product and those of its inputs, and gives those of its outputs. A tile's place is its
matrix, rows and columns, and the bounds of those two. A kernel that calls `gdc_wait` is launched with `launch_pdl`.
"""

import tilec
import tilec.language as tl
from tilec.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import find_tile, sum_products
from tilec.ops.kernels.leading_axes import offset_of

_RUN = 8
"""Neighbours along K that one thread loads, and so can add up alone."""


@tilec.jit
def multiply(
    a: Value, b: Value, a_scales: Value, b_scales: Value, spans: Value, inputs: Value, outputs: Value,
    a_strides: Value, b_strides: Value, a_scale_strides: Value, b_scale_strides: Value,
    input_strides: Value, output_strides: Value, M: Value, N: Value, K: Value, down: Value, splits: Value, depth: Value,
    one: Value, epilogue: constexpr, GROUPING: constexpr, BATCHED: constexpr, A_BLOCK: constexpr, B_BLOCK: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr, PIECE: constexpr, AHEAD: constexpr,
) -> None:  # fmt: skip
    """A program sums `depth` of K for one tile. B's strides, like A's, are for its matrix, its outer axis and K.

    `spans` is from `find_spans`. `one` is None, or 1.0 to keep each step's product out of the tensor cores' sum.
    The epilogue takes `PIECE` columns at a time, to fit in registers, and reads its inputs `AHEAD` pieces early.
    """
    gdc_wait()
    matrix, tile_row, tile_column = find_tile(down, tl.cdiv(N, BN), BATCHED)
    batch, first = matrix // splits, matrix % splits * depth
    top, left = tile_row * BM, tile_column * BN
    if GROUPING == "rows":
        group, top, M = load_span(spans, tile_row)
        batch, depth = tl.maximum(group, 0), tl.where(group < 0, 0, depth)
    if GROUPING == "depth":
        _, first, K = load_span(spans, batch)
        depth = K - first
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    a += batch * a_strides[0] + rows * a_strides[1]
    b += batch * b_strides[0] + columns * b_strides[1]
    places = [(matrix, rows, left + at + tl.arange(0, PIECE)[None, :], M, N) for at in range(0, BN, PIECE)]
    pieces = [read_all(inputs, input_strides, place) for place in places[:AHEAD]]
    of_a, of_b = (a_scales, a_scale_strides, batch, top, rows, M), (b_scales, b_scale_strides, batch, left, columns, N)
    total = sum_products(
        a, b, a_strides[2], b_strides[2], rows < M, columns < N, first, tl.cdiv(depth, BK), 1, K, BK,
        step_scales if A_BLOCK or one is not None else None, (of_a, of_b, one, A_BLOCK, B_BLOCK),
    )  # fmt: skip
    gdc_launch_dependents()  # Any sooner, the next kernel's blocks would crowd onto the idle multiprocessors.
    if a_scales is not None and not A_BLOCK:
        total = total * load_scales(*of_a, 0, 1) * load_scales(*of_b, 0, 1)
    gathered = []  # type: ignore[var-annotated]
    for at in tl.static_range(len(places)):
        if at + AHEAD < len(places):
            pieces = [*pieces, read_all(inputs, input_strides, places[at + AHEAD])]
        values = epilogue(total[:, at * PIECE : (at + 1) * PIECE], pieces[at])
        write_all(outputs[:-1], output_strides, places[at], values[:-1])
        # Only a whole tile is stored by TMA, and there are registers to gather one.
        gathered = [*gathered, values[-1].to(outputs[-1].dtype.element_ty)]
    write_all(outputs[-1:], output_strides, (matrix, rows, columns, M, N), (join_columns(gathered),))


@tilec.jit
def multiply_vectors(
    a: Value, b: Value, a_scales: Value, b_scales: Value, inputs: Value, outputs: Value,
    a_strides: Value, b_strides: Value, a_scale_strides: Value, b_scale_strides: Value,
    input_strides: Value, output_strides: Value, M: Value, N: Value, K: Value,
    epilogue: constexpr, BATCHED: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """For at most `BM` rows, so few that reading B is all the work. Without tensor cores, narrow tiles fill the GPU.

    Threads lie along K. Each keeps a sum of its own for each element of the tile, and they meet only at the end.
    """
    matrix = tl.program_id(0) // tl.cdiv(N, BN) if BATCHED else 0
    left = (tl.program_id(0) - matrix * tl.cdiv(N, BN)) * BN
    rows, columns = tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    a += matrix * a_strides[0] + rows[:, :, None] * a_strides[1]
    b += matrix * b_strides[0] + columns[:, :, None] * b_strides[1]
    place = matrix, rows, columns, M, N
    gdc_wait()
    gdc_launch_dependents()
    of_epilogue = read_all(inputs, input_strides, place)
    sums = tl.zeros((BM, BN, BK // _RUN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        ks = step * BK + tl.arange(0, BK)[None, None, :]
        a_tile = tl.load(a + ks * a_strides[2], (rows[:, :, None] < M) & (ks < K), 0.0).to(tl.float32)
        inside = (columns[:, :, None] < N) & (ks < K)
        b_tile = tl.load(b + ks * b_strides[2], inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        sums += tl.sum(tl.reshape(a_tile * b_tile, (BM, BN, BK // _RUN, _RUN)), 3)
    total = tl.sum(sums, 2)
    if a_scales is not None:
        total *= load_scales(a_scales, a_scale_strides, matrix, 0, rows, M, 0, 1)
        total *= load_scales(b_scales, b_scale_strides, matrix, 0, columns, N, 0, 1)
    write_all(outputs, output_strides, place, epilogue(total, of_epilogue))


@tilec.jit
def finish(
    partial: Value, inputs: Value, outputs: Value, input_strides: Value, output_strides: Value, M: Value, N: Value,
    epilogue: constexpr, SPLITS: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Adds the sums of a split K in a fixed order, and applies the epilogue."""
    gdc_wait()
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    rows, columns = tile // across * BM + tl.arange(0, BM)[:, None], tile % across * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for split in tl.static_range(SPLITS):
        at = ((batch * SPLITS + split) * M + rows) * N + columns
        total += tl.load(partial + at, (rows < M) & (columns < N), 0.0).to(tl.float32)
    place = batch, rows, columns, M, N
    write_all(outputs, output_strides, place, epilogue(total, read_all(inputs, input_strides, place)))


@tilec.jit
def unchanged(total: Value, inputs: Value) -> Value:
    return (total,)


@tilec.jit
def find_spans(
    offsets: Value, spans: Value, stride: Value, groups: Value, extent: Value, GROUPS: constexpr, TILE: constexpr
) -> None:
    """Writes a group, a start and an end for each tile of rows, or for each group if `TILE` is 0.

    Rows past the last group get the group -1, as do spare tiles: their product is undefined, but an epilogue that masks
    it is not. Whatever the offsets hold, every span lies within `extent`.
    """
    group = tl.arange(0, GROUPS)
    ends = tl.load(offsets + group * stride, group < groups, 0)
    ends = tl.where(group == groups, extent, ends)
    starts = tl.load(offsets + (group - 1) * stride, (group > 0) & (group <= groups), 0)
    starts = tl.minimum(tl.maximum(starts, 0), extent)
    ends = tl.maximum(tl.minimum(ends, extent), starts)
    span = tl.program_id(0)
    if TILE:
        tiles = tl.cdiv(ends - starts, TILE)
        within = span - (tl.cumsum(tiles, 0) - tiles)
        is_mine, starts = (within >= 0) & (within < tiles), starts + within * TILE
    else:
        is_mine = group == span
    tl.store(spans + span * 3, tl.max(tl.where(is_mine & (group < groups), group, -1), 0))
    tl.store(spans + span * 3 + 1, tl.sum(tl.where(is_mine, starts, 0), 0))
    tl.store(spans + span * 3 + 2, tl.sum(tl.where(is_mine, ends, 0), 0))


@tilec.jit
def load_span(spans: Value, span: Value) -> Value:
    return tl.load(spans + span * 3), tl.load(spans + span * 3 + 1), tl.load(spans + span * 3 + 2)


@tilec.jit
def step_scales(step: Value, of_a: Value, of_b: Value, one: Value, A_BLOCK: constexpr, B_BLOCK: constexpr) -> Value:
    return (load_scales(*of_a, step, A_BLOCK), load_scales(*of_b, step, B_BLOCK)) if A_BLOCK else (one, 1)


@tilec.jit
def load_scales(
    scales: Value, strides: Value, batch: Value, first: Value, indices: Value, end: Value, step: Value, BLOCK: constexpr
) -> Value:
    """Of a tile's rows or columns, which start at `first`. A tile never crosses from one block into the next."""
    scales += batch * strides[0] + step * strides[2]
    if strides[1] is None:
        return tl.load(scales)
    if BLOCK > 1:
        return tl.load(scales + first // BLOCK * strides[1])
    return tl.load(scales + indices * strides[1], indices < end, 0.0)


@tilec.jit
def join_columns(pieces: Value) -> Value:
    tile = pieces[0]
    for piece in pieces[1:]:
        tile = tl.cat(tile, piece, dim=1)
    return tile


@tilec.jit
def read_all(tensors: Value, strides: Value, place: Value) -> Value:
    return [read(tensor, its_strides, place) for tensor, its_strides in zip(tensors, strides)]


@tilec.jit
def read(tensor: Value, strides: Value, place: Value) -> Value:
    """Each of three strides is as `offset_of` takes it, or is None: the result then has no such axis."""
    matrix, rows, columns, M, N = place
    inside = True
    if strides[0] is not None:
        tensor += offset_of(matrix, *strides[0])
    if strides[1] is not None:
        tensor, inside = tensor + offset_of(rows, *strides[1]), rows < M
    if strides[2] is not None:
        tensor, inside = tensor + offset_of(columns, *strides[2]), inside & (columns < N)
    return tl.load(tensor, inside, 0)


@tilec.jit
def write_all(tensors: Value, strides: Value, place: Value, values: Value) -> None:
    matrix, rows, columns, M, N = place
    for tensor, value in zip(tensors, values):
        at = tensor + matrix * strides[0] + rows * strides[1] + columns * strides[2]
        tl.store(at, value, (rows < M) & (columns < N))
