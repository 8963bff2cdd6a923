"""2:4 sparse products on whole numbers, whose results must have the bits of the dense product.

PYTHONPATH=tests/acceptance python tests/python/sparse_cases.py --device cuda --configurations 8 --jobs 16
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import unittest.mock
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F

import epifuse
from epifuse._pytorch.sparse import moved

bf16, f16, e4m3, e5m2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
PATTERNS = torch.tensor([kept for kept in itertools.product((0, 1), repeat=4) if sum(kept) <= 2])


def whole(*shape, dtype=bf16):
    return torch.randint(-3, 4, shape).to(dtype)


def pruned(n, k, dtype=bf16):
    """Each four has one of the eleven patterns, and no kept value is zero."""
    fours = -(-k // 4)
    kept = PATTERNS[torch.randint(len(PATTERNS), (n, fours))].flatten(1)[:, :k]
    return (kept * torch.randint(1, 4, (n, k)) * (2 * torch.randint(2, (n, k)) - 1)).to(dtype)


class Case(NamedTuple):
    """`w` and `u` are sparse, `bias` has a value for each of their rows, and `view` and `y` define x and y."""

    expression: str
    x: tuple
    n: int
    dtype: torch.dtype = bf16
    options: tuple = ()
    view: str = "x"
    y: str = "x"
    is_fast: bool = True
    tile_steps: tuple = ()
    """For stepped metadata: the steps of a row's lowest four bits, and those of the fours in one wgmma."""


FAST = (("fast_accum", True),)
WIDE_TILE, NARROW_TILE = ((16, 32, 64, 1), (4, 8, 2)), ((32, 64, 128, 2), (1, 8, 16, 4))
HEADS = "F.linear(x, w).unflatten(1, (-1, 2, 48))"
CASES = {
    "bias": Case("F.linear(x, w, bias)", (300, 448), 400),
    "float16": Case("F.linear(x, w).relu()", (130, 192), 136, f16),
    "fp8": Case("F.linear(x, w) * bias", (260, 640), 272, e4m3),
    "fp8_fast": Case("F.linear(x, w, bias)", (260, 640), 272, e4m3, FAST),
    "e5m2": Case("F.linear(x, w)", (40, 256), 64, e5m2),
    "int8": Case("F.linear(x, w)", (200, 384), 200, torch.int8),
    "one_row": Case("F.linear(x, w, bias)", (1, 2304), 136),
    "one_row_fp8": Case("F.linear(x, w)", (1, 2176), 72, e4m3),
    "few_rows": Case("F.linear(x, w)", (29, 832), 264),
    "odd": Case("F.linear(x, w, bias)", (77, 204), 131),
    "odd_fp8": Case("F.linear(x, w)", (13, 332), 67, e4m3),
    "cut_four": Case("F.linear(x, w[:, :101])", (9, 101), 33, is_fast=False),
    "transposed_3d": Case("F.linear(x, w, bias)", (50, 3, 128), 96, view="x.transpose(0, 1)"),
    "column_major_3d": Case("F.linear(x, w)", (2, 192, 136), 96, view="x.mT"),
    "swiglu": Case("F.linear(x, w).relu() * F.linear(x, u)", (140, 128), 168),
    "halves": Case("y[:, :104].relu() * y[:, 104:]", (70, 128), 208, y="F.linear(x, w)"),
    "interleaved": Case("y[:, 0::2].relu() * y[:, 1::2]", (70, 128), 336, y="F.linear(x, w)"),
    "heads": Case("y[:, :, 0] - y[:, :, 1]", (70, 128), 288, y=HEADS),
    "window": Case("y - y.amax(-1, keepdim=True)", (150, 128), 192, y="F.linear(x, w).unflatten(1, (-1, 64))"),
    "sums": Case("F.linear(x, w).sum(0), F.linear(x, w).amax(1)", (150, 128), 300),
    "start_of_k": Case("F.linear(x[:, :72], w[:, :72])", (33, 128), 40),
    "rows_of_w": Case("F.linear(x, w[7:140])", (33, 128), 150),
    "batches_of_w": Case("x @ w.unflatten(0, (3, -1)).mT", (3, 20, 128), 216),
    "residual": Case("F.linear(x, w) + x", (200, 256), 256),
    "stepped": Case("F.linear(x, w, bias)", (200, 416), 272, tile_steps=WIDE_TILE),
    "stepped_fp8": Case("F.linear(x, w)", (3, 1120), 160, e4m3, tile_steps=NARROW_TILE),
    "stepped_heads": Case("y[:, :, 0] - y[:, :, 1]", (70, 128), 288, y=HEADS, tile_steps=((8, 16, 32, 1), (2, 4, 64))),
    "stepped_pairs": Case(
        "y[:, 0::2] * y[:, 1::2]",
        (20, 256),
        208,
        torch.int8,
        y="F.linear(x, w)",
        tile_steps=((32, 64, 128, 4), (16, 1, 8, 2)),
    ),
    "stepped_swiglu": Case("F.linear(x, w).relu() * F.linear(x, u)", (140, 128), 176, tile_steps=WIDE_TILE),
    "stepped_rows": Case("F.linear(x, w[7:140])", (33, 128), 160, tile_steps=WIDE_TILE),
    "every_third_row": Case("F.linear(x, w[::3])", (20, 64), 96, is_fast=False),
    "sum_of_two": Case("F.linear(x, w) + 2 * F.linear(x.abs(), u)", (20, 64), 40, is_fast=False),
}


def steps_of(case):
    """Tiles of 64 rows follow one another along K."""
    (rows, fours), k = case.tile_steps, case.x[-1]
    warp = 16 << len(fours)
    tiles_in_a_row = -(-k // (4 << len(fours)))
    rows = [*rows, warp, 2 * warp, *(4 * warp * tiles_in_a_row << bit for bit in range(20))]
    fours = [*fours, *(4 * warp << bit for bit in range(20))]
    return rows[: (case.n - 1).bit_length()], fours[: (k // 4 - 1).bit_length()]


def packed(case, weight):
    values, metadata = epifuse.pack_sparse(weight)
    if not case.tile_steps:
        return values, metadata
    (n, k), (row_steps, four_steps) = weight.shape, steps_of(case)
    at = moved(n, row_steps, weight.device)[:, None] + moved(k // 4, four_steps, weight.device)
    in_rows = metadata.transpose(0, 1).flatten(1)
    nibbles = metadata.new_zeros((n + 63) * (k + 63) // 8 * 2)
    nibbles[at] = torch.stack([in_rows & 15, in_rows >> 4], -1).flatten(1)[:, : k // 4]
    return values, nibbles[0::2] | nibbles[1::2] << 4


def program(case, **options):
    """The fused function takes x, the bias, and each weight's values and metadata."""
    text = "def f(x, bias, w_values, w_metadata, u_values, u_metadata):\n    "
    steps = ", {}, {}".format(*steps_of(case)) if case.tile_steps else ""
    text += f"w, u = unpack_sparse(w_values, w_metadata{steps}), unpack_sparse(u_values, u_metadata{steps})\n    "
    out_dtype = None if case.dtype == torch.int8 else torch.float32
    return epifuse.fuse(
        f"{text}y = {case.y}\n    return {case.expression}", out_dtype=out_dtype, **dict(case.options), **options
    )


def prepare(name, device):
    """The arguments, and the dense results."""
    case = CASES[name]
    torch.manual_seed(0)
    x = eval(case.view, {"x": whole(*case.x, dtype=case.dtype).to(device)})
    w, u, bias = pruned(case.n, x.shape[-1], case.dtype), pruned(case.n, x.shape[-1], case.dtype), whole(case.n)
    wide = {key: value.cpu().double() for key, value in {"x": x, "w": w, "u": u, "bias": bias}.items()}
    wanted = eval(case.expression, {"F": F, "y": eval(case.y, {"F": F, **wide}), **wide})
    return (x, bias.to(device), *packed(case, w.to(device)), *packed(case, u.to(device))), wanted


def assert_exact(got, wanted):
    pairs = zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=0)


def check(name, device, backend="auto", label=""):
    arguments, wanted = prepare(name, device)
    with unittest.mock.patch.dict(os.environ, EPIFUSE_CONFIG=label):
        assert_exact(program(CASES[name], backend=backend)(*arguments), wanted)


def labels(name, device):
    """The configurations for the GPU that the tensors are on, with the planner's own first."""
    return program(CASES[name])._program.configurations(prepare(name, device)[0], {}, "")


def _failure(name, device, label):
    try:
        check(name, device, label=label)
    except (AssertionError, epifuse.Error) as error:
        return f"{name} in {label}: {error}"
    return None


def _failures(name, device, count):
    first, *others = labels(name, device)
    chosen = [first, *random.Random(name).sample(others, min(count - 1, len(others)))]
    return list(filter(None, (_failure(name, device, label) for label in chosen))), len(chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--configurations", type=int, default=4, help="for each case: the planner's, and random ones")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        results = list(
            pool.map(_failures, CASES, itertools.repeat(given.device), itertools.repeat(given.configurations))
        )
    failures = [failure for found, _ in results for failure in found]
    print(*failures, f"{len(failures)} of {sum(count for _, count in results)} runs failed", sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
