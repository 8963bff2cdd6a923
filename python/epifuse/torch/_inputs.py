"""Picks what a region reads. Work that needs no product joins it where that saves storing its result."""

from __future__ import annotations

import heapq
from collections.abc import Collection

from epifuse.torch._experts import is_alternate_slice
from epifuse.torch._expressions import OPS, Kind
from epifuse.torch._flow import Value
from epifuse.torch._nodes import count, fake, stored_bytes
from epifuse.torch._outputs import choose_outputs, needed_for
from epifuse.torch._region import Reach, Region

_CHEAP = 4  # instructions that are worth repeating for each element that a vector is spread over
_DEEPEST = 12  # steps of work on inputs


def make_region(reach: Reach, banned: Collection[Value], everything: bool) -> Region:
    """With `everything`, work on inputs joins the region whatever that costs."""
    outputs = choose_outputs(reach)
    body, inputs = needed_for(outputs, reach.members), set()
    inliner = _Inliner(reach.first, banned, everything)
    waiting = [(-x.position, id(x), x) for value in body for x in _read_by(value) if x not in reach.members]
    heapq.heapify(waiting)
    while waiting:  # from the last, so that a value's users are settled before it
        *_, value = heapq.heappop(waiting)
        if value in body or value in inputs:
            continue
        # Work that Inductor does too would have two sets of bits.
        if inliner.is_worth_it(value) and (value.computes.is_exact or body.issuperset(value.users)):
            body.add(value)
            for operand in _read_by(value):
                heapq.heappush(waiting, (-operand.position, id(operand), operand))
        else:
            inputs.add(value)
    in_order = sorted(body, key=_position), sorted(inputs, key=_position)
    return Region(reach, *in_order, outputs)


def _position(value: Value) -> int:
    return value.position


def _read_by(value: Value) -> list[Value]:
    """The operands that need not be in memory."""
    nodes = value.computes.nodes("read")
    return [operand for operand in value.operands if operand.node in nodes]


class _Inliner:
    def __init__(self, product: Value, banned: Collection[Value], everything: bool) -> None:
        self._product, self._banned, self._everything = product, banned, everything
        self._sources: dict[Value, set[Value] | None] = {}

    def is_worth_it(self, value: Value) -> bool:
        # Alternate columns come by TMA only together, from the tensor that holds them.
        is_alternate = value.kind is Kind.SLICE and is_alternate_slice(value.node)
        return (value.is_constant or is_alternate or not value.is_in_memory) and self._sources_of(
            value, _DEEPEST
        ) is not None

    def _sources_of(self, value: Value, depth: int) -> set[Value] | None:
        """The tensors in memory from which to compute it, or None if it is better computed outside."""
        if value not in self._sources:
            self._sources[value] = self._find_sources(value, depth)
        return self._sources[value]

    def _find_sources(self, value: Value, depth: int) -> set[Value] | None:
        if value.is_constant:
            return None if value in self._banned else set()
        if fake(value.node).device != fake(self._product.node).device:
            return None
        if value.is_in_memory:
            return {value}
        if value.kind in (None, Kind.REDUCTION, Kind.CAT) or value in self._banned:
            return None
        if depth == 0 or value.epoch != self._product.epoch:
            return None
        if value.kind is Kind.INDEX:  # plain loads are slow, and worth it only for each expert's bias
            is_bias = "grouped" in self._product.term.op and fake(value.operands[0].node).dim() == 2
            return set(value.operands) if is_bias else None
        sources: set[Value] = set()
        for operand in value.operands:
            if (found := self._sources_of(operand, depth - 1)) is None:
                return None
            sources |= found
        return sources if self._everything or self._pays(value, sources) else None

    def _pays(self, value: Value, sources: set[Value]) -> bool:
        if 4 * count(value.node) <= count(self._product.node):
            return sum(OPS[part.op].cost for part in value.computes.walk()) <= _CHEAP
        # If another loop computes it too, then storing it there costs one write.
        earlier = (x for x in value.readers() if x.depth < self._product.depth)
        is_shared = any(x.kind not in (Kind.POINTWISE, Kind.INDEX) for x in earlier)
        return sum(stored_bytes(source.node) for source in sources) <= (1.5 if is_shared else 4) * value.bytes
