"""Compiles a kernel, and gathers what there is to say about it."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from mlir import ir

from tilec.analysis.occupancy import Occupancy, occupancy
from tilec.backend.compiler import CompiledKernel
from tilec.backend.pass_manager import print_module, remaining_passes, run_passes
from tilec.errors import Error
from tilec.explain.buffers import Buffer, buffers_of
from tilec.explain.disassembly import disassemble_with_lines
from tilec.explain.layouts import UsedLayout, layouts_of
from tilec.explain.listings import Line, Place, llvm_lines, mlir_lines, ptx_lines, sass_lines, with_callers
from tilec.frontend import build_module
from tilec.ir.context import ir_scope
from tilec.ir.hardware import PLANS
from tilec.ir.module import recorded
from tilec.ir.verify import is_lowered, parse_module
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.signature import Description

FRONTEND = "frontend"


@dataclass
class Report:
    compiled: CompiledKernel
    signature: str
    buffers: list[Buffer]
    layouts: list[UsedLayout]
    plans: list[list[str]]
    """Those that were weighed, the chosen one first."""
    after_passes: list[tuple[str, str]]
    """The frontend's IR and then each pass's, by name, with locations."""

    @property
    def occupancy(self) -> Occupancy:
        compiled = self.compiled
        return occupancy(
            compiled.options,
            threads=compiled.plan.threads,
            registers=compiled.registers,
            shared_bytes=compiled.shared_bytes,
            barriers=self.from_ptxas(r"used (\d+) barriers"),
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
    return report_of(compiled, signature)


def report_of(compiled: CompiledKernel, signature: str) -> Report:
    # A compiled kernel keeps no IR from between its passes, so they are run again.
    after_passes, last = [(FRONTEND, compiled.asm["tile"])], compiled.asm["tile"]

    def keep(name: str, module: ir.Module, seconds: float) -> None:
        nonlocal last
        after_passes.append((name.partition("@")[0], text := print_module(module)))
        last = last if is_lowered(module) else text

    with ir_scope():
        module = parse_module(compiled.asm["tile"])
        run_passes(module, remaining_passes(module), after_pass=keep)
        mapped = ir.Module.parse(last)
        return Report(
            compiled, signature, buffers_of(mapped), layouts_of(mapped), recorded(mapped, PLANS), after_passes
        )
