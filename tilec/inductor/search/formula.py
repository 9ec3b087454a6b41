"""A region as plain data, which is the same for every spelling of it and in every process."""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from tilec.dtypes import DType
from tilec.inductor.fusion import is_reshape
from tilec.inductor.pointwise import Apply, type_name
from tilec.inductor.recipe import Step
from tilec.inductor.search.meanings import matrix_shape, meaning_of
from tilec.inductor.search.regions import Region
from tilec.ops.operands import float_type
from tilec.superopt.search import Findings

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "matmul")},
    **{name: getattr(torch, name) for name in ("exp", "sqrt", "square")},
    **{name: getattr(F, name) for name in ("silu", "gelu", "relu")},
    **{name: functools.partial(getattr(torch, name), dim=-1, keepdim=True) for name in ("sum", "mean", "amax")},
    "div": operator.truediv,
}


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    """The last is the result."""
    dtype: str
    """Of the products' operands, and of the result."""

    @property
    def operations(self) -> list[str]:
        return [step.operation for step in self.steps if step.operation in _FUNCTIONS]

    @property
    def element(self) -> DType:
        return float_type("dtype", getattr(torch, self.dtype))

    @property
    def weights(self) -> set[int]:
        """The places of the inputs that are a product's right operand."""
        operands = (self.steps[step.operands[1]] for step in self.steps if step.operation == "matmul")
        return {step.operands[0] for step in operands if step.operation == "input"}

    @property
    def cancels(self) -> bool:
        """Whether it adds a value to a multiple of itself. The model may have rounded one, and want the remainder."""

        def unscaled(index: int) -> int:
            step = self.steps[index]
            factors = step.operands if step.operation == "mul" else ()
            varying = [each for each in factors if self.steps[each].operation != "constant"]
            return unscaled(varying[0]) if len(varying) == 1 else index

        sums = (step.operands for step in self.steps if step.operation in ("add", "sub"))
        return any(unscaled(left) == unscaled(right) for left, right in sums)

    def typed(self, findings: Findings) -> Findings:
        """A saved search has no types."""
        return replace(findings, program=replace(findings.program, dtype=self.element))

    def __call__(self, *matrices: Any) -> Any:
        """On PyTorch's tensors, or on those that the superoptimizer traces with."""
        values: list[Any] = []
        for operation, operands, _, constant in self.steps:
            if operation in _FUNCTIONS:
                values.append(_FUNCTIONS[operation](*(values[index] for index in operands)))
            else:
                values.append(matrices[operands[0]] if operation == "input" else float(constant))
        return values[-1]

    def each_region(self, matrices: Sequence[Any]) -> list[Sequence[Any]]:
        """Cuts the inputs of several regions, given one after another, into those of each."""
        count = sum(step.operation == "input" for step in self.steps)
        return [matrices[start : start + count] for start in range(0, len(matrices), count)]

    def in_float32(self, matrices: Sequence[Any]) -> Any:
        """The check on a new kernel, and the fallback if one fails."""
        return self(*(matrix.float() for matrix in matrices))


def formula_of(region: Region) -> tuple[Formula, list[Any]]:
    """Also the nodes that it reads, in order."""
    steps: dict[Step, int] = {}
    inputs: dict[Any, int] = {}

    @functools.cache
    def number(value: _Value) -> int:
        if value.operation == "input":
            step = Step("input", (inputs.setdefault(value.detail, len(inputs)),))
        else:
            step = Step(value.operation, tuple(map(number, value.operands)), constant=value.detail)
        return steps.setdefault(step, len(steps))

    number(_Expander(region).value_of(region.root))
    return Formula(tuple(steps), type_name(region.root.meta["val"].dtype)), list(inputs)


class _Value:
    def __init__(self, operation: str, operands: Sequence["_Value"] = (), detail: Any = "") -> None:
        self.operation, self.detail = operation, detail
        self.operands = sorted(operands, key=lambda each: each.form) if operation in ("add", "mul") else operands
        own = matrix_shape(detail) if operation == "input" else detail
        self.form: str = hashlib.sha256(repr((operation, own, [x.form for x in self.operands])).encode()).hexdigest()
        """Orders the operands of a sum or a product, however they were written."""

    @property
    def is_reciprocal(self) -> bool:
        return self.operation == "div" and self.operands[0].detail == "1.0"


class _Expander:
    def __init__(self, region: Region) -> None:
        self._meanings = region.meanings
        self._of_node = functools.cache(self._expand)

    def value_of(self, term: Any) -> _Value:
        if isinstance(term, torch.fx.Node):
            return self._of_node(term)
        if not isinstance(term, Apply):
            with np.errstate(over="ignore"):
                return _Value("constant", detail=repr(float(np.float32(term))))
        operands = [self.value_of(operand) for operand in term.operands]
        for factor, other in (operands, operands[::-1]) if term.operation == "mul" else ():
            if other.is_reciprocal:
                return _Value("div", (factor, other.operands[1]))
        return _Value(term.operation, operands)

    def _expand(self, node: Any) -> _Value:
        if node in self._meanings:
            return self.value_of(self._meanings[node])
        while is_reshape(node) and meaning_of(node) is not None:  # Two views of one tensor are one input.
            node = node.args[0]
        return _Value("input", detail=node)
