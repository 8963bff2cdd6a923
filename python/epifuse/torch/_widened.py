"""Multiplies a bfloat16 matrix by a thin float32 one without widening it. peft's adapters are such thin matrices.

A float32 number is exactly the sum of three bfloat16 ones. So the thin operand becomes three side by side, and the
tensor cores read the large one where it lies, in half the bytes. This rewrite re-associates float32 sums, no more.
It works on the joint graph, since the widened copy would otherwise be saved for the backward pass.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from epifuse.torch._aliases import may_be_overwritten
from epifuse.torch._graph_edits import add_call, add_traced, replace
from epifuse.torch._matmuls import operands_of
from epifuse.torch._nodes import RESHAPES, count, fake, has_hint, op_name, static
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels

aten = torch.ops.aten
_THIN = 128  # the most rows or columns
_LARGE = 1 << 20  # elements; the bytes that are spared must pay for two short kernels
_HIGH_BITS = -(1 << 16)
_TRIPLED_DIM = "epifuse_tripled_dim"  # the key, in `Node.meta`, of the dim of a matmul's result that has the parts


@dataclass(frozen=True)
class _Widened:
    """`factor * views(source.float())`"""

    source: Node
    views: list[Node]
    factor: float


def multiply_unwidened(graph: Graph, settings: Settings) -> None:
    replacements: dict[Node, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        if fake(node).dtype != torch.float32 or not has_fast_kernels(fake(node).device, settings):
            continue
        for side, (large, thin) in enumerate((operands_of(node), operands_of(node)[::-1])):
            width, widened = static(fake(node).shape[1 - side]) or 0, _widened(large)
            if widened and 0 < width <= _THIN and (settings.force or count(large) >= _LARGE):
                replacements[node] = _product(node, widened, thin, 1 - side)
                break
    replace(graph, replacements)


def _widened(node: Node) -> _Widened | None:
    views: list[Node] = []
    factor = 1.0
    while fake(node).dtype == torch.float32 and op_name(node) != "convert_element_type":
        number = node.args[1] if op_name(node) == "mul" else None
        if isinstance(number, int | float) and 2**-20 < abs(factor * number) < 2**20:
            factor *= number
        elif op_name(node) in (*RESHAPES, "permute"):
            views.insert(0, node)
        else:
            return None
        node = node.all_input_nodes[0]
    if fake(node).dtype != torch.float32:  # a product with a Python float promotes integers by itself
        return None
    source = node.all_input_nodes[0]
    is_sized = all(has_hint(size) and static(size) != 0 for size in fake(source).shape)
    is_narrow = fake(source).dtype == torch.bfloat16 and not may_be_overwritten(source)
    return _Widened(source, views, factor) if is_narrow and is_sized else None


def _narrow(widened: _Widened, origin: Node) -> Node:
    """The same views of the source. It may have other strides than its widened copy."""
    node = widened.source
    for view in widened.views:
        if op_name(view) in RESHAPES and not fake(node).is_contiguous():
            node = add_call(origin.graph, origin, aten.clone.default, node, memory_format=torch.contiguous_format)
        assert callable(view.target)
        node = add_call(origin.graph, origin, view.target, node, *view.args[1:])
    return node


def _product(origin: Node, widened: _Widened, thin: Node, dim: int) -> Node:
    """`dim` is the result's thin one."""
    graph, large = origin.graph, _narrow(widened, origin)
    parts = add_traced(graph, origin, functools.partial(_parts, dim=dim), thin)
    product = add_call(graph, origin, aten.mm.dtype, *((large, parts) if dim == 1 else (parts, large)), torch.float32)
    product.meta[_TRIPLED_DIM] = dim
    total: Node = add_traced(graph, origin, functools.partial(_total, dim=dim, factor=widened.factor), product)
    return total


def _parts(thin: Tensor, dim: int) -> Tensor:
    """Each is raised by eight bits more than the one before, so that the last bits of tiny numbers fit too."""
    high = _first_eight_bits(thin)
    rest = (thin - high) * 256
    middle = _first_eight_bits(rest)
    return torch.cat([high, middle, (rest - middle) * 256], dim).to(torch.bfloat16)


def _total(product: Tensor, dim: int, factor: float) -> Tensor:
    first, second, third = product.chunk(3, dim)
    # An infinity would meet the other parts' zeros.
    total = torch.where(first.isinf(), first, first + (second + third / 256) / 256)
    return total.contiguous() if factor == 1 else (total * factor).contiguous()


def _first_eight_bits(x: Tensor) -> Tensor:
    """Not by a cast, which Inductor may skip."""
    return (x.view(torch.int32) & _HIGH_BITS).view(torch.float32)


def as_written(matmul: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Its operands, with the types and the shapes that the model gave them."""
    if (dim := matmul.meta.get(_TRIPLED_DIM)) is None:
        return a, b
    a, b = (a, b[:, ::3]) if dim == 1 else (a[::3], b)
    return a.float(), b.float()
