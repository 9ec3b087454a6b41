"""What a `for` statement can run over, besides tuples."""

import builtins
from collections.abc import Iterator
from typing import Any

from tilec.errors import CompilationError
from tilec.language.values import Operand, constant_int


class _Range:
    def __init__(self, arg1: Operand, arg2: Operand | None = None, step: Operand | None = None) -> None:
        self.start: Operand = 0 if arg2 is None else arg1
        self.end: Operand = arg1 if arg2 is None else arg2
        self.step = 1 if step is None else step
        if getattr(self.step, "known", self.step) == 0:
            raise CompilationError("the step of a range cannot be zero")

    def _numbers(self) -> builtins.range:
        bounds = (self.start, self.end, self.step)
        return builtins.range(*(constant_int(bound, "the bound of a range that is unrolled") for bound in bounds))

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self._numbers())

    def __len__(self) -> int:
        return len(self._numbers())


class static_range(_Range):
    """Python's `range` with constant bounds, unrolled, so that the index is a constant in each trip."""


class range(_Range):
    """Python's `range` as a run-time loop. `num_stages` sets the depth of its pipeline.

    The other keywords are Triton's scheduling hints; they are accepted, and the compiler decides for itself.
    """

    def __init__(
        self,
        arg1: Operand,
        arg2: Operand | None = None,
        step: Operand | None = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        self.num_stages = None if num_stages is None else constant_int(num_stages, "num_stages")


def condition(arg1: Operand, disable_licm: bool = False) -> Any:
    """The test of a `while` loop, with a scheduling hint that is accepted and has no effect."""
    return arg1
