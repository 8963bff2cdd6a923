"""SwiGLU from one GEMM over the gate and up weights, stacked as checkpoints store them."""

import torch
import torch.nn.functional as F

import epifuse


@epifuse.fuse
def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, hidden = 256, 512, 1408
x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
gate_up = torch.randn(2 * hidden, width, device=device, dtype=torch.bfloat16) / width**0.5

result = swiglu(x, gate_up.T)  # [tokens, hidden]: the product, twice as wide, is never stored

gate, up = F.linear(x.float(), gate_up.float()).chunk(2, dim=-1)
expected = F.silu(gate) * up
print(f"Largest difference from PyTorch on {device}: {(result - expected).abs().max():.4f}")
