"""Keeps a value that has other readers out of the memory of a `cat`, where a write to one would reach the other.

Inductor computes a cat's parts in the cat's own buffer, whoever else reads them. It spares the operands of an `mm`, but
only since that fixes their layout, which a fused op does not.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from epifuse.torch._graph_edits import add_call
from epifuse.torch._nodes import VIEW_OPS, op_name, reach
from epifuse.torch._saving import SNAPSHOT


def copy_shared_parts(graph: Graph) -> None:
    for cat in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        is_written = any(_may_write(*use) for use in _uses(cat))
        for part in (x for x in cat.all_input_nodes if x.op == "call_function"):
            others = [(view, user) for view, user in _uses(part) if user is not cat]
            if others and (is_written or any(_may_write(*use) for use in others)):
                cat.replace_input_with(part, add_call(graph, cat, SNAPSHOT, part))


def _uses(node: Node) -> list[tuple[Node, Node]]:
    """Each view of its memory, with each op that takes that view and is none itself."""
    views = list(reach(node, _views_and_base))
    return [(view, user) for view in views for user in view.users if user not in views]


def _views_and_base(node: Node) -> list[Node]:
    base = node.all_input_nodes[:1] if op_name(node) in VIEW_OPS else []
    return [*base, *(user for user in node.users if op_name(user) in VIEW_OPS)]


def _may_write(operand: Node, user: Node) -> bool:
    """Once Inductor has made it work in place. An unknown op may be a user's kernel or a collective."""
    if not (name := op_name(user)):
        return user.op != "output"
    return name.startswith("_foreach") or (name.endswith(("index_put", "scatter")) and user.args[0] is operand)
