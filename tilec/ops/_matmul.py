"""`matmul`: checks its arguments, and plans its launches."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tilec import JITFunction, LaunchError, cdiv, dtypes
from tilec.dtypes import DType
from tilec.ops import operands
from tilec.ops.dispatch import op
from tilec.ops.kernels.gemm import GemmConfig
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.kernels.matmul import add_splits, choose_config, multiply
from tilec.ops.kernels.stream_k import add_shares, multiply_shares
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, allocate, describe, describe_optional
from tilec.runtime.machine import Machine, machine_for

_SUM_ROWS, _SUM_COLUMNS = 8, 64
_ALIGNED_STRIDE = 16


class Plan(NamedTuple):
    config: GemmConfig
    out: Operand
    multiply: Launch
    split: tuple[Operand, Launch] | None
    """If K is split: the array of partial sums, and what adds them."""
    rest: tuple[Operand, Launch, Launch] | None = None
    """Under stream-K, for the tiles that `multiply` leaves: their partial sums, what makes them and what adds them."""


@op
def matmul(
    a: Any, b: Any, *, bias: Any = None, epilogue: JITFunction | None = None, out: Any = None, out_dtype: Any = None
) -> Any:
    """`epilogue(a @ b + bias)`, summed in fp32, for shapes (..., M, K), (..., K, N) and (N,).

    Leading axes broadcast. `epilogue` is an elementwise `tilec.jit` function of one fp32 tile. The result has the type
    `out_dtype`, or else that of `out`, or else that of `a`.
    """
    return matmul_with(None, a, b, bias, epilogue, out, out_dtype)


def matmul_with(
    config: GemmConfig | None,
    a: Any,
    b: Any,
    bias: Any = None,
    epilogue: JITFunction | None = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Takes a config in place of the heuristic's, for tuning and tests."""
    if epilogue is not None and not isinstance(epilogue, JITFunction):
        raise LaunchError(f"'epilogue' must be a function under @tilec.jit, not {epilogue!r}")
    left, shift = describe("a", a), describe_optional("bias", bias)
    dtype = None if out_dtype is None else operands.float_type("out_dtype", out_dtype)
    plan = make_plan(
        left, describe("b", b), shift, describe_optional("out", out), dtype, machine_for(left.device), config
    )
    if out is None:
        out = allocate(plan.out, a)
    else:
        operands.check_writable(out, a=a, b=b, bias=bias)
    if plan.multiply.grid == (0,):
        return out
    if plan.split:
        partial = allocate(plan.split[0], a)
        plan.multiply(a, b, partial, None, None)
        plan.split[1](partial, out, bias, epilogue)
    else:
        plan.multiply(a, b, out, bias, epilogue)
    if plan.rest:
        plan.rest[1](a, b, slots := allocate(plan.rest[0], a))
        plan.rest[2](slots, out, bias, epilogue)
    return out


@functools.lru_cache(CACHED_PLANS)
def make_plan(
    a: Operand,
    b: Operand,
    bias: Operand | None,
    out: Operand | None,
    out_dtype: DType | None,
    machine: Machine,
    config: GemmConfig | None,
) -> Plan:
    result = _checked_result(a, b, bias, out, out_dtype)
    a, b, out = _with_batch_in_rows(_broadcast(a, result), _broadcast(b, result), result)
    batch, (M, N), K = math.prod(out.shape[:-2]), out.shape[-2:], a.shape[-1]
    aligned = K > 0 and all(operands.is_aligned(x, -1) or operands.is_aligned(x, -2) for x in (a, b))
    config = config or choose_config(batch, M, N, K, a.dtype.itemsize, aligned, machine)

    (block_m, block_n, block_k, _, _, splits), bias_stride = config.tiling, bias.strides[0] if bias else 0
    target, split = out, None
    if splits > 1:
        target = operands.dense("partial", a, dtypes.float32, (batch * splits, M, N))
        grid = (batch * cdiv(M, _SUM_ROWS) * cdiv(N, _SUM_COLUMNS),)
        arguments = (bias_stride, M, N, splits, *_strides(out))
        split = target, Launch(add_splits, grid, arguments, {"BM": _SUM_ROWS, "BN": _SUM_COLUMNS})
    span = cdiv(K, splits * block_k) * block_k
    tiles, rest = batch * splits * cdiv(M, block_m) * cdiv(N, block_n), None
    if config.stream_k:
        count, steps = tiles % machine.multiprocessors, cdiv(K, block_k)
        tiles, share = tiles - count, cdiv(steps, machine.multiprocessors // count)
        shares, tile = cdiv(count * steps, share), {"BM": block_m, "BN": block_n, "ROWS": _SUM_ROWS}
        rest = (
            operands.dense("slots", a, dtypes.float32, (shares + count, block_m, block_n)),
            Launch(
                multiply_shares, (shares,), (M, N, K, tiles, share, *a.strides[-2:], *b.strides[-2:]), config.keywords()
            ),
            Launch(
                add_shares,
                (block_m // _SUM_ROWS, count),
                (bias_stride, M, N, steps, tiles, share, *out.strides[-2:]),
                tile,
            ),
        )
    launch = Launch(
        multiply,
        (tiles,),
        (bias_stride, M, N, K, splits, span, *_strides(a), *_strides(b), *_strides(target)),
        {"BATCHED": batch * splits > 1, **config.keywords()},
    )
    return Plan(config, result, launch, split, rest)


def _checked_result(a: Operand, b: Operand, bias: Operand | None, out: Operand | None, dtype: DType | None) -> Operand:
    operands.check_together(operands.FLOATS, a, b, bias, out)
    operands.check_same_type(a, b)
    for matrix in (a, b):
        if len(matrix.shape) < 2:
            raise LaunchError(f"a matrix needs at least two axes, but {matrix}")
    if a.shape[-1] != b.shape[-2]:
        raise LaunchError(f"the columns of 'a' must match the rows of 'b', but {a} and {b}")
    try:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise LaunchError(f"the leading axes do not broadcast: {a} and {b}") from None
    operands.check_shape(bias, shape[-1:])
    if out is None:
        return operands.dense("out", a, dtype or a.dtype, shape)
    operands.check_output(out, shape)
    if dtype and dtype != out.dtype:
        raise LaunchError(f"'out_dtype' is {dtype}, but 'out' holds {out.dtype}")
    return out


def _broadcast(matrix: Operand, result: Operand) -> Operand:
    strides = [0 if extent == 1 else stride for extent, stride in zip(matrix.shape, matrix.strides)]
    added = [0] * (len(result.shape) - len(strides))
    return matrix._replace(shape=(*result.shape[:-2], *matrix.shape[-2:]), strides=(*added, *strides))


def _with_batch_in_rows(a: Operand, b: Operand, out: Operand) -> tuple[Operand, Operand, Operand]:
    """Evenly spaced rows that all meet the same `b` are one tall matrix, which fills tiles better."""
    (a_row, a_axes), (out_row, out_axes) = (flatten(x.shape[:-1], x.strides[:-1]) for x in (a, out))
    if any(b.strides[:-2]) or a_axes or out_axes:
        return a, b, out
    rows = math.prod(out.shape[:-1])
    return (
        a._replace(shape=(rows, a.shape[-1]), strides=(a_row, a.strides[-1])),
        b._replace(shape=b.shape[-2:], strides=b.strides[-2:]),
        out._replace(shape=(rows, out.shape[-1]), strides=(out_row, out.strides[-1])),
    )


def _strides(matrix: Operand) -> tuple[Any, ...]:
    """As the kernels take them. An axis of extent 1 may have any stride, so it gets one that suits TMA."""
    (rows, columns), (row, column) = matrix.shape[-2:], matrix.strides[-2:]
    if columns == 1:
        column = _ALIGNED_STRIDE if row == 1 and rows > 1 else 1
    if rows == 1:
        row = _ALIGNED_STRIDE if column == 1 else 1
    return *flatten(matrix.shape[:-2], matrix.strides[:-2]), row, column
