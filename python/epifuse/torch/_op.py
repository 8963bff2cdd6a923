"""The op `epifuse::gemm`, and what compiled code calls at run time.

An op's first argument, its spec, holds all that defines it. A graph that comes from Inductor's cache, in a process that
never planned it, needs nothing else.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _RecordFunctionFast

import epifuse

log = logging.getLogger("epifuse.torch")


class Layout(NamedTuple):
    """An output's. A dynamic size or stride is named s0, s1 and on, after its place among the op's sizes."""

    dtype: str
    sizes: list[int | str]
    strides: list[int | str]
    over: int | None = None
    """The place among the op's tensors of a cache, which the output is but for some rows."""

    def at(self, sizes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        def known(entries: list[int | str]) -> list[Any]:
            return [entry if isinstance(entry, int) else sizes[int(entry[1:])] for entry in entries]

        return known(self.sizes), known(self.strides)


def make_spec(text: str, options: dict[str, Any], layouts: Sequence[Layout], size_parameters: int) -> str:
    return json.dumps({"program": text, "options": options, "outputs": layouts, "sizes": size_parameters})


class Launcher:
    """Runs one spec."""

    def __init__(self, spec: str) -> None:
        fields = json.loads(spec)
        self.text: str = fields["program"]
        self.fused = epifuse.fuse(self.text, **fields["options"])
        self.layouts = [Layout(*layout) for layout in fields["outputs"]]
        self.size_parameters: int = fields["sizes"]
        """How many of the op's sizes the program takes."""
        self._run = self.fused._program.launch
        self._event = f"epifuse::{self.fused.__name__}"
        self._refused: set[Hashable] = set()

    def __call__(self, *arguments: Any, out: tuple[torch.Tensor | None, ...]) -> None:
        """The entry for Inductor's code, which owns the outputs. It skips the dispatcher, but shows in a profile."""
        with _RecordFunctionFast(self._event):
            self.run(arguments, out)

    def run(self, arguments: tuple[Any, ...], out: tuple[torch.Tensor | None, ...]) -> None:
        """The program was compiled at one set of sizes, perhaps on another machine. Where it fails, PyTorch runs it."""
        if self._refused and _sizes_of(arguments) in self._refused:
            self._run_in_pytorch(arguments, out)
            return
        try:
            self._run(arguments, out)
        except torch.OutOfMemoryError:
            raise
        except epifuse.Error as refusal:
            self._run_in_pytorch(arguments, out)  # bad data, such as an index, raises PyTorch's own error here
            _warn_of_slow_path(first_line(refusal))
            self._refused.add(_sizes_of(arguments))

    def _run_in_pytorch(self, arguments: tuple[Any, ...], out: tuple[torch.Tensor | None, ...]) -> None:
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            results = self.fused.reference(*arguments)
        for target, result in zip(out, results if isinstance(results, tuple) else [results], strict=True):
            if target is not None:
                target.copy_(result)


@functools.lru_cache(maxsize=4096)
def launcher(spec: str) -> Launcher:
    return Launcher(spec)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _sizes_of(arguments: tuple[Any, ...]) -> Hashable:
    return tuple(x.shape if isinstance(x, torch.Tensor) else x for x in arguments)


@functools.lru_cache(maxsize=256)
def _warn_of_slow_path(cause: str) -> None:
    log.warning("A fused op runs unfused, in eager PyTorch: %s", cause)


def _allocate(spec: str, tensors: list[torch.Tensor], sizes: list[Any]) -> list[torch.Tensor]:
    return [
        torch.empty_strided(*layout.at(sizes), dtype=getattr(torch, layout.dtype), device=tensors[0].device)
        for layout in launcher(spec).layouts
    ]


def _gemm(spec: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    op, out, tensors = launcher(spec), _allocate(spec, tensors, sizes), list(tensors)
    for layout, result in zip(op.layouts, out, strict=True):
        if layout.over is not None:  # only the lowering may write to an input
            tensors[layout.over] = result.copy_(tensors[layout.over])
    op.run((*tensors, *sizes[: op.size_parameters]), tuple(out))
    return out


# The op exists only in graphs that autograd is done with.
torch.library.define("epifuse::gemm", "(str spec, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
torch.library.impl("epifuse::gemm", ("cpu", "cuda"), _gemm)
torch.library.register_fake("epifuse::gemm", _allocate)
GEMM = torch.ops.epifuse.gemm.default
