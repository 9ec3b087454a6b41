"""Delays the last dot of a consumer's loop by one trip, so that it overlaps the next trip's arithmetic.

    %s = tile.mma %q, %k, %zero    ->  %s = tile.mma %q, %k, %zero
    %p = softmax(%s)                   %next = tile.mma %previous_p, %previous_v, %acc
    %next = tile.mma %p, %v, %acc      %p = softmax(%s)

Nothing in the next trip but that last dot needs its result. The *tail* is that dot, with what depends on its
accumulator and the ops on its ring; the *head* is the rest of the body.
"""

from collections.abc import Sequence

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, Ring, RingUse, Transposed
from tilec.ir.hardware import accessors, consumer_role, is_specialized, is_wgmma, storage_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Broadcast, Reshape, Splat
from tilec.ir.rewrite import ValueMap, clone, erase, has_effect, inputs_of, replace, sweep
from tilec.ir.traverse import is_defined_in, is_pure, ops_in, producer, terminator, users, uses, walk
from tilec.ir.types import is_buffer, is_tile, size_of
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass
from tilec.targets import REGISTERS_PER_BLOCK

_NEEDED_SOONER = "other work in the loop depends on it"
_REGISTER_SHARE = 0.72
"""Of the register file, the most that two accumulators and the delayed operand may take."""


@tile_pass(only_if=lambda gpu: gpu.has_wgmma)
def overlap_dots(module: ir.Module) -> None:
    """Overlap the arithmetic between two chained dots with the second of them."""
    kernel = kernel_of(module)
    consumer = consumer_role(kernel)
    if consumer is None or options_of(module).overlap is False:
        return
    has_changed = False
    for loop in [loop for loop in walk(consumer.branch, For) if not walk(loop, Loop)]:
        if len(dots := walk(loop, AnyMma)) < 2:
            continue
        if isinstance(tail := _tail(loop, consumer.copies), str):
            remark(module, dots[-1], f"dot: not overlapped with arithmetic, as {tail}")
        else:
            remark(module, next(filter(is_wgmma, tail)), "dot: overlapped with the next trip's arithmetic")
            with builder.before(loop):
                replace(loop, _Rotation(loop, tail).build())
            erase(loop)
            has_changed = True
    if has_changed:
        sweep(kernel)


def _tail(loop: For, copies: int) -> list[Op] | str:
    """Or else the reason why there is none."""
    body = loop.body
    *ops, end = ops_in(body)
    dots = [op for op in ops if isinstance(op, AnyMma)]
    if len(dots) != 2 or not all(map(is_wgmma, dots)) or not is_tile((last := dots[1]).a):
        return "the loop is not a chain of exactly two wgmmas"
    if any(has_effect(op) and not isinstance(op, RingUse) for op in walk(loop)):
        return "the loop stores or synchronises"
    words = size_of(dots[0].result) + size_of(last.result) + size_of(last.a) // 2
    ring, found = storage_of(last.b), uses(last.result)
    if words * copies > _REGISTER_SHARE * REGISTERS_PER_BLOCK:
        return "the registers cannot hold two trips"
    if len(found) != 1 or found[0][0] != end:
        return _NEEDED_SOONER
    if not isinstance(ring, Ring) or ring.slots < 2 or not is_specialized(ring) or dots[0] in accessors(ring.result):
        return "the producer does not prefetch its B in a ring of its own"
    tail = {op for op in ops if ring.result in op.operands}
    late = {loop.carried[found[0][1]], *(result for op in tail for result in op.results)}
    for op in ops:
        if op not in tail and late.intersection(inputs_of(op)):
            if op != last and not is_pure(op):
                return _NEEDED_SOONER
            tail.add(op)
            late.update(op.results)
    if last not in tail or late.intersection(end.operands) != {last.result} or last.a in late:
        return _NEEDED_SOONER
    for op in reversed(ops):
        if isinstance(op, Broadcast | Reshape | Splat | Transposed) and all(user in tail for user in users(op.result)):
            tail.add(op)
    crossing = (
        value for op in tail for value in op.operands if is_defined_in(value, loop) and producer(value) not in tail
    )
    return _NEEDED_SOONER if any(map(is_buffer, crossing)) else [op for op in ops if op in tail]


class _Rotation:
    def __init__(self, loop: For, tail: list[Op]) -> None:
        self._loop, self._tail, body = loop, tail, loop.body
        self._arguments, self._following = list(body.arguments), list(terminator(body).operands)
        self._result = next(filter(is_wgmma, tail)).result
        self._index = self._following.index(self._result)
        inputs = (value for op in tail for value in op.operands if is_defined_in(value, loop))
        late = self._arguments[1 + self._index]
        self._crossing = list(
            dict.fromkeys(value for value in inputs if producer(value) not in set(tail) and value != late)
        )
        head = [op for op in ops_in(body)[:-1] if op not in tail]
        # What only the next trip reads is made last, once the registers that it replaces are free.
        deferred = [op for op in head if is_pure(op) and all(user in tail for r in op.results for user in users(r))]
        head = [op for op in head if op not in deferred] + deferred
        cut = head.index(next(filter(is_wgmma, head))) + 1
        self._opening, self._closing = head[:cut], head[cut:]

    def _run_tail(self, accumulator: ir.Value, crossing: Sequence[ir.Value]) -> ir.Value:
        mapping: ValueMap = {
            self._arguments[1 + self._index]: accumulator,
            **dict(zip(self._crossing, crossing, strict=True)),
        }
        for op in self._tail:
            clone(op, mapping)
        return mapping[self._result]

    def _trip(self, index: ir.Value, *state: ir.Value) -> list[ir.Value]:
        """The state is the loop's carried values, then what the tail needs of the trip before, if there was one."""
        count = len(self._following)
        mapping: ValueMap = dict(zip(self._arguments, (index, *state[:count]), strict=True))
        for op in self._opening:
            clone(op, mapping)
        accumulator = state[self._index]
        mapping[self._result] = self._run_tail(accumulator, state[count:]) if state[count:] else accumulator
        for op in self._closing:
            clone(op, mapping)
        return [mapping.get(value, value) for value in (*self._following, *self._crossing)]

    def build(self) -> list[ir.Value]:
        start, stop, step, *initial = self._loop.operands

        def at_least_once() -> list[ir.Value]:
            state = self._trip(start, *initial)
            state = list(builder.for_loop(builder.arith("addi", start, step), stop, step, state, self._trip).results)
            state[self._index] = self._run_tail(state[self._index], state[len(initial) :])
            return state[: len(initial)]

        runs = builder.compare("slt", start, stop)
        return list(builder.if_else(runs, at_least_once, lambda: initial, [value.type for value in initial]).results)
