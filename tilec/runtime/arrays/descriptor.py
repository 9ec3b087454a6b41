"""A tensor descriptor made on the host and passed as one argument."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilec.errors import LaunchError


@dataclass
class TensorDescriptor:
    """`base` is an array, and `strides` count elements. Blocks that reach past `shape` read as `padding`."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    def __post_init__(self) -> None:
        if not len(self.shape) == len(self.strides) == len(self.block_shape) > 0:
            raise LaunchError("a descriptor's shape, strides and block_shape must have one entry for each dimension")
        if self.padding not in ("zero", "nan"):
            raise LaunchError(f"a descriptor's padding must be 'zero' or 'nan', not {self.padding!r}")

    @staticmethod
    def from_tensor(tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        strides = tensor.stride() if hasattr(tensor, "stride") else [step // tensor.itemsize for step in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding)
