"""Lets two matmuls share one padded copy of an operand.

Inductor pads each matmul's operands apart. The backward pass of a layer with an odd width, such as a vocabulary,
multiplies its gradient both as it is and transposed, and so would copy the largest tensor of the model twice.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from epifuse.torch._graph_edits import add_call, replace
from epifuse.torch._nodes import arguments, fake, op_name, static

aten = torch.ops.aten


def share_pads(graph: Graph) -> None:
    """`pad(x.T)` becomes `pad(x).T` where the graph has `pad(x)` already."""
    pads = [pad for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default) if _is_plain(pad)]
    twins = {(pad.args[0], _amounts(pad)): pad for pad in pads if _has_aligned_rows(pad)}
    replacements: dict[Node, Node] = {}
    for pad in pads:
        source, amounts = pad.all_input_nodes[0], _amounts(pad)
        if op_name(source) != "permute" or [dim % 2 for dim in arguments(source)["dims"]] != [1, 0]:
            continue
        twin = twins.get((source.args[0], amounts[2:] + amounts[:2]))
        if twin is not None and twin not in replacements:
            replacements[pad] = add_call(graph, pad, aten.permute.default, twin, [1, 0])
            twins.pop((source, amounts), None)
    replace(graph, replacements)


def _amounts(pad: Node) -> tuple[int | None, ...]:
    return (*map(static, arguments(pad)["pad"]), 0, 0)[:4]


def _is_plain(pad: Node) -> bool:
    """A matrix with zeros around it. Only matmuls read it, so nobody sees its strides."""
    value = arguments(pad)["value"]
    is_zero = isinstance(value, int | float) and value == 0
    for_matmuls = all(op_name(user) in ("mm", "addmm") for user in pad.users)
    return fake(pad).dim() == 2 and is_zero and None not in _amounts(pad) and for_matmuls


def _has_aligned_rows(pad: Node) -> bool:
    length = static(fake(pad).shape[-1])
    return length is not None and length * fake(pad).element_size() % 16 == 0
