"""Finds races between programs in global memory, for `TILEC_CHECK=races`.

An *event* is what one line of a program does between two of its releases. Each program knows a set of events to be
over: a release leaves that set at the atomic's address, and an acquire takes it from there. Shadow memory holds the
last events that touched each element, and an access races with those that its program does not know.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilec.emulator.memory import BadAccess, GlobalMemory
from tilec.emulator.residency import Index, place
from tilec.emulator.shadow import Shadow
from tilec.errors import SourceLocation
from tilec.ir.context import ir_scope
from tilec.ir.locations import source_location
from tilec.ir.ops import AnyAtomic
from tilec.ir.semantics import Array
from tilec.ir.traverse import is_used, walk
from tilec.ir.verify import parse_module

_WITNESSES = 3
"""How many unordered accesses of one kind an element remembers."""
_MOST_DISTINCT_SETS = 16
"""The addresses of a scattered atomic share one set of events past this, or each would come to have its own."""


class Ordering(NamedTuple):
    """Of an atomic or a volatile load."""

    acquires: bool = False
    releases: bool = False
    is_observed: bool = True
    """Whether the program uses the value that it read."""


def ordering_of(atomic: AnyAtomic) -> Ordering:
    """A scope of one block orders nothing between programs."""
    order = "relaxed" if atomic.scope == "cta" else atomic.order
    return Ordering(order in ("acquire", "acq_rel"), order in ("release", "acq_rel"), is_used(atomic.result))


@functools.lru_cache(maxsize=16)
def _orderings_by_line(tile_text: str) -> dict[SourceLocation | None, Ordering]:
    found: dict[SourceLocation | None, Ordering] = {}
    with ir_scope():
        module = parse_module(tile_text, "<tile IR>")
        for op in walk(module.operation, AnyAtomic):
            where, ordering = source_location(op), ordering_of(op)
            found[where] = Ordering(*map(max, ordering, found.get(where, ordering)))
    return found


class _Kind(enum.Enum):
    READ = "read"
    WRITE = "write"
    SAME_WRITE = "write of an unchanged value"
    ATOMIC_READ = "atomic or volatile read"
    ATOMIC_WRITE = "atomic update"


_CONFLICTS = {
    _Kind.READ: (_Kind.WRITE, _Kind.ATOMIC_WRITE),
    _Kind.WRITE: (_Kind.WRITE, _Kind.ATOMIC_WRITE, _Kind.READ, _Kind.ATOMIC_READ, _Kind.SAME_WRITE),
    _Kind.SAME_WRITE: (_Kind.ATOMIC_WRITE,),
    _Kind.ATOMIC_READ: (_Kind.WRITE,),
    _Kind.ATOMIC_WRITE: (_Kind.WRITE, _Kind.READ, _Kind.SAME_WRITE),
}


class _Events:
    """An immutable set of event numbers: bit i stands for `first + i`."""

    __slots__ = ("bits", "first")

    def __init__(self, first: int = 0, bits: int = 0) -> None:
        self.first, self.bits = first, bits

    @staticmethod
    def of(numbers: Collection[int]) -> _Events:
        first = min(numbers, default=0)
        return _Events(first, sum(1 << number - first for number in numbers))

    def __or__(self, other: _Events) -> _Events:
        if other is self or not (self.bits and other.bits):
            return self if self.bits else other
        first = min(self.first, other.first)
        bits = self.bits << self.first - first | other.bits << other.first - first
        return next((x for x in (other, self) if (x.first, x.bits) == (first, bits)), None) or _Events(first, bits)

    def holds(self, numbers: Array) -> Array:
        length = self.bits.bit_length()
        octets = np.frombuffer(self.bits.to_bytes(length // 8 + 1, "little"), np.uint8)
        offsets = np.where(numbers < self.first, length, np.minimum(numbers - self.first, length))
        return np.asarray(octets[offsets // 8] >> offsets % 8 & 1, bool)


_NONE = _Events()
_EVENT = np.dtype([("program", np.int64), ("line", np.int32), ("is_released", np.bool_)])


class _Accesses:
    """The events of one kind that last touched each element. Zero is no event."""

    def __init__(self, kind: _Kind) -> None:
        self.shadow = Shadow(1 if kind is _Kind.WRITE else _WITNESSES, np.int32)
        self.regions: set[int] = set()


class RaceDetector:
    """For one launch. `written` holds an address in each array that the kernel may write, or is None for all."""

    def __init__(self, memory: GlobalMemory, grid: Index, written: Iterable[int] | None = None) -> None:
        self.memory, self.grid = memory, grid
        self.watched = None if written is None else set(map(memory.region, written))
        self.accesses = {kind: _Accesses(kind) for kind in _Kind}
        self.released: dict[int, _Events] = {}
        """What an acquire at each address learns."""
        self.declared: dict[SourceLocation | None, Ordering] = {}
        self.events = np.zeros(64, _EVENT)
        self._event_count = 1
        self._lines: dict[SourceLocation | None, int] = {}

    def order_as_in(self, tile_text: str) -> None:
        """For lowered code: an atomic orders what its source says, whatever fences the compiler put around it."""
        self.declared = _orderings_by_line(tile_text)

    def new_event(self, program: int, location: SourceLocation | None) -> int:
        if self._event_count == len(self.events):
            self.events = np.concatenate([self.events, np.zeros_like(self.events)])
        self.events[self._event_count] = program, self._lines.setdefault(location, len(self._lines)), False
        self._event_count += 1
        return self._event_count - 1

    def describe(self, event: int) -> str:
        program, line, _ = self.events[event].item()
        rows, x = divmod(program, self.grid[0])
        z, y = divmod(rows, self.grid[1])
        return f"at {place(list(self._lines)[line])} by program {x, y, z}"


class ProgramOrder:
    """One program's place in the happens-before order. Its accesses raise `BadAccess` if they race."""

    def __init__(self, detector: RaceDetector, program: Index) -> None:
        self._detector, self._id = detector, program
        self._number = program[0] + detector.grid[0] * (program[1] + detector.grid[1] * program[2])
        self._open: dict[SourceLocation | None, int] = {}
        """Its events since its last release."""
        self._known = _NONE
        # A fence turns the relaxed atomics before it into acquires, and those after it into releases.
        self._before_fence = self._after_fence = _NONE
        self._has_observed = False

    def read(self, where: SourceLocation | None, addresses: Array, size: int, ordering: Ordering | None = None) -> None:
        """Notes a load of `size` bytes from each address."""
        if elements := self._elements(addresses, size):
            self._access(_Kind.ATOMIC_READ if ordering else _Kind.READ, where, elements)
            if ordering:
                self._synchronize(elements, self._detector.declared.get(where, ordering), writes=False)

    @contextmanager
    def writing(
        self, where: SourceLocation | None, addresses: Array, size: int, ordering: Ordering | None = None
    ) -> Iterator[None]:
        """Surrounds a store or an atomic, to see which elements it changes."""
        memory = self._detector.memory
        memory.check(addresses, size, write=True)
        if not (elements := self._elements(addresses, size)):
            yield
            return
        before = memory.read(elements.addresses, f"u{elements.size}")
        yield
        changed = memory.read(elements.addresses, before.dtype) != before
        if ordering:
            ordering = self._detector.declared.get(where, ordering)
            self._observe(elements, ordering)
        kinds = (_Kind.ATOMIC_WRITE, _Kind.ATOMIC_READ) if ordering else (_Kind.WRITE, _Kind.SAME_WRITE)
        for kind, chosen in zip(kinds, (changed, ~changed), strict=True):
            if chosen.any():
                self._access(kind, where, elements.pick(chosen))
        if ordering:
            self._synchronize(elements, ordering, writes=True)

    def fence(self, where: SourceLocation | None) -> None:
        if where not in self._detector.declared:
            self._known |= self._before_fence
            self._after_fence = self._release()

    def _elements(self, addresses: Array, size: int) -> _Elements | None:
        """None if nothing can write them."""
        if not addresses.size:
            return None
        memory, watched = self._detector.memory, self._detector.watched
        low, high = int(addresses.min()), int(addresses.max())
        regions = range(memory.region(low), memory.region(high) + 1)
        if watched is not None and watched.isdisjoint(regions):
            return None
        width = min(size, memory.itemsize(low))
        split = (addresses[:, None] + np.arange(0, size, width)).reshape(-1)
        return _Elements(split, width, np.arange(len(split)) // (size // width), regions)

    def _earlier(self, kind: _Kind, elements: _Elements) -> Array | None:
        """For each element, a row of the events of this kind that touched it."""
        accesses = self._detector.accesses[kind]
        if accesses.regions.isdisjoint(elements.regions):
            return None
        cells = accesses.shadow.locate(elements.addresses, elements.size)
        return np.asarray(accesses.shadow.rows[cells].reshape(len(cells), -1))

    def _unordered(self, events: Array) -> Array:
        unordered: Array = (events != 0) & (self._detector.events["program"][events] != self._number)
        if self._known.bits and unordered.any():
            unordered[unordered] = ~self._known.holds(events[unordered])
        return unordered

    def _access(self, kind: _Kind, where: SourceLocation | None, elements: _Elements) -> None:
        for other in _CONFLICTS[kind]:
            if (earlier := self._earlier(other, elements)) is None:
                continue
            racing = self._unordered(earlier)
            reads_a_store = other is _Kind.WRITE and kind in (_Kind.READ, _Kind.ATOMIC_READ)
            # Where several programs store one value, it is enough to come after any of them.
            if reads_a_store and racing.any() and (same := self._earlier(_Kind.SAME_WRITE, elements)) is not None:
                racing &= ~((same != 0) & ~self._unordered(same)).any(axis=1, keepdims=True)
            if racing.any():
                row, column = np.argwhere(racing)[0]
                raise BadAccess(
                    f"race in global memory: no atomic orders this {kind.value} by program {self._id} after the "
                    f"{other.value} {self._detector.describe(earlier[row, column])}. Both touch "
                    f"{self._detector.memory.describe(int(elements.addresses[row]))}",
                    int(elements.positions[row]),
                )
            if kind is _Kind.WRITE and earlier.any():
                shadow = self._detector.accesses[other].shadow
                cells = shadow.locate(elements.addresses, elements.size)
                shadow.rows[cells] = 0
        self._record(kind, where, elements)

    def _record(self, kind: _Kind, where: SourceLocation | None, elements: _Elements) -> None:
        if where not in self._open:
            self._open[where] = self._detector.new_event(self._number, where)
        accesses = self._detector.accesses[kind]
        accesses.regions.update(elements.regions)
        cells = accesses.shadow.locate(elements.addresses, elements.size).reshape(-1)
        # This access stands for those before it. If there are none, it takes the place of one that was released,
        # since any other races with every later write.
        earlier = accesses.shadow.rows[cells]
        earlier *= self._unordered(earlier)
        worth = (earlier != 0) * (2 - self._detector.events["is_released"][earlier])
        earlier[np.arange(len(cells)), earlier.shape[1] - 1 - worth[:, ::-1].argmin(axis=1)] = self._open[where]
        accesses.shadow.rows[cells] = earlier

    def _observe(self, elements: _Elements, ordering: Ordering) -> None:
        """Even a relaxed read comes after the atomics whose result it sees, though not after what preceded them."""
        if ordering.is_observed:
            for kind in (_Kind.ATOMIC_WRITE, _Kind.ATOMIC_READ):
                if (earlier := self._earlier(kind, elements)) is not None:
                    self._known |= _Events.of(set(earlier[self._unordered(earlier)].tolist()))

    def _synchronize(self, elements: _Elements, ordering: Ordering, *, writes: bool) -> None:
        released, addresses = self._detector.released, elements.addresses.tolist()
        if not writes:
            self._observe(elements, ordering)
        found = [released.get(address, _NONE) for address in addresses]
        distinct = set(found)
        # A program that has looked at no atomic's result could as well have run first, so it learns nothing.
        self._has_observed |= ordering.is_observed
        if self._has_observed:
            learnt = functools.reduce(_Events.__or__, distinct)
            self._before_fence |= learnt
            if ordering.acquires:
                self._known |= learnt
        told = self._release() if ordering.releases else self._after_fence
        if writes and told.bits:
            if len(distinct) > _MOST_DISTINCT_SETS:
                merged = dict.fromkeys(distinct, functools.reduce(_Events.__or__, distinct, told))
            else:
                merged = {events: events | told for events in distinct}
            released.update(zip(addresses, map(merged.__getitem__, found), strict=True))

    def _release(self) -> _Events:
        events, self._open = list(self._open.values()), {}
        self._detector.events["is_released"][events] = True
        self._known |= _Events.of(events)
        return self._known


class _Elements(NamedTuple):
    """An access, split into the elements of its array."""

    addresses: Array
    size: int
    positions: Array
    """Of each element's address among those that the caller gave."""
    regions: range

    def pick(self, chosen: Array) -> _Elements:
        return self._replace(addresses=self.addresses[chosen], positions=self.positions[chosen])
