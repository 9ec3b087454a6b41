"""Writes a recipe's epilogue as a tile function."""

import functools
import hashlib
import linecache
import math
from typing import Any

import tilec
import tilec.language as tl
from tilec.inductor.pointwise import OPERATIONS, TYPES, operand_types, result_type
from tilec.inductor.recipe import Recipe, Step
from tilec.language.extra import libdevice

_LANGUAGE_NAMES = {name: name for name in TYPES} | {
    "bool": "int1",
    "float8_e4m3fn": "float8e4nv",
    "float8_e5m2": "float8e5",
}


def epilogue_of(recipe: Recipe) -> tilec.JITFunction:
    """Equal epilogues share a function, and so kernels."""
    return define("epilogue", source_of(recipe))


def source_of(recipe: Recipe) -> str:
    """Only numbers and the texts of `OPERATIONS` get into it, so no name from the model does."""
    lines = [f"v{index} = {_expression(step, recipe.steps)}" for index, step in enumerate(recipe.steps)]
    lines.append(f"return ({''.join(f'v{step:d}, ' for step in recipe.outputs)})")
    return "def epilogue(total, inputs):\n" + "".join(f"    {line}\n" for line in lines)


def _expression(step: Step, steps: tuple[Step, ...]) -> str:
    if step.operation == "input":
        return _converted(f"inputs[{step.operands[0]:d}]", step.dtype, _working_type(step))
    if step.operation == "product":
        text, dtype = "total", "float32"
    elif step.operation == "constant":
        number = float(step.constant)
        literal = repr(number) if math.isfinite(number) else f"float('{number}')"
        text, dtype = f"tl.full((), {literal}, tl.float32)", "float32"
    else:
        wanted = operand_types(step.operation, len(step.operands))
        operands = [_converted(f"v{at:d}", _working_type(steps[at]), kind) for at, kind in zip(step.operands, wanted)]
        text, dtype = OPERATIONS[step.operation].format(*operands), result_type(step.operation)
    return _converted(_converted(text, dtype, step.dtype), step.dtype, _working_type(step))


def _working_type(step: Step) -> str:
    return "bool" if step.dtype == "bool" else "float32"


def _converted(text: str, source: str, target: str) -> str:
    if source == target:
        return text
    return f"{text if text.isidentifier() else f'({text})'}.to(tl.{_LANGUAGE_NAMES[target]})"


@functools.cache
def define(name: str, source: str) -> tilec.JITFunction:
    filename = f"<tilec {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    names: dict[str, Any] = {"tl": tl, "libdevice": libdevice}
    exec(compile(source, filename, "exec"), names)
    return tilec.jit(names[name])
