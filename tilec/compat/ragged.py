"""`triton.tools.ragged_tma`: access to one segment of an array that holds several, of unequal lengths, end to end.

A descriptor here is an ordinary one. Each access narrows it to the segment, and may still use TMA.
One that the real Triton made has two more axes in front, which find the segment by overflow; those are dropped.
"""

from collections.abc import Sequence
from typing import Any

import tilec
import tilec.language as tl
from tilec.errors import LaunchError


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> tilec.TensorDescriptor:
    """The segments of `T` follow one another along `ragged_dim`. The parameters have Triton's names."""
    rank = len(T.shape)
    if not -rank <= ragged_dim < rank or ragged_dim % rank == rank - 1:
        raise LaunchError(f"ragged_dim must be one of the array's {rank} axes, and not the last, but is {ragged_dim}")
    return tilec.TensorDescriptor.from_tensor(T, block_shape)


@tilec.jit
def _segment(whole: Any, start: Any, length: Any, axis: tl.constexpr, rank: Any) -> Any:
    added = len(whole.shape) - rank
    tl.static_assert(added in (0, 2), "coords must have one entry for each axis of the ragged descriptor's array")
    extents, strides = whole.shape[added:], whole.strides[added:]
    shape = (*extents[:axis], length, *extents[axis:][1:])
    return tl.make_tensor_descriptor(whole.base + start * strides[axis], shape, strides, whole.block_shape[added:])


@tilec.jit
def load_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, ragged_dim: Any = 0) -> Any:
    """The block at `coords` within the segment. What lies outside the segment reads as zero."""
    return _segment(TMA, batch_offset, batch_size, ragged_dim, len(coords)).load(coords)


@tilec.jit
def store_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: Any = 0) -> None:
    """Writes the part of a block that lies within the segment."""
    _segment(TMA, batch_offset, batch_size, ragged_dim, len(coords)).store(coords, data)


@tilec.jit
def atomic_add_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: Any = 0
) -> None:
    """Adds the part of a block that lies within the segment."""
    _segment(TMA, batch_offset, batch_size, ragged_dim, len(coords)).atomic_add(coords, data)
