"""Races epifuse against plain Inductor on the whole models of model_workloads.py, and checks both against eager.

    python models.py [--only gpt2,flux,...] [--phases infer,train] [--layers 2] [--seconds 0.5] [--json FILE]

`infer` is a forward pass; `train` adds the loss and the backward pass. Both back ends have their default options.
Each model and contestant has a process and empty caches of its own, and all compile side by side. Then each model's
two have the GPU to themselves, and replay their CUDA graphs in the order AB BA, as in race.py. Last, the inputs are
shuffled and the graph replayed: against float32, the errors of the outputs and of each gradient must be within a
small multiple of eager's.

`MiB` is what a step allocates, results included. `compile` is the first call, on one core. `host` is the time that
the host takes to issue a step without a CUDA graph. The JSON also lists each contestant's kernels.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from layers import peak_mib
from model_workloads import PHASES, Task, build
from race import capture, kernel_times, too_far
from torch import Tensor
from workers import Row, Trial, Worker, await_file, take_step, tune_alone

CONTESTANTS = ("inductor", "epifuse")


def stepper(forward: Callable, model: Task, phase: str) -> Callable:
    """One step of the phase: it gives the outputs, and in training all the gradients too."""

    def infer(inputs: Tensor, _: Tensor | None) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return forward(inputs)

    def train(inputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        loss, logits = forward(inputs, labels)
        gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])
        return loss.detach(), logits.detach(), *gradients

    return infer if phase == "infer" else train


def references(model: Task, phase: str, inputs: Tensor, labels: Tensor | None) -> tuple[tuple[Tensor, ...], ...]:
    """Eager's results, and those in float32."""
    exact = model.in_float32()
    wide = inputs.float() if inputs.is_floating_point() else inputs
    with torch.compiler.set_stance("force_eager"):
        return stepper(model, model, phase)(inputs, labels), stepper(exact, exact, phase)(wide, labels)


def fault(results: tuple[Tensor, ...], eager: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> str | None:
    """As race.py's, but eager counts as off by a rounding at least: on a loss or a short vector it may be lucky."""
    for index, (got, want, truth) in enumerate(zip(results, eager, exact, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"output {index} is {got.dtype} {tuple(got.shape)}"
        ours = (got.float() - truth).abs()
        theirs = torch.maximum((want.float() - truth).abs(), truth.abs() * 2**-9)
        worst, mean = (ours.max() / theirs.max()).item(), (ours.mean() / theirs.mean()).item()
        if ours.any() and (problem := too_far(index, worst, mean)):
            return problem
    return None


class ModelTrial(Trial):
    """One model, phase and contestant. The steps are `prepare`, `record`, `warm_up`, `lap` twice, and `check`."""

    def __init__(self, name: str, phase: str, peer: str, args: argparse.Namespace, folder: Path) -> None:
        super().__init__()
        self.name, self.phase, self.peer, self.args, self.folder = name, phase, peer, args, folder
        self.row["laps"] = []

    def prepare(self) -> None:
        caches = tempfile.mkdtemp(dir=self.folder)
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", EPIFUSE_CACHE_DIR=f"{caches}/epifuse")
        transformers.logging.set_verbosity_error()
        tune_alone(self.folder / "lock")
        # Autograd returns to the stream of an earlier step's nodes, and a capture cannot join the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
        self.model, *self.data = build(self.name, self.args.layers)
        self.step = stepper(self.model.compiled(backend=self.peer, dynamic=False), self.model, self.phase)
        began = time.perf_counter()
        self.step(*self.data)
        self.row["compile_s"] = time.perf_counter() - began
        self.step(*self.data)  # a model that sets itself up in its first call is compiled again

    def record(self) -> None:
        self.row["peak_mib"] = peak_mib(self.step, self.data)
        self.row["host_us"] = min(self.host_us() for _ in range(5))
        self.captured = capture(self.step, [self.data])

    def host_us(self) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        self.step(*self.data)
        return (time.perf_counter() - began) * 1e6

    def warm_up(self) -> None:
        self.captured.sustain_us(1.5 * self.args.seconds)  # an idle card starts on a boosted clock

    def lap(self) -> None:
        self.captured.sustain_us(0.3 * self.args.seconds)
        self.row["laps"].append(self.captured.sustain_us(self.args.seconds))

    def check(self) -> None:
        inputs = self.data[0]
        inputs.copy_(inputs.flatten()[torch.randperm(inputs.numel(), device="cuda")].view_as(inputs))
        results = self.captured.fresh_outputs()
        torch.set_float32_matmul_precision("high")  # tf32 has three more bits than bfloat16, and saves seconds
        if problem := fault(results, *references(self.model, self.phase, *self.data)):
            self.row["failed"]["results"] = problem
        self.row["checked"] = True
        self.row["kernels"] = kernel_times(self.captured)


def race(pair: list[Worker]) -> None:
    for step, order in (("record", pair), ("warm_up", pair[:1]), ("lap", pair), ("lap", pair[::-1])):
        list(take_step(step, order, 1, math.inf, 60))
    for worker in take_step("check", pair, len(pair), math.inf, 120):
        worker.stop()


def speedup(pair: list[Row]) -> float:
    if not all(row.get("checked") and not row["failed"] for row in pair):
        return math.nan
    inductor, epifuse = (statistics.fmean(row["laps"]) for row in pair)
    return inductor / epifuse


def spread(pair: list[Row]) -> float:
    return max(max(row["laps"]) / min(row["laps"]) - 1 for row in pair)


def line(pair: list[Row]) -> str:
    title = f"{pair[0]['name']:14}{pair[0]['phase']:6}"
    failures = "".join(
        f"\n  FAILED {row['peer']}, {step}: {why}" for row in pair for step, why in row["failed"].items()
    )
    if not all(row.get("checked") for row in pair):
        return title + failures
    times = "".join(f"{statistics.fmean(row['laps']):9.0f}" for row in pair)
    costs = "".join(f"{row[key]:8.0f}" for key in ("peak_mib", "compile_s", "host_us") for row in pair)
    return f"{title}{times}{speedup(pair):9.3f}{spread(pair):8.1%}{costs}{failures}"


def parse_arguments() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(PHASES), help="models, separated by commas")
    parser.add_argument("--phases", default="infer,train")
    parser.add_argument("--layers", type=int, default=2, help="of all models but FLUX")
    parser.add_argument("--seconds", type=float, default=0.5, help="0.2 is a quick look, not a figure to report")
    parser.add_argument("--json", type=Path, help="write every figure to this file, as it comes")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compiles at a time")
    parser.add_argument("--after", type=Path, help="compile now, but time nothing until this file exists")
    args = parser.parse_args()
    names, phases = args.only.split(","), args.phases.split(",")
    if unknown := (set(names) - set(PHASES)) | (set(phases) - {"infer", "train"}):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    # Training comes last, since its check needs the memory that the others' processes give up.
    return args, [(name, phase) for phase in phases for name in names if phase in PHASES[name]]


def main() -> int:
    args, chosen = parse_arguments()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    began, gpu = time.monotonic(), torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}, {args.layers} layers", flush=True)
    with tempfile.TemporaryDirectory() as folder:

        def worker(name: str, phase: str, peer: str) -> Worker:
            return Worker(partial(ModelTrial, name, phase, peer, args, Path(folder)), name=name, phase=phase, peer=peer)

        pairs = [[worker(*model, peer) for peer in CONTESTANTS] for model in chosen]
        workers, rows = [x for pair in pairs for x in pair], [[x.row for x in pair] for pair in pairs]
        try:
            slow_first = sorted(workers, key=lambda x: x.row["phase"] != "train")
            list(take_step("prepare", slow_first, args.jobs, math.inf, 600))
            print(f"compiled after {time.monotonic() - began:.0f} s", flush=True)
            await_file(args.after)
            columns = f"{'inductor':>9}{'epifuse':>9}{'speedup':>9}{'spread':>8}"
            print(f"{'microseconds':20}{columns}{'MiB':>16}{'compile, s':>16}{'host, us':>16}")
            for pair in pairs:
                race(pair)
                print(line([x.row for x in pair]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps({"gpu": gpu, "layers": args.layers, "rows": rows}, indent=1))
        finally:
            for each in workers:
                each.stop()
    for phase in dict.fromkeys(phase for _, phase in chosen):
        ratios = [speedup(pair) for pair in rows if pair[0]["phase"] == phase]
        if known := [ratio for ratio in ratios if not math.isnan(ratio)]:
            print(f"{phase}: geometric mean {statistics.geometric_mean(known):.3f}, on {len(known)} of {len(ratios)}")
    print(f"done after {time.monotonic() - began:.0f} s")
    return int(any(each.row["failed"] for each in workers))


if __name__ == "__main__":
    raise SystemExit(main())
