"""Measures what epifuse costs the host: a repeated call, an op under torch.compile, a first call, tuning and compiling.

    python host_overhead.py [--device cpu]

On the CPU only the repeated calls, on tiny tensors, and the compilation are measured.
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
BURST = 200  # calls; few enough that the GPU's queue never fills and makes the host wait


def operands(m: int, n: int, k: int, device: str, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    a, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    return [a, weight.T, bias]


def microseconds_per_call(calls: dict[Any, Callable[[], object]], burst: int = BURST) -> dict[Any, float]:
    """Medians over interleaved bursts, with the wait for the GPU left out."""
    samples: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(burst):
                call()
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


def compiled_op(device: str) -> None:
    """What one more layer adds to a call of a compiled model, without CUDA graphs. Inductor's is one `addmm`."""
    x, weight, bias = operands(8, 256, 256, device) if device == "cuda" else operands(2, 2, 2, device, torch.float32)
    depths, calls = (4, 20), {}

    def model(x: torch.Tensor, layers: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        for w, b in layers:
            x = torch.addmm(b, x, w)
        return x

    for depth in depths:
        layers = [(weight / 16, bias.clone()) for _ in range(depth)]
        for backend, options in (("inductor", None), ("epifuse", {"epifuse.force": True})):
            compiled = torch.compile(model, backend=backend, options=options, dynamic=False)
            calls[backend, depth] = functools.partial(compiled, x, layers)
            calls[backend, depth]()
    times = microseconds_per_call(calls, burst=BURST // max(depths))
    for backend in ("inductor", "epifuse"):
        cost = (times[backend, depths[1]] - times[backend, depths[0]]) / (depths[1] - depths[0])
        print(f"each matmul of a compiled model, {backend}: {cost:.1f} us")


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
    parser.add_argument("--first-call", choices=["untuned", "tuned"], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.first_call:
        print(first_call(flags.first_call == "tuned"))
        return
    place = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    print(f"{place}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}")
    repeated_call(flags.device)
    compiled_op(flags.device)
    with tempfile.TemporaryDirectory() as folder:
        if flags.device == "cuda":
            first_calls(Path(folder))
        cold_compile(Path(folder))


if __name__ == "__main__":
    main()
