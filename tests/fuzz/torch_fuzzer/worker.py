"""A process that judges the seeds that it is sent, for as long as it lives."""

import gc
import logging

import torch

from .generate import generate
from .oracle import Subject, judge
from .shrink import script, shrink

_SEEDS_BETWEEN_RESETS = 50  # Dynamo keeps every graph until a reset, after which the next few compile slowly


def serve(pipe, settings):
    """Sends ("stage", name), ("fault", text) and, last for each seed, ("done", (fused, excused, can go on))."""
    subject = Subject(settings.backend, not settings.unforced, settings.device, settings.codegen)
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.triton.autotune_pointwise = False
    torch._dynamo.config.automatic_dynamic_shapes = False  # the inputs are marked
    logging.getLogger("torch").setLevel(logging.ERROR)
    for count, seed in enumerate(iter(pipe.recv, None)):
        model = generate(seed)
        verdict = judge(model, subject, announce=lambda stage: pipe.send(("stage", stage)))
        if fault := verdict.fault:
            pipe.send(("stage", f"shrinking, after the fault {fault.kind}: {fault.detail}"))
            if _device_works(subject.device):
                model, fault = shrink(model, fault, subject, settings.shrink_seconds)
            pipe.send(("fault", f"{fault.kind}: {fault.detail}\n\n{script(model, subject)}"))
        pipe.send(("done", (verdict.fused_ops > 0, verdict.excused, _device_works(subject.device))))
        if count % _SEEDS_BETWEEN_RESETS == 0:
            torch.compiler.reset()
            gc.collect()
            gc.freeze()  # or each full collection would walk all of PyTorch


def _device_works(device):
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:  # after a device-side assert
        return False
    return True
