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
from tilec.superopt.source import kernel_source, module_source, parameters_of
from tilec.superopt.tiling import Tiling

Arrays = dict[str, Any]
_CACHED_KERNELS = 256


class Step:
    """The one or two launches that compute a piece."""

    def __init__(self, name: str, instance: Instance) -> None:
        self.instance = instance
        self.measured: float | None = None
        """Microseconds on the GPU."""
        tilings = instance.tilings
        self.operands = tilings[0].setting.arrays
        self._written = [self.operands[view.array] for tiling in tilings for view, _ in tiling.kernel.stores]
        self.result = self._written[-1].name
        self.launches: list[tuple[Launch, list[str]]] = []
        # The second kernel starts early and waits, which hides its launch.
        is_chained = len(tilings) == 2 and tilings[0].setting.machine.gpu.has_dependent_launch
        openings = ["tl.extra.cuda.gdc_launch_dependents()"], ["tl.extra.cuda.gdc_wait()"]
        texts = []
        for kernel_name, tiling, opening in zip((name, f"{name}_merge"), tilings, openings):
            options = _options(tiling) | ({"launch_pdl": True} if is_chained and tiling is tilings[1] else {})
            keywords = ", ".join(f"{key}={value}" for key, value in options.items())
            text = kernel_source(kernel_name, tiling, opening * is_chained)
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
