"""Address patterns for free-form kernels: strides, masks, offsets and odd indices, always in bounds."""

from dataclasses import dataclass

from tests.fuzz.bounds import any_condition, below
from tests.fuzz.dtypes import BOOL, I32, U32, U64
from tests.fuzz.writer import round_up


@dataclass(frozen=True)
class View:
    terms: list
    mask: str
    size: int
    """Of the smallest buffer that holds every active element."""
    step: int = 0
    """How far it may move on each trip of a loop."""

    def at(self, buffer):
        return " + ".join([buffer, *self.terms])

    @property
    def mask_keyword(self):
        return f", mask={self.mask}" if self.mask else ""


def along(axis, rank):
    """The subscript that lays a row along an axis."""
    return "" if rank == 1 else f"[{', '.join(':' if i == axis else 'None' for i in range(rank))}]"


def _scaled(scope, index, stride):
    wide = ".to(tl.int64)" if scope.choices.chance(0.1) else ""
    return f"{index}{wide}" if stride == 1 else f"{index}{wide} * {scope.writer.number(stride, 's')}"


def _padded(scope, span):
    return scope.choices.pick(span, span, round_up(span, 16), round_up(span, 16) + 16, span + 1, span + 2, span + 4)


def _through_unsigned(writer, index, extent, is_written):
    """An index that changes sign or width on its way, and how many values it spans from 0 up."""
    choices = writer.choices
    back, divisor = choices.pick(64, 64, 16, 1, extent, 5, 0), choices.pick(32, 16, 4, 24)
    dtype = choices.pick(U32, U32, U64)
    span, signed = dtype.limit + 1, f"tl.{dtype.name[1:]}"
    style = choices.pick("to signed", "to signed", "to unsigned", "widened")
    if style == "to signed":
        start = writer.typed(writer.name("u"), -back % span, dtype)
        text, values = f"({start}.to({signed}) + {index})", range(-back, extent - back)
    elif style == "to unsigned":  # All are negative before the cast, so they stay together.
        start = -back - extent
        text, values = f"({index} + {writer.number(start)}).to({dtype})", range(span + start, span - back)
    else:  # They straddle 2**31, and only an unsigned extension keeps them together.
        start, dtype = 2**31 - back, U32
        text = f"({writer.typed(writer.name('u'), start, U32)} + {index}.to(tl.uint32)).to(tl.int64)"
        values = range(start, start + extent)
    operator = "" if is_written else choices.pick("%", "%", "//", "")
    if operator:
        by = writer.typed(writer.name("u"), divisor, dtype) if style == "to unsigned" else writer.number(divisor)
        quotients = [abs(value) // divisor * (1 if value > 0 else -1) for value in values]
        values = quotients if operator == "//" else [value - q * divisor for value, q in zip(values, quotients)]
        text = f"{text} {operator} {by}"
    origin = min(values) // 16 * 16  # Aligned, so that the access may get vectors.
    return f"({text} - {origin}).to(tl.int32)", max(values) - origin + 1


def _axis(scope, shape, axis, is_written):
    """An index along one axis, a condition on it or None, and how many values it takes where that holds."""
    choices, writer, extent = scope.choices, scope.writer, shape[axis]
    index = writer.assign("r", f"tl.arange(0, {extent}){along(axis, len(shape))}")
    styles = {"whole": 12, "masked": 8, "late start": 1, "reversed": 1, "rotated": 1, "bounded": 1, "unsigned": 1.5}
    style = choices.weighted(styles if is_written else styles | {"wrapped": 1, "clamped": 1, "halved": 1})
    if style == "whole":
        return index, None, extent
    if style == "bounded":
        return index, any_condition(writer, index, extent), extent
    if style == "unsigned":
        expression, count = _through_unsigned(writer, index, extent, is_written)
        return writer.assign("r", expression), None, count
    step = choices.pick(1, 4, 16)
    live = extent - choices.integer(0, extent - 1) // step * step
    if style == "masked" and choices.chance(0.2):
        return index, below(writer, index, live), live
    if style == "masked":
        return index, f"({index} < {writer.number(0 if choices.chance(0.02) else live)})", live
    limit = writer.number(live)
    if style == "late start":
        shifted = writer.assign("r", f"{index} - {extent} + {limit}")
        return shifted, f"({shifted} >= 0)", live
    expression, count = {
        "reversed": (f"{extent - 1} - {index}", extent),
        "rotated": (f"({index} + {limit}) % {extent}", extent),
        "wrapped": (f"({index} + pid) % {limit}", live),
        "clamped": (f"tl.minimum({index}, {limit} - 1)", live),
        "halved": (f"{index} // 2", (extent + 1) // 2),
    }[style]
    return writer.assign("r", expression), None, count


def draw_view(scope, shape, is_written, moves=0):
    """A written view gives each program its own elements, each once. `moves` leaves room for that many steps."""
    choices, rank = scope.choices, len(shape)
    conditions, terms, span, first = [], {}, 1, 0
    data = scope.find(lambda value: value.shape == shape and value.dtype == I32) if choices.chance(0.1) else None
    if data and not is_written:
        span = choices.pick(5, 64)
        terms[0] = f"({data} % {span} + {span}) % {span}"
    else:
        order = list(reversed(range(rank)))
        for axis in choices.shuffled(order) if choices.chance(0.3) else order:
            index, condition, count = _axis(scope, shape, axis, is_written)
            stride = _padded(scope, span) if terms else choices.weighted({1: 12, 2: 1, 3: 1})
            if not is_written and choices.chance(0.08):
                stride = choices.pick(0, 0, 1, 16, stride // 2)
            is_backwards = choices.chance(0.06)
            terms[axis] = _scaled(scope, index, -stride if is_backwards else stride)
            first += (count - 1) * stride * is_backwards
            conditions += [condition] if condition else []
            span += (count - 1) * stride
    if choices.chance(0.2) and (flags := scope.find(lambda value: value.dtype == BOOL and value.shape in (shape, ()))):
        conditions.append(str(flags))

    uniform, step = [scope.writer.number(first)] if first else [], _padded(scope, span) if moves else 0
    span += moves * step
    if scope.loops and choices.chance(0.8):
        loop, stride = choices.pick(*reversed(scope.loops)), _padded(scope, span)
        uniform.append(_scaled(scope, loop.index, stride))
        span += (loop.reach - 1) * stride
    if scope.programs > 1 and (is_written or choices.chance(0.7)):
        stride = _padded(scope, span)
        offset = _scaled(scope, "pid", stride)
        uniform.insert(0, f"tl.multiple_of({offset}, {stride & -stride})" if choices.chance(0.1) else offset)
        span += (scope.programs - 1) * stride
    if choices.chance(0.3):
        start = choices.pick(16, 32, 1, 2, 4, 8, 13)
        uniform.insert(0, scope.writer.number(start))
        span += start
    mask = conditions[0].removeprefix("(").removesuffix(")") if len(conditions) == 1 else " & ".join(conditions)
    return View([*uniform, *(terms[axis] for axis in sorted(terms))], mask, span, step)
