"""Trains a small language model with dropout, and checks epifuse's loss curve against those of two seeds of Inductor.

    python loss_curve.py [--steps 200] [--json FILE]
    python loss_curve.py --device cpu --tiny --steps 3      # only shows that it runs

A seed decides the order of the batches and the dropout's masks; the first weights are always the same. epifuse runs
with Inductor's first seed, so it sees the same batches, and draws masks of its own. The distance between two curves is
the root mean square of their difference. It fails if epifuse is further from Inductor than the seeds are apart. A
third run of Inductor changes only the masks, which shows how close any back end with other masks can come.

The text is a random Markov chain, which the model can learn. All that epifuse can fuse is fused, whether or not it pays
at these sizes. The two back ends compile side by side.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DROPOUT, HEAD, SUCCESSORS = 0.1, 64, 4
# Steps. With no warm-up and twice the rate, the masks alone move the loss at step 100 between 4.9 and 6.3.
WARM_UP = 40
Curve = list[float]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(attended), DROPOUT)
        return x + F.dropout(self.down(F.gelu(self.up(self.norms[1](x)))), DROPOUT)


class LanguageModel(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.blocks, self.norm = nn.Sequential(Block(width), Block(width)), nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            hidden = self.blocks(F.embedding(tokens[:, :-1], self.embedding))
            logits = F.linear(self.norm(hidden), self.embedding)
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def batches(vocabulary: int, shape: tuple[int, int, int], seed: int) -> Tensor:
    """[steps, sequences, tokens], in which each token is followed by one of a few others."""
    successors = torch.randint(vocabulary, (vocabulary, SUCCESSORS), generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(vocabulary, shape[:2], generator=generator)]
    for _ in range(shape[2]):
        tokens.append(successors[tokens[-1], torch.randint(SUCCESSORS, shape[:2], generator=generator)])
    return torch.stack(tokens, -1)


def train(backend: str, seeds: list[tuple[int, int]], args: argparse.Namespace) -> tuple[list[Curve], list[str]]:
    """A curve for each pair of seeds, of the batches and of the masks, and the fused ops of a step."""
    vocabulary, width, sequences, length = (300, 64, 2, 16) if args.tiny else (4099, 256, 16, 128)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = LanguageModel(vocabulary, width).to(args.device)
    first_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    compiled = torch.compile(model, backend=backend, options={"epifuse.force": True} if backend == "epifuse" else None)
    curves = []
    for seed, masks in seeds:
        model.load_state_dict(first_weights)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
        torch.manual_seed(masks)
        losses = []
        for tokens in (data := batches(vocabulary, (args.steps, sequences, length), seed).to(args.device)):
            (loss := compiled(tokens)).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).tolist())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(data[0]).backward()
    return curves, sorted({event.name for event in profile.events() if event.name.startswith("epifuse::")})


def distance(one: Curve, other: Curve) -> float:
    return (torch.tensor(one) - torch.tensor(other)).square().mean().sqrt().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a smoke test")
    parser.add_argument("--json", type=Path, help="write the curves to this file")
    args = parser.parse_args()

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = (
            pool.submit(train, "inductor", [(1, 1), (2, 2), (1, 2)], args),
            pool.submit(train, "epifuse", [(1, 1)], args),
        )
        ((first, second, third), _), ((ours,), fused) = (job.result() for job in jobs)
    curves = {
        "Inductor, seed 1": first,
        "Inductor, seed 2": second,
        "seed 1, new masks": third,
        "epifuse, seed 1": ours,
    }
    if args.json:
        args.json.write_text(json.dumps(curves))

    shown = sorted({*range(0, args.steps, max(args.steps // 8, 1)), args.steps - 1})
    print(f"fused: {', '.join(name.removeprefix('epifuse::') for name in fused)}")
    print(f"{'step':18}" + "".join(f"{step:8}" for step in shown))
    for name, curve in curves.items():
        print(f"{name:18}" + "".join(f"{curve[step]:8.3f}" for step in shown))
    between_seeds, from_inductor = distance(first, second), distance(first, ours)
    print(f"distances: seed 2 {between_seeds:.4f}, new masks {distance(first, third):.4f}, epifuse {from_inductor:.4f}")
    is_covered = all(any(work in name for name in fused) for work in ("dropout", "loss_gradient"))
    return int(not (from_inductor <= between_seeds and is_covered))


if __name__ == "__main__":
    raise SystemExit(main())
