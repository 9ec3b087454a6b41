"""Run-time branches: reading each arm in a layer of its own, and joining the variables afterwards.

`return`, `break` and `continue` set hidden boolean variables, which join like any other. They cost nothing where
they are known, as they are when the statements after an exit are read as the other arm.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.frontend.emission import Emission, types_of
from tilec.frontend.scope import UNASSIGNED, Scope, Undefined
from tilec.frontend.structure import (
    Mismatch,
    cast_like,
    is_same,
    meeting_type,
    pair_tensors,
    settle,
    tensors_in,
    with_tensors,
)
from tilec.language.arithmetic import where
from tilec.language.casts import truth
from tilec.language.shapes import item, zeros
from tilec.language.values import describe, tensor

STOPPED = "$stopped"
"""The rest of the loop's body, or of the function, is skipped."""
LEFT = "$left"
"""The loop is over."""
RETURNED = "$returned"
RESULT = "$result"
CHOSEN = "$chosen"
"""The value of a conditional expression."""

FALSE, TRUE = (tensor(None, dtypes.int1, (), each) for each in (False, True))
RUNNING = {STOPPED: FALSE, LEFT: FALSE, RETURNED: FALSE, RESULT: UNASSIGNED}

_MAX_SPECULATED_OPS = 12


def condition_of(value: Any) -> tensor:
    """Python's truth of a value, as a boolean scalar."""
    if not isinstance(value, tensor):
        return TRUE if value else FALSE
    if value.numel > 1:
        raise CompilationError(
            f"a condition must be a scalar, not {describe(value)}; choose elementwise with tl.where, or reduce it first"
        )
    return truth(item(value))


def placeholder(model: tensor) -> tensor:
    """A value for a path on which nothing will read it."""
    return model if model.known is not None else zeros(model.shape, model.dtype)


class Arm:
    def __init__(self, emission: Emission, scope: Scope, variables: dict[str, Any] | None = None) -> None:
        self.emission = emission
        self.scope = scope
        self.draft = emission.new_draft()
        self.assigned = dict(variables or {})

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.scope.layers.append(self.assigned)
        with self.emission.inside(self.draft):
            yield
        self.scope.layers.pop()

    def __getitem__(self, name: str) -> Any:
        return self.assigned[name] if name in self.assigned else self.scope[name]

    def cast(self, value: tensor, model: tensor) -> tensor:
        if value.type == model.type:
            return value
        with self.reading():
            return cast_like(value, model)

    @property
    def has_stopped(self) -> bool:
        return self[STOPPED].known is True

    def needs(self, name: str, carried: Collection[str] | None) -> bool:
        """Whether what this arm leaves in a variable can be read later. `carried` is None in an unrolled loop."""
        if name == RESULT:
            return self[RETURNED].known is not False
        if name in RUNNING or not self.has_stopped:
            return True
        if self[RETURNED].known or isinstance(self[name], Undefined):
            return False
        return carried is None or name in carried


class Branch:
    def __init__(self, emission: Emission, scope: Scope, condition: tensor) -> None:
        self.emission = emission
        self.scope = scope
        self.condition = condition
        self.then, self.otherwise = Arm(emission, scope), Arm(emission, scope)
        if emission.scalar_role:
            self.then.draft.guard, self.otherwise.draft.guard = (condition, True), (condition, False)

    def _pair(self, name: str, carried: Collection[str] | None) -> tuple[Any, list[tuple[tensor, tensor]]]:
        """A variable's form after the branch, and the two sources of each tensor in it."""
        arms = [arm for arm in (self.then, self.otherwise) if arm.needs(name, carried)]
        if name == RESULT and any(tensors_in(arm[name]) for arm in arms):  # A path that returns nothing gives zeros.
            arms = [arm for arm in arms if arm[name] is not None]
        values = [arm[name] for arm in arms]
        if not arms or (len(arms) == 1 and name not in arms[0].assigned):
            return self.scope[name], []
        if len(arms) == 1:
            is_then = arms[0] is self.then
            with (self.otherwise if is_then else self.then).reading():
                pairs = [(each, placeholder(each)) for each in tensors_in(values[0])]
            return values[0], pairs if is_then else [(b, a) for a, b in pairs]

        line = self.emission.position.node.lineno
        if is_same(*values) and not tensors_in(values[0]):
            return values[0], []
        if undefined := [value for value in values if isinstance(value, Undefined)]:
            is_new = undefined[0] is UNASSIGNED
            return Undefined(f"is assigned on only one path through line {line}") if is_new else undefined[0], []
        try:
            first, second = map(settle, values)
            pairs = pair_tensors(first, second)
            models = [meeting_type(*pair) for pair in pairs]
        except Mismatch as mismatch:
            return Undefined(
                f"is {mismatch.first} on one path through line {line}, and {mismatch.second} on the other"
            ), []
        return first, [(self.then.cast(a, to), self.otherwise.cast(b, to)) for (a, b), to in zip(pairs, models)]

    def join(self, carried: Collection[str] | None = ()) -> None:
        """Emits the branch, and gives each variable that an arm assigned its value from here on."""
        paired = {name: self._pair(name, carried) for name in {**self.then.assigned, **self.otherwise.assigned}}
        distinct = {(id(a), id(b)): (a, b) for _, pairs in paired.values() for a, b in pairs if not is_same(a, b)}
        joined = dict(zip(distinct, self._emit(list(distinct.values())), strict=True))
        for name, (form, pairs) in paired.items():
            results = [joined.get((id(a), id(b)), a) for a, b in pairs]
            self.scope[name] = with_tensors(form, results) if pairs else form
            if name.isidentifier():
                self.emission.name(name, self.scope[name], self.scope)

    def _is_cheap(self, pairs: list[tuple[tensor, tensor]]) -> bool:
        drafts = (self.then.draft, self.otherwise.draft)
        if any(draft.hazards or draft.tile_ops for draft in drafts) or any(a.shape for a, _ in pairs):
            return False
        return bool(self.emission.scalar_role) or sum(draft.ops for draft in drafts) <= _MAX_SPECULATED_OPS

    def _select(self, a: tensor, b: tensor) -> tensor:
        return self.condition if is_same(a, TRUE) and is_same(b, FALSE) else where(self.condition, a, b)

    def _emit(self, pairs: list[tuple[tensor, tensor]]) -> list[tensor]:
        emission, arms = self.emission, (self.then, self.otherwise)
        if self._is_cheap(pairs):
            for arm in arms:
                emission.hoist(arm.draft)
            return [self._select(a, b) for a, b in pairs]

        condition = self.condition
        if not pairs and not self.then.draft.ops:
            condition, arms = ~condition, arms[::-1]
        models = [a for a, _ in pairs]
        op = emission.create("scf.if", [condition], types_of(models), 2)
        for side, arm in enumerate(arms):
            if side == 0 or pairs or arm.draft.ops:
                with arm.reading():
                    emission.create("scf.yield", [pair[side] for pair in pairs], [])
                arm.draft.block.append_to(op.regions[side])
        return emission.results_of(op, models)
