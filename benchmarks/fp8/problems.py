"""The shapes of DeepGEMM's table, and random operands for them."""

from typing import Any, NamedTuple

import tilec.language as tl
from tilec import cdiv
from tilec.ops import _grouped, operands
from tilec.ops._grouped import Arguments, Grouping
from tilec.ops.kernels.gemm import SCALE_SPAN, GemmConfig
from tilec.runtime.machine import typical_machine


class Problem(NamedTuple):
    grouping: Grouping
    groups: int
    M: int
    """Of each group."""
    N: int
    K: int

    def __str__(self) -> str:
        return f"{f'{self.groups} of ' * (self.groups > 1)}{self.M}x{self.N}x{self.K}"

    @property
    def operations(self) -> int:
        return 2 * self.groups * self.M * self.N * self.K

    def described(self) -> Arguments:
        """Row-major, but for A's scales."""
        grouping, G, M, N, K = self
        rows = {"dense": (M,), "contiguous": (G * M,), "masked": (G, M)}[grouping]
        groups, steps = (() if grouping == "dense" else (G,)), K // SCALE_SPAN
        row_scales = _operand(tl.float32, *rows, steps)
        return Arguments(
            _operand(tl.float8e4nv, *rows, K),
            row_scales._replace(strides=(*row_scales.strides[:-2], 1, rows[-1])),
            _operand(tl.float8e4nv, *groups, N, K),
            _operand(tl.float32, *groups, cdiv(N, SCALE_SPAN), steps),
            _operand(tl.bfloat16, *rows, N),
            _operand(tl.int32, G * M) if grouping == "contiguous" else None,
            _operand(tl.int32, G) if grouping == "masked" else None,
        )

    def plan(self, config: GemmConfig | None = None) -> _grouped.Plan:
        return _grouped.make_plan(self.grouping, self.described(), self.M, typical_machine(), config)

    def arrays(self, device: str) -> Arguments:
        """The data fills e4m3's range as a quantiser's does, and the scales vary a thousandfold."""
        import torch

        def data(operand: operands.Operand) -> Any:
            return (torch.randn(operand.shape, device=device) * 128).clamp(-448, 448).to(torch.float8_e4m3fn)

        def scales(operand: operands.Operand) -> Any:
            array = torch.empty_strided(operand.shape, operand.strides, device=device)
            return array.copy_(1000 ** -torch.rand(operand.shape, device=device))

        lhs, lhs_scales, rhs, rhs_scales, out, m_indices, masked_m = self.described()
        groups = torch.arange(self.groups, dtype=torch.int32, device=device)
        return Arguments(
            *(data(lhs), scales(lhs_scales), data(rhs), scales(rhs_scales)),
            torch.empty(out.shape, dtype=torch.bfloat16, device=device),
            m_indices and groups.repeat_interleave(self.M),
            masked_m and torch.full_like(groups, self.M),
        )

    def in_float64(self, arrays: Arguments) -> Any:
        _, G, M, N, K = self
        a = arrays.lhs.double() * arrays.lhs_scales.repeat_interleave(SCALE_SPAN, -1)
        b_scales = arrays.rhs_scales.repeat_interleave(SCALE_SPAN, -2)[..., :N, :].repeat_interleave(SCALE_SPAN, -1)
        return (a.reshape(G, M, K) @ (arrays.rhs.double() * b_scales).reshape(G, N, K).mT).reshape(arrays.out.shape)


def _operand(dtype: Any, *shape: int) -> operands.Operand:
    return operands.dense("", operands.Operand("", "torch", 0, dtype, (), ()), dtype, shape)


_DENSE = {  # For (N, K), at M = 64, 128 and 4096.
    (2112, 7168): (206, 352, 1058),
    (24576, 1536): (289, 535, 990),
    (32768, 512): (219, 358, 590),
    (7168, 16384): (336, 645, 1358),
    (4096, 7168): (287, 533, 1304),
    (7168, 2048): (295, 510, 1025),
}
PUBLISHED = {
    **{
        Problem("dense", 1, M, *shape): rates[column]
        for column, M in enumerate((64, 128, 4096))
        for shape, rates in _DENSE.items()
    },
    Problem("contiguous", 4, 8192, 4096, 7168): 1297,
    Problem("contiguous", 4, 8192, 7168, 2048): 1099,
    Problem("masked", 4, 256, 4096, 7168): 932,
    Problem("masked", 4, 256, 7168, 2048): 815,
}
"""DeepGEMM's TFLOP/s on an H800."""
