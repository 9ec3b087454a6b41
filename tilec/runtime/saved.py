"""Kernels that were compiled ahead of time: the file that `tilec compile` writes, and `tilec.load`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilec import dtypes
from tilec.backend.compiler import CompiledKernel
from tilec.errors import Error, LaunchError
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.runtime import driver
from tilec.runtime.cache import store
from tilec.runtime.cache.files import Format
from tilec.runtime.launch.arguments import Arguments, Binder, Rule, make_binder
from tilec.runtime.launch.launchable import Launchable
from tilec.runtime.launch.options import NOT_COMPILED_FOR
from tilec.runtime.launch.specialization import STAGE_NEEDED, Specialization
from tilec.signature import Constant, Description, Pointer, Scalar, Tuple

FORMAT = Format("kernel", 2, oldest=1)
"""Version 2 adds options, fields of the launch plan, and `signed` and `programs` in the launch's formulas."""
_FOR_ANY_LAUNCH: dict[str, Any] = {
    **dict.fromkeys(("tma", "persistent", "multicast", "natural_arguments"), False),
    **dict.fromkeys(("aliased", "wide_offsets"), True),
}


class SavedKernel(Launchable):
    """Takes the `parameters` in order. Its `constants` are fixed, and a grid function sees them."""

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Pointer | Scalar],
        constants: Mapping[str, Any],
        variants: Sequence[CompiledKernel],
    ) -> None:
        """The variants go from the fastest to one that serves any launch."""
        self.__name__, self.parameters, self.constants, self.variants = name, parameters, constants, variants
        rules = [
            Rule(name, dtype=kind.dtype, on_one=kind.is_one) if isinstance(kind, Scalar) else Rule(name)
            for name, kind in parameters.items()
        ]
        super().__init__([*rules, *(Rule(name, is_constant=True) for name in constants)])

    def __repr__(self) -> str:
        return f"<saved kernel {self.__name__}({', '.join(self.parameters)}) for {self.variants[0].options.target}>"

    def save(self, path: Path) -> None:
        """Raises OSError."""
        parameters = [
            [name, isinstance(kind, Pointer), kind.dtype.name, kind.divisibility, getattr(kind, "is_one", False)]
            for name, kind in self.parameters.items()
        ]
        variants = [variant.to_record() for variant in self.variants]
        record = {"name": self.__name__, "parameters": parameters, "constants": self.constants, "variants": variants}
        FORMAT.write(path, record)

    @functools.cached_property
    def _binder(self) -> Binder:
        make = inspect.Parameter
        constants = [make(name, make.KEYWORD_ONLY, default=value) for name, value in self.constants.items()]
        parameters = [make(name, make.POSITIONAL_OR_KEYWORD) for name in self.parameters]
        return make_binder(self.__name__, inspect.Signature([*parameters, *constants]))

    def _specialize(
        self,
        values: tuple[Any, ...],
        others: dict[str, Any],
        keywords: dict[str, Any],
        backend: str,
        device: driver.Device | None,
    ) -> Specialization:
        if unknown := [name for name in others if name not in NOT_COMPILED_FOR]:
            raise LaunchError(
                f"{self.__name__}() has no parameter '{unknown[0]}', and its options were fixed when saved"
            )
        for value, rule in zip(values, self._rules):
            saved = Constant(self.constants[rule.name]) if rule.is_constant else self.parameters[rule.name]
            if not _serves(saved, given := Arguments((), ()).describe(value, rule)):
                raise LaunchError(
                    f"argument '{rule.name}' is {explain(given)}, but {self.__name__} was saved for {explain(saved)}"
                )
        if device:
            self._check_device(device)
        return Specialization(
            self.parameters, self.variants[0].options, STAGE_NEEDED[backend], self._pick, lambda: False
        )

    def _check_device(self, device: driver.Device) -> None:
        target, needed = device.target(None), max(variant.shared_bytes for variant in self.variants)
        if not (saved := self.variants[0].options.gpu).runs_on(device.capability):
            raise LaunchError(
                f"{self.__name__} was saved for {saved.name}; GPU {device.ordinal} needs --target={target}"
            )
        if needed > device.shared_bytes:
            raise LaunchError(
                f"{self.__name__} needs {needed} bytes of shared memory; "
                f"compile it for GPU {device.ordinal} with --shared-limit={device.shared_bytes}"
            )

    def _pick(self, options: Options, stage: str) -> CompiledKernel:
        needed = [(name, value) for name, value in _FOR_ANY_LAUNCH.items() if getattr(options, name) is value]
        saved = next(
            each for each in self.variants if all(getattr(each.options, name) is value for name, value in needed)
        )
        if saved.plan.blocks_per_program <= options.cluster_limit:
            return saved
        return saved.rebuilt(dataclasses.replace(saved.options, cluster_limit=options.cluster_limit), stage)


def compile_ahead(function: TileFunction, descriptions: Mapping[str, Description], options: Options) -> SavedKernel:
    """Needs no GPU."""

    def variant(**changes: Any) -> CompiledKernel:
        compiled = store.load_or_build(function, descriptions, dataclasses.replace(options, **changes), "cubin")
        compiled.asm["cubin"]
        return compiled

    variants = [variant()]
    if (
        variants[0].plan.cluster > variants[0].plan.blocks_per_program
    ):  # An odd grid is too common for the slow variant.
        variants.append(variant(multicast=False))
    variants.append(variant(**_FOR_ANY_LAUNCH))
    parts = [part for name, description in descriptions.items() for part in _flattened(name, description)]
    if len(dict(parts)) < len(parts):
        raise Error(f"the items of a tuple are saved as NAME_0, NAME_1, ..., and {function.__name__} has such a name")
    parameters = {name: part for name, part in parts if isinstance(part, Pointer | Scalar)}
    fixed = {name: part.value for name, part in parts if isinstance(part, Constant)}
    constants = {name: value for name, value in fixed.items() if type(value) in (int, float, bool, str, type(None))}
    return SavedKernel(function.__name__, parameters, constants, variants)


def load(path: str | os.PathLike[str]) -> SavedKernel:
    """A kernel that `tilec compile` saved. Running it on a GPU needs neither MLIR, LLVM nor `ptxas`."""
    record = FORMAT.read(Path(path))
    try:
        parameters: dict[str, Pointer | Scalar] = {}
        for name, is_pointer, type_name, divisibility, is_one in record["parameters"]:
            dtype = dtypes.from_name(type_name)
            parameters[name] = Pointer(dtype, divisibility) if is_pointer else Scalar(dtype, divisibility, is_one)
        variants = [CompiledKernel.from_record(variant) for variant in record["variants"]]
        return SavedKernel(record["name"], parameters, record["constants"], variants)
    except (LookupError, TypeError, ValueError) as error:
        raise Error(f"{path} is damaged, or is from another tilec ({error}); compile it again") from None


def explain(description: Description) -> str:
    if isinstance(description, Pointer):
        return f"an array of {description.dtype} that is aligned to {description.divisibility} bytes"
    if isinstance(description, Scalar):
        multiple = f" that is a multiple of {description.divisibility}" * (description.divisibility > 1)
        return "1" if description.is_one else f"a number of type {description.dtype}{multiple}"
    return repr(description.value) if isinstance(description, Constant) else "a tuple or a descriptor"


def _serves(saved: Description, given: Description) -> bool:
    if isinstance(saved, Pointer | Scalar) and isinstance(given, Pointer | Scalar):
        return saved == dataclasses.replace(given, divisibility=min(given.divisibility, saved.divisibility))
    return saved == given


def _flattened(name: str, description: Description) -> Iterator[tuple[str, Description]]:
    if isinstance(description, Tuple):
        for index, item in enumerate(description.items):
            yield from _flattened(f"{name}_{index}", item)
    else:
        yield name, description
