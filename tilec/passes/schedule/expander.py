"""Rewrites a block to follow a schedule: in place, unrolled, or with some ops ahead of the others or behind."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from mlir import ir

from tilec.analysis.dependence import Dependences
from tilec.analysis.fusion import is_carried_product
from tilec.analysis.plan.schedule import Step
from tilec.ir import builder
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.hardware import UNFUSED
from tilec.ir.ops import Load
from tilec.ir.rewrite import BackwardSlice, ValueMap, add_carried, clone, erase, inputs_of, replace, replace_uses
from tilec.ir.traverse import constant_of, ops_in, owner_of, producer, terminator, walk
from tilec.ir.types import element_of, has_layout, is_tile, shape_of, tile_type
from tilec.ir.upstream import For


def expand(graph: Dependences, steps: Sequence[Step]) -> None:
    """It may erase the loop, and leaves dead ops for `sweep`."""
    if all(step.trip == 0 for step in steps):
        _reorder(graph, [step.op for step in steps])
    else:
        expand_loops([(graph, steps)])


def expand_loops(schedules: Sequence[tuple[Dependences, Sequence[Step]]]) -> None:
    """`expand` for schedules that mix trips. The loops are in the order of the source, and none holds another."""
    parents = {graph.loop.parent for graph, _ in schedules if graph.loop}
    for op in [op for parent in parents for op in walk(parent) if is_carried_product(op)]:
        set_attribute(op, UNFUSED, True)
    for graph, steps in reversed(schedules):  # A graph may name the results of an earlier loop.
        assert graph.loop is not None
        trips = {step.trip for step in steps}
        with builder.before(graph.loop):
            _delay(graph, graph.loop, steps) if -1 in trips else _unroll(graph, graph.loop, steps, len(trips))


def run_ahead(
    loop: For, early: Sequence[Op], trips: int, place: int, past_the_end: Callable[[], object] = list
) -> list[Op]:
    """Runs some ops, and all that they need, this many trips early: in a prologue, and then at a place in the body.

    Carried values that they need get a second copy that runs ahead. What they load is carried to its own trip, so a
    load can be only one trip early, and its address must not be carried. Any further needs a loop that counts trips.

    Gives the ops that `sweep` must drop although they have effects.
    """
    needed, loaded = BackwardSlice(early), [op.result for op in early if isinstance(op, Load)]
    carried = [index for index, argument in enumerate(loop.carried) if argument in needed.values]
    assert not loaded or (trips == 1 and not carried)
    with builder.before(loop):
        initial = [*(loop.initial[index] for index in carried), *map(_zero_like, loaded)]
    loop, state = add_carried(loop, initial)
    ops, end, unwanted = [op for op in ops_in(loop.body)[:-1] if op in needed.ops], terminator(loop.body), list(early)
    point, arguments = ops_in(loop.body)[place], [loop.index, *(loop.carried[index] for index in carried)]
    following = [*(end.operands[index] for index in carried), *loaded]

    def stage(trip: ir.Value, *state: ir.Value) -> list[ir.Value]:
        def advance() -> list[ir.Value]:
            mapping = dict(zip(arguments, (trip, *state), strict=False))
            for op in ops:  # A branch is copied whole, with whatever else it holds.
                pairs = zip(walk(clone(op, mapping)), walk(op), strict=True)
                unwanted.extend(copy for copy, original in pairs if original not in needed.ops)
            return [mapping.get(value, value) for value in following]

        def idle() -> Sequence[ir.Value]:
            past_the_end()
            return state

        is_inside = builder.compare("slt", trip, loop.stop)
        if loaded:  # Around a branch, the registers of both trips would be live, and copied each time.
            results = advance()
            for result in results:
                _mask_off(owner_of(result), is_inside)
            return results
        return list(builder.if_else(is_inside, advance, idle, [value.type for value in state]).results)

    with builder.before(loop):
        lead = loop.step if trips == 1 else builder.constant(trips, loop.step.type)
        if trips == 1:
            first = stage(loop.start, *initial)
        else:
            first = list(builder.for_loop(loop.start, lead, loop.step, initial, stage).results)
    with ir.InsertionPoint(point), loop.location:
        advanced = stage(builder.arith("addi", loop.index, lead), *state)
    for index, (before, after) in enumerate(zip(first, advanced, strict=True), len(loop.results) - len(state)):
        loop.set_initial(index, before)
        end.set_operand(index, after)
    for value, now in zip(loaded, state[len(carried) :], strict=True):
        replace_uses(value, now)
    return unwanted


def _mask_off(load: Op, is_wanted: ir.Value) -> None:
    """A mask that is a formula stays one."""
    assert isinstance(load, Load)
    conversion = producer(load.mask, ConvertLayout)
    mask = conversion.source if conversion and not has_layout(conversion.source) else load.mask
    with builder.before(load):
        wanted = builder.splat(is_wanted, shape_of(mask)) if is_tile(mask) else is_wanted
        if has_layout(mask):
            wanted = ConvertLayout(wanted, mask.type).result
        mask = builder.arith("andi", mask, wanted)
        load.mask = mask if mask.type == load.mask.type else ConvertLayout(mask, load.mask.type).result


def _zero_like(value: ir.Value) -> ir.Value:
    if not is_tile(value):
        return builder.constant(0, value.type)
    return ConvertLayout(builder.constant(0, tile_type(shape_of(value), element_of(value))), value.type).result


def _free_ops_behind(graph: Dependences, values: Iterable[ir.Value], known: Mapping[ir.Value, object]) -> list[Op]:
    """Those that are not known yet, in the order of the source."""
    found, work = set(), list(values)
    while work:
        if (value := work.pop()) in graph.free and value not in known and value not in found:
            found.add(value)
            work += graph.free[value].operands
    return [op for value, op in graph.free.items() if value in found] if found else []


def _reorder(graph: Dependences, order: list[Op]) -> None:
    end, placed = terminator(order[0].block), dict[ir.Value, None]()
    for node in [*order, end]:
        for op in _free_ops_behind(graph, inputs_of(node), placed):
            op.move_before(end)
            placed[op.result] = None
        if node != end:
            node.move_before(end)


class _Trip:
    """Copies of one trip's ops, made at the insertion point. Carried values that it is not given come from `before`."""

    def __init__(self, graph: Dependences, values: ValueMap, before: "_Trip | None" = None) -> None:
        self._graph, self._values, self._before = graph, values, before

    def run(self, op: Op) -> None:
        self.get(inputs_of(op))
        clone(op, self._values)

    def get(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        graph, known = self._graph, self._values
        if self._before:
            wanted = graph.behind(*values)
            missing = [value for value in graph.following if value in wanted and value not in known]
            known.update(zip(missing, self._before.next_of(missing), strict=True))
        for op in _free_ops_behind(graph, values, known):
            clone(op, known)
        return [known.get(value, value) for value in values]

    def next_of(self, carried: Iterable[ir.Value]) -> list[ir.Value]:
        values = [self._graph.following[value] for value in carried]
        return self.get(values) if values else []


def _unroll(graph: Dependences, loop: For, steps: Sequence[Step], count: int) -> None:
    """Puts an unrolled loop before this one, which keeps the trips that are left over."""

    def unrolled(index: ir.Value, *state: ir.Value) -> list[ir.Value]:
        first = builder.arith("muli", index, count)
        trips = [_Trip(graph, {loop.index: first, **dict(zip(loop.carried, state, strict=True))})]
        for later in range(1, count):
            trips.append(_Trip(graph, {loop.index: builder.arith("addi", first, later)}, trips[-1]))
        for op, trip in steps:
            trips[trip].run(op)
        return trips[-1].next_of(loop.carried)

    if (trips := constant_of(loop.stop)) is None:
        rounds = builder.arith("divsi", builder.arith("maxsi", loop.stop, 0), count)
    else:
        rounds = builder.constant(max(trips, 0) // count, loop.stop.type)
    results = builder.for_loop(loop.start, rounds, loop.step, loop.initial, unrolled).results
    if trips is not None and trips % count == 0:
        replace(loop, results)
        erase(loop)
        return
    loop.start = builder.arith("muli", rounds, count)
    for index, result in enumerate(results):
        loop.set_initial(index, result)


def _delay(graph: Dependences, loop: For, steps: Sequence[Step]) -> None:
    """The first trip's early ops come before the new loop, and the last trip's late ones after it."""
    late = {op for op, trip in steps if trip < 0}
    lagging = [value for value in loop.carried if any(op in late for op, _ in graph.makers(value))]
    leading = [value for value in loop.carried if value not in lagging]
    needed = graph.behind(*(graph.following[value] for value in lagging)).union(*(graph.inputs[op] for op in late))
    early_results = (result for result, op in graph.maker.items() if op not in late)
    crossing = [value for value in (loop.index, *leading, *early_results) if value in needed]
    """What the late ops take from the early ones, which the new loop carries too."""

    def stage(index: ir.Value | None, state: ValueMap, passed: Sequence[ir.Value] | None) -> list[ir.Value]:
        """Runs the early ops of the trip `index`, and the late ones of the trip that `passed` comes from."""
        now = None if index is None else _Trip(graph, {loop.index: index} | {x: state[x] for x in leading})
        earlier = {value: state[value] for value in lagging} | dict(zip(crossing, passed or (), strict=False))
        before = None if passed is None else _Trip(graph, earlier)
        for op, offset in steps:
            if trip := before if offset else now:
                trip.run(op)
        for trip, values in ((now, leading), (before, lagging)):
            state = state | dict(zip(values, trip.next_of(values), strict=True)) if trip else state
        return [*(state[value] for value in loop.carried), *(now.get(crossing) if now else ())]

    def resume(index: ir.Value | None, *values: ir.Value) -> list[ir.Value]:
        return stage(index, dict(zip(loop.carried, values, strict=False)), values[len(loop.carried) :])

    def at_least_once() -> list[ir.Value]:
        state = stage(loop.start, dict(zip(loop.carried, loop.initial, strict=True)), None)
        second = builder.arith("addi", loop.start, loop.step)
        return resume(None, *builder.for_loop(second, loop.stop, loop.step, state, resume).results)

    runs, types = builder.compare("slt", loop.start, loop.stop), [value.type for value in loop.initial]
    replace(loop, builder.if_else(runs, at_least_once, lambda: loop.initial, types).results)
    erase(loop)
