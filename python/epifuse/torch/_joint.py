"""What must be settled on the joint graph, before it is parted into a forward and a backward graph."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from epifuse.torch._aliases import has_backward_pass
from epifuse.torch._expressions import HALVES, Unsupported
from epifuse.torch._graph_edits import add_call
from epifuse.torch._import import import_node
from epifuse.torch._nodes import VIEW_OPS, fake, is_looped, is_tensor, op_name

PINNED = "epifuse_pinned"
"""The key, in `Node.meta`, of work that Inductor must compute."""

_CAST = "convert_element_type"


def prepare_joint_graph(graph: Graph) -> None:
    if has_backward_pass(graph):
        _pin_recomputed_work(graph)
    else:
        keep_stored_casts(graph)


def _pin_recomputed_work(graph: Graph) -> None:
    """The backward pass recomputes cheap values, and meets them with what the forward pass derived from them.

    It looks for a maximum among its elements, and divides exponentials by their sum. A last bit or a rounding that
    differs between the passes then ruins the gradient, so one compiler must compute such values in both.
    """
    waiting = [operand for node in graph.nodes for operand in _sensitive_operands(node)]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node in seen or not (is_looped(node) or op_name(node) in (*VIEW_OPS, "getitem")):
            continue
        seen.add(node)
        waiting += node.all_input_nodes
        try:
            node.meta[PINNED] = not import_node(node).is_exact
        except Unsupported:
            continue


def _sensitive_operands(node: Node) -> Iterator[Node]:
    operands = [x for x in node.all_input_nodes if is_tensor(x) and fake(x).is_floating_point()]
    if op_name(node) in ("eq", "ne") and len(operands) == 2:
        yield from operands
    elif op_name(node) == "exp" and _is_summed(node):
        # Near the maximum, where it matters, subtracting it is exact.
        yield from (
            x for operand in operands for x in (operand.all_input_nodes if op_name(operand) == "sub" else [operand])
        )


def _is_summed(node: Node, steps: int = 6) -> bool:
    """Perhaps after a mask or weights."""
    carriers = [user for user in node.users if op_name(user) in (*VIEW_OPS, _CAST, "mul", "where")]
    is_summed_here = any(op_name(user) in ("sum", "mean") for user in node.users)
    return is_summed_here or (steps > 0 and any(_is_summed(user, steps - 1) for user in carriers))


def keep_stored_casts(graph: Graph) -> None:
    """PyTorch 2.11 would have the readers of `x.half().float()` read `x`, and so need it in memory beside its half.

    A view between the two casts changes nothing, and hides them from that pattern.
    """
    for narrowed in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        if fake(narrowed).dtype in HALVES and len(narrowed.users) > 1:
            for widened in [x for x in narrowed.users if op_name(x) == _CAST and fake(x).dtype == torch.float32]:
                view = add_call(graph, widened, torch.ops.aten.expand.default, narrowed, [-1] * fake(narrowed).dim())
                widened.replace_input_with(narrowed, view)
