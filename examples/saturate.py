"""An op of your own: `tile.saturate` clamps to [0, 1] with one instruction, and a pass puts it in place of two."""

import numpy as np

import tilec
import tilec.language as tl
from tilec.backend.lowering.context import lowers_element
from tilec.emulator.interpreter.program import function_of
from tilec.ir import builder
from tilec.ir.declare import Op, Operand, Result, Trait, require
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import arithmetic_of, constant_of, walk
from tilec.ir.types import element_name


class Saturate(Op, traits=[Trait.ELEMENTWISE]):
    """Clamps to [0, 1]. A NaN becomes 0."""

    source: Operand
    result: Result

    def check(self):
        require(element_name(self.source) == "f32" and self.result.type == self.source.type, "it takes and gives f32")


@lowers_element(Saturate)
def lower_saturate(lower, op, element):
    return lower.emit.ptx("cvt.sat.f32.f32 $0, $1;", ["=f", "f"], [element], [element.type], pure=True)[0]


@function_of(Saturate)
def interpret_saturate(op):
    return lambda source: np.fmin(np.fmax(source, 0), 1)


@tilec.tile_pass
def find_saturation(module):
    """Turn `minimum(maximum(x, 0), 1)` of fp32 into `tile.saturate`."""
    kernel = kernel_of(module)
    for upper in walk(kernel, "arith.minnumf"):
        lower = arithmetic_of(upper.lhs, "maxnumf")
        if lower and (constant_of(lower.rhs), constant_of(upper.rhs), element_name(upper.result)) == (0, 1, "f32"):
            with builder.before(upper):
                replace(upper, Saturate(lower.lhs, upper.result.type).results)
    sweep(kernel)


@tilec.jit
def hard_sigmoid(x_ptr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x_ptr + at, tl.minimum(tl.maximum(tl.load(x_ptr + at) / 6 + 0.5, 0.0), 1.0))


def error_against_numpy(n=4096):
    x = np.random.default_rng(0).standard_normal(n).astype(np.float32) * 4
    exact = np.clip(x.astype(np.float64) / 6 + 0.5, 0, 1)
    hard_sigmoid[(n // 1024,)](x, pipeline=[find_saturation, *tilec.default_pipeline()])
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"hard sigmoid: relative error {error_against_numpy():.1e}")
