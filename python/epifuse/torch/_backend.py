"""The back end: Inductor, with passes on its joint graph and one after its last."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch._inductor import config, custom_graph_pass
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from epifuse import Error
from epifuse._digest import source_digest
from epifuse.torch import _lowering
from epifuse.torch._attention import pack_masks, simplify_attention
from epifuse.torch._cats import push_through_cats
from epifuse.torch._checkpoints import is_in_checkpoint, prefer_earliest_graphs
from epifuse.torch._combines import unroll_combines
from epifuse.torch._cusparselt import library_release
from epifuse.torch._dropout import keep_seeds, own_masks, spell_out_masks
from epifuse.torch._experts import has_experts, prepare_experts, save_gates_together
from epifuse.torch._fusion import Fusion, apply_fusions
from epifuse.torch._graph_edits import is_edited, remove_dead_work
from epifuse.torch._hidden_matmuls import is_hidden_matmul, mark_summed_matmuls
from epifuse.torch._joint import prepare_joint_graph
from epifuse.torch._long_rows import long_rows_in_registers
from epifuse.torch._loss_head import rewrite_loss_heads
from epifuse.torch._loss_ops import GRADIENT_PRODUCT, loss_decision
from epifuse.torch._loss_returned import detach_logits
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import op_name
from epifuse.torch._norm_gradients import sum_before_the_matmuls
from epifuse.torch._op import first_line, log
from epifuse.torch._pads import share_pads
from epifuse.torch._patches import multiply_patches
from epifuse.torch._planner import Planner
from epifuse.torch._repeats import share_operands
from epifuse.torch._report import Decision
from epifuse.torch._saturation import drop_clamps
from epifuse.torch._settings import Settings, read_options, unmet_option
from epifuse.torch._shared_parts import copy_shared_parts
from epifuse.torch._sizes import read_sizes_from_inputs
from epifuse.torch._verdict import Verdict
from epifuse.torch._widened import multiply_unwidened

# Later releases of PyTorch tell this kind of pass whether the graph is for inference.
_InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
_PassBase: Any = _InferenceAware or CustomGraphPass

_lowering.register()


class _AfterUsersPasses(_PassBase):  # type: ignore[misc]
    """The user's own passes run first, and so see the graph that they would see without epifuse."""

    def __init__(self, settings: Settings, earlier: Any) -> None:
        self._settings = settings
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for earlier in self._earlier:
            is_aware = _InferenceAware and isinstance(earlier, _InferenceAware)
            earlier(graph, **({"is_inference": is_inference} if is_aware else {}))
        self.run(graph)

    def run(self, graph: Graph) -> None:
        raise NotImplementedError

    def uuid(self) -> Any:
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        if not all(earlier):  # what cannot be told apart cannot be cached
            return None
        return source_digest(), library_release(), dataclasses.astuple(self._settings), *earlier


class _JointPass(_AfterUsersPasses):
    def prepare(self, module: GraphModule) -> Callable[[Any], Any] | None:
        """What must be done before autograd traces the graph. It may give a wrapper for the compiled function."""
        if unmet_option():
            return None
        with _safely(module.graph, "packing attention's masks"):
            pack_masks(module, self._settings)
        return detach_logits(module, self._settings)

    def run(self, graph: Graph) -> None:
        mark_summed_matmuls(graph)
        if _has_matmuls(graph) and not unmet_option():
            with _safely(graph, "simplifying the work around the matmuls"):
                simplify_attention(graph, self._settings)
                multiply_patches(graph, self._settings)
                multiply_unwidened(graph, self._settings)
                if not config.emulate_precision_casts:
                    sum_before_the_matmuls(graph, self._settings)
            with _safely(graph, "rewriting losses"):
                rewrite_loss_heads(graph, self._settings)
        if has_experts(graph) and not unmet_option():
            with _safely(graph, "rearranging the experts' work"):
                prepare_experts(graph)
        if _has_matmuls(graph):
            with _safely(graph, "preparing the joint graph"):
                save_gates_together(graph)
                prepare_joint_graph(graph)


class _DropoutPass(_AfterUsersPasses):
    def run(self, graph: Graph) -> None:
        keep_seeds(graph)
        if not unmet_option():
            with _safely(graph, "rewriting dropouts"):
                own_masks(graph, self._settings)


class FusionPass(_AfterUsersPasses):
    def run(self, graph: Graph) -> None:
        decisions: list[Decision] = []
        has_combines = has_experts(graph) and not unmet_option()
        if _has_matmuls(graph) or any(map(is_hidden_matmul, graph.nodes)):
            with _safely(graph, "rearranging this graph"):
                read_sizes_from_inputs(graph)
                remove_dead_work(graph)  # Inductor's rewrites leave some, which would look like readers
                if not unmet_option():
                    share_operands(graph)
                    share_pads(graph)
                    push_through_cats(graph, self._settings)
            with _safely(graph, "fusing this graph"):
                verdicts = Planner(graph, self._settings).verdicts
                self.compile([verdict for verdict in verdicts if verdict.is_fused])
                by_node = {node: decision for verdict in verdicts for node, decision in verdict.decisions.items()}
                planned = [by_node[node] for node in graph.nodes if node in by_node]
                apply_fusions(graph, [verdict.fusion for verdict in verdicts if verdict.is_fused and verdict.fusion])
                decisions = planned
        if any(decision.fused for decision in decisions) and not self._settings.arch:
            with _safely(graph, "dropping clamps"):
                drop_clamps(graph)
        if is_edited(graph):
            copy_shared_parts(graph)
        spell_out_masks(graph)
        heads = list(filter(None, map(loss_decision, graph.nodes)))
        is_backward = bool(graph.find_nodes(op="call_function", target=GRADIENT_PRODUCT))
        decisions = [*heads, *decisions] if is_backward else [*decisions, *heads]
        if has_combines:
            with _safely(graph, "unrolling the sums over experts"):
                unroll_combines(graph)
        self.report(graph, decisions)

    def compile(self, verdicts: list[Verdict]) -> None:
        """Compiles the kernels side by side. An op whose kernel fails stays with Inductor."""
        on_gpu = [x for x in verdicts if x.fusion and x.fusion.target.is_gpu and not self._settings.arch]
        with ThreadPoolExecutor() as pool:
            failures = list(pool.map(_failure_to_compile, [verdict.fusion for verdict in on_gpu]))
        for verdict, failure in zip(on_gpu, failures, strict=True):
            if failure:
                verdict.withdraw(f"its kernel does not compile: {failure}")
        for failure in dict.fromkeys(filter(None, failures)):
            log.warning("Leaving matmuls to Inductor, since their kernels do not compile: %s", failure)

    def report(self, graph: Graph, decisions: list[Decision]) -> None:
        if log.isEnabledFor(logging.INFO):
            for decision in decisions:
                log.info("%s", decision)


def _has_matmuls(graph: Graph) -> bool:
    return any(op_name(node) in MATMULS for node in graph.nodes)


def _failure_to_compile(fusion: Fusion | None) -> str | None:
    assert fusion
    try:
        fusion.compile()
    except Error as error:
        return first_line(error)
    return None


@contextlib.contextmanager
def _safely(graph: Graph, step: str) -> Iterator[None]:
    """A step adds nodes first and switches to them last, so after a failure they are dead code."""
    try:
        yield
    except Exception:
        log.warning("Not %s, after an internal error", step, exc_info=True)
        remove_dead_work(graph)


def inductor_options(
    mode: str | None,
    options: Mapping[str, Any] | None,
    make_pass: Callable[[Settings, Any], FusionPass] = FusionPass,
    arch: str | None = None,
) -> dict[str, Any]:
    settings, patches = read_options(mode, options)
    settings = dataclasses.replace(settings, arch=arch)
    if any(patches.get(key, getattr(config, key, False)) for key in ("cpp_wrapper", "fx_wrapper")):
        log.warning("Fusing nothing: epifuse's ops are called from Python, which this wrapper does not generate")
        return patches
    on_joint_graph = {"joint_custom_pre_pass": _JointPass, "joint_custom_post_pass": _DropoutPass}
    for hook, make in {**on_joint_graph, "post_grad_custom_post_pass": make_pass}.items():
        patches[hook] = make(settings, patches.get(hook, getattr(config, hook)))
    if settings.force:  # padding serves cuBLAS alone, and Inductor times both ways to decide on it
        patches.setdefault("shape_padding", False)
    return patches


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    inner_compile: Callable[..., Any] = compile_fx_inner,
    **details: Any,
) -> Any:
    with config.patch(patches), long_rows_in_registers():  # a patch may name the user's own heuristics
        ours = patches.get("joint_custom_pre_pass")
        wrap = ours.prepare(graph) if isinstance(ours, _JointPass) else None
        compiled = compile_fx(graph, inputs, inner_compile, patches, **details)
        return wrap(compiled) if wrap else compiled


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
        name: str | None = None,
    ) -> Any:
        patches = inductor_options(mode, options)
        if is_in_checkpoint():
            prefer_earliest_graphs()
        self._used_cuda_graphs |= bool(patches.get("triton.cudagraphs", config.triton.cudagraphs))
        details: dict[str, Any] = {"compile_region_name": name} if name else {}  # PyTorch 2.11 has no names
        return compile_graph(graph, inputs, patches, **details)

    def reset(self) -> None:
        """`torch.compiler.reset()` calls it."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
