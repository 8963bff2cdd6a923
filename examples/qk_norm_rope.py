"""A query or key projection, with RMSNorm of each head and the rotary embedding."""

import torch
import torch.nn.functional as F

import epifuse

HEAD = 128


@epifuse.fuse
def qk_norm_rope(accum, gain, cos, sin):
    q = accum.unflatten(-1, (-1, HEAD))
    q = q * torch.rsqrt(q.square().mean(-1, keepdim=True) + 1e-6) * gain
    first, second = q.chunk(2, dim=-1)
    c, s = cos[:, None], sin[:, None]
    return torch.cat([first * c - second * s, second * c + first * s], dim=-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, heads = 256, 512, 4
x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
weight = torch.randn(heads * HEAD, width, device=device, dtype=torch.bfloat16) / width**0.5
gain = torch.rand(HEAD, device=device) + 0.5
angles = torch.outer(torch.arange(tokens), 10000 ** (-torch.arange(0, HEAD, 2) / HEAD)).to(device)

result = qk_norm_rope(x, weight.T, gain, angles.cos(), angles.sin())  # [tokens, heads, HEAD]

q = F.rms_norm(F.linear(x.float(), weight.float()).view(tokens, heads, HEAD), (HEAD,), gain, 1e-6)
turned = torch.complex(*q.chunk(2, dim=-1)) * torch.exp(1j * angles)[:, None]
expected = torch.cat([turned.real, turned.imag], dim=-1)
print(f"Largest difference from PyTorch on {device}: {(result - expected).abs().max():.4f}")
