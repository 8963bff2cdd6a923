"""Seeded random programs with block-scaled fp8, each in a random configuration. The flags are random_products.py's.

PYTHONPATH=tests/acceptance python tests/python/random_block_scales.py --device cuda --count 200 --jobs 16
"""

import math
import sys

import random_groups
import random_products
import torch
import torch.nn.functional as F

from spec import bf16, e4m3, f32, i32, i64

ROWS = [1, 7, 64, 130, 264]
DEPTHS = [0, 16, 128, 128, 144, 256, 400, 640, 1168]
SCALES = [1, 2, -1, 1, 0, 1, -2, 1, -1, 2, 1]
RECIPES = {1: "F.ScalingType.BlockWise1x128", 128: "F.ScalingType.BlockWise128x128"}


def blocks(size, side=128):
    return math.ceil(size / side)


def dequantised(x, scale):
    """Both have their lines before K."""
    side = 1 if scale.shape[-2] == x.shape[-2] else 128
    return x * scale[..., torch.arange(x.shape[-2]) // side, :][..., torch.arange(x.shape[-1]) // 128]


def _scaled_grouped_mm(a, b, scale_a, scale_b, offs=None):
    a, b = dequantised(a, scale_a), dequantised(b.mT, scale_b.mT).mT
    return a @ b if offs is None else random_groups.grouped_mm(a, b, offs)


def for_each_line(x, scale, recipe, offs=None):
    """From the layouts that F.scaled_mm and F.scaled_grouped_mm document."""
    *_, lines, k = x.shape
    is_fine, padded = recipe == F.ScalingType.BlockWise1x128, 4 * blocks(blocks(k), 4)
    if scale.ndim == 1:
        rows, used = x.new_zeros(lines, blocks(k)), 0
        for start, end in zip([0, *offs.tolist()], offs.tolist(), strict=False):
            count = (end - start) * blocks(k) if is_fine else blocks(end - start) * padded
            rows[start:end] = for_each_line(x[None, start:end], scale[None, used : used + count], recipe)[0]
            used += count
        return rows
    if scale.ndim < x.ndim:
        scale = scale.reshape(len(x), *((blocks(k), lines) if is_fine else (blocks(lines), padded))).mT
    return scale if is_fine else scale.mT[..., torch.arange(lines) // 128, : blocks(k)]


def scaled_grouped_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, offs=None):
    scales = for_each_line(a, scale_a, recipe_a, offs), for_each_line(b.mT, scale_b, recipe_b).mT
    return _scaled_grouped_mm(a, b, *scales, offs)


class Writer(random_products.Writer):
    functions = {  # noqa: RUF012
        **dict.fromkeys(("_scaled_mm", "_scaled_grouped_mm"), _scaled_grouped_mm),
        **dict.fromkeys(("scaled_mm", "scaled_grouped_mm"), scaled_grouped_mm),
    }

    def __init__(self, seed):
        super().__init__(seed)
        self.kind, self.options = e4m3, {"out_dtype": torch.float32}
        self.model = self.input(e4m3(1))
        self.is_named, self.sizes, self.offs = self.chance(0.6), [], ""
        self.rows, self.groups = (self.pick(*ROWS),), ()
        if self.chance(0.3):
            self.sizes = [self.pick(*random_groups.SIZES) for _ in range(self.pick(1, 2, 3, 5))]
            self.rows, self.groups = (max(sum(self.sizes) + self.pick(0, 0, 5, 140), 1),), (len(self.sizes),)
            ends = torch.tensor(self.sizes).cumsum(0).tolist()
            self.offs = f", offs={self.input(i32(len(ends), data=ends))}"
        elif self.chance(0.1):
            self.rows, self.groups = (2, self.pick(40, 136)), (2,)

    def scales(self, *shape):
        """At any strides, and now and then computed."""
        data = [self.pick(*SCALES) for _ in range(53)]
        if len(shape) == 1:
            return self.input(f32(*shape, data=data))
        if self.chance(0.1) and shape[-2]:
            indices = self.input(i64(shape[-2], data=[2, 0, 1, 1, -1]))
            return f"{self.input(f32(*shape[:-2], 3, shape[-1], data=data))}[..., {indices}, :]"
        kind = self.pick(f32, f32, f32, f32, bf16)
        return self.stored(shape, lambda *sizes, **layout: kind(*sizes, data=data, **layout))

    def scales_of(self, batches, lines, k, is_b):
        """The arguments that scale an operand."""
        side = self.pick(1, 128, 128, 128) if is_b else self.pick(1, 1, 1, 128)
        shape = blocks(lines, side), blocks(k)
        if not self.is_named:
            return self.scales(*batches, *(shape[::-1] if is_b else shape))
        padded = 4 * blocks(blocks(k), 4)
        if self.groups and self.chance(0.3):
            sizes = [lines] if batches else self.sizes
            count = sum(size * blocks(k) if side == 1 else blocks(size) * padded for size in sizes)
            shape = (count if batches else max(count, 1),)
        elif side == 128:
            shape = self.pick(padded, padded, blocks(k)), shape[0]
        return f"{self.scales(*batches, *shape)}, {RECIPES[side]}"

    def lefts(self):
        depths = [self.pick(*DEPTHS) for _ in range(self.pick(1, 1, 1, 2))]
        *batches, m = self.rows
        return [
            ((self.assign(self.operand((*self.rows, k), -1)), self.scales_of(batches, m, k, False)), k) for k in depths
        ]

    def product(self, a, k, n):
        name = f"{'' if self.is_named else '_'}scaled{'_grouped' * bool(self.groups)}_mm"
        b = self.operand((*self.groups, k, n), -2)
        return f"{name}({a[0]}, {b}, {a[1]}, {self.scales_of(self.groups, n, k, True)}{self.offs})"

    def block(self, lefts, n):
        """Now and then a part of a wider product, so that tiles straddle B's scales."""
        if self.chance(0.75):
            return super().block(lefts, n)
        start, step = self.pick(8, 40, 64, 100, 128), self.pick(1, 1, 2)
        return self.assign(f"{super().block(lefts, start + step * n)}[..., {start}::{step}]")

    def result(self, x, n):
        """Sums of so large products would not be exact."""
        return super().result(x, n).replace(".sum(", ".amin(")


if __name__ == "__main__":
    sys.exit(random_products.main(Writer, __doc__))
