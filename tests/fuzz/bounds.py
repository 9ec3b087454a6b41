"""Masks and loops whose bounds are extreme, negative, wide or unsigned. None of their own arithmetic overflows."""

from contextlib import contextmanager

from tests.fuzz.dtypes import I32, I64, U32, U64

MARGIN = 2**14
"""No index that these functions are given reaches this."""
FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def _ends(dtype):
    return 0 if dtype.kind == "unsigned" else -dtype.limit - 1, dtype.limit


def _bound(writer, number, dtype):
    """A number that compares and adds as this type does."""
    if dtype == I32:
        return writer.size(writer.name("n"), number)
    return writer.typed(writer.name("n"), number, dtype)


def _cast(index, dtype):
    return index if dtype == I32 else f"{index}.to({dtype})"


def _compared(choices, left, operator, right):
    return f"({right} {FLIPPED[operator]} {left})" if choices.chance(0.2) else f"({left} {operator} {right})"


def _shift(choices, dtype):
    """It can be added to any index, and to any bound from -1 up."""
    low, high = _ends(dtype)
    shifts = [64, high - MARGIN, low + 1] + [-64] * (low < 0)
    shifts += [2**31 - 16, 2**32 - 16] if dtype.limit > 2**32 else [2**31 - 16] * (dtype == U32)
    return choices.pick(*shifts)


def below(writer, index, count):
    """An unusual way to write `index < count`, for an index that is not negative."""
    choices = writer.choices
    dtype = choices.weighted({I32: 6, I64: 3, U32: 2, U64: 1})
    index, operator = _cast(index, dtype), choices.pick("<", "<=")
    bound = count - (operator == "<=")
    is_signed = dtype.kind == "signed"
    style = choices.weighted({"shifted": 3, "plain": 2 * (is_signed or bound >= 0), "difference": is_signed})
    if style == "difference":
        return _compared(choices, f"{index} - {_bound(writer, bound, dtype)}", operator, 0)
    if style == "shifted":
        shift = _shift(choices, dtype)
        index, bound = f"{index} + {_bound(writer, shift, dtype)}", bound + shift
    return _compared(choices, index, operator, _bound(writer, bound, dtype))


def any_condition(writer, index, count):
    """A bound on an index below about `count`. Most let all of it through, some a part, and some none."""
    choices = writer.choices
    kind = choices.weighted({"all": 6, "part": 3, "none": 1})
    is_upper = choices.chance(0.75)
    if kind == "part" and is_upper:
        return below(writer, index, choices.integer(0, count))
    dtype = choices.weighted({I32: 6, I64: 3, U32: 1, U64: 1})
    (low, high), operator = _ends(dtype), choices.pick("<", "<=") if is_upper else choices.pick(">=", ">")
    if kind == "part":
        bound = choices.integer(0, count)
    elif (kind == "all") == is_upper:
        past_int32 = [2**31, 2**32 - 1] * (high >= 2**31) + [2**32, 2**32 + 3] * (high > 2**32)
        bound = choices.pick(high, high, high - 1, high - 15, high - count, *past_int32)
    else:
        past_int32 = [-(2**31) - 1, -(2**32), 3 - 2**32] * (dtype == I64)
        bound = choices.pick(low, low, low + 1, low + count, -1 if low else 0, *past_int32)
    index = _cast(index, dtype)
    if dtype.kind == "signed" and choices.chance(0.3):  # The distance from here to the bound may fit no int32.
        index = f"{index} + {_bound(writer, choices.pick(-64, 64, low, high - MARGIN), dtype)}"
    return _compared(choices, index, operator, _bound(writer, bound, dtype))


def far_range(writer, trips):
    """A loop's `range` of that many trips, and how to get the number of a trip from its variable."""
    choices = writer.choices
    dtype = choices.weighted({I32: 6, I64: 3, U32: 1})
    low, high = _ends(dtype)
    wide = (high - low if dtype != I64 else 2**40) // (trips + 1)
    step = choices.weighted({1: 4, 3: 1, 16: 1, min(wide, high): 2})
    length = trips * step  # The variable takes one step past the last trip, and that too fits its type.
    first = choices.pick(high - length, low, max(-(length // 2) - 1, low), min(2**31 - 2, high - length))
    end = first + length - (choices.integer(0, min(step, 16) - 1) if trips else 0)
    if not trips:
        first, end = choices.pick((first, end), (high, low), (5, low), (high, 0))
    if dtype.kind == "signed" and choices.chance(0.3):
        first, end, step = ~first, ~end, -step
    start, stop = (_bound(writer, number, dtype) for number in (first, end))
    stride = writer.number(step) if dtype == I32 and abs(step) < 2**31 else _bound(writer, step, dtype)
    if abs(step) < MARGIN:
        return f"range({start}, {stop}, {stride})", f"(({{}} - {start}) // {stride}).to(tl.int32)"
    return f"range({start}, {stop}, {stride})", f"(({{}}.to(tl.int64) - {start}) // {step}).to(tl.int32)"


@contextmanager
def counting(writer, index, trips):
    """A loop in which `index` counts from 0 up to `trips`."""
    if not writer.choices.chance(0.25):
        with writer.block(f"for {index} in range({writer.size(writer.name('n'), trips)})"):
            yield
        return
    header, trip = far_range(writer, trips)
    with writer.block(f"for {index}_far in {header}"):
        writer.line(f"{index} = {trip.format(f'{index}_far')}")
        yield
