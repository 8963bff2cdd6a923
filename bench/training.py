"""Times a training step of an MLP block written with `epifuse.fuse`, against the same block under backend="epifuse".

    python training.py [--tokens 8192 --width 4096 --hidden 16384] [--seconds 1]
    python training.py --device cpu --tokens 8 --width 16 --hidden 32      # checks the gradients

`fuse` runs eagerly, so each function's backward pass is compiled by itself. `fuse, compiled` is the same block inside
torch.compile, where the back end sees the whole backward pass. Each contestant runs alone for `--seconds`, twice,
in the order ABC CBA, as in race.py, but without CUDA graphs.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import epifuse

BURST = 20  # steps between two waits for the GPU


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def expand(self, x: Tensor) -> Tensor:
        return F.gelu(self.up(x), approximate="tanh")

    def contract(self, h: Tensor, x: Tensor) -> Tensor:
        return x + self.down(h)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(x), x)


class FusedBlock(Block):
    expand = epifuse.fuse(Block.expand)
    contract = epifuse.fuse(Block.contract)


def milliseconds(steps: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None

    def sustain(step: Callable[[], object], duration: float) -> float:
        start, steps_done = time.perf_counter(), 0
        while not steps_done or time.perf_counter() < start + duration:
            for _ in range(BURST):
                step()
            wait()
            steps_done += BURST
        return (time.perf_counter() - start) / steps_done * 1e3

    sustain(next(iter(steps.values())), 1.5 * seconds)  # an idle card starts on a boosted clock
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps, *reversed(steps)]:
        sustain(steps[name], 0.3 * seconds)
        laps[name].append(sustain(steps[name], seconds))
    return {name: statistics.fmean(times) for name, times in laps.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"tokens": 8192, "width": 4096, "hidden": 16384, "seconds": 1.0, "device": "cuda"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    flags = parser.parse_args()

    with torch.device(flags.device):
        plain, fused = (kind(flags.width, flags.hidden).bfloat16() for kind in (Block, FusedBlock))
        x, dy = (torch.randn(flags.tokens, flags.width, dtype=torch.bfloat16) for _ in range(2))
    fused.load_state_dict(plain.state_dict())
    x.requires_grad_()

    def stepper(forward: Callable[[Tensor], Tensor], block: Block) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(forward(x), (x, *block.parameters()), dy)

    steps = {
        "eager": stepper(plain, plain),
        "backend": stepper(torch.compile(plain, backend="epifuse", fullgraph=True), plain),
        "fuse": stepper(fused, fused),
        "fuse, compiled": stepper(torch.compile(fused, backend="epifuse", fullgraph=True), fused),
    }
    wanted = [gradient.float() for gradient in steps["eager"]()]
    errors = {
        name: max(((got - want).norm() / want.norm()).item() for got, want in zip(step(), wanted, strict=True))
        for name, step in steps.items()
    }
    times = milliseconds(steps, flags.seconds)
    place = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    print(f"{place}, PyTorch {torch.__version__}, bfloat16, {flags.tokens} x {flags.width} x {flags.hidden}")
    for name, time_taken in times.items():
        ratio = time_taken / times["backend"]
        print(
            f"{name:15} {time_taken:8.3f} ms, {ratio:.3f} of the back end's; gradients {errors[name]:.1e} from eager's"
        )
    return int(not all(error < 2e-2 for error in errors.values()))


if __name__ == "__main__":
    raise SystemExit(main())
