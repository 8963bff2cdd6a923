"""Times the grouped products of a layer of experts against torch._grouped_mm, which does nothing but multiply.

    python bench/experts.py --configs 6

Each line has the planner's first configurations, in its order, with their microseconds.
"""

import argparse
import os
import statistics
import unittest.mock
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import epifuse


class Layer(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    width: int
    inner: int


LAYERS = {
    "qwen": Layer(4096, 128, 8, 2048, 768),
    "qwen_decode": Layer(32, 128, 8, 2048, 768),
    "mixtral": Layer(4096, 8, 2, 4096, 14336),
}
SWIGLU = "gate, up = grouped_mm({}, first.mT, offs=ends).chunk(2, -1); return silu(gate) * up"
# Each program, and the operands of its bare product.
PROGRAMS: dict[str, tuple[str, Callable[[dict[str, Tensor]], tuple[Tensor, Tensor]]]] = {
    "gather_swiglu": (SWIGLU.format("x[tokens]"), lambda t: (t["rows"], t["first"].mT)),
    "swiglu": (SWIGLU.format("rows"), lambda t: (t["rows"], t["first"].mT)),
    "down": ("return grouped_mm(hidden, down.mT, offs=ends) * shares", lambda t: (t["hidden"], t["down"].mT)),
    "down_gradient": ("return grouped_mm(rows.T, hidden, offs=ends)", lambda t: (t["rows"].T, t["hidden"])),
}


def draw(layer: Layer, device: str) -> dict[str, Tensor]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    torch.manual_seed(0)
    ids, order = torch.rand(layer.tokens, layer.experts).topk(layer.top_k).indices.flatten().sort()
    x, tokens = normal(layer.tokens, layer.width), (order // layer.top_k).to(device)
    return {
        "x": x,
        "tokens": tokens,
        "rows": x[tokens],
        "hidden": normal(len(ids), layer.inner),
        "shares": normal(len(ids), 1),
        "first": normal(layer.experts, 2 * layer.inner, layer.width).mul_(layer.width**-0.5),
        "down": normal(layer.experts, layer.width, layer.inner).mul_(layer.inner**-0.5),
        "ends": ids.bincount(minlength=layer.experts).cumsum(0).to(device, torch.int32),
    }


def microseconds(call: Callable[[], object], calls: int = 8, rounds: int = 5) -> float:
    """The median of a few short bursts."""
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        for _ in range(calls):
            call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / calls


def fuse(program: str, tensors: dict[str, Tensor]) -> epifuse.Fused:
    return epifuse.fuse(f"def {program}({', '.join(tensors)}):\n    {PROGRAMS[program][0]}")


def race(program: str, tensors: dict[str, Tensor], configs: int) -> str:
    a, b = PROGRAMS[program][1](tensors)
    line = f"torch {microseconds(lambda: torch._grouped_mm(a, b, tensors['ends'])):.0f}"
    for label in fuse(program, tensors)._program.configurations((), tensors, "")[:configs]:
        with unittest.mock.patch.dict(os.environ, EPIFUSE_CONFIG=label):
            fused = fuse(program, tensors)
            line += f", {label} {microseconds(lambda fused=fused: fused(**tensors)):.0f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", metavar="N", type=int, default=1)
    configs = parser.parse_args().configs
    for name, layer in LAYERS.items():
        tensors = draw(layer, "cuda")
        for program in PROGRAMS:
            print(f"{name} {program}: {race(program, tensors, configs)}", flush=True)


if __name__ == "__main__":
    main()
