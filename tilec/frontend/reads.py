"""Records what the frontend reads through objects, so that a launch can read it again and compare.

`Dependencies` covers what a kernel names. What lies behind `config.sizes[2]`, a property or a plain function shows only
by running it. Each such operation becomes a step, which is one of:

    a read whose result is a value     it must give an equal value again
    a read whose result is an object   later steps take whatever object it gives then

An operation that takes or makes tiles cannot be run again. All that it could reach is watched instead, and where that
cannot be told, every launch runs the frontend.
"""

import enum
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tilec import forks
from tilec import language as tl
from tilec.dtypes import DType
from tilec.frontend.from_triton import FromTriton, needs_translating
from tilec.frontend.reach import Reach
from tilec.frontend.structure import tensors_in
from tilec.language.constants import unwrap
from tilec.language.dependencies import ATOMS, MISSING, Dependencies
from tilec.language.emitter import CURRENT
from tilec.language.function import TileFunction
from tilec.language.library import is_library
from tilec.language.values import Aggregate, Withheld, block_type, tensor
from tilec.options import Options
from tilec.signature import constant_key, is_numpy_scalar

Step = tuple[Callable[..., Any], tuple[int, ...], int, Hashable | None]
"""A function, the slots of its operands and of its result, and the key that the result must have, if any."""
_CONTAINERS = (tuple, list, dict, set, frozenset, slice)
_COMPARED = (TileFunction, DType, block_type, ModuleType, type, enum.Enum, int, float, str)
"""The frontend acts on these as they are, so a step must give the very same again."""


class Reads:
    def __init__(self, dependencies: Dependencies, options: Options, count_ops: Callable[[], int]) -> None:
        self._dependencies, self._options, self._count_ops = dependencies, options, count_ops
        self._steps: list[Step] = []
        self._values: list[Any] = []
        """By slot: the operands that are fixed, and the steps' results."""
        self._fixed: dict[Hashable, int] = {}
        self._found: dict[int, int] = {}
        """By id, the slots of the objects that steps gave."""
        self._compared: set[Hashable] = set()
        self._own: dict[int, Any] = {}
        """Objects that were made of constants alone, such as the view that a dictionary's `items` gives."""
        self._named = Dependencies()
        self._reach = Reach()
        self._needs_reach = False
        self._checks: list[Callable[[], bool]] = []
        self._is_pure: dict[int, tuple[bool, Any]] = {}

    def run(self, function: Callable[..., Any], *operands: Any, always: bool = False, is_pure: bool = False) -> Any:
        """`function(*operands)`, which is recorded if an operand is live. A pure call is only if its result is."""
        if not always and not any(map(self.is_live, operands)):
            result = function(*operands)
            if type(result) not in ATOMS and not isinstance(result, (tensor, *_CONTAINERS, *_COMPARED)):
                self._own[id(result)] = result
            return result
        ops = self._count_ops()
        with forks.allowed():
            result = function(*operands)
        if is_pure and not self.is_live(result):
            return result
        if self._count_ops() != ops or _has_tiles(result, True) or _has_tiles(operands, False):
            self.watch(*operands)
        else:
            self._record(function, operands, result)
        return result

    def translated(self, value: Any) -> Any:
        """Ours for an object of the real Triton's, such as a helper that it decorated. Anything else as it is."""
        if "triton" not in sys.modules or not needs_translating(value):
            return value
        return self.run(self._from_triton, value, always=True)

    @functools.cached_property
    def _from_triton(self) -> Callable[[Any], Any]:
        translate = FromTriton()
        self._checks.append(translate.is_outdated)
        return lambda value: unwrap(translate(value))

    def is_live(self, value: Any) -> bool:
        """Whether an operation on it may read something that `Dependencies` does not watch."""
        kind = type(value)
        if kind in ATOMS or kind is tensor:
            return False
        if id(value) in self._found:
            return True
        if kind in _CONTAINERS:
            return any(map(self.is_live, _parts(value)))
        if kind is MethodType and not is_library(value.__func__):
            return True
        if kind in (MethodType, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            return type(value.__self__) in (list, dict, set) or self.is_live(value.__self__)
        if kind is tl.constexpr:
            return self.is_live(value.value)
        is_fixed = is_library(value) or _is_the_languages(value) or isinstance(value, TileFunction) or value is MISSING
        return not (is_fixed or id(value) in self._own or is_numpy_scalar(value))

    def is_watched(self, owner: Any, attribute: str) -> bool:
        return self._dependencies.watches(owner, attribute) or self._named.watches(owner, attribute)

    def is_pure(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether it is a call of a plain function that reads only constants. Its names are then watched instead."""
        if type(function) is not FunctionType or is_library(function) or any(map(self.is_live, arguments)):
            return False
        if any(isinstance(argument, TileFunction | ModuleType) for argument in arguments):
            return False
        if id(function) not in self._is_pure:
            reach = Reach(function)
            is_pure = reach.is_complete and not reach.has_state and id(function) not in self._found
            self._is_pure[id(function)] = is_pure, function
            if is_pure:
                self.watch(function)
        return self._is_pure[id(function)][0]

    def enter(self, helper: TileFunction) -> None:
        """A helper that was found through an object names things too."""
        if not self._dependencies.reaches(helper):
            self._named.include(helper)

    def watch(self, *values: Any) -> None:
        self._needs_reach = True
        self._reach.include(values)

    @property
    def is_opaque(self) -> bool:
        """Whether no check could tell that the frontend would read the same again."""
        return not self._reach.is_complete

    def finish(self) -> None:
        """Hands the checks to the dependencies."""
        watchers = self._dependencies, self._named, self._reach
        for slot in list(self._found.values()):
            # An object that is known by name too, or is watched, cannot be followed to its successor.
            if any(watcher.reaches(self._values[slot]) for watcher in watchers):
                self._require(slot, self._values[slot])
        checks = [self._named.changed] * (not self._named.is_empty) + [self._reach.changed] * self._needs_reach
        checks += [_replay(self._steps, self._values, self._options)] * bool(self._steps) + self._checks
        self._dependencies.add_reads([lambda: True] if self.is_opaque else checks)

    def _record(self, function: Callable[..., Any], operands: Iterable[Any], result: Any) -> None:
        slots = tuple(map(self._slot_of, operands))
        if _is_compared(result):
            if (step := (function, slots, key := constant_key(result))) not in self._compared:
                self._compared.add(step)
                self._steps.append((function, slots, self._new_slot(result), key))
            return
        slot = self._new_slot(result)
        self._steps.append((function, slots, slot, None))
        if (earlier := self._found.setdefault(id(result), slot)) != slot:
            self._steps.append((operator.is_, (earlier, slot), self._new_slot(True), constant_key(True)))
            return
        self._record(type, [result], type(result))
        if isinstance(result, tuple):  # The frontend takes tuples apart without asking.
            self._record(tuple.__len__, [result], tuple.__len__(result))
            for index in range(tuple.__len__(result)):
                self._record(_item, [result, index], _item(result, index))

    def _require(self, slot: int, value: Any) -> None:
        self._steps.append((operator.is_, (slot, self._new_slot(value)), self._new_slot(True), constant_key(True)))

    def _slot_of(self, value: Any) -> int:
        if id(value) in self._found:
            return self._found[id(value)]
        for part in self._found_in(value):
            self._require(self._found[id(part)], part)
        key = constant_key(value) if _is_compared(value) else id(value)
        if key not in self._fixed:
            self._fixed[key] = self._new_slot(value)
        return self._fixed[key]

    def _found_in(self, value: Any) -> list[Any]:
        if id(value) in self._found:
            return [value]
        return [found for part in _parts(value) for found in self._found_in(part)]

    def _new_slot(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _replay(steps: list[Step], recorded: list[Any], options: Options) -> Callable[[], bool]:
    asked: Any = SimpleNamespace(options=options)  # A plain function may ask for the target.

    def has_changed() -> bool:
        values, token = recorded.copy(), CURRENT.set(asked)
        try:
            for function, operands, slot, key in steps:
                value = values[slot] = function(*map(values.__getitem__, operands))
                is_same_atom = value is recorded[slot] and type(value) in ATOMS
                if key is not None and not is_same_atom and constant_key(value) != key:
                    return True
        except Exception:  # The frontend will meet it too, and say where.
            return True
        finally:
            CURRENT.reset(token)
        return False

    return has_changed


def _item(items: tuple[Any, ...], index: int) -> Any:
    return unwrap(tuple.__getitem__(items, index))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple):
        return tuple.__iter__(value)
    if type(value) is slice:
        return value.start, value.stop, value.step
    return (*value, *value.values()) if type(value) is dict else value if type(value) in _CONTAINERS else ()


def _is_compared(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_compared, value))
    return type(value) in ATOMS or isinstance(value, _COMPARED) or is_library(value) or value is MISSING


def _is_the_languages(value: Any) -> bool:
    return (type(value).__module__.startswith("tilec.") and is_library(type(value))) or isinstance(value, Aggregate)


def _has_tiles(value: Any, or_known: bool) -> bool:
    """Or anything else that belongs to one compile, as a range or a block pointer does."""
    if isinstance(value, tensor):
        return or_known or (value.known is None and not isinstance(value.handle, Withheld))
    if isinstance(value, Aggregate) and is_library(type(value)) and (held := tensors_in(value)):
        return or_known or not any(isinstance(each.handle, Withheld) for each in held)
    if _is_the_languages(value) and not isinstance(value, (tuple, tl.constexpr, *_COMPARED)):
        return True
    if isinstance(value, MethodType | BuiltinFunctionType):
        return _has_tiles(value.__self__, False)
    return any(_has_tiles(part, or_known) for part in _parts(value))
