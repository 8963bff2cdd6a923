"""Checks a pretrained language model with torchao's int8 weights, compiled by epifuse, against Inductor and eager mode.

    python quantised_model.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--device cpu]

Every linear layer must be fused, and the logits must be as close to eager's as Inductor's are. Fusion is forced, since
on the CPU it never pays. It downloads the model, and times nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

FORCE = {"epifuse.force": True}
TEXT = (
    "A matrix multiplication spends most of its time moving numbers, not multiplying them. Storing each weight in "
    "one byte instead of two halves that traffic, so a model that answers one word at a time runs almost twice as fast."
)


@dataclass(frozen=True)
class Distance:
    """Between two sets of logits."""

    mean: float
    largest: float
    other_choices: int
    """The positions at which their likeliest tokens differ."""

    @classmethod
    def between(cls, logits: Tensor, wanted: Tensor) -> Distance:
        gap = (logits.float() - wanted.float()).abs()
        return cls(gap.mean().item(), gap.max().item(), int((logits.argmax(-1) != wanted.argmax(-1)).sum()))

    def __str__(self) -> str:
        return f"mean {self.mean:.4f}, largest {self.largest:.3f}, {self.other_choices} other likeliest tokens"


def quantised(model: Any) -> Any:
    """Its head gets a weight of its own, since the embedding's stays dense."""
    model.lm_head = copy.deepcopy(model.lm_head)
    quantize_(model.eval().requires_grad_(False), Int8WeightOnlyConfig())
    return model


@contextlib.contextmanager
def decisions_made() -> Iterator[list[Any]]:
    """What the back end logs for each matmul. A cached graph would log nothing."""
    decisions: list[Any] = []
    handler, log = logging.Handler(), logging.getLogger("epifuse.torch")
    handler.emit = lambda record: decisions.extend(record.args if record.levelno == logging.INFO else ())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield decisions
    log.removeHandler(handler)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    model = quantised(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device))
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids.to(args.device)

    eager, distances = model(tokens, use_cache=False).logits, {}
    with decisions_made() as decisions:
        for backend, options in (("inductor", {}), ("epifuse", FORCE)):
            compiled = torch.compile(model, backend=backend, options=options, fullgraph=True)
            distances[backend] = Distance.between(compiled(tokens, use_cache=False).logits, eager)
            print(f"{backend} against eager: {distances[backend]}", flush=True)
    decoded = sum(decision.fused and "weight decoding" in decision.fused_work for decision in decisions)
    linear = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    print(f"{args.model}, {tokens.numel()} tokens: {decoded} of {linear} linear layers fused")
    return int(decoded < linear or distances["epifuse"].mean > distances["inductor"].mean)


if __name__ == "__main__":
    raise SystemExit(main())
