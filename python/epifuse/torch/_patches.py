"""A convolution over patches that do not overlap is a matmul. It is how a vision transformer begins.

With an image's three channels cuDNN has no fast kernel for it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from epifuse.torch._expressions import HALVES
from epifuse.torch._graph_edits import add_traced, replace
from epifuse.torch._nodes import arguments, fake, has_hint, hint, op_name, same_shape, static
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels

_ALIGNED_CHANNELS = 8


def multiply_patches(graph: Graph, settings: Settings) -> None:
    replacements: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if op_name(node) not in ("convolution", "convolution_backward") or not _is_over_patches(node, settings):
            continue
        given = arguments(node)
        if op_name(node) == "convolution":
            operands = [given[name] for name in ("input", "weight", "bias") if given[name] is not None]
            replacements[node] = _like(node, add_traced(graph, node, _convolution, *operands))
        elif not given["output_mask"][0]:  # pixels seldom need a gradient
            for result in node.users:
                gradient = _bias_gradient if result.args[1] == 2 else _weight_gradient
                if result.users:
                    operands = [given[name] for name in ("grad_output", "input", "weight")]
                    replacements[result] = _like(result, add_traced(graph, node, gradient, *operands))
    replace(graph, replacements)


def _is_over_patches(node: Node, settings: Settings) -> bool:
    given = arguments(node)
    x, weight = fake(given["input"]), fake(given["weight"])
    channels, *kernel = map(static, weight.shape[1:])
    is_plain = not given["transposed"] and static(given["groups"]) == 1
    is_plain &= set(map(static, given["padding"])) == {0} and set(map(static, given["dilation"])) == {1}
    if not is_plain or None in kernel or kernel != list(map(static, given["stride"])) or set(kernel) == {1}:
        return False
    # A float32 convolution may use tf32 where a matmul may not.
    is_slow = x.dtype in HALVES and channels is not None and channels % _ALIGNED_CHANNELS != 0
    is_sized = all(has_hint(size) and static(size) != 0 for size in x.shape)
    return is_slow and is_sized and has_fast_kernels(x.device, settings)


def _like(old: Node, new: Node) -> Node:
    """The views that follow rely on the strides."""
    if same_shape(fake(old).stride(), fake(new).stride()):
        return new
    order = sorted(range(fake(old).dim()), key=lambda dim: -hint(fake(old).stride()[dim]))
    back = [order.index(dim) for dim in range(len(order))]
    copy: Node = add_traced(old.graph, old, lambda x: x.permute(order).contiguous().permute(back), new)
    return copy


def _patches(x: Tensor, kernel: Sequence[int]) -> Tensor:
    """[batch, places..., the elements of a patch]"""
    for dim, size in enumerate(kernel):
        places = x.shape[2 + 2 * dim] // size
        x = torch.unflatten(x.narrow(2 + 2 * dim, 0, places * size), 2 + 2 * dim, (places, size))
    return x.permute(0, *range(2, x.dim(), 2), *range(1, x.dim(), 2)).flatten(1 + len(kernel))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    patches = _patches(x, weight.shape[2:])
    rows = F.linear(patches.flatten(0, -2), weight.flatten(1), bias)
    return rows.view(*patches.shape[:-1], weight.shape[0]).movedim(-1, 1)


def _weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    rows = gradient.movedim(1, -1).flatten(0, -2)
    return (rows.t() @ _patches(x, weight.shape[2:]).flatten(0, -2)).view(weight.shape)


def _bias_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return gradient.sum([0, *range(2, gradient.dim())])
