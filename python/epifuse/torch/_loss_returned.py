"""Takes logits that are returned beside their loss, as by a model of transformers, out of the compiled backward pass.

Autograd would hand that pass a full-size gradient for them, all zeros if the caller uses only the loss. So Dynamo's
graph returns them detached, with the layer's input, and they get a node of their own, which runs only if they are used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch.fx import GraphModule, Node

from epifuse.torch._checkpoints import is_in_checkpoint
from epifuse.torch._loss_head import is_large_head
from epifuse.torch._nodes import reach
from epifuse.torch._settings import Settings

_LOSSES = ("cross_entropy", "cross_entropy_loss", "log_softmax", "logsumexp")

are_logits_used = False
"""Whether such a node has run. It costs two more matmuls, so graphs are then compiled again, as they were written."""
may_be_recomputed = False
"""Whether a call was inside a checkpoint, which must recompute the same graph. Graphs then stay as they are."""


class _Logits(torch.autograd.Function):
    """`F.linear`, whose result is known. That comes in a list, so that autograd takes it for a new tensor.

    Autocast's copy of the weight may follow it. Eager saves that copy, so the user may overwrite the original.
    """

    @staticmethod
    def forward(ctx: Any, known: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        logits, multiplied, *_ = *known, weight
        ctx.save_for_backward(x if weight.requires_grad else None, multiplied if x.requires_grad else None)
        ctx.set_materialize_grads(False)
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:  # DDP may pass all of a model's results through one node
            return (None,) * len(ctx.needs_input_grad)
        global are_logits_used
        are_logits_used |= not may_be_recomputed
        (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        _, of_x, of_weight, *of_bias = ctx.needs_input_grad
        return (
            None,
            gradient @ weight if of_x else None,
            rows.t() @ x.flatten(0, -2).to(rows.dtype) if of_weight else None,
            *(rows.sum(0) if is_wanted else None for is_wanted in of_bias),
        )


def detach_logits(module: GraphModule, settings: Settings) -> Callable[[Any], Any] | None:
    """Changes Dynamo's graph. Gives what makes its compiled function that of the graph as it was."""
    graph, tracer = module.graph, getattr(symbolic_convert.tls, "current_tx", None)
    # A package holds the compiled graph, but not what is around it.
    if are_logits_used or tracer is None or tracer.package or torch._functorch.config.bundled_autograd_cache:
        return None
    results: Any = graph.output_node().args[0]
    logits = next(
        (x for x in graph.find_nodes(op="call_function", target=F.linear) if _fits(x, results, settings)), None
    )
    if logits is None:
        return None
    install_guard(AttrSource(tracer.import_source(__name__), "are_logits_used").make_guard(GuardBuilder.CONSTANT_MATCH))
    x, weight, *bias = cast(list[Node], [operand for operand in logits.args if operand is not None])
    known, dtype = [logits], logits.meta["example_value"].dtype
    if weight.meta["example_value"].dtype != dtype:
        with graph.inserting_before(logits):
            known.append(graph.call_method("to", (weight, dtype)))
        logits.update_arg(1, known[1])
    with graph.inserting_before(graph.output_node()):
        detached, *copy = (graph.call_method("detach", (node,)) for node in known)
    graph.output_node().args = ((*(detached if result is logits else result for result in results), x, *copy),)
    module.recompile()
    places = [list(graph.find_nodes(op="placeholder")).index(parameter) for parameter in (weight, *bias)]
    return functools.partial(_with_logits_attached, list(results).index(logits), len(results), places)


def _with_logits_attached(
    index: int, count: int, places: list[int], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        global may_be_recomputed
        may_be_recomputed |= is_in_checkpoint()
        outputs = compiled(*arguments)
        results, (x, *copy) = list(outputs[:count]), outputs[count:]
        with torch.enable_grad():  # the graph may have turned it on for the logits, or off after them
            results[index] = _Logits.apply([results[index], *copy], x, *(arguments[place] for place in places))
        return results

    return run


def _fits(logits: Node, results: Any, settings: Settings) -> bool:
    """Whether they are returned once, with no view of them, and neither they nor their operands are written to."""
    if not isinstance(results, tuple | list) or logits not in results or logits.kwargs:
        return False
    operands: Any = [operand for operand in logits.args if operand is not None]
    tensors: list[Any] = [node.meta.get("example_value") for node in (logits, *operands)]
    if not all(isinstance(each, torch._subclasses.FakeTensor) and each._version == 0 for each in tensors):
        return False
    value, x, weight, *bias = tensors
    return (
        value.requires_grad
        and x.is_contiguous()
        and weight.is_contiguous()
        and all(node.op == "placeholder" for node in operands[1:])
        and (x.dim() > 1, weight.dim(), [each.dim() for each in bias]) == (True, 2, [1] * len(bias))
        and is_large_head(value, settings)
        and any(_name_of(node) in _LOSSES for node in reach(logits, lambda node: node.users))
        and sum(map(results.count, _aliases(logits))) == 1
        and _can_be_a_result(operands[0], not x.dtype == weight.dtype == value.dtype, results)
        and not any(
            _may_write(user) for node in (logits, *operands) for alias in _aliases(node) for user in alias.users
        )
    )


def _can_be_a_result(x: Node, is_autocast: bool, results: Any) -> bool:
    """AOTAutograd makes a view of an input or of a result anew, without the hooks and custom gradients between them.

    And under autocast eager saves copies, so the user may overwrite the original.
    """
    value, held = x.meta["example_value"], [node for node in _aliases(x) if node.op == "placeholder" or node in results]
    is_cut_off = value.requires_grad and value.grad_fn is None and x.op != "placeholder"  # a view under no_grad
    return not is_cut_off and (not held or (held == [x] and not is_autocast))


def _aliases(node: Node) -> list[Node]:
    """Itself too."""
    is_alias: Any = torch._C._is_alias_of  # type: ignore[attr-defined]
    values = {each: each.meta.get("example_value") for each in node.graph.nodes}
    stored = (each for each, value in values.items() if isinstance(value, Tensor) and torch._C._has_storage(value))
    return [each for each in stored if is_alias(values[each], values[node])]


def _may_write(node: Node) -> bool:
    """Perhaps without counting it in a fake tensor's version, as `detach_` and the user's own Triton kernel do."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) or _name_of(node).endswith("_")


def _name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
