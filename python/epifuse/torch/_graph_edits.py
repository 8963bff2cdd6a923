"""Adds nodes to an FX graph, and switches to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import fwd_only, stable_topological_sort
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.torch._hidden_matmuls import is_woq_int8
from epifuse.torch._import import IMPORTED
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import SPLITS, fake, hint, is_looped, is_tensor, op_name
from epifuse.torch._op import GEMM

_PURE = {
    *IMPORTED,
    *MATMULS,
    *SPLITS,
    "copy",
    "empty",
    "ldexp",
    "lift_fresh_copy",
    "scatter",
    "scatter_add",
    "index_put",
    "cumsum",
}
_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "seq_nr", "custom")
_PARTITIONING = ("ac_graph_id", "partitioner_tag")
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_EDITED = "epifuse_edited"

ADDED = "epifuse_added"
"""The key, in `Node.meta`, of a matmul that the model does not have."""


def add_call(graph: Graph, origin: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node before `origin`, with its fake value and with the same place in the user's source."""
    fake_args, fake_kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    with detect_fake_mode((fake_args, origin.meta.get("val"))) or V.fake_mode:
        value = target(*fake_args, **fake_kwargs)
    with graph.inserting_before(origin):
        node = graph.call_function(target, args, kwargs)
    node.meta = {key: origin.meta[key] for key in (*_PROVENANCE, *_PARTITIONING) if key in origin.meta}
    node.meta |= {"val": value, _EDITED: True}
    if origin.meta.get("recompute") in _RECOMPUTED:  # it stands in a checkpointed region
        node.meta["recompute"] = origin.meta["recompute"]
    return node


def add_traced(graph: Graph, origin: Node, function: Callable[..., Any], *inputs: Node) -> Any:
    """The nodes of a function of tensors, decomposed as Inductor would, before `origin`. Gives those of its results."""
    values = [node.meta["val"] for node in inputs]
    with detect_fake_mode(values) or V.fake_mode, torch.no_grad(), torch._C._DisableAutocast():
        # The tracer tells tensors apart by their identity, and one may be given twice.
        traced = fwd_only(lambda *x: function(*x), [x.detach() if torch.is_tensor(x) else x for x in values]).graph
    made: dict[Node, Any] = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.nodes:
        if node.op == "call_function":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = add_call(graph, origin, node.target, *args, **kwargs)
            # A guard may have fixed a size, and the partitioner takes no node whose value is a plain int.
            if isinstance(size := made[node].meta["val"], int):
                graph.erase_node(made[node])
                made[node] = size
    return torch.fx.map_arg(traced.output_node().args[0], made.__getitem__)


def is_edited(graph: Graph) -> bool:
    """Whether any of our passes has changed how it computes a tensor, before the partition or after."""
    return any(_EDITED in node.meta and is_tensor(node) for node in graph.nodes)


def replace(graph: Graph, replacements: dict[Node, Node]) -> None:
    """The step that changes what a graph computes. Until it is taken, new nodes are dead code."""
    for old, new in replacements.items():
        if is_tensor(old) and _type_of(old) != _type_of(new):
            raise AssertionError(f"{old} is {_type_of(old)}, and its replacement {_type_of(new)}")
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
        new.meta[_EDITED] = True
    if replacements:
        stable_topological_sort(graph)
    remove_dead_work(graph)


def replace_operand(reader: Node, old: Node, new: Node) -> None:
    if new is not old:
        reader.replace_input_with(old, new)
        new.meta[_EDITED] = True


def _type_of(node: Node) -> tuple[torch.dtype, list[int]]:
    return fake(node).dtype, list(map(hint, fake(node).shape))


def remove_dead_work(graph: Graph) -> None:
    """Unlike FX's own sweep, it spares every op that we do not know to be free of effects."""
    for node in reversed(graph.nodes):
        if not node.users and (node.target is GEMM or is_pure(node)):
            graph.erase_node(node)


def is_pure(node: Node) -> bool:
    return op_name(node) in _PURE or is_looped(node) or is_woq_int8(node)
