"""The rewrites that a mixture of experts needs, and those of them that change only what a region would compute."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from epifuse.torch._combines import replace_scatters
from epifuse.torch._expressions import HALVES, Expr, cat, read, reshape
from epifuse.torch._flow import Flow, Value
from epifuse.torch._gathers import prepare_gathers
from epifuse.torch._graph_edits import remove_dead_work
from epifuse.torch._matmuls import GROUPED
from epifuse.torch._nodes import arguments, count, fake, hint, op_name, same, same_shape, static
from epifuse.torch._routing import rows_of
from epifuse.torch._saving import save_base_instead

_ALIGNMENT = 16  # bytes; the main loop gathers only rows that are a multiple
# A main loop that gathers is slower for each column that the rows meet. Past this many, a copy costs less. Gathering B
# costs more, since it is the wider side of a tile.
_MOST_COLUMNS_FOR_A, _MOST_COLUMNS_FOR_B = 16384, 2048


def has_experts(graph: Graph) -> bool:
    return any(op_name(node) in GROUPED for node in graph.nodes)


def prepare_experts(graph: Graph) -> None:
    """On the joint graph, where the backward pass can still see how the forward pass made its indices."""
    replace_scatters(graph)
    prepare_gathers(graph)
    remove_dead_work(graph)


class _Use(NamedTuple):
    """A product's operand whose ragged axis is the rows of some matrix."""

    product: Value
    operand: Expr
    is_transposed: bool

    @property
    def slowdown(self) -> float:
        """What gathering it in the main loop costs, as a share of what copying it does."""
        (a, *_), (*_, rows, columns) = self.product.term.operands, self.product.term.shape
        return hint(columns) / _MOST_COLUMNS_FOR_A if self.operand is a else hint(rows) / _MOST_COLUMNS_FOR_B


def read_gathers_in_place(flow: Flow) -> None:
    """Experts read their rows of the tokens where those lie, if nothing else needs the sorted copy."""
    uses: dict[Value, list[_Use]] = {}
    for product in flow.products():
        for use in _ragged_operands(product):
            matrix = flow.values[use.operand.node]
            if use.is_transposed == (op_name(matrix.node) == "permute" and matrix.node.args[1] == [1, 0]):
                uses.setdefault(matrix.operands[0] if use.is_transposed else matrix, []).append(use)
    gathering: set[Value] = set()  # a main loop gathers one operand
    for copy, own in uses.items():
        products = [use.product for use in own]
        is_read_once = all(
            sum(flow.values[x.node].base is copy for x in product.computes.walk() if x.op in ("read", "load")) == 1
            for product in products
        )
        if not (is_read_once and gathering.isdisjoint(products) and set(copy.readers()) == set(products)):
            continue
        if sum(use.slowdown for use in own) > 1:
            continue
        has_ragged_rows = all(len(product.term.shape) == 2 for product in products)
        source = _unmasked(copy, products, flow) if has_ragged_rows else copy
        rows = _gathered_rows(source, flow) if all(x.epoch == source.epoch for x in products) else None
        for product, operand, is_transposed in own if rows else ():
            assert rows
            picked = Expr("permute", (rows,), rows.dtype, rows.shape[::-1], (1, 0)) if is_transposed else rows
            flow.redefine(product, product.computes.with_part(operand, picked), product.matmuls)
            gathering.add(product)


def _ragged_operands(product: Value) -> list[_Use]:
    """Those that a main loop could gather."""
    a, b, *_ = product.term.operands
    if "grouped" not in product.term.op or a.op != "load":
        return []
    if len(b.shape) == 3:
        return [_Use(product, a, False)]
    return [_Use(product, a, True), _Use(product, b, False)] if a.dtype in HALVES and b.op == "load" else []


def _unmasked(a: Value, products: list[Value], flow: Flow) -> Value:
    """What a mask of rows hides in A makes no difference, if the same mask hides those rows of every result."""

    def mask_of(user: Value, value: Value) -> Node | None:
        if (
            user.expression is None
            or user.computes.op != "where"
            or any(x.op != "read" for x in user.computes.operands)
        ):
            return None
        mask, filler, kept = user.computes.operands
        is_by_row = len(mask.shape) == 2 and same(mask.shape[1], 1)
        return mask.node if is_by_row and kept.node is value.node and filler.node is not value.node else None

    source = flow.values[a.node.all_input_nodes[-1]] if op_name(a.node) == "where" else a
    mask = mask_of(a, source)
    is_hidden = mask and all(mask_of(user, x) is mask and user.epoch == a.epoch for x in products for user in x.users)
    return (
        source if is_hidden and len(source.users) == 1 and same(fake(source.node).numel(), fake(a.node).numel()) else a
    )


def _gathered_rows(copy: Value, flow: Flow) -> Expr | None:
    rows = rows_of(copy.node) if op_name(copy.node) in ("index", "gather") else None
    if rows is None or not _is_read_in_place(fake(rows.table)):
        return None
    # Inductor would gather while it computes the table, and store no more than that.
    if not flow.values[rows.table].is_in_memory and count(rows.table) >= count(copy.node):
        return None
    if op_name(copy.node) == "index":
        return copy.expression
    # Unlike indexing, a gather takes no negative index.
    operands = read(rows.table, "load"), read(rows.indices, "label", fake(rows.table).shape[0])
    return Expr("index", operands, fake(copy.node).dtype, tuple(fake(copy.node).shape))


def _is_read_in_place(table: torch.Tensor) -> bool:
    lengths = (static(length) for length in (table.shape[1], table.stride(0)))
    return same(table.stride(1), 1) and all(x and x * table.element_size() % _ALIGNMENT == 0 for x in lengths)


def is_alternate_slice(node: Node) -> bool:
    """Whether it takes every other column of a tensor whose other columns are taken too."""

    def is_alternate(x: Node) -> bool:
        given = arguments(x) if op_name(x) == "slice" else None
        return given is not None and static(given["step"]) == 2 and given["dim"] in (-1, fake(x).dim() - 1)

    return is_alternate(node) and sum(map(is_alternate, node.all_input_nodes[0].users)) > 1


def save_gates_together(graph: Graph) -> None:
    """The backward pass gets interleaved gates as one tensor, rather than as two views that hide that they are."""
    for node in filter(is_alternate_slice, graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)):
        save_base_instead(node)


def interleave_scatters(flow: Flow) -> None:
    """The gradient of `x[..., 0::2]` and `x[..., 1::2]` is a sum of two scatters into zeros, which interleaves them."""
    for value in flow.values.values():
        if op_name(value.node) == "add" and value.expression and len(value.operands) == len(value.node.args) == 2:
            sources = dict(_scattered(operand, value) for operand in value.operands)
            if sources.keys() == {0, 1} and not value.node.kwargs:
                parts = [reshape(x, [*x.shape, 1]) for x in (read(sources[0]), read(sources[1]))]
                flow.redefine(value, reshape(cat(parts, -1), value.computes.shape), ())


def _scattered(scatter: Value, total: Value) -> tuple[int | None, Node]:
    """The first of the alternate columns that it fills, if it leaves zeros in the others, and their source."""
    if op_name(scatter.node) != "slice_scatter" or scatter.epoch != total.epoch:
        return None, scatter.node
    given, zeros, whole = arguments(scatter.node), scatter.operands[0].expression, total.computes
    source = fake(given["src"])
    is_uncast = source.dtype == fake(scatter.node).dtype == whole.dtype
    is_half = is_uncast and same_shape([*source.shape[:-1], 2 * source.shape[-1]], whole.shape)
    is_alternate = given["dim"] % source.dim() == source.dim() - 1 and static(given["step"]) == 2
    is_plain = is_half and is_alternate and same_shape(fake(scatter.node).shape, whole.shape)
    return static(given["start"] or 0) if is_plain and zeros and zeros.literal == 0 else None, given["src"]
