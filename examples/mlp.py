"""The first half of an MLP: a linear layer, its bias and GELU, in one kernel."""

import torch
import torch.nn.functional as F

import epifuse


@epifuse.fuse
def mlp(accum, bias):
    return F.gelu(accum + bias, approximate="tanh")


device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, hidden = (4608, 3072, 12288) if device == "cuda" else (256, 384, 1536)
x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
weight = torch.randn(hidden, width, device=device, dtype=torch.bfloat16) / width**0.5
bias = torch.randn(hidden, device=device, dtype=torch.bfloat16)

result = mlp(x, weight.T, bias)

expected = F.gelu(F.linear(x.float(), weight.float(), bias.float()), approximate="tanh")
print(mlp.explain(x, weight.T, bias))
print("Ran on", f"the GPU ({torch.cuda.get_device_name()})" if result.is_cuda else "the CPU, as PyTorch sees no GPU")
print(f"Largest difference from PyTorch in float32: {(result - expected).abs().max():.4f}")
