"""Tensor maps: the driver's rules for them, and where each element of a box lies in global and shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilec.emulator.simulator.values import Array, Fault
from tilec.errors import LaunchError
from tilec.launch_plan import TensorMap


def swizzled(addresses: Array, span: int) -> Array:
    """XORs the number of a 16-byte chunk with the number of its 128-byte line, modulo the chunks in a span."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


def _broken_rule(tensor_map: TensorMap) -> str | None:
    rank, row_bytes = len(tensor_map.extents), math.prod(tensor_map.box[:1]) * tensor_map.element_bytes
    rules = {
        "the rank must be 1 to 5": 1 <= rank <= 5,
        "the box and the strides must match the rank": len(tensor_map.box) == len(tensor_map.strides) + 1 == rank,
        "elements must have 1, 2, 4 or 8 bytes": tensor_map.element_bytes in (1, 2, 4, 8),
        "the address must be a multiple of 16": tensor_map.address % 16 == 0,
        "extents must be 1 to 2**32": all(0 < extent <= 2**32 for extent in tensor_map.extents),
        "strides must be multiples of 16 below 2**40": all(0 <= s < 2**40 and s % 16 == 0 for s in tensor_map.strides),
        "box extents must be 1 to 256": all(0 < extent <= 256 for extent in tensor_map.box),
        "a row of the box must be a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle must be 0, 32, 64 or 128 bytes": tensor_map.swizzle in (0, 32, 64, 128),
        "a row of the box must fit in the swizzle span": not 0 < tensor_map.swizzle < row_bytes,
        "the simulator needs a row of the box to fill the swizzle span": tensor_map.swizzle <= row_bytes,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


class TileCopier:
    def __init__(self, tensor_map: TensorMap) -> None:
        if rule := _broken_rule(tensor_map):
            raise LaunchError(f"invalid tensor map: {rule}: {tensor_map}")
        self.map = tensor_map
        self.box_bytes = math.prod(tensor_map.box) * tensor_map.element_bytes

    def global_side(self, coordinates: Sequence[int]) -> tuple[Array, Array]:
        """Which elements of the box are inside the tensor, in the box's order, and the addresses of those."""
        tensor_map = self.map
        if len(coordinates) != len(tensor_map.box):
            raise Fault(f"{len(coordinates)} coordinates for a tensor map of rank {len(tensor_map.box)}")
        if coordinates[0] * tensor_map.element_bytes % 16:
            raise Fault(f"misaligned TMA box: it starts at element {coordinates[0]}, not on a multiple of 16 bytes")
        addresses, inside = np.array([tensor_map.address]), np.array([True])
        strides = (tensor_map.element_bytes, *tensor_map.strides)
        for start, size, extent, stride in zip(coordinates, tensor_map.box, tensor_map.extents, strides, strict=True):
            indices = np.arange(start, start + size)[:, None]
            addresses = (indices * stride + addresses).reshape(-1)
            inside = ((indices >= 0) & (indices < extent) & inside).reshape(-1)
        return inside, addresses[inside]

    def shared_side(self, address: int) -> Array:
        """The address of each 16-byte chunk of the box."""
        if address % 128:
            raise Fault("misaligned TMA buffer: its shared address must be a multiple of 128")
        return swizzled(address + np.arange(0, self.box_bytes, 16), self.map.swizzle)
