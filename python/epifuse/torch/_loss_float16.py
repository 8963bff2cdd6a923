"""Keeps a loss head's stored matrix within float16's range.

A row's *unit* is what its greatest logit is stored as. The forward pass aims it by a close guess. Only the backward
pass knows which units will do, since that depends on the gradient. So there `epifuse::refit` stores again the rows that
overflowed, or that lost digits which PyTorch's gradient would have kept.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.torch._op import launcher

LARGEST = 65504.0
UNIT_COLUMNS = 2
_OVERFLOWS = 65520.0
_TOP = 60000.0
# Each element may lose 2^-25, all in one direction. With this much for each class, a row loses at most one rounding.
_LEAST_PER_CLASS = 2.0**-14
_NEIGHBOURS = 256
_LABEL_DISCOUNT = 4.0
_FIRST_CHUNK = 128  # rows


def samples_of(labels: Tensor) -> Tensor:
    """Those of each group of neighbouring rows. Zeros fill the last."""
    return F.pad(labels.flatten().int(), (0, -len(labels) % _NEIGHBOURS)).view(-1, _NEIGHBOURS)


def guess_lines(vectors: Sequence[str], body: Sequence[str], logits: str) -> list[str]:
    """The guess from each row's logits for its neighbours' labels, among which a trained model finds a likely class.

    The row's own label counts for less: its element is replaced, and the others need the digits. Two terms serve
    models that do not predict their labels. Flat logits have a sum that follows from the least of them, and the further
    labels are below the best sample, the further that is below the best class. Ignored rows have the label 0.
    """
    return [
        f"columns, classes = samples[torch.arange(in0.shape[0]) // {_NEIGHBOURS}], in1.shape[2]",
        f"ends = torch.minimum(torch.arange(1, samples.shape[0] + 1) * {_NEIGHBOURS}, in2)",
        "in1, in2, is_own = in1[0].T[samples].mT, ends.int(), columns == labels.int()",
        *(f"{name} = {name}[columns]" for name in vectors),
        *body,
        f"best = ({logits} - {_LABEL_DISCOUNT} * is_own).amax(1, True)",
        f'own = torch.where(is_own, {logits}, float("-inf")).amax(1, True)',
        "surprise = torch.where(labels != 0, (best - own).clamp(max=40), 0).sum() / (labels != 0).sum().clamp(min=1)",
        "best = best + (surprise - 1.5).clamp(min=0) / 2",
        "count = torch.full([], classes, dtype=torch.float32)",
        f"flat = {logits}.amin(1, True) + count.log()",
        f"return torch.maximum(best, flat) - (count * {2 * _LEAST_PER_CLASS}).clamp(min=1).log()",
    ]


def refit_lines(body: Sequence[str], logits: str, factors: Sequence[str]) -> list[str]:
    """A grouped product never splits K, so the logits have the bits that they had in the forward pass."""
    stored = " * ".join([f"torch.exp({logits} - greatest[rows])", "unit[rows]", *factors])
    return [
        "in2 = torch.full([1], rows.shape[0], dtype=torch.int32)",
        *body,
        f"return powers.index_copy(0, rows, ({stored}).clamp({-LARGEST}, {LARGEST}).half())",
    ]


def others_share(total: Tensor, picked: Tensor, greatest: Tensor) -> Tensor:
    """A bound on the exponentials but the label's, in units. The addend covers the rounding of `total`."""
    return (total - torch.exp(picked - greatest) + 2.0**-18).clamp(max=1)


def unit_bounds(share: Tensor, at_label: Tensor, largest: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The least and the greatest unit that each row may have, and whether its gradient overflows in PyTorch.

    `share` * `largest` bounds the gradient's elements beside the label's. A row has digits enough if it is stored no
    smaller than PyTorch's gradient, or if what it loses is one rounding of its own gradient or of the mean row's.
    """
    share = share.abs()
    size = torch.maximum(share * largest, at_label.abs())
    mean = size.sum() / (size != 0).sum().clamp(min=1)
    high = torch.where(size == 0, 2.0**60, (share / size * _TOP).clamp(max=2.0**60))
    low = share / (torch.maximum(size, mean) / (classes * _LEAST_PER_CLASS)).clamp(min=1)
    return torch.minimum(low, high / 4), high, size >= _OVERFLOWS


def normalised(dim: int, other: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """`other` * `scale` as a float16 matrix, and a factor for each of its lines along `dim`."""
    factor = ((other.abs() * scale.abs()).amax(dim, keepdim=True) / _TOP).clamp(min=2.0**-126)
    return (other * scale / factor).half(), factor


def units_in(powers: Tensor) -> Tensor:
    """The last bytes of each padded row hold its unit.

    The two change together, so that the backward pass can run again. Of two saved tensors, a hook might copy just one.
    """
    return powers[:, -UNIT_COLUMNS:].view(torch.float32)


def _refit(
    spec: str, tensors: list[Tensor], sources: Tensor, greatest: Tensor, powers: Tensor, bounds: list[Tensor]
) -> Tensor:
    """Gives the units. `sources` has the row of the first tensor that each row of the matrix comes from."""
    (low, high), powers, kept = bounds, powers.data[:, : tensors[1].shape[-1]], units_in(powers.data)
    is_missed = kept.clamp(low, high) != kept
    unit = torch.where(is_missed, high, kept, out=torch.empty_like(greatest))
    kept.copy_(unit)
    flags, rows = is_missed.flatten().sort(descending=True, stable=True)
    (a, *rest), start, end = tensors, 0, _FIRST_CHUNK
    a = a.index_select(0, sources[rows])
    while start < len(rows):  # a call whose flag is not set does nothing
        launcher(spec)(a[start:end], *rest, rows[start:end], greatest, unit, powers, flags[start], out=(powers,))
        start, end = end, 4 * end
    return unit


torch.library.define(
    "epifuse::refit",
    "(str spec, Tensor[] tensors, Tensor sources, Tensor greatest, Tensor powers, Tensor[] bounds) -> Tensor",
)
torch.library.impl("epifuse::refit", ("cpu", "cuda"), _refit)
torch.library.register_fake("epifuse::refit", lambda spec, tensors, sources, greatest, *_: torch.empty_like(greatest))
REFIT = torch.ops.epifuse.refit.default
