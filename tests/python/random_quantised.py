"""Seeded random programs with narrow weights or block scales, each in a random configuration.

    PYTHONPATH=tests/acceptance python tests/python/random_quantised.py --device cuda --count 200 --jobs 16

The flags are random_products.py's. Scales are whole numbers that are large enough for the weights to need rounding, so
results are exact only if the weights are rounded as the text says.
"""

import sys

import random_block_scales
import random_groups
import random_products
import torch

from spec import bf16, e4m3, e5m2, f16, f32, i8, i32, u8

ROWS = [(1,), (1,), (5,), (16,), (23,), (64,), (72,), (130,), (264,), (2, 8), (3, 40)]
WIDTHS = [16, 32, 64, 64, 80, 128, 192, 272]
GROUPS = [16, 32, 32, 64, 96, 128, 128, 256, 512]
SCALES = [1, -2, 3, 37, 0, -1, 19]
BYTES = [(37 * i + 11) % 256 for i in range(257)]
WORDS = [(2654435761 * (i + 1)) % 2**32 - 2**31 for i in range(257)]
FOUR_BIT_FLOATS = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


class Writer(random_products.Writer):
    functions = {"matmul": torch.matmul, "grouped_mm": random_groups.grouped_mm}  # noqa: RUF012

    def __init__(self, seed):
        super().__init__(seed)
        self.kind = self.pick(bf16, bf16, f16)
        self.options = {"out_dtype": torch.float32}
        self.rows = self.pick(*ROWS)
        self.group = self.pick(*GROUPS)
        self.k = self.group * self.pick(1, 2, 3, 5) * max(1, 64 // self.group)
        self.matrices, self.offs = (), None
        if self.chance(0.2):
            sizes = [self.pick(0, 1, 3, 17, 70) for _ in range(self.pick(1, 3, 5))]
            self.matrices, self.rows = (len(sizes),), (sum(sizes) + self.pick(1, 1, 9),)
            self.offs = self.input(i32(len(sizes), data=torch.tensor(sizes).cumsum(0).tolist()))
        elif len(self.rows) > 1 and self.chance(0.5):
            self.matrices = self.rows[:1]
        # Weights side by side are decoded by one main loop only if they have one form.
        self.form_seed = self.random.random()

    def codes(self, form, n):
        """Whole numbers of the shape [matrices..., n, k], as text."""

        def stored(kind, packing, data):
            shape = (*self.matrices, n, self.k // packing)
            if form.random() < 0.25:
                return self.input(kind(*shape[:-2], shape[-1], n, data=data)) + ".mT"
            return self.input(kind(*shape, data=data))

        def nibbles(low, high):
            return f"torch.stack([{', '.join(form.choice([(low, high), (high, low)]))}], -1).flatten(-2)"

        def fields(kind, bits, data):
            width = 8 * kind.dtype.itemsize
            shifts = f"torch.arange(0, {width}, {bits}).to({kind.dtype})"
            shifts = form.choice([shifts, shifts, f"({width - bits} - {shifts})"])
            return f"(({stored(kind, width // bits, data)}[..., None] >> {shifts}) & {2**bits - 1}).flatten(-2)"

        signed_bytes = [byte - 128 for byte in BYTES]
        choice = form.randrange(12)
        if choice < 2:
            return stored(i8, 1, signed_bytes) if choice == 0 else stored(u8, 1, BYTES)
        if choice == 2:
            return stored(form.choice([e4m3, e5m2]), 1, [0, 1, -2, 3, 6, -12, 14, -7, 5, 4, -1])
        if choice == 3:
            q = stored(i8, 2, signed_bytes)
            return nibbles(f"({q} << 4).to(torch.int8) >> 4", f"{q} >> 4")
        if choice == 4:
            return fields(*form.choice([(u8, 2, BYTES), (i32, 2, WORDS), (i32, 8, WORDS)]))
        if choice < 7:
            unsigned = fields(*form.choice([(i32, 4, WORDS), (i32, 4, WORDS), (u8, 4, BYTES)]))
        else:
            q = stored(u8, 2, BYTES)
            unsigned = nibbles(*form.choice([(f"{q} & 15", f"{q} >> 4"), (f"{q} % 16", f"{q} // 16")]))
        unsigned = self.assign(unsigned)
        change = form.randrange(8)
        if change < 2:
            table = form.choice([self.kind, f32])(16, data=self.random.sample(FOUR_BIT_FLOATS, 16))
            return f"{self.input(table)}[{unsigned}.long()]"
        small = f"{unsigned}.to(torch.int8)"
        forms = [f"({small} - 8)", f"(({small} ^ 8) - 8)", f"torch.where({small} < 8, {small}, 8 - {small})"]
        return forms[change - 2] if change < 5 else unsigned

    def parameter(self, form, n, kind, data):
        """For the tensor, each feature or each group, at the weight's shape [matrices..., n, groups, group]."""
        groups = self.k // self.group
        extent = form.randrange(8)
        if extent == 0:
            return self.input(kind(data=data[3:4]))
        if extent == 1:
            return f"{self.input(kind(*self.matrices, n, data=data))}[..., None, None]"
        if extent == 2:
            return f"{self.input(kind(*self.matrices, groups, n, data=data))}.mT[..., None]"
        if extent == 3:
            return (
                f"{self.input(kind(*self.matrices, n // 16, groups, data=data))}.repeat_interleave(16, -2)[..., None]"
            )
        if extent == 4:
            repeated = f"{self.input(kind(*self.matrices, n, groups, data=data))}.repeat_interleave({self.group}, -1)"
            return f"{repeated}.unflatten(-1, (-1, {self.group}))"
        return self.input(kind(*self.matrices, n, groups, 1, data=data))

    def weight(self, n):
        form = type(self.random)(self.form_seed if self.chance(0.95) else self.random.random())
        cast = f".to({self.kind.dtype})"
        w = f"{self.codes(form, n)}{cast}.unflatten(-1, (-1, {self.group}))"
        if form.random() < 0.5:
            kind = form.choice([u8, i8, self.kind])
            zero = self.parameter(form, n, kind, [8, 7, 0, 9, 255 if kind == u8 else -128])
            w = f"({w} - {zero}{cast}){form.choice(['', cast])}"
        if form.random() < 0.15:
            w = f"{w} * torch.exp2({self.parameter(form, n, u8, [127, 128, 130, 129, 127])}.float() - 127)"
        elif form.random() < 0.85:
            w = f"{w} * {self.parameter(form, n, form.choice([self.kind, self.kind, f32]), SCALES)}"
        if form.random() < 0.25:
            w = f"({w}){form.choice(['', cast])} + {self.parameter(form, n, self.kind, [0, 5, -3, 1, 2])}"
        return self.assign(f"({w}){cast}.flatten(-2).mT")

    def product(self, x, n):
        w = self.weight(n)
        return self.assign(f"grouped_mm({x}, {w}, offs={self.offs})" if self.offs else f"matmul({x}, {w})")

    def program(self):
        x = self.input(self.kind(*self.rows, self.k))
        results = []
        for _ in range(self.pick(1, 1, 1, 2, 3)):
            n = self.pick(*WIDTHS)
            gated = self.random.randrange(6)
            y = self.product(x, 2 * n if gated == 0 else n)
            if gated < 2:
                gate, up = (f"{y}[..., :{n}]", f"{y}[..., {n}:]") if gated == 0 else (y, self.product(x, n))
                y = self.assign(f"{gate}.clamp(-2, 2) * {up}")
            results.append(self.result(y, n))
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(results)},"])
        return f"def products({', '.join(self.inputs)}):\n{body}"

    def reference(self, text):
        """Only a cast rounds in the language, where PyTorch would also round a difference of two 16-bit values."""
        cast = f".to({self.kind.dtype})"
        return text.replace(cast, f"{cast}.double()")

    def result(self, x, n):
        # A sum over a row of such products would not be exact.
        return super().result(x, n).replace(".sum(", ".amin(")


def writer(seed):
    return random_block_scales.Writer(seed) if seed % 4 == 2 else Writer(seed)


if __name__ == "__main__":
    sys.exit(random_products.main(writer, __doc__))
