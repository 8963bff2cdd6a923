"""Dropout in PyTorch's integer ops, with the mask that the kernels compute: see src/ir/tracer/dropout.cpp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WORD, _SIGN = 0xFFFFFFFF, 0x80000000
_MULTIPLIERS = (0x7FEB352D, 0x5BD1E995, 0x2C1B3C6D, 0x6C8E9CF5, 0x297A2D39)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **named: Any) -> Tensor:
    if not named.get("train", training) or p == 0:
        return x
    return x * (dropout_mask(x.shape, p, named["seed"], x.device).to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0))


def dropout_mask(size: Sequence[int], p: float, seed: Tensor | int, device: torch.device) -> Tensor:
    """True where an element is kept."""
    *rows, width = size or (1,)
    seed = seed.long().reshape(()) if isinstance(seed, Tensor) else seed
    first, second = _keys(seed, torch.arange(math.prod(rows), device=device).reshape([*rows, 1]))
    spread = (((torch.arange(width, device=device) ^ first) & _WORD) * _MULTIPLIERS[0]) & _WORD
    word = ((spread ^ (spread >> 16) ^ second) * _MULTIPLIERS[1]) & _WORD
    return ((word ^ _SIGN) >= min(int(p * 2**32), _WORD)).reshape(size)


def _keys(seed: Tensor | int, row: Tensor) -> tuple[Tensor, Tensor]:
    halves, start = (seed & _WORD, (seed >> 32) & _WORD), row ^ seed
    first, second = start & _WORD, (start >> 32) & _WORD
    for number, (multiplier, salt) in enumerate(zip(_MULTIPLIERS, reversed(_MULTIPLIERS), strict=True)):
        product = (first ^ salt) * multiplier
        first, second = (product >> 32) ^ second ^ halves[number % 2], product & _WORD
    return first, second
