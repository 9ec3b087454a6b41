"""Compiles a kernel, and gathers what there is to say about it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from mlir import ir

from tilec.backend.compiler import CompiledKernel, thriftier
from tilec.backend.pass_manager import print_module, remaining_passes, run_passes
from tilec.errors import Error, OutOfResources
from tilec.explain.buffers import Buffer, buffers_of
from tilec.explain.disassembly import disassemble_with_lines
from tilec.explain.layouts import UsedLayout, layouts_of
from tilec.explain.listings import Line, Place, llvm_lines, mlir_lines, ptx_lines, sass_lines, with_callers
from tilec.explain.occupancy import Occupancy, occupancy
from tilec.frontend import build_module
from tilec.ir.context import ir_scope
from tilec.ir.module import options_of, set_options
from tilec.ir.verify import is_lowered, parse_module
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.signature import Description

FRONTEND = "frontend"


@dataclass
class Report:
    compiled: CompiledKernel
    signature: str
    dropped: list[str]
    """The features that the compiler turned off, since shared memory could not hold the kernel with them."""
    buffers: list[Buffer]
    layouts: list[UsedLayout]
    after_passes: list[tuple[str, str]]
    """The frontend's IR and then each pass's, by name, with locations."""

    @property
    def occupancy(self) -> Occupancy:
        compiled = self.compiled
        return occupancy(
            threads=compiled.plan.threads,
            registers=compiled.registers,
            shared_bytes=compiled.shared_bytes,
            shared_limit=compiled.options.shared_bytes,
            barriers=self.from_ptxas(r"used (\d+) barriers") if compiled.options.is_hopper else 0,
        )

    def from_ptxas(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.compiled.cubin.log)), default=0)

    @cached_property
    def sass(self) -> list[Line]:
        """If it cannot be had, one line that says why."""
        try:
            return sass_lines(disassemble_with_lines(self.compiled.asm["cubin"]), self.compiled.asm["ptx"])
        except Error as error:
            return [Line(str(error))]

    def spills(self) -> Counter[Place]:
        """How many instructions each line of the source has that store to local memory, or load from it."""
        lines = self.sass if self.compiled.spill_bytes else ()
        return Counter(line.places[0] for line in lines if line.places and re.search(r" (STL|LDL)\b", line.text))

    def listings(self) -> list[tuple[str, list[Line]]]:
        with ir_scope():
            passes = [(name, mlir_lines(parse_module(text))) for name, text in self.after_passes]
        llvm = llvm_lines(self.compiled.asm["llvm"])
        ptx, sass = (with_callers(lines, llvm) for lines in (ptx_lines(self.compiled.asm["ptx"]), self.sass))
        return [*passes, ("LLVM IR", llvm), ("PTX", ptx), ("SASS", sass)]


def investigate(kernel: TileFunction, arguments: Mapping[str, Description], options: Options, signature: str) -> Report:
    compiled = CompiledKernel.build(kernel.__name__, options, partial(build_module, kernel, arguments, options), "nvvm")
    with ir_scope():
        dropped: dict[str, Any] = {}
        try:
            after_passes, last = _run_again(compiled.asm["tile"], options)
        except OutOfResources:
            fitted = options_of(ir.Module.parse(compiled.asm["nvvm"]))
            names = thriftier(options)[-1]
            dropped = {name: False for name in names if getattr(fitted, name) != getattr(options, name)}
            after_passes, last = _run_again(compiled.asm["tile"], dataclasses.replace(options, **dropped))
        return Report(compiled, signature, list(dropped), buffers_of(last), layouts_of(last), after_passes)


def _run_again(tile_ir: str, options: Options) -> tuple[list[tuple[str, str]], ir.Module]:
    """A compiled kernel keeps no IR from between its passes. Gives that, and the last module before the lowering."""
    after_passes, last = [(FRONTEND, tile_ir)], tile_ir

    def keep(name: str, module: ir.Module, seconds: float) -> None:
        nonlocal last
        after_passes.append((name.partition("@")[0], text := print_module(module)))
        last = last if is_lowered(module) else text

    module = parse_module(tile_ir)
    set_options(module, options)
    run_passes(module, remaining_passes(module), after_pass=keep)
    return after_passes, ir.Module.parse(last)
