"""Takes the sum in an RMSNorm's gradient one matmul earlier.

The gradient needs each row's sum of `dh * h`, where `h` is the norm's result. With `z = h @ w` and `dh = dz @ w.T`,
that is also the sum of `dz * z`. An activation's gradient has both at hand, so its epilogue can add them up. The rest
of the norm's gradient is then pointwise work for the epilogue of `dz @ w.T`.

This rewrite re-associates: the sum's terms have the roundings of `z` in place of those of `dh`. It divides by no gain.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from epifuse.torch._aliases import may_be_overwritten
from epifuse.torch._estimate import saving_by_norms_gradient
from epifuse.torch._graph_edits import add_traced, replace
from epifuse.torch._nodes import (
    RESHAPES,
    arguments,
    fake,
    is_along_rows,
    is_looped,
    is_tensor,
    op_name,
    same,
    same_shape,
)
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels, target_of

aten = torch.ops.aten
_CAST = "convert_element_type"
_WIDE_RANGE = (torch.bfloat16, torch.float32)
_MOST_FACTOR_STEPS = 8
_DEEPEST = 16  # steps of an activation's gradient


def sum_before_the_matmuls(graph: Graph, settings: Settings) -> None:
    """On the joint graph, which alone has both `h @ w` and `dz @ w.T`."""
    replacements: dict[Node, Node] = {}
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        terms = total.all_input_nodes[0]
        is_wanted = fake(total).dtype == torch.float32 and has_fast_kernels(fake(total).device, settings)
        if (
            fake(terms).dim() > 1
            and is_along_rows(total)
            and is_wanted
            and (earlier := _earlier(total, terms, settings))
        ):
            replacements[total] = earlier
    replace(graph, replacements)


def _earlier(total: Node, terms: Node, settings: Settings) -> Node | None:
    factors, shape = Counter(_factors(terms)), fake(terms).shape
    for gradient in factors:
        pairs = [_forward_of(node) for node in _addends(gradient)]
        if not same_shape(fake(gradient).shape, shape) or not (found := [x for x in pairs if x]) or None in pairs:
            continue
        normed, *others = {_unviewed(z.all_input_nodes[0]) for _, z in found}
        of_normed, rest = Counter(_factors(normed)), factors - Counter([gradient])
        scales = [x for x in of_normed if op_name(x) == "rsqrt" and same_shape(fake(x).shape, [*shape[:-1], 1])]
        if others or len(scales) != 1 or not same_shape(fake(normed).shape, shape):
            continue
        is_scaled = rest == of_normed
        if not ((is_scaled or rest + Counter(scales) == of_normed) and _are_at_hand(found)):
            continue
        if any(may_be_overwritten(z) for _, z in found):
            continue
        target = target_of(fake(total).device, settings.arch)
        if settings.force or saving_by_norms_gradient(_addends(gradient), target) > 0:
            add_up = functools.partial(_row_sums, is_scaled=is_scaled, keepdim=arguments(total)["keepdim"])
            earlier: Node = add_traced(total.graph, total, add_up, scales[0], *(x for pair in found for x in pair))
            return earlier
    return None


def _row_sums(scale: Tensor, *pairs: Tensor, is_scaled: bool, keepdim: bool) -> Tensor:
    products = [dz.float() * z.float() for dz, z in zip(pairs[::2], pairs[1::2], strict=True)]
    sums = functools.reduce(operator.add, products).sum(-1).view(scale.shape)
    if not is_scaled:  # a scale is 0 where the squares overflowed
        sums = torch.where(scale == 0, 0, sums / scale)
    return sums if keepdim else sums.squeeze(-1)


def _factors(node: Node, depth: int = _MOST_FACTOR_STEPS) -> Iterator[Node]:
    operands = node.args[: 1 + (op_name(node) == "mul")]
    is_step = op_name(node) in ("mul", _CAST, "alias") and depth > 0 and fake(node).dtype in _WIDE_RANGE
    nodes = [x for x in operands if isinstance(x, Node) and is_tensor(x) and fake(x).dtype in _WIDE_RANGE]
    if is_step and len(nodes) == len(operands):
        yield from (factor for operand in nodes for factor in _factors(operand, depth - 1))
    else:
        yield node


def _addends(node: Node) -> list[Node]:
    node = _unviewed(node)
    operands = node.all_input_nodes
    is_sum = op_name(node) == "add" and not node.kwargs and len(operands) == len(node.args) == 2
    if is_sum and all(
        is_tensor(x) and len(x.users) == 1 and same_shape(fake(x).shape, fake(node).shape) for x in operands
    ):
        return [addend for operand in operands for addend in _addends(operand)]
    return [node]


def _unviewed(node: Node) -> Node:
    """Through the views that keep the rows."""
    while op_name(node) in RESHAPES and _has_same_rows(node, node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def _has_same_rows(view: Node, source: Node) -> bool:
    return fake(view).dim() > 0 and fake(source).dim() > 0 and same(fake(view).shape[-1], fake(source).shape[-1])


def _forward_of(node: Node) -> tuple[Node, Node] | None:
    """For `dz @ w.T`: `dz`, and `h @ w` if that is the only matmul with this `w`."""
    if node.target is not aten.mm.default or fake(node).dtype != torch.bfloat16 or len(node.all_input_nodes) != 2:
        return None
    dz, transposed = node.all_input_nodes
    if op_name(transposed) != "permute" or transposed.args[1] != [1, 0]:
        return None
    weight = transposed.all_input_nodes[0]
    forward = [x for x in weight.users if x.target is aten.mm.default and x.all_input_nodes[1:] == [weight]]
    return (dz, forward[0]) if len(forward) == 1 and same_shape(fake(forward[0]).shape, fake(dz).shape) else None


def _are_at_hand(pairs: list[tuple[Node, Node]]) -> bool:
    """Whether pointwise work makes every `dz` from every `z` and one more matmul."""
    seen = {dz for dz, _ in pairs}
    for _ in range(_DEEPEST):
        steps = [x for x in seen if is_looped(x) or op_name(x) in (*RESHAPES, "split", "getitem", "slice", "alias")]
        seen.update(operand for step in steps for operand in step.all_input_nodes)
    is_alike = all(same_shape(fake(z).shape, fake(pairs[0][1]).shape) for _, z in pairs)
    results = {z for _, z in pairs}
    return is_alike and results <= seen and any(op_name(x) == "mm" for x in seen - results)
