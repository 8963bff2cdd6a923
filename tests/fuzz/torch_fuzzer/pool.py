"""Hands seeds to workers, replaces those that die or hang, and counts. It never imports PyTorch."""

import multiprocessing
import multiprocessing.connection
import time
from collections import Counter

_PATIENCE = 600  # seconds without a word, after which a worker has hung
_SECONDS_BETWEEN_COUNTS = 20


def _serve(pipe, settings):
    from .worker import serve

    serve(pipe, settings)


class _Worker:
    def __init__(self, settings):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.stage, self.heard = seed, "the generator", time.monotonic()
        self.pipe.send(seed)

    def receive(self):
        self.heard = time.monotonic()
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "died", self.process.exitcode

    def stop(self):
        self.process.kill()
        self.process.join()


class Pool:
    def __init__(self, settings):
        self._settings, self._seeds, self._workers = settings, iter(settings.seeds), []
        self._began = time.monotonic()
        self.counts, self.failed = Counter(), []

    def __str__(self):
        counts, seconds = self.counts, time.monotonic() - self._began
        return (
            f"{counts['models']} models in {seconds:.0f} s: {counts['fused']} had a fused op, {counts['excused']} a "
            f"fault that plain Inductor has too, {counts['unjudged']} crashed it, and {len(self.failed)} failed"
            + f" {sorted(self.failed)}"
            * bool(self.failed)
        )

    def run(self):
        printed = self._began
        try:
            for _ in range(self._settings.jobs):
                self._give_a_seed(None)
            while self._workers and time.monotonic() - self._began < self._settings.seconds:
                ready = multiprocessing.connection.wait([worker.pipe for worker in self._workers], 1)
                for worker in list(self._workers):
                    if worker.pipe in ready:
                        self._hear(worker, *worker.receive())
                    elif time.monotonic() - worker.heard > _PATIENCE:
                        worker.process.kill()
                if time.monotonic() - printed > _SECONDS_BETWEEN_COUNTS:
                    printed = time.monotonic()
                    print(self, flush=True)
            for worker in self._workers:
                if worker.stage.startswith("shrinking") and worker.seed not in self.failed:
                    self._fail(worker, f"time ran out in {worker.stage}")
        finally:
            for worker in self._workers:
                worker.stop()

    def _give_a_seed(self, worker):
        """To that worker, or to a new one."""
        if (seed := next(self._seeds, None)) is None:
            return worker and self._retire(worker)
        if worker is None:
            self._workers.append(worker := _Worker(self._settings))
        worker.give(seed)

    def _retire(self, worker):
        worker.stop()
        self._workers.remove(worker)

    def _fail(self, worker, text):
        self.failed.append(worker.seed)
        print(f"\nSeed {worker.seed} FAILED, {text}", flush=True)

    def _hear(self, worker, what, content):
        if what == "stage":
            worker.stage = content
            return
        if what == "fault":
            return self._fail(worker, content)
        fused, excused, goes_on = content if what == "done" else (False, False, False)
        self.counts.update(models=1, fused=int(fused), excused=int(excused))
        if what == "died" and worker.stage == "plain Inductor" and content < 0:
            self.counts["unjudged"] += 1
            print(f"Seed {worker.seed} crashed plain Inductor", flush=True)
        elif what == "died" and worker.stage != "an expected error":  # Inductor's loops may abort on a bad index
            self._fail(worker, f"the process ended with status {content} in {worker.stage}")
        if not goes_on:
            self._retire(worker)
        self._give_a_seed(worker if goes_on else None)
