"""The gradients of softmax and the norms, on row-major matrices."""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr


@tilec.jit
def softmax_gradient(
    y: Value, dy: Value, dx: Value, count: Value, width: Value, WHOLE: constexpr, ROWS: constexpr, BLOCK: constexpr
) -> None:
    """Unless a tile holds WHOLE rows, it reads them twice."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    mean = tl.zeros((ROWS, 1), tl.float32)
    for start in () if WHOLE else range(0, width, BLOCK):
        weights, slopes, _, _ = load_pair(y, dy, rows, start, count, width, BLOCK)
        mean += tl.sum(weights * slopes, 1, keep_dims=True)
    for start in (0,) if WHOLE else range(0, width, BLOCK):
        weights, slopes, at, inside = load_pair(y, dy, rows, start, count, width, BLOCK)
        if WHOLE:
            mean = tl.sum(weights * slopes, 1, keep_dims=True)
        tl.store(dx + at, weights * (slopes - mean), inside)


@tilec.jit
def load_pair(x: Value, dy: Value, rows: Value, start: Value, count: Value, width: Value, BLOCK: constexpr) -> Value:
    columns = start + tl.arange(0, BLOCK)[None, :]
    at, inside = rows * width + columns, (rows < count) & (columns < width)
    return tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(dy + at, inside, 0.0).to(tl.float32), at, inside


@tilec.jit
def load_gains(weight: Value, start: Value, width: Value, BLOCK: constexpr) -> Value:
    columns = start + tl.arange(0, BLOCK)[None, :]
    return 1.0 if weight is None else tl.load(weight + columns, columns < width, 0.0).to(tl.float32)


@tilec.jit
def norm_moments(
    x: Value,
    dy: Value,
    weight: Value,
    moments: Value,
    count: Value,
    width: Value,
    CENTERED: constexpr,
    BLOCK: constexpr,
) -> None:
    """For a row that no tile holds: its mean, and the sums that `norm_gradient` would otherwise find itself."""
    row, mean = tl.program_id(0), 0.0
    for start in range(0, width, BLOCK) if CENTERED else ():
        mean += tl.sum(load_pair(x, dy, row, start, count, width, BLOCK)[0]) / width
    squares, products, total = 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        values, slopes, _, inside = load_pair(x, dy, row, start, count, width, BLOCK)
        values, slopes = tl.where(inside, values - mean, 0.0), slopes * load_gains(weight, start, width, BLOCK)
        squares, products = squares + tl.sum(values * values), products + tl.sum(values * slopes)
        total += tl.sum(slopes)
    for index, moment in enumerate((mean, squares, products, total)):
        tl.store(moments + 4 * row + index, moment)


@tilec.jit(do_not_specialize=["count"])
def norm_gradient(
    x: Value, dy: Value, weight: Value, moments: Value, dx: Value, dweight: Value, dbias: Value, eps: Value,
    count: Value, width: Value, CENTERED: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program goes down the rows of one tile of columns, and leaves one row of partial sums for each vector."""
    start, own = tl.program_id(1) * BLOCK, tl.arange(0, ROWS)[:, None]
    gains = load_gains(weight, start, width, BLOCK)
    dgains, dshifts = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for top in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        values, given, at, inside = load_pair(x, dy, top + own, start, count, width, BLOCK)
        slopes = given * gains
        if moments is None:
            if CENTERED:
                values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
            squares, products, total = [
                tl.sum(t, 1, keep_dims=True) for t in (values * values, values * slopes, slopes)
            ]
        else:
            mean, squares, products, total = [
                tl.load(moments + 4 * (top + own) + index, top + own < count) for index in tl.static_range(4)
            ]
            values -= mean
        inverse = tl.where(top + own < count, tl.rsqrt(squares / width + eps), 0.0)
        values *= inverse
        tl.store(
            dx + at,
            (slopes - values * (products * inverse / width) - (total / width if CENTERED else 0)) * inverse,
            inside,
        )
        dgains, dshifts = dgains + given * values, dshifts + given
    columns = start + tl.arange(0, BLOCK)
    for partial, sums in ((dweight, dgains), (dbias, dshifts)):
        if partial is not None:
            tl.store(partial + tl.program_id(0) * width + columns, tl.sum(sums, 0), columns < width)


@tilec.jit
def sum_rows(x: Value, out: Value, count: Value, width: Value, ROWS: constexpr, BLOCK: constexpr) -> None:
    """Each row of programs sums its share of the rows into one row of `out`."""
    columns, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    for top in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        total += tl.load(x + rows * width + columns[None, :], (rows < count) & (columns[None, :] < width), 0.0)
    tl.store(out + tl.program_id(1) * width + columns, tl.sum(total, 0), columns < width)
