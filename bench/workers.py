"""A process for each workload, so that all compile side by side and one that crashes or hangs spares the rest."""

from __future__ import annotations

import fcntl
import gc
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


class Trial:
    """One workload, in its own process. Its methods are the steps that the parent asks for; each adds to `row`."""

    def __init__(self, *tables: str) -> None:
        self.row: Row = {key: {} for key in ("us", "failed", "tracebacks", *tables)}

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records the failure of a contestant or a step, and goes on."""
        try:
            yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except Exception as failure:
            self.row["failed"].setdefault(name, repr(failure)[:300])
            self.row["tracebacks"].setdefault(name, traceback.format_exc()[-3000:])


@contextmanager
def alone(lock: Path) -> Iterator[None]:
    """Keeps the other processes' measurements off the GPU."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def await_file(path: Path | None) -> None:
    while path and not path.exists():
        time.sleep(0.2)


def tune_alone(lock: Path) -> None:
    """Inductor times its kernels' block sizes on their first call."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.bench = alone(lock)(CachingAutotuner.bench)


def serve(make_trial: Callable[[], Trial], pipe: Connection) -> None:
    """Takes each step that it is sent, and answers with the row so far."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trial = make_trial()
    while True:
        step = pipe.recv()
        with trial.attempt(step):
            getattr(trial, step)()
            gc.collect()
            gc.freeze()  # later collections need not walk the compilers' objects
            torch.cuda.empty_cache()
        pipe.send(trial.row)


class Worker:
    """The parent's side of a trial. Its process starts with the first step, and lasts until `stop`."""

    def __init__(self, make_trial: Callable[[], Trial], **labels: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, self.far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(make_trial, self.far_end))
        self.row: Row = {**labels, "us": {}, "failed": {}, "step_s": {}}
        self.alive, self.began = True, 0.0

    def begin(self, step: str) -> None:
        if self.process.pid is None:
            self.process.start()
            self.far_end.close()
        self.began = time.monotonic()
        try:
            self.pipe.send(step)
        except OSError:
            self.stop(step, "its process died")

    def finish(self, step: str) -> None:
        self.row["step_s"][step] = round(time.monotonic() - self.began, 1)
        try:
            self.row |= self.pipe.recv()
        except (EOFError, OSError):
            self.stop(step, "its process died")
        if step in self.row["failed"]:
            self.stop()

    def stop(self, step: str | None = None, reason: str = "") -> None:
        if step:
            self.row["failed"][step] = reason
        if self.process.pid is not None:
            self.process.kill()
            self.process.join()
        self.alive = False


def take_step(step: str, workers: list[Worker], jobs: int, deadline: float, patience: float) -> Iterator[Worker]:
    """Runs `jobs` workers at a time, and yields each as it ends. None may take longer than `patience` seconds."""
    waiting, running = [worker for worker in workers if worker.alive], []
    while waiting or running:
        while waiting and len(running) < jobs:
            running.append(worker := waiting.pop(0))
            if time.monotonic() < deadline:
                worker.begin(step)
            else:
                worker.stop(step, "out of time")
        ready = wait([worker.pipe for worker in running], 0.5) if all(w.alive for w in running) else []
        for worker in list(running):
            if worker.pipe in ready:
                worker.finish(step)
            elif worker.alive and time.monotonic() > min(deadline, worker.began + patience):
                worker.stop(step, "out of time")
            elif worker.alive:
                continue
            running.remove(worker)
            yield worker
