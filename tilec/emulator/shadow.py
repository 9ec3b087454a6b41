"""Shadow memory: a row of numbers for each piece of global memory that a kernel touches."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_PAGE_BYTES = 1024


class Shadow:
    """Rows start as zeros, and are made a page at a time. Each stands for as many bytes as the narrowest access."""

    def __init__(self, columns: int, dtype: DTypeLike = np.int64) -> None:
        self.rows: NDArray[Any] = np.zeros((0, columns), dtype)
        self.granule = 16
        self._pages: dict[int, int] = {}

    def locate(self, addresses: NDArray[np.int64], size: int) -> NDArray[np.int64]:
        """For each aligned access of `size` bytes, the indices of its rows. They hold until the next call."""
        if size < self.granule:
            self.rows, self.granule = self.rows.repeat(self.granule // size, axis=0), size
        pages, offsets = np.divmod(addresses, _PAGE_BYTES)
        starts_run = np.ones(len(pages), bool)
        starts_run[1:] = pages[1:] != pages[:-1]
        places = [self._pages.setdefault(page, len(self._pages)) for page in pages[starts_run].tolist()]
        needed = len(self._pages) * _PAGE_BYTES // self.granule
        if needed > len(self.rows):
            grown = np.zeros((needed * 3 // 2, self.rows.shape[1]), self.rows.dtype)
            grown[: len(self.rows)] = self.rows
            self.rows = grown
        bases = np.array(places, np.int64)[starts_run.cumsum() - 1] * _PAGE_BYTES
        return np.asarray((bases + offsets)[:, None] // self.granule + np.arange(size // self.granule))
