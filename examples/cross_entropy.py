"""A language model's loss, with logits that are never stored."""

import torch
import torch.nn.functional as F

import epifuse


@epifuse.fuse
def cross_entropy(accum, labels):
    is_label = torch.arange(accum.shape[-1]) == labels[:, None]
    return accum.logsumexp(-1) - torch.where(is_label, accum, 0.0).sum(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, vocabulary = 128, 256, 5003
x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
embedding = torch.randn(vocabulary, width, device=device, dtype=torch.bfloat16) / width**0.5
labels = torch.randint(vocabulary, (tokens,), device=device)

result = cross_entropy(x, embedding.T, labels)  # [tokens], in float32

expected = F.cross_entropy(F.linear(x.float(), embedding.float()), labels, reduction="none")
print(f"Largest difference from PyTorch on {device}: {(result - expected).abs().max():.6f}")
