"""Block-scaled fp8 in plain PyTorch. An operand is [batches..., lines, K], so B comes transposed."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from epifuse._pytorch import groups

BLOCK = 128
_PADDED_BLOCKS = 4  # cuBLAS pads the blocks along K of a 128 x 128 scale to a multiple of this


def are_inferred(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> bool:
    """Whether `_scaled_mm` or `_scaled_grouped_mm` takes these scales as by blocks."""
    pairs = (scale_a, (*a.shape[:-1], 1)), (scale_b, (*b.shape[:-2], 1, b.shape[-1]))
    if b.ndim == 3:
        return scale_b.ndim == 3 and any(scale.numel() != math.prod(by_row) for scale, by_row in pairs)
    return any(scale.ndim == 2 and scale.numel() != 1 and scale.shape != by_row for scale, by_row in pairs)


def is_named(recipe: Any) -> bool:
    """Whether one of `F.scaled_mm`'s recipes, which may be in a list, is by blocks."""
    return "BlockWise" in str(recipe)


def named(operand: Tensor, scale: Tensor, recipe: Any, ends: Tensor | None = None) -> Tensor:
    """A scale of `F.scaled_mm` or `F.scaled_grouped_mm`, as `dequantised` takes it."""
    is_fine, blocks = "1x128" in str(recipe), _pieces(operand.shape[-1], BLOCK)
    padded = _PADDED_BLOCKS * _pieces(blocks, _PADDED_BLOCKS)
    if ends is not None and scale.ndim == 1:
        return _unpacked_rows(scale, ends.long(), len(operand), blocks, None if is_fine else padded)
    if scale.ndim < operand.ndim:
        lines = operand.shape[-2]
        scale = torch.unflatten(scale, -1, (blocks, lines) if is_fine else (_pieces(lines, BLOCK), padded)).mT
    return scale if is_fine else scale[..., :blocks, :].mT


def dequantised(operand: Tensor, scale: Tensor) -> Tensor:
    """`scale` is [batches..., lines or lines / 128, K / 128]."""
    *_, lines, k = operand.shape
    if scale.shape[-2] != lines:
        scale = scale.repeat_interleave(BLOCK, -2)[..., :lines, :]
    return operand * scale.repeat_interleave(BLOCK, -1)[..., :k]


def _pieces(size: Any, piece: int) -> Any:
    return (size + piece - 1) // piece


def _unpacked_rows(packed: Tensor, ends: Tensor, rows: int, blocks: int, padded: int | None) -> Tensor:
    """Each group's scales follow the last one's. Those by 128 x 128 have `padded` blocks along K."""
    starts, group = groups.starts_of(ends), groups.group_of_each(rows, ends)[:, None]
    own, sizes = group.clamp(max=len(ends) - 1), ends - starts
    within = torch.arange(rows, device=ends.device)[:, None] - starts[own]
    block = torch.arange(blocks, device=ends.device)
    if padded is None:
        index = starts[own] * blocks + block * sizes[own] + within
    else:
        index = (groups.starts_of(_pieces(sizes, BLOCK).cumsum(0))[own] + within // BLOCK) * padded + block
    return packed[index.where(group < len(ends), 0)]
