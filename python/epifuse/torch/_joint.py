"""What must be settled on the joint graph, before it is parted into a forward and a backward graph."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import HALVES, Unsupported
from epifuse.torch._graph_edits import add_call
from epifuse.torch._import import import_node
from epifuse.torch._nodes import VIEW_OPS, fake, is_looped, is_tensor, op_name

PINNED = "epifuse_pinned"
"""The key, in `Node.meta`, of work that Inductor must compute."""

_CAST = "convert_element_type"


def prepare_joint_graph(graph: Graph) -> None:
    if _has_backward_pass(graph):
        _pin_recomputed_work(graph)
    else:
        keep_stored_casts(graph)


def may_be_overwritten(node: Node) -> bool:
    """Whether it may lie in an input or a result of the forward pass, which can be written to before the backward pass.

    A rewrite must not have that pass read one in the place of a copy.
    """
    if not _has_backward_pass(node.graph):
        return False
    while _may_share_memory(node):
        node = node.all_input_nodes[0]
    is_seen, waiting = node.op != "call_function", [node]
    while waiting and not is_seen:
        users = waiting.pop().users
        is_seen = any(user.op == "output" for user in users)
        waiting += filter(_may_share_memory, users)
    return is_seen and not _is_gradient(node)


def _may_share_memory(node: Node) -> bool:
    """With its operand: a view, or an op that Inductor may find to change nothing."""
    name = op_name(node)
    if name in ("mul", "div", "add", "sub", "pow"):
        numbers = [x for x in node.args if isinstance(x, int | float)]
        return len(node.all_input_nodes) == 1 and numbers == [name not in ("add", "sub")]
    if name == _CAST:
        return fake(node).dtype == fake(node.all_input_nodes[0]).dtype
    return name in (*VIEW_OPS, "getitem", "clone")


def _is_gradient(node: Node) -> bool:
    seen, waiting = {node}, [node]
    while waiting:
        if _is_tangent(source := waiting.pop()):
            return True
        waiting += [operand for operand in source.all_input_nodes if operand not in seen]
        seen.update(source.all_input_nodes)
    return False


def _has_backward_pass(graph: Graph) -> bool:
    return any(map(_is_tangent, graph.find_nodes(op="placeholder")))


def _is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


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
