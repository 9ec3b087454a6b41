"""A traced function, with its extents left as symbols."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilec.dtypes import DType
from tilec.errors import LaunchError
from tilec.superopt.terms import Term, View

Extents = Mapping[str, int]
"""The length that each symbol stands for."""
RESULT = "out"
SYMBOLS = "ijklmnopqrstuvwxyabcdefgh"
"""`z` is left for the blocks that share a reduction."""


@dataclass(frozen=True)
class Program:
    name: str
    inputs: tuple[View, ...]
    """Here the name of a dimension is the symbol of its extent."""
    result: View
    targets: tuple[Term, ...]
    """What it computes, under each way of naming the axes that it reduces."""
    fixed: Extents
    """The extents that the function used as Python numbers."""
    dtype: DType | None = None
    """That of the matmuls' operands and of the result. None follows the inputs. It is not saved."""

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        extents = dict(self.fixed)
        sources = dict.fromkeys(extents, f"{self.name}() used that extent as a Python number when it was traced")
        for view, shape in zip(self.inputs, shapes):
            has = f"'{view.array}' has shape {tuple(shape)}"
            if len(shape) != len(view.axes):
                raise LaunchError(f"{has}, but {self.name}() was traced with {len(view.axes)} dimensions there")
            for place, (symbol, extent) in enumerate(zip(view.axes, shape)):
                wanted = extents.setdefault(symbol, extent) if symbol else 1
                reason = sources.setdefault(symbol, has) if symbol else "it is broadcast"
                if extent != wanted:
                    raise LaunchError(f"{has}, but its dimension {place} must be {wanted}, since {reason}")
                if extent == 0:
                    raise LaunchError(f"{has}, but an optimized function takes no empty array")
        return extents
