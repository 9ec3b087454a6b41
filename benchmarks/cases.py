"""What a benchmark is made of: a case, and the candidates that each peer enters for it. Every tensor is bf16."""

import functools
import importlib
import math
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Tensors = Mapping[str, Any]


@functools.cache
def kernels_under(compiler: str, folder: str = "") -> types.ModuleType:
    """A folder's kernels.py, with "tilec" or "triton" behind its imports."""
    path, name = Path(__file__).parent / folder / "kernels.py", f"{compiler}_{folder}_kernels"
    text = path.read_text().replace("import tilec\n", f"import {compiler} as tilec\n")
    text = text.replace("import tilec.language", f"import {compiler}.language")
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(text, str(path), "exec"), vars(module))
    return module


@dataclass(frozen=True)
class Described:
    """A row-major matrix that is passed as one of Triton's host descriptors."""

    name: str
    shape: tuple[int, int]
    block: tuple[int, int]

    def over(self, tensor: Any) -> Any:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor(tensor, list(self.shape), [self.shape[1], 1], list(self.block))


@dataclass(frozen=True)
class Launch:
    """One configuration of a kernel. A string among the arguments names a tensor; the result is the tensor "out"."""

    compiler: str
    kernel_name: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    label: str
    one_program_per_sm: bool = False

    @property
    def kernel(self) -> Any:
        return getattr(kernels_under(self.compiler), self.kernel_name)

    @property
    def binary_key(self) -> tuple[Any, ...]:
        """Equal for launches that compile to the same code."""
        kinds = [(item == 1, math.gcd(item, 16)) for item in self.arguments if type(item) is int]
        return self.compiler, self.kernel_name, *kinds, *self.keywords.items()

    def values(self, tensor_named: Callable[[str], Any]) -> list[Any]:
        def value_of(item: Any) -> Any:
            if isinstance(item, Described):
                return item.over(tensor_named(item.name))
            return tensor_named(item) if isinstance(item, str) else item

        return [value_of(item) for item in self.arguments]


class ImportedLaunch(Launch):
    """Of a kernel outside kernels.py. It goes by its full name, which a worker can be sent."""

    @property
    def kernel(self) -> Any:
        module, _, name = self.kernel_name.rpartition(".")
        return getattr(importlib.import_module(module), name)


@dataclass(frozen=True)
class Library:
    """A call that returns its result."""

    label: str
    call: Callable[[Tensors], Any]
    is_checked: bool = True
    launches: tuple[Launch, ...] = ()
    """What the call will launch, to be compiled ahead."""


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    unit: str
    work: float
    """Divided by seconds, it gives the unit."""
    shapes: dict[str, tuple[int, ...]]
    reference: Callable[[Tensors], Any]
    """Gets the tensors in fp32."""
    peers: dict[str, list[Launch | Library]]
