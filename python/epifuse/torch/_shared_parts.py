"""Keeps a value that has other readers out of the memory of a `cat`, where a write to one would reach the other.

Inductor computes a cat's parts in the cat's own buffer, whoever else reads them. It spares the operands of an `mm`, but
only since that fixes their layout, which our ops do not. The write may be the graph's, its caller's, or that of a
backward pass that reuses a saved buffer, so none is looked for.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from epifuse.torch._graph_edits import add_call
from epifuse.torch._nodes import VIEW_OPS, fake, is_tensor, op_name, same_shape
from epifuse.torch._saving import SNAPSHOT

_CATS = ("cat", "constant_pad_nd")  # on a GPU, later releases of PyTorch lower some pads as cats


def copy_shared_parts(graph: Graph) -> None:
    for cat in [node for node in graph.nodes if op_name(node) in _CATS or _is_pattern_of_cats(node)]:
        for part in filter(is_tensor, cat.all_input_nodes):
            if _is_shared(part, cat):
                cat.replace_input_with(part, add_call(graph, cat, SNAPSHOT, part))


def may_lie_in_a_cat(part: Node) -> bool:
    """Not in one with its channels last, which Inductor makes only if it sees them so in a part's fixed layout."""
    return any(op_name(x) == "cat" and fake(x).is_contiguous() and not _is_shared(part, x) for x in part.users)


def _is_shared(part: Node, reader: Node) -> bool:
    """Inductor copies an input by itself, and a view unless it changes nothing."""
    if part.op != "call_function":
        return False
    maker = part.all_input_nodes[0] if op_name(part) == "getitem" else part
    is_its_base = op_name(maker) in VIEW_OPS and same_shape(fake(maker.all_input_nodes[0]).shape, fake(part).shape)
    has_others = any(user is not reader and op_name(user) != "sym_size" for user in part.users)
    return is_its_base or _is_pattern_of_cats(maker) or has_others


def _is_pattern_of_cats(node: Node) -> bool:
    """Inductor's stand-in for a cat with splits or slices. It is lowered to a cat, or to its own operands."""
    return hasattr(node.target, "_inductor_lowering_function") and "cat" in getattr(node.target, "__name__", "")
