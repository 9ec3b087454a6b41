"""Bank conflicts in shared memory.

There are 32 banks, each a word of 4 bytes wide. A warp's access is served 128 bytes' worth of lanes at a time: 32 lanes
of up to 4 bytes, 16 of 8, or 8 of 16. Lanes served together conflict if they want different words of one bank.
"""

import numpy as np
from numpy.typing import NDArray

from tilec.errors import LayoutError
from tilec.layout.core import MAX_SIZE, Layout, checked_integer
from tilec.layout.swizzle import SwizzledLayout, unswizzled

BANKS = 32
WORD_BYTES = 4
ACCESS_BYTES = (1, 2, 4, 8, 16)
MAX_ACCESSED = 2**20
MAX_OFFSET = MAX_SIZE // max(ACCESS_BYTES)


def bank_conflicts(
    memory: Layout | SwizzledLayout, access: Layout | None = None, *, element_bytes: int = 4, vector: int = 1
) -> int:
    """How many turns the worst access takes where one would do; 1 means no conflict.

    `memory` gives offsets in elements. `access` takes (thread, value) to an index of `memory`, and by default each
    thread has one row. A thread moves `vector` values at once, which must be neighbours in memory, and aligned.
    """
    if access is None:
        rows = unswizzled(memory)[0].size
        access = Layout((rows, memory.size // rows))
    offsets = _accessed_offsets(memory, access)
    require_element_bytes(element_bytes)
    if checked_integer(vector, "a vector's length", minimum=1) * element_bytes not in ACCESS_BYTES:
        raise LayoutError(f"an access moves 1, 2, 4, 8 or 16 bytes, not {vector * element_bytes}")
    ways = worst_conflict(offsets, element_bytes, vector)
    if ways is None:
        raise LayoutError(f"in {memory}, the values of {access} do not lie in aligned runs of {vector}")
    return ways


def require_element_bytes(element_bytes: int) -> None:
    if checked_integer(element_bytes, "an element's size", minimum=1) not in ACCESS_BYTES:
        raise LayoutError(f"an element has 1, 2, 4, 8 or 16 bytes, not {element_bytes}")


def require_small_offsets(memory: Layout | SwizzledLayout) -> None:
    if memory.cosize > MAX_OFFSET:
        raise LayoutError("bank conflicts are counted for offsets below 2**58")


def _accessed_offsets(memory: Layout | SwizzledLayout, access: Layout) -> NDArray[np.int64]:
    """By [thread, value]."""
    if not isinstance(access, Layout) or access.rank != 2:
        raise LayoutError(f"an access is a layout of two modes, (thread, value), unlike {access}")
    if access.cosize > memory.size:
        raise LayoutError(f"{access} reaches index {access.cosize - 1}, and {memory} has size {memory.size}")
    if max(access.size, memory.size) > MAX_ACCESSED:
        raise LayoutError("bank conflicts are counted for layouts of at most 2**20 values")
    require_small_offsets(memory)
    return memory.table()[access.table()].reshape(-1, access[0].size).T


def bank_of(offsets: NDArray[np.int64], element_bytes: int) -> NDArray[np.int64]:
    """Of each element's first byte."""
    return offsets % (BANKS * WORD_BYTES) * element_bytes // WORD_BYTES % BANKS


def worst_conflict(offsets: NDArray[np.int64], element_bytes: int, vector: int) -> int | None:
    """For offsets by [thread, value]. None if the values do not form such vectors."""
    threads, values = offsets.shape
    if values % vector:
        return None
    vectors = offsets.reshape(threads, -1, vector)
    starts = vectors[:, :, 0]
    if (starts % vector).any() or (vectors != starts[:, :, None] + np.arange(vector)).any():
        return None
    # Aligned accesses of one width overlap wholly or not at all, so each can count as one word of a wider bank.
    width = max(vector * element_bytes, WORD_BYTES)
    lanes = BANKS * WORD_BYTES // width
    words = np.pad(starts * element_bytes // width, ((0, -threads % lanes), (0, 0)), mode="edge")
    together = np.sort(words.T.reshape(-1, lanes), axis=1)
    is_new = np.diff(together, axis=1, prepend=-1) != 0
    turn_and_bank = np.arange(len(together))[:, None] * lanes + together % lanes
    return int(np.bincount(turn_and_bank[is_new]).max())
