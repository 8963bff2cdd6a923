"""Sparse weights, in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def unpack_sparse(values: Tensor, metadata: Tensor) -> Tensor:
    fours = values.shape[1] // 2
    in_rows = metadata.transpose(0, 1).flatten(1)
    nibbles = torch.stack([in_rows, in_rows >> 4], -1).flatten(1)[:, :fours, None]
    places = torch.arange(4, dtype=torch.uint8, device=values.device)
    pairs = values.reshape(values.shape[0], fours, 2)
    second = torch.where(nibbles >> 2 & 3 == places, pairs[..., 1:], 0)
    return torch.where(nibbles & 3 == places, pairs[..., :1], second).flatten(1)
