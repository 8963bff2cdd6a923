"""The matmuls that Inductor has rewritten before the pass looks. They are read as they are, and never put back, so one
that is not fused reaches Inductor's code generation just as it would have.

Its `woq_int8` pattern takes `mm(x, int8.to(bf16).T) * scales`. With coordinate-descent tuning, a decomposition turns a
matmul with one row into the sum of a float32 product.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import HALVES
from epifuse.torch._nodes import fake, op_name, original_op

_SUMMED_TYPE = "epifuse_summed_type"  # the key, in `Node.meta`, of the type of the matmul that became this sum
_CAST = "convert_element_type"


def mark_summed_matmuls(graph: Graph) -> None:
    """On the joint graph, where each still has the cast that tells its type."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
        if [op_name(user) for user in node.users] == [_CAST] and all(map(_is_from_a_matmul, (node, *node.users))):
            node.meta[_SUMMED_TYPE] = fake(next(iter(node.users))).dtype


def _is_from_a_matmul(node: Node) -> bool:
    return original_op(node) in ("aten.mm.default", "aten.bmm.default")


def is_woq_int8(node: Node) -> bool:
    is_lowering = node.op == "call_function" and hasattr(node.target, "_inductor_lowering_function")
    return is_lowering and getattr(node.target, "__name__", "") == "woq_int8"


def is_hidden_matmul(node: Node) -> bool:
    return bool(hidden_operands(node))


def hidden_type(node: Node) -> torch.dtype:
    """The type that the matmul multiplied, and gave."""
    dtype: torch.dtype = node.meta.get(_SUMMED_TYPE, fake(node).dtype)
    return dtype


def hidden_operands(node: Node) -> list[Node]:
    """A and B, or nothing for any other node. `woq_int8` has B transposed, and a sum may have either in float32."""
    if is_woq_int8(node):
        return [x for name in ("x", "weight") if isinstance(x := node.kwargs[name], Node)]
    if node.meta.get(_SUMMED_TYPE) not in HALVES or op_name(node) != "sum":
        return []
    terms = node.all_input_nodes[0]
    sides = terms.all_input_nodes
    if op_name(terms) != "mul" or [op_name(side) for side in sides] != ["unsqueeze"] * 2:
        return []
    rank = fake(terms).dim()
    if [side.args[1] for side in sides] not in ([rank - 1, rank - 3], [-1, rank - 3]) or node.args[1] != [rank - 2]:
        return []
    wide = [side.all_input_nodes[0] for side in sides]
    narrow = [x.all_input_nodes[0] if op_name(x) == _CAST else x for x in wide]
    return [x if fake(x).dtype == hidden_type(node) else y for x, y in zip(narrow, wide, strict=True)]
