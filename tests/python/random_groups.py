"""Seeded random programs with grouped products, each in a random configuration. The flags are random_products.py's.

PYTHONPATH=tests/acceptance python tests/python/random_groups.py --device cuda --count 200 --jobs 16
"""

import sys

import random_products
import torch

from spec import bf16, f32, i8, i32, i64

SIZES = [0, 0, 1, 3, 16, 17, 40, 64, 65, 128, 150, 290]


def grouped_mm(a, b, offs):
    """What the language means by it, group by group."""
    ranges = [slice(start, end) for start, end in zip([0, *offs.tolist()], offs.tolist(), strict=False)]
    if b.ndim == 2:
        return torch.stack([a[:, own] @ b[own] for own in ranges])
    product = a.new_zeros(len(a), b.shape[-1])
    for own, matrix in zip(ranges, b, strict=True):
        product[own] = a[own] @ matrix
    return product


class Writer(random_products.Writer):
    functions = {"grouped_mm": grouped_mm}  # noqa: RUF012

    def __init__(self, seed):
        super().__init__(seed)
        groups = self.pick(1, 2, 3, 3, 5, 37)
        sizes = [self.pick(*SIZES[: 5 if groups > 5 else None]) for _ in range(groups)]
        self.ends = torch.tensor(sizes).cumsum(0).tolist()
        self.count = max(self.ends[-1] + self.pick(0, 0, 5, 140, -self.ends[-1] % 8), 1)
        self.is_k_ragged = self.kind not in (f32, i8) and self.chance(0.3)
        self.rows = (groups, self.pick(1, 8, 19, 64, 136, 264)) if self.is_k_ragged else (self.count,)
        self.offs = self.input(i32(groups, data=self.ends))
        if self.chance(0.2):
            self.offs = self.assign(f"({self.input(i64(groups, data=[end + 1 for end in self.ends]))} - 1).int()")

    def tokens(self, width):
        indices = self.input(self.pick(i32, i64)(self.count, data=[8, 0, -1, 3, -9, 3, 5]))
        return f"{self.input(self.kind(9, width))}[{indices}{self.pick('', '', ' // 2')}]"

    def lefts(self):
        if self.is_k_ragged:
            m = self.rows[1]
            left = f"{self.tokens(m)}.T" if self.chance(0.35) else self.operand((m, self.count), -1)
            return [(self.assign(left), self.count)]
        if self.chance(0.6):
            return super().lefts()
        k = self.pick(16, 64, 80, 336)
        return [(self.assign(self.tokens(k)), k)]

    def product(self, a, k, n):
        if self.is_k_ragged and self.chance(0.6):
            return f"grouped_mm({a}, {self.tokens(n)}, offs={self.offs})"
        shape = (k, n) if self.is_k_ragged else (len(self.ends), k, n)
        return f"grouped_mm({a}, {self.operand(shape, -2)}, offs={self.offs})"

    def biased(self, x, n):
        """By the group of each row, but for a stray one now and then."""
        ids = torch.searchsorted(torch.tensor(self.ends[:-1]), torch.arange(self.count), right=True)
        if self.chance(0.5):
            ids[self.random.randrange(self.count)] = self.pick(0, -1)
        table = self.input((i32 if self.kind == i8 else self.pick(bf16, f32))(len(self.ends), n))
        return self.assign(f"{x} + {table}[{self.input(self.pick(i32, i64)(self.count, data=ids.tolist()))}]")

    def result(self, x, n):
        if not self.is_k_ragged and self.chance(0.3):
            x = self.biased(x, n)
        forms = [f"{x}[1:]", f"{x}.sum()"] if self.kind == i8 else [f"{x}[1:]", f"{x}.amax()"]
        if not self.is_k_ragged and self.count % 4 == 0:
            fours = f"{x}.unflatten(0, (-1, 4))"
            forms += [f"{fours}.sum(1)", f"{fours}.transpose(0, 1)", f"{x}.unflatten(0, (2, -1)).amax(1)"]
        return self.pick(*forms) if self.chance(0.25) else super().result(x, n)


if __name__ == "__main__":
    sys.exit(random_products.main(Writer, __doc__))
