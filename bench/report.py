"""Turns race.py's figures into the table and the chart of docs/performance.md. It needs matplotlib.

python race.py --contestants eager,inductor,untuned --json race.json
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

COLUMNS = ("gemm", "eager", "inductor", "epifuse", "untuned")


def print_table(times: dict[str, dict[str, float]], spreads: dict[str, float]) -> None:
    shapes = {workload.name: "×".join(map(str, workload.mnk)) for workload in WORKLOADS}  # noqa: RUF001
    columns = [column for column in COLUMNS if all(column in us for us in times.values())]
    print(f"| Workload | M×N×K | {' | '.join(columns)} | Speed-up | Spread |")  # noqa: RUF001
    print("|---|---|" + "--:|" * (len(columns) + 2))
    for name, us in times.items():
        cells = " | ".join(f"{us[column]:.{1 if us[column] < 100 else 0}f}" for column in columns)
        print(f"| {name} | {shapes[name]} | {cells} | {speedup(us):.2f} | {spreads[name]:.1%} |")
    print(f"\nspeed-up: {statistics.geometric_mean(map(speedup, times.values())):.3f}")


def draw(times: dict[str, dict[str, float]], gpu: str, path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 5.5))
    names = list(times)
    ratios = [speedup(us) for us in times.values()]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b76af")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="speed-up over the faster of eager and Inductor", title=gpu, xlim=(0.9, None))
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
