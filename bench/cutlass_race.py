"""Races the default back end against backend="cutlass", for a call's time and the first call's.

    python cutlass_race.py [--only NAME,...] [--seconds 1] [--compile-only]

CUTLASS gets the faster of two configurations. Its kernels hold no sizes, so each is first built on a small problem, all
at once and each in a process of its own; with an empty cache, that call's time is the compile time. The timing and the
checks are race.py's.
"""

from __future__ import annotations

import argparse
import dataclasses
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import race
import torch
from workloads import WORKLOADS, Workload

import epifuse

PROGRAMS = {
    "shared_relu": "def f(accum, aux):\n z0 = relu(accum)\n return z0 + (z0 + aux), z0",
    "tanh_bias": "def f(accum, bias):\n return accum + tanh(bias), accum",
    "flux_mlp_up": "def f(accum, bias):\n return gelu(accum + bias, approximate='tanh')",
    "fp8_flux_up": "def f(accum, sa, sb, bias):\n return gelu(accum * sa * sb + bias, approximate='tanh')",
}
OURS = "epifuse"
CUTLASS = ("tile=128x128,schedule=ping-pong", "tile=128x256,schedule=cooperative")
SMALL = (256, 256, 256)


def contestant(workload: Workload, name: str, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """The program after its first call, which is when CUTLASS's configuration is read."""
    os.environ["EPIFUSE_CUTLASS"] = "" if name == OURS else name
    backend: Any = "auto" if name == OURS else "cutlass"
    fused = epifuse.fuse(PROGRAMS[workload.name], backend=backend, fast_accum=workload.fast_accum)
    fused(*inputs)
    torch.cuda.synchronize()
    return fused


def first_call_seconds(workload: Workload, name: str) -> float:
    inputs = (workload if name == OURS else dataclasses.replace(workload, mnk=SMALL)).inputs()
    torch.cuda.synchronize()
    began = time.perf_counter()
    contestant(workload, name, inputs)
    return time.perf_counter() - began


def compile_all(workloads: list[Workload]) -> dict[tuple[str, str], float]:
    entries = [(workload, name) for workload in workloads for name in CUTLASS]
    seconds = {(workload.name, OURS): first_call_seconds(workload, OURS) for workload in workloads}
    with ProcessPoolExecutor(min(len(entries), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        builds = {(workload.name, name): pool.submit(first_call_seconds, workload, name) for workload, name in entries}
    return seconds | {entry: build.result() for entry, build in builds.items()}


def microseconds(workload: Workload, seconds: float) -> dict[str, float]:
    input_sets = race.cold_input_sets(workload.inputs)
    first = input_sets[0]
    field = {name: race.capture(contestant(workload, name, first), input_sets) for name in (OURS, *CUTLASS)}
    times, _ = race.time_in_turn(field, seconds)

    race.redraw(workload, first)
    eager, exact = workload.fn(*first), workload.fn(*(tensor.float() for tensor in first))
    for name, captured in field.items():
        if problem := race.fault(captured.fresh_outputs(), eager, exact):
            raise SystemExit(f"{workload.name}, {name}: {problem}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(PROGRAMS), help="workload names, separated by commas")
    parser.add_argument("--seconds", type=float, default=1.0, help="0.2 is a quick look, not a figure to report")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache, and print the compile times")
    args = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if workload.name in PROGRAMS.keys() & args.only.split(",")]
    if not workloads:
        parser.error(f"the workloads are {', '.join(PROGRAMS)}")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compiled = compile_all(workloads)
    if args.compile_only:
        for (workload_name, name), seconds in compiled.items():
            print(f"{workload_name:14}{name:36}{seconds:6.1f} s")
        return
    print(
        "| Workload | epifuse, us | CUTLASS, us | Ratio | epifuse's first call, s | CUTLASS's, s | CUTLASS's choice |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    for workload in workloads:
        us = microseconds(workload, args.seconds)
        best = min(CUTLASS, key=us.__getitem__)
        times = f"{us[OURS]:.1f} | {us[best]:.1f} | {us[best] / us[OURS]:.2f}"
        first_calls = f"{compiled[workload.name, OURS]:.1f} | {compiled[workload.name, best]:.0f}"
        print(f"| {workload.name} | {times} | {first_calls} | `{best}` |", flush=True)


if __name__ == "__main__":
    main()
