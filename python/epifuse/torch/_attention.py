"""Removes the copies and masks that lie between a layer's projections and its attention, where they change nothing.

Once it is compiled, a model of transformers no longer asks whether its mask is just the causal one. It builds the mask
for every layer, and because there is a mask, it copies K and V once for each head of Q.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from epifuse.torch._aliases import may_be_overwritten
from epifuse.torch._graph_edits import add_call, add_traced, is_pure, replace
from epifuse.torch._nodes import RESHAPES, arguments, fake, is_tensor, op_name, reach, same, same_shape, static
from epifuse.torch._repeats import first_equals
from epifuse.torch._settings import Settings
from epifuse.torch._target import has_fast_kernels

aten = torch.ops.aten
# By the name of each kernel's mask.
_MASKS = {"cudnn_attention": "attn_bias", "efficient_attention": "attn_bias", "flash_attention_for_cpu": "attn_mask"}
_WITH_SHARED_HEADS = ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")
_ALIGNMENT = 8  # elements
_CPU_VECTOR = 16  # with fewer keys and no mask, the CPU's kernel gives 0 for a row of NaNs


class _Mask(enum.Enum):
    NOTHING = enum.auto()
    CAUSAL = enum.auto()
    OTHER = enum.auto()


def pack_masks(module: GraphModule, settings: Settings) -> None:
    """On Dynamo's graph, before PyTorch picks a kernel. Its fused ones refuse a mask whose rows are not contiguous.

    Such a mask hides whole rows or nothing, and for a hidden row they do not give what the unfused kernel does.
    """
    hides_nothing = functools.cache(_hides_nothing)  # every layer has the same mask
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        for node in each.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            value = mask.meta.get("example_value") if isinstance(mask, Node) else None
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.dim() == 0:
                continue
            if same(value.stride()[-1], 0) and has_fast_kernels(value.device, settings) and hides_nothing(mask):
                with each.graph.inserting_before(node):
                    packed = each.graph.call_method("contiguous", (mask,))
                node.replace_input_with(mask, packed)
                each.recompile()


def _hides_nothing(mask: Node) -> bool:
    """Of a node of Dynamo's graph, whose ops are traced to ATen's to tell whether they may run now."""
    while mask.target == "expand":  # whose sizes may be dynamic
        mask = mask.all_input_nodes[0]
    graph, copies = Graph(), dict[Node, Node]()
    for node in _steps_to(mask):
        value = node.meta.get("example_value")
        if node.op not in ("call_function", "call_method") or not isinstance(value, FakeTensor) or value._version:
            return False
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[mask])
    with mask.meta["example_value"].fake_mode:
        (traced,) = fwd_only(GraphModule({}, graph), []).graph.output_node().all_input_nodes
    with _disable_current_modes():
        value = _computed(traced)
        return value is not None and bool(value.all() if value.dtype == torch.bool else not value.any())


def simplify_attention(graph: Graph, settings: Settings) -> None:
    """On the joint graph. A kernel and its backward one are each right by themselves, so each is changed alone."""
    kernels = {
        node: op_name(node).removeprefix("_scaled_dot_product_").removesuffix("_backward")
        for node in graph.nodes
        if op_name(node).startswith("_scaled_dot_product_")
        and has_fast_kernels(fake(node.all_input_nodes[0]).device, settings)
    }
    if not kernels:
        return
    first, classify = first_equals(graph), functools.cache(_classify)
    replacements: dict[Node, Node] = {}
    for node, kernel in kernels.items():
        if kernel in _MASKS and (mask := arguments(node)[_MASKS[kernel]]) is not None:
            _drop_mask(node, _MASKS[kernel], classify(first[mask], kernel))
        if kernel in _WITH_SHARED_HEADS:
            replacements |= _share_heads(node)
    replace(graph, replacements)


def _with_arguments(node: Node, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    assert isinstance(node.target, torch._ops.OpOverload)
    args, kwargs = [], dict(node.kwargs)
    for index, parameter in enumerate(node.target._schema.arguments):
        given = node.args[index] if index < len(node.args) else kwargs.pop(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            args.append(changes.get(parameter.name, given))
        elif (value := changes.get(parameter.name, given)) is not None:
            kwargs[parameter.name] = value
    return tuple(args), kwargs


def _drop_mask(node: Node, name: str, mask: _Mask) -> None:
    given = arguments(node)
    key = fake(given["key"])
    if key.is_cpu and (static(key.shape[-2]) or 0) < _CPU_VECTOR:
        return
    is_square = same(fake(given["query"]).shape[-2], key.shape[-2])
    # A causal kernel may scale its scores after it has set the hidden ones to -inf.
    is_positive = given["scale"] is None or (isinstance(given["scale"], int | float) and given["scale"] > 0)
    if mask is _Mask.NOTHING or (mask is _Mask.CAUSAL and is_square and is_positive):
        node.args, node.kwargs = _with_arguments(
            node, is_causal=given["is_causal"] or mask is _Mask.CAUSAL, **{name: None}
        )


def _classify(mask: Node, kernel: str) -> _Mask:
    with _disable_current_modes():
        if (bias := _computed(mask)) is None:
            return _Mask.OTHER
        bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride()[:-2])]
        if not bias.any():
            return _Mask.NOTHING
        # float16's least number is too near to the scores to hide them for certain, but for cuDNN it is what PyTorch
        # makes of False.
        least = -math.inf if bias.dtype == torch.float16 else torch.finfo(bias.dtype).min
        least = torch.finfo(torch.float16).min if kernel == "cudnn_attention" else least
        is_seen = torch.ones(bias.shape[-2:], dtype=torch.bool, device=bias.device).tril()
        is_causal = bias.shape[-2] == bias.shape[-1] and torch.where(is_seen, bias == 0, bias <= least).all()
        return _Mask.CAUSAL if is_causal else _Mask.OTHER


def _computed(mask: Node) -> torch.Tensor | None:
    """Its value, if it depends on no input."""
    steps, values = _steps_to(mask), dict[Node, Any]()
    if not all(map(_is_computable, steps)):
        return None
    for node in steps:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs) if callable(node.target) else _constant(node)
    return cast(torch.Tensor, values[mask])


def _steps_to(mask: Node) -> list[Node]:
    return sorted(reach(mask, lambda node: node.all_input_nodes))


def _is_computable(node: Node) -> bool:
    if node.op == "get_attr":
        return type(_constant(node)) is torch.Tensor and _constant(node).dim() == 0
    is_fixed = not is_tensor(node) or all(static(size) is not None for size in fake(node).shape)
    return is_fixed and is_pure(node)


def _constant(node: Node) -> Any:
    return getattr(node.graph.owning_module, str(node.target), None)


def _share_heads(node: Node) -> dict[Node, Node]:
    """The kernel takes K and V with fewer heads than Q. Its backward one then sums their gradients itself."""
    given = arguments(node)
    key, value = _unrepeated(given["key"]), _unrepeated(given["value"])
    if key is None or value is None or not same(fake(key).shape[1], fake(value).shape[1]):
        return {}
    results: dict[Any, Node] = {user.args[1]: user for user in node.users if user.users}
    is_backward = op_name(node).endswith("_backward")
    sums = {index: _sum_over_repeats(results[index], key) for index in (1, 2) if is_backward and index in results}
    if None in sums.values():
        return {}
    add = functools.partial(add_call, node.graph, node)
    args, kwargs = _with_arguments(node, key=add(aten.squeeze.dim, key, 2), value=add(aten.squeeze.dim, value, 2))
    if not is_backward:
        node.args, node.kwargs = args, kwargs
        return {}
    assert callable(node.target)
    new, replacements = add(node.target, *args, **kwargs), {}
    for index, result in results.items():
        gradient = add(operator.getitem, new, index)
        if total := sums.get(index):
            replacements[total] = add_traced(node.graph, node, lambda x: x.unsqueeze(2).contiguous(), gradient)
        else:
            replacements[result] = gradient
    return replacements


def _unrepeated(node: Node) -> Node | None:
    """[batch, heads, 1, tokens, width], if the node has each of those heads several times in a row."""
    shape = fake(node).shape
    for names in (RESHAPES, ("clone",), ("expand",)):
        if op_name(node) not in names:
            return None
        repeated, node = fake(node), node.all_input_nodes[0]
    source = fake(node)
    if source.dim() != 5 or repeated.dim() != 5 or may_be_overwritten(node):
        return None
    (batch, _, *rest), (heads, repeats) = shape, repeated.shape[1:3]
    if not all(same_shape(x.shape, [batch, heads, size, *rest]) for x, size in ((source, 1), (repeated, repeats))):
        return None
    *steps, last = (stride for size, stride in zip(source.shape, source.stride(), strict=True) if not same(size, 1))
    is_aligned = all(same(x % _ALIGNMENT, 0) for x in (*steps, source.storage_offset()))
    return node if is_aligned and same(last, 1) and not any(same(step, 0) for step in steps) else None


def _sum_over_repeats(gradient: Node, source: Node) -> Node | None:
    view, *others = gradient.users
    if others or op_name(view) not in RESHAPES or len(view.users) != 1 or fake(view).dim() != 5:
        return None
    (total,) = view.users
    is_sum = total.target is aten.sum.dim_IntList and arguments(total)["dim"] == [2] and fake(total).dim() == 5
    is_alike = is_sum and fake(total).dtype == fake(gradient).dtype and fake(total).is_contiguous()
    return total if is_alike and same_shape(fake(total).shape[:4], fake(source).shape[:4]) else None
