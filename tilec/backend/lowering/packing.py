"""Between elements and the registers that instructions take."""

from collections.abc import Sequence

from mlir import ir

from tilec.backend.lowering.emitter import Emitter
from tilec.ir.context import per_context
from tilec.ir.types import ELEMENT_BITS, POINTER, element_name, element_of, named

GLOBAL_POINTER, SHARED_POINTER = "!llvm.ptr<1>", "!llvm.ptr<3>"
_CONSTRAINTS = {"i1": "b", "i16": "h", "f16": "h", "bf16": "h", "i32": "r", "f32": "f", "i64": "l", "f64": "d"}


def register_type(item: ir.Type | ir.Value) -> ir.Type:
    """What carries one element of a tile IR type. LLVM has no fp8."""
    name = element_name(item)
    return named(GLOBAL_POINTER) if name == POINTER else named("i8") if name.startswith("f8") else element_of(item)


@per_context
def width_of(type_: ir.Type) -> int:
    """In memory, in bytes."""
    return max(ELEMENT_BITS.get(element_name(type_), 64) // 8, 1)


def constraint_of(type_: ir.Type) -> str:
    return _CONSTRAINTS.get(element_name(type_), "l")


@per_context
def vector_of(type_: ir.Type, count: int) -> ir.Type:
    return ir.VectorType.get([count], type_) if count > 1 else type_


class Packer:
    """Packing what was just unpacked gives back the original, so narrow elements pass through untouched."""

    def __init__(self, emitter: Emitter) -> None:
        self._emit = emitter
        self._origins: dict[tuple[ir.Value, ...], ir.Value] = {}

    def is_packed(self, values: Sequence[ir.Value]) -> bool:
        return tuple(values) in self._origins

    def vector(self, values: Sequence[ir.Value]) -> ir.Value:
        if len(values) == 1:
            return values[0]
        if (origin := self._origins.get(tuple(values))) is not None:
            return origin
        emit = self._emit
        vector = emit.nullary("llvm.mlir.poison", vector_of(values[0].type, len(values)))
        for index, value in enumerate(values):
            vector = emit.pure("llvm.insertelement", [vector, value, emit.value(index)], vector.type)
        return vector

    def elements(self, vector: ir.Value) -> list[ir.Value]:
        type_, emit = vector.type, self._emit
        if not isinstance(type_, ir.VectorType):
            return [vector]
        element = type_.element_type
        values = [emit.pure("llvm.extractelement", [vector, emit.value(i)], element) for i in range(type_.shape[0])]
        self._origins[tuple(values)] = vector
        return values

    def bitcast(self, value: ir.Value, type_: ir.Type) -> ir.Value:
        if value.type == type_:
            return value
        source = value.owner
        if not isinstance(source, ir.Block) and source.name == "llvm.bitcast" and source.operands[0].type == type_:
            return source.operands[0]
        return self._emit.pure("llvm.bitcast", [value], type_)

    def word_types(self, element: ir.Type, count: int) -> list[ir.Type]:
        """Integers of 32 bits, or one of fewer if that is all, or of 64 for such elements."""
        width = width_of(element)
        word = min(max(width, 4), width * count)
        return [named(f"i{word * 8}")] * (width * count // word)

    def words(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        emit, element = self._emit, values[0].type
        types = self.word_types(element, len(values))
        if element == emit.i1:
            values = [emit.pure("arith.extui", [value], emit.i8) for value in values]
        elif element == named(GLOBAL_POINTER):
            values = [emit.pure("llvm.ptrtoint", [value], emit.i64) for value in values]
        each = len(values) // len(types)
        return [self.bitcast(self.vector(values[i * each : (i + 1) * each]), word) for i, word in enumerate(types)]

    def unpack(self, words: Sequence[ir.Value], element: ir.Type) -> list[ir.Value]:
        emit = self._emit
        if element == named(GLOBAL_POINTER):
            return [emit.pure("llvm.inttoptr", [word], element) for word in words]
        if element == emit.i1:
            return [emit.compare("ne", byte, 0) for byte in self.unpack(words, emit.i8)]
        vector = vector_of(element, width_of(words[0].type) // width_of(element))
        return [value for word in words for value in self.elements(self.bitcast(word, vector))]

    def byte_in_word(self, value: ir.Value) -> tuple[ir.Value, int]:
        """A word that holds an integer's lowest byte, and its place there."""
        source = value.owner
        if not isinstance(source, ir.Block) and source.name == "llvm.extractelement":
            vector, index = source.operands
            if vector.type == vector_of(self._emit.i8, 4):
                return self.bitcast(vector, self._emit.i32), int(self._emit.number(index) or 0)
        return self.full_words(value)[0], 0

    def full_words(self, value: ir.Value) -> list[ir.Value]:
        """One element as one or two i32, for shuffles."""
        (word,), emit = self.words([value]), self._emit
        if word.type == emit.i64:
            return self.elements(self.bitcast(word, vector_of(emit.i32, 2)))
        return [word if word.type == emit.i32 else emit.pure("arith.extui", [word], emit.i32)]

    def from_full_words(self, words: Sequence[ir.Value], element: ir.Type) -> ir.Value:
        (type_,), word = self.word_types(element, 1), self.vector(words)
        word = self.bitcast(word, type_) if width_of(type_) >= 4 else self._emit.pure("arith.trunci", [word], type_)
        return self.unpack([word], element)[0]
