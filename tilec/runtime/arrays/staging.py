"""Lays out copies of a launch's arrays: of host arrays on the GPU, or of GPU arrays on the host."""

from collections.abc import Iterable, Sequence

from tilec.runtime.arrays.readers import Array

ALIGNMENT = 256


class Mirror:
    """Lays the arrays out in one block. Those that overlap still do, and each address is the same modulo 256."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._shifts = [0] * len(arrays)
        self.regions: list[tuple[int, int, int]] = []
        """For each run of bytes to copy in: its original address, its offset in the block, and its length."""
        self.size = 0
        for index in sorted(range(len(arrays)), key=lambda index: arrays[index].low):
            array = arrays[index]
            if not self.regions or array.low >= self.regions[-1][0] + self.regions[-1][2]:
                offset = self.size + (array.low - self.size) % ALIGNMENT
                self.regions.append((array.low, offset, 0))
            start, offset, length = self.regions[-1]
            length = max(length, array.high - start)
            self.regions[-1] = start, offset, length
            self._shifts[index], self.size = offset - start, offset + length
        self.regions = [region for region in self.regions if region[2]]

    def offset(self, index: int) -> int:
        """Where an array's first element lies in the block."""
        return self._arrays[index].address + self._shifts[index]

    def spans(self, indices: Iterable[int]) -> list[tuple[int, int, int]]:
        """Like `regions`, for the bytes of these arrays alone."""
        chosen = [(self._arrays[index], self._shifts[index]) for index in indices]
        return [
            (array.low, array.low + shift, array.high - array.low) for array, shift in chosen if array.high > array.low
        ]
