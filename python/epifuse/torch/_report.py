"""What became of each matmul, for `explain` and the log."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary

import torch
from torch.fx import Node

OUR_FOLDERS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<eval_with_key>"


def source_line(stack: Iterable[FrameSummary]) -> str:
    """The innermost line that is neither PyTorch's nor this package's, as `model.py:12`."""
    frames = [frame for frame in stack if not frame.filename.startswith(OUR_FOLDERS)]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def where_of(node: Node) -> str:
    """The path of the module that made the node, and its source line unless the module is one of PyTorch's own.

    A node of a backward graph has the place of the forward op that it differentiates.
    """
    # Where Inductor joins a backward product to a sum of gradients, only the transpose of B still has the module.
    if "fwd_nn_module_stack" not in node.meta:
        node = next((x for x in node.all_input_nodes[-1:] if "fwd_nn_module_stack" in x.meta), node)
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source, kind = next(reversed(modules.values()), ("", None))
    # Dynamo spells a path as the Python that reaches it: L['self']._modules['layers'][0].mlp
    steps = re.findall(r"\w+", re.sub(r"^[LG](\['(self|__self__|fn)'\]|\['args'\]\[0\])?", "", source))
    path = ".".join(step for step in steps if step not in ("_modules", "_orig_mod"))
    if path and getattr(kind, "__module__", "").startswith("torch.nn."):
        return path
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    line = source_line(FrameSummary(file, int(number), "", lookup_line=False) for file, number in frames)
    return f"{path} {line}".strip() or getattr(kind, "__name__", node.name)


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
    backward: bool = False
    """Whether it is in the backward pass. Only `explain` says."""

    def __str__(self) -> str:
        details = [f"absorbs {', '.join(self.absorbed)}"] if self.absorbed else []
        details += [*self.program.splitlines(), *(f"stops at {stop}" for stop in self.stops)]
        verdict = f"{self.matmul}: {'fused' if self.fused else 'left to Inductor'}, {self.reason}"
        return "\n".join([verdict, *(textwrap.indent(line, "    ") for line in details)])
