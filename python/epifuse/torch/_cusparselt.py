"""Learns where cuSPARSELt keeps a weight's values and metadata.

Its layout is private, and differs between releases and GPUs. So nothing here knows one: each shape's is found by
compressing known patterns, and is then checked on a random weight.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from epifuse._pytorch.sparse import moved, unpack_sparse
from epifuse._sparse import PANEL_BYTES, PANEL_K
from epifuse.torch._expressions import Unsupported

_NIBBLES = (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110)  # the six ways to keep two of four

Steps = tuple[int, ...]
"""How far each bit of an index, from the lowest on, moves a nibble."""


@dataclass(frozen=True)
class CompressedLayout:
    """Of one weight's compressed tensor."""

    values_start: int
    values_pitch: int
    """Both in elements."""
    metadata_start: int
    """In bytes."""
    row_steps: Steps
    four_steps: Steps


def bytes_of(compressed: Tensor) -> Tensor:
    return compressed.reshape(-1).view(torch.uint8)


@functools.cache
def library_release() -> tuple[int, ...]:
    """Of the cuSPARSELt that is loaded, which may not be the one that PyTorch was built with."""
    try:
        library = ctypes.CDLL("libcusparseLt.so.0")
    except OSError:
        return ()
    parts = [ctypes.c_int() for _ in range(3)]
    for which, part in enumerate(parts):
        library.cusparseLtGetProperty(which, ctypes.byref(part))
    return tuple(part.value for part in parts)


def learn_layout(like: Tensor, k: int) -> CompressedLayout:
    """The layout of compressed tensors with that one's type, shape and device. Raises Unsupported."""
    layout = _learnt(like.dtype, like.device, (int(like.shape[0]), int(like.shape[1])), k)
    if isinstance(layout, str):
        raise Unsupported(f"cuSPARSELt's layout is not known: {layout}")
    return layout


@functools.cache
def _learnt(dtype: torch.dtype, device: torch.device, shape: tuple[int, int], k: int) -> CompressedLayout | str:
    """The layout, or why there is none."""
    try:
        with _disable_current_modes(), torch.no_grad():
            layout = _probe(dtype, device, shape, k)
            _verify(layout, dtype, device, shape, k)
    except (Unsupported, RuntimeError, AssertionError) as failure:  # the last is for a PyTorch without CUDA
        return str(failure).partition("\n")[0]
    return layout


def _probe(dtype: torch.dtype, device: torch.device, shape: tuple[int, int], k: int) -> CompressedLayout:
    """Changes one four of a weight at a time, and sees where the compressed tensor changes."""

    def four(*values: int) -> Tensor:
        return torch.tensor(values, device=device).to(dtype)

    def compressed() -> Tensor:
        # Padding may be left unwritten, so the memory that the allocator hands out next is cleared.
        torch.zeros(shape, dtype=dtype, device=device)
        return bytes_of(torch._cslt_compress(weight))

    rows, plain = shape[0], four(1, 1, 0, 0)
    weight = plain.repeat(rows, k // 4)
    before = compressed()

    def changed_nibble(row: int, index: int, to: Tensor) -> int:
        weight[row, 4 * index : 4 * index + 4] = to
        difference = compressed() ^ before
        weight[row, 4 * index : 4 * index + 4] = plain
        at = int((difference != 0).byte().argmax())
        return 2 * at + (int(difference[at]) & 15 == 0)

    other_places, other_value = four(0, 0, 1, 1), four(2, 1, 0, 0)
    first, second = (changed_nibble(row, 0, other_value) // 2 // dtype.itemsize for row in (0, 1))
    start = changed_nibble(0, 0, other_places)
    row_steps = (changed_nibble(1 << bit, 0, other_places) - start for bit in range((rows - 1).bit_length()))
    four_steps = (changed_nibble(0, 1 << bit, other_places) - start for bit in range((k // 4 - 1).bit_length()))
    return CompressedLayout(first, second - first, start // 2, tuple(row_steps), tuple(four_steps))


def _verify(layout: CompressedLayout, dtype: torch.dtype, device: torch.device, shape: tuple[int, int], k: int) -> None:
    rows, generator = shape[0], torch.Generator(device).manual_seed(0)

    def draw(least: int, end: int, *size: int) -> Tensor:
        return torch.randint(least, end, size, dtype=torch.int8, device=device, generator=generator)

    choices = draw(0, len(_NIBBLES), -(-k // PANEL_K), rows, PANEL_BYTES, 2)
    nibbles = sum((choices == choice).byte() * nibble for choice, nibble in enumerate(_NIBBLES))
    assert isinstance(nibbles, Tensor)
    weight = unpack_sparse(draw(1, 16, rows, k // 2), nibbles[..., 0] | nibbles[..., 1] << 4)
    compressed = torch._cslt_compress(weight.to(dtype))
    if compressed.shape != shape:
        raise Unsupported(f"it compresses such a weight to {list(compressed.shape)}, and not to {list(shape)}")
    values = compressed.flatten()[layout.values_start :][: rows * layout.values_pitch].view(rows, -1)[:, : k // 2]
    metadata = bytes_of(compressed)[layout.metadata_start :]
    # An index past the end would be fatal on a GPU.
    farthest = moved(rows, layout.row_steps, device).max() + moved(k // 4, layout.four_steps, device).max()
    is_inside = min(*layout.row_steps, *layout.four_steps) > 0 and farthest < 2 * len(metadata)
    if not is_inside or not torch.equal(
        unpack_sparse(values.to(torch.int8), metadata, layout.row_steps, layout.four_steps), weight
    ):
        raise Unsupported("it is not rows of values, with metadata whose position is a sum of steps")
