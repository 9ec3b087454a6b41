"""`torch.ops.tilec.region`, which compiled graphs call.

Its text holds the formula, the proved graphs and the pick among them, so a graph from Inductor's cache needs no search.
It may be given the inputs of several regions of that formula, one after another, and then runs them side by side.
"""

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tilec.errors import Error, KernelFault
from tilec.inductor.gemm_operator import library
from tilec.inductor.recipe import Step, frozen
from tilec.inductor.reporting import Searched, record_fallback
from tilec.inductor.search.formula import Formula
from tilec.ops.operands import Operand, describe
from tilec.runtime.launch.memo import remember
from tilec.superopt import saved
from tilec.superopt.picks import Pick, steps_of
from tilec.superopt.program import RESULT
from tilec.superopt.search import Findings
from tilec.superopt.steps import SideBySide

VERSION = 2

library.define("region(Tensor[] matrices, str text) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
region = torch.ops.tilec.region.default

_runners: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}


def encode(formula: Formula, findings: Findings, pick: Pick) -> str:
    return json.dumps([VERSION, formula, saved.record_of(findings), pick], separators=(",", ":"))


@functools.lru_cache(4096)
def decode(text: str) -> tuple[Formula, Findings, Pick]:
    try:
        version, *fields = json.loads(text)
        if version != VERSION:
            raise Error(f"this graph holds a region of format {version!r}, and tilec reads {VERSION}; compile it again")
        (steps, dtype), search, pick = fields
        formula = Formula(tuple(map(Step._make, frozen(steps))), dtype)
        return formula, formula.typed(saved.findings_in(search)), Pick(*frozen(pick))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Error(f"this is not the text of a searched region: {text[:80]!r}") from None


def operands_of(matrices: Sequence[Any]) -> list[Operand]:
    """By the names that the tracer gives to arguments that have none."""
    return [describe(f"arg{index}", matrix) for index, matrix in enumerate(matrices)]


class Runner:
    """The launches for one set of shapes and strides."""

    def __init__(self, text: str, matrices: Sequence[Any]) -> None:
        formula, findings, pick = decode(text)
        self._formula, inputs = formula, list(map(operands_of, formula.each_region(matrices)))
        self._names = [each.name for each in inputs[0]]
        steps = zip(*(steps_of(findings, pick, each) for each in inputs), strict=True)
        self._steps = [SideBySide(alike) if len(alike) > 1 else alike[0] for alike in steps]

    def __call__(self, matrices: Sequence[Any], results: Sequence[Any] = ()) -> list[Any]:
        of_each = [dict(zip(self._names, own)) for own in self._formula.each_region(matrices)]
        for arrays, result in zip(of_each, results):
            arrays[RESULT] = result
        for step in self._steps:
            step(of_each) if isinstance(step, SideBySide) else step(*of_each)
        return [arrays[RESULT] for arrays in of_each]


def _run(matrices: Sequence[Any], text: str) -> Any:
    key = text, *[(matrix.shape, matrix.stride(), matrix.dtype, matrix.device) for matrix in matrices]
    try:
        return (_runners.get(key) or remember(_runners, key, Runner(text, matrices)))(matrices)
    except KernelFault:
        raise  # CUDA is lost to the process, so there is nothing to fall back on.
    except Error as error:
        # A new alignment compiles a new variant, long after the region could have been left as it was.
        formula = decode(text)[0]
        name = f"a region of {', '.join('×'.join(map(str, matrix.shape)) for matrix in matrices)}"
        record_fallback(Searched, name, error)
        return remember(_runners, key, functools.partial(_with_aten, formula))(matrices)


def _with_aten(formula: Formula, matrices: Sequence[Any]) -> list[Any]:
    dtype = getattr(torch, formula.dtype)
    return [formula.in_float32(own).to(dtype).contiguous() for own in formula.each_region(matrices)]


def _results_like(matrices: Sequence[Any], text: str) -> list[Any]:
    return _with_aten(decode(text)[0], matrices)


library.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake(region, _results_like, lib=library)
