"""Grouped products in plain PyTorch, for any type and alignment, without reading the offsets on the host.

Each group is cut into pieces of one size, with zeros to fill its last, and one batched product multiplies the pieces.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._pytorch.functions import indexed

Multiply = Callable[[Tensor, Tensor], Tensor]


def starts_of(ends: Tensor) -> Tensor:
    return F.pad(ends[:-1], (1, 0))


def group_of_each(count: int, ends: Tensor) -> Tensor:
    """For each of `count` positions. Past the last group it is the number of groups."""
    return (torch.arange(count, device=ends.device)[:, None] >= ends).sum(1)


class _Pieces:
    """A piece holds a mean group, so there are at most twice as many as groups."""

    def __init__(self, count: int, ends: Tensor) -> None:
        groups, ends = len(ends), ends.long()
        starts = starts_of(ends)
        torch._assert_async(((starts <= ends) & (ends <= count)).all(), "offs must not decrease or overrun")
        self.size = count // groups + 1
        counts = (ends - starts + self.size - 1) // self.size
        piece_ends = counts.cumsum(0)
        self.group = group_of_each(2 * groups, piece_ends).clamp(max=groups - 1)
        shift = starts - starts_of(piece_ends) * self.size
        slots = torch.arange(2 * groups * self.size, device=ends.device).view(2 * groups, self.size)
        rows = slots + shift[self.group, None]
        self._rows = rows.where(rows < ends[self.group, None], count)
        group = group_of_each(count, ends)
        own_slots = torch.arange(count, device=ends.device) - shift[group.clamp(max=groups - 1)]
        self._slots = own_slots.where(group < groups, 2 * groups * self.size)

    def cut(self, matrix: Tensor) -> Tensor:
        return F.pad(matrix, (0, 0, 0, 1))[self._rows]

    def join(self, pieces: Tensor) -> Tensor:
        return F.pad(pieces.flatten(0, 1), (0, 0, 0, 1))[self._slots]


def multiply_rows(multiply: Multiply, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    pieces = _Pieces(len(a), ends)
    return pieces.join(multiply(pieces.cut(a), indexed(b, pieces.group)))


def multiply_along_k(multiply: Multiply, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    pieces = _Pieces(len(b), ends)
    products = multiply(pieces.cut(a.T).mT, pieces.cut(b))
    return products.new_zeros(len(ends), *products.shape[1:]).index_put((pieces.group,), products, accumulate=True)
