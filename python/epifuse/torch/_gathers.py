"""Rearranges the joint graph so that grouped matmuls, in both passes, can pick their tokens where those lie."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import Kind, Unsupported
from epifuse.torch._graph_edits import add_call, replace, replace_operand
from epifuse.torch._import import import_node
from epifuse.torch._matmuls import GROUPED, operands_of
from epifuse.torch._nodes import arguments, count, fake, is_looped, is_tensor, op_name, same, same_shape, static
from epifuse.torch._routing import is_past_the_groups, origin_of, rows_of, slots_of
from epifuse.torch._saving import save, save_operands_instead

aten = torch.ops.aten


def prepare_gathers(graph: Graph) -> None:
    _index_proven_rows(graph)
    for gather in [node for node in graph.nodes if _picks_tokens(node)]:
        _Hoist(gather).apply()
    for matmul in [node for node in graph.nodes if op_name(node) in GROUPED]:
        for operand in operands_of(matmul):
            _drop_needless_mask(matmul, operand)
        _save_with_bias(matmul)
    operands = (_untransposed(x) for node in graph.nodes if op_name(node) in GROUPED for x in operands_of(node))
    save_operands_instead(graph, list(filter(_picks_tokens, operands)))


def _save_with_bias(matmul: Node) -> None:
    """If the backward pass needs a product plus its experts' bias, the epilogue stores that rather than the product."""
    node, has_bias = matmul, False
    while len(node.users) == 1 and op_name(node := next(iter(node.users))) in ("add", "where"):
        has_bias |= any(op_name(operand) == "index" for operand in node.all_input_nodes)
        if has_bias and fake(node).dtype == fake(matmul).dtype:
            save(node)


def _picks_tokens(node: Node) -> bool:
    """Whether it copies rows of a matrix that is smaller than the copy, or is as large and stored anyway."""
    rows = rows_of(node) if op_name(node) in ("index", "gather") and fake(node).dim() == 2 else None
    return rows is not None and count(rows.table) + is_looped(origin_of(rows.table)) <= count(node)


def _untransposed(node: Node) -> Node:
    while op_name(node) in ("permute", "alias") and fake(node).dim() == 2:
        node = node.all_input_nodes[0]
    return node


def _index_proven_rows(graph: Graph) -> None:
    """A `gather` differs from indexing only in refusing negative indices, and checking for those costs a kernel."""
    replacements = {}
    for gather in graph.find_nodes(op="call_function", target=aten.gather.default):
        if (rows := rows_of(gather)) and slots_of(rows.indices) and fake(rows.table).is_contiguous():
            replacements[gather] = add_call(graph, gather, aten.index.Tensor, rows.table, [rows.indices])
    replace(graph, replacements)


def _drop_needless_mask(matmul: Node, operand: Node) -> None:
    """No group has the rows past the last offset, so it makes no difference what they hold."""
    masked, ends = _untransposed(operand), arguments(matmul)["offs"]
    if op_name(masked) != "where" or ends is None or fake(operands_of(matmul)[0]).dim() != 2:
        return
    mask, _, rows = arguments(masked).values()
    if not (_picks_tokens(rows) and is_past_the_groups(mask, ends) and fake(rows).dtype == fake(masked).dtype):
        return
    is_transposed = op_name(operand) == "permute" and operand.args[0] is masked and operand.args[1] == [1, 0]
    # The ragged axis is K if both operands are matrices, and else A's rows.
    a, b = operands_of(matmul)
    has_ragged_rows = operand is masked if operand is b or fake(b).dim() == 3 else is_transposed
    if has_ragged_rows and a is not b and same_shape(fake(rows).shape, fake(masked).shape):
        plain = add_call(matmul.graph, matmul, aten.permute.default, rows, [1, 0]) if is_transposed else rows
        replace_operand(matmul, operand, plain)


class _Hoist:
    """`f(x[rows])` becomes `f(x)[rows]`, if f works on each row by itself and gives a grouped matmul's operand.

    Quantising the tokens then gives the same values, and is done once for each token rather than for each copy.
    """

    def __init__(self, gather: Node) -> None:
        self._gather, self._kinds = gather, {gather: Kind.LEAF}
        waiting = set(gather.users) if op_name(gather) == "index" else set()
        while waiting:
            waiting.remove(node := min(waiting))
            if kind := self._kind_by_row(node):
                self._kinds[node] = kind
                waiting.update(node.users)

    def apply(self) -> None:
        work = [node for node in self._kinds if node is not self._gather]
        ends = [node for node in work if any(user not in self._kinds for user in node.users)]
        if not any(map(_is_grouped_operand, ends)) or not (rows := rows_of(self._gather)):
            return
        graph, early, replacements = self._gather.graph, {self._gather: rows.table}, {}
        for node in work:
            if self._kinds[node] is Kind.RESHAPE:
                sizes = [-1, *map(static, fake(node).shape[1:])]
                early[node] = add_call(graph, node, aten.reshape.default, early[node.all_input_nodes[0]], sizes)
            else:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: early.get(x, x))
                early[node] = add_call(graph, node, node.target, *args, **kwargs)  # type: ignore[arg-type]
            if "low_precision_pointwise_barrier" in node.meta:
                early[node].meta["low_precision_pointwise_barrier"] = True
        for end in ends:
            replacements[end] = add_call(graph, end, aten.index.Tensor, early[end], [rows.indices])
        if all(fake(old).is_contiguous() and fake(new).is_contiguous() for old, new in replacements.items()):
            replace(graph, replacements)

    def _kind_by_row(self, node: Node) -> Kind | None:
        """The kind of work, if each row of its result needs only that row of what came from the gather."""
        try:
            expression = import_node(node)
        except Unsupported:
            return None
        shape, name = fake(node).shape, op_name(node)
        if not shape or not same(shape[0], fake(self._gather).shape[0]) or not all(map(static, shape[1:])):
            return None
        if reductions := expression.find(Kind.REDUCTION):
            return Kind.REDUCTION if name != "getitem" and all(0 not in x.parameters for x in reductions) else None
        if expression.op == "reshape":
            return Kind.RESHAPE
        if expression.kind not in (Kind.POINTWISE, Kind.COPY):
            return None
        for operand in filter(is_tensor, node.all_input_nodes):
            has_the_rows = fake(operand).dim() == len(shape) and not same(fake(operand).shape[0], 1)
            if has_the_rows != (operand in self._kinds):
                return None
        return Kind.POINTWISE


def _is_grouped_operand(node: Node) -> bool:
    return any(op_name(user) in GROUPED and node in operands_of(user) for user in node.users)
