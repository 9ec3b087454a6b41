"""`tilec.from_ir`: launching IR that a user has written or edited."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from typing import Any

from tilec import dtypes
from tilec.backend.compiler import CompiledKernel, Products
from tilec.errors import CompilationError, LaunchError
from tilec.launch_plan import LaunchPlan
from tilec.options import Options
from tilec.runtime import driver
from tilec.runtime.launch.arguments import Arguments, Binder, Rule, make_binder
from tilec.runtime.launch.launchable import Launchable
from tilec.runtime.launch.options import NOT_COMPILED_FOR
from tilec.runtime.launch.specialization import STAGE_NEEDED, Specialization
from tilec.runtime.saved import explain
from tilec.signature import Description, Pointer, Scalar


class EditedKernel(Launchable):
    """Takes the IR's `parameters` in order: no constants, nor integers that were compiled as 1."""

    def __init__(self, text: str, filename: str, later_stages: dict[str, str]) -> None:
        from tilec.analysis.interface import interface_of
        from tilec.backend.pass_manager import has_begun, print_module
        from tilec.ir.context import ir_scope
        from tilec.ir.declare import attribute, plain_data
        from tilec.ir.hardware import LAUNCH
        from tilec.ir.module import kernel_of, options_of
        from tilec.ir.verify import is_lowered, parse_module, verify

        with ir_scope():
            verify(module := parse_module(text, filename))
            self._text, self._options, entries = print_module(module), options_of(module), interface_of(module)
            self._plan = _plan_from(plain_data(attribute(module.operation, LAUNCH))) if is_lowered(module) else None
            self.__name__ = self._plan.name if self._plan else attribute(kernel_of(module), "sym_name")
            self._is_committed = has_begun(module)
        if later_stages and not self._plan:
            raise CompilationError("LLVM IR and PTX go with the kernel's lowered IR, asm['nvvm'], which has its launch")
        self._later_stages = later_stages
        self._written_parameters = [index for index, entry in enumerate(entries) if entry.is_written]
        self.parameters: dict[str, Pointer | Scalar] = {}
        for index, entry in enumerate(entries):
            name, dtype = re.sub(r"\W+", "_", entry.name).rstrip("_"), dtypes.from_name(entry.element)
            name = name if name.isidentifier() and name not in self.parameters else f"argument_{index}"
            self.parameters[name] = (Pointer if entry.is_pointer else Scalar)(dtype, entry.divisibility)
        scalars = {name: kind.dtype for name, kind in self.parameters.items() if isinstance(kind, Scalar)}
        super().__init__([Rule(name, dtype=scalars.get(name), on_one=False) for name in self.parameters])
        self._variants: dict[Options, CompiledKernel] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}({', '.join(self.parameters)}) from IR>"

    @functools.cached_property
    def _binder(self) -> Binder:
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.parameters]
        return make_binder(self.__name__, inspect.Signature(parameters))

    def _specialize(
        self,
        values: tuple[Any, ...],
        others: dict[str, Any],
        keywords: dict[str, Any],
        backend: str,
        device: driver.Device | None,
    ) -> Specialization:
        if unknown := [name for name in others if name not in NOT_COMPILED_FOR]:
            raise LaunchError(f"{self.__name__}() has no parameter '{unknown[0]}', and its options are in its IR")
        for value, rule in zip(values, self._rules):
            if not _fits(wanted := self.parameters[rule.name], given := Arguments((), ()).describe(value, rule)):
                raise LaunchError(f"argument '{rule.name}' is {explain(given)}, but the IR takes {explain(wanted)}")
        if backend != "cuda" and self._later_stages:
            raise LaunchError("only the GPU runs LLVM IR and PTX")
        if backend == "interp" and self._plan:
            raise LaunchError("the interpreter runs tile IR, and this is lowered; use TILEC_BACKEND=sim")
        if device:
            device.target(self._options.target)
        return Specialization(self.parameters, self._options, STAGE_NEEDED[backend], self._variant, lambda: False)

    def _variant(self, options: Options, stage: str) -> CompiledKernel:
        own = self._options
        options = dataclasses.replace(
            options, aliased=options.aliased or own.aliased, wide_offsets=options.wide_offsets or own.wide_offsets
        )
        if options != own and self._is_committed:
            name, value = next(item for item in vars(options).items() if item[1] != getattr(own, item[0]))
            raise LaunchError(f"these arguments need {name}={value}, and this IR went through passes without that")
        if options not in self._variants:
            self._variants[options] = CompiledKernel(self.__name__, options, self._products(options))
        return self._variants[options]

    def _products(self, options: Options) -> Products:
        from tilec.backend.pass_manager import print_module
        from tilec.ir.context import ir_scope
        from tilec.ir.module import set_options
        from tilec.ir.verify import parse_module

        if self._plan:
            stages = {"tile": self._text, "nvvm": self._text, **self._later_stages}
            return Products(stages, self._plan, [], self._written_parameters, is_edited=True)
        with ir_scope():
            set_options(module := parse_module(self._text), options)
            return Products({"tile": print_module(module)}, written=self._written_parameters, is_edited=True)


def _plan_from(fields: Any) -> LaunchPlan:
    try:
        return LaunchPlan.from_fields(fields)
    except (TypeError, ValueError, KeyError):
        raise CompilationError("lowered IR needs the tile.launch that lower-to-nvvm gave it") from None


def _fits(wanted: Pointer | Scalar, given: Description) -> bool:
    """Integers in IR have no sign, and an array of bools is one of bytes."""
    if not isinstance(given, Pointer | Scalar) or type(given) is not type(wanted):
        return False
    element = "i8" if isinstance(given, Pointer) and given.dtype.is_bool() else given.dtype.mlir
    return element == wanted.dtype.mlir and given.divisibility >= wanted.divisibility


def from_ir(text: str, *, filename: str = "<IR text>", llvm: str | None = None, ptx: str | None = None) -> EditedKernel:
    """A kernel to launch, from MLIR at any point of the pipeline. What is left of the pipeline runs as it is needed.

    With lowered IR, `llvm` or `ptx` takes the place of what that would become. Errors name `filename`.
    """
    later = {stage: given for stage, given in (("llvm", llvm), ("ptx", ptx)) if given is not None}
    if not all(isinstance(given, str) for given in (text, *later.values())):
        raise CompilationError("from_ir takes text, such as a compiled kernel's asm['tile']")
    return EditedKernel(text, filename, later)
