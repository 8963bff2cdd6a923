"""Which nodes of the joint graph may share memory with what the user holds, once Inductor has dropped needless ops."""

from __future__ import annotations

from torch.fx import Graph, Node

from epifuse.torch._nodes import VIEW_OPS, fake, is_looped, is_tensor, op_name, reach, same_shape

# Inductor drops these where they change nothing.
_COPIES = {"clone", "copy", "repeat", "constant_pad_nd", "cat", "slice_scatter", "convert_element_type", "device_put"}
_ROUNDINGS = {"ceil", "floor", "round", "trunc"}
_NEUTRAL_NUMBERS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def has_backward_pass(graph: Graph) -> bool:
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def backward_nodes(graph: Graph) -> set[Node]:
    """Those that depend on the results' gradients."""
    found = set(filter(is_tangent, graph.find_nodes(op="placeholder")))
    for node in graph.nodes if found else ():
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def may_be_overwritten(node: Node) -> bool:
    """Whether it may lie in an input or a result of the forward pass, which can be written to before the backward pass.

    A rewrite must not have that pass read one in the place of a copy.
    """
    if not has_backward_pass(node.graph):
        return False
    is_seen = may_be_returned(node) or any(x.op != "call_function" for x in reach(node, _aliases))
    return is_seen and not any(map(is_tangent, reach(node, lambda x: x.all_input_nodes)))


def may_be_returned(node: Node) -> bool:
    return any(user.op == "output" for alias in reach(node, _aliases) for user in alias.users)


def _aliases(node: Node) -> list[Node]:
    return [*_sources(node), *(user for user in node.users if node in _sources(user))]


def _sources(node: Node) -> list[Node]:
    """The operands whose memory it may turn out to be."""
    name, operands = op_name(node), list(filter(is_tensor, node.all_input_nodes))
    if name in (*VIEW_OPS, "getitem") or getattr(node.target, "is_view", False):
        return node.all_input_nodes[:1]
    if name == "cat" and len(operands) > 1 and all(op_name(x) == "getitem" for x in operands):  # it may undo a split
        return operands
    if name == "copy_":  # Inductor computes what is copied into an input in that input's memory
        return operands
    if name in _NEUTRAL_NUMBERS:
        is_neutral = all(x == _NEUTRAL_NUMBERS[name] for x in node.args if isinstance(x, int | float))
        operands = [x for x in operands if not _is_constant(x)]
        if not is_neutral or sum(x in operands for x in node.args) > 1:
            return []
    elif name not in _COPIES and (name not in _ROUNDINGS or not is_tensor(node) or fake(node).is_floating_point()):
        return []
    return [x for x in operands if fake(x).dtype == fake(node).dtype and same_shape(fake(x).shape, fake(node).shape)]


def _is_constant(node: Node) -> bool:
    steps = reach(node, lambda x: filter(is_tensor, x.all_input_nodes))
    return all(x.op == "get_attr" or is_looped(x) or op_name(x) in VIEW_OPS for x in steps)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)
