"""An output projection added to the residual in place, with the statistic that the next RMSNorm needs."""

import torch
import torch.nn.functional as F

import epifuse


@epifuse.fuse
def gated_residual(accum, bias, gate, residual):
    h = residual + gate[:, None] * (accum + bias)
    return h, torch.rsqrt(h.square().mean(-1) + 1e-6)


device = "cuda" if torch.cuda.is_available() else "cpu"
batch, tokens, width = 2, 128, 512
x = torch.randn(batch, tokens, width, device=device, dtype=torch.bfloat16)
weight = torch.randn(width, width, device=device, dtype=torch.bfloat16) / width**0.5
bias = torch.randn(width, device=device, dtype=torch.bfloat16)
gate = torch.rand(batch, width, device=device, dtype=torch.bfloat16)  # one for each sample
residual = torch.randn_like(x)

h = residual + gate[:, None] * F.linear(x.float(), weight.float(), bias.float())
expected = h, torch.rsqrt(h.square().mean(-1) + 1e-6)

result = gated_residual(x, weight.T, bias, gate, residual, out=(residual, None))

print(f"Largest difference from PyTorch on {device}: {(residual - h).abs().max():.4f}")
