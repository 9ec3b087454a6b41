"""`pack_weights` and `packed_matmul`: checks their arguments, and plans their launches."""

import functools
import math
from typing import Any, NamedTuple

from tilec import LaunchError, cdiv, dtypes, next_power_of_2
from tilec.ops import operands
from tilec.ops.dispatch import op
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.kernels.matmul import add_splits
from tilec.ops.kernels.packed import multiply_packed, pack
from tilec.ops.launch import CACHED_PLANS, Launch, launch
from tilec.ops.operands import Operand, allocate, describe, describe_optional, empty
from tilec.runtime.machine import Machine, machine_for

_GROUP_SIZES = (32, 64, 128, 256)
_PROGRAMS_PER_MULTIPROCESSOR, _SHORTEST_SPLIT = 4, 1024


class Plan(NamedTuple):
    out: Operand
    multiply: Launch
    split: tuple[Operand, Launch] | None


@op
def pack_weights(weights: Any, *, bits: int = 4, group_size: int = 128) -> tuple[Any, Any]:
    """Rounds (N, K) weights to 4 or 8 bits. Gives (N, K * bits / 8) bytes, and (N, K / group_size) scales."""
    x = describe("weights", weights)
    operands.check_together(operands.FLOATS, x)
    if bits not in (4, 8) or group_size not in _GROUP_SIZES:
        raise LaunchError(
            f"'bits' must be 4 or 8 and 'group_size' one of {_GROUP_SIZES}, not {bits!r} and {group_size!r}"
        )
    if len(x.shape) != 2 or not x.shape[1] or x.shape[1] % group_size:
        raise LaunchError(f"'weights' must be (N, K), with K a positive multiple of {group_size}, but {x}")
    N, K = x.shape
    packed, scales = empty(weights, dtypes.uint8, N, K * bits // 8), empty(weights, x.dtype, N, K // group_size)
    tile = {"BITS": bits, "GROUP": group_size, "ROWS": 16}
    launch(pack, (cdiv(N, 16), K // group_size), weights, packed, scales, N, K, *x.strides, **tile)
    return packed, scales


@op
def packed_matmul(a: Any, packed: Any, scales: Any, *, bias: Any = None) -> Any:
    """`a @ weights.T + bias` for `a` of (..., K), where `pack_weights` gave the other two. Their shapes say how."""
    left, others = describe("a", a), (describe("packed", packed), describe("scales", scales))
    plan = make_plan(left, *others, describe_optional("bias", bias), machine_for(left.device))
    out = allocate(plan.out, a)
    if plan.split:
        plan.multiply(a, packed, scales, partial := allocate(plan.split[0], a), None)
        plan.split[1](partial, out, bias, None)
    else:
        plan.multiply(a, packed, scales, out, bias)
    return out


@functools.lru_cache(CACHED_PLANS)
def make_plan(a: Operand, packed: Operand, scales: Operand, bias: Operand | None, machine: Machine) -> Plan:
    _check(a, packed, scales, bias)
    M, (N, width), K = math.prod(a.shape[:-1]), packed.shape, a.shape[-1]
    group, (a_row, uneven) = K // scales.shape[1], flatten(a.shape[:-1], a.strides[:-1])
    if uneven and M:
        raise LaunchError(f"the rows of 'a' must be evenly spaced, but its strides are {a.strides}")
    block_m = min(max(next_power_of_2(M), 16), 256 if machine.gpu.has_wgmma else 128)
    block_n, block_k = (64, min(group, 128)) if block_m == 16 else (128, min(group, 64))
    tiles = cdiv(N, block_n), cdiv(M, block_m)
    wanted = (
        (_PROGRAMS_PER_MULTIPROCESSOR if block_m == 16 else 1) * machine.multiprocessors // max(math.prod(tiles), 1)
    )
    splits = max(min(wanted, K // _SHORTEST_SPLIT), 1)
    arguments = M, N, K, cdiv(K, splits * block_k) * block_k, a_row, packed.strides[0], scales.strides[0]
    keywords = {"BITS": 8 * width // K, "GROUP": group, "BM": block_m, "BN": block_n, "BK": block_k, "num_stages": 4}
    keywords["num_warps"] = block_n // 16
    multiply, out = (
        Launch(multiply_packed, (*tiles, splits), arguments, keywords),
        operands.dense("out", a, a.dtype, (*a.shape[:-1], N)),
    )
    if splits == 1:
        return Plan(out, multiply, None)
    add = Launch(
        add_splits, (cdiv(M, 8) * cdiv(N, 64),), (1, M, N, splits, 0, (), N, 1), {"BM": 8, "BN": 64, "launch_pdl": True}
    )
    return Plan(out, multiply, (operands.dense("partial", a, dtypes.float32, (splits, M, N)), add))


def _check(a: Operand, packed: Operand, scales: Operand, bias: Operand | None) -> None:
    operands.check_together(operands.HALVES, a)
    operands.check_together((dtypes.uint8,), packed)
    operands.check_together(operands.FLOATS, a, scales, bias)
    operands.check_together((a.dtype, dtypes.uint8), a, packed)
    for operand, axes in ((a, max(len(a.shape), 1)), (packed, 2), (scales, 2), *([(bias, 1)] if bias else ())):
        operands.check_axes(operand, axes)
    (N, width), K = packed.shape, a.shape[-1]
    if not K or K not in (width, 2 * width):
        raise LaunchError(f"a row of 'packed' must hold 4 or 8 bits for each column of 'a', but {packed} and {a}")
    if scales.shape not in [(N, K / size) for size in _GROUP_SIZES]:
        raise LaunchError(f"'scales' must be ({N}, {K} / a group size of {_GROUP_SIZES}), but {scales}")
    operands.check_shape(bias, (N,))
