"""Where the PTX ISA puts the elements of tensor-core operands, in registers and in shared memory.

Lane `4 * g + t` is thread `t` of group `g`. A register of A or B packs `e` elements that are neighbours along K.
"""

from __future__ import annotations

import functools

import numpy as np

from tilec.emulator.simulator.hardware.tensor_maps import swizzled
from tilec.emulator.simulator.values import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, UNSIGNED, Array, DType, Fault

OPERAND_TYPES: dict[str, DType] = {
    "f16": F16, "bf16": BF16, "tf32": F32, "f64": F64, "e4m3": E4M3, "e5m2": E5M2, "s8": I8, "u8": UNSIGNED[1],
}  # fmt: skip
ACCUMULATOR_TYPES: dict[str, DType] = {"f16": F16, "f32": F32, "f64": F64, "s32": I32}


def widen(raw: Array, dtype: DType) -> Array:
    """Operand bits as the numbers that are multiplied. tf32 ignores the low 13 bits of an f32."""
    if dtype == F32:
        raw = raw.view(I32) & ~0x1FFF
    return raw.view(dtype).astype(F64 if dtype == F64 else F32)


def matrix_a(registers: Array, dtype: DType, rows: int) -> Array:
    """From [register, lane] to [warp, M, K]. Registers go down the rows in eights first, then along K."""
    count, lanes = registers.shape
    elements = widen(registers, dtype).reshape(count // (rows // 8), rows // 8, lanes // 32, 8, 4, -1)
    return elements.transpose(2, 1, 3, 0, 4, 5).reshape(lanes // 32, rows, -1)


def matrix_b(registers: Array, dtype: DType) -> Array:
    """From [register, lane] to [warp, K, 8]. A lane holds parts of column `g`."""
    count, lanes = registers.shape
    elements = widen(registers, dtype).reshape(count, lanes // 32, 8, 4, -1)
    return elements.transpose(1, 0, 3, 4, 2).reshape(lanes // 32, -1, 8)


def accumulator_order(matrices: Array) -> Array:
    """From [warp, M, N] to [element, lane]: columns `2t` and `2t + 1` of row `g`, of row `g + 8`, then 8 columns on."""
    warps, rows, columns = matrices.shape
    return matrices.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * warps)


def unpack_accumulators(registers: Array, dtype: DType) -> Array:
    """From [register, lane] to [element, lane]. A 32-bit register holds two f16."""
    count, lanes = registers.shape
    return np.ascontiguousarray(registers).view(dtype).reshape(count, lanes, -1).transpose(0, 2, 1).reshape(-1, lanes)


def pack_accumulators(elements: Array, register_type: DType) -> Array:
    lanes = elements.shape[1]
    grouped = elements.reshape(-1, register_type.itemsize // elements.itemsize, lanes).transpose(0, 2, 1)
    return np.ascontiguousarray(grouped).reshape(len(grouped), -1).view(register_type)


@functools.lru_cache(maxsize=1024)
def descriptor_chunks(descriptor: int, extent: int, *, k_major: bool) -> Array:
    """The address of each 16-byte chunk of a wgmma operand whose M or N is `extent`.

    A K-major operand comes as [row, half of K], and an MN-major one as [k, eighth row].
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62 & 3]
    if descriptor >> 49 & 7:
        raise Fault("the simulator cannot run a wgmma whose matrix descriptor has a base offset")
    if k_major:
        row, half = np.arange(extent)[:, None], np.arange(2)
        offsets = row // 8 * stride + row % 8 * (span or 16) + half * (16 if span else leading)
    else:
        k, chunk = np.arange(16)[:, None], np.arange(extent // 8)
        if span:
            offsets = k // 8 * stride + k % 8 * span + chunk * 16 // span * leading + chunk * 16 % span
        else:
            offsets = k // 8 * leading + k % 8 * 16 + chunk * stride
    return swizzled(start + offsets.reshape(-1), span)
