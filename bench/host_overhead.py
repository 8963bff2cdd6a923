"""Measures what epifuse costs the host: a repeated call, an op under torch.compile, a first call, tuning and compiling.

    python host_overhead.py [--only repeated,compiled,first] [--device cpu]

`compiled` sets epifuse beside Inductor without CUDA graphs, on a chain of small layers and a decoding step of Qwen3.
On the CPU every size is tiny, and first calls are left out.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import epifuse

MLP = 'def mlp(accum, bias):\n    return gelu(accum + bias, approximate="tanh")\n'
DAG = "def dag(accum, aux):\n    z0 = relu(accum)\n    y = z0 + (z0 + aux)\n    return y, z0\n"
BACKENDS = ("inductor", "epifuse")
DEPTHS = (4, 20)  # of two chains, whose difference leaves out what a call itself costs
BURST = 200  # calls; few enough that the GPU's queue never fills and makes the host wait


def operands(m: int, n: int, k: int, device: str, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    a, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    return [a, weight.T, bias]


def microseconds_per_call(
    calls: dict[Any, Callable[[], object]], burst: int = BURST, wait: bool = False
) -> dict[Any, float]:
    """Medians over interleaved bursts. The wait for the GPU is left out, unless `wait`."""
    samples: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(burst):
                call()
            if wait and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / burst * 1e6)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def repeated_call(device: str) -> None:
    a, b, bias = operands(128, 128, 128, device) if device == "cuda" else operands(2, 2, 2, device, torch.float32)
    mlp = epifuse.fuse(MLP)
    out = (mlp(a, b, bias),)
    times = microseconds_per_call(
        {
            "torch.addmm": lambda: torch.addmm(bias, a, b),
            "epifuse": lambda: mlp(a, b, bias),
            "epifuse, out=": lambda: mlp(a, b, bias, out=out),
        }
    )
    for name, cost in times.items():
        print(f"repeated call, {name}: {cost:.1f} us, {cost / times['torch.addmm']:.2f} times torch.addmm")


def chain(backend: str, depth: int, device: str) -> Callable[[], object]:
    """Each layer is one op of epifuse's, or one `addmm` of Inductor's."""
    x, weight, bias = operands(8, 256, 256, device) if device == "cuda" else operands(2, 2, 2, device, torch.float32)

    def model(x: torch.Tensor, layers: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        for w, b in layers:
            x = torch.addmm(b, x, w)
        return x

    options = {"epifuse.force": True} if backend == "epifuse" else None
    compiled = torch.compile(model, backend=backend, options=options, dynamic=False)
    call = functools.partial(compiled, x, [(weight / 16, bias.clone()) for _ in range(depth)])
    call()
    return call


def decoding_step(backend: str, device: str) -> Callable[[], object]:
    """That of models.py, with default options."""
    from model_workloads import build

    model, tokens, _ = build("qwen3_decode", 2, device, small=device == "cpu")
    call = functools.partial(torch.no_grad()(model.compiled(backend=backend, dynamic=False)), tokens)
    call()
    return call


def compiled_calls(device: str) -> tuple[dict[Any, Callable[[], object]], ...]:
    """The chains and the decoding steps. Meanwhile another process puts Inductor's step into its cache."""
    with subprocess.Popen([sys.executable, __file__, "--device", device, "--warm-cache"]):
        steps = {"epifuse": decoding_step("epifuse", device)}
        chains = {(backend, depth): chain(backend, depth, device) for backend in BACKENDS for depth in DEPTHS}
    return chains, steps | {"inductor": decoding_step("inductor", device)}


def compare_compiled(chains: dict[Any, Callable[[], object]], steps: dict[Any, Callable[[], object]]) -> None:
    few, many = DEPTHS
    times = microseconds_per_call(chains, burst=BURST // many)
    rows = {
        "each op of a chain": {name: (times[name, many] - times[name, few]) / (many - few) for name in BACKENDS},
        "a decoding step, on the host": microseconds_per_call(steps, burst=4),
        "a decoding step, to its end": microseconds_per_call(steps, burst=16, wait=True),
    }
    for title, us in rows.items():
        ours, theirs = us["epifuse"], us["inductor"]
        print(f"{title}: {ours:.1f} us, against Inductor's {theirs:.1f}; speed-up {theirs / ours:.2f}")


def first_call(tune: bool) -> float:
    """Seconds from the program's text to its result, with CUDA started and the operands made."""
    arguments = operands(4608, 12288, 3072, "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    epifuse.fuse(MLP, tune=tune)(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def python(cache: Path, *arguments: str | Path) -> str:
    environment = os.environ | {"EPIFUSE_CACHE_DIR": str(cache), "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def first_calls(folder: Path) -> None:
    for mode in ("untuned", "tuned"):
        for cache in ("empty", "warm"):
            seconds = float(python(folder / mode, __file__, "--first-call", mode))
            print(f"first call of a new process, {mode}, {cache} cache: {seconds * 1e3:.0f} ms")


def cold_compile(folder: Path) -> None:
    (folder / "dag.py").write_text(DAG)
    command = ["-m", "epifuse", "emit", folder / "dag.py", "f16:1024x512", "f16:512x512", "aux=f16:1024x512"]
    start = time.perf_counter()
    python(folder / "emit", *command, "--target", "cubin", "-o", folder / "dag.cubin")
    print(f"epifuse emit --target cubin, empty cache: {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="repeated,compiled,first", type=lambda text: text.split(","))
    parser.add_argument("--warm-cache", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--first-call", choices=["untuned", "tuned"], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.first_call:
        print(first_call(flags.first_call == "tuned"))
        return
    if flags.warm_cache:
        decoding_step("inductor", flags.device)
        return
    place = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    print(f"{place}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}")
    if "repeated" in flags.only:
        repeated_call(flags.device)
    if "compiled" in flags.only:
        compare_compiled(*compiled_calls(flags.device))
    if "first" in flags.only:
        with tempfile.TemporaryDirectory() as folder:
            if flags.device == "cuda":
                first_calls(Path(folder))
            cold_compile(Path(folder))


if __name__ == "__main__":
    main()
