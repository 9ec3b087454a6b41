"""The statements of a free-form kernel that compute: each takes a scope and adds values to it."""

import math

from tests.fuzz.dtypes import BOOL, DOT_OPERANDS, EVERY_DTYPE, F32, I8, I32
from tests.fuzz.scope import SMALL, broadcast_shape
from tests.fuzz.views import along

LATEST = "def latest_nonzero(earlier, later):\n    return tl.where(later != 0, later, earlier)"
EXTREMES = "def extremes(low, high, other_low, other_high):\n    return tl.minimum(low, other_low), tl.maximum(high, other_high)"  # fmt: skip  # noqa: E501
APPROXIMATE = (
    "tl.exp({})", "tl.exp2({})", "tl.log({} + 1)", "tl.log2({} + 1)", "tl.sqrt({} + 1)", "tl.rsqrt({} + 1)",
    "tl.sigmoid({})", "tl.sin({})", "tl.cos({})", "tl.erf({})", "3 / ({} + 1)",
)  # fmt: skip
APPROXIMATION_ERROR = 2e-6
"""PTX promises 2**-20 or better for its approximate instructions on arguments of magnitude below 1."""


def _kept(expression, dtype):
    """Triton widens the results of some functions."""
    return expression if dtype in (F32, I32) else f"{expression}.to({dtype})"


def _axis(scope, value):
    return scope.choices.pick(*reversed(range(len(value.shape))))


def _changed(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def load(scope):
    scope.load(scope.draw_shape())


def count(scope):
    """A tile that holds its own indices, so that a misplaced element shows."""
    shape, start = scope.draw_shape(scope.choices.pick(1, 2, 3)), scope.choices.pick(0, 5)
    size = math.prod(shape)
    row = f"tl.arange({start}, {start + size})"
    scope.define(row if len(shape) == 1 else f"tl.reshape({row}, {shape})", I32, shape, start + size)


def arithmetic(scope):
    a = scope.numeric(scope.tile())
    dtype = a.dtype
    b = scope.partner(a, dtype)
    forms = ["{} + {}", "{} - {}", "{} * {}", "tl.maximum({}, {})", "tl.minimum({}, {})", "{0} * {1} + {0}"]
    if dtype.is_integer:
        forms += ["{} & {}", "{} | {}", "{} ^ {}", "{} // ({} % 4 + 4)", "{} % ({} % 4 + 4)"]
        forms += ["{} << ({} & 3)", "{} >> ({} & 3)"]
    form = scope.choices.pick(*forms)

    def bound():
        if "*" in form:
            return a.bound * b.bound + a.bound
        return 8 * max(a.bound, b.bound) if set(form) & set("<|^&") else a.bound + b.bound

    if bound() > dtype.limit and not dtype.is_integer:
        a, b = scope.tame(a), scope.tame(b)
    expression = _kept(form.format(a, b), dtype) if form.startswith("tl.") else form.format(a, b)
    scope.define(expression, dtype, broadcast_shape(a.shape, b.shape), dtype.wrapped(bound(), "-" in form))


def unary(scope):
    value = scope.numeric(scope.tile())
    value = value if value.dtype.is_integer else scope.tame(value, value.dtype.limit // 4)
    forms = ["{} * 3 + 1", "2 - {}", "-{}", "tl.abs({})", "~{}" if value.dtype.is_integer else "{} % 4"]
    form = scope.choices.pick(*forms)
    bound = value.dtype.wrapped(3 * value.bound + 1, may_be_negative=True)
    scope.define(f"({form.format(value)}).to({value.dtype})", value.dtype, value.shape, bound)


def select(scope):
    a = scope.numeric(scope.tile())
    b = scope.partner(a, a.dtype)
    shape = broadcast_shape(a.shape, b.shape)
    flags = scope.define(f"{a} {scope.choices.pick('<', '<=', '>', '>=', '==', '!=')} {b}", BOOL, shape, 1)
    if scope.choices.chance(0.3):
        other = scope.shaped(shape, BOOL)
        flags = scope.define(f"{flags} {scope.choices.pick('&', '|', '^')} ~{other}", BOOL, shape, 1)
    if scope.choices.chance(0.7):
        scope.define(f"tl.where({flags}, {a}, {scope.choices.pick(b, 3)})", a.dtype, shape, max(a.bound, b.bound, 3))


def cast(scope):
    scope.cast(scope.tile(), scope.choices.weighted(EVERY_DTYPE))


def _summable(scope, value, count):
    if not value.dtype.is_integer and count * SMALL > value.dtype.limit:
        value = scope.cast(value, F32)
    return value if value.dtype.is_integer else scope.tame(value, value.dtype.limit // count)


def reduce(scope):
    choices, value = scope.choices, scope.numeric(scope.tile())
    axis, keeps = _axis(scope, value), choices.chance(0.3)
    kind = choices.weighted({"sum": 6, "max": 3, "min": 1, "argmax": 1, "argmin": 1, "all axes": 2, "pair": 1})
    shape = _changed(value.shape, axis, *[1] * keeps)
    keywords = f"axis={axis}" + (", keep_dims=True" if keeps else "")
    if kind in ("sum", "all axes"):
        count = value.shape[axis] if kind == "sum" else math.prod(value.shape)
        value = _summable(scope, value, count)
        call = f"tl.sum({value}, {keywords})" if kind == "sum" else f"tl.sum({value})"
        scope.define(_kept(call, value.dtype), value.dtype, shape if kind == "sum" else (), value.bound * count)
    elif kind == "pair":
        scope.writer.helpers["extremes"] = EXTREMES
        first, second = scope.cast(value, I32), scope.shaped(value.shape, F32)
        low, high = scope.writer.name("v"), scope.writer.name("v")
        scope.writer.line(f"{low}, {high} = tl.reduce(({first}, {second}), combine_fn=extremes, {keywords})")
        scope.add(low, I32, shape, first.bound)
        scope.add(high, F32, shape, second.bound)
    elif kind.startswith("arg"):
        scope.define(f"tl.{kind}({value}, {keywords})", I32, shape, value.shape[axis])
    else:
        scope.define(_kept(f"tl.{kind}({value}, {keywords})", value.dtype), value.dtype, shape, value.bound)


def scan(scope):
    value = scope.numeric(scope.tile())
    axis, reverse = _axis(scope, value), ", reverse=True" if scope.choices.chance(0.3) else ""
    if scope.choices.chance(0.3):
        scope.writer.helpers["latest_nonzero"] = LATEST
        call = f"tl.associative_scan({value}, {axis}, latest_nonzero{reverse})"
        scope.define(call, value.dtype, value.shape, value.bound)
    else:
        value = _summable(scope, value, value.shape[axis])
        call = _kept(f"tl.cumsum({value}, {axis}{reverse})", value.dtype)
        scope.define(call, value.dtype, value.shape, value.bound * value.shape[axis])


def permute(scope):
    value = scope.tile(scope.choices.pick(2, 2, 3))
    order = (1, 0) if len(value.shape) == 2 else tuple(scope.choices.shuffled((2, 1, 0)))
    expression = f"{value}.T" if order == (1, 0) else f"tl.permute({value}, {order})"
    scope.define(expression, value.dtype, [value.shape[axis] for axis in order], value.bound)


def draw_factors(choices, size):
    """A shape of rank 1 to 3 with that many elements."""
    shape = [size]
    for _ in range(choices.integer(0, 2)):
        factor = choices.pick(*(n for n in range(1, shape[0] + 1) if shape[0] % n == 0))
        shape[:1] = shape[0] // factor, factor
    return tuple(shape)


def reshape(scope):
    value = scope.tile()
    shape = draw_factors(scope.choices, math.prod(value.shape))
    scope.define(f"tl.reshape({value}, {shape})", value.dtype, shape, value.bound)


def subscript(scope):
    choices, value = scope.choices, scope.tile()
    axis = _axis(scope, value)
    extent = value.shape[axis]
    start = choices.pick(0, extent // 2, choices.integer(0, extent - 1))
    stop, step = choices.pick(extent, max(extent // 2, start + 1), start + 1), choices.weighted({1: 4, 2: 1, 3: 1})
    text, extents = choices.weighted(
        {
            (f"{start}:{stop}" + (f":{step}" if step > 1 else ""), (len(range(start, stop, step)),)): 6,
            ("::-1", (extent,)): 1,
            (str(start), ()): 1,
            (f"(pid + {start}) % {extent}", ()): 1,
        }
    )
    scope.define(f"{value}[{':, ' * axis}{text}]", value.dtype, _changed(value.shape, axis, *extents), value.bound)


def broadcast(scope):
    value = scope.tile(scope.choices.pick(1, 2))
    axis = scope.choices.integer(0, len(value.shape))
    shape = (*value.shape[:axis], 1, *value.shape[axis:])
    expanded = f"{value}{along(1 - axis, 2)}" if len(shape) == 2 else f"tl.expand_dims({value}, {axis})"
    extent = scope.choices.pick(1, 2, 5, 16, 64)
    if 1 < extent <= scope.max_elements // math.prod(shape):
        shape = _changed(shape, axis, extent)
        expanded = f"tl.broadcast_to({expanded}, {shape})"
    scope.define(expanded, value.dtype, shape, value.bound)


def join(scope):
    a = scope.tile(scope.choices.pick(1, 2))
    if a.shape[-1] == 2 and len(a.shape) == 2:
        names = scope.writer.name("v"), scope.writer.name("v")
        scope.writer.line(f"{', '.join(names)} = tl.split({a})")
        for name in names:
            scope.add(name, a.dtype, a.shape[:-1], a.bound)
    elif 2 * math.prod(a.shape) <= scope.max_elements:
        b = scope.shaped(a.shape, a.dtype)
        name, shape = scope.choices.pick(("join", (*a.shape, 2)), ("interleave", (*a.shape[:-1], 2 * a.shape[-1])))
        scope.define(f"tl.{name}({a}, {b})", a.dtype, shape, max(a.bound, b.bound))


def gather(scope):
    source = scope.tile()
    axis = _axis(scope, source)
    extent = source.shape[axis]
    index = scope.shaped(_changed(source.shape, axis, scope.choices.pick(extent, (extent + 1) // 2)), I32)
    inside = f"({index} * 5 % {extent} + {extent}) % {extent}"
    scope.define(f"tl.gather({source}, {inside}, {axis})", source.dtype, index.shape, source.bound)


def dot(scope):
    """With `a` from an earlier value this is a chained dot."""
    choices = scope.choices
    dtype = choices.weighted(DOT_OPERANDS)
    is_ieee = dtype == F32 and choices.chance(0.4)
    limit = 16 if is_ieee else 128
    extents = [n for n in (16, 32, 64, 16, 32, 64, 64, 128, 8, 24, 56, 96, 5, 1) if n <= limit]
    a = scope.find(lambda value: len(value.shape) > 1 and max(value.shape) <= limit) if choices.chance(0.6) else None
    if a:
        a = scope.cast(scope.tame(a), dtype)
    elif choices.chance(0.1):
        a = scope.load((choices.pick(2, 3, 4), choices.pick(16, 8), choices.pick(16, 32)), dtype, 3)
    else:
        rows = 64 if scope.writer.num_warps >= 4 and choices.chance(0.4) and not is_ieee else choices.pick(*extents)
        a = scope.load((rows, min(choices.pick(*extents), 2 * scope.max_elements // rows)), dtype, 3)
    *batch, m, k = a.shape
    n = min(choices.pick(*extents), max(2 * scope.max_elements // (math.prod(batch) * max(m, k)), 1))
    if not batch and choices.chance(0.3):
        b = scope.load((n, k), dtype, 3)
        b = scope.define(f"{b}.T", dtype, (k, n), b.bound)
    else:
        b = scope.tame(scope.shaped((*batch, k, n), dtype))
    result, shape = I32 if dtype == I8 else F32, (*batch, m, n)
    total = scope.tame(scope.shaped(shape, result), 1000) if choices.chance(0.3) else None
    extras = (f", {total}" if total else "") + (', input_precision="ieee"' if is_ieee else "")
    extras += ", out_dtype=tl.int32" if dtype == I8 else ""
    scope.define(f"tl.dot({a}, {b}{extras})", result, shape, k * a.bound * b.bound + (total.bound if total else 0))


def approximate(scope):
    """Its result goes straight to memory, so that the error reaches nothing else."""
    value = scope.tame(scope.cast(scope.tile(), F32))
    expression = scope.choices.pick(*APPROXIMATE).format(f"{value} * 0.125")
    scope.store(value, expression, rtol=APPROXIMATION_ERROR, atol=APPROXIMATION_ERROR)


EXPRESSIONS = {
    load: 4, arithmetic: 12, unary: 2, select: 4, cast: 3, count: 2, reduce: 9, scan: 3, permute: 4, reshape: 4,
    subscript: 4, broadcast: 4, join: 2, gather: 1, dot: 8, approximate: 2,
}  # fmt: skip
