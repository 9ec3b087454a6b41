"""All that plain Python could read, found from its bytecode, without running it."""

import dis
import enum
import functools
import operator
import sys
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tilec.frontend.from_triton import is_a, is_tritons, names_read
from tilec.language.dependencies import MISSING, Dependencies, Path, is_same
from tilec.language.function import TileFunction
from tilec.language.library import home_of, is_library
from tilec.language.source import local_names
from tilec.signature import native_base, slots_of

_TRANSPARENT = (object, SimpleNamespace, int, float, str, tuple)
"""Native classes that hide no state."""
_UNSEEN_EFFECTS = ("IMPORT_NAME", "STORE_GLOBAL", "LOAD_NAME")
_BASES_THAT_READ_NOTHING = ("abc", "enum", "types", "typing")
_WAYS_OUT = {"__globals__", "__closure__", "__subclasses__", "__builtins__"}
_WAYS_INTO_JIT_FUNCTIONS = {"fn", "original", "__wrapped__", "getattr", "vars", "unwrap"}


class Reach(Dependencies):
    """Looks into functions, classes and instances too. If it `is_complete`, then `changed()` misses nothing."""

    _may_unwrap = False
    """Whether it met code that could run a jit function's body as plain Python."""

    def __init__(self, *roots: Any) -> None:
        self.has_state = False
        """Whether it met a container or an instance that can change."""
        self._jit_functions: list[TileFunction] = []
        super().__init__(*roots)

    def _watch_items(self, container: Any) -> None:
        self.has_state = True
        super()._watch_items(container)

    def _include_object(self, value: Any) -> None:
        # The frontend itself watches what a jit function reads, when it is called.
        if not isinstance(value, TileFunction) or self._may_unwrap:
            super()._include_object(value)
        if isinstance(value, TileFunction):  # Plain code may read attributes that the user has given it.
            self.has_state = True
            self._jit_functions.append(value)
            self._watch_public_attributes(vars(value))

    def _watch_public_attributes(self, attributes: dict[str, Any]) -> None:
        """A class may have dozens of jit methods, so each launch first looks whether anything was stored at all."""
        latest, public = list(attributes.values()), _public(attributes)

        def has_changed() -> bool:
            if len(attributes) == len(latest) and all(map(operator.is_, attributes.values(), latest)):
                return False
            if is_same(_public(attributes), public):
                latest[:] = attributes.values()
                return False
            return True

        self._checks.append(has_changed)

    def _look_into_jit_functions(self) -> None:
        if not self._may_unwrap:
            self._may_unwrap = True
            for function in list(self._jit_functions):
                super()._include_object(function)

    def _include_other(self, value: Any) -> None:
        kind: Any = type(value)
        if is_library(value) or (kind.__module__.startswith("tilec.") and is_library(kind)):
            return
        if is_tritons(value) and not is_a(value, "JITCallable", "constexpr"):  # A library too, and a large one.
            return
        if isinstance(value, type):
            for base in (*value.__mro__, *type(value).__mro__):
                self._include_members(base)
        elif kind is FunctionType and not _is_pythons(value):
            self._include_function(value)
        elif kind is MethodType:
            self.include((value.__func__, value.__self__))
        elif kind in (staticmethod, classmethod):
            self.include(value.__func__)
        elif kind in (property, enum.property):
            self.include(value.fget)
        elif kind is functools.partial:
            self.include((value.func, value.args, value.keywords))
        elif native_base(kind) in _TRANSPARENT and (kind is SimpleNamespace or not _is_pythons(kind)):
            self._include_instance(value)
        else:
            self.is_complete = False

    def _include_function(self, fn: FunctionType) -> None:
        paths, is_contained = _scan(fn.__code__)
        self.is_complete &= is_contained
        if _WAYS_INTO_JIT_FUNCTIONS.intersection(names_read(fn.__code__)):
            self._look_into_jit_functions()
        self.has_state |= any(_changes_state(instruction, fn.__code__) for instruction in dis.get_instructions(fn))
        self._watch(lambda: (fn.__code__, fn.__defaults__, fn.__kwdefaults__, len(vars(fn))))
        self._follow(fn, paths, local_names(fn.__code__))
        self._include_all((fn.__defaults__, fn.__kwdefaults__, *[vars(fn)] * bool(vars(fn))))

    def _include_members(self, kind: type) -> None:
        if is_library(kind) or _is_pythons(kind):
            self.is_complete &= is_library(kind) or kind.__module__ in _BASES_THAT_READ_NOTHING
            return
        members = vars(kind)
        self._watch(functools.partial(len, members))
        for name, member in list(members.items()):
            inner = member.__func__ if type(member) in (staticmethod, classmethod) else member
            is_function = isinstance(inner, FunctionType)
            if not is_function and (name[0] == name[-1] == "_" or name in ("_abc_impl", "_field_defaults")):
                continue  # Python's own notes on the class.
            self._watch_name(kind, members, name)
            if not (_is_pythons(inner) if is_function else is_field(member)):
                self.include(member)

    def _include_instance(self, value: Any) -> None:
        kind: Any = type(value)
        self.include(kind)
        if isinstance(value, tuple):
            self._include_all(tuple.__iter__(value))
        if isinstance(value, enum.Enum):
            self._watch(functools.partial(len, vars(value)))
            self._include_all([self._watch_name(value, vars(value), name) for name in vars(value)])
        elif hasattr(value, "__dict__"):
            self._watch(lambda: value.__dict__)
            self.include(vars(value))
        for name in slots_of(kind):
            self.has_state = True
            self._watch(functools.partial(getattr, value, name, MISSING))
            self.include(getattr(value, name, MISSING))


class PassReach(Reach):
    """Of a user's passes, short of the compiler that they call, and of the lists that they only log to."""

    _may_unwrap = True  # No frontend runs beside a pass.

    def _include_other(self, value: Any) -> None:
        home = home_of(value if isinstance(value, FunctionType | type | ModuleType) else type(value))
        if home.partition(".")[0] not in ("tilec", "mlir"):
            code = value.__code__ if isinstance(value, FunctionType) else None
            self._text.append(
                f"{home} {getattr(value, '__qualname__', '')} {code and (code.co_firstlineno, hash(code))}"
            )
            super()._include_other(value)

    def _follow(self, fn: FunctionType, paths: Iterable[Path], local_names: Collection[str]) -> None:
        super()._follow(
            fn, [path for path in paths if path[1:] not in (("append",), ("add",), ("extend",))], local_names
        )


def _public(attributes: dict[str, Any]) -> tuple[Any, ...]:
    """But for a jit function's text, which it stores when it is first compiled."""
    return tuple(item for name, item in attributes.items() if not name.startswith("_") and name not in ("src", "tree"))


def is_field(member: Any) -> bool:
    """Whether a member of a class only fetches a slot, or an item of a named tuple."""
    return type(member) is MemberDescriptorType or type(member).__name__ == "_tuplegetter"


def _changes_state(instruction: dis.Instruction, code: CodeType) -> bool:
    return instruction.opname == "STORE_ATTR" or (
        instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
    )


def _is_pythons(value: Any) -> bool:
    home = home_of(value)
    return home.partition(".")[0] in sys.stdlib_module_names or home.startswith("namedtuple_")


@functools.lru_cache(maxsize=4096)
def _scan(code: CodeType) -> tuple[tuple[Path, ...], bool]:
    """Each global or free name that the code reads; and whether those are its only ways to what is outside it."""
    paths: list[list[str]] = []
    current: list[str] = []
    is_contained = _WAYS_OUT.isdisjoint(code.co_names)
    for instruction in dis.get_instructions(code):
        is_contained &= instruction.opname not in _UNSEEN_EFFECTS
        if instruction.opname == "LOAD_GLOBAL":
            is_contained &= instruction.argval not in code.co_varnames
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append(current := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            current.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            current = []
    found = list(map(tuple, paths))
    own = {*code.co_varnames, *code.co_cellvars}
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        inner_paths, is_inner_contained = _scan(inner)
        is_contained &= is_inner_contained and all(p[0] not in own or p[0] in inner.co_freevars for p in inner_paths)
        found += inner_paths
    return tuple(dict.fromkeys(path for path in found if path[0] not in code.co_cellvars)), is_contained
