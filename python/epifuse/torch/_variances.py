"""Takes the variance of a stored tensor's rows in two passes.

Once the residual's add has moved into a matmul, all that is left of a LayerNorm's kernel is Inductor's running
variance, which divides for every element and takes longer than the memory does. A row's second read is from the cache.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Graph, Node

from epifuse.torch._flow import is_looped
from epifuse.torch._forms import VIEWS, Kind, describe
from epifuse.torch._nodes import arguments, count, fake, op_name, static
from epifuse.torch._rewrite import add_call, replace

aten = torch.ops.aten
_CACHED_LENGTHS = range(1025, 8193)  # Inductor keeps shorter rows in registers, and takes two passes itself
_FEWEST_ROWS = 256  # it would split fewer over several kernels


def take_variances_in_two_passes(graph: Graph) -> None:
    replacements: dict[Node, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        given = arguments(node)
        x, dims = given["self"], given["dim"]
        if given["correction"] != 0 or not given["keepdim"] or not dims or not _has_cached_rows(x, dims):
            continue
        if not _is_stored(x) or any(op_name(user) != "getitem" for user in node.users):
            continue
        mean = add_call(graph, node, aten.mean.dim, x, dims, True)
        centred = add_call(graph, node, aten.sub.Tensor, x, mean)
        squares = add_call(graph, node, aten.mul.Tensor, centred, centred)
        variance = add_call(graph, node, aten.mean.dim, squares, dims, True)
        replacements |= {user: mean if user.args[1] else variance for user in node.users}
    replace(graph, replacements)


def _has_cached_rows(x: Node, dims: list[int]) -> bool:
    tensor = fake(x)
    if tensor.dtype != torch.float32 or tensor.dim() <= len(dims) or not tensor.is_contiguous():
        return False
    if sorted(dim % tensor.dim() - tensor.dim() for dim in dims) != list(range(-len(dims), 0)):
        return False
    length = static(math.prod(tensor.shape[-len(dims) :])) or 0
    return length in _CACHED_LENGTHS and count(x) >= _FEWEST_ROWS * length


def _is_stored(x: Node) -> bool:
    """Otherwise each pass would compute it again."""
    form = describe(x)
    if form and form.kind in (*VIEWS, Kind.COPY, Kind.CAT):
        return all(map(_is_stored, form.operands))
    return not form and not is_looped(x)
