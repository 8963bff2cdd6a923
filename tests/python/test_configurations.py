"""Every configuration that the planner offers is exact on small integers at ragged shapes, and writes nothing else.

Each configuration runs with one pair of operand types and layouts, which take turns. EPIFUSE_TEST_EVERY_PAIR=1 runs it
with all of them, which takes thousands of kernels. The shards suit pytest-xdist: `pytest -n 16`.
"""

import functools
import os
import re
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch

import epifuse
from epifuse import _core

SHARDS = 16
PROGRAM = "def f(accum, x, bias):\n    y = accum + x + bias\n    return y.bfloat16(), y.float().sum(-1)"
GUARD = -77
# M, N, K and max_sms: many tiles for each block, few enough tiles to split K, and few rows.
SHAPES = [(651, 1000, 1112, 14), (130, 264, 1112, 0), (9, 1000, 1112, 0)]
BF16, F16, F32, I8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Operands:
    a: torch.dtype
    b: torch.dtype
    layout: str = "rc"  # A's and B's: row-major or column-major
    flag: str = ""


SIXTEEN_BIT = [Operands(dtype, dtype, layout) for dtype in (BF16, F16) for layout in ("rc", "rr", "cc", "cr")]
OTHERS = [Operands(I8, I8), Operands(I8, I8, "cr"), Operands(F32, F32, flag="tf32"), Operands(F32, F32, "rr", "tf32")]
FP8 = [(E4M3, E4M3, "rc"), (E5M2, E4M3, "rc"), (E4M3, E5M2, "rr"), (E5M2, E5M2, "rc")]
# One back end and main loop each.
FAMILIES = [
    ("auto", [*SIXTEEN_BIT, *OTHERS, *(Operands(*pair, "fast_accum") for pair in FP8)]),
    ("auto", [Operands(*pair) for pair in FP8]),
    ("auto", [Operands(F32, F32), Operands(F32, F32, "cr")]),
    ("portable", [*SIXTEEN_BIT, *OTHERS, *(Operands(*pair) for pair in FP8)]),
]


def fuse(backend, operands, shape):
    flags = {operands.flag: True} if operands.flag else {}
    return epifuse.fuse(PROGRAM, backend=backend, max_sms=shape[3], **flags)


def framed(rows, columns, dtype, device, order="r"):
    """An empty matrix inside a frame, with a start and a leading stride that are aligned, and that frame."""
    if order == "c":
        return tuple(matrix.T for matrix in framed(columns, rows, dtype, device))
    frame = torch.empty(rows + 4, (columns + 63) // 16 * 16, dtype=dtype, device=device)
    return frame[2:-2, 16 : 16 + columns], frame


def framed_arguments(operands, shape, device):
    m, n, k, _ = shape
    side = torch.int32 if operands.a == I8 else BF16
    a, b = framed(m, k, operands.a, device, operands.layout[0]), framed(k, n, operands.b, device, operands.layout[1])
    return a, b, framed(m, n, side, device), framed(1, n, side, device)


def framed_outputs(shape, device):
    m, n, *_ = shape
    sums, frame = framed(1, m, F32, device)
    return framed(m, n, BF16, device), (sums[0], frame)


def drawn(inside, frame):
    """Small integers, among values that spoil the result if they are read."""
    frame.copy_(torch.full(frame.shape, torch.nan if frame.is_floating_point() else 99, device=frame.device))
    return inside.copy_(torch.randint(-1, 2, inside.shape, dtype=F32, device=inside.device))


def layout_of(tensor):
    return _core.Tensor(
        0, _core.DTYPES.index(str(tensor.dtype).removeprefix("torch.")), tensor.shape, tensor.stride(), 0
    )


@functools.cache
def all_runs(arch, splits_k):
    """For each configuration, the back end, the operands, and its label at each shape that it suits."""
    runs = []
    for backend, pairs in FAMILIES:
        offers = defaultdict(lambda: defaultdict(list))
        for operands in pairs:
            for shape in SHAPES:
                layouts = tuple(layout_of(inside) for inside, _ in framed_arguments(operands, shape, "cpu"))
                out = tuple(layout_of(inside) for inside, _ in framed_outputs(shape, "cpu"))
                for label in fuse(backend, operands, shape)._program.configurations(layouts, {"out": out}, arch):
                    kernel, parts = re.subn(r"-k\d+", "", label)  # one kernel serves any number of parts of K
                    if bool(parts) == splits_k:
                        offers[kernel][operands].append((shape, label))
        used = dict.fromkeys(pairs, 0)
        configurations = [offers[label] for label in sorted(offers)]
        for turn in range(max(len(configurations), len(pairs)) if offers else 0):
            by_operands = configurations[turn % len(configurations)]
            rarest = min(by_operands, key=used.__getitem__)
            used[rarest] += 1
            chosen = by_operands if os.environ.get("EPIFUSE_TEST_EVERY_PAIR") else [rarest]
            runs += [(backend, operands, by_operands[operands]) for operands in chosen]
    return runs


def faults(backend, operands, shape, label, device):
    a, b, x, bias = (drawn(*pair) for pair in framed_arguments(operands, shape, device))
    out, frames = zip(*framed_outputs(shape, device), strict=True)
    for inside, frame in zip(out, frames, strict=True):
        frame.fill_(GUARD)
        inside.fill_(torch.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPIFUSE_CONFIG", label)
        fuse(backend, operands, shape)(a, b, x, bias, out=out)
    exact = a.double() @ b.double() + x + bias
    for name, got, want, frame in zip(("y", "sums"), out, (exact, exact.sum(-1)), frames, strict=True):
        if len(wrong := (got != want.to(got.dtype)).nonzero()):
            yield f"{label} {operands} {shape}: {len(wrong)} of {name} are wrong, from {wrong[0].tolist()} on"
        got.fill_(GUARD)
        if len(spoilt := (frame != GUARD).nonzero()):
            yield f"{label} {operands} {shape}: {len(spoilt)} guards of {name} were written"


def check(runs, device):
    torch.manual_seed(0)
    found = [
        fault
        for backend, operands, labels in runs
        for shape, label in labels
        for fault in faults(backend, operands, shape, label, device)
    ]
    assert not found, "\n".join(found)


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("k", ["whole", "split"])
def test_every_configuration_is_exact(k, shard):
    check(all_runs("", splits_k=k == "split")[shard::SHARDS], "cuda")


def test_the_sweep_reaches_every_pair_of_operands():
    reached = {(backend, operands) for backend, operands, _ in all_runs("sm_90a", splits_k=False)}
    assert reached == {(backend, operands) for backend, pairs in FAMILIES for operands in pairs}
