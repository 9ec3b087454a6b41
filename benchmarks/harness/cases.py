"""What a benchmark is made of: a case, and the candidates that each peer enters for it."""

import functools
import importlib
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Tensors = Mapping[str, Any]


def kernels_under(compiler: str, folder: str = "") -> types.ModuleType:
    """A folder's kernels.py, with "tilec" or "triton" behind its imports."""
    return _kernels_under(compiler, folder)  # The cache would take a default and its value for two keys.


@functools.cache
def _kernels_under(compiler: str, folder: str) -> types.ModuleType:
    path, name = Path(__file__).parents[1] / folder / "kernels.py", f"{compiler}_{folder}_kernels"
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
    element_types: Mapping[str, str] = field(default_factory=dict)
    """PyTorch's name for the type of each tensor that is not bf16."""
    folder: str = ""
    """Of the kernels.py that holds it."""

    @property
    def kernel(self) -> Any:
        return getattr(kernels_under(self.compiler, self.folder), self.kernel_name)

    @property
    def launches(self) -> tuple["Launch", ...]:
        return (self,)

    @property
    def binary_key(self) -> tuple[Any, ...]:
        """Equal for launches that compile to the same code."""
        return self.compiler, self.folder, self.kernel_name, self._kind_of(self.arguments), *self.keywords.items()

    def _kind_of(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._kind_of, argument))
        if type(argument) is int:
            return argument == 1, math.gcd(argument, 16)
        if isinstance(argument, str):
            return self.element_type(argument)
        return type(argument) if isinstance(argument, float | Described) else argument

    def element_type(self, name: str) -> str:
        return self.element_types.get(name, "bfloat16")

    def bind(self, tensors: Tensors) -> Callable[[], Any]:
        import torch

        grid = self.grid
        if self.one_program_per_sm:
            grid = (min(grid[0], torch.cuda.get_device_properties(0).multi_processor_count),)
        return functools.partial(self.kernel[grid], *self.values(tensors.__getitem__), **self.keywords)

    def values(self, tensor_named: Callable[[str], Any]) -> list[Any]:
        def value_of(item: Any) -> Any:
            if isinstance(item, Described):
                return item.over(tensor_named(item.name))
            return tensor_named(item) if isinstance(item, str) else item

        return [value_of(item) for item in self.arguments]


class ImportedLaunch(Launch):
    """Of a kernel outside kernels.py. It goes by its full name."""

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

    def bind(self, tensors: Tensors) -> Callable[[], Any]:
        return functools.partial(self.call, tensors)


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    unit: str
    work: float | None
    """Divided by seconds, it gives the unit. With None, the figure is microseconds."""
    tensors: Callable[[str], Tensors]
    """Makes them on this device."""
    reference: Callable[[Tensors], Any]
    peers: dict[str, list[Launch | Library]]

    def candidates(self) -> Iterator[tuple[tuple[str, int], Launch | Library]]:
        """Each after its peer and its place."""
        return (((peer, place), each) for peer, entered in self.peers.items() for place, each in enumerate(entered))

    def figure(self, microseconds: float) -> float:
        return microseconds if self.work is None else self.work / microseconds * 1e6


def bfloat16_case(
    suite: str,
    name: str,
    unit: str,
    work: float,
    shapes: Mapping[str, tuple[int, ...]],
    reference: Callable[[Tensors], Any],
    peers: dict[str, list[Launch | Library]],
) -> Case:
    """On random bf16 tensors, which `reference` gets in fp32."""
    import torch

    def tensors(device: str) -> Tensors:
        return {name: torch.randn(shape, device=device, dtype=torch.bfloat16) for name, shape in shapes.items()}

    def in_fp32(made: Tensors) -> Any:
        return reference({name: tensor.float() for name, tensor in made.items() if name != "out"})

    return Case(suite, name, unit, work, tensors, in_fp32, peers)
