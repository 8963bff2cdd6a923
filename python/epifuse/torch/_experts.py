"""The rewrites that a mixture of experts needs: its gather, the gradient of interleaved gates, and its combine."""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import FLOATS, Expr, cat, read, reshape
from epifuse.torch._flow import Flow, Value
from epifuse.torch._graph_edits import add_call, replace
from epifuse.torch._matmuls import GROUPED
from epifuse.torch._nodes import arguments, fake, hint, op_name, same, same_shape, static

aten, prims = torch.ops.aten, torch.ops.prims
_UNROLLED = range(8, 17)  # experts for each token; Inductor unrolls fewer by itself


def read_gathers_in_place(flow: Flow) -> None:
    """Experts read their rows of the tokens where those lie, if nothing else needs the sorted copy."""
    grouped = [x for x in flow.products() if x.term.op == "grouped_mm" and len(x.term.operands[1].shape) == 3]
    for a in dict.fromkeys(flow.values[product.term.operands[0].node] for product in grouped):
        products = list(a.users)
        is_only_a = all(x in grouped and x.term.operands[0].node is a.node and x.epoch == a.epoch for x in products)
        if is_only_a and (rows := _gathered_rows(_unmasked(a, products, flow), a.epoch)):
            for product in products:
                flow.redefine(product, product.computes.with_part(product.term.operands[0], rows), product.matmuls)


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


def _gathered_rows(a: Value, epoch: int) -> Expr | None:
    """`x[rows]`, or a `gather` whose indices are `rows[:, None].expand(-1, k)`."""
    if a.epoch == epoch and a.expression and a.computes.op == "index":
        return a.computes
    if a.epoch != epoch or op_name(a.node) != "gather":
        return None
    x, dim, indices = (arguments(a.node)[name] for name in ("self", "dim", "index"))
    if op_name(indices) != "expand" or op_name(column := indices.args[0]) != "unsqueeze":
        return None
    rows = column.args[0]
    if dim % 2 != 0 or not same_shape(fake(column).shape, [fake(a.node).shape[0], 1]):
        return None
    if fake(rows).dtype != torch.int64 or not same(fake(x).shape[1], fake(a.node).shape[1]):
        return None
    # Unlike indexing, a gather takes no negative index.
    return Expr(
        "index", (read(x, "load"), read(rows, "label", fake(x).shape[0])), fake(x).dtype, tuple(fake(a.node).shape)
    )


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
    is_half = source.dtype == whole.dtype and same_shape([*source.shape[:-1], 2 * source.shape[-1]], whole.shape)
    is_alternate = given["dim"] % source.dim() == source.dim() - 1 and static(given["step"]) == 2
    is_plain = is_half and is_alternate and same_shape(fake(scatter.node).shape, whole.shape)
    return static(given["start"] or 0) if is_plain and zeros and zeros.literal == 0 else None, given["src"]


def unroll_combines(graph: Graph) -> None:
    """A token's sum over its experts becomes a chain of float32 additions, in their order.

    Inductor then reads each row whole, where its reduction along a middle dim runs at a third of the memory's speed.
    """
    if not any(op_name(node) in GROUPED for node in graph.nodes):
        return
    replacements = {}
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        given = arguments(total)
        x = given["self"]
        is_combine = fake(x).dim() == 3 and given["dim"] in ([1], [-2]) and static(fake(x).shape[1]) in _UNROLLED
        if (
            is_combine
            and not given["keepdim"]
            and fake(x).is_contiguous()
            and fake(x).dtype == fake(total).dtype in FLOATS
        ):
            add = functools.partial(add_call, graph, total)
            wide = add(prims.convert_element_type.default, x, torch.float32)
            addends = [add(aten.select.int, wide, 1, index) for index in range(hint(fake(x).shape[1]))]
            summed = functools.reduce(functools.partial(add, aten.add.Tensor), addends)
            replacements[total] = add(prims.convert_element_type.default, summed, fake(total).dtype)
    replace(graph, replacements)
