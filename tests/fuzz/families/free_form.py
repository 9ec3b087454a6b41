"""Any statements in any order, inside loops and branches."""

import math

from tests.fuzz.bounds import far_range
from tests.fuzz.dtypes import ARITHMETIC, F32, I32
from tests.fuzz.effects import EFFECTS
from tests.fuzz.expressions import EXPRESSIONS
from tests.fuzz.scope import SMALL, Loop, Scope, tamed
from tests.fuzz.views import draw_view

MAX_DEPTH = 3
MAX_TRIPS = 12


def free_form(writer):
    choices = writer.choices
    writer.num_warps = choices.weighted({4: 10, 1: 4, 2: 3, 8: 5, 12: 1, 16: 1})
    grid = choices.weighted({(1,): 4, (2,): 4, (3,): 3, (2, 2): 2, (1, 3): 1, (2, 1, 2): 1})
    ids = [f"tl.program_id({axis})" + (f" * {math.prod(grid[:axis])}" if axis else "") for axis in range(len(grid))]
    writer.line(f"pid = {' + '.join(ids)}")
    scope = Scope(writer, math.prod(grid))
    scope.add("pid", I32, (), scope.programs).is_used = True
    _statements(scope, 2, 8)
    scope.store_unused()
    return grid


def _statements(scope, low, high):
    rules = EXPRESSIONS | EFFECTS | {_leave: 4 if scope.loops else 1}
    if scope.depth < MAX_DEPTH:
        rules |= {_branch: 5, _loop: 4 if scope.loops else 12}
    for _ in scope.choices.repeat(low, high):
        scope.choices.weighted(rules)(scope)


def _condition(scope):
    """It holds about one time in three."""
    scalar = scope.cast(scope.find(lambda value: not value.shape), I32)
    return f"({scalar} + {scope.writer.number(scope.choices.integer(1, 3))}) % 3 == 0"


def _leave(scope):
    with scope.writer.block(f"if {_condition(scope)}"):
        scope.writer.line(scope.choices.pick("return", *(["break", "continue"] * 2 if scope.loops else [])))


def _branch(scope):
    writer, model, has_else = scope.writer, scope.tile(), scope.choices.chance(0.6)
    condition = _condition(scope)
    merged, bounds = (writer.name("m"), []) if has_else else (writer.assign("m", model), [model.bound])
    for header in [f"if {condition}", "else"][: 1 + has_else]:
        with scope.nested(header):
            _statements(scope, 0, 2)
            value = scope.shaped(model.shape, model.dtype)
            writer.line(f"{merged} = {value}")
            bounds.append(value.bound)
    scope.add(merged, model.dtype, model.shape, max(bounds))


# A carried variable is a generator in three acts: before the loop, in it, and after it. It yields between them, and
# once more between the start and the end of the body.


def _carried_state(scope, trips):
    first = scope.tame(scope.numeric(scope.tile()))
    name, dtype, shape = scope.writer.assign("state", first), first.dtype, first.shape
    yield
    scope.add(name, dtype, shape, SMALL).is_used = True
    yield
    scope.writer.line(f"{name} = {tamed(f'({name} * 2 + {scope.tame(scope.shaped(shape, dtype))})', dtype)}")
    yield
    scope.add(name, dtype, shape, SMALL)


def _carried_sum(scope, trips):
    shape, dtype = scope.tile().shape, scope.choices.pick(F32, I32)
    name = scope.writer.assign("total", f"tl.zeros({shape}, {dtype})")
    yield
    yield
    term = scope.tame(scope.shaped(shape, dtype), 2**16)
    scope.writer.line(f"{name} += {term}")
    yield
    scope.add(name, dtype, shape, term.bound * trips)


def _carried_pointer(scope, trips):
    writer, shape, dtype = scope.writer, scope.draw_shape(), scope.choices.weighted(ARITHMETIC)
    view = draw_view(scope, shape, is_written=False, moves=max(trips - 1, 1))
    pointer = writer.assign("p", view.at(writer.input(writer.name("x"), dtype, view.size)))
    yield
    scope.define(f"tl.load({pointer}{scope.fill(view.mask, dtype)})", dtype, shape, SMALL)
    yield
    writer.line(f"{pointer} += {writer.number(view.step, 's')}")
    yield


def _loop_header(scope, index, trips):
    """The header, a bound on the index, and the lines that start the body."""
    choices, number = scope.choices, scope.writer.number
    style = choices.weighted({"up": 8, "strided": 2, "down": 2, "by program": 2, "staged": 2, "while": 3, "far": 4})
    if style == "while":
        scope.writer.line(f"{index} = 0")
        return f"while {index} < {number(trips)}", trips + 1, f"{index} += 1"  # First, or `continue` would skip it.
    if style == "far":
        header, trip = far_range(scope.writer, trips)
        return f"for {index}_far in {header}", trips + 1, f"{index} = {trip.format(f'{index}_far')}"
    if style == "strided":
        return f"for {index} in range(1, {number(2 * trips)}, {number(2)})", 2 * trips + 1
    if style == "down":
        return f"for {index} in range({number(trips)}, 0, {number(-1)})", trips + 1
    if style == "staged":
        return f"for {index} in tl.range(0, {number(trips)}, num_stages={choices.integer(1, 4)})", trips + 1
    return f"for {index} in range({'pid, ' if style == 'by program' else ''}{number(trips)})", trips + 1


def _loop(scope):
    choices, index = scope.choices, scope.writer.name("i")
    trips = min(choices.pick(1, 0, 2, 2, 3, 3, 4, 5, 7, 9), MAX_TRIPS // scope.trips)
    kinds = (_carried_sum, _carried_state, _carried_pointer)
    carried = [choices.pick(*kinds)(scope, trips) for _ in choices.repeat(1, 3)]

    def next_act():
        for variable in carried:
            next(variable, None)

    next_act()
    header, reach, *start = _loop_header(scope, index, trips)
    with scope.nested(header, Loop(index, reach, max(trips, 1))):
        scope.writer.line(*start)
        scope.add(index, I32, (), reach).is_used = True
        next_act()
        _statements(scope, 1, 3)
        next_act()
    next_act()
