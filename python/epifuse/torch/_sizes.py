"""Gives dynamic sizes as nodes, so that Inductor evaluates them and an op takes plain integers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer, TraceError
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from epifuse.torch._aliases import is_tangent
from epifuse.torch._expressions import Unsupported
from epifuse.torch._graph_edits import add_call
from epifuse.torch._nodes import Size, fake, has_hint, identity, is_tensor, static

aten = torch.ops.aten


def read_sizes_from_inputs(graph: Graph) -> None:
    """A size that is read from a computed tensor would have that tensor stored."""
    sizes = Sizes(graph)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size = node.meta.get("val")
        is_computed = node.all_input_nodes[0].op != "placeholder" and "unbacked_bindings" not in node.meta
        if is_computed and isinstance(size, torch.SymInt) and static(size) is None:
            with contextlib.suppress(Unsupported):
                node.replace_all_uses_with(sizes.node_for(size, node))
                graph.erase_node(node)


def _sizes_in(node: Node) -> Iterator[tuple[Size, torch._ops.OpOverload | None, int]]:
    """Each with the op and the dim that read it from the node."""
    if isinstance(node.meta.get("val"), torch.SymInt):
        yield node.meta["val"], None, 0
    elif is_tensor(node) and fake(node).layout == torch.strided and not fake(node).is_nested:
        for op, sizes in ((aten.sym_size.int, fake(node).shape), (aten.sym_stride.int, fake(node).stride())):
            yield from ((size, op, dim) for dim, size in enumerate(sizes))


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[Hashable, tuple[Node, torch._ops.OpOverload | None, int]] = {}
        for node in itertools.filterfalse(is_tangent, graph.nodes):  # which the forward pass could not read
            for size, op, dim in _sizes_in(node):
                # A size that depends on data comes from the node that first has it, which no region computes.
                is_new = isinstance(identity(size), sympy.Symbol) and not has_hint(size)
                if node.op == "placeholder" and op is None:
                    self._sources[identity(size)] = node, op, dim
                elif node.op == "placeholder" or is_new:
                    self._sources.setdefault(identity(size), (node, op, dim))

    def require(self, size: torch.SymInt) -> None:
        """That `node_for` can make it."""
        self._recipe(size.node.expr)

    def node_for(self, size: torch.SymInt, origin: Node) -> Node:
        made: dict[Node, Node] = {}
        recipe, result = self._recipe(size.node.expr)
        for step in recipe.nodes:
            if step.op == "placeholder":
                source, op, dim = self._sources[step.meta["size"]]
                made[step] = add_call(self._graph, origin, op, source, dim) if op else source
            else:
                made[step] = add_call(self._graph, origin, step.target, *torch.fx.map_arg(step.args, made.__getitem__))
        return made[result]

    def _recipe(self, size: sympy.Expr) -> tuple[Graph, Node]:
        """A graph of its own that computes the size from those that the inputs have, and its last node."""
        recipe = Graph()
        tracer = GraphAppendingTracer(recipe)
        known: dict[sympy.Expr, Proxy] = {}
        for part in [size] if size in self._sources else size.free_symbols:
            if part not in self._sources:
                raise Unsupported(f"no input of the graph gives the size {part}")
            known[part] = Proxy(recipe.placeholder(f"size{len(known)}"), tracer)
            known[part].node.meta["size"] = part
        try:
            result = known[size] if size in known else sympy_interp(PythonReferenceAnalysis, known, size)
        except (NotImplementedError, KeyError, TraceError) as error:
            raise Unsupported(f"the size {size} cannot be computed from the graph's inputs") from error
        return recipe, result.node
