"""A region as one `epifuse::gemm`: what the compiler says of it, and its place in the graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from epifuse import _core
from epifuse._adapters.torch import DTYPES
from epifuse.torch._expressions import Expr
from epifuse.torch._graph_edits import add_call, add_traced, replace
from epifuse.torch._nodes import Size, fake, hint, static
from epifuse.torch._op import GEMM, launcher, make_spec
from epifuse.torch._printer import Printed
from epifuse.torch._sizes import Sizes
from epifuse.torch._target import Target

aten = torch.ops.aten


@dataclass(frozen=True)
class Fusion:
    """To stand where `origin` does, and give the values of `outputs`."""

    origin: Node
    spec: str
    printed: Printed
    outputs: list[Node]
    target: Target
    is_cutlass: bool

    def check(self) -> None:
        """Raises what running the op would, short of compiling it."""
        op, (arguments, keywords) = launcher(self.spec), self._call()
        if self.is_cutlass:  # visitor trees express less, and refuse as they are made
            op.fused._program.explain(arguments, keywords, self.target.arch)
        for (name, dtype, shape), node in zip(op.fused._program.outputs(arguments, {}), self.outputs, strict=True):
            ours, wanted = getattr(torch, dtype), fake(node)
            is_alike = ours == wanted.dtype or (ours.is_floating_point and wanted.is_floating_point())
            if not is_alike or list(shape) != list(map(hint, wanted.shape)):
                raise AssertionError(f"{name} is {dtype}{list(shape)}, unlike {node}, in\n{op.text}")

    def estimate(self) -> _core.Estimate:
        return launcher(self.spec).fused._program.estimate(*self._call(), self.target.arch)

    def compile(self) -> None:
        """Into the kernel cache, where the first call finds it. nvcc builds CUTLASS's kernels at that call."""
        if not self.is_cutlass:
            launcher(self.spec).fused._program.compiler_logs(*self._call(), self.target.arch)

    def _call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments at the sizes that are being compiled, with layouts for tensors."""
        sizes, device = list(map(hint, self.printed.sizes)), self.target.device
        tensors = [layout_of(_given_for(leaf), device) for leaf in self.printed.tensors]
        out = [_core.Tensor(0, _core.DTYPES.index(x.dtype), *x.at(sizes), device) for x in self.printed.layouts]
        return (*tensors, *sizes[: self.printed.size_parameters]), {"out": tuple(out)}


def make_fusion(
    origin: Node, printed: Printed, outputs: list[Node], options: Mapping[str, Any], target: Target
) -> Fusion:
    # In float32, the program's own results are those that a store rounds.
    spec = make_spec(printed.text, {"out_dtype": "float32", **options}, printed.layouts, printed.size_parameters)
    return Fusion(origin, spec, printed, outputs, target, options["backend"] == "cutlass")


def layout_of(tensor: torch.Tensor, device: int) -> _core.Tensor:
    sizes, strides = list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))
    return _core.Tensor(0, DTYPES.index(tensor.dtype), sizes, strides, device)


def _given_for(leaf: Expr) -> torch.Tensor:
    return fake(leaf.node).new_empty(leaf.shape, dtype=leaf.dtype) if leaf.conversion else fake(leaf.node)


def apply_fusions(graph: Graph, fusions: Sequence[Fusion]) -> None:
    sizes, replacements = Sizes(graph), {}
    for fusion in fusions:
        tensors = [_argument_for(leaf, fusion.origin, sizes) for leaf in fusion.printed.tensors]
        dynamic = [sizes.node_for(size, fusion.origin) for size in fusion.printed.sizes]
        op = add_call(graph, fusion.origin, GEMM, fusion.spec, tensors, dynamic)
        for index, output in enumerate(fusion.outputs):
            replacements[output] = add_call(graph, fusion.origin, operator.getitem, op, index)
    replace(graph, replacements)


def _argument_for(leaf: Expr, origin: Node, sizes: Sizes) -> Node:
    if leaf.conversion:
        converted: Node = add_traced(origin.graph, origin, leaf.conversion, leaf.node)
        return converted
    return _checked(leaf, origin, sizes) if leaf.op == "label" else leaf.node


def _checked(labels: Expr, origin: Node, sizes: Sizes) -> Node:
    """The labels, by way of a gather from 0, 1, 2 and on. One that is out of range then is PyTorch's own error."""

    def given(size: Size) -> int | Node:
        return hint(size) if isinstance(size, int) or static(size) is not None else sizes.node_for(size, origin)

    graph, bound = origin.graph, given(labels.parameters[1])
    like = {"dtype": torch.int64, "device": fake(labels.node).device, "requires_grad": False}
    columns = add_call(graph, origin, torch.ops.prims.iota.default, bound, start=0, step=1, **like)
    table = add_call(graph, origin, aten.expand.default, columns, [*map(given, labels.shape[:-1]), -1])
    return add_call(graph, origin, aten.gather.default, table, -1, labels.node)
