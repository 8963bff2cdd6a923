"""Seeded random programs with several products and computed operands, each in a random configuration.

    PYTHONPATH=tests/acceptance python tests/python/random_products.py --device cuda --jobs 16    # 300 of them
    PYTHONPATH=tests/acceptance:tests/twin python tests/python/random_products.py --device twin --first 17 --count 1

Their data are small integers, so each must give exactly what its text gives in PyTorch in float64.
"""

import argparse
import functools
import math
import multiprocessing
import os
import random
import sys
import unittest.mock

import torch
import torch.nn.functional as F

import epifuse
import reference
from spec import Operand, bf16, e4m3, f16, f32, i8, i32, i64, u8

ROWS = [(1,), (7,), (64,), (72,), (130,), (264,), (2, 40), (3, 128)]
WIDTHS = [1, 8, 19, 32, 64, 64, 96, 128, 200, 272]
DEPTHS = [0, 1, 4, 8, 8, 19, 32, 64, 64, 72, 136, 272, 600]
MOST_INPUTS = 20  # past these, the program adds only the inputs that it must


class Writer:
    functions = {}  # noqa: RUF012  what its programs call, beside PyTorch's own

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kind = self.pick(bf16, bf16, bf16, bf16, f16, f16, f32, i8, e4m3)
        self.rows = self.pick(*ROWS)
        self.options = {"out_dtype": torch.float32}
        if self.kind in (f32, e4m3):
            self.options["tf32" if self.kind == f32 else "fast_accum"] = self.chance(0.5)
        self.inputs, self.lines = {}, []
        self.model = self.input(self.kind(1))

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, value):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = value
        return name

    def assign(self, text):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def stored(self, shape, kind=None):
        """An input: dense or padded, by rows or by columns, and now and then misaligned."""
        order = list(range(len(shape)))
        if self.chance(0.4):
            order[-2:] = reversed(order[-2:])
        strides, stride = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim] = stride
            stride *= max(shape[dim], 1)
            if self.chance(0.6):
                stride += -stride % 16
        return self.input((kind or self.kind)(*shape, strides=tuple(strides), offset=int(self.chance(0.05))))

    def operand(self, shape, k_dim):
        """A value of the products' type, as text."""
        *batch, height, width = shape
        cast = f".to({self.model}.dtype)"
        form = self.random.randrange(20) if len(self.inputs) < MOST_INPUTS else 19
        if form < 3:
            return self.stored((*batch, width, height)) + ".mT"
        if form == 3:
            return f"{self.stored((*batch, height + 3, width + 16))}[..., 3:, 16:]"
        if form == 4 and width:
            return f"{self.stored((*batch, width, height))}.reshape{(*shape,)}"
        if form == 5:
            arithmetic = self.kind != e4m3
            x, y = self.stored(shape, None if arithmetic else bf16), self.stored((width,), None if arithmetic else bf16)
            return f"(relu({x}) - {y})" + ("" if arithmetic else cast)
        if form == 6 and width and width % 4 == 0:
            q = self.input(u8(*batch, height, width // 2, data=[(37 * i + 11) % 256 for i in range(251)]))
            scale = self.input(f32(*batch, height, width // 4, data=[1, -1, 0, 1, 1]))
            codes = f"torch.stack([{q} & 15, {q} >> 4], -1).flatten(-2).to({scale}.dtype) - 8"
            return f"(({codes}) * {scale}.repeat_interleave(4, -1)){cast}"
        if form == 7:
            table, indices = self.stored((*batch, 9, width)), self.pick(i32, i64)(height, data=[8, 0, -1, 3, -9, 3, 5])
            return f"{table}[..., {self.input(indices)}, :]"
        if form == 8 and width:
            x = self.stored(shape, f32)
            return f"({x} - {x}.amax(-1, keepdim=True)){cast}"
        if form in (9, 10, 11):
            dim = k_dim if self.chance(0.8) else -3 - k_dim
            cuts = sorted(self.pick(self.random.randint(0, shape[dim]), min(shape[dim], 64)) for _ in range(2))
            sizes = [cuts[0], cuts[1] - cuts[0], shape[dim] - cuts[1]]
            parts = [self.operand((*batch, *((size, width) if dim == -2 else (height, size))), k_dim) for size in sizes]
            return f"torch.cat([{', '.join(parts)}], {dim})"
        return self.stored(shape)

    def product(self, a, k, n):
        batch = self.rows[:-1] if self.chance(0.2) else ()
        if not batch and self.chance(0.3):
            return f"F.linear({a}, {self.operand((n, k), -1)})"
        b = self.operand((*batch, k, n), -2)
        if not batch and k and len(self.rows) > 1 and self.chance(0.3):
            return f"torch.mm({a}.flatten(0, 1), {b}).view{(*self.rows, n)}"
        return f"({a} @ {b})"

    def scaled(self, text, n):
        if self.chance(0.5) or len(self.inputs) >= MOST_INPUTS:
            return text
        kind = i32 if self.kind == i8 else f32
        shape = self.pick((), (n,), (*self.rows, 1), (*self.rows, n))
        return self.pick(
            lambda: f"-{text}",
            lambda: f"3 * {text}",
            lambda: f"{text} * {self.input(self.pick(0, 2, -3))}",
            lambda: f"{self.input(kind(*shape))} * {text}",
            lambda: f"({text} + {self.input(kind(n))}) * 2",
            lambda: text if self.kind == i8 else f"{text} / 4",
        )()

    def block(self, lefts, n):
        """A sum of products, most of whose As other blocks use too."""
        used = [left for left in lefts if self.chance(0.85) and len(self.inputs) < MOST_INPUTS] or lefts[:1]
        text = ""
        for a, k in used:
            addend = self.scaled(self.product(a, k, n), n)
            text = f"{text} {self.pick('+', '+', '+', '-')} {addend}" if text else addend
        return self.assign(text)

    def result(self, x, n):
        heads = f"{x}.unflatten(-1, (-1, 32))"
        forms = [x, x, f"relu({x})", f"{x}.sum(-1)", f"{x}.amax(-2)", f"{x}.mT", f"{x}[..., 1:]"]
        if n % 32 == 0:
            forms += [f"{heads} - {heads}.amax(-1, keepdim=True)", f"{x}[..., 0::2] - {x}[..., 1::2]"] * 2
        if self.chance(0.1):
            return f"{x} + {self.input(i32(5, n))}[{self.input(i64(*self.rows, data=[4, 0, -2]))}]"
        return self.pick(*forms)

    def lefts(self):
        depths = [self.pick(*DEPTHS) for _ in range(self.pick(1, 1, 2, 2, 2, 3))]
        return [(self.assign(self.operand((*self.rows, k), -1)), k) for k in depths]

    def program(self):
        lefts = self.lefts()
        results = []
        for _ in range(self.pick(1, 1, 2, 3)):
            n = self.pick(*WIDTHS)
            x = self.block(lefts, n)
            if self.chance(0.35) and len(self.inputs) < MOST_INPUTS:
                x = self.assign(f"{x}.clamp(-8, 8) * {self.block(lefts, n)}")
            results.append(self.result(x, n))
            if len(self.inputs) >= MOST_INPUTS:
                break
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(results)},"])
        return f"def products({', '.join(self.inputs)}):\n{body}"

    def reference(self, text):
        """What PyTorch runs, on widened arguments."""
        return text


def build(spec, device):
    """Around its elements lie bytes of 0xFF, a NaN in each floating type."""
    if not isinstance(spec, Operand):
        return spec
    if isinstance(spec.data, str):
        values = torch.randint(-3, 4, spec.shape)
    else:
        values = torch.tensor(spec.data)[torch.arange(math.prod(spec.shape)) % len(spec.data)].view(spec.shape)
    strides = spec.strides or values.stride()
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(spec.shape, strides, strict=True))
    buffer = torch.full(((span + 512) * spec.dtype.itemsize,), 0xFF, dtype=torch.uint8).view(spec.dtype)
    buffer.as_strided(spec.shape, strides, 256 + spec.offset).copy_(values.to(spec.dtype))
    return buffer.to(device).as_strided(spec.shape, strides, 256 + spec.offset)


def check(seed, device="cpu", backend="auto", writer_type=Writer):
    """With a GPU's back end, the seed also picks one of the configurations on offer."""
    torch.manual_seed(seed)
    writer = writer_type(seed)
    text = writer.program()
    arguments = [build(spec, device) for spec in writer.inputs.values()]
    scope = {"torch": torch, "F": F, "relu": torch.relu, **writer.functions}
    exec(writer.reference(text), scope)
    wanted = scope["products"](*(reference.widen(x) if isinstance(x, torch.Tensor) else x for x in arguments))

    fused = epifuse.fuse(text, backend=backend, **writer.options)
    label = "" if backend == "auto" else writer.pick(*sorted(fused._program.configurations((*arguments,), {}, "")))
    with unittest.mock.patch.dict(os.environ, EPIFUSE_CONFIG=label):
        results = fused(*arguments)
    for index, (got, want) in enumerate(zip(results if len(wanted) > 1 else [results], wanted, strict=True)):
        torch.testing.assert_close(
            got.cpu().double(),
            want.double(),
            rtol=0,
            atol=0,
            msg=lambda why, index=index: f"output {index}, {backend} {label}: {why}\n{text}{writer.inputs}",
        )


def gpu_backend(seed):
    return "portable" if seed % 4 == 3 else "hopper"


def failure(seed, device, writer_type):
    try:
        check(
            seed, "cuda" if device == "cuda" else "cpu", "auto" if device == "cpu" else gpu_backend(seed), writer_type
        )
    except Exception as error:
        return f"FAIL seed {seed}: {type(error).__name__}: {error}"
    return ""


def main(writer_type=Writer, description=__doc__):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda", "twin"], default="cpu")
    parser.add_argument("--first", metavar="SEED", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    if flags.device == "twin":
        import twin

        twin.install()
    failed = 0
    # Forked before CUDA starts, so that PyTorch is imported once.
    with multiprocessing.get_context("fork").Pool(flags.jobs) as pool:
        seeds = range(flags.first, flags.first + flags.count)
        one = functools.partial(failure, device=flags.device, writer_type=writer_type)
        for reason in filter(None, pool.imap_unordered(one, seeds)):
            failed += 1
            print(reason, flush=True)
    print(f"{flags.count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
