"""Drops the clamp before a cast to fp8 from Inductor's kernels. Hopper's own conversion saturates, and keeps NaN.

A clamp that keeps NaN takes six instructions, a quarter of the time of a kernel that norms and quantises.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch.fx import Graph, Node

from epifuse.torch._expressions import FLOATS
from epifuse.torch._graph_edits import add_call, replace
from epifuse.torch._nodes import fake, op_name
from epifuse.torch._target import target_of

_E4M3 = torch.float8_e4m3fn
_GREATEST = torch.finfo(_E4M3).max


def _saturated(x: Tensor) -> Tensor:
    return x.clamp(-_GREATEST, _GREATEST).to(_E4M3)


def _lower(x: Any) -> Any:
    return lowering.to_dtype(x, _E4M3, copy=True)


torch.library.define("epifuse::to_e4m3", "(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
torch.library.impl("epifuse::to_e4m3", ("cpu", "cuda"), _saturated)
torch.library.register_fake("epifuse::to_e4m3", _saturated)
_TO_E4M3 = torch.ops.epifuse.to_e4m3.default
lowering.register_lowering(_TO_E4M3, type_promotion_kind=None)(_lower)


def drop_clamps(graph: Graph) -> None:
    """After fusion, since no region takes the op that it leaves."""
    replacements: dict[Node, Node] = {}
    for cast in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        if fake(cast).dtype == _E4M3 and target_of(fake(cast).device, None).is_hopper and (x := _unclamped(cast)):
            replacements[cast] = add_call(graph, cast, _TO_E4M3, x)
    replace(graph, replacements)


def _unclamped(cast: Node) -> Node | None:
    node, bounds = cast.all_input_nodes[0], {"clamp_min": -_GREATEST, "clamp_max": _GREATEST}
    while bounds:
        if op_name(node) not in bounds or node.args[1] != bounds.pop(op_name(node)):
            return None
        node = node.all_input_nodes[0]
    return node if fake(node).dtype in FLOATS else None
