"""A pass of your own: `tanh` by the GPU's one instruction, which is good to 11 bits, in place of libdevice's twenty.

tilec-opt examples/hardware_tanh.py:soft_cap -s '*fp16:16, fp32' --load examples/hardware_tanh.py --hardware-tanh
"""

import numpy as np

import tilec
import tilec.language as tl
from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import walk


@tilec.tile_pass
def hardware_tanh(module):
    """Compute tanh of fp32 with `tanh.approx`."""
    kernel = kernel_of(module)
    for call in walk(kernel, "tile.extern"):
        if attribute(call, "symbol") == "__nv_tanhf":
            with builder.before(call):
                ptx = {"text": "tanh.approx.f32 $0, $1;", "constraints": "=f,f"}
                replace(call, [builder.value("tile.inline_ptx", list(call.operands), call.result.type, **ptx)])
            remark(module, call, "tanh: one instruction")
    sweep(kernel)


@tilec.jit
def soft_cap(x_ptr, cap):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x_ptr + at, cap * tl.extra.libdevice.tanh(tl.load(x_ptr + at).to(tl.float32) / cap))


def error_against_numpy(n=4096):
    x = np.random.default_rng(0).standard_normal(n).astype(np.float16) * 40
    exact = 30 * np.tanh(x.astype(np.float64) / 30)
    soft_cap[(n // 1024,)](x, 30.0, pipeline=[hardware_tanh, *tilec.default_pipeline()])
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"soft cap: relative error {error_against_numpy():.1e}")
