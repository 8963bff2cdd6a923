"""Moves an RMSNorm's scale across the matmuls that read it: `(x * r * gain) @ w` becomes `((x * gain) @ w) * r`.

`r` is one number for each row, known only when the whole row is. Without it, the rest is work for the epilogue of the
matmul before, which also sums the squares. No kernel is left for the norm.

This rewrite re-associates, and rounds `x * gain` once, where the normed value was rounded. It is for types with
float32's range: in float16, `x * gain` could overflow or vanish where the normed value does not.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import Expr, Kind, matmul, read
from epifuse.torch._flow import SPARE, Flow, Value
from epifuse.torch._graph_edits import add_call
from epifuse.torch._matmuls import operands_of
from epifuse.torch._nodes import RESHAPES, fake, is_tensor, op_name, same_shape, static

aten, prims = torch.ops.aten, torch.ops.prims
_CAST = "convert_element_type"
_WIDE_RANGE = (torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Norm:
    matmuls: list[Node]
    """All that read it."""
    unscaled: Node
    """Their new A."""
    scale: Node
    """A column."""


def find_norms(graph: Graph) -> list[Norm]:
    """Adds spare nodes, which stay dead code unless an op comes to read them."""
    readers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if op_name(node) in ("mm", "addmm") and len(set(operands_of(node))) == 2:
            a = operands_of(node)[0]
            while op_name(a) in RESHAPES:
                a = a.all_input_nodes[0]
            readers.setdefault(a, []).append(node)
    return [norm for normed, matmuls in readers.items() if (norm := _norm(normed, matmuls))]


def _norm(normed: Node, matmuls: list[Node]) -> Norm | None:
    shape = fake(normed).shape
    if op_name(normed) not in ("mul", _CAST) or not _is_only_their_a(normed, matmuls):
        return None
    if not (width := static(shape[-1])) or any(static(fake(operands_of(x)[0]).shape[-1]) != width for x in matmuls):
        return None
    factors = list(_factors(normed))
    scales = [x for x in factors if op_name(x) == "rsqrt" and same_shape(fake(x).shape, [*shape[:-1], 1])]
    others = [x for x in factors if x not in scales]
    if len(scales) != 1 or not any(same_shape(fake(x).shape, shape) for x in others):
        return None
    if any(fake(x).dtype not in _WIDE_RANGE for x in (normed, *factors)):
        return None

    def add(target: torch._ops.OpOverload, *arguments: object) -> Node:
        node = add_call(normed.graph, normed, target, *arguments)
        node.meta[SPARE] = True
        return node

    def cast(x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else add(prims.convert_element_type.default, x, dtype)

    unscaled = functools.reduce(functools.partial(add, aten.mul.Tensor), (cast(x, torch.float32) for x in others))
    rows = add(aten.reshape.default, cast(unscaled, fake(normed).dtype), [-1, width])
    return Norm(matmuls, rows, add(aten.reshape.default, scales[0], [-1, 1]))


def _is_only_their_a(node: Node, matmuls: list[Node]) -> bool:
    return all(
        _is_only_their_a(user, matmuls)
        if op_name(user) in RESHAPES
        else user in matmuls and operands_of(user)[0] is node and user.args.count(node) == 1
        for user in node.users
    )


def _factors(node: Node) -> Iterator[Node]:
    """Of a product of tensors, through the steps that nothing else reads."""
    operands: Sequence[Any] = node.args[: 1 + (op_name(node) == "mul")]
    if op_name(node) not in ("mul", _CAST) or not all(is_tensor(x) and fake(x).dtype in _WIDE_RANGE for x in operands):
        yield node
        return
    for operand in operands:
        is_step = len(operand.users) == 1 and same_shape(fake(operand).shape, fake(node).shape)
        yield from _factors(operand) if is_step else [operand]


def scaled_afterwards(norm: Norm, flow: Flow) -> dict[Value, Expr]:
    """What each of its products would compute. Empty if one has been rewritten, or a write comes between."""
    expressions = {}
    for product in map(flow.values.__getitem__, norm.matmuls):
        if not product.is_product or not product.users or product.epoch != flow.values[norm.unscaled].epoch:
            return {}
        (a, b), (term, *others) = product.term.operands, product.computes.find(Kind.PRODUCT)
        if others or a.op != "load" or a.node is not operands_of(product.node)[0]:
            return {}
        scaled = matmul(read(norm.unscaled, "load"), b) * read(norm.scale, "load")
        expressions[product] = product.computes.with_part(term, scaled)
    return expressions
