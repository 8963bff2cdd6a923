"""Turns race.py's figures into the table and the chart of docs/performance.md. It needs matplotlib.

python race.py --contestants eager,inductor,epifuse,untuned --json race.json
python report.py race.json ../docs/performance.svg
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from race import speedup
from workloads import WORKLOADS

# The speed-up over the faster peer to aim at.
TARGETS = {
    "plain_4k": 1.00,
    "plain_8k_nn": 1.01,
    "shared_relu": 1.35,
    "tanh_bias": 1.50,
    "two_outputs": 1.45,
    "flux_mlp_up": 1.16,
    "flux_attn_out": 1.15,
    "vit_mlp_train": 1.30,
    "vit_mlp_backward": 1.60,
    "llama_swiglu": 1.08,
    "llama_out_sumsq": 1.15,
    "lm_head_lse": 1.20,
    "odd_vocab_softcap": 1.45,
    "decode_swiglu": 1.03,
    "decode_down": 1.05,
    "fp8_flux_up": 1.25,
    "fp8_flux_up_exact": 1.25,
    "fp8_flux_down": 1.07,
}
COLUMNS = ("gemm", "eager", "inductor", "epifuse", "untuned")


def is_met(name: str, ratio: float) -> bool:
    return round(ratio, 2) >= TARGETS[name]


def print_table(times: dict[str, dict[str, float]], spreads: dict[str, float]) -> None:
    shapes = {workload.name: "×".join(map(str, workload.mnk)) for workload in WORKLOADS}  # noqa: RUF001
    print("| Workload | M×N×K | GEMM | Eager | Inductor | epifuse | Untuned | Speed-up | Target | Spread |")  # noqa: RUF001
    print("|---|---|" + "--:|" * 8)
    for name, us in times.items():
        cells = " | ".join(f"{us[column]:.{1 if us[column] < 100 else 0}f}" for column in COLUMNS)
        target = f"{TARGETS[name]:.2f}" + ("" if is_met(name, speedup(us)) else " (missed)")
        print(f"| {name} | {shapes[name]} | {cells} | {speedup(us):.2f} | {target} | {spreads[name]:.1%} |")
    print(f"\nspeed-up: {statistics.geometric_mean(map(speedup, times.values())):.3f}")
    print(
        f"untuned over tuned: {statistics.geometric_mean(us['untuned'] / us['epifuse'] for us in times.values()):.3f}"
    )


def draw(times: dict[str, dict[str, float]], gpu: str, path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 5.5))
    names = list(times)
    ratios = [speedup(us) for us in times.values()]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b76af", label="epifuse")
    axes.scatter([TARGETS[name] for name in names], names, marker="|", s=160, color="black", zorder=2, label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="speed-up over the faster of eager and Inductor", title=gpu, xlim=(0.95, None))
    axes.legend(loc="lower right")
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    flags = parser.parse_args()
    figures = json.loads(flags.figures.read_text())
    times = {row["name"]: row["us"] for row in figures["rows"]}
    print_table(times, {row["name"]: row["spread"] for row in figures["rows"]})
    draw(times, figures["gpu"], flags.chart)


if __name__ == "__main__":
    main()
