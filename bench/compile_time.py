"""Times NVRTC on the ops that torch.compile plans for an H100 in layers.py's layers and flux.py's slice.

    python compile_time.py [--only NAME,...]

It needs no GPU. Ops compile one after another into an empty cache, so one whose kernels came before takes no time.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import flux
from layer_workloads import workloads
from torch import Tensor

import epifuse.torch
from epifuse.torch import _backend


def calls() -> Iterator[tuple[str, Callable, list[Tensor]]]:
    """The sparse layers are left out, since cuSPARSELt compresses their weights."""
    for workload in workloads(False):
        if workload.family != "sparse":
            inputs = [t.requires_grad_(i in workload.trains) for i, t in enumerate(workload.inputs("meta"))]
            yield workload.name, workload.fn, inputs[:-1] if workload.trains else inputs
    yield "flux", flux.Slice(join_qkv=False).bfloat16().requires_grad_(False), flux.inputs(1, device="cpu")


def seconds_for_each_op(fn: Callable, inputs: list[Tensor]) -> list[float]:
    with mock.patch.object(_backend, "apply_fusions", wraps=_backend.apply_fusions) as applied:
        epifuse.torch.explain(fn, *inputs, arch="sm_90a", dynamic=False)
    seconds = []
    for fusion in (fusion for call in applied.call_args_list for fusion in call.args[1]):
        began = time.perf_counter()
        fusion.compile()
        seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", help="layers, or flux, separated by commas")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EPIFUSE_CACHE_DIR"] = cache
        for name, fn, inputs in calls():
            if not only or name in only.split(","):
                print(f"{name:18}", *(f"{seconds:.2f}" for seconds in seconds_for_each_op(fn, inputs)), flush=True)


if __name__ == "__main__":
    main()
