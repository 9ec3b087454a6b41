"""Run-time loops: what they carry, and their form as `scf.for`, or as `scf.while` if they may end early."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from mlir import ir

from tilec import dtypes
from tilec import language as tl
from tilec.errors import CompilationError
from tilec.frontend.branches import FALSE, LEFT, RESULT, RETURNED, Arm, placeholder
from tilec.frontend.emission import Emission, types_of
from tilec.frontend.lists import changed_name
from tilec.frontend.scope import Position, Scope, Undefined
from tilec.frontend.structure import (
    Mismatch,
    can_become,
    cast_like,
    map_tensors,
    pair_tensors,
    promoted,
    settle,
    tensors_in,
    with_tensors,
)
from tilec.ir.declare import set_attribute
from tilec.ir.ops import NumPrograms
from tilec.ir.traverse import constant_of, is_used, producer
from tilec.language.casts import convert, relabel
from tilec.language.promotion import common_type
from tilec.language.shapes import item
from tilec.language.values import describe, tensor
from tilec.options import MAX_STAGES


@dataclass
class Slot:
    """One tensor that a loop carries."""

    initial: tensor
    inside: tensor
    next: tensor
    final: tensor

    @property
    def varies(self) -> bool:
        return self.next.handle is not self.inside.handle


def _is_positive(value: ir.Value, depth: int = 4) -> bool:
    if (number := constant_of(value)) is not None:
        return number > 0
    op = producer(value, NumPrograms, "arith.muli", "arith.addi", "arith.extsi", "arith.extui")
    return op is not None and depth > 0 and all(_is_positive(operand, depth - 1) for operand in op.operands)


class Counter:
    """A range as a signed count that goes up, and the way back from that count to the user's index."""

    def __init__(self, numbers: tl.range) -> None:
        bounds = [item(bound) for bound in (numbers.start, numbers.end, numbers.step)]
        for bound in bounds:
            if not bound.dtype.is_int():
                raise CompilationError(f"the bounds and the step of a range must be integers, not {describe(bound)}")
        self.num_stages = numbers.num_stages
        if self.num_stages is not None and not 0 <= self.num_stages <= MAX_STAGES:
            raise CompilationError(f"num_stages must be from 0 to {MAX_STAGES}, not {self.num_stages}")
        self.dtype = functools.reduce(common_type, [bound.dtype for bound in bounds])
        signed = dtypes.int32 if self.dtype.get_int_max_value() < 2**31 else dtypes.int64
        start, stop, step = (convert(bound, signed) for bound in bounds)

        self._index: Callable[[tensor], tensor]
        is_exact = self.dtype.get_int_max_value() <= signed.get_int_max_value()
        if is_exact and (step.known > 0 if step.known is not None else _is_positive(step.handle)):
            self.bounds, self._index, self._compared = (start, stop, step), lambda count: count, signed
        else:
            first, last = (convert(bound, signed if is_exact else self.dtype) for bound in bounds[:2])
            # As a signed number, a step of 2**63 or more would seem to go down.
            trips = convert(_trips(first, last, bounds[2] if bounds[2].dtype == dtypes.uint64 else step), signed)
            self.bounds = (tl.full((), 0, signed), trips, tl.full((), 1, signed))
            self._index, self._compared = lambda count: start + count * step, _unsigned(trips).dtype

    def runs(self) -> tensor:
        """Whether there is a first trip. A loop that ends early may count past the largest signed integer."""
        first, last = (convert(bound, self._compared) for bound in self.bounds[:2])
        return cast(tensor, first < last)

    @property
    def surely_runs(self) -> bool:
        return None not in (bound.known for bound in self.bounds[:2]) and bool(self.runs().known)

    def index(self, count: tensor) -> tensor:
        return convert(self._index(count), self.dtype)


def _unsigned(x: tensor) -> tensor:
    return convert(x, dtypes.integer(x.dtype.primitive_bitwidth, signed=False))


def _trips(start: tensor, stop: tensor, step: tensor) -> tensor:
    """Distances are unsigned, so that none overflows. A step of zero gives no trips."""
    low, high = tl.where(step > 0, start, stop), tl.where(step > 0, stop, start)
    trips = (_unsigned(high - low) - 1) // _unsigned(tl.where(step == 0, 1, tl.abs(step))) + 1
    return tl.where((low < high) & (step != 0), relabel(trips, step.dtype), 0)


def assignments(loop: ast.For | ast.While) -> dict[str, ast.Name]:
    """Each variable that a loop assigns, with the last place where it does."""
    parts = [loop.target if isinstance(loop, ast.For) else loop.test, *loop.body]
    names = [name for part in parts for node in ast.walk(part) if (name := changed_name(node))]
    return {name.id: name for name in sorted(names, key=lambda name: (name.lineno, name.col_offset))}


class Loop:
    """Read the body inside `body.reading()`; then call `close`, and one of the `emit` methods.

    `starts` replaces what some variables hold at the first trip.
    """

    def __init__(
        self,
        emission: Emission,
        scope: Scope,
        node: ast.For | ast.While,
        counter: Counter | None,
        starts: dict[str, Any],
        surely_runs: bool,
    ) -> None:
        if emission.scalar_role:
            raise CompilationError(f"{emission.scalar_role} cannot hold a run-time loop; use tl.static_range")
        self.emission, self.scope, self.node = emission, scope, node
        self.body = Arm(emission, scope, starts)
        self._starts, self._surely_runs = starts, surely_runs
        self.keeps_locals = surely_runs and node in emission.keeping_loops
        self._slots: list[Slot] = []
        self._places = assignments(node)
        self._exits: dict[str, Any] = {}
        if counter:
            self.count = self._carry(counter.bounds[0])
        self.carried = {
            name: map_tensors(self._carry, settle(self.body[name]))
            for name in self._places
            if not isinstance(self.body[name], Undefined)
        }
        self.body.assigned.update(self.carried)
        for name, inside in self.carried.items():
            emission.name(name, inside, scope)
        self._slot_of = {id(slot.inside): slot for slot in self._slots}

    def _carry(self, initial: tensor, following: tensor | None = None) -> tensor:
        inside = self.emission.argument(self.body.draft, initial)
        self._slots.append(Slot(initial, inside, inside if following is None else following, initial))
        return inside

    def _connect(self, name: str) -> Any:
        """Gives what the variable must start as, if the end of the body does not fit its start. Else None."""
        after = self.body[name]
        if isinstance(after, Undefined):
            return self._unreadable(name, after.reason)
        try:
            pairs = pair_tensors(self.carried[name], settle(after))
            if misfits := [pair for pair in pairs if not can_become(pair[1], pair[0])]:
                if self._surely_runs and not any(self._is_read(inside) for inside, _ in pairs):
                    raise Mismatch(*misfits[0])
                initial = [self._slot_of[id(inside)].initial for inside, _ in pairs]
                models = [a if can_become(b, a) else promoted(first, b) for first, (a, b) in zip(initial, pairs)]
                if any(model.type != inside.type for model, (inside, _) in zip(models, pairs)):
                    return with_tensors(self.carried[name], map(cast_like, initial, models))
        except Mismatch as mismatch:
            line = self.node.lineno
            return self._unreadable(
                name, f"is {mismatch.first} before the loop at line {line}, and {mismatch.second} after a trip"
            )
        for inside, following in pairs:
            self._slot_of[id(inside)].next = self.body.cast(following, inside)
        return None

    def _is_read(self, inside: tensor) -> bool:
        held = tensors_in(tuple(self.body.assigned.values()))
        return is_used(inside.handle) or any(each.handle is inside.handle for each in held)

    def _unreadable(self, name: str, reason: str) -> Undefined:
        """A name that every trip assigns before it reads it may change as it likes."""
        advice = "a variable that a loop carries must keep its shape, and a pointer its type"
        return Undefined(f"{reason}; {advice}", Position(self.scope, self._places[name]).source())

    def close(self) -> dict[str, Any]:
        """Connects the end of the body to its start; or else gives the `starts` with which to read it again."""
        if not self.body[RETURNED].known:
            revised = {name: start for name in self.carried if (start := self._connect(name)) is not None}
            for name in self._places if self.keeps_locals else ():
                if name not in self.carried and tensors_in(last := settle(self.body[name])):
                    revised[name] = map_tensors(placeholder, last)
            if revised:
                return revised
        for name in (LEFT, RETURNED):
            if self.body[name].known is not False:
                self._exits[name] = self._carry(FALSE, self.body[name])
        if RETURNED in self._exits:
            self._exits[RESULT] = map_tensors(lambda each: self._carry(placeholder(each), each), self.body[RESULT])
        return {}

    @property
    def may_end_early(self) -> bool:
        return bool(self._exits)

    def emit_counted(self, counter: Counter) -> None:
        start, stop, step = counter.bounds
        if self.may_end_early:
            with self.body.reading():
                self._slots[0].next = self.count + step
                again = ~self.body[LEFT] & (_unsigned(stop - self.count) > _unsigned(step))
            self.emit_while(counter.runs(), again)
            return
        slots = self._finish_body(1)
        initial = [slot.initial for slot in slots]
        op = self.emission.create("scf.for", [start, stop, step, *initial], types_of(initial), 1)
        if counter.num_stages is not None:
            set_attribute(op, "tile.num_stages", counter.num_stages)
        self.body.draft.block.append_to(op.regions[0])
        self._publish(op, slots)

    def emit_while(self, first: tensor, again: tensor) -> None:
        """`first` decides on the first trip, and `again`, from the body, on each later one."""
        emission = self.emission
        self._carry(first, again)
        slots = self._finish_body(0)
        initial = [slot.initial for slot in slots]
        test = emission.new_draft()
        with emission.inside(test):
            forwarded = [emission.argument(test, each) for each in initial]
            for argument, slot in zip(test.block.arguments, slots, strict=True):
                argument.set_location(slot.inside.handle.location)
            emission.create("scf.condition", [forwarded[-1], *forwarded], [])
        op = emission.create("scf.while", initial, types_of(initial), 2)
        test.block.append_to(op.regions[0])
        self.body.draft.block.append_to(op.regions[1])
        self._publish(op, slots)

    def _finish_body(self, skipped: int) -> list[Slot]:
        """Ends the body, and stops carrying what it leaves unchanged. Gives the slots that remain."""
        slots = [slot for slot in self._slots[skipped:] if slot.varies]
        with self.body.reading():
            self.emission.create("scf.yield", [slot.next for slot in slots], [])
        for position, slot in reversed(list(enumerate(self._slots))[skipped:]):
            if not slot.varies:
                slot.inside.handle.replace_all_uses_with(self.emission.handle(slot.initial))
                self.body.draft.block.erase_argument(position)
        return slots

    def _publish(self, op: ir.Operation, slots: list[Slot]) -> None:
        for slot, result in zip(slots, self.emission.results_of(op, [slot.initial for slot in slots]), strict=True):
            slot.final = result
        slot_of = {id(slot.inside): slot for slot in self._slots}
        local = Undefined(
            f"is assigned only inside the loop at line {self.node.lineno}, which may not run; give it a value before it"
        )
        for name in self._places.keys() - self.carried.keys():
            missing = self._starts.get(name, local)
            if self.keeps_locals:
                self.scope[name] = last if isinstance(last := self.body[name], Undefined) else missing
            else:
                self.scope[name] = replace(missing, loop=self.node) if self._surely_runs else missing
        for name, inside in (self.carried | self._exits).items():
            varies = any(slot_of[id(each)].varies for each in tensors_in(inside))
            if varies or name in self._exits or name in self._starts:
                self.scope[name] = map_tensors(lambda each: slot_of[id(each)].final, inside)
