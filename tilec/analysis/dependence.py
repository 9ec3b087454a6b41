"""The dependence graph of a block: what each op must follow, in its own trip of a loop or in an earlier one.

An op that takes no registers of its own, such as an address, a broadcast or a view of a buffer, is *free*. It is no
node: whoever reorders the block makes it again where it is used.
"""

import itertools
from collections import defaultdict

from mlir import ir

from tilec.analysis.formulas import formulas_in
from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import is_filler
from tilec.ir.cache import cached
from tilec.ir.declare import Op, typed
from tilec.ir.gpu_ops import Ring, RingBuffer, RingRelease, RingUse, RingWait
from tilec.ir.hardware import is_specialized, storage_of
from tilec.ir.module import kernel_of
from tilec.ir.ops import Broadcast, Load, Permute, Reshape, Splat
from tilec.ir.rewrite import has_effect, inputs_of
from tilec.ir.traverse import applies, is_pure, ops_in, producer, walk
from tilec.ir.types import is_buffer, is_tile
from tilec.ir.upstream import For


class Dependences:
    def __init__(self, module: ir.Module, block: ir.Block) -> None:
        *ops, end = ops_in(block)
        owner = typed(block.owner)
        self.loop = owner if isinstance(owner, For) else None
        self._formulas, self._memory = formulas_in(kernel_of(module)), cached(Memory, module)
        self.free = {op.result: op for op in ops if self._is_free(op)}
        self.nodes = [op for op in ops if len(op.results) != 1 or op.result not in self.free]
        self.maker = {result: op for op in self.nodes for result in op.results}
        self._behind: dict[ir.Value, set[ir.Value]] = {}
        for value, op in self.free.items():
            self._behind[value] = self.behind(*op.operands)
        self.inputs = {op: self.behind(*inputs_of(op)) for op in self.nodes}
        self.outputs = self.behind(*end.operands)
        self.following = dict(zip(self.loop.carried, end.operands, strict=True)) if self.loop else {}
        """What each carried value is in the next trip."""
        self.after: dict[Op, set[tuple[Op, int]]] = {op: set() for op in self.nodes}
        """For each node, those that it follows, and by how many trips."""
        self.may_mix_trips = self.loop is not None
        """False if the loop fills a ring itself, or takes slots in a way that only its own order is known to allow."""
        for op in self.nodes:
            for value in self.inputs[op]:
                self.after[op] |= self.makers(value)
        self._order_effects()
        self._order_rings()

    def behind(self, *values: ir.Value) -> set[ir.Value]:
        """The values themselves, except that a free op's result stands for its operands."""
        return set().union(*(self._behind.get(value, {value}) for value in values))

    def makers(self, value: ir.Value) -> set[tuple[Op, int]]:
        """The nodes that a value comes from, and how many trips ago."""
        found, seen, work = set[tuple[Op, int]](), {value}, [(value, 0)]
        for value, distance in work:
            if value in self.maker:
                found.add((self.maker[value], distance))
            elif value in self.following:
                sources = self.behind(self.following[value]) - seen
                seen |= sources
                work += [(source, distance + 1) for source in sources]
        return found

    def independent_loads(self) -> list[Op]:
        """Those that follow nothing but one another, in any trip."""
        found: list[Op] = []
        for op in self.nodes:
            if isinstance(op, Load) and all(before in found for before, _ in self.after[op]):
                found.append(op)
        return found

    def _is_free(self, op: Op) -> bool:
        if not is_pure(op) or len(op.results) != 1:
            return False
        if op.result in self._formulas or isinstance(op, Broadcast | Reshape | Permute | RingBuffer):
            return True
        if applies(op, "mulf") and all(producer(factor, Broadcast, Splat) for factor in op.operands):
            return True  # An outer product, which is made an element at a time.
        return not any(map(is_tile, (*op.operands, op.result)))

    def _keep_order(self, first: Op, second: Op) -> None:
        """Of two nodes in the order of the source, in one trip and from one to the next."""
        if first != second:
            self.after[second].add((first, 0))
        self.after[first].add((second, 1))

    def _order_effects(self) -> None:
        memory, inside = self._memory, {op: [op, *walk(op)] for op in self.nodes}
        accesses = {op: list(filter(None, map(memory.access, inside[op]))) for op in self.nodes}

        def is_fence(op: Op) -> bool:
            if access := memory.access(op):
                return access.acquires or access.releases
            return has_effect(op) and not isinstance(op, RingUse) and not is_filler(op)

        fences = {op for op in self.nodes if any(map(is_fence, inside[op]))}
        ordered = [op for op in self.nodes if accesses[op] or any(map(has_effect, inside[op]))]
        for first, second in itertools.combinations_with_replacement(ordered, 2):
            conflicts = any(memory.overlap(a, b) for a in accesses[first] for b in accesses[second])
            if conflicts or first in fences or second in fences:
                self._keep_order(first, second)

    def _order_rings(self) -> None:
        touching: dict[Ring, dict[Op, None]] = defaultdict(dict)
        in_order: list[Op] = []
        """Threads count their copies across all rings, so the waits for them and the filling keep their order."""
        for node in self.nodes:
            for op in (node, *walk(node)):
                rings = [op.ring] if isinstance(op, RingUse) else map(storage_of, filter(is_buffer, op.operands))
                for ring in (ring for ring in rings if isinstance(ring, Ring)):
                    touching[ring][node] = None
                    is_counted = not is_specialized(ring) and not isinstance(op, RingRelease)
                    if is_filler(op) or (isinstance(op, RingUse) and (is_counted or ring.explicit)):
                        in_order.append(node)
        for first, second in itertools.pairwise(dict.fromkeys(in_order)):
            self.after[second].add((first, 0))
        for ring, nodes in touching.items():
            self._order_ring(ring, list(nodes))

    def _order_ring(self, ring: Ring, nodes: list[Op]) -> None:
        def moves_on(node: Op) -> bool:
            uses = (op for op in (node, *walk(node)) if isinstance(op, RingUse) and not isinstance(op, RingBuffer))
            return any(op.ring == ring for op in uses) or any(map(is_filler, (node, *walk(node))))

        steps = list(filter(moves_on, nodes))
        for first, second in itertools.combinations(nodes, 2):
            if first in steps or second in steps:
                self.after[second].add((first, 0))
        if [type(step) for step in steps] == [RingWait, RingRelease] and is_specialized(ring) and ring.slots > 1:
            for step in steps:  # Its readers may hold the slots of two trips.
                self.after[step].add((step, 1))
            self.after[steps[0]].add((steps[1], 2))
        elif steps:
            self.may_mix_trips = False
