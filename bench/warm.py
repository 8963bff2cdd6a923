"""Fills the compilers' caches for models.py and flux.py with a process for each graph, so that they start at once.

    python warm.py models                            # every model and phase; or models:gpt2:train
    python warm.py flux:fp8 flux:bf16:2 flux:fp8:1:join      # precision, batch and --join-qkv

Nothing that is timed while the processes share the GPU is kept: both tuners are left to the race itself.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

MODELS, PHASES = ("gpt2", "bert", "vit", "llama"), ("infer", "train")


def compile_model(peer: str, name: str, phase: str, layers: str = "2") -> None:
    import models

    model, *data = models.build(name, int(layers))
    models.compiled_step(peer, model, phase, *data)


def compile_flux(peer: str, precision: str, batch: str = "1", join: str = "") -> None:
    import flux
    import torch

    with torch.no_grad():
        with torch.device("cuda"):
            model = flux.Slice(bool(join)).bfloat16()
        if precision != "bf16":
            flux.quantise_layers(model, precision)
        flux.contestant(peer, model, force=False)(*flux.inputs(int(batch)))


def compile_one(peer: str, job: str) -> None:
    import epifuse

    kind, *details = job.split(":")
    fuse = epifuse.fuse
    with mock.patch.object(epifuse, "fuse", lambda text, **options: fuse(text, **options | {"tune": False})):
        {"models": compile_model, "flux": compile_flux}[kind](peer, *details)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--as", dest="peer", help="compile one job in this process, for this contestant")
    args = parser.parse_args()
    if args.peer:
        compile_one(args.peer, *args.jobs)
        return 0

    every_model = [f"models:{name}:{phase}" for name in MODELS for phase in PHASES]
    jobs = [each for job in args.jobs for each in (every_model if job == "models" else [job])]
    runs = [(peer, job) for job in jobs for peer in ("inductor", "untuned" if "models" in job else "epifuse")]
    threads = max(1, len(os.sched_getaffinity(0)) // len(runs))
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
    processes = [subprocess.Popen([sys.executable, __file__, "--as", *run], env=environment) for run in runs]

    from torch._inductor.runtime.cache_dir_utils import cache_dir

    earlier = set(Path(cache_dir()).rglob("*.best_config"))
    failed = [run for run, process in zip(runs, processes, strict=True) if process.wait()]
    for record in set(Path(cache_dir()).rglob("*.best_config")) - earlier:  # Triton's choices of block sizes
        record.unlink()
    for peer, job in failed:
        print(f"{job} failed to compile for {peer}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
