"""Turns the races' figures into the tables and the chart of docs/performance.md. It needs matplotlib.

python report.py race.json layers.json models.json ../docs/performance.svg
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import layers
import matplotlib.pyplot as plt
import models
import race
from workers import Row
from workloads import WORKLOADS


class Result(NamedTuple):
    name: str
    speedup: float
    spread: float
    cells: list[str]


def microseconds(us: float) -> str:
    return f"{us:.{1 if us < 100 else 0}f}"


def of_gemms(rows: list[Row]) -> Iterator[Result]:
    shapes = {workload.name: "×".join(map(str, workload.mnk)) for workload in WORKLOADS}  # noqa: RUF001
    for row in rows:
        cells = [shapes[row["name"]], *map(microseconds, row["us"].values())]
        yield Result(row["name"], race.speedup(row["us"]), row["spread"], cells)


def of_layers(rows: list[Row]) -> Iterator[Result]:
    for row in rows:
        ours, peak = row["us"]["epifuse"], row["peak_mib"]
        times = [microseconds(us) for us in (ours * layers.speedup(row), ours)]
        cells = [*times, f"{peak['epifuse']:.0f}, {peak['inductor']:.0f}"]
        yield Result(row["name"], layers.speedup(row), row["spread"], cells)


def of_models(pairs: list[list[Row]]) -> Iterator[Result]:
    for pair in pairs:
        cells = [microseconds(statistics.fmean(row["laps"])) for row in pair]
        cells += [", ".join(f"{row[key]:.0f}" for row in reversed(pair)) for key in ("peak_mib", "compile_s")]
        yield Result(f"{pair[0]['name']}, {pair[0]['phase']}", models.speedup(pair), models.spread(pair), cells)


def read(path: Path) -> tuple[str, list[Result]]:
    """A panel's title and results. The shape of the rows tells which script wrote them."""
    figures = json.loads(path.read_text())
    rows, gpu = figures["rows"], figures["gpu"]
    if isinstance(rows[0], list):
        return f"Models, {gpu}", list(of_models(rows))
    if "family" in rows[0]:
        return f"Layers, {gpu}", list(of_layers(rows))
    return f"GEMMs, {gpu}", list(of_gemms(rows))


def print_table(results: list[Result]) -> None:
    for result in results:
        print(f"| {result.name} | {' | '.join(result.cells)} | {result.speedup:.2f} | {result.spread:.1%} |")
    print(f"geometric mean: {statistics.geometric_mean(result.speedup for result in results):.3f}\n")


def draw(panels: dict[str, list[Result]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "font.size": 8}
    figure, axes = plt.subplots(1, len(panels), figsize=(4 * len(panels), 5.5), squeeze=False, layout="constrained")
    for panel, (title, results) in zip(axes[0], panels.items(), strict=True):
        gains = [result.speedup - 1 for result in results]
        colours = ["#3b76af" if gain >= 0 else "#c44e52" for gain in gains]
        bars = panel.barh([result.name for result in results], gains, left=1, color=colours)
        panel.bar_label(bars, [f"{result.speedup:.2f}" for result in results], padding=2)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.invert_yaxis()
        panel.use_sticky_edges = False
        panel.margins(x=0.15, y=0.01)
        panel.set(xlabel="speed-up over the fastest peer", title=title)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path, nargs="+", help="the JSON of race.py, layers.py or models.py")
    parser.add_argument("chart", type=Path)
    flags = parser.parse_args()
    panels = dict(map(read, flags.figures))
    for results in panels.values():
        print_table(results)
    draw(panels, flags.chart)


if __name__ == "__main__":
    main()
