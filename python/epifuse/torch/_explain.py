"""`explain`: plans a model's graphs as the back end would, and stops before Inductor generates code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import Graph, GraphModule

from epifuse.torch._backend import FusionPass, inductor_options
from epifuse.torch._report import Decision, Explanation
from epifuse.torch._settings import Settings


class _Planned(BaseException):
    """Leaves Inductor, past its handlers of errors."""


class DryRun:
    """A back end that records its decisions, and gives the fused graphs to run node by node."""

    def __init__(self, mode: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        self.decisions: list[Decision] = []
        self.graphs: list[GraphModule] = []
        self._patches = inductor_options(mode, options, self._make_pass) | {"fx_graph_cache": False}
        self._patches["fx_graph_remote_cache"] = False

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        with autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):
            return compile_fx(graph, inputs, self._plan, self._patches)

    def _make_pass(self, settings: Settings, earlier: Any) -> FusionPass:
        owner = self

        class Recording(FusionPass):
            def report(self, graph: Graph, decisions: list[Decision]) -> None:
                owner.decisions += decisions
                if graph is owner.graphs[-1].graph:  # its subgraphs have had their turns
                    raise _Planned

        return Recording(settings, earlier)

    def _plan(self, graph: GraphModule, inputs: Sequence[Any], **details: Any) -> Any:
        self.graphs.append(graph)
        try:
            return compile_fx_inner(graph, inputs, **details)
        except _Planned:
            graph.recompile()

        def run(arguments: list[Any]) -> Any:
            return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **keywords: Any,
) -> Explanation:
    """Says, for each matmul of `model(*inputs, **keywords)`, what `torch.compile` would fuse and why it stops there.

    `mode`, `options` and `dynamic` are `torch.compile`'s. The backward graphs are included if a gradient is wanted. The
    model runs once, uncompiled, and `torch.compiler.reset()` is called before and after.
    """
    dry_run = DryRun(mode, options)

    def plan(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        dry_run(GraphModule(graph, copy.deepcopy(graph.graph)), examples)
        return graph.forward

    model = getattr(model, "_orig_mod", model)
    torch.compiler.reset()
    try:
        torch.compile(model, backend=plan, dynamic=dynamic)(*inputs, **keywords)
    finally:
        torch.compiler.reset()
    return Explanation(tuple(dry_run.decisions))
