"""Moves an RMSNorm's scale across the matmuls that read it: `(x * r * gain) @ w` becomes `((x * gain) @ w) * r`.

`r` is one number for each row, known only when the whole row is. Without it, the rest is work for the epilogue of the
matmul before, which also sums the squares. No kernel is left for the norm.

This rewrite re-associates, and rounds `x * gain` once, where the normed value was rounded. It is for types with
float32's range, which has room for every row whose squares are finite. In float16, `x * gain` could overflow or vanish
where the normed value does not.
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
from epifuse.torch._nodes import RESHAPES, fake, is_along_rows, is_tensor, op_name, same_shape, static

aten, prims = torch.ops.aten, torch.ops.prims
_CAST = "convert_element_type"
_WIDE_RANGE = (torch.bfloat16, torch.float32)
_STEPS_OF_A_MEAN = ("add", "clamp_min", "div", "mul", "mean", "sum", "unsqueeze", _CAST)
_SQUARE_OVERFLOWS = 2.0**64
_LIFT = 2.0**10  # keeps `x * gain` clear of the denormals, which `r` would have raised it from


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
    if len(scales) != 1 or any(fake(x).dtype not in _WIDE_RANGE for x in (normed, *factors)):
        return None
    squared, gains = _squared_by(scales[0]), [x for x in factors if x not in scales]
    x = next((x for x in gains if _uncast(x) is squared), None)
    if x is None or not same_shape(fake(x).shape, shape):
        return None
    gains.remove(x)

    def add(target: torch._ops.OpOverload, *arguments: object, **keywords: object) -> Node:
        node = add_call(normed.graph, normed, target, *arguments, **keywords)
        node.meta[SPARE] = True
        return node

    def cast(x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else add(prims.convert_element_type.default, x, dtype)

    # An element whose square overflows makes `r` 0. It counts as `x * 0` at once, or its products could overflow.
    x = cast(x, torch.float32)
    fits = add(aten.lt.Scalar, add(aten.abs.default, x), _SQUARE_OVERFLOWS)
    times = functools.partial(add, aten.mul.Tensor)
    lift = add(aten.full.default, [], _LIFT, dtype=torch.float32, device=fake(x).device)
    gain = functools.reduce(times, (cast(gain, torch.float32) for gain in gains), lift)
    zero = add(aten.full.default, [], 0.0, dtype=torch.float32, device=fake(x).device)
    unscaled = times(x, add(aten.where.self, fits, gain, zero))
    rows = add(aten.reshape.default, cast(unscaled, fake(normed).dtype), [-1, width])
    return Norm(matmuls, rows, add(aten.reshape.default, times(scales[0], 1 / _LIFT), [-1, 1]))


def _squared_by(scale: Node) -> Node | None:
    """The `x` of `rsqrt(mean(x * x) + eps)`, however the mean and `eps` are spelled."""
    node = scale.all_input_nodes[0]
    while op_name(node) in _STEPS_OF_A_MEAN and is_tensor(node.args[0]) and not any(map(is_tensor, node.args[1:])):
        if op_name(node) in ("mean", "sum") and not is_along_rows(node):
            return None
        node = node.all_input_nodes[0]
    is_square = (op_name(node) == "pow" and node.args[1] == 2) or (op_name(node) == "mul" and len(set(node.args)) == 1)
    return _uncast(node.all_input_nodes[0]) if is_square else None


def _uncast(node: Node) -> Node:
    while op_name(node) == _CAST and fake(node.all_input_nodes[0]).dtype in _WIDE_RANGE:
        node = node.all_input_nodes[0]
    return node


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
