"""The shapes at which each program is timed. Its first case is the example for its search."""

from typing import NamedTuple

TOLERANCE = 5e-3
"""Of the worst row's relative error."""


class Case(NamedTuple):
    program: str
    shapes: tuple[tuple[int, ...], ...]
    is_fitted: bool = True
    """Whether the cost model was fitted to it. One that was not must stay out of any new fit."""

    @property
    def name(self) -> str:
        return f"{self.program} {'x'.join(map(str, self.shapes[0]))}{' (not fitted)' * (not self.is_fitted)}"


CASES = [
    *(
        Case(program, ((rows, width), *[(width, width)] * weights))
        for program, weights in (("norm_matmul", 1), ("norm_gated", 2), ("swiglu", 2))
        for width in (4096, 1024)
        for rows in (8, 16)
    ),
    *(Case(program, ((2, 8, 128), (2, 8192, 128), (2, 8192, 128))) for program in ("attention", "norm_attention")),
    Case("lora", ((8, 4096), (4096, 4096), (4096, 16), (16, 4096))),
    Case("layer_norm_matmul", ((16, 2048), (2048, 6144)), is_fitted=False),
    Case("residual_geglu", ((32, 3072), (32, 3072), (3072,), (3072, 8192), (3072, 8192)), is_fitted=False),
    Case("norm_lora", ((4, 5120), (5120, 5120), (5120, 32), (32, 5120)), is_fitted=False),
    Case("softmax_matmul", ((64, 16384), (16384, 256)), is_fitted=False),
]
