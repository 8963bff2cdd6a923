"""Dropout after a matmul, with the language's mask in the place of Inductor's.

That mask is a hash of a seed and of each element's place, and a fused op and Inductor's loops compute the same one. So
the two passes, and any recomputation, agree whichever of them takes the work.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config, inductor_prims
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse._pytorch.dropout import dropout_mask
from epifuse.torch._graph_edits import add_call, add_traced, replace
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import VIEW_OPS, fake, is_looped, op_name
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels

aten = torch.ops.aten

_FURTHEST = 24  # nodes between a matmul and its dropout
# Inductor knows attention by its batched matmuls and by its own form of the dropout between them.
_LINEAR = MATMULS - {"bmm", "baddbmm"}


def _mask(size: list[Any], p: float, seed: torch.Tensor) -> torch.Tensor:
    return dropout_mask(size, p, seed, seed.device)


torch.library.define("epifuse::dropout_mask", "(SymInt[] size, float p, Tensor seed) -> Tensor")
torch.library.impl("epifuse::dropout_mask", ("cpu", "cuda"), _mask)
torch.library.register_fake("epifuse::dropout_mask", lambda size, p, seed: seed.new_empty(size, dtype=torch.bool))
_MASK = torch.ops.epifuse.dropout_mask.default


def own_masks(graph: Graph, settings: Settings) -> None:
    """On the joint graph. One draw from PyTorch's generator gives the seeds of all the masks on a device."""
    if config.fallback_random or getattr(config, "align_random_eager", False):
        return
    by_device: dict[torch.device, list[Node]] = {}
    for mask in graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        if _is_dropout_of_a_product(mask) and has_fast_kernels(fake(mask).device, settings):
            by_device.setdefault(fake(mask).device, []).append(mask)
    replacements = {}
    for device, masks in by_device.items():
        seeds = add_call(graph, masks[0], inductor_prims.seeds, len(masks), device)
        _keep_for_backward(seeds)
        for index, mask in enumerate(masks):
            seed = add_call(graph, mask, aten.select.int, seeds, 0, index)
            replacements[mask] = add_call(graph, mask, _MASK, mask.all_input_nodes[0].args[0], mask.args[1], seed)
    draws = [mask.all_input_nodes[0] for mask in replacements]
    replace(graph, replacements)
    for draw in draws:
        graph.erase_node(draw)


def _keep_for_backward(seeds: Node) -> None:
    """A checkpoint or a memory budget may then compute a mask again, but never draws another."""
    seeds.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if autograd_config.activation_memory_budget == 0:  # at exactly 0, the partitioner keeps nothing but inputs
        seeds.meta["memory_budget"] = 1e-9


def _is_dropout_of_a_product(mask: Node) -> bool:
    """`(rand(size) > p) * x`, as PyTorch decomposes it."""
    draw, p = mask.args
    if not isinstance(draw, Node) or draw.target is not aten.rand.default or len(draw.users) > 1:
        return False
    if not isinstance(p, float) or not 0 < p < 1:
        return False
    waiting = [user for user in mask.users if op_name(user) == "mul"]
    for node, _ in zip(waiting, range(_FURTHEST), strict=False):
        if op_name(node) in _LINEAR:
            return True
        if (is_looped(node) or op_name(node) in VIEW_OPS) and node is not mask:
            waiting += [x for x in node.all_input_nodes if x not in waiting]
    return False


def spell_out_masks(graph: Graph) -> None:
    """The masks that no fused op took become integer ops, for Inductor's loops."""
    replacements = {}
    for mask in graph.find_nodes(op="call_function", target=_MASK):
        replacements[mask] = add_traced(graph, mask, functools.partial(_as_called, mask), *mask.all_input_nodes)
    if replacements:
        replace(graph, replacements)


def _as_called(mask: Node, *inputs: Any) -> torch.Tensor:
    given: Any = torch.fx.map_arg(mask.args, dict(zip(mask.all_input_nodes, inputs, strict=True)).__getitem__)
    return _mask(*given)
