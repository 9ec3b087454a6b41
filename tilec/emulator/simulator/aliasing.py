"""Finds whether a launch may touch the same global memory twice, for only then can the order of warps show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Literal, TypeAlias

from tilec.emulator.simulator.values import Slot

Use: TypeAlias = Literal["read", "write", "atomic"]
_ANY = -1


class PointerFlow:
    """Follows pointer parameters through 64-bit arithmetic to the accesses that use them."""

    def __init__(self) -> None:
        self.roots: list[Slot] = []
        self._derivations: list[tuple[Slot, Sequence[Slot]]] = []
        self._accesses: list[tuple[Slot, Use, str]] = []

    def derive(self, result: Slot, sources: Sequence[Slot]) -> None:
        self._derivations.append((result, sources))

    def access(self, address: Slot, use: Use, origin: str) -> None:
        """Writes with one `origin` are parts of one store, and are taken not to meet each other."""
        self._accesses.append((address, use, origin))

    @cached_property
    def _uses(self) -> set[tuple[int, Use, str]]:
        """Each distinct use: a bit for each root that it may reach, its kind and its origin."""
        roots = {root: 1 << index for index, root in enumerate(self.roots)}
        changed = True
        while changed:
            changed = False
            for result, sources in self._derivations:
                before = after = roots.get(result, 0)
                for source in sources:
                    after |= roots.get(source, 0)
                if after != before:
                    roots[result], changed = after, True
        return {(roots.get(address, _ANY), use, origin) for address, use, origin in self._accesses}

    def order_matters(self, regions: Mapping[Slot, int]) -> bool:
        """Whether two different uses may meet in one region of memory. `regions` says where each root points."""
        reached = [
            {regions[root] for index, root in enumerate(self.roots) if roots >> index & 1} for roots, _, _ in self._uses
        ]
        return any(
            first & second and not one == other != "write"
            for (first, (_, one, _)), (second, (_, other, _)) in combinations(zip(reached, self._uses, strict=True), 2)
        )
