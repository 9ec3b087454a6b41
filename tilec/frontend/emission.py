"""Builds the IR that the language's functions ask for, within the limits on a kernel's size."""

import ast
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlir import ir

from tilec.dtypes import DType
from tilec.errors import CompilationError, SourceLocation
from tilec.frontend import folding
from tilec.frontend.limits import MAX_NESTING, MAX_OPS, MAX_STEPS
from tilec.frontend.scope import Position, Scope
from tilec.frontend.structure import tensors_in
from tilec.ir import builder, types
from tilec.ir.declare import DECLARATIONS, MAX_MIXED, Effect
from tilec.ir.names import escaped, set_name
from tilec.ir.traverse import ops_in
from tilec.ir.upstream import FLOAT_PREDICATES, INTEGER_PREDICATES
from tilec.language.shapes import item
from tilec.language.values import Shape, Withheld, tensor
from tilec.options import Options

_LONGEST_NAME = 80
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
_PREDICATES = {"arith.cmpi": INTEGER_PREDICATES, "arith.cmpf": FLOAT_PREDICATES}


def ir_type(dtype: DType, shape: Shape = ()) -> ir.Type:
    if not dtype.mlir:
        raise CompilationError(f"no value can have the type {dtype}")
    if math.prod(shape) > types.MAX_TILE_ELEMENTS:
        raise CompilationError(
            f"a tile of shape {list(shape)} has {math.prod(shape):,} elements, and the limit is "
            f"{types.MAX_TILE_ELEMENTS:,}; use smaller tiles and a loop"
        )
    return types.tile_type(shape, types.named(dtype.mlir))


@dataclass
class Draft:
    """A block that is filled before the op that will own it exists, since that op's results depend on it."""

    block: ir.Block
    ops: int = 0
    tile_ops: int = 0
    hazards: int = 0
    """Ops that must not run where the program would not have run them."""
    guard: tuple[tensor, bool] | None = None
    """In a scalar function, where both arms of a branch run: its condition, and what that is when this arm counts."""


class Assertion(NamedTuple):
    """One that a scalar function makes, which is checked on the whole tile afterwards."""

    holds: tensor
    message: str
    position: Position


class Emission:
    """Known scalars have no IR of their own: each use gets a constant, so they are valid in any region."""

    def __init__(self, module: ir.Module, options: Options, position: Position) -> None:
        self.module = module
        self.options = options
        self.position = position
        self.scalar_role = ""
        """What the scalar function being built is for, if one is."""
        self.assertions: list[Assertion] = []
        self.mark: Callable[[Scope, ast.stmt], None] | None = None
        """Called before each statement of a kernel that has a breakpoint."""
        self.keeping_loops: Collection[ast.stmt] = ()
        """Those whose own variables are read after them."""
        self._drafts: list[Draft] = []
        self._steps = 0
        self._ops = 0
        self._shelf: ir.Operation = None
        self._named: dict[int, tuple[int, ir.Value]] = {}
        """By a handle's `id`: the depth of the call that named it, and the handle, so that the `id` stays its own."""

    @contextmanager
    def building(self, block: ir.Block) -> Iterator[None]:
        """Fills a function. Its drafts wait in an op inside it, so that an error leaves nothing outside the module."""
        outer = self._shelf, self._drafts
        self._drafts = [Draft(block)]
        with ir.InsertionPoint(block):
            self._shelf = self.create("scf.execute_region", [], [], 1)
            self._drafts = [Draft(block)]
            yield
            self._shelf.erase()
        self._shelf, self._drafts = outer

    def new_draft(self) -> Draft:
        return Draft(self._shelf.regions[0].blocks.append())

    @contextmanager
    def inside(self, draft: Draft) -> Iterator[None]:
        if len(self._drafts) > MAX_NESTING:
            raise CompilationError(f"run-time branches, loops and early exits nest more than {MAX_NESTING} deep here")
        self._drafts.append(draft)
        with ir.InsertionPoint(draft.block):
            yield
        self._drafts.pop()

    def hoist(self, draft: Draft) -> None:
        """Runs a draft's ops unconditionally."""
        current = self._drafts[-1]
        for op in ops_in(draft.block):
            current.block.append(op)
        current.ops += draft.ops
        current.tile_ops += draft.tile_ops
        current.hazards += draft.hazards

    def argument(self, draft: Draft, model: tensor) -> tensor:
        handle = draft.block.add_argument(ir_type(model.dtype, model.shape), self.position.location())
        return tensor(handle, model.dtype, model.shape)

    def name(self, variable: str, value: Any, scope: Scope) -> None:
        """Names a value in the IR after the first variable to hold it. A caller's variable replaces its helper's."""
        for index, part in enumerate(tensors_in(value)):
            if part.known is None and scope.depth < self._named.get(id(part.handle), (math.inf,))[0]:
                self._named[id(part.handle)] = scope.depth, part.handle
                set_name(part.handle, escaped(variable[:_LONGEST_NAME] + ("" if part is value else f"_{index}")))

    def handle(self, value: tensor) -> ir.Value:
        if isinstance(value.handle, Withheld):
            raise CompilationError(value.handle.refusal)
        if value.known is None:
            return value.handle
        with self.position.location():
            return builder.constant(value.known, ir_type(value.dtype))

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise CompilationError(
                f"the kernel has over {MAX_STEPS:,} statements once unrolled; use range in place of tl.static_range"
            )

    def _count_op(self) -> None:
        self._ops += 1
        if self._ops > MAX_OPS:
            raise CompilationError(
                f"the kernel has over {MAX_OPS:,} operations once it is unrolled; use range in place of tl.static_range"
            )

    def create(
        self, name: str, operands: Sequence[tensor], results: Sequence[ir.Type], regions: int = 0, /, **attributes: Any
    ) -> ir.Operation:
        self._count_op()
        draft = self._drafts[-1]
        draft.ops += 1
        draft.hazards += regions > 0
        handles = [self.handle(operand) for operand in operands]
        with self.position.location():
            return builder.create(name, handles, results, regions, **attributes)

    def constant(self, number: float, dtype: DType) -> tensor:
        return folding.known(number, dtype)

    def emit(
        self, name: str, operands: Sequence[tensor], results: Sequence[tuple[DType, Shape]], /, **attributes: Any
    ) -> list[tensor]:
        if len(results) == 1 and (folded := folding.fold(name, operands, results[0][0], attributes)) is not None:
            self._count_op()
            return [folded]
        if max(len(operands), len(results)) > MAX_MIXED:
            raise CompilationError(f"one operation can take or give at most {MAX_MIXED} tiles")
        if name in _PREDICATES:
            attributes["predicate"] = _PREDICATES[name].index(attributes["predicate"])

        declared = DECLARATIONS.get(name)
        has_effect = declared is not None and (declared.effect is not Effect.NONE or not attributes.get("pure", True))
        makes_tile = any(shape for _, shape in results)
        may_divide_by_zero = name in _DIVISIONS and not operands[1].known
        if self.scalar_role and name == "tile.assert":
            self._defer_assertion(operands[0], attributes["message"])
            return []
        if self.scalar_role and has_effect:
            raise only_scalars(self.scalar_role)
        if self.scalar_role and may_divide_by_zero:
            # Both arms of its branches run, and the one not taken must not divide by zero.
            operands, may_divide_by_zero = [operands[0], operands[1] + (operands[1] == 0)], False
        self._drafts[-1].hazards += has_effect or may_divide_by_zero or name == "tile.inline_ptx"
        self._drafts[-1].tile_ops += makes_tile and not self.scalar_role

        op = self.create(name, operands, [ir_type(*result) for result in results], **attributes)
        return [tensor(handle, *result) for handle, result in zip(op.results, results, strict=True)]

    def _defer_assertion(self, holds: tensor, message: str) -> None:
        for condition, taken in (draft.guard for draft in self._drafts if draft.guard):
            holds = holds | (~condition if taken else condition)
        self.assertions.append(Assertion(item(holds), message, self.position))

    def results_of(self, op: ir.Operation, models: Sequence[tensor]) -> list[tensor]:
        return [tensor(handle, model.dtype, model.shape) for handle, model in zip(op.results, models, strict=True)]


def only_scalars(role: str, where: SourceLocation | None = None) -> CompilationError:
    return CompilationError(f"{role} can only compute with scalars: no tiles, memory or printing", where)


def types_of(values: Sequence[tensor]) -> list[ir.Type]:
    return [ir_type(value.dtype, value.shape) for value in values]
