"""Grows a region around its products: all that could run in their epilogue."""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from epifuse.torch._expressions import Expr, Kind
from epifuse.torch._flow import Value
from epifuse.torch._nodes import fake, same, static

WIDEST_WINDOW = 256
"""The longest last dim whose reduction a tile can feed back into its elements."""


@dataclass
class Reach:
    products: Sequence[Value]
    """Several share their A, and take consecutive turns."""
    members: dict[Value, bool] = field(default_factory=dict)
    """Each after its operands; true of a reduction across tiles and of the work after it."""
    stops: dict[Value, str] = field(default_factory=dict)
    """The users that could not join, and why."""

    @property
    def first(self) -> Value:
        return self.products[0]


@dataclass
class Region:
    """What one op computes."""

    reach: Reach
    body: list[Value]
    """In order; it has the products, and work on inputs too."""
    inputs: list[Value]
    """What the epilogue reads from memory."""
    outputs: list[Value]

    @property
    def work(self) -> list[Value]:
        return [value for value in self.body if not value.is_product and not value.is_view]


def grow(products: Sequence[Value], banned: Mapping[Value, str], most: int) -> Reach:
    """`most` limits the members."""
    reach = Reach(products, dict.fromkeys(products, False))
    waiting = [(user.position, id(user), user) for product in products for user in product.users]
    heapq.heapify(waiting)
    while waiting:
        *_, value = heapq.heappop(waiting)
        if value in reach.members or value in reach.stops:
            continue
        is_full = len(reach.members) >= most and "the region is as large as the compiler takes"
        if reason := banned.get(value) or _obstacle(value, reach) or is_full:
            reach.stops[value] = reason
            continue
        is_after = any(reach.members.get(operand) for operand in value.operands)
        reach.members[value] = is_after or not all(map(is_windowed, value.computes.find(Kind.REDUCTION)))
        for user in value.users:
            heapq.heappush(waiting, (user.position, id(user), user))
    return reach


def is_windowed(reduction: Expr) -> bool:
    """Whether a tile holds all that each of its results needs."""
    shape = reduction.operands[0].shape
    return reduction.parameters == (len(shape) - 1,) and (static(shape[-1]) or math.inf) <= WIDEST_WINDOW


def _obstacle(value: Value, reach: Reach) -> str | None:
    if value.node.op == "output":
        return "it is the graph's result"
    if value.matmuls:
        return "it is another matmul"
    if value.expression is None:
        return value.obstacle
    if value.epoch != reach.first.epoch:
        return "a write or a collective comes before it"
    return _obstacle_in_operands(value, reach) or _obstacle_in_shape(value, reach)


def _obstacle_in_operands(value: Value, reach: Reach) -> str | None:
    stored = value.computes.nodes("load", "label")
    for operand in value.operands:
        if operand in reach.members:
            if operand.node in stored:
                return "it indexes the product, or takes its indices from it"
        elif operand.turn > reach.products[-1].turn:
            return f"it also needs {operand}, which comes from a later matmul"
        elif operand.turn >= reach.first.turn:
            return f"it also needs {operand}, which is computed from the product outside the region"
        elif fake(operand.node).device != fake(reach.first.node).device and not operand.is_constant:
            return f"{operand} is on another device"
    return None


def _obstacle_in_shape(value: Value, reach: Reach) -> str | None:
    inside = [operand for operand in value.operands if operand in reach.members]
    if len({reach.members[operand] for operand in inside}) > 1:
        return f"it feeds back a reduction that is not over a last dim of at most {WIDEST_WINDOW}"
    for reduction in value.computes.find(Kind.REDUCTION):
        if not is_windowed(reduction) and reduction.operands[0].find(Kind.REDUCTION):
            return f"it takes two passes over a dim that is not a last one of at most {WIDEST_WINDOW}"
        if reach.members[inside[0]]:
            return "it reduces what is not a tile of the product"
    if value.kind is Kind.CAT:
        cat = value.computes.find(Kind.CAT)[0]
        is_along_columns = cat.parameters[0] >= len(cat.shape) - 2
        if len(inside) < len(value.operands) or not is_along_columns:
            return "it joins other tensors"
    is_spread = not any(same(fake(operand.node).numel(), fake(value.node).numel()) for operand in inside)
    if value.kind in (Kind.POINTWISE, Kind.EXPAND) and is_spread:
        return "it spreads the product over a larger tensor"
    return None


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
