"""The back end: Inductor, with one more pass after its own."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule

import epifuse
from epifuse.torch import _lowering
from epifuse.torch._cats import push_through_cats
from epifuse.torch._long_rows import long_rows_in_registers
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import op_name
from epifuse.torch._op import log
from epifuse.torch._pads import share_pads
from epifuse.torch._planner import Planner
from epifuse.torch._report import Decision
from epifuse.torch._rewrite import apply_fusions, remove_dead_work
from epifuse.torch._settings import Settings, read_options

_HOOK = "post_grad_custom_post_pass"

_lowering.register()


class FusionPass(CustomGraphPass):
    """Runs after the user's own passes, which therefore see the graph that they would see without epifuse."""

    def __init__(self, settings: Settings, earlier: Any) -> None:
        self._settings = settings
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        self.report(graph, self._fuse_safely(graph))

    def report(self, graph: Graph, decisions: list[Decision]) -> None:
        if log.isEnabledFor(logging.INFO):
            for decision in decisions:
                log.info("%s", decision)

    def uuid(self) -> Any:
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        if not all(earlier):  # what cannot be told apart cannot be cached
            return None
        return _source_hash(), epifuse.__version__, dataclasses.astuple(self._settings), *earlier

    def _fuse_safely(self, graph: Graph) -> list[Decision]:
        if not any(op_name(node) in MATMULS for node in graph.nodes):
            return []
        try:
            remove_dead_work(graph)  # Inductor's rewrites leave some, which would look like readers
            share_pads(graph)
            push_through_cats(graph, self._settings.force)
        except Exception:
            _abandon(graph, "rearranging pads and cats")
        try:
            planner = Planner(graph, self._settings)
            apply_fusions(graph, planner.fusions)
        except Exception:
            _abandon(graph, "fusing this graph")
            return []
        return planner.decisions


def _abandon(graph: Graph, step: str) -> None:
    """A step adds nodes first and switches to them last, so after a failure they are dead code."""
    log.warning("Not %s, after an internal error", step, exc_info=True)
    remove_dead_work(graph)


@functools.cache
def _source_hash() -> bytes:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))


def inductor_options(
    mode: str | None, options: Mapping[str, Any] | None, make_pass: Callable[[Settings, Any], FusionPass] = FusionPass
) -> dict[str, Any]:
    settings, patches = read_options(mode, options)
    if any(patches.get(key, getattr(config, key, False)) for key in ("cpp_wrapper", "fx_wrapper")):
        log.warning("Fusing nothing: epifuse's ops are called from Python, which this wrapper does not generate")
        return patches
    patches[_HOOK] = make_pass(settings, patches.get(_HOOK, getattr(config, _HOOK)))
    if settings.force:  # padding serves cuBLAS alone, and Inductor times both ways to decide on it
        patches.setdefault("shape_padding", False)
    return patches


class _Backend:
    """`torch.compile(model, backend="epifuse")`. It takes Inductor's modes and options, and epifuse's own options."""

    __name__ = "epifuse"

    def __init__(self) -> None:
        self._used_cuda_graphs = False

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        patches = inductor_options(mode, options)
        self._used_cuda_graphs |= bool(patches.get("triton.cudagraphs", config.triton.cudagraphs))
        with config.patch(patches), long_rows_in_registers():  # a patch may name the user's own heuristics
            return compile_fx(graph, inputs, config_patches=patches)

    def reset(self) -> None:
        """`torch.compiler.reset()` calls it."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
