"""Races epifuse against its peers on the whole layers of layer_workloads.py, and checks every answer.

    python layers.py [--only NAME_OR_FAMILY,...] [--seconds 1] [--json FILE]
    python layers.py --device cpu --tiny --contestants eager      # checks the answers, and times nothing

The method is race.py's: CUDA graphs over cold inputs, run in the order ABC CBA, then replayed on fresh inputs and
checked against float32. epifuse is reached through torch.compile with its default options. Training is the forward
and the backward pass together. The speed-up is over the fastest of eager, inductor and vendor.

`floor` is the vendor's matmuls alone, and `dense` the same on uncompressed weights; neither is checked. `bytes` is
not measured: it is the time to read the layer's weights at 3 TB/s. The JSON also lists each contestant's kernels.

Each workload lives in a process of its own. All compile side by side, then each has the GPU to itself for its race,
and the kernels are counted last, because the profiler slows what follows it.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from layer_workloads import Route, Workload, workloads
from race import Captured, as_tuple, capture, cold_input_sets, overwrite, time_in_turn, too_far
from torch import Tensor
from workers import Row, Trial, Worker, alone, await_file, take_step, tune_alone

BARE, PEERS = ("floor", "dense"), ("eager", "inductor", "vendor")
FIELD = (*BARE, *PEERS, "epifuse")
BYTES_PER_US = 3.0e6

Outputs = tuple[Tensor, ...]


def with_backward(fn: Callable, trains: tuple[int, ...]) -> Callable:
    """Makes `fn` return its result and its gradients, if any input trains."""

    def step(*inputs: Tensor) -> Outputs:
        *arguments, grad = inputs
        arguments = [t.detach().requires_grad_(index in trains) for index, t in enumerate(arguments)]
        result = fn(*arguments)
        return result.detach(), *torch.autograd.grad(result, [arguments[index] for index in trains], grad)

    return step if trains else fn


def contestant(name: str, workload: Workload) -> Route | None:
    if name in (*BARE, "vendor"):
        route = getattr(workload, name)
        if route is None or route.options is None:
            return route
        return Route(torch.compile(route.fn, dynamic=False, options=route.options), route.operands)
    fn = workload.fn if name == "eager" else torch.compile(workload.fn, dynamic=False, backend=name)
    return Route(with_backward(fn, workload.trains))


def faults(workload: Workload, inputs: list[Tensor], results: dict[str, Outputs]) -> Iterator[tuple[str, str]]:
    """The contestants that are much further from the reference than eager is, and eager if it is far itself."""
    wide = [t.float() if t.is_floating_point() else t for t in inputs]
    exact = workload.readout(as_tuple(with_backward(workload.reference, workload.trains)(*wide)), *wide)

    def errors(outputs: Outputs) -> list[tuple[float, float]]:
        gaps = ((got.float() - x).abs() for got, x in zip(workload.readout(outputs, *wide), exact, strict=True))
        return [(gap.max().item(), gap.mean().item()) for gap in gaps]

    sizes, eager = [x.abs().mean().item() for x in exact], errors(results["eager"])
    for index, ((_, mean), size) in enumerate(zip(eager, sizes, strict=True)):
        if not mean <= workload.eager_error * size:
            yield "eager", f"output {index}: mean error {mean:.3g} in values of about {size:.3g}"
    for name, outputs in results.items():
        if [(t.shape, t.dtype) for t in outputs] != [(t.shape, t.dtype) for t in results["eager"]]:
            yield name, f"gives {[(t.dtype, tuple(t.shape)) for t in outputs]}"
        elif name != "eager":
            for index, (ours, theirs, size) in enumerate(zip(errors(outputs), eager, sizes, strict=True)):
                worst, mean = (a / max(b + workload.slack * size, 1e-30) for a, b in zip(ours, theirs, strict=True))
                if problem := too_far(index, worst, mean):
                    yield name, problem


class LayerTrial(Trial):
    """The steps are `prepare`, `race` and `count`."""

    def __init__(self, name: str, args: argparse.Namespace, lock: Path) -> None:
        super().__init__("first_call_s", "peak_mib", "kernels", "profile")
        self.workload = next(w for w in workloads(args.tiny) if w.name == name)
        self.args, self.lock, self.cuda = args, lock, args.device == "cuda"
        self.routes: dict[str, Route] = {}

    def standing(self) -> dict[str, Route]:
        """The contestants that have raised nothing so far."""
        return {name: route for name, route in self.routes.items() if name not in self.row["tracebacks"]}

    def prepare(self) -> None:
        """Compiles every contestant and calls it once."""
        tune_alone(self.lock)
        inputs = self.workload.inputs(self.args.device)
        if self.workload.least_bytes:
            self.row["least_bytes"] = self.workload.least_bytes(*inputs)
        for name in self.args.contestants:
            with self.attempt(name):
                if route := contestant(name, self.workload):
                    with alone(self.lock):
                        operands = route.operands(*inputs)
                    began = time.perf_counter()
                    route.fn(*operands)
                    self.row["first_call_s"][name] = time.perf_counter() - began
                    self.routes[name] = route
            torch.cuda.empty_cache()

    def race(self) -> None:
        if self.cuda:
            inputs, results = self.time_and_replay()
            torch.cuda.empty_cache()
        else:
            inputs = self.workload.inputs("cpu")
            results = {name: as_tuple(route.fn(*route.operands(*inputs))) for name, route in self.standing().items()}
        if "eager" in results:
            for name, problem in faults(self.workload, inputs, {n: r for n, r in results.items() if n not in BARE}):
                self.row["failed"].setdefault(name, problem)
            self.row["checked"] = True

    def time_and_replay(self) -> tuple[list[Tensor], dict[str, Outputs]]:
        """Times the field. Then it redraws the first inputs in place, and returns them and each graph's results."""
        input_sets = cold_input_sets(self.workload.inputs)
        inputs = input_sets[0]
        field: dict[str, Captured] = {}
        operands: dict[str, list[list[Any]]] = {}
        for name, route in self.standing().items():
            with self.attempt(name):
                operands[name] = [route.operands(*each) for each in input_sets]
                self.row["peak_mib"][name] = peak_mib(route.fn, operands[name][0])
                field[name] = capture(route.fn, operands[name])
        self.row["us"], self.row["spread"] = time_in_turn(field, self.args.seconds)

        overwrite(inputs, self.workload.inputs())
        results = {}
        for name in field.keys() - BARE:
            overwrite(operands[name][0], self.routes[name].operands(*inputs))
            results[name] = tuple(output.clone() for output in field[name].fresh_outputs())
        torch.cuda.synchronize()
        return inputs, results

    def count(self) -> None:
        """Profiles one call of each contestant."""
        inputs = self.workload.inputs()
        for name, route in self.standing().items():
            operands = route.operands(*inputs)
            torch.cuda.synchronize()
            with torch.profiler.profile() as profile, alone(self.lock):
                route.fn(*operands)
                torch.cuda.synchronize()
            events = sorted(profile.events(), key=lambda event: event.time_range.start)
            on_gpu = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
            self.row["kernels"][name] = len(on_gpu)
            self.row["profile"][name] = [f"{e.time_range.elapsed_us():.1f} us {e.name[:100]}" for e in on_gpu]
            if name == "epifuse":
                on_host = (e for e in events if e.device_type.name == "CPU")
                self.row["fused_ops"] = sum(e.name.startswith("epifuse::") for e in on_host)
            torch.cuda.empty_cache()


def peak_mib(fn: Callable, operands: list[Any]) -> float:
    """What one call allocates, results included. A call that waits for the GPU fails here, before it spoils a graph."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fn(*operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def speedup(row: Row) -> float:
    """The fastest peer's time over epifuse's, of those whose answers were checked and right."""
    us = {name: value for name, value in row["us"].items() if row.get("checked") and name not in row["failed"]}
    return min((us[name] for name in PEERS if name in us), default=math.nan) / us.get("epifuse", math.nan)


def cells(values: dict[str, float], digits: int) -> str:
    return "".join(f"{values[name]:10.{digits}f}" if name in values else " " * 10 for name in FIELD)


def time_line(row: Row) -> str:
    if not row["us"]:
        return f"{row['name']:18}" + ("right" if row.get("checked") and not row["failed"] else "no result")
    reading = f"{row['least_bytes'] / BYTES_PER_US:8.1f}" if "least_bytes" in row else " " * 8
    return f"{row['name']:18}{reading}{cells(row['us'], 1)}{speedup(row):8.2f}{row['spread']:8.1%}"


def summarise(rows: list[Row]) -> None:
    timed = [row for row in rows if row["us"]]
    if timed:
        print(f"\n{'kernels / peak MiB':18}" + "".join(f"{name:>12}" for name in FIELD[len(BARE) :]) + "   fused ops")
    for row in timed:
        pairs = (
            f"{row['kernels'].get(name, '?')}/{row['peak_mib'][name]:.0f}" if name in row["us"] else ""
            for name in FIELD[len(BARE) :]
        )
        print(f"{row['name']:18}" + "".join(f"{pair:>12}" for pair in pairs) + f"{row.get('fused_ops', ''):>12}")
    for family in dict.fromkeys(row["family"] for row in timed):
        ratios = [speedup(row) for row in rows if row["family"] == family]
        if known := [ratio for ratio in ratios if not math.isnan(ratio)]:
            print(f"{family}: geometric mean {statistics.geometric_mean(known):.3f}, on {len(known)} of {len(ratios)}")
    for row in rows:
        for name, problem in row["failed"].items():
            print(f"FAILED {row['name']}, {name}: {problem}")


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", help="workloads or families, separated by commas")
    parser.add_argument("--contestants", default=",".join(FIELD), help="eager always runs, since the check needs it")
    parser.add_argument("--seconds", type=float, default=1.0, help="0.25 is a quick look, not a figure to report")
    parser.add_argument("--json", type=Path, help="write every figure to this file, as it comes")
    parser.add_argument("--jobs", type=int, default=min(10, len(os.sched_getaffinity(0))), help="compiles at a time")
    parser.add_argument("--limit", type=float, help="seconds until it gives up; on a GPU, 195 + 360 times --seconds")
    parser.add_argument("--after", type=Path, help="compile now, but time nothing until this file exists")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a smoke test")
    args = parser.parse_args()

    chosen, cuda = workloads(args.tiny), args.device == "cuda"
    only, names = set(args.only.split(",") if args.only else ()), {"eager", *args.contestants.split(",")}
    if unknown := (only - {w.name for w in chosen} - {w.family for w in chosen}) | (names - set(FIELD)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    args.contestants = [name for name in FIELD if name in names and (cuda or name != "vendor")]
    args.limit = args.limit or (195 + 360 * args.seconds if cuda else 3600)
    return args, [w for w in chosen if (not only or only & {w.name, w.family}) and (cuda or w.on_cpu)]


def main() -> int:
    args, chosen = parse_arguments()
    began, cuda = time.monotonic(), args.device == "cuda"
    deadline = began + args.limit
    race_s = 1 + 13 * args.seconds  # about what one workload's race takes
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    device = torch.cuda.get_device_name() if cuda else "cpu"
    print(f"{device}, torch {torch.__version__}, {len(chosen)} workloads", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        lock = Path(folder, "lock")
        workers = [Worker(partial(LayerTrial, w.name, args, lock), name=w.name, family=w.family) for w in chosen]
        rows = [worker.row for worker in workers]
        slow_first = sorted(workers, key=lambda w: ("train" not in w.row["name"], w.row["family"] != "experts"))

        def save() -> None:
            if args.json:
                args.json.write_text(json.dumps({"gpu": device, "seconds": args.seconds, "rows": rows}, indent=1))

        try:
            for _ in take_step("prepare", slow_first, args.jobs, deadline - race_s * len(workers), math.inf):
                save()
            print(f"compiled after {time.monotonic() - began:.0f} s", flush=True)
            await_file(args.after)
            if cuda:
                print(f"{'microseconds':18}{'bytes':>8}" + "".join(f"{n:>10}" for n in FIELD) + " speedup  spread")
            for worker in take_step("race", workers, 1, deadline, 20 + 2 * race_s):
                print(time_line(worker.row), flush=True)
                save()
            for worker in take_step("count", workers if cuda else [], args.jobs, deadline, 60):
                worker.stop()
                save()
        finally:
            for worker in workers:
                worker.stop()
    summarise(rows)
    print(f"done after {time.monotonic() - began:.0f} s")
    return int(any(row["failed"] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
