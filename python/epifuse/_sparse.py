"""Packs 2:4 sparse weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from epifuse._errors import OperandError

if TYPE_CHECKING:
    from torch import Tensor

PANEL_K = 128
"""The elements of a row that one panel of metadata covers, with a bit for each."""
PANEL_BYTES = PANEL_K // 8
_ALIGNMENT = 16  # bytes; rows of values that start elsewhere would be copied on each call


def pack_sparse(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the metadata of a PyTorch matrix [N, K] that has at most two non-zeros in each four along K.

    In a program, `unpack_sparse(values, metadata)` is the weight again, with K rounded up to a multiple of 4.
    """
    import torch
    import torch.nn.functional as F

    if not isinstance(weight, torch.Tensor):
        raise OperandError(f"pack_sparse takes a PyTorch tensor, and not a {type(weight).__name__}")
    if weight.dim() != 2 or weight.layout != torch.strided or weight.is_complex() or weight.itemsize > 4:
        raise OperandError(
            f"pack_sparse takes a dense matrix of at most 32 bits an element, but the weight is "
            f"{weight.dtype}{list(weight.shape)}"
        )
    weight = weight.detach()
    rows, k = weight.shape
    panels = -(-k // PANEL_K)

    def in_fours(x: Tensor) -> Tensor:
        return F.pad(x, (0, panels * PANEL_K - k)).reshape(rows, panels * PANEL_K // 4, 4)

    is_kept = in_fours(weight.float() != 0)
    _refuse_crowded_fours(weight, is_kept.sum(-1, dtype=torch.uint8) > 2)
    # A four with fewer than two non-zeros keeps zeros too, since its two places must differ and ascend.
    a, b, c, d = is_kept.unbind(-1)
    lower = (~a & b & (c | d)).byte() + 2 * (c & d).byte()
    upper = 1 + (c | d).byte() + d.byte()
    nibbles = lower | upper << 2
    metadata = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).reshape(rows, panels, PANEL_BYTES).transpose(0, 1)

    # PyTorch pads and selects no fp8, so the values move as integers.
    bits = in_fours(weight.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[weight.itemsize]))
    pairs = [
        torch.where(place == at, bits[..., at], torch.where(place == at + 1, bits[..., at + 1], bits[..., at + 2]))
        for at, place in enumerate((lower, upper))
    ]
    count = -(-k // 4) * 2
    pitch = count + -count % (_ALIGNMENT // weight.itemsize)
    values = torch.stack(pairs, -1).flatten(1)[:, :pitch].contiguous().view(weight.dtype)
    return values[:, :count], metadata.contiguous()


def _refuse_crowded_fours(weight: Tensor, is_crowded: Tensor) -> None:
    if not is_crowded.any():
        return
    row, four = divmod(int(is_crowded.flatten().byte().argmax()), is_crowded.shape[1])
    start, end = 4 * four, min(4 * four + 4, weight.shape[1])
    raise OperandError(
        f"the weight is not 2:4 sparse: weight[{row}, {start}:{end}] is {weight[row, start:end].tolist()}, which has "
        f"more than two non-zeros, as {int(is_crowded.sum())} of its fours do. Prune it first."
    )
