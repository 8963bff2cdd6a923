"""Picks the values that a region stores: the fewest bytes from which Inductor can compute the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from torch.utils._pytree import tree_leaves

from epifuse.torch._expressions import Kind
from epifuse.torch._flow import Value
from epifuse.torch._nodes import Size, dim_order, fake, op_name
from epifuse.torch._region import Demand, Reach, demand

_USER_VISIBLE = "user_visible_output_idxs"


def choose_outputs(reach: Reach) -> list[Value]:
    demands = {value: demand(value, reach) for value in reach.members}
    # A reduction across tiles is in the reach only if it pays, though the loop that reads its operand could redo it.
    wanted = [x for x, how in demands.items() if how & Demand.STORE or (how and reach.members[x])]
    read = [value for value, how in demands.items() if how & Demand.NEAR_LOOP]
    outputs = _stored([*wanted, *_cheapest_cut(reach, read, wanted)], reach)
    while twice := _computed_twice(outputs, reach, demands):
        outputs = _stored([*outputs, *twice], reach)
    return outputs


def needed_for(outputs: Iterable[Value], members: Collection[Value]) -> set[Value]:
    needed = set(outputs)
    waiting = list(needed)
    while waiting:
        fresh = [operand for operand in waiting.pop().operands if operand in members and operand not in needed]
        needed.update(fresh)
        waiting += fresh
    return needed


def _computed_twice(outputs: list[Value], reach: Reach, demands: dict[Value, Demand]) -> list[Value]:
    """The values that both the region and Inductor would compute, each to other bits. They must be stored."""
    stored, inside, twice = set(outputs), needed_for(outputs, reach.members), []
    redone: set[Value] = set()
    for value in reversed(reach.members):
        if value not in stored and (demands[value] or not redone.isdisjoint(value.users)):
            if value.is_product or (value in inside and not value.computes.is_exact):
                twice.append(value)
            else:
                redone.add(value)
    return twice


def _cheapest_cut(reach: Reach, read: list[Value], wanted: list[Value]) -> list[Value]:
    """The values to hand to Inductor's loops, which compute whatever lies after them. Of equal cuts, the latest."""
    if not read:
        return []
    import networkx  # PyTorch requires it; it is slow to import

    # The region computes a value whose "in" is before the cut, and stores it if its "out" is not.
    network = networkx.DiGraph()
    network.add_edges_from(("products", (product, "in")) for product in reach.products)
    stored_anyway, inside = {value.whole for value in wanted}, needed_for(wanted, reach.members)
    for value in reach.members:
        passes = 1 if value.whole in stored_anyway else 2  # a read, or a write and a read
        network.add_edge((value, "in"), (value, "out"), capacity=passes * value.bytes)
        operands = [operand for operand in value.operands if operand in reach.members]
        network.add_edges_from(((operand, "out"), (value, "in")) for operand in operands)
        # What has to be computed here, and would get other bits in a loop, is not computed there too.
        network.add_edges_from(((value, "in"), (operand, "needed")) for operand in operands)
        network.add_edges_from(((value, "needed"), (operand, "needed")) for operand in operands)
        if not value.computes.is_exact:
            network.add_edge((value, "needed"), (value, "in"))
        if value in inside:
            network.add_edge("products", (value, "needed"))
    network.add_edges_from(((value, "out"), "loops") for value in read)
    _, (before, _) = networkx.minimum_cut(network, "products", "loops")
    return [value for value in reach.members if (value, "in") in before and (value, "out") not in before]


def _stored(values: list[Value], reach: Reach) -> list[Value]:
    """What to store so that those values exist. Views stay outside where they can, for they cost nothing there."""
    chosen = {_to_store(value, reach) for value in values}
    for source in {value.operands[0] for value in chosen if value.kind is Kind.SLICE}:
        # Slices that are stored untouched, and are all that reads their source, may as well stay in one buffer.
        parts = source.users
        if len(parts) > 1 and all(x in chosen and x.kind is Kind.SLICE and not _ends_in_cat(x, reach) for x in parts):
            chosen.add(_to_store(source.whole, reach))
    return [value for value in reach.members if value in chosen and not _is_view_of(value, chosen)]


def _to_store(value: Value, reach: Reach) -> Value:
    """A view is stored by itself if it is a slice or a part of a cat, and no reader can tell it from a copy."""
    view = value if _fills_cat(value, reach) else value.whole
    return view if all(map(_takes_any_layout, view.readers())) else value.base


def _takes_any_layout(reader: Value) -> bool:
    """Others may return a view of their operand, or see its strides. cuDNN's attention backward remembers them."""
    name = op_name(reader.node)
    return reader.looped or bool(reader.matmuls) or (name.startswith("_scaled_dot_product") and "backward" not in name)


def _fills_cat(value: Value, reach: Reach) -> bool:
    return any(user.kind is Kind.CAT and user not in reach.members for user in value.users)


def _ends_in_cat(view: Value, reach: Reach) -> bool:
    return any(reader.kind is Kind.CAT and reader not in reach.members for reader in view.readers())


def _is_view_of(value: Value, others: Collection[Value]) -> bool:
    while value.is_view:
        value = value.operands[0]
        if value in others:
            return True
    return False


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
    """A product whose padding was undone keeps its aligned rows, unless the user gets it.

    A view keeps eager's order of dims. Loops pass it on to their results, and it decides which reshapes of those copy.
    """
    tensor = fake(value.node)
    is_unpadded = value.is_product and op_name(value.node) == "slice"
    if value.is_view or (is_unpadded and is_returned(value)):
        order = dim_order(tensor)
        return [math.prod(tensor.shape[x] for x in order[order.index(dim) + 1 :]) for dim in range(tensor.dim())]
    return list(tensor.stride())
