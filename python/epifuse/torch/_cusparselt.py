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

from epifuse._pytorch.sparse import unpack_sparse
from epifuse._sparse import PANEL_K
from epifuse.torch._expressions import Unsupported

_FOURS_IN_A_WORD = 8
_WORDS_IN_A_PANEL = PANEL_K // 4 // _FOURS_IN_A_WORD
_NIBBLES = (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110)  # the six ways to keep two of four

Steps = tuple[int, ...]
"""How far each bit of an index, from the lowest on, moves a position."""


@dataclass(frozen=True)
class CompressedLayout:
    """Of one weight, [rows, k]. The positions of metadata count nibbles from the start of the compressed tensor."""

    rows: int
    k: int
    values_start: int
    values_pitch: int
    """Both in elements."""
    metadata_start: int
    row_steps: Steps
    four_steps: Steps

    @property
    def metadata_shape(self) -> tuple[int, int, int]:
        return -(-self.k // PANEL_K), self.rows, PANEL_K // 8

    def values(self, compressed: Tensor) -> Tensor:
        in_rows = compressed.flatten()[self.values_start :][: self.rows * self.values_pitch]
        return in_rows.view(self.rows, self.values_pitch)[:, : self.k // 2]

    def metadata(self, compressed: Tensor) -> Tensor:
        """In epifuse's format. Inductor makes it one small kernel, which loads each word once for all its nibbles."""
        words = compressed.reshape(-1).view(torch.int32)
        dtype = torch.int32 if 2 * words.numel() * _FOURS_IN_A_WORD < 2**31 else torch.int64
        panels, rows, in_panel = (
            torch.arange(count, dtype=dtype, device=compressed.device)
            for count in (self.metadata_shape[0], self.rows, _WORDS_IN_A_PANEL)
        )
        # Words past a row's end repeat its last, since their places only select among zeros.
        word = (panels[:, None, None] * _WORDS_IN_A_PANEL + in_panel).clamp(max=(self.k - 1) // 4 // _FOURS_IN_A_WORD)
        first = self.metadata_start + _moved(rows[:, None], self.row_steps) + _moved(word, self.four_steps[3:])
        nibbles = []
        for four in range(_FOURS_IN_A_WORD):
            distance = sum(step for bit, step in enumerate(self.four_steps[:3]) if four >> bit & 1)
            index = ((first >> 3) + (distance >> 3)).clamp(0, words.numel() - 1)
            shift = ((first & 7) + (distance & 7) << 2).int()
            nibbles.append((torch.ops.aten._unsafe_index(words, [index]) >> shift & 15) << 4 * four)
        joined: Tensor = functools.reduce(torch.bitwise_or, nibbles)
        return joined.contiguous().view(torch.uint8)


def _moved(index: Tensor, steps: Steps) -> Tensor:
    """Bits whose steps double make one digit."""
    total, low = torch.zeros_like(index), 0
    for bit in range(1, len(steps) + 1):
        if bit == len(steps) or steps[bit] != 2 * steps[bit - 1]:
            total, low = total + (index >> low & (1 << bit - low) - 1) * steps[low], bit
    return total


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
            _verify(layout, dtype, device, shape)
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
        return torch._cslt_compress(weight).flatten().view(torch.uint8)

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
    return CompressedLayout(rows, k, first, second - first, start, tuple(row_steps), tuple(four_steps))


def _verify(layout: CompressedLayout, dtype: torch.dtype, device: torch.device, shape: tuple[int, int]) -> None:
    generator = torch.Generator(device).manual_seed(0)

    def draw(least: int, end: int, *size: int) -> Tensor:
        return torch.randint(least, end, size, dtype=torch.int8, device=device, generator=generator)

    choices = draw(0, len(_NIBBLES), *layout.metadata_shape, 2)
    nibbles = sum((choices == choice).byte() * nibble for choice, nibble in enumerate(_NIBBLES))
    assert isinstance(nibbles, Tensor)
    values = draw(1, 16, layout.rows, layout.k // 2)
    weight = unpack_sparse(values, nibbles[..., 0] | nibbles[..., 1] << 4)
    compressed = torch._cslt_compress(weight.to(dtype))
    if compressed.shape != shape:
        raise Unsupported(f"it compresses such a weight to {list(compressed.shape)}, and not to {list(shape)}")
    if not torch.equal(unpack_sparse(layout.values(compressed).to(torch.int8), layout.metadata(compressed)), weight):
        raise Unsupported("it is not rows of values, with metadata whose position is a sum of steps")
