"""What `explain` returns, and its table, in which matmuls that fare alike share a row."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from epifuse.torch._report import Decision

_HEADS = "where", "count", "shape", "fused with", "us saved", "why it stops"
_LONGEST_PREFIX = 12  # characters of a path, up to its layer's number, that do not get a line of their own


@dataclass(frozen=True)
class Explanation:
    """The matmuls of a model's forward and backward passes. Printing it gives a table of them."""

    decisions: tuple[Decision, ...]
    """One for each matmul, those of the forward pass first."""
    breaks: tuple[str, ...] = ()
    """The source line and the cause of each graph break."""
    guesses: tuple[str, ...] = ()
    """The source lines that read a number from a tensor, which was taken to be 1 or True."""
    stopped: str = ""
    """Where and why the model could be followed no further, if so."""

    def __str__(self) -> str:
        lines: list[str | Sequence[str]] = []
        for backward, title in enumerate(("Forward pass", "Backward pass")):
            if decisions := [decision for decision in self.decisions if decision.backward == backward]:
                lines += [title, _HEADS, *_lines(_folded(decisions)), ""]
        lines += [f"Graph break at {text}" for text in self.breaks]
        lines += [f"The value that {where} reads from a tensor was taken to be 1, or True" for where in self.guesses]
        lines += [f"Stopped at {self.stopped}. Later matmuls are not listed"] * bool(self.stopped)
        saved = _saved(fused := [decision for decision in self.decisions if decision.fused])
        total = f"{len(fused)} of {len(self.decisions)} matmuls fused"
        lines.append(f"{total}, saving about {saved} us" if saved else total)
        rows = [line for line in lines if not isinstance(line, str)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  {1:<{0[0]}}  {2:>{0[1]}}  {3:<{0[2]}}  {4:<{0[3]}}  {5:>{0[4]}}  {6}"
        return "\n".join(line if isinstance(line, str) else layout.format(widths, *line).rstrip() for line in lines)

    __repr__ = __str__


@dataclass(frozen=True)
class _Row:
    path: tuple[tuple[str, ...], ...]
    """For each step of a module's path, the names that it stands for."""
    line: str
    facts: tuple[str, str, str]
    decisions: tuple[Decision, ...]


def _row(decision: Decision) -> _Row:
    path, _, line = decision.where.rpartition(" ") if ":" in decision.where else (decision.where, "", "")
    work = ", ".join(dict.fromkeys(decision.fused_work)) or "nothing" if decision.fused else "-"
    steps = tuple((step,) for step in path.split(".") if step)
    return _Row(steps, line, (decision.shape, work, _why(decision)), (decision,))


def _why(decision: Decision) -> str:
    """Without the numbers of nodes and of microseconds, which differ from layer to layer."""
    if not decision.fused:
        is_by_estimate = decision.saved is not None and decision.reason.endswith(" us")
        return f"not fused: {'it would not pay' if is_by_estimate else _general(decision.reason)}"
    stops = [_general(re.sub(r"^\S+ \((.*?)\)", r"\1", stop)) for stop in decision.stops]
    # A region has several stops. The one to show is one that a change to the model might remove.
    return f"stops at {min(stops, key=lambda stop: ('output:' in stop, 'matmul' in stop))}" if stops else ""


def _general(text: str) -> str:
    return re.sub(r"_\d+\b", "", re.sub(r"_scaled_dot_product\w+", "attention", text))


def _folded(decisions: Sequence[Decision]) -> list[_Row]:
    """Joins rows with the same facts whose paths differ in one step: numbers first, and then names, last step first."""
    rows = _joined(list(map(_row, decisions)), None, True)
    for numbers, step in itertools.product((True, False), reversed(range(max(len(row.path) for row in rows)))):
        rows = _joined(rows, step, numbers)
    return rows


def _joined(rows: list[_Row], step: int | None, numbers: bool) -> list[_Row]:
    groups: dict[object, list[_Row]] = {}
    for row in rows:
        varies = step is not None and step < len(row.path) and row.path[step][0].isdigit() == numbers
        path = tuple(None if varies and index == step else names for index, names in enumerate(row.path))
        groups.setdefault((path, row.line, row.facts), []).append(row)
    joined = []
    for group in groups.values():
        steps = zip(*(row.path for row in group), strict=True)
        merged = tuple(tuple(dict.fromkeys(itertools.chain(*names))) for names in steps)
        merged = tuple(tuple(sorted(names, key=int)) if names[0].isdigit() else names for names in merged)
        joined.append(replace(group[0], path=merged, decisions=sum((row.decisions for row in group), ())))
    return joined


def _step(names: tuple[str, ...]) -> str:
    """As a shell writes them: `{q_proj,k_proj}`, `{0..31}`."""
    if names[0].isdigit():
        pairs = itertools.groupby(enumerate(map(int, names)), lambda pair: pair[1] - pair[0])
        runs = [[number for _, number in run] for _, run in pairs]
        text = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    else:
        text = ",".join(names)
    return f"{{{text}}}" if len(names) > 1 else text


def _lines(rows: list[_Row]) -> Iterator[str | Sequence[str]]:
    """The rows of one stack of layers stand together, under their common path."""
    stacks: dict[str, list[Sequence[str]]] = {}
    for index, row in enumerate(rows):
        steps = list(map(_step, row.path))
        cut = next((at + 1 for at, names in enumerate(row.path[:-1]) if names[0].isdigit()), 0)
        if len(prefix := ".".join(steps[:cut])) <= _LONGEST_PREFIX:
            cut, prefix = 0, " " * index  # a stack of its own, with no title
        where = "  " * bool(cut) + " ".join(filter(None, [".".join(steps[cut:]), row.line]))
        shape, work, why = row.facts
        stacks.setdefault(prefix, []).append((where, str(len(row.decisions)), shape, work, _saved(row.decisions), why))
    for prefix, cells in stacks.items():
        yield from [f"  {prefix}."] * bool(prefix.strip())
        yield from cells


def _saved(decisions: Sequence[Decision]) -> str:
    savings = [decision.saved for decision in decisions if decision.saved is not None]
    return f"{sum(savings):.1f}" if savings else ""
