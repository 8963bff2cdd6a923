"""Runs a model in eager mode or compiled, and keeps all that its caller could see."""

import contextlib
import logging
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.virtualized import V

from epifuse.torch import _loss_returned


@dataclass
class Run:
    tensors: dict = field(default_factory=dict)
    """The results, the gradients and the inputs afterwards, by names such as `gradient of x0 at m=16`."""
    error: Exception | None = None
    warnings: list = field(default_factory=list)
    fused_ops: int = 0


def call(model, function, inputs, m):
    """The tensors of one call, and of its backward pass."""
    results = function(*inputs)
    tensors = dict(zip(model.results, results, strict=True))
    leaves = {f"gradient of {x.name}": leaf for x, leaf in zip(model.inputs, inputs, strict=True) if x.grad}
    if roots := [y for name, y in tensors.items() if y.requires_grad and y.element_size() > 1 and name != model.unused]:
        gradients = torch.autograd.grad(roots, list(leaves.values()), list(map(_seed, roots)), materialize_grads=True)
        tensors |= zip(leaves, gradients, strict=True)
    tensors |= {f"input {x.name}": after for x, after in zip(model.inputs, inputs, strict=True)}
    return {f"{name} at m={m}": tensor.detach() for name, tensor in tensors.items()}


def _seed(result):
    """A gradient of small integers, without a pattern by rows or columns. It is 1 for a scalar."""
    index = torch.arange(result.numel(), device=result.device).view(result.shape)
    return (1 - (index * 2654435761 >> 11) % 4).to(result.dtype)


def _run(model, device, wrap):
    run, (function, inputs) = Run(), model.load()
    function = wrap(function)
    try:
        for m in model.sizes:
            run.tensors |= call(model, function, inputs(m, device), m)
        if device == "cuda":
            torch.cuda.synchronize()
    except Exception as error:
        run.error = error
    return run


def run_eager(model, device):
    return _run(model, device, lambda function: function)


def run_compiled(model, device, backend, options, codegen):
    """Without `codegen`, the graphs that Inductor would lower are run node by node."""
    options = {**options, **dict.fromkeys(model.options, True)}
    fused_ops, passes = [], compile_fx._recursive_post_grad_passes

    def counting(graph, *arguments, **keywords):
        passes(graph, *arguments, **keywords)
        fused_ops.extend(node for node in graph.graph.nodes if str(node.target) == "epifuse.gemm.default")

    handler, records = logging.Handler(logging.WARNING), []
    handler.emit = records.append
    with contextlib.ExitStack() as stack:
        # A cached graph would hide a change to the pass. Kernels are cached by their source.
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(mock.patch.object(logging.getLogger("epifuse.torch"), "handlers", [handler]))
        stack.enter_context(mock.patch.object(compile_fx, "_recursive_post_grad_passes", counting))
        stack.enter_context(mock.patch.object(_loss_returned, "are_logits_used", False))
        if not codegen:
            stack.enter_context(mock.patch.object(compile_fx, "_compile_fx_inner", _node_by_node))
        wrap = torch.compile(backend=backend, options=options, dynamic=model.dynamic)
        run = _run(model, device, wrap)
        if _loss_returned.are_logits_used and not run.error:  # their first gradient is added with a rounding more
            run = _run(model, device, wrap)
    run.warnings, run.fused_ops = list(map(handler.format, records)), len(fused_ops)
    return run


def _node_by_node(graph, inputs, is_inference=False, **_):
    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)

    def run(arguments):
        return torch.fx.Interpreter(graph).run(*arguments)

    run._boxed_call = True
    return run
