"""Pushes work back through a `cat`, to the matmuls that make its parts.

`f(cat([x, y]))` becomes `cat([f(x), f(y)])`, and `cat([x, y]).amax(dim)` becomes `maximum(x.amax(dim), y.amax(dim))`.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from epifuse.torch._estimate import is_competitive, pays_to_reduce
from epifuse.torch._expressions import HALVES, Kind
from epifuse.torch._flow import Flow, Value
from epifuse.torch._graph_edits import add_call, replace
from epifuse.torch._nodes import RESHAPES, SPLITS, arguments, fake, is_tensor, op_name, reach, same, static
from epifuse.torch._region import is_windowed
from epifuse.torch._settings import Settings
from epifuse.torch._target import target_of

aten = torch.ops.aten
_JOIN = {"amax": aten.maximum.default, "amin": aten.minimum.default, "sum": aten.add.Tensor}
_JOIN |= {"max": aten.maximum.default, "min": aten.minimum.default}
_MOST_PARTS = 4


def push_through_cats(graph: Graph, settings: Settings) -> None:
    cats = graph.find_nodes(op="call_function", target=aten.cat.default)
    if not cats:
        return
    flow = Flow(graph, is_rewritten=False)
    flow.take_turns(flow.products())
    replacements: dict[Node, Node] = {}
    taken: set[Node] = set()
    for cat in sorted(cats, key=lambda node: flow.values[node].position):
        if cat not in taken and _is_worth_trying(flow.values[cat], settings):
            push = _Push(graph, flow, cat, taken)
            found = push.apply(settings.force)
            replacements |= found
            taken.update([*push.dims, *found] if found else [])
    replace(graph, replacements)


def _is_worth_trying(cat: Value, settings: Settings) -> bool:
    if cat.kind is not Kind.CAT or not 1 < len(cat.computes.operands) == len(cat.operands) <= _MOST_PARTS:
        return False
    # A part of another type would be worked on in that type, and an empty one has no maximum.
    if not all(part.op == "read" and statically_known_true(part.numel > 0) for part in cat.computes.operands):
        return False
    makers = [_maker(part) for part in cat.operands]
    if len(set(makers)) == 1:  # a cat of one matmul's columns is that matmul's own business
        return False
    target = target_of(fake(cat.node).device, settings.arch)
    return any(maker and (settings.force or is_competitive(maker, target)) for maker in makers)


def _maker(value: Value) -> Value | None:
    """The product whose epilogue could compute the value."""
    while value.expression and not value.is_product:
        source = next((operand for operand in value.operands if operand.turn == value.turn), None)
        if source is None:
            return None
        value = source
    return value if value.is_product else None


class _Push:
    def __init__(self, graph: Graph, flow: Flow, cat: Node, taken: set[Node]) -> None:
        self._graph, self._flow, self._cat = graph, flow, flow.values[cat]
        self.dims: dict[Node, int] = {cat: self._cat.computes.parameters[0]}
        """The nodes that can be computed part by part, and their dims along which the parts lie."""
        self._totals: list[Node] = []  # reductions over that dim
        self._parts = {cat: list(arguments(cat)["tensors"])}
        self._lengths = [fake(part).shape[self.dims[cat]] for part in self._parts[cat]]
        self._follow(taken)

    def apply(self, force: bool) -> dict[Node, Node]:
        """Adds the new nodes, and gives what they replace."""
        replacements, ends = {}, self._ends()
        for total in self._totals:
            if (ends or not self._repeats_work(total)) and (force or pays_to_reduce(self._flow.values[total])):
                join = functools.partial(add_call, self._graph, total, _JOIN[op_name(total)])
                replacements[total] = functools.reduce(join, self._parts_of(total))
        for end in ends:
            replacements[end] = add_call(self._graph, end, aten.cat.default, self._parts_of(end), self.dims[end])
        # Parts that were reshaped may have their channels last, and a cat of them then has too.
        return replacements if all(fake(replacements[end]).is_contiguous() for end in ends) else {}

    def _repeats_work(self, total: Node) -> bool:
        """Whether some value before it would be computed both whole and in parts, and so have two sets of bits."""
        between = set(reach(total, lambda node: filter(self.dims.__contains__, node.all_input_nodes)))
        whole: set[Node] = set()
        for node in reversed(self.dims):
            if node in between and any(user in whole or user not in between for user in node.users):
                whole.add(node)
        return any(
            value.expression and not value.computes.is_exact for value in map(self._flow.values.__getitem__, whole)
        )

    def _follow(self, taken: set[Node]) -> None:
        seen = {self._cat.node}
        waiting = [(self._flow.values[user].position, user) for user in self._cat.node.users]
        heapq.heapify(waiting)
        while waiting:
            _, node = heapq.heappop(waiting)
            if node in seen or node in taken or self._flow.values[node].epoch != self._cat.epoch:
                continue
            seen.add(node)
            if (dim := self._dim_of(node)) is not None:
                self.dims[node] = dim
                for user in node.users:
                    heapq.heappush(waiting, (self._flow.values[user].position, user))

    def _dim_of(self, node: Node) -> int | None:
        """Where the parts lie in the node, if it keeps them apart."""
        name, source = op_name(node), next(x for x in node.all_input_nodes if x in self.dims)
        dim = self.dims[source]
        if name == "getitem":
            return dim if op_name(source) in SPLITS else None
        if name in (*SPLITS, "slice", "select"):
            along = arguments(node)["dim"] % fake(source).dim()
            return None if along == dim else dim - (name in ("unbind", "select") and along < dim)
        value = self._flow.values[node]
        if value.kind is None or not value.operands:
            return None
        if name == "permute":
            return value.computes.parameters.index(dim)
        if value.kind is Kind.RESHAPE:
            return _reshaped_dim(source, node, dim)
        operands = value.computes.nodes()
        if value.kind is Kind.CAT:
            return (
                dim if value.computes.parameters != (dim,) and all(self.dims.get(x) == dim for x in operands) else None
            )
        if value.kind in (Kind.POINTWISE, Kind.COPY):
            return self._pointwise_dim(node, operands)
        if value.kind is not Kind.REDUCTION:
            return None
        reduction = value.computes.find(Kind.REDUCTION)[0]
        if len(reduction.shape) != fake(source).dim():  # an argmax over all dims flattens them first
            return None
        if dim not in reduction.parameters:
            return dim if is_windowed(reduction) else None
        if name in _JOIN and (name != "sum" or fake(node).dtype not in HALVES):  # else each part's sum is rounded
            self._totals.append(node)
        return None

    def _pointwise_dim(self, node: Node, operands: list[Node]) -> int | None:
        from_end = {self.dims[x] - fake(x).dim() for x in operands if x in self.dims}
        if len(from_end) != 1:
            return None
        dim = from_end.pop()
        for other in operands:
            if other in self.dims:
                continue
            if self._flow.values[other].turn >= self._cat.turn:
                return None
            if _spans(other, dim) and any(static(length) is None for length in self._lengths[:-1]):
                return None
        return dim + fake(node).dim()

    def _ends(self) -> list[Node]:
        """The results of the work on the parts, if storing these instead of the cat stores no more."""
        ends: dict[Node, None] = {}
        for node in self.dims:
            if any(user not in self.dims for user in node.users):
                while self._flow.values[node].is_view or op_name(node) in SPLITS:
                    node = node.all_input_nodes[0]
                ends[node] = None
        values = [self._flow.values[end] for end in ends]
        if self._cat in values or not all(value.is_in_memory and fake(value.node).is_contiguous() for value in values):
            return []
        return list(ends) if sum(value.bytes for value in values) <= self._cat.bytes else []

    def _parts_of(self, node: Node) -> list[Node]:
        if node not in self._parts:
            self._parts[node] = [self._part(node, index) for index in range(len(self._lengths))]
        return self._parts[node]

    def _part(self, node: Node, index: int) -> Node:
        def operand(x: Node) -> Node:
            if x in self.dims:
                return self._parts_of(x)[index]
            return self._slice(x, node, index) if is_tensor(x) else x

        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
        target: Any = node.target
        if op_name(node) in (*RESHAPES, "expand"):
            sizes = [static(size) or given for size, given in zip(fake(node).shape, args[1], strict=True)]
            sizes[self.dims[node]] = -1
            target, args = aten.reshape.default, (args[0], sizes)
        part = add_call(self._graph, node, target, *args, **kwargs)
        if "low_precision_pointwise_barrier" in node.meta:
            part.meta["low_precision_pointwise_barrier"] = True
        return part

    def _slice(self, table: Node, user: Node, index: int) -> Node:
        dim = self.dims[user] - fake(user).dim()
        if not _spans(table, dim):
            return table
        starts = [0, *itertools.accumulate((static(length) for length in self._lengths[:-1]), operator.add), 2**63 - 1]
        return add_call(self._graph, user, aten.slice.Tensor, table, dim, starts[index], starts[index + 1])


def _spans(tensor: Node, dim: int) -> bool:
    """Whether it varies along the dim, which counts from the end."""
    return fake(tensor).dim() >= -dim and not same(fake(tensor).shape[dim], 1)


def _reshaped_dim(source: Node, node: Node, dim: int) -> int | None:
    """The dim's place after a reshape that leaves it whole. No other size may be a -1 that is dynamic."""
    before, after = fake(source).shape, fake(node).shape
    written = node.args[1] if op_name(node) in (*RESHAPES, "expand") else None
    for new in range(len(after)):
        if same(after[new], before[dim]) and same(math.prod(after[:new]), math.prod(before[:dim])):
            guessed = [i for i, size in enumerate(written or ()) if isinstance(size, int) and size == -1 and i != new]  # type: ignore[arg-type]
            return None if any(static(after[i]) is None for i in guessed) or op_name(node) == "squeeze" else new
    return None
