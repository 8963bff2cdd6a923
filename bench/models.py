"""Races epifuse against plain Inductor on Hugging Face models with random weights, and checks both against eager.

    python models.py [--only gpt2,bert,vit,llama] [--phases infer,train] [--layers 2] [--seconds 1] [--json FILE]

The models have their usual widths and a few layers, in bfloat16 with no dropout. `infer` is a forward pass; `train`
adds the loss and the backward pass. The timing is race.py's. Against float32, the errors of the outputs and of each
gradient must be within a small multiple of eager's. epifuse fuses only what it thinks pays. `warm.py models`
compiles everything beforehand, in parallel.
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
from collections.abc import Callable

import torch
import transformers
from race import MEAN_ERROR_OVER_EAGER, WORST_ERROR_OVER_EAGER, capture, contestant, speedup, time_in_turn
from torch import Tensor, nn

MODELS, PHASES, CONTESTANTS = ("gpt2", "bert", "vit", "llama"), ("infer", "train"), ("inductor", "untuned")
MATMULS = {f"aten::{op}" for op in ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_int_mm")}


class Task(nn.Module):
    """Gives the logits, and with labels the loss before them."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> tuple[Tensor, ...]:
        output = self.model(inputs, labels=labels)
        return (output.logits,) if labels is None else (output.loss, output.logits.detach())


def build(name: str, layers: int, device: str = "cuda", small: bool = False) -> tuple[Task, Tensor, Tensor]:
    """The model, its inputs and its labels. `small` shrinks every size, for a check on the CPU."""
    torch.manual_seed(0)
    settings = {"num_hidden_layers": layers, "use_cache": False}
    if name == "gpt2":
        settings |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        kind, shape = transformers.GPT2LMHeadModel, (8, 1024)
    elif name == "bert":
        settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        kind, shape = transformers.BertForMaskedLM, (16, 512)
    elif name == "vit":
        settings |= {"num_labels": 1000}
        kind, shape = transformers.ViTForImageClassification, (64, 3, 224, 224)
    else:  # the widths of Llama 3.2 1B
        settings |= {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 32000}
        kind, shape = transformers.LlamaForCausalLM, (4, 2048)
    if small:
        settings |= {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2}
        settings |= {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0, "image_size": 32}
        shape = (2, 3, 32, 32) if name == "vit" else (2, 12)
    config = kind.config_class(**settings)
    with torch.device(device):
        model = Task(kind(config)).bfloat16()
        if name == "gpt2":  # it would warn that it has to guess, and so break the graph
            model.model.loss_type = "ForCausalLM"
        if name == "vit":
            return model, torch.randn(shape, dtype=torch.bfloat16), torch.randint(config.num_labels, shape[:1])
        return model, torch.randint(config.vocab_size, shape), torch.randint(config.vocab_size, shape)


def stepper(forward: Callable, model: Task, phase: str) -> Callable:
    """One step of the phase: it gives the outputs, and in training all the gradients too."""

    def infer(inputs: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return forward(inputs)

    def train(inputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        loss, logits = forward(inputs, labels)
        return loss.detach(), logits, *torch.autograd.grad(loss, list(model.parameters()))

    return infer if phase == "infer" else train


def references(model: Task, phase: str, inputs: Tensor, labels: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    """Eager's results, and those in float32."""
    exact = copy.deepcopy(model).float()
    wide = inputs.float() if inputs.is_floating_point() else inputs
    return stepper(model, model, phase)(inputs, labels), stepper(exact, exact, phase)(wide, labels)


def fault(results: tuple[Tensor, ...], eager: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> str | None:
    """As race.py's, but eager counts as off by a rounding at least: on a loss or a short vector it may be lucky."""
    for index, (got, want, truth) in enumerate(zip(results, eager, exact, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"result {index} is {got.dtype} {tuple(got.shape)}"
        ours = (got.float() - truth).abs()
        theirs = torch.maximum((want.float() - truth).abs(), truth.abs() * 2**-9)
        worst, mean = (ours.max() / theirs.max()).item(), (ours.mean() / theirs.mean()).item()
        if ours.any() and not (worst <= WORST_ERROR_OVER_EAGER and mean <= MEAN_ERROR_OVER_EAGER):
            return f"result {index}: worst error {worst:.3g} times eager's, mean error {mean:.3g} times"
    return None


def count_matmuls(step: Callable, *data: Tensor) -> tuple[int, int]:
    """How many ran as epifuse's ops, and how many in all."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(*data)
    names = [event.name for event in profile.events()]
    fused = sum(name.startswith("epifuse::") for name in names)
    return fused, fused + sum(name in MATMULS for name in names)


def compiled_step(name: str, model: Task, phase: str, *data: Tensor) -> Callable:
    torch._dynamo.reset()
    step = stepper(contestant(name, model, force=False), model, phase)
    step(*data)
    return step


def race(name: str, phase: str, args: argparse.Namespace) -> dict:
    model, *data = build(name, args.layers)
    eager, exact = references(model, phase, *data)
    field, row = {}, {"name": name, "phase": phase, "failed": {}}
    for peer in args.contestants.split(","):
        step = compiled_step(peer, model, phase, *data)
        key = "inductor" if peer == "inductor" else "epifuse"
        if key == "epifuse":
            row["fused"], row["matmuls"] = count_matmuls(step, *data)
        gc.collect()
        field[key] = capture(step, [data])
        if problem := fault(field[key].fresh_outputs(), eager, exact):
            row["failed"][key] = problem
    row["us"], row["spread"] = time_in_turn(field, args.seconds)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(MODELS), help="models, separated by commas")
    parser.add_argument("--phases", default=",".join(PHASES))
    parser.add_argument(
        "--contestants", default=",".join(CONTESTANTS), help="also: epifuse, which is untuned with tuning on"
    )
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="0.2 is a quick look, not a figure to report")
    parser.add_argument("--json", help="write every figure to this file")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    # Autograd returns to the stream of an earlier step's nodes, and a capture cannot join the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.layers} layers, microseconds a step")
    print(f"{'':12}" + "".join(f"{column:>10}" for column in ("inductor", "epifuse", "speedup", "spread", "fused")))
    rows = []
    for name in args.only.split(","):
        for phase in args.phases.split(","):
            rows.append(row := race(name, phase, args))
            times = "".join(f"{us:10.0f}" for us in row["us"].values())
            share = f"{row.get('fused', 0)}/{row.get('matmuls', 0)}"
            figures = f"{times}{speedup(row['us']):10.3f}{row['spread']:10.1%}{share:>10}"
            print(f"{name:6}{phase:6}{figures}", row["failed"] or "", flush=True)
            if args.json:
                with open(args.json, "w") as file:
                    json.dump(
                        {"gpu": torch.cuda.get_device_name(), "layers": args.layers, "rows": rows}, file, indent=1
                    )
            torch.cuda.empty_cache()
    return int(any(row["failed"] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
