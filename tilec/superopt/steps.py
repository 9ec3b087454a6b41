"""Makes an instance runnable: its source becomes kernels, with their launches and the arrays that they write."""

import functools
import hashlib
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilec import JITFunction
from tilec.ops.launch import Launch
from tilec.ops.operands import allocate
from tilec.superopt.sampling import Instance
from tilec.superopt.source import kernel_source, module_source, parameters_of, side_by_side_source
from tilec.superopt.tiling import Tiling

Arrays = dict[str, Any]
_CACHED_KERNELS = 256
_WAIT, _LET_NEXT_START = "tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"


class Step:
    """The one or two launches that compute a piece."""

    def __init__(self, name: str, instance: Instance, starts_early: bool = False) -> None:
        """With `starts_early`, its first kernel too is launched while the one before it finishes."""
        self.name, self.instance = name, instance
        self.measured: float | None = None
        """Microseconds on the GPU."""
        tilings = instance.tilings
        self.operands = tilings[0].setting.arrays
        self._written = [self.operands[view.array] for tiling in tilings for view, _ in tiling.kernel.stores]
        self.result = self._written[-1].name
        self.launches: list[tuple[Launch, list[str]]] = []
        texts = []
        for kernel_name, tiling, opening, after_loop in _chained(name, tilings, starts_early):
            options = _options(tiling) | ({"launch_pdl": True} if _WAIT in opening else {})
            keywords = ", ".join(f"{key}={value}" for key, value in options.items())
            text = kernel_source(kernel_name, tiling, opening, after_loop)
            texts.append(f"# {kernel_name}[({tiling.blocks},)]({', '.join(parameters_of(tiling))}, {keywords})\n{text}")
            launch = Launch(_defined(kernel_name, module_source(text)), (tiling.blocks,), (), options)
            self.launches.append((launch, parameters_of(tiling)))
        self.source = "\n\n".join(texts)

    @property
    def microseconds(self) -> float:
        return self.instance.estimate.microseconds if self.measured is None else self.measured

    def __call__(self, arrays: Arrays) -> None:
        """Adds its result to the arrays."""
        for launch, arguments in self.bound(arrays):
            launch(*arguments)
        for operand in self._written[:-1]:
            del arrays[operand.name]

    def bound(self, arrays: Arrays) -> Iterator[tuple[Launch, list[Any]]]:
        """Allocates what it writes, unless the arrays hold that."""
        like = next(iter(arrays.values()))
        for operand in self._written:
            if operand.name not in arrays:
                arrays[operand.name] = allocate(operand, like)
        return ((launch, [arrays[name] for name in names]) for launch, names in self.launches)


class SideBySide:
    """Steps of one graph and the same sizes, on different arrays. They share their launches, and so fill the GPU."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._launches = steps, []
        for place, (name, first, opening, after_loop) in enumerate(
            _chained(steps[0].name, steps[0].instance.tilings, True)
        ):
            tilings = [step.instance.tilings[place] for step in steps]
            options = _options(first) | {"persistent": False, "multicast": False, "launch_pdl": _WAIT in opening}
            kernel = _defined(name, module_source(side_by_side_source(name, tilings, opening, after_loop)))
            self._launches.append(Launch(kernel, (sum(tiling.blocks for tiling in tilings),), (), options))

    def __call__(self, of_each: Sequence[Arrays]) -> None:
        """Adds each step's result to its arrays."""
        bound = [step.bound(arrays) for step, arrays in zip(self._steps, of_each, strict=True)]
        for launch, *parts in zip(self._launches, *bound, strict=True):
            launch(*(array for _, arguments in parts for array in arguments))


@dataclass(frozen=True)
class Candidate:
    """A step as a timer sees it: a function of the program's arrays."""

    step: Step
    names: Sequence[str]
    arrays: Arrays
    """The examples, and the results of the steps before."""

    def __call__(self, *inputs: Any) -> Any:
        arrays = self.arrays | dict(zip(self.names, inputs))
        self.step(arrays)
        return arrays[self.step.result]

    def __str__(self) -> str:
        return str(self.step.instance)


def _chained(
    name: str, tilings: Sequence[Tiling], starts_early: bool
) -> Iterator[tuple[str, Tiling, list[str], list[str]]]:
    """Each kernel, with what opens it and what follows its loop. A second starts early, to hide its launch."""
    can_chain = tilings[0].setting.machine.gpu.has_dependent_launch
    for kernel_name, tiling in zip((name, f"{name}_merge"), tilings):
        waits, is_last = can_chain and (starts_early or tiling is not tilings[0]), tiling is tilings[-1]
        # The blocks of a large kernel that started sooner would crowd onto any idle multiprocessors.
        is_soon = not is_last or (starts_early and tiling.blocks >= 2 * tiling.setting.machine.multiprocessors)
        opening = [_WAIT] * waits + [_LET_NEXT_START] * (can_chain and is_soon)
        yield kernel_name, tiling, opening, [_LET_NEXT_START] * (can_chain and starts_early and not is_soon)


def _options(tiling: Tiling) -> dict[str, Any]:
    options: dict[str, Any] = {"num_warps": tiling.sizes.warps, "num_stages": tiling.sizes.stages}
    # Persistence pays only for many more blocks than multiprocessors, and then nothing would need to be split.
    if tiling.kernel.split or tiling.blocks <= tiling.setting.machine.multiprocessors:
        options |= {"persistent": False, "multicast": False}
    return options


@functools.lru_cache(_CACHED_KERNELS)
def _defined(name: str, text: str) -> JITFunction:
    file = f"<superopt {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": "tilec_superopt_kernels"}
    exec(compile(text, file, "exec"), namespace)
    kernel: JITFunction = namespace[name]
    return kernel
