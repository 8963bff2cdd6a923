"""Plans a graph as the back end would, and stops before Inductor generates code."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx as inductor
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from epifuse.torch._backend import FusionPass, compile_graph, inductor_options
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import fake, is_tensor, op_name, original_op
from epifuse.torch._report import Decision, shape_of, where_of
from epifuse.torch._settings import Settings

# ATen's, Inductor's and other libraries' names for products. Attention's are none of these.
_PRODUCT = re.compile(r"(^|_)(add|badd)?(b?mm|mv)($|_)|gem[mv]|matmul|linear$|^v?dot$|woq_int|^\w+16_(row|block)wise")
_HAND_TUNED = re.compile(r"int[48]pack|[48]bit|marlin|machete|^\w+16_(row|block)wise")
_SEVERAL_PRODUCTS = {"mm_plus_mm": 2, "_native_multi_head_attention": 2, "_transformer_encoder_layer_fwd": 4}
_GPU = torch.device("cuda", 0)


def is_a_product(name: str) -> bool:
    return bool(_PRODUCT.search(name)) and "linear_" not in name and not name.startswith("upsample")


class _Planned(BaseException):
    """Leaves Inductor, past its handlers of errors."""


class DryRun:
    """A back end that records its decisions, and gives the fused graphs to run node by node.

    With `arch` it plans for that GPU, and graphs that were on the CPU can no longer be run.
    """

    def __init__(self, mode: str | None = None, options: Mapping[str, Any] | None = None, arch: str | None = None):
        self.decisions: list[Decision] = []
        self.graphs: list[GraphModule] = []
        self._arch, self._is_backward = arch, False
        self._patches = inductor_options(mode, options, self._make_pass, arch)

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        with autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):
            return compile_graph(graph, inputs, self._patches, self._plan)

    def _make_pass(self, settings: Settings, earlier: Any) -> FusionPass:
        owner = self

        class Recording(FusionPass):
            def __call__(self, graph: Graph, *arguments: Any, **keywords: Any) -> None:
                self._order = {node.name: index for index, node in enumerate(graph.nodes)}
                self._others = [decision for node in graph.nodes for decision in _other_products(node)]
                super().__call__(graph, *arguments, **keywords)

            def compile(self, verdicts: Any) -> None:
                """A plan needs no kernels."""

            def report(self, graph: Graph, decisions: list[Decision]) -> None:
                listed = set(map(_node_name, decisions))
                for other in self._others:
                    if _node_name(other) not in listed:
                        place = self._order[_node_name(other)]
                        earlier = sum(self._order.get(_node_name(x), -1) <= place for x in decisions)
                        decisions = [*decisions[:earlier], other, *decisions[earlier:]]
                owner.decisions += [dataclasses.replace(x, backward=owner._is_backward) for x in decisions]
                if graph is owner.graphs[-1].graph:  # its subgraphs have had their turns
                    raise _Planned

        return Recording(settings, earlier)

    def _plan(self, graph: GraphModule, inputs: Sequence[Any], **details: Any) -> Callable[..., Any]:
        """Inductor's own first steps with a forward or backward graph."""
        self.graphs.append(graph)
        self._is_backward = bool(details.get("is_backward"))
        with contextlib.ExitStack() as stack:
            if self._arch and not any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
                inputs = _move_to_gpu(graph, inputs)
                capability = divmod(int(re.sub(r"\D", "", self._arch)), 10)
                stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=capability))
                stack.enter_context(mock.patch("torch.cuda.get_rng_state", lambda: torch.empty(16, dtype=torch.uint8)))
            view_to_reshape(graph)  # type: ignore[no-untyped-call]
            with torch.no_grad():
                stack.enter_context(V.set_fake_mode(inductor.fake_tensor_prop(graph, inputs)))
            with contextlib.suppress(_Planned):
                inductor._recursive_post_grad_passes(graph, is_inference=bool(details.get("is_inference")))
        graph.recompile()

        def run(arguments: list[Any]) -> Any:
            return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _move_to_gpu(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Inductor's passes depend on the device: on a GPU, for one, they take the bias out of an `addmm`.

    The model itself is traced on the CPU, since autograd and attention need a real GPU even for fake tensors.
    """
    fake_mode = detect_fake_mode(inputs) or V.fake_mode

    def moved(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            with fake_mode:
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_GPU)
        return _GPU if isinstance(x, torch.device) else x

    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
            if "val" in node.meta:
                node.meta["val"] = map_aggregate(node.meta["val"], moved)
            if node.op == "get_attr" and isinstance(constant := getattr(module, node.target, None), torch.Tensor):
                setattr(module, node.target, moved(constant))
    return list(map(moved, inputs))


def _node_name(decision: Decision) -> str:
    return decision.matmul.partition(" ")[0]


def _other_products(node: Node) -> list[Decision]:
    """The products that the node computes, unless it is a matmul that the planner knows."""
    if node.op != "call_function" or not node.users or op_name(node) in MATMULS:
        return []
    name = getattr(getattr(node.target, "func", node.target), "__name__", "").partition(".")[0]
    origin = original_op(node).partition(".")[2].partition(".")[0]
    operands = [x for x in node.all_input_nodes if is_tensor(x)]
    if is_a_product(name) or name in _SEVERAL_PRODUCTS:
        shape, reason = describe_operands(list(map(fake, operands))), f"epifuse has no kernel for {name}"
        if _HAND_TUNED.search(name):
            reason = f"{name} is a hand-tuned kernel for quantised weights, and is left as it is"
    elif is_a_product(origin) and name == "sum":
        terms, reason = fake(operands[0]), "Inductor turns it into a sum"
        k = terms.shape[node.args[1][0]] if node.args[1:] and node.args[1] else terms.numel()  # type: ignore[index]
        shape = shape_of(terms.new_empty(terms.numel() // k, k), terms.new_empty(k))
    elif is_a_product(origin) and name == "mul" and _is_an_outer_product(node, operands):
        shape, reason = shape_of(*map(fake, operands)), "its K is 1, so Inductor multiplies element by element"
    else:
        return []
    decision = Decision(f"{node.name} ({shape})", False, reason, where=where_of(node), shape=shape)
    return [decision] * _SEVERAL_PRODUCTS.get(name, 1)


def _is_an_outer_product(node: Node, operands: list[Node]) -> bool:
    if len(operands) != 2 or any(
        op_name(user) == "sum" and original_op(user) == original_op(node) for user in node.users
    ):
        return False
    a, b = map(fake, operands)
    return a.dim() == b.dim() == 2 and all(isinstance(k, int) and k == 1 for k in (a.shape[1], b.shape[0]))


def describe_operands(tensors: Sequence[torch.Tensor]) -> str:
    """M x N x K if two operands in a row can be multiplied, and otherwise the first two as they are stored."""
    for a, b in reversed(list(itertools.pairwise(tensors[:3]))):
        if a.dim() > 1 and b.dim() > 1 and str(a.shape[-1]) == str(b.shape[-2]):
            return shape_of(a, b)
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors[:2])
