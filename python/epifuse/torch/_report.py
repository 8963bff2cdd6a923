"""What became of each matmul, for `explain` and the log."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """What became of one matmul."""

    matmul: str
    """Its name in the graph, with its operands' types and shapes."""
    fused: bool
    reason: str
    program: str = ""
    """The epilogue that was fused, or that would have been."""
    absorbed: tuple[str, ...] = ()
    """The graph's nodes that the program computes."""
    stops: tuple[str, ...] = ()
    """The nodes at which the region ends, each with why."""

    def __str__(self) -> str:
        details = [f"absorbs {', '.join(self.absorbed)}"] if self.absorbed else []
        details += [*self.program.splitlines(), *(f"stops at {stop}" for stop in self.stops)]
        verdict = f"{self.matmul}: {'fused' if self.fused else 'left to Inductor'}, {self.reason}"
        return "\n".join([verdict, *(textwrap.indent(line, "    ") for line in details)])


@dataclass(frozen=True)
class Explanation:
    """The matmuls of a model's forward and backward graphs. Printing it gives the whole report."""

    decisions: tuple[Decision, ...]

    def __str__(self) -> str:
        fused = sum(decision.fused for decision in self.decisions)
        return "\n\n".join([*map(str, self.decisions), f"{fused} of {len(self.decisions)} matmuls fused"])

    __repr__ = __str__
