"""The op `epifuse::gemm`, and what compiled code calls at run time.

An op's first argument, its spec, holds all that defines it. A graph that comes from Inductor's cache, in a process that
never planned it, needs nothing else.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _RecordFunctionFast

import epifuse

log = logging.getLogger("epifuse.torch")


class Layout(NamedTuple):
    """An output's. The sizes and strides are Python lists of expressions over s0, s1 and on."""

    dtype: str
    sizes: str
    strides: str


def make_spec(text: str, options: dict[str, Any], layouts: Sequence[Layout], size_count: int, a_in_parts: bool) -> str:
    fields = {"program": text, "options": options, "outputs": layouts, "sizes": size_count}
    return json.dumps(fields | {"a_in_parts": a_in_parts})


class Launcher:
    """Runs one spec."""

    def __init__(self, spec: str) -> None:
        fields = json.loads(spec)
        self.text: str = fields["program"]
        self.fused = epifuse.fuse(self.text, **fields["options"])
        layouts = [Layout(*layout) for layout in fields["outputs"]]
        self._dtypes = [getattr(torch, layout.dtype) for layout in layouts]
        sizes = ", ".join(f"s{index}" for index in range(fields["sizes"]))
        pairs = ", ".join(f"({layout.sizes}, {layout.strides})" for layout in layouts)
        self._layouts: Callable[..., Any] = eval(f"lambda {sizes}: [{pairs}]", {})
        self._a_in_parts: bool = fields.get("a_in_parts", False)
        self._run = self.fused._program.run
        self._event = f"epifuse::{self.fused.__name__}"

    def __call__(self, *arguments: Any, out: tuple[torch.Tensor | None, ...]) -> None:
        """The entry for Inductor's code, which owns the outputs. It skips the dispatcher, but shows in a profile."""
        with _RecordFunctionFast(self._event):
            self.run(arguments, out)

    def grouped(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The op's arguments, as the program takes them."""
        return (arguments[:2], *arguments[2:]) if self._a_in_parts else arguments

    def run(self, arguments: tuple[Any, ...], out: tuple[torch.Tensor | None, ...]) -> None:
        arguments = self.grouped(arguments)
        try:
            self._run(arguments, {"out": out})
        except epifuse.ProgramError as refusal:
            # The program was checked at one set of sizes. It is rare that others cannot run as one pass.
            _warn_of_slow_path(self.text, str(refusal).splitlines()[0])
            _run_in_pytorch(self.text, arguments, out)

    def allocate(self, like: torch.Tensor, sizes: Sequence[Any]) -> list[torch.Tensor]:
        layouts = zip(self._layouts(*sizes), self._dtypes, strict=True)
        return [torch.empty_strided(*layout, dtype=dtype, device=like.device) for layout, dtype in layouts]


@functools.lru_cache(maxsize=4096)
def launcher(spec: str) -> Launcher:
    return Launcher(spec)


@functools.lru_cache(maxsize=256)
def _warn_of_slow_path(text: str, reason: str) -> None:
    log.warning("At some sizes this program runs unfused (%s):\n%s", reason, text)


def _run_in_pytorch(text: str, arguments: tuple[Any, ...], out: tuple[torch.Tensor | None, ...]) -> None:
    """Printed programs are PyTorch too, once their floats are float32."""
    names = {name: getattr(torch.ops.aten, name) for name in ("gelu_backward", "silu_backward")}
    names |= {"torch": torch, "F": torch.nn.functional}
    defined: dict[str, Callable[..., Any]] = {}
    exec(text, names, defined)
    if isinstance(arguments[0], tuple):
        arguments = (torch.cat(arguments[0], 1), *arguments[1:])
    a, b, *inputs = (x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in arguments)
    with torch.device(a.device), torch.autocast(a.device.type, enabled=False):
        accum = a @ b if a.is_floating_point() else (a.double() @ b.double()).int()
        results = defined.popitem()[1](accum, *inputs)
    for target, result in zip(out, results if isinstance(results, tuple) else [results], strict=True):
        if target is not None:
            target.copy_(result)


def _allocate(spec: str, tensors: list[torch.Tensor], sizes: list[Any]) -> list[torch.Tensor]:
    return launcher(spec).allocate(tensors[0], sizes)


def _gemm(spec: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    out = _allocate(spec, tensors, sizes)
    launcher(spec).run((*tensors, *sizes), tuple(out))
    return out


# `tensors` are A or its two parts, B, and the program's inputs.
# The op exists only in graphs that autograd is done with.
torch.library.define("epifuse::gemm", "(str spec, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
torch.library.impl("epifuse::gemm", ("cpu", "cuda"), _gemm)
torch.library.register_fake("epifuse::gemm", _allocate)
GEMM = torch.ops.epifuse.gemm.default
