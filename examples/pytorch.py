"""A model under `torch.compile(backend="tilec")`, with a kernel of one's own that has a backward.

The kernels need no wrapper: tilec finds which arguments they write. With no GPU, set TILEC_BACKEND=interp.
"""

import torch

import tilec
import tilec.inductor  # Needed only for the report, or if tilec is not installed.
import tilec.language as tl

BLOCK = 1024


@tilec.jit
def squared_relu_kernel(out_ptr, x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positive = tl.maximum(tl.load(x_ptr + at, mask=at < n).to(tl.float32), 0.0)
    tl.store(out_ptr + at, positive * positive, mask=at < n)


@tilec.jit
def squared_relu_backward_kernel(dx_ptr, dy_ptr, x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positive = tl.maximum(tl.load(x_ptr + at, mask=at < n).to(tl.float32), 0.0)
    tl.store(dx_ptr + at, 2 * positive * tl.load(dy_ptr + at, mask=at < n), mask=at < n)


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        x = x.contiguous()
        context.save_for_backward(x)
        out = torch.empty_like(x)
        squared_relu_kernel[(tilec.cdiv(x.numel(), BLOCK),)](out, x, x.numel(), BLOCK)
        return out

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        dx = torch.empty_like(x)
        squared_relu_backward_kernel[(tilec.cdiv(x.numel(), BLOCK),)](dx, dy.contiguous(), x, x.numel(), BLOCK)
        return dx


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = (torch.nn.Linear(*sizes, bias=False) for sizes in ((width, 2 * width), (2 * width, width)))

    def forward(self, x):
        return x + self.down(SquaredRelu.apply(self.up(x)))


def error_against_torch(tokens, width):
    """The largest relative error among the output and the gradients."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block(width).to(device, torch.bfloat16)
    x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16, requires_grad=True)
    outputs = torch.compile(block, backend="tilec", fullgraph=True)(x), x + block.down(block.up(x).relu().square())
    got, want = ([y, *torch.autograd.grad(y, [x, *block.parameters()], x.detach())] for y in outputs)
    return max(((mine - theirs).norm() / theirs.norm()).item() for mine, theirs in zip(got, want))


if __name__ == "__main__":
    print(f"pytorch: the largest error is {error_against_torch(256, 128):.1e}")
    print(tilec.inductor.report())
