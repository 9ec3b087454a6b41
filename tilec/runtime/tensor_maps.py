"""Encodes tensor maps. All but the address is converted once, since a new address is what launches mostly bring."""

import ctypes

from tilec.launch_plan import TensorMap
from tilec.runtime import driver

MAP_BYTES = 128
# From cuda.h. Elements are only moved, and the fill is zero, so their width is all that matters.
ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
SWIZZLES = {0: 0, 16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_256B, _ZERO_FILL = 0, 3, 0


class MapEncoder:
    """For maps that differ from one only in their address."""

    def __init__(self, model: TensorMap) -> None:
        self._model, rank = model, len(model.extents)
        self._element, self._rank = ELEMENT_TYPES[model.element_bytes], rank
        self._rest = (
            (ctypes.c_uint64 * rank)(*model.extents),
            (ctypes.c_uint64 * rank)(*model.strides),
            (ctypes.c_uint32 * rank)(*model.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            *(_NO_INTERLEAVE, SWIZZLES[model.swizzle], _L2_PROMOTION_256B, _ZERO_FILL),
        )
        self._encode = driver.direct_calls().encode_tensor_map

    def encode(self, into: ctypes.c_void_p, address: int) -> None:
        """`into` is aligned to 128 bytes, and the context is current."""
        if status := self._encode(into, self._element, self._rank, ctypes.c_void_p(address), *self._rest):
            driver.check_status(status, f"encoding {self._model}")
