"""Calls: helpers are inlined, combiners become scalar functions, and mapped functions are widened to tiles."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.frontend.emission import Assertion, Emission, ir_type, only_scalars
from tilec.frontend.limits import MAX_CALL_DEPTH
from tilec.frontend.python_calls import bind, call_python
from tilec.frontend.reads import Reads
from tilec.frontend.scope import Position, Scope, Undefined
from tilec.frontend.statements import Statements
from tilec.frontend.stepping import WantsSteps
from tilec.ir import builder, types
from tilec.ir.locations import source_location
from tilec.ir.module import add_function
from tilec.ir.rewrite import erase
from tilec.ir.traverse import body_of, is_used, ops_in
from tilec.ir.upstream import If
from tilec.language.aggregates import Method
from tilec.language.arithmetic import maximum, where
from tilec.language.casts import convert
from tilec.language.constants import unwrap
from tilec.language.dependencies import Dependencies
from tilec.language.emitter import to_tensor
from tilec.language.function import TileFunction
from tilec.language.shapes import stretch, zeros
from tilec.language.values import Shape, describe, sequence, tensor
from tilec.options import Options

_COMPILER_KEYWORDS = ("_builder", "_generator", "_semantic")
"""A `tl.core.builtin` function hands these on to the language's functions, which here have no use for them."""


def symbol_name(name: str) -> str:
    """PTX names are ASCII."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"u{ord(match[0]):04x}", name)


class Translator(Emission):
    """The `Emitter` that the language's functions talk to while one kernel is read."""

    def __init__(self, module: ir.Module, options: Options, position: Position, dependencies: Dependencies) -> None:
        super().__init__(module, options, position)
        self.reads = Reads(dependencies, options, lambda: self._ops)
        self._combiners: dict[tuple[Any, ...], tuple[ir.Attribute, list[Assertion]]] = {}
        self._symbols = {symbol_name(position.scope.function.__name__)}

    def reader(self, scope: Scope) -> Statements:
        return Statements(self, scope, self.reads, self.call)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is breakpoint:
            if self.mark is None:
                raise WantsSteps("breakpoint()")
            return self.emit("tile.breakpoint", [], []) or None
        if isinstance(function, Method):
            function, args = function.function, (function.owner, *args)
        declared = function.signature.parameters if isinstance(function, TileFunction) else ()
        kwargs = {key: value for key, value in kwargs.items() if key not in _COMPILER_KEYWORDS or key in declared}
        if not isinstance(function, TileFunction):
            if isinstance(getattr(function, "fn", None), TileFunction):
                raise CompilationError("a helper takes only @tilec.jit; autotuning and heuristics belong to a launch")
            return call_python(function, args, kwargs, self.reads)
        if self.position.scope.depth >= MAX_CALL_DEPTH:
            raise CompilationError(
                f"calls nest more than {MAX_CALL_DEPTH} deep; helpers are inlined, so a constant must end recursion"
            )
        self.reads.enter(function)
        bound = bind(function.__name__, function.signature, args, kwargs)
        bound.apply_defaults()
        scope = Scope(function, {name: unwrap(value) for name, value in bound.arguments.items()}, self.position)
        for name, value in scope.layers[0].items():
            self.name(name, value, scope)
        result = self.reader(scope).read_function()
        if isinstance(result, Undefined):
            raise CompilationError(f"the result of {function.__name__} {result.reason}")
        return result

    def _call_on_scalars(
        self, role: str, function: Callable[..., Any], scalars: Sequence[tensor]
    ) -> tuple[list[tensor], list[Assertion]]:
        outer = self.scalar_role, self.assertions
        self.scalar_role, self.assertions = role, []
        results, assertions = sequence(self.call(function, *scalars)), self.assertions
        self.scalar_role, self.assertions = outer
        if any(to_tensor(result).shape for result in results):
            raise only_scalars(role)
        return [to_tensor(result) for result in results], assertions

    def _check(self, assertion: Assertion, holds: tensor) -> None:
        outer, self.position = self.position, assertion.position
        self.emit("tile.assert", [holds], [], message=assertion.message)
        self.position = outer

    def fold(
        self, name: str, tiles: Sequence[tensor], function: Callable[..., Any], shape: Shape, /, **attributes: Any
    ) -> list[tensor]:
        if not callable(function) and not isinstance(function, TileFunction):
            raise CompilationError(f"combine_fn must be a @tilec.jit function, not {describe(function)}")
        kinds = [tile.dtype for tile in tiles]
        if (key := (function, *kinds)) not in self._combiners:
            symbol = symbol_name("_".join([function.__name__.strip("_<>"), *map(str, kinds)]))
            while symbol in self._symbols:
                symbol += "_"
            self._symbols.add(symbol)
            self._combiners[key] = ir.FlatSymbolRefAttr.get(symbol), self._build_combiner(symbol, function, kinds)
        combiner, assertions = self._combiners[key]
        operands = [*tiles, zeros(tiles[0].shape, dtypes.int32)] if assertions else tiles
        results = self.emit(name, operands, [(x.dtype, shape) for x in operands], combiner=combiner, **attributes)
        for number, assertion in enumerate(assertions, 1):
            self._check(assertion, results[-1] != number)
        return results[: len(tiles)]

    def _build_combiner(
        self, name: str, function: Callable[..., Any], kinds: Sequence[DType], asserts: bool = False
    ) -> list[Assertion]:
        """One that `asserts` folds one more value: the number of an assertion that failed, or zero."""
        folded, count = [*kinds, dtypes.int32] if asserts else [*kinds], len(kinds)
        elements = [ir_type(dtype) for dtype in folded]
        with self.position.location():
            built = add_function(self.module, name, elements * 2, elements)
        with self.building(block := body_of(built)):
            scalars = [tensor(handle, dtype) for handle, dtype in zip(block.arguments, folded * 2, strict=True)]
            left, right = scalars[: len(folded)], scalars[len(folded) :]
            results, assertions = self._call_on_scalars("a combiner", function, left[:count] + right[:count])
            if len(results) != count:
                raise CompilationError(f"the combiner must return {count} values, and it returns {len(results)}")
            results = [convert(x, dtype) for x, dtype in zip(results, kinds)]
            _drop_tiles("a combiner", block, bool(assertions))
            if asserts:
                failed = maximum(left[-1], right[-1])
                for number, assertion in enumerate(assertions, 1):
                    failed = where(assertion.holds | (failed != 0), failed, number)
                results.append(failed)
            self.create("func.return", results, [])
        if assertions and not asserts:
            erase(built)
            return self._build_combiner(name, function, kinds, asserts=True)
        return assertions

    def map(self, function: Callable[..., Any], tiles: Sequence[tensor]) -> list[tensor]:
        shape, draft = tiles[0].shape, self.new_draft()
        scalars = [self.argument(draft, tensor(None, tile.dtype)) for tile in tiles]
        with self.inside(draft):
            results, assertions = self._call_on_scalars("a mapped function", function, scalars)
        _drop_tiles("a mapped function", draft.block, must_be_straight=True)

        # Its branches have become selects, so the same ops serve for whole tiles.
        widened = {scalar.handle: self.handle(tile) for scalar, tile in zip(scalars, tiles, strict=True)}
        for op in ops_in(draft.block):
            operands = [widened[operand] for operand in op.operands]
            attributes = {op.attributes[i].name: op.attributes[i].attr for i in range(len(op.attributes))}
            result_types = [types.tile_type(shape if operands else (), result.type) for result in op.results]
            copy = ir.Operation.create(op.name, result_types, operands, attributes, loc=op.location)
            with op.location:
                for old, new in zip(op.results, copy.results, strict=True):
                    widened[old] = new if operands else builder.splat(new, shape)

        def whole(x: tensor) -> tensor:
            return stretch(x, shape) if x.known is not None else tensor(widened[x.handle], x.dtype, shape)

        for assertion in assertions:
            self._check(assertion, whole(assertion.holds))
        return [whole(result) for result in results]


def _drop_tiles(role: str, block: ir.Block, must_be_straight: bool) -> None:
    """A scalar function may make a tile only to ask for its type."""
    for op in reversed(ops_in(block)):
        if any(map(types.is_tile, op.results)):
            if any(map(is_used, op.results)):
                raise only_scalars(role, source_location(op))
            erase(op)
        elif must_be_straight and isinstance(op, If):
            raise CompilationError(f"{role} cannot branch around inline PTX", source_location(op))
