"""Finds work that a graph does twice. Inductor looks for it only in training.

Each quantised or autocast linear layer converts its input for itself. Q, K and V then have three copies of one A.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from epifuse.torch._graph_edits import is_pure, remove_dead_work, replace_operand
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import has_side_effect, op_name

_FARTHEST = 500  # nodes between a value and its repeat; the value lives until then


def share_operands(graph: Graph) -> None:
    """Matmuls read the first of equal operands. Nothing else does, so no result comes to share another's memory."""
    first = first_equals(graph)
    for node in graph.nodes:
        for operand in node.all_input_nodes if op_name(node) in MATMULS else ():
            replace_operand(node, operand, first[operand])
    remove_dead_work(graph)


def first_equals(graph: Graph) -> dict[Node, Node]:
    """For each node, an earlier one that computes the same, or else itself."""
    first: dict[Node, Node] = {}
    seen: dict[Hashable, tuple[Node, int]] = {}
    for position, node in enumerate(graph.nodes):
        first[node] = node
        if has_side_effect(node):
            seen.clear()
        elif is_pure(node) and op_name(node) not in MATMULS:
            # As text, 1 is not 1.0, and 0.0 is not -0.0.
            key = node.target, repr(torch.fx.map_arg((node.args, node.kwargs), first.__getitem__))
            if key in seen and position - seen[key][1] <= _FARTHEST:
                first[node] = seen[key][0]
            else:
                seen[key] = node, position
    return first
