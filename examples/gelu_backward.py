"""The backward pass through a linear layer and the GELU before it, with the gradient of that GELU's bias."""

import math

import torch
import torch.nn.functional as F

import epifuse


@epifuse.fuse
def gelu_backward(accum, z):
    cdf = 0.5 * (1 + torch.erf(z / math.sqrt(2)))
    pdf = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    dz = accum * (cdf + z * pdf)
    return dz, dz.sum(0)


device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, hidden = 256, 256, 1024
z = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)  # what went into the GELU, bias included
weight = torch.randn(width, hidden, device=device, dtype=torch.bfloat16) / width**0.5
dy = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)

result = gelu_backward(dy, weight, z)

leaf = z.float().requires_grad_()
(dz,) = torch.autograd.grad(F.linear(F.gelu(leaf), weight.float()), leaf, dy.float())
expected = dz, dz.sum(0)
print(f"Largest difference from PyTorch on {device}: {(result[0] - dz).abs().max():.4f}")
