"""A small Llama-style model on `tilec.ops`. It learns to count, and then generates from a paged cache.

With no GPU it runs tiny, in the interpreter. It needs PyTorch.
"""

import torch
from torch import nn

from tilec import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE = 4


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) * rows**-0.5)


def rotated(x, positions):
    """Rotary positions, for x of (batch, length, heads, head size)."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000 ** -(torch.arange(half, device=DEVICE) / half)
    first, second = x.float().chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    ).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width, heads, key_heads):
        super().__init__()
        self.heads, self.head_size = (heads, key_heads, key_heads), width // heads
        self.gains = nn.Parameter(torch.ones(2, width))
        self.qkv, self.out = matrix(width, sum(self.heads) * self.head_size), matrix(width, width)
        self.gate_up, self.down = matrix(width, 4 * width), matrix(2 * width, width)

    def forward(self, x, positions, attend):
        q, k, v = (
            ops.matmul(ops.rms_norm(x, self.gains[0]), self.qkv)
            .unflatten(-1, (-1, self.head_size))
            .split(self.heads, 2)
        )
        x = x + ops.matmul(attend(self, rotated(q, positions), rotated(k, positions), v).flatten(2), self.out)
        gate, up = ops.matmul(ops.rms_norm(x, self.gains[1]), self.gate_up).chunk(2, -1)
        return x + ops.matmul(nn.functional.silu(gate) * up, self.down)


def attend_causally(layer, q, k, v):
    return ops.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)


class Llama(nn.Module):
    def __init__(self, tokens, width, layers):
        super().__init__()
        self.embedding, self.unembedding = nn.Embedding(tokens, width), matrix(width, tokens)
        self.layers = nn.ModuleList(Layer(width, heads=2, key_heads=1) for _ in range(layers))

    @torch.autocast(DEVICE, torch.bfloat16)
    def forward(self, tokens, positions, attend=attend_causally):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, positions, attend)
        return ops.matmul(ops.rms_norm(x), self.unembedding)


def train(model, steps, batch, length):
    """On sequences that count up from a random token. Gives each step's loss."""
    optimizer, tokens, losses = torch.optim.AdamW(model.parameters(), 0.02), model.embedding.num_embeddings, []
    positions = torch.arange(length + 1, device=DEVICE)
    for _ in range(steps):
        text = (torch.randint(tokens, (batch, 1), device=DEVICE) + positions) % tokens
        loss = ops.cross_entropy(model(text[:, :-1], positions[:-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def generate(model, first_tokens, steps):
    """One token at a time. Each sequence owns some pages, in no particular order."""
    text, pages = torch.tensor(first_tokens, device=DEVICE)[:, None], -(-steps // PAGE)
    table, caches = torch.randperm(len(text) * pages, device=DEVICE).view(len(text), pages), {}

    def attend_to_cache(layer, q, k, v):
        if layer not in caches:
            caches[layer] = k.new_zeros(2, table.numel(), PAGE, *k.shape[2:])
        caches[layer][:, table[:, step // PAGE], step % PAGE] = torch.stack([k[:, 0], v[:, 0]])
        lengths = torch.full((len(text),), step + 1, device=DEVICE)
        return ops.paged_attention(q[:, 0], *caches[layer], table, lengths)[:, None]

    for step in range(steps):
        logits = model(text[:, -1:], torch.tensor([step], device=DEVICE), attend_to_cache)
        text = torch.cat([text, logits.argmax(-1)], 1)
    return text.tolist()


def main():
    torch.manual_seed(0)
    tokens, width, layers, steps, length = (256, 128, 2, 60, 128) if DEVICE == "cuda" else (16, 32, 1, 8, 16)
    model = Llama(tokens, width, layers).to(DEVICE)
    losses = train(model, steps, 4, length)
    return losses, generate(model, [3, 9], 6)


if __name__ == "__main__":
    losses, text = main()
    print(f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}, and the model counts {text}")
