"""Encodes tensor maps. All but the address is converted once, since mostly only that changes between launches."""

from __future__ import annotations

import ctypes
import threading

from tilec.launch_plan import TensorMap, is_mappable
from tilec.runtime import driver
from tilec.targets import LINE_BYTES

MAP_BYTES = 128
# From cuda.h. Elements that are only moved go by their width.
ELEMENT_TYPES: dict[int | str, int] = {1: 0, 2: 1, 4: 2, 8: 4, "f16": 6, "f32": 7, "bf16": 9}
SWIZZLES = {0: 0, 16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _ZERO_FILL = 0, 0
_L2_PROMOTION_128B, _L2_PROMOTION_256B = 2, 3
_MOST_KEPT = 2048
_keepers: list[MapsByAddress] = []
"""One entry for each map that is kept."""


class Unmappable(Exception):
    """TMA cannot take the address."""


class _Output(threading.local):
    def __init__(self) -> None:
        self.view, address = driver.aligned_buffer(MAP_BYTES, MAP_BYTES)
        self.pointer = driver.pointer(address)


_output = _Output()


class MapsByAddress(dict[int, bytes]):
    """The maps that differ from one only in their address. Looking up a new one needs the context to be current."""

    def __init__(self, model: TensorMap) -> None:
        self._model, rank = model, len(model.extents)
        self._element, self._rank = ELEMENT_TYPES[model.summed or model.element_bytes], rank
        # Fetching a pair of lines helps to stream rows that start on a line, and costs others a tenth of their speed.
        promotion = _L2_PROMOTION_128B if sum(model.strides[:1]) % LINE_BYTES else _L2_PROMOTION_256B
        self._rest = (
            ctypes.byref((ctypes.c_uint64 * rank)(*model.extents)),
            ctypes.byref((ctypes.c_uint64 * rank)(*model.strides)),
            ctypes.byref((ctypes.c_uint32 * rank)(*model.box)),
            ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
            *(_NO_INTERLEAVE, SWIZZLES[model.swizzle], promotion, _ZERO_FILL),
        )
        self._encode = driver.direct_calls().encode_tensor_map

    def __missing__(self, address: int) -> bytes:
        if not is_mappable(address):
            raise Unmappable
        if status := self._encode(_output.pointer, self._element, self._rank, driver.pointer(address), *self._rest):
            driver.check_status(status, f"encoding {self._model}")
        if len(_keepers) >= _MOST_KEPT:
            forgotten, _keepers[:] = _keepers[:], []
            for maps in forgotten:
                maps.clear()
        _keepers.append(self)
        encoded = self[address] = _output.view.tobytes()
        return encoded
