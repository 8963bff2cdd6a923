"""Sparse weights, in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def unpack_sparse(
    values: Tensor, metadata: Tensor, row_steps: Sequence[int] | None = None, four_steps: Sequence[int] | None = None
) -> Tensor:
    rows, fours = values.shape[0], values.shape[1] // 2
    if row_steps is None or four_steps is None:
        in_rows = metadata.transpose(0, 1).flatten(1)
        nibbles = torch.stack([in_rows, in_rows >> 4], -1).flatten(1)[:, :fours, None]
    else:
        at = moved(rows, row_steps, values.device)[:, None] + moved(fours, four_steps, values.device)
        nibbles = torch.stack([metadata, metadata >> 4], -1).flatten()[at][..., None]
    places = torch.arange(4, dtype=torch.uint8, device=values.device)
    pairs = values.reshape(rows, fours, 2)
    second = torch.where(nibbles >> 2 & 3 == places, pairs[..., 1:], 0)
    return torch.where(nibbles & 3 == places, pairs[..., :1], second).flatten(1)


def moved(count: int, steps: Sequence[int], device: torch.device) -> Tensor:
    """For each number below `count`, the sum of its bits' steps."""
    numbers = torch.arange(count, device=device)
    return sum(((numbers >> bit & 1) * step for bit, step in enumerate(steps)), torch.zeros_like(numbers))
