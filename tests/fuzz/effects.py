"""The statements of a free-form kernel that write memory. No result depends on the order of programs or threads."""

import math

from tests.fuzz.dtypes import F16, F32, I32, I64, U32
from tests.fuzz.expressions import draw_factors
from tests.fuzz.harness import Alias
from tests.fuzz.overlaps import overlapping_updates
from tests.fuzz.scope import SMALL
from tests.fuzz.views import along, draw_view


def store(scope):
    scope.store(scope.tile())


def _dense(scope, shape):
    """Offsets that cover 0 up to the size once, with the axes in some order."""
    terms, stride = [], 1
    for axis in scope.choices.shuffled(range(len(shape))[::-1]):
        row = f"tl.arange(0, {shape[axis]}){along(axis, len(shape))}"
        terms.append(row if stride == 1 else f"{row} * {stride}")
        stride *= shape[axis]
    offsets = " + ".join(reversed(terms))
    return scope.writer.assign("r", f"{stride - 1} - ({offsets})" if scope.choices.chance(0.3) else offsets)


def round_trip(scope):
    """A store and a load that meet in memory on different threads, maybe through two arguments or across trips."""
    choices, writer, value = scope.choices, scope.writer, scope.tame(scope.tile())
    size, shift = math.prod(value.shape), choices.pick(0, 0, 1, 16)
    region = size + shift
    written = read = writer.output(writer.name("scratch"), value.dtype, scope.programs * region)
    if choices.chance(0.4):
        read = writer.argument(writer.name("alias"), Alias(written, shift))
    elif shift:
        read = f"{written} + {shift}"
    shape = draw_factors(choices, size)
    storing = f"tl.store({written} + pid * {region} + {_dense(scope, value.shape)}, {value})"
    loading = f"tl.load({read} + pid * {region} + {_dense(scope, shape)})"
    loads_first = choices.chance(0.4)
    if not loads_first:
        writer.line(storing)
    scope.define(loading, value.dtype, shape, min(SMALL, value.dtype.limit))
    if loads_first:
        writer.line(storing)


def _operand(scope, dtype):
    value = scope.find(lambda value: True) if scope.choices.chance(0.3) else None
    return scope.tame(scope.cast(value or scope.tile(), dtype))


def _semantics(choices):
    sem = choices.pick(None, "relaxed", "relaxed", "acquire", "release", "acq_rel")
    return f", sem={sem!r}" if sem else ""


def shared_atomic(scope):
    """All programs update the same few cells, and none looks at what was there."""
    choices, writer = scope.choices, scope.writer
    dtype = choices.pick(I32, F32, I64, U32)
    kind = choices.pick("add", "add", "max", "min", *(("and", "or", "xor") if dtype.is_integer else ()))
    value = _operand(scope, dtype)
    size = math.prod(value.shape)
    cells = choices.pick(size, size, min(size, 16), (size + 2) // 3)
    address = writer.output(writer.name("cells"), dtype, cells)
    if value.shape:
        address += f" + {_dense(scope, value.shape)}" + (f" % {cells}" if cells < size else "")
    mask = f", mask={value} > 1" if choices.chance(0.3) else ""
    writer.line(f"tl.atomic_{kind}({address}, {value}{mask}{_semantics(choices)})")


def private_atomic(scope):
    """Each cell has one writer, so the old value is defined."""
    choices, writer = scope.choices, scope.writer
    dtype = choices.pick(I32, F32, I64, F16)
    kind = "add" if dtype == F16 else choices.pick("add", "max", "xchg", *(["cas"] if dtype.is_integer else []))
    value = _operand(scope, dtype)
    if kind == "cas":
        size, expected = math.prod(value.shape), scope.tame(scope.shaped(value.shape, dtype))
        address = f"{writer.output(writer.name('cells'), dtype, scope.programs * size)} + pid * {size}"
        call = f"({address}{f' + {_dense(scope, value.shape)}' if value.shape else ''}, {expected}, {value}"
    else:
        view = draw_view(scope, value.shape, is_written=True)
        call = f"({view.at(writer.output(writer.name('cells'), dtype, view.size))}, {value}{view.mask_keyword}"
    scope.define(f"tl.atomic_{kind}{call}{_semantics(choices)})", dtype, value.shape, SMALL * (scope.trips + 1))


EFFECTS = {store: 2, round_trip: 4, shared_atomic: 3, private_atomic: 2, overlapping_updates: 5}
