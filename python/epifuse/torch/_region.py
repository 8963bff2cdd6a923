"""Grows the region around a matmul, and picks the values that it stores."""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from epifuse.torch._flow import Value
from epifuse.torch._forms import Kind
from epifuse.torch._nodes import Size, count, fake, hint, op_name, same, static, stored_bytes

MAX_GROUP = 256
_CHEAP = 4  # instructions that are worth repeating for each element that a vector is spread over
_MOST_MEMBERS = 1000
_MOST_INLINED = 12  # the depth of work on inputs
_USER_VISIBLE = "user_visible_output_idxs"


@dataclass
class Reach:
    """All that could run in a matmul's epilogue."""

    matmul: Value
    members: dict[Value, bool]
    """In order; true of a reduction across tiles and of the work after it."""
    stops: dict[Value, str]
    """The users that could not join, and why."""


@dataclass
class Region:
    """What one op computes."""

    reach: Reach
    body: list[Value]
    """In order; it has the matmul, and work on inputs too."""
    inputs: list[Value]
    outputs: list[Value]


def grow(matmul: Value, banned: Mapping[Value, str]) -> Reach:
    reach = Reach(matmul, {matmul: False}, {})
    waiting = [(user.position, id(user), user) for user in matmul.users]
    heapq.heapify(waiting)
    while waiting:
        *_, value = heapq.heappop(waiting)
        if value in reach.members or value in reach.stops:
            continue
        if reason := banned.get(value) or _obstacle(value, reach):
            reach.stops[value] = reason
            continue
        after = any(reach.members.get(operand) for operand in value.operands)
        reach.members[value] = after or (value.kind is Kind.REDUCTION and not is_group_reduction(value))
        for user in value.users:
            heapq.heappush(waiting, (user.position, id(user), user))
    return reach


def is_group_reduction(value: Value) -> bool:
    assert value.form
    shape = fake(value.operands[0].node).shape
    return value.form.dims == (len(shape) - 1,) and (static(shape[-1]) or math.inf) <= MAX_GROUP


def _obstacle(value: Value, reach: Reach) -> str | None:
    matmul = reach.matmul
    if value.node.op == "output":
        return "it is the graph's result"
    if value.form is None:
        return "it is another matmul" if value.matmul else "the language does not have it"
    inside = [operand for operand in value.operands if operand in reach.members]
    for operand in value.operands:
        if operand in reach.members:
            continue
        if operand.turn == matmul.turn:
            return f"it also needs {operand}, which is computed from the product outside the region"
        if operand.turn > matmul.turn:
            return f"it also needs {operand}, which comes from a later matmul"
        if fake(operand.node).device != fake(matmul.node).device and not _is_constant(operand):
            return f"{operand} is on another device"
    if value.epoch != matmul.epoch:
        return "a write or a collective comes before it"
    if len({reach.members[operand] for operand in inside}) > 1:
        return f"it feeds back a reduction that is not over a last dim of at most {MAX_GROUP}"
    if value.form.feeds_back and not is_group_reduction(value):
        return f"it takes two passes over a dim that is not a last one of at most {MAX_GROUP}"
    if value.kind is Kind.REDUCTION and (reach.members.get(value.operands[0]) is not False):
        return "it reduces what is not a tile of the product"
    if value.kind is Kind.CAT and (
        len(inside) < len(value.operands) or value.form.dims[0] < fake(value.node).dim() - 2
    ):
        return "it joins other tensors; its part is written in place"
    if value.kind in (Kind.POINTWISE, Kind.EXPAND) and not _spreads_nothing(value, inside):
        return "it spreads the product over a larger tensor"
    return "the region is large enough" if len(reach.members) >= _MOST_MEMBERS else None


def _spreads_nothing(value: Value, inside: list[Value]) -> bool:
    return any(same(fake(operand.node).numel(), fake(value.node).numel()) for operand in inside)


def _is_constant(value: Value) -> bool:
    return value.form is not None and not value.operands


class Demand(enum.Flag):
    """Who reads a value outside the region."""

    NONE = 0
    MEMORY = enum.auto()  # a library call, or the graph's caller
    CAT = enum.auto()
    NEAR_LOOP = enum.auto()  # a kernel of Inductor's, which could as well compute it from an earlier value
    FAR_LOOP = enum.auto()  # one that runs after a later library call
    STORE = MEMORY | CAT | FAR_LOOP


def demand(value: Value, reach: Reach) -> Demand:
    total = Demand.NONE
    for user in value.users:
        if user in reach.members:
            continue
        for reader in user.readers() if user.is_view else [user]:
            if not reader.looped:
                total |= Demand.MEMORY
            elif reader.kind is Kind.CAT:
                total |= Demand.CAT
            else:
                total |= Demand.FAR_LOOP if reader.depth > value.depth else Demand.NEAR_LOOP
    return total


def whole_of(value: Value) -> Value:
    """The value of which this is a view that keeps every element."""
    while value.kind is Kind.RESHAPE:
        value = value.operands[0]
    return value


def dense_bytes(value: Value) -> int:
    return count(value.node) * fake(value.node).element_size()


def select(reach: Reach, banned: Collection[Value], everything: bool) -> Region:
    """The region that moves the fewest bytes. With `everything`, work on inputs joins it whatever that costs."""
    wanted = [value for value in reach.members if demand(value, reach) & Demand.STORE]
    outputs = _stored([*wanted, *_cheapest_cut(reach, {whole_of(value) for value in wanted})], reach)
    body = _needed(outputs, reach.members)
    inputs: dict[Value, None] = {}
    inliner = _Inliner(reach, banned, everything)
    for value in sorted(body, key=lambda member: member.position):
        for operand in value.operands:
            if operand not in reach.members and operand.node in value.expression.operands:
                inliner.take(operand, body, inputs)
    return Region(reach, sorted(body, key=lambda member: member.position), list(inputs), outputs)


def _cheapest_cut(reach: Reach, stored_anyway: set[Value]) -> list[Value]:
    """The values to hand to Inductor's loops, which redo whatever lies after them. Of equal cuts, the latest."""
    read = [value for value in reach.members if demand(value, reach) & Demand.NEAR_LOOP]
    if not read:
        return []
    import networkx  # PyTorch requires it; it is slow to import

    network = networkx.DiGraph()
    network.add_edge("product", (reach.matmul, "in"))
    for value in reach.members:
        passes = 1 if whole_of(value) in stored_anyway else 2  # a read, or a write and a read
        network.add_edge((value, "in"), (value, "out"), capacity=passes * dense_bytes(value))
        network.add_edges_from(((x, "out"), (value, "in")) for x in value.operands if x in reach.members)
    network.add_edges_from(((value, "out"), "loops") for value in read)
    _, (before, _) = networkx.minimum_cut(network, "product", "loops")
    cut = [value for value in reach.members if (value, "in") in before and (value, "out") not in before]
    # A reduction across tiles is in the reach only if it pays, though the loop that reads its operand could redo it.
    return cut + [value for value in read if reach.members[value]]


def _stored(values: list[Value], reach: Reach) -> list[Value]:
    """What to store so that those values exist. Views stay outside where they can, for they cost nothing there."""
    chosen = dict.fromkeys(x if _fills_cat(x, reach) and not _is_exposed(x) else _viewed(x) for x in values)
    for value in list(chosen):
        # Slices that are stored untouched, and are all that reads their source, may as well stay in one buffer.
        source = value.operands[0] if value.kind is Kind.SLICE else None
        if (
            source
            and len(source.users) > 1
            and all(user in chosen and _is_bare_slice(user, reach) for user in source.users)
        ):
            chosen[_viewed(source)] = None
    return [value for value in reach.members if value in chosen and not _is_view_of(value, chosen)]


def _fills_cat(value: Value, reach: Reach) -> bool:
    return any(user.kind is Kind.CAT and user not in reach.members for user in value.users)


def _is_bare_slice(value: Value, reach: Reach) -> bool:
    def fills_cat(view: Value) -> bool:
        return _fills_cat(view, reach) or any(fills_cat(user) for user in view.users if user.is_view)

    return value.kind is Kind.SLICE and not fills_cat(value)


def _is_exposed(value: Value) -> bool:
    """Whether someone can see its strides, and so tell a view from a copy."""
    return any(_sees_strides(reader.node) for reader in value.readers())


def _sees_strides(node: Node) -> bool:
    name = op_name(node)
    # PyTorch 2.11 reuses cuDNN's plan whatever the gradient's strides, so these must be what any other call has.
    is_attention_backward = "attention" in name and name.endswith("backward")
    return node.op == "output" or name.startswith(("as_strided", "sym_")) or is_attention_backward


def is_returned(value: Value) -> bool:
    """Whether the user gets it or a view of it, with eager's strides. What is saved for backward may have any."""
    for user in value.users:
        if user.node.op == "output":
            results = tree_leaves(user.node.args)
            if any(results[i] is value.node for i in user.node.meta.get(_USER_VISIBLE, range(len(results)))):
                return True
        elif user.is_view and is_returned(user):
            return True
    return False


def stored_strides(value: Value) -> list[Size]:
    """Of a region's output. A product whose padding was undone keeps its aligned rows, unless the user gets it."""
    sizes = list(fake(value.node).shape)
    if value.is_view or (value.matmul and value.matmul.unpadded and is_returned(value)):
        return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    return list(fake(value.node).stride())


def _viewed(value: Value) -> Value:
    """What to store for a value. A slice is stored by itself, if it may be."""
    value = whole_of(value)
    return base_of(value) if _is_exposed(value) else value


def base_of(value: Value) -> Value:
    while value.is_view:
        value = value.operands[0]
    return value


def _is_view_of(value: Value, others: Collection[Value]) -> bool:
    while value.is_view:
        value = value.operands[0]
        if value in others:
            return True
    return False


def _needed(outputs: list[Value], members: Collection[Value]) -> set[Value]:
    needed, waiting = set(outputs), list(outputs)
    while waiting:
        fresh = [operand for operand in waiting.pop().operands if operand in members and operand not in needed]
        needed.update(fresh)
        waiting += fresh
    return needed


class _Inliner:
    """Takes work that does not depend on the product into a region, where that saves storing its result."""

    def __init__(self, reach: Reach, banned: Collection[Value], everything: bool) -> None:
        self._reach, self._banned, self._everything = reach, banned, everything
        self._sources: dict[Value, set[Value] | None] = {}

    def take(self, value: Value, body: set[Value], inputs: dict[Value, None]) -> None:
        if value in body or value in inputs:
            return
        if (value.is_in_memory and not _is_constant(value)) or self._sources_of(value, _MOST_INLINED) is None:
            inputs[value] = None
            return
        body.add(value)
        for operand in value.operands:
            self.take(operand, body, inputs)

    def _sources_of(self, value: Value, depth: int) -> set[Value] | None:
        """The tensors in memory from which to compute it, or None if it is better computed outside."""
        if value not in self._sources:
            self._sources[value] = self._find_sources(value, depth)
        return self._sources[value]

    def _find_sources(self, value: Value, depth: int) -> set[Value] | None:
        matmul = self._reach.matmul
        if _is_constant(value):
            return None if value in self._banned else set()
        if fake(value.node).device != fake(matmul.node).device:
            return None
        if value.is_in_memory:
            return {value}
        if value.form is None or value.kind in (Kind.REDUCTION, Kind.CAT) or value in self._banned:
            return None
        if depth == 0 or value.epoch != matmul.epoch:
            return None
        sources: set[Value] = set()
        for operand in value.operands:
            if (found := self._sources_of(operand, depth - 1)) is None:
                return None
            sources |= found
        return sources if self._everything or self._pays(value, sources) else None

    def _pays(self, value: Value, sources: set[Value]) -> bool:
        assert value.form
        if 4 * count(value.node) <= count(self._reach.matmul.node):
            return value.form.cost <= _CHEAP
        # If another loop computes it too, then storing it there costs one write.
        shared = any(
            reader.depth < self._reach.matmul.depth and reader.kind is not Kind.POINTWISE for reader in value.readers()
        )
        return sum(stored_bytes(source.node) for source in sources) <= (1.5 if shared else 4) * dense_bytes(value)


def reduced_length(value: Value) -> int:
    assert value.form
    return math.prod(hint(fake(value.operands[0].node).shape[dim]) for dim in value.form.dims)
