"""Orders a graph's products. Each in its turn absorbs the work that needs no later one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from epifuse.torch._expressions import Kind
from epifuse.torch._flow import Flow, Value
from epifuse.torch._nodes import count, fake, identity

_OVERTAKEN = 4  # how many families a smaller product may go ahead of
_NEAR = 8  # how many families a product may go ahead of, to join its own; its result then lives longer


@dataclass
class _Family:
    """Products with the same A, none of which depends on another. Their weights can lie side by side in one kernel."""

    key: Hashable
    products: list[Value]
    bits: int


def order_products(flow: Flow) -> list[list[Value]]:
    """Gives the families, in turn. That is the graph's order, but a small product goes before one that it may scale."""
    families: list[_Family] = []
    ancestors: dict[Value, int] = {}  # with a bit for each product
    products = {product: 1 << index for index, product in enumerate(flow.products())}
    for value in flow.values.values():
        ancestors[value] = 0
        for operand in value.operands:
            ancestors[value] |= ancestors[operand] | products.get(operand, 0)
        if value in products:
            _place(_Family(_key_of(value, flow), [value], products[value]), families, ancestors[value])
    flow.take_turns([product for family in families for product in family.products])
    return [family.products for family in families]


def _place(new: _Family, families: list[_Family], ancestors: int) -> None:
    earliest = len(families)
    while earliest > max(len(families) - _NEAR, 0) and not ancestors & families[earliest - 1].bits:
        earliest -= 1
    for family in families[earliest:]:
        if family.key == new.key:
            family.products += new.products
            family.bits |= new.bits
            return
    place, size = len(families), count(new.products[0].node)
    while place > max(earliest, len(families) - _OVERTAKEN) and count(families[place - 1].products[0].node) > size:
        place -= 1
    families.insert(place, new)


def _key_of(product: Value, flow: Flow) -> Hashable:
    a, (_, b, *rest) = shared_a(product, flow), product.term.operands
    offsets = rest[-1].node if "grouped" in product.term.op else None
    weights = b.dtype, len(b.shape), product.term.op == "sparse_mm"
    return (a, weights, offsets, product.epoch, product.uses_fast_accum) if a else product


def shared_a(product: Value, flow: Flow) -> Hashable:
    """What tells a plain product's A from other matrices, or None. Each linear layer has its own view of its input."""
    term, *others = product.computes.find(Kind.PRODUCT)
    if others or term.operands[0].op not in ("load", "index"):
        return None
    if term.operands[0].op == "index":
        return tuple(term.operands[0].nodes())
    a = flow.values[term.operands[0].node]
    views = []
    while a.kind is Kind.RESHAPE:
        views.append((a.computes.op, a.computes.parameters, tuple(map(identity, a.computes.shape))))
        a = a.operands[0]
    is_reshaped_only = all(op == "reshape" for op, *_ in views)
    return a, tuple(map(identity, fake(term.operands[0].node).shape)), () if is_reshaped_only else tuple(views)
