"""What became of each matmul, for `explain` and the log."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

_TORCH = Path(torch.__file__).parent


def where_of(node: Node) -> str:
    """The path of the module that made the node, and its source line unless the module is one of PyTorch's own.

    A node of a backward graph has the place of the forward op that it differentiates.
    """
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source, kind = next(reversed(modules.values()), ("", None))
    # Dynamo spells a path as the Python that reaches it: L['self']._modules['layers'][0].mlp
    path = ".".join(word for word in re.findall(r"\w+", source)[2:] if word not in ("_modules", "_orig_mod"))
    if path and getattr(kind, "__module__", "").startswith("torch.nn."):
        return path
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{Path(file).name}:{line}" for file, line in frames if not Path(file).is_relative_to(_TORCH)]
    return " ".join(filter(None, [path, *lines[-1:]])) or node.name


def shape_of(a: torch.Tensor, b: torch.Tensor) -> str:
    """`Decision.shape`, from the product's operands."""
    types = dict.fromkeys(_short_name(x.dtype) for x in (a, b))
    sizes = *a.shape[:-1], *(b.shape[-1:] if b.dim() > 1 else [1]), a.shape[-1]
    return f"{'/'.join(types)} {'x'.join(map(str, sizes))}"


def _short_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.").removeprefix("float8_").removesuffix("fn")
    return name.replace("float", "f").replace("int", "i")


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
    where: str = ""
    """Its module's path or its source line."""
    shape: str = ""
    """The operands' type, and M x N x K after any batch size: `bf16 4096x11008x4096`."""
    fused_work: tuple[str, ...] = ()
    """Short names for what the program computes, such as `bias`, `gelu` and `sum`."""
    saved: float | None = None
    """The microseconds that fusing saves by the estimate, negative if it would cost. None without an estimate."""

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
