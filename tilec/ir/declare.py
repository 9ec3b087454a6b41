"""How an op is declared: once, as a class. Its IRDL, its builder, its verifier and its reference page derive from that.

    class Fetch(Op, effect=Effect.READ):
        pointer: TileOperand
        buffer: BufferResult
        map: int = -1

`Fetch(pointer, type, map=0)` builds one. `fetch.pointer` reads an operand, and assigning to it replaces the operand.
"""

import ctypes
import inspect
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias, dataclass_transform

from mlir import ir

from tilec.ir.cache import note_edit

MAX_MIXED = 16
"""IRDL gives a variadic group one type, so a list of mixed types is this many optional values."""

# "any" is a scalar or a tile. A result is given to the builder as its type; a default spells a type that never varies.
Operand: TypeAlias = Annotated[ir.Value, "operand", "any"]
TileOperand: TypeAlias = Annotated[ir.Value, "operand", "tile"]
BufferOperand: TypeAlias = Annotated[ir.Value, "operand", "buffer"]
RingOperand: TypeAlias = Annotated[ir.Value, "operand", "ring"]
FlagOperand: TypeAlias = Annotated[ir.Value, "operand", "i1"]
IndexOperand: TypeAlias = Annotated[ir.Value, "operand", "i32"]
Operands: TypeAlias = Annotated[Sequence[ir.Value], "operand", "any"]
TileOperands: TypeAlias = Annotated[Sequence[ir.Value], "operand", "tile"]
IndexOperands: TypeAlias = Annotated[Sequence[ir.Value], "operand", "i32"]
Result: TypeAlias = Annotated[ir.Value, "result", "any"]
TileResult: TypeAlias = Annotated[ir.Value, "result", "tile"]
BufferResult: TypeAlias = Annotated[ir.Value, "result", "buffer"]
Results: TypeAlias = Annotated[Sequence[ir.Value], "result", "any"]
Symbol: TypeAlias = Annotated[str, "symbol"]


class Effect(Enum):
    NONE = "pure"
    READ = "reads memory"
    WRITE = "writes global memory"
    ORDERED = "keeps its place"


class Trait(IntEnum):
    ELEMENTWISE = auto()
    """Each element of a result depends only on the same element of each operand."""
    COPIES_ELEMENTS = auto()
    """Each element of the result is an element of an operand."""
    COMMUTATIVE = auto()
    TERMINATOR = auto()
    FILLS_BUFFER = auto()
    """It starts a copy from global memory into a ring's slot."""
    EXPLICIT = auto()
    """Before `map-tensor-cores`, only `tilec.language.hopper` makes it."""


class Invalid(Exception):
    """An op breaks its declaration."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


class ValueField:
    """A named operand or result. The last of its group may be a list."""

    def __init__(self, name: str, group: str, kind: str, position: int, is_list: bool, default: str | None) -> None:
        self.name, self.kind, self.is_list, self.default = name, default or kind, is_list, default
        self._group, self._position = f"{group}s", position

    def __get__(self, op: Any, owner: type) -> Any:
        values = getattr(op, self._group)
        return list(values)[self._position :] if self.is_list else values[self._position]

    def __set__(self, op: Any, value: ir.Value) -> None:
        op.set_operand(self._position, value)


class AttributeField:
    """Its kind is int, bool, str, tuple (of integers) or ir.FlatSymbolRefAttr. Without a default, it is required."""

    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        origin = typing.get_origin(annotation)
        self.name, self.default = name, default
        self.choices: tuple[str, ...] = typing.get_args(annotation) if origin is Literal else ()
        self.kind: Any = ir.FlatSymbolRefAttr if annotation == Symbol else str if self.choices else origin or annotation

    def __get__(self, op: Any, owner: type) -> Any:
        attributes = op.attributes
        return from_attribute(attributes[self.name]) if self.name in attributes else self.default

    def __set__(self, op: Any, value: Any) -> None:
        if value != self.default:
            set_attribute(op, self.name, value)
        else:
            remove_attribute(op, self.name)


_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _hash_by_identity(op: ir.Operation) -> int:
    return int(_address_in(op._CAPIPtr, b"mlir.ir.Operation._CAPIPtr")) >> 4


# MLIR 22 compares ops by identity but hashes them by content, so a set would lose an op as soon as it was edited.
ir.Operation.__hash__ = ir.OpView.__hash__ = _hash_by_identity
ir.Module.__hash__ = lambda module: _hash_by_identity(module.operation)

if TYPE_CHECKING:

    class _Handle:
        """What `ir.OpView` gives. The bindings have no stubs that mypy can use."""

        name: str
        operation: ir.Operation
        operands: ir.OpOperandList
        results: ir.OpResultList
        result: ir.Value
        regions: ir.RegionSequence
        attributes: ir.OpAttributeMap
        location: ir.Location

        def is_before_in_block(self, other: "_Handle") -> bool: ...

else:
    _Handle = ir.OpView

CLASSES: dict[str, type["Op"]] = {}
"""Every op that has a class, upstream's too."""
DECLARATIONS: dict[str, type["Op"]] = {}
"""The ops of the `tile` dialect."""


@dataclass_transform(eq_default=False)
class Op(_Handle):
    """A handle to an op. `class SomeName(Op)` declares `tile.some_name`, unless it is abstract or has a `name`."""

    effect: ClassVar[Effect] = Effect.ORDERED
    """Of the op itself, not of what its regions hold. `traverse.effect_of` also looks at its attributes."""
    traits: ClassVar[frozenset[Trait]] = frozenset()
    operand_fields: ClassVar[list[ValueField]] = []
    result_fields: ClassVar[list[ValueField]] = []
    attribute_fields: ClassVar[dict[str, AttributeField]] = {}
    _parameters: ClassVar[dict[str, tuple[Any, Any, bool]]] = {}
    _hash = 0

    def __init_subclass__(
        cls, name: str = "", effect: Effect | None = None, traits: Sequence[Trait] = (), abstract: bool = False
    ) -> None:
        cls.effect = effect or (Effect.NONE if cls.__base__ is Op else cls.effect)
        cls.traits = cls.traits | frozenset(traits)
        _declare_fields(cls)
        if not abstract:
            cls.name = name or "tile" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), cls.__name__)
            cls.name = cls.name.replace("tile_", "tile.", 1)
            CLASSES[cls.name] = cls
            if cls.name.startswith("tile."):
                DECLARATIONS[cls.name] = cls

    def __init__(self, *positional: Any, **named: Any) -> None:
        """Builds the op at the current insertion point and location."""
        order = [name for name, (_, _, is_keyword) in self._parameters.items() if not is_keyword]
        given = dict(zip(order, positional)) | named
        operands, results = (
            [item for field in fields for item in _listed(field, given.pop(field.name, field.default))]
            for fields in (self.operand_fields, self.result_fields)
        )
        types = [ir.Type.parse(type_) if isinstance(type_, str) else type_ for type_ in results]
        ir.OpView.__init__(self, create(self.name, operands, types, **given).operation)

    def __eq__(self, other: object) -> bool:
        """The bindings raise when an op is compared with None."""
        return other is not None and bool(ir.OpView.__eq__(self, other))

    def __hash__(self) -> int:
        self._hash = self._hash or _hash_by_identity(self)
        return self._hash

    @property
    def parent(self) -> "Op":
        """None for a module."""
        parent = self.operation.parent
        return parent and typed(parent)

    @property
    def block(self) -> ir.Block:
        return self.operation.block

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    def set_operand(self, index: int, value: ir.Value) -> None:
        note_edit()
        self.operands[index] = value

    def move_before(self, other: "Op") -> None:
        note_edit()
        self.operation.move_before(other)

    def check(self) -> None:
        """Raises Invalid for what the kinds of its operands and results cannot say."""


def _listed(field: ValueField, given: Any) -> Any:
    return given if field.is_list else [given]


def _declare_fields(cls: type[Op]) -> None:
    """Replaces each annotation by a field. A subclass's come after its base's, unless they have the same name."""
    cls._parameters, is_keyword = dict(cls._parameters), False
    for name, annotation in inspect.get_annotations(cls, eval_str=True).items():
        is_keyword |= annotation is KW_ONLY
        if annotation is not KW_ONLY and not str(annotation).startswith("typing.ClassVar"):
            cls._parameters[name] = annotation, vars(cls).get(name), is_keyword
    groups: dict[str, list[ValueField]] = {"operand": [], "result": []}
    cls.operand_fields, cls.result_fields, cls.attribute_fields = groups["operand"], groups["result"], {}
    for name, (annotation, default, _) in cls._parameters.items():
        group, *kind = getattr(annotation, "__metadata__", [None])
        if group in groups:
            is_list = typing.get_origin(annotation.__origin__) is Sequence
            groups[group].append(ValueField(name, group, kind[0], len(groups[group]), is_list, default))
            if name != "result":  # MLIR has that one.
                setattr(cls, name, groups[group][-1])
            elif name in vars(cls):
                delattr(cls, name)
        else:
            cls.attribute_fields[name] = AttributeField(name, annotation, default)
            setattr(cls, name, cls.attribute_fields[name])


def typed(op: ir.Operation) -> Op:
    """Any handle to an op, as an instance of the op's class."""
    if isinstance(op, Op):
        return op
    operation = op.operation  # Upstream's class for a function gives its symbol as `name`.
    view: Op = _allocate(CLASSES.get(operation.name, Op))
    _attach(view, operation)
    return view


_allocate: Any = ir.OpView.__new__
_attach = ir.OpView.__init__


def segment_sizes(name: str, operands: int, results: int) -> dict[str, ir.Attribute]:
    """The attributes by which MLIR tells which places of an op's lists are used."""
    declared, sizes = DECLARATIONS[name], {}
    for group, fields, count in (
        ("operand", declared.operand_fields, operands),
        ("result", declared.result_fields, results),
    ):
        if fields and fields[-1].is_list:
            used = [int(index < count) for index in range(len(fields) - 1 + MAX_MIXED)]
            sizes[f"{group}SegmentSizes"] = ir.DenseI32ArrayAttr.get(used)
    return sizes


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    /,
    **attributes: Any,
) -> Op:
    """Any op, by name. Attributes may be Python values. A tile op leaves out those that have their default."""
    if declared := DECLARATIONS.get(name):
        for key, field in declared.attribute_fields.items():
            if key in attributes and field.default is not None and attributes[key] == field.default:
                del attributes[key]
            elif field.kind is ir.FlatSymbolRefAttr and isinstance(attributes.get(key), str):
                attributes[key] = ir.FlatSymbolRefAttr.get(attributes[key])
        attributes |= segment_sizes(name, len(operands), len(results))
    note_edit()
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    return typed(ir.Operation.create(name, list(results), list(operands), converted, regions=regions))


def to_attribute(value: Any) -> ir.Attribute:
    """Integers in a tuple become a dense array. Any other sequence, and a dictionary, may nest."""
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    if isinstance(value, tuple) and all(isinstance(item, int) for item in value):
        return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get(list(map(to_attribute, value)))


def from_attribute(stored: ir.Attribute) -> Any:
    if isinstance(stored, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return stored.value
    return tuple(stored) if isinstance(stored, ir.DenseI64ArrayAttr) else stored


def plain_data(stored: Any) -> Any:
    """Like `from_attribute`, through arrays and dictionaries."""
    if isinstance(stored, ir.DictAttr):
        return {entry.name: plain_data(entry.attr) for entry in stored}
    return list(map(plain_data, stored)) if isinstance(stored, ir.ArrayAttr) else from_attribute(stored)


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    """An op's attribute as a Python value; if absent, its declared default, else `default`."""
    attributes = op.attributes
    if name in attributes:
        return from_attribute(attributes[name])
    declared = DECLARATIONS.get(op.operation.name)
    return declared.attribute_fields[name].default if declared and name in declared.attribute_fields else default


def set_attribute(op: ir.Operation, name: str, value: Any) -> None:
    note_edit()
    op.attributes[name] = to_attribute(value)


def remove_attribute(op: ir.Operation, name: str) -> None:
    if name in op.attributes:
        note_edit()
        del op.attributes[name]
