"""Calls: helpers are inlined, combiners become scalar functions, and mapped functions are widened to tiles."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.frontend.emission import Emission, ir_type
from tilec.frontend.limits import MAX_CALL_DEPTH
from tilec.frontend.python_calls import bind, call_python
from tilec.frontend.reads import Reads
from tilec.frontend.scope import Position, Scope, Undefined
from tilec.frontend.statements import Statements
from tilec.ir import builder, types
from tilec.ir.module import add_function
from tilec.ir.traverse import body_of, ops_in
from tilec.language.casts import convert
from tilec.language.constants import unwrap
from tilec.language.dependencies import Dependencies
from tilec.language.emitter import to_tensor
from tilec.language.function import TileFunction
from tilec.language.shapes import stretch
from tilec.language.values import describe, sequence, tensor
from tilec.options import Options


def symbol_name(name: str) -> str:
    """PTX names are ASCII."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"u{ord(match[0]):04x}", name)


class Translator(Emission):
    """The `Emitter` that the language's functions talk to while one kernel is read."""

    def __init__(self, module: ir.Module, options: Options, position: Position, dependencies: Dependencies) -> None:
        super().__init__(module, options, position)
        self.reads = Reads(dependencies, options, lambda: self._ops)
        self._combiners: dict[tuple[Any, ...], ir.Attribute] = {}
        self._symbols = {symbol_name(position.scope.function.__name__)}

    def reader(self, scope: Scope) -> Statements:
        return Statements(self, scope, self.reads, self.call)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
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

    @contextmanager
    def _scalars_only(self, role: str) -> Iterator[None]:
        outer, self.scalar_role = self.scalar_role, role
        yield
        self.scalar_role = outer

    def combiner(self, function: Callable[..., Any], dtypes: Sequence[DType]) -> object:
        if not callable(function) and not isinstance(function, TileFunction):
            raise CompilationError(f"combine_fn must be a @tilec.jit function, not {describe(function)}")
        key = (function, *dtypes)
        if key not in self._combiners:
            name = symbol_name("_".join([function.__name__.strip("_<>"), *map(str, dtypes)]))
            while name in self._symbols:
                name += "_"
            self._symbols.add(name)
            self._build_combiner(name, function, dtypes)
            self._combiners[key] = ir.FlatSymbolRefAttr.get(name)
        return self._combiners[key]

    def _build_combiner(self, name: str, function: Callable[..., Any], dtypes: Sequence[DType]) -> None:
        elements = [ir_type(dtype) for dtype in dtypes]
        with self.position.location():
            block = body_of(add_function(self.module, name, elements * 2, elements))
        with self.building(block), self._scalars_only("a combiner"):
            scalars = [tensor(handle, dtype) for handle, dtype in zip(block.arguments, [*dtypes] * 2, strict=True)]
            results = sequence(self.call(function, *scalars))
            if len(results) != len(dtypes):
                raise CompilationError(f"the combiner must return {len(dtypes)} values, and it returns {len(results)}")
            self.create("func.return", [convert(to_tensor(x), dtype) for x, dtype in zip(results, dtypes)], [])

    def map(self, function: Callable[..., Any], tiles: Sequence[tensor]) -> list[tensor]:
        shape, draft = tiles[0].shape, self.new_draft()
        scalars = [self.argument(draft, tensor(None, tile.dtype)) for tile in tiles]
        with self.inside(draft), self._scalars_only("a mapped function"):
            results = [to_tensor(result) for result in sequence(self.call(function, *scalars))]

        # Its branches have become selects, so the same ops serve for whole tiles.
        widened = {scalar.handle: self.handle(tile) for scalar, tile in zip(scalars, tiles, strict=True)}
        for op in ops_in(draft.block):
            if len(op.regions):
                raise CompilationError("a mapped function cannot branch around inline PTX")
            operands = [widened[operand] for operand in op.operands]
            attributes = {op.attributes[i].name: op.attributes[i].attr for i in range(len(op.attributes))}
            result_types = [types.tile_type(shape if operands else (), result.type) for result in op.results]
            copy = ir.Operation.create(op.name, result_types, operands, attributes, loc=op.location)
            with op.location:
                for old, new in zip(op.results, copy.results, strict=True):
                    widened[old] = new if operands else builder.splat(new, shape)
        return [
            stretch(x, shape) if x.known is not None else tensor(widened[x.handle], x.dtype, shape) for x in results
        ]
