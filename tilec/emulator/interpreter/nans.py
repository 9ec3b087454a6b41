"""`TILEC_CHECK=nan`: finds the op that makes a NaN from operands that have none."""

from collections.abc import Sequence

import numpy as np

from tilec.emulator.interpreter.program import Fault, Meaning, Program, describe_element
from tilec.ir.declare import Op
from tilec.ir.ops import Dot, Fold
from tilec.ir.semantics import Array
from tilec.ir.traverse import is_elementwise
from tilec.ir.types import is_float

_SHOWN_OPERANDS = 3


def watching_for_nan(op: Op, meaning: Meaning) -> Meaning:
    """Loads and constants only bring a NaN in, and other ops only move one."""
    is_pointwise, name = is_elementwise(op), op.name.rpartition(".")[2]
    if not (len(op.operands) and any(map(is_float, op.results)) and (is_pointwise or isinstance(op, Dot | Fold))):
        return meaning
    axis = op.axis if isinstance(op, Fold) else None

    def inherited(operands: Sequence[Array], result: Array) -> Array:
        """The elements of the result that depend on a NaN."""
        nans = [x != x for x in operands]
        if axis is not None:
            nans = [each.any(axis, keepdims=result.ndim == each.ndim) for each in nans]
        elif not is_pointwise:
            nans = [nans[0].any(-1, keepdims=True), nans[1].any(-2, keepdims=True), nans[2]]
        return np.asarray(np.any(np.broadcast_arrays(*nans), 0))

    def run(program: Program, *operands: Array) -> Sequence[Array]:
        for result in (results := meaning(program, *operands)):
            if (result != result).any() and (made := (result != result) & ~inherited(operands, result)).any():
                at = int(made.argmax())
                values = [str(np.broadcast_to(x, result.shape).flat[at]) for x in operands if is_pointwise]
                source = f" of {' and '.join(values[:_SHOWN_OPERANDS])}" if values else ""
                raise Fault(f"`{name}`{source} makes a NaN{describe_element(at, result.shape)}")
        return results

    return run
