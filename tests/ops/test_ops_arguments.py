"""The kinds of array that ops take, and the arguments that they refuse."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilec
from tilec import ops
from tilec.ops import operands


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


M, Q = zeros(8, 8), zeros(1, 4, 8, 64)
REFUSALS = {
    "'b': it is of type list": lambda: ops.matmul(M, [[1.0]]),
    "'a' must hold fp16, bf16 or fp32, not fp64": lambda: ops.matmul(zeros(8, 8, dtype=float), M),
    "'b' must hold fp16, as 'a' does": lambda: ops.matmul(M, zeros(8, 8, dtype=np.float32)),
    "two axes, but 'b' has shape": lambda: ops.matmul(M, zeros(8)),
    "columns of 'a' must match the rows of 'b'": lambda: ops.matmul(M, zeros(4, 8)),
    "do not broadcast: 'a' has shape": lambda: ops.matmul(zeros(2, 8, 8), zeros(3, 8, 8)),
    "'bias' must have shape": lambda: ops.matmul(M, M, bias=zeros(4)),
    "'epilogue' must be a function under": lambda: ops.matmul(M, M, epilogue=abs),
    "'out' must have shape": lambda: ops.matmul(M, M, out=zeros(8, 4)),
    "'out' overlaps 'b'": lambda: ops.matmul(zeros(8, 8), M, out=M.T),
    "'out' is broadcast": lambda: ops.matmul(M, M, out=np.broadcast_to(zeros(8), (8, 8))),
    "'out' is read-only": lambda: ops.matmul(M, M, out=np.broadcast_to(zeros(8, 8), (8, 8))),
    "'out_dtype' must be": lambda: ops.matmul(M, M, out_dtype="half a float"),
    "'out_dtype' is fp32, but 'out'": lambda: ops.matmul(M, M, out=zeros(8, 8), out_dtype=np.float32),
    "'x' must have at least one axis": lambda: ops.softmax(zeros()),
    "'x': its strides are not multiples": lambda: ops.softmax(np.zeros(4, "f4,u1")["f0"]),
    "'weight' must have shape": lambda: ops.rms_norm(M, M),
    "'eps' must not be negative": lambda: ops.layer_norm(M, eps=-1),
    "'q' must hold fp16 or bf16": lambda: ops.attention(Q.astype(np.float32), Q, Q),
    "head size\\), but 'k' has shape": lambda: ops.attention(Q, Q[0], Q),
    "up to 256, but 'q'": lambda: ops.attention(Q[..., :36], Q, Q),
    "last axis of 'v' must be dense": lambda: ops.attention(Q, Q, Q[..., ::-1]),
    "'k' must have shape": lambda: ops.attention(Q, zeros(2, 4, 8, 64), Q),
    "'v' must have shape": lambda: ops.attention(Q, Q, Q[:, :, :4]),
    "heads of 'k' must divide": lambda: ops.attention(Q, Q[:, :3], Q[:, :3]),
    "'scale' must be a finite number": lambda: ops.attention(Q, Q, Q, scale=np.nan),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_refused_by_name(interp, message):
    with pytest.raises(tilec.LaunchError, match=message):
        REFUSALS[message]()


def test_mixed_devices_are_refused():
    a, b = operands.describe("a", M), operands.describe("b", M)._replace(device=1)
    with pytest.raises(tilec.LaunchError, match="'a' is on the host and 'b' is on GPU 1"):
        operands.check_together(operands.FLOATS, a, b)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors_give_torch_tensors(device):
    torch = pytest.importorskip("torch")
    functional, generator = torch.nn.functional, torch.Generator().manual_seed(0)
    x = torch.randn(2, 2, 64, 64, generator=generator).to(device, torch.bfloat16)
    exact = x.double()
    for got, expected, dtype in [
        (ops.matmul(x, x.mT, out_dtype=torch.float32), exact @ exact.mT, torch.float32),
        (ops.softmax(x.mT), exact.mT.softmax(-1), x.dtype),
        (ops.layer_norm(x, x[0, 0, 0]), functional.layer_norm(exact, (64,), exact[0, 0, 0]), x.dtype),
        (ops.attention(x, x, x), functional.scaled_dot_product_attention(exact, exact, exact), x.dtype),
    ]:
        assert (got.dtype, got.device) == (dtype, x.device)
        torch.testing.assert_close(got.double(), expected, rtol=1e-2, atol=1e-2)
    with pytest.raises(tilec.LaunchError, match="'a' is a PyTorch tensor and 'b' is a NumPy array"):
        ops.matmul(x, M)
    with pytest.raises(tilec.LaunchError, match="'x': .*resolve_neg"):
        ops.softmax(torch.ones(4, dtype=torch.complex64, device=device).conj().imag)


@pytest.mark.gpu
def test_cupy_arrays_give_cupy_arrays(normal, assert_close):
    cupy = pytest.importorskip("cupy")
    a, b = normal(70, 64), normal(64, 72)
    with cupy.cuda.Stream(non_blocking=True):
        got = ops.matmul(cupy.asarray(a), cupy.asarray(b)).get()
    assert_close(got, a.astype(np.float64) @ b)


def test_importing_ops_loads_no_framework_or_compiler():
    script = "import sys, tilec.ops; print(*sys.modules)"
    root = Path(tilec.__file__).parents[1]
    loaded = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True)
    assert [name for name in loaded.stdout.split() if name.startswith(("torch", "cupy", "mlir"))] == []
