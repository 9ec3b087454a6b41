"""Emits one thread's scalar code, folding index arithmetic and merging common subexpressions as it goes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir

from tilec.ir.context import per_context
from tilec.ir.declare import to_attribute
from tilec.ir.types import FLOAT_BITS, INTEGER_BITS, element_name, named
from tilec.ir.upstream import INTEGER_PREDICATES

Index: TypeAlias = ir.Value | int
"""An i32 that is not negative, or one known at compile time."""
Condition: TypeAlias = ir.Value | bool
Arm: TypeAlias = Callable[[], list[ir.Value]]

ROLLED = "#llvm.loop_annotation<unroll = <disable = true>>"
SCOPE_ATTRIBUTES: dict[str, dict[str, Any]] = {"cta": {"syncscope": "block"}, "gpu": {"syncscope": "device"}, "sys": {}}
# The LLVM dialect stores its enumerations as numbers. These are the members that the lowering uses.
ORDERINGS = {"relaxed": 2, "acquire": 4, "acq_rel": 6}
_ATOMIC_OPERATORS = {"add": 1, "fadd": 11, "fmax": 13, "fmin": 14}
_DYNAMIC_INDEX = f"array<i32: {-(2**31)}>"


@per_context
def parsed(text: str) -> ir.Attribute:
    return ir.Attribute.parse(text)


def i32_attribute(number: int) -> ir.Attribute:
    return parsed(f"{number} : i32")


def segments(*sizes: int) -> ir.Attribute:
    """How many operands each of an op's groups has."""
    return parsed(f"array<i32: {', '.join(map(str, sizes))}>")


@per_context
def _struct(types: tuple[ir.Type, ...]) -> ir.Type:
    return named(f"!llvm.struct<({', '.join(map(str, types))})>")


@dataclass
class _Scope:
    point: ir.InsertionPoint
    depth: int = 0


class Emitter:
    def __init__(self, entry: ir.Block) -> None:
        self._scopes = [_Scope(ir.InsertionPoint(entry))]
        self._memo: dict[Hashable, tuple[_Scope, Any]] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._numbers: dict[ir.Value, float] = {}
        self.i1, self.i8, self.i16, self.i32, self.i64, self.f32 = map(named, ("i1", "i8", "i16", "i32", "i64", "f32"))

    @property
    def depth(self) -> int:
        return len(self._scopes)

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Emits into an enclosing block, just before the loop or branch that is being filled."""
        scopes, self._scopes = self._scopes, self._scopes[:depth]
        try:
            yield
        finally:
            self._scopes = scopes

    @contextmanager
    def inside(self, op: ir.Operation, region: int, arguments: Sequence[ir.Type] = ()) -> Iterator[list[ir.Value]]:
        block, outer = op.regions[region].blocks.append(*arguments), self._scopes[-1]
        point, outer.point = outer.point, ir.InsertionPoint(op)
        self._scopes.append(_Scope(ir.InsertionPoint(block), self.depth))
        yield list(block.arguments)
        self._scopes.pop()
        outer.point = point

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True or self.number(condition) == 1:
            yield
            return
        with self.inside(self.op("scf.if", [self.value(condition, self.i1)], regions=2), 0):
            yield
            self.op("scf.yield")

    def either(self, condition: Condition, then: Arm, otherwise: Arm, types: Sequence[ir.Type]) -> list[ir.Value]:
        if condition is True:
            return then()
        branch = self.op("scf.if", [self.value(condition, self.i1)], types, regions=2)
        for region, arm in enumerate((then, otherwise)):
            with self.inside(branch, region):
                self.op("scf.yield", arm())
        return list(branch.results)

    def recall(self, key: Hashable) -> Any:
        """What was remembered in this block or in one around it."""
        if entry := self._memo.get(key):
            scope, scopes = entry[0], self._scopes
            if scope.depth < len(scopes) and scopes[scope.depth] is scope:
                return entry[1]
        return None

    def keep(self, key: Hashable, found: Any) -> Any:
        self._memo[key] = self._scopes[-1], found
        return found

    def remember(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        return self.keep(key, compute()) if (found := self.recall(key)) is None else found

    def op(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        /,
        regions: int = 0,
        **attributes: Any,
    ) -> ir.Operation:
        stored = {key: to_attribute(value) for key, value in attributes.items()} if attributes else None
        return ir.Operation.create(name, results, operands, stored, None, regions, None, self._scopes[-1].point)

    def pure(self, name: str, operands: Sequence[ir.Value], result: ir.Type, /, **attributes: Any) -> ir.Value:
        key = (name, result, *operands, *attributes.values())
        if (found := self.recall(key)) is None:
            found = self.keep(key, self.op(name, operands, [result], **attributes).result)
        return found

    def constant(self, number: float, type_: ir.Type) -> ir.Value:
        if (known := self._constants.get(key := (repr(number), type_))) is not None:
            return known
        name = element_name(type_)
        if name in FLOAT_BITS:
            literal = ir.FloatAttr.get(type_, number)
        else:
            half = 1 << (INTEGER_BITS[name] - 1)
            literal = ir.IntegerAttr.get(type_, (int(number) + half) % (2 * half) - half)
        with self.outside(1):
            value = self._constants[key] = self.pure("arith.constant", [], type_, value=literal)
        self._numbers[value] = number
        return value

    def nullary(self, name: str, type_: ir.Type, **attributes: Any) -> ir.Value:
        if (known := self._constants.get(key := (name, type_, *attributes.values()))) is None:
            with self.outside(1):
                known = self._constants[key] = self.op(name, [], [type_], **attributes).result
        return known

    def number(self, item: ir.Value | float) -> float | None:
        return self._numbers.get(item) if isinstance(item, ir.Value) else item

    def value(self, item: ir.Value | float, type_: ir.Type | None = None) -> ir.Value:
        return item if isinstance(item, ir.Value) else self.constant(item, type_ or self.i32)

    def arith(self, name: str, left: ir.Value | float, right: ir.Value | float) -> ir.Value:
        type_ = left.type if isinstance(left, ir.Value) else getattr(right, "type", self.i32)
        return self.pure(f"arith.{name}", [self.value(left, type_), self.value(right, type_)], type_)

    def add(self, *terms: Index) -> Index:
        known = sum(term for term in terms if isinstance(term, int))
        total, *rest = [term for term in terms if not isinstance(term, int)] + [known] * bool(known) or [0]
        for term in rest:
            total = self.arith("addi", total, term)
        return total

    def mul(self, index: Index, factor: int) -> Index:
        if isinstance(index, int) or factor in (0, 1):
            return index * factor if isinstance(index, int) else index if factor else 0
        return self.arith("muli", index, factor)

    def div(self, index: Index, divisor: int) -> Index:
        if isinstance(index, int):
            return index // divisor
        return index if divisor == 1 else self.arith("divui", index, divisor)

    def rem(self, index: Index, divisor: int) -> Index:
        if isinstance(index, int):
            return index % divisor
        return 0 if divisor == 1 else self.arith("remui", index, divisor)

    def xor(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left ^ right
        return left if isinstance(right, int) and not right else self.arith("xori", left, right)

    def compare(self, predicate: str, left: Index, right: Index) -> ir.Value:
        left = self.value(left)
        operands = [left, self.value(right, left.type)]
        return self.pure("arith.cmpi", operands, self.i1, predicate=INTEGER_PREDICATES.index(predicate))

    def both(self, *conditions: Condition) -> Condition:
        combined: Condition = True
        for condition in conditions:
            if self.number(condition) == 0:
                return False
            if self.number(condition) is None:
                combined = condition if combined is True else self.arith("andi", combined, condition)
        return combined

    def select(self, condition: ir.Value, if_true: Index, if_false: Index) -> ir.Value:
        type_ = next((item.type for item in (if_true, if_false) if isinstance(item, ir.Value)), self.i32)
        return self.pure("arith.select", [condition, self.value(if_true, type_), self.value(if_false, type_)], type_)

    def offset(self, pointer: ir.Value, index: Index, element: ir.Type | None = None) -> ir.Value:
        """A pointer moved by bytes, or by elements of a type."""
        if self.number(index) == 0:
            return pointer
        return self.pure(
            "llvm.getelementptr", [pointer, self.value(index)], pointer.type,
            rawConstantIndices=parsed(_DYNAMIC_INDEX), elem_type=ir.TypeAttr.get(element or self.i8),
        )  # fmt: skip

    def load(self, pointer: ir.Value, type_: ir.Type, alignment: int = 4) -> ir.Value:
        return self.op("llvm.load", [pointer], [type_], alignment=alignment).result

    def store(self, pointer: ir.Value, value: Index, alignment: int = 4) -> None:
        self.op("llvm.store", [self.value(value), pointer], alignment=alignment)

    def read_modify_write(self, kind: str, pointer: ir.Value, value: ir.Value, order: str, scope: str) -> ir.Value:
        options = {"bin_op": _ATOMIC_OPERATORS[kind], "ordering": ORDERINGS[order], **SCOPE_ATTRIBUTES[scope]}
        return self.op("llvm.atomicrmw", [pointer, value], [value.type], **options).result

    def cell(self, type_: ir.Type | None = None, count: int = 1) -> ir.Value:
        """A thread's own variable, which LLVM turns back into values."""
        with self.outside(1):
            element = ir.TypeAttr.get(type_ or self.i32)
            return self.op("llvm.alloca", [self.value(count)], [named("!llvm.ptr")], elem_type=element).result

    def intrinsic(self, name: str, operands: Sequence[ir.Value], result: ir.Type) -> ir.Value:
        return self.pure(
            "llvm.call_intrinsic", operands, result,
            intrin=f"llvm.{name}", operandSegmentSizes=segments(len(operands), 0), op_bundle_sizes=parsed("array<i32>"),
        )  # fmt: skip

    def ptx(
        self,
        text: str,
        constraints: Sequence[str],
        operands: Sequence[ir.Value],
        results: Sequence[ir.Type] = (),
        pure: bool = False,
    ) -> list[ir.Value]:
        types = [_struct(tuple(results))] if len(results) > 1 else list(results)
        effects = {} if pure else {"has_side_effects": parsed("unit")}
        call = self.op(
            "llvm.inline_asm", operands, types, asm_string=text, constraints=",".join(constraints), **effects
        )
        return self.fields(call.result, results) if len(results) > 1 else list(call.results)

    def fields(self, struct: ir.Value, types: Sequence[ir.Type]) -> list[ir.Value]:
        positions = (parsed(f"array<i64: {index}>") for index in range(len(types)))
        return [
            self.op("llvm.extractvalue", [struct], [t], position=p).result
            for t, p in zip(types, positions, strict=True)
        ]
