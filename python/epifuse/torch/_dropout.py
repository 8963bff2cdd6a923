"""Dropout, with the language's mask in the place of Inductor's.

That mask is a hash of a seed and of each element's place, and a fused op and Inductor's loops compute the same one. So
the two passes, and any recomputation, agree whichever of them takes the work.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch._functorch import config as autograd_config
from torch._inductor import inductor_prims
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse._pytorch.dropout import dropout_mask
from epifuse.torch._expressions import HALVES
from epifuse.torch._graph_edits import add_call, add_traced, replace
from epifuse.torch._nodes import fake, op_name
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels

aten = torch.ops.aten


def _mask(size: list[Any], p: float, seed: torch.Tensor) -> torch.Tensor:
    return dropout_mask(size, p, seed, seed.device)


torch.library.define("epifuse::dropout_mask", "(SymInt[] size, float p, Tensor seed) -> Tensor")
torch.library.impl("epifuse::dropout_mask", ("cpu", "cuda"), _mask)
torch.library.register_fake("epifuse::dropout_mask", lambda size, p, seed: seed.new_empty(size, dtype=torch.bool))
_MASK = torch.ops.epifuse.dropout_mask.default


def own_masks(graph: Graph, settings: Settings) -> None:
    """On the joint graph, once Inductor has given each draw its seed.

    A reentrant checkpoint runs a graph for inference and then one for training, and needs the same masks from both.
    Their matmuls differ, so every mask becomes ours, whether or not one is near, and keeps the seed that it has.
    """
    replacements, lookups = {}, []
    for mask in graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        if (draw := _draw_of(mask)) and has_fast_kernels(fake(mask).device, settings):
            size, lookup = cast(tuple[Any, Node], draw.args[:2])
            seeds, index = lookup.args
            seed = add_call(graph, mask, aten.select.int, seeds, 0, index)
            replacements[mask] = add_call(graph, mask, _MASK, size, mask.args[1], seed)
            lookups.append(lookup)
    if replacements:
        replace(graph, replacements)
    for lookup in lookups:
        graph.erase_node(lookup)


def keep_seeds(graph: Graph) -> None:
    """For the backward pass. A checkpoint or a memory budget may then compute a mask again, but never draws another."""
    draws = graph.find_nodes(op="call_function", target=inductor_prims.seeds)
    for seeds in draws:
        seeds.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if autograd_config.activation_memory_budget == 0:  # at exactly 0, the partitioner keeps nothing but inputs
            seeds.meta["memory_budget"] = 1e-9
    if draws:
        for node in graph.find_nodes(op="placeholder"):  # PyTorch 2.11 marks a checkpointed draw's sizes, and fails
            node.meta.pop("recompute", None)


def _draw_of(mask: Node) -> Node | None:
    """If the mask is `rand(size, dtype) > p`, as Inductor spells it, and nothing else reads those numbers."""
    numbers, p = cast(tuple[Node, Any], mask.args)
    is_cast = op_name(numbers) == "convert_element_type" and fake(numbers).dtype in (*HALVES, torch.float32)
    draw = numbers.all_input_nodes[0] if is_cast else numbers
    if draw.target is not inductor_prims.random or len(draw.users) > 1 or len(numbers.users) > 1:
        return None
    _, seed, distribution = cast(tuple[Any, Node, str], draw.args)
    is_uniform = distribution == "rand" and seed.target is inductor_prims.lookup_seed
    return draw if is_uniform and isinstance(p, float) and 0 < p < 1 else None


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
