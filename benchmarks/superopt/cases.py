"""The shapes at which each program is timed. Its first case is the example for its search."""

from typing import NamedTuple

TOLERANCE = 5e-3
"""Of the worst row's relative error."""


class Case(NamedTuple):
    program: str
    shapes: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return f"{self.program} {'x'.join(map(str, self.shapes[0]))}"


CASES = [
    *(
        Case(program, ((rows, width), *[(width, width)] * weights))
        for program, weights in (("norm_matmul", 1), ("norm_gated", 2), ("swiglu", 2))
        for width in (4096, 1024)
        for rows in (8, 16)
    ),
    *(Case(program, ((2, 8, 128), (2, 8192, 128), (2, 8192, 128))) for program in ("attention", "norm_attention")),
    Case("lora", ((8, 4096), (4096, 4096), (4096, 16), (16, 4096))),
]
