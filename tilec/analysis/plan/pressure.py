"""Liveness of tiles: which are in registers together, and which in shared memory."""

from collections import Counter
from typing import NamedTuple

from mlir import ir

from tilec.analysis.plan.tiles import Place, Tiles
from tilec.ir.declare import Op
from tilec.ir.ops import Dot, Fold, Load, Permute, Rearrangement
from tilec.ir.traverse import arithmetic_of, blocks_of, ops_in, owner_of, producer, walk
from tilec.ir.types import bytes_of, is_tile, total_bytes
from tilec.ir.upstream import Control, Loop


class Moment(NamedTuple):
    """What is live at one op."""

    op: Op
    held: Counter[Place | None]
    """The bytes of one element, summed over the tiles in each place."""
    shared_bytes: int
    """Of operands that wait for their dots."""
    in_slots: int
    """How many of those bytes the op's own block has fetched."""
    deferrable: Counter[Place | None]
    """The part of `held` that `ptxas` saves before it spills, by leaving loads as they came until the others start,
    or by taking those after a loop of dots a few elements at a time."""


def moments_of(kernel: Op, tiles: Tiles) -> list[Moment]:
    """At the ops that need whole tiles. Between them, `ptxas` takes elementwise work a few elements at a time."""
    liveness = _Liveness(tiles)
    liveness.block(blocks_of(kernel)[0], set())
    return liveness.moments


class _Liveness:
    """A use is a value, and whether it is read from shared memory."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self.moments: list[Moment] = []

    def block(self, block: ir.Block, after: set[tuple[ir.Value, bool]]) -> set[tuple[ir.Value, bool]]:
        live = set(after)
        for op in reversed(ops_in(block)):
            if isinstance(op, Control):
                live = self._control(op, live)
                continue
            if isinstance(op, Load | Fold | Dot):
                self._note(op, live | self._uses(op) if isinstance(op, Dot) else live)
            wanted = {(result, where) for result in op.results for where in (False, True)} & live
            live -= wanted
            if isinstance(op, Rearrangement):
                live.update((x, where) for x in op.operands for _, where in wanted if self._takes_room(x))
            else:
                live |= self._uses(op)
        return live - {(argument, where) for argument in block.arguments for where in (False, True)}

    def _control(self, op: Control, after: set[tuple[ir.Value, bool]]) -> set[tuple[ir.Value, bool]]:
        after = after - {(result, where) for result in op.results for where in (False, True)}
        if isinstance(op, Loop):  # What any trip takes from outside is live through all of them.
            inside = walk(op)
            own = {value for each in inside for value in each.results}
            own.update(argument for each in (op, *inside) for block in blocks_of(each) for argument in block.arguments)
            after |= {use for each in inside for use in self._uses(each) if use[0] not in own}
        return after.union(self._uses(op), *(self.block(block, after) for block in blocks_of(op)))

    def _uses(self, op: Op) -> set[tuple[ir.Value, bool]]:
        if isinstance(op, Dot):
            return {(op.a, op not in self._tiles.takes_a_from_registers), (op.b, True)} | (
                {(op.accumulator, False)} if self._takes_room(op.accumulator) else set()
            )
        return {(operand, False) for operand in op.operands if self._takes_room(operand)}

    def _takes_room(self, value: ir.Value) -> bool:
        return value not in self._tiles.formulas and is_tile(value)

    def _is_fetched_in(self, block: ir.Block, tile: ir.Value) -> bool:
        while permute := producer(tile, Permute):
            tile = permute.source
        return tile in self._tiles.fetched and owner_of(tile).block == block

    def _note(self, op: Op, live: set[tuple[ir.Value, bool]]) -> None:
        held, deferrable, shared, in_slots = Counter[Place | None](), Counter[Place | None](), 0, 0
        is_epilogue = isinstance(op, Load) and not any(isinstance(each, Dot) for each in ops_in(op.block))
        if isinstance(op, Dot):
            live = live - {(op.accumulator, False)} | {(op.result, False)}
        for tile, is_shared in live:
            if is_shared or tile in self._tiles.fetched:
                shared += (size := total_bytes(tile))
                in_slots += size * self._is_fetched_in(op.block, tile)
            elif (place := self._tiles.place_of(tile)) and not (tile in self._tiles.addresses and all(place.kept)):
                held[place] += self._tiles.width_held(tile)
                widening = arithmetic_of(tile, "extf") if isinstance(op, Load) else None
                if widening and widening.block == op.block and producer(widening.lhs, Load):
                    deferrable[place] += bytes_of(tile) - bytes_of(widening.lhs)
                if is_epilogue and tile == op.result and place.frame.dot:
                    deferrable[place] += self._tiles.width_held(tile)
        self.moments.append(Moment(op, held, shared, in_slots, deferrable))
