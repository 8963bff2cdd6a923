"""Tells the partitioner of the joint graph what to save for the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch._inductor import lowering
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.torch._aliases import backward_nodes, may_be_overwritten
from epifuse.torch._graph_edits import add_call, replace_operand
from epifuse.torch._nodes import VIEW_OPS, is_tensor, op_name

_POLICY = "recompute"
_SAME_MEMORY = (*VIEW_OPS, "detach", "clone")  # Inductor drops a clone that changes nothing


def save(node: Node) -> None:
    """If the backward pass needs it. Like the others here, it leaves what the user's checkpointing has decided."""
    node.meta.setdefault(_POLICY, CheckpointPolicy.MUST_SAVE)


def save_base_instead(view: Node) -> None:
    for each in _with_views(view):
        each.meta.setdefault(_POLICY, CheckpointPolicy.PREFER_RECOMPUTE)


def save_operands_instead(graph: Graph, gathers: list[Node]) -> None:
    """The backward pass picks those rows again, rather than keeping their copy."""
    backward = backward_nodes(graph)
    for gather in gathers:
        if gather in backward or _POLICY in gather.meta or not _is_kept(gather, backward):
            continue
        for operand in filter(is_tensor, gather.all_input_nodes):
            if not may_be_overwritten(operand):
                save(_base(operand))  # or it might be computed again from an input
            else:
                replace_operand(gather, operand, lasting(operand, gather, backward))
        save_base_instead(gather)


def lasting(node: Node, origin: Node, backward: set[Node]) -> Node:
    """The node, or a copy if nothing forbids the user to overwrite it, as `x += layer(x)` does.

    The forward pass must read the copy too, or it may be made only in the backward pass.
    """
    if not may_be_overwritten(node) or _is_kept(_base(node), backward):
        return node
    return add_call(node.graph, origin, SNAPSHOT, node)


def _base(node: Node) -> Node:
    while op_name(node) in _SAME_MEMORY:
        node = node.all_input_nodes[0]
    return node


def _is_kept(node: Node, backward: set[Node]) -> bool:
    return any(not backward.isdisjoint(view.users) for view in _with_views(node))


def _with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        if op_name(user) in VIEW_OPS and is_tensor(user):
            yield from _with_views(user)


torch.library.define("epifuse::snapshot", "(Tensor x) -> Tensor")
torch.library.impl("epifuse::snapshot", "default", torch.clone)
SNAPSHOT = torch.ops.epifuse.snapshot.default
"""A clone that Inductor does not drop."""
lowering.register_lowering(SNAPSHOT, type_promotion_kind=None)(lowering.clone)
