"""Times the configurations that the planner offers, to check and fit its cost model.

    python configurations.py [--only NAME,...] [--top 12] [--match REGEX] [--seconds 0.3] [--json FILE]

Each workload runs as a program, without torch.compile, in the planner's first `--top` configurations and in those
that `--match`. Kernels are compiled in parallel first (`--compile-only` stops there, and needs no GPU). Timing is
race.py's, but each configuration runs once, so differences under 3% mean little.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import torch
from race import capture, cold_input_sets
from workloads import WORKLOADS, Workload

import epifuse
from epifuse import _core

SCALED_GELU = 'sa, sb, bias: gelu(accum * sa * sb + bias, approximate="tanh")'
SWIGLU = ": silu(accum.chunk(2, -1)[0]) * accum.chunk(2, -1)[1]"
PROGRAMS = {  # "inputs: statements; results"
    "plain_4k": ": accum",
    "plain_8k_nn": ": accum",
    "shared_relu": "aux: z = relu(accum); z + (z + aux), z",
    "tanh_bias": "bias: accum + tanh(bias), accum",
    "two_outputs": "c, aux, bias: f = 0.5 * accum + (0.25 * c + aux); relu(f + 1) + bias + f, f",
    "flux_mlp_up": 'bias: gelu(accum + bias, approximate="tanh")',
    "flux_attn_out": "bias, gate, x: x + gate * (accum + bias)",
    "vit_mlp_train": "bias: pre = accum + bias; gelu(pre), pre",
    "vit_mlp_backward": 'pre: g = gelu_backward(accum, pre, approximate="tanh"); g, g.sum(0)',
    "llama_swiglu": SWIGLU,
    "llama_out_sumsq": "x: h = x + accum; h, h.square().sum(-1)",
    "lm_head_lse": ": accum.logsumexp(-1)",
    "odd_vocab_softcap": ": 30.0 * tanh(accum * (1 / 30))",
    "decode_swiglu": SWIGLU,
    "decode_down": "x: x + accum",
    "fp8_flux_up": SCALED_GELU,
    "fp8_flux_up_exact": SCALED_GELU,
    "fp8_flux_down": "sa, sb, bias, gate, x: x + gate * (accum * sa * sb + bias)",
}


def find_workload(name: str) -> Workload:
    """`NAME@MxNxK` is that workload at another shape."""
    base, _, shape = name.partition("@")
    workload = next(w for w in WORKLOADS if w.name == base)
    return dataclasses.replace(workload, mnk=tuple(map(int, shape.split("x")))) if shape else workload


def program(workload: Workload, backend: str):
    inputs, _, body = PROGRAMS[workload.name].partition(":")
    *statements, results = body.strip().split("; ")
    text = f"def epilogue(accum, {inputs}):\n    " + "\n    ".join([*statements, f"return {results}"])
    return epifuse.fuse(text, fast_accum=workload.fast_accum, backend=backend)


def chosen_labels(name: str, flags: argparse.Namespace) -> dict[str, int]:
    workload = find_workload(name)
    labels = program(workload, flags.backend)._program.configurations(tuple(workload.inputs("meta")), {}, "sm_90a")
    return {
        label: rank
        for rank, label in enumerate(labels)
        if rank < flags.top or (flags.match and re.search(flags.match, label))
    }


def predicted_us(name: str, backend: str) -> float:
    workload = find_workload(name)
    return program(workload, backend)._program.estimate(tuple(workload.inputs("meta")), {}, "sm_90a").microseconds


def compile_one(name: str, label: str, backend: str) -> None:
    os.environ["EPIFUSE_CONFIG"] = label
    workload = find_workload(name)
    program(workload, backend)._program.emit(tuple(workload.inputs("meta")), {}, _core.Target.cubin, "sm_90a")


def time_workload(name: str, labels: dict[str, int], flags: argparse.Namespace) -> dict[str, float]:
    workload = find_workload(name)
    input_sets = cold_input_sets(workload.inputs)
    workload.bare_gemm(*input_sets[0])
    wanted = workload.fn(*input_sets[0])
    wanted = (wanted[0] if isinstance(wanted, tuple) else wanted).float()
    gemm = capture(workload.bare_gemm, input_sets)
    gemm.sustain_us(2 * flags.seconds)
    us = {"gemm": gemm.sustain_us(flags.seconds)}
    for label in labels:
        os.environ["EPIFUSE_CONFIG"] = label
        captured = capture(program(workload, flags.backend), input_sets)
        us[label] = captured.sustain_us(flags.seconds)
        error = ((captured.outputs[0] - wanted).norm() / wanted.norm()).item()
        if not error < 0.02:
            raise SystemExit(f"{name} in {label} is wrong by {error:.3g}")
    return us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(PROGRAMS), help="workloads; NAME@MxNxK changes the shape")
    parser.add_argument("--top", type=int, default=12)
    parser.add_argument("--match", help="also the configurations whose labels match this")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--json", help="write every figure to this file")
    flags = parser.parse_args()

    chosen = {name: chosen_labels(name, flags) for name in flags.only.split(",")}
    predicted = {name: predicted_us(name, flags.backend) for name in chosen}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for job in [pool.submit(compile_one, n, label, flags.backend) for n in chosen for label in chosen[n]]:
            job.result()
    rows = {}
    for name, labels in () if flags.compile_only else chosen.items():
        with torch.no_grad():
            rows[name] = us = time_workload(name, labels, flags)
        best = ", ".join(f"#{labels[label]} {label} {us[label]:.1f}" for label in sorted(labels, key=us.get)[:3])
        first = f"first {us[next(iter(labels))]:.1f} (predicted {predicted[name]:.1f})"
        print(f"{name}: gemm {us['gemm']:.1f}, {first}; {best}", flush=True)
        if flags.json:
            with open(flags.json, "w") as file:
                json.dump(rows, file, indent=1)


if __name__ == "__main__":
    main()
