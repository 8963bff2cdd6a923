"""What a graph proves of the indices that route tokens to experts, whatever its inputs hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epifuse.torch._nodes import RESHAPES, arguments, fake, is_tensor, op_name, same, same_shape, static

_IN_ORDER = (*RESHAPES, "squeeze", "unsqueeze", "alias", "detach", "clone")
_INDEX_TYPES = (torch.int32, torch.int64)


class Slots(NamedTuple):
    """Indices that equal `order // top_k`, where `order` is a permutation. So they name each token `top_k` times."""

    order: Node
    top_k: int


class Rows(NamedTuple):
    """An op on whole rows of `table`, which the vector `indices` names."""

    table: Node
    indices: Node


def origin_of(node: Node) -> Node:
    """The earliest node that has the same elements in the same order."""
    while op_name(node) in _IN_ORDER or (op_name(node) == "expand" and same(fake(node).numel(), _first(node).numel())):
        node = node.all_input_nodes[0]
    return node


def _first(node: Node) -> torch.Tensor:
    return fake(node.all_input_nodes[0])


def positions_of(node: Node) -> Node:
    """As `origin_of`, for numbers that are positions in a tensor, and so fit either type of index."""
    while op_name(node := origin_of(node)) == "convert_element_type":
        if fake(node).dtype not in _INDEX_TYPES or _first(node).dtype not in _INDEX_TYPES:
            break
        node = node.all_input_nodes[0]
    return node


def rows_of(node: Node) -> Rows | None:
    """Of a gather or a scatter along dim 0, in any of ATen's spellings."""
    name = op_name(node)
    column: Any
    if name in ("index", "index_put"):
        table, indices = arguments(node)["self"], arguments(node)["indices"]
        column = indices[0] if len(indices) == 1 else None
    elif name in ("gather", "scatter", "scatter_add", "index_add"):
        table, dim, column = (arguments(node)[key] for key in ("self", "dim", "index"))
        if fake(table).dim() == 0 or dim % fake(table).dim() != 0:
            return None
        column = column if name == "index_add" else _repeated_column(column, fake(table))
    else:
        return None
    is_vector = is_tensor(column) and fake(column).dim() == 1 and fake(column).dtype in _INDEX_TYPES
    return Rows(table, column) if is_vector else None


def _repeated_column(indices: Node, table: torch.Tensor) -> Node | None:
    """The vector in `vector[:, None].expand(-1, width)`, if that is as wide as the table."""
    shape = fake(indices).shape
    if not same_shape(shape[1:], table.shape[1:]):
        return None
    if op_name(indices) == "expand" and same_shape(_first(indices).shape, [shape[0], *[1] * len(shape[1:])]):
        indices = indices.all_input_nodes[0]
        while fake(indices).dim() != 1 and op_name(indices) in _IN_ORDER:
            indices = indices.all_input_nodes[0]
    return indices


def _sort_behind(node: Node, result: int) -> Node | None:
    is_result = op_name(node) == "getitem" and node.args[1] == result and fake(node).dim() == 1
    return node.all_input_nodes[0] if is_result and op_name(node.all_input_nodes[0]) == "sort" else None


def _is_arange(node: Node) -> bool:
    if op_name(node) != "iota" or fake(node).dtype not in _INDEX_TYPES:
        return False
    return static(arguments(node)["start"]) == 0 and static(arguments(node)["step"]) == 1


def is_permutation(node: Node) -> bool:
    """Whether it is a vector that holds each of its positions once."""
    return _is_arange(node) or _sort_behind(node, 1) is not None or inverted_by(node) is not None


def inverted_by(node: Node) -> Node | None:
    """The permutation of which this is the inverse: `order.argsort()`, or `inverse[order] = arange(n)`."""
    if sort := _sort_behind(node, 1):
        order = positions_of(sort.all_input_nodes[0])
        return order if not arguments(sort)["descending"] and is_permutation(order) else None
    if op_name(node) not in ("index_put", "scatter") or fake(node).dtype not in _INDEX_TYPES:
        return None
    given, rows = arguments(node), rows_of(node)
    values: Any = given.get("values", given.get("src"))
    if rows is None or not is_tensor(values) or given.get("accumulate") or given.get("reduce"):
        return None
    order, values = positions_of(rows.indices), positions_of(values)
    is_whole = all(same_shape(fake(x).shape, fake(node).shape) for x in (order, values))
    return order if is_whole and _is_arange(values) and is_permutation(order) else None


def slots_of(indices: Node) -> Slots | None:
    indices = positions_of(indices)
    if is_permutation(indices):
        return Slots(indices, 1)
    if count := _repeats(indices):
        order = positions_of(indices.all_input_nodes[0])
    elif op_name(indices) in ("index", "gather") and (rows := rows_of(indices)):  # each slot's token, put in order
        order = positions_of(rows.indices)
        if same_shape(fake(order).shape, fake(rows.table).shape):
            count = _count_in_order(positions_of(rows.table))
    return Slots(order, count) if count and is_permutation(order) else None


def _repeats(node: Node) -> int | None:
    """The positive whole number by which the node divides its operand."""
    if op_name(node) not in ("div", "floor_divide") or fake(node).dtype not in _INDEX_TYPES:
        return None
    divisor = arguments(node)["other"]
    return divisor if isinstance(divisor, int) and divisor > 0 else None


def _count_in_order(tokens: Node) -> int | None:
    """The k of `arange(n) // k` or of `arange(n).repeat_interleave(k)`."""
    if op_name(tokens) == "expand" and fake(tokens).dim() == 2 and same_shape(_first(tokens).shape[-1:], [1]):
        is_column = same(_first(tokens).numel(), fake(tokens).shape[0])
        count = static(fake(tokens).shape[1]) if is_column else None
    else:
        count = _repeats(tokens)
    return count if count and _is_arange(positions_of(tokens.all_input_nodes[0])) else None


def is_sorted(ids: Node) -> bool:
    """Whether its elements never decrease."""
    while op_name(ids := origin_of(ids)) in ("clamp_min", "clamp_max") and len(ids.all_input_nodes) == 1:
        ids = ids.all_input_nodes[0]
    sort = _sort_behind(ids, 0)
    return sort is not None and not arguments(sort)["descending"]


def is_past_the_groups(mask: Node, ends: Node) -> bool:
    """Whether a column of flags is set only past the last offset: `ids >= n`, where `ends` counts the ids below n."""
    flags = origin_of(mask)
    if op_name(flags) != "ge" or fake(flags).dim() != 1 or not same_shape(fake(mask).shape, [*fake(flags).shape, 1]):
        return False
    (ids, bound), total = arguments(flags).values(), _uncast(ends)
    counts = _uncast(total.all_input_nodes[0]) if op_name(total) == "cumsum" else total
    if counts is total or op_name(counts) != "histc" or not isinstance(bound, int) or not is_sorted(ids):
        return False
    least, greatest = arguments(counts)["min"], arguments(counts)["max"]
    is_bounded = isinstance(least, int) and isinstance(greatest, int) and least < greatest < bound
    return is_bounded and _uncast(counts.all_input_nodes[0]) is origin_of(ids)


def _uncast(node: Node) -> Node:
    """Looks through the casts of small whole numbers to types that hold them."""
    while op_name(node := origin_of(node)) == "convert_element_type" and fake(node).element_size() >= 4:
        node = node.all_input_nodes[0]
    return node
