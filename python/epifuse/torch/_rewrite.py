"""Puts planned fusions into the FX graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from epifuse.torch._flow import is_looped
from epifuse.torch._forms import DESCRIBED
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import fake, hint, op_name
from epifuse.torch._op import GEMM
from epifuse.torch._planner import Fusion, SizeSource

_PURE = {*DESCRIBED, *MATMULS, "split", "split_with_sizes", "unbind"}
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "seq_nr", "custom")


def add_call(graph: Graph, origin: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node before `origin`, with its fake value and with the same place in the user's source."""
    fake_args, fake_kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    with V.fake_mode:
        value = target(*fake_args, **fake_kwargs)
    with graph.inserting_before(origin):
        node = graph.call_function(target, args, kwargs)
    node.meta = {key: origin.meta[key] for key in _PROVENANCE if key in origin.meta} | {"val": value}
    return node


def replace(graph: Graph, replacements: dict[Node, Node]) -> None:
    """The one step that changes what a graph computes. Until it is taken, new nodes are dead code."""
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    stable_topological_sort(graph)
    remove_dead_work(graph)


def remove_dead_work(graph: Graph) -> None:
    """Unlike FX's own sweep, it spares every op that we do not know to be free of effects."""
    for node in reversed(graph.nodes):
        if not node.users and (node.target is GEMM or op_name(node) in _PURE or is_looped(node)):
            graph.erase_node(node)


def apply_fusions(graph: Graph, fusions: Sequence[Fusion]) -> None:
    replacements = {}
    for fusion in fusions:
        sizes = [_size_node(graph, fusion.matmul, source) for source in fusion.sizes]
        parts = [_as_matrix(graph, fusion.matmul, part) for part in fusion.parts_of_a]
        op = add_call(graph, fusion.matmul, GEMM, fusion.spec, [*parts, *fusion.tensors], sizes)
        for index, output in enumerate(fusion.outputs):
            replacements[output] = add_call(graph, fusion.matmul, operator.getitem, op, index)
    replace(graph, replacements)


def _as_matrix(graph: Graph, origin: Node, part: Node) -> Node:
    return add_call(graph, origin, torch.ops.aten.reshape.default, part, [-1, hint(fake(part).shape[-1])])


def _size_node(graph: Graph, origin: Node, source: SizeSource) -> Node:
    return (
        source.node
        if source.dim is None
        else add_call(graph, origin, torch.ops.aten.sym_size.int, source.node, source.dim)
    )
