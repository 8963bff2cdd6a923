"""Makes the sums of a mixture of experts fast and deterministic: of each token's rows, and of each expert's.

PyTorch scatters them with atomic additions, each rounded, in an order that differs from run to run.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._inductor import config, lowering
from torch.fx import Graph, Node

from epifuse.torch._aliases import may_be_overwritten, may_be_returned
from epifuse.torch._expressions import FLOATS
from epifuse.torch._graph_edits import ADDED, add_call, remove_dead_work, replace
from epifuse.torch._nodes import Size, arguments, fake, has_hint, hint, is_tensor, op_name, same, same_shape, static
from epifuse.torch._routing import Rows, inverted_by, is_sorted, origin_of, rows_of, slots_of
from epifuse.torch._saving import save, save_operands_instead

aten, prims = torch.ops.aten, torch.ops.prims
_UNROLLED = range(8, 33)  # experts for each token; Inductor unrolls fewer by itself
_MOST_GROUPS = 1023  # that PyTorch's own grouped matmul takes
_ALIGNED_HALVES = 8


def replace_scatters(graph: Graph) -> None:
    """Only where the graph proves what the indices are. Any other scatter stays as it is."""
    inverses: dict[Node, Node] = {}
    gathers = []
    for node in list(graph.nodes):
        if new := _Replacer(node, inverses).replacement():
            if op_name(new) == "index":
                gathers.append(new)
            elif any(map(may_be_overwritten, filter(is_tensor, node.all_input_nodes))):
                save(new)  # the backward pass might compute a sum again, as it would not a scatter
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    save_operands_instead(graph, gathers)
    remove_dead_work(graph)


class _Replacer:
    def __init__(self, node: Node, inverses: dict[Node, Node]) -> None:
        self._node, self._inverses = node, inverses
        self._add = functools.partial(add_call, node.graph, node)

    def replacement(self) -> Node | None:
        node = self._node
        if not is_tensor(node) or op_name(node) in ("index", "gather"):
            return None
        if order := inverted_by(node):
            # The user may write to a result, so it must not be the inverse that others share.
            return None if may_be_returned(node) else self._cast(self._inverse(order), fake(node).dtype)
        if not (rows := rows_of(node)) or fake(node).dtype not in FLOATS or not fake(node).is_contiguous():
            return None
        given = arguments(node)
        values: Any = given.get("values", given.get("src", given.get("source")))
        adds = op_name(node) in ("scatter_add", "index_add") or given.get("accumulate", False)
        if not is_tensor(values) or fake(values).dtype != fake(node).dtype or given.get("reduce"):
            return None
        if not same_shape(fake(values).shape, [*fake(rows.indices).shape, *fake(node).shape[1:]]):
            return None
        if not isinstance(alpha := given.get("alpha", 1), int | float) or alpha != 1:
            return None
        return self._by_gathering(rows, values, adds) or (self._by_groups(rows, values) if adds else None)

    def _by_gathering(self, rows: Rows, values: Node, adds: bool) -> Node | None:
        """Each row of the result reads the rows that were to be written or added to it."""
        slots = slots_of(rows.indices)
        if not slots or (slots.top_k > 1 and not adds):
            return None
        if not _will_be_equal(slots.top_k * fake(rows.table).shape[0], fake(values).shape[0]):
            return None
        sources = self._inverse(slots.order)
        if slots.top_k > 1:
            sources = self._add(aten.reshape.default, sources, [-1, slots.top_k])
        result = self._add(aten.index.Tensor, values, [sources])
        if not fake(result).is_contiguous():
            result = self._add(aten.clone.default, result, memory_format=torch.contiguous_format)
        if slots.top_k > 1:
            result = self._add(aten.sum.dim_IntList, self._cast(result, torch.float32), [1])
        if adds and not _is_zeros(rows.table):
            result = self._add(aten.add.Tensor, result, rows.table)
        return self._cast(result, fake(self._node).dtype)

    def _by_groups(self, rows: Rows, values: Node) -> Node | None:
        """The gradient of `bias[ids]`, for sorted ids, is ones times the values in groups of K."""
        table, ids = rows
        count, width = static(fake(table).shape[0]), static(fake(table).shape[-1])
        is_aligned = fake(values).dim() == 2 and fake(values).is_contiguous() and width and width % _ALIGNED_HALVES == 0
        if not (count and 2 * count <= _MOST_GROUPS and is_aligned and fake(values).dtype == torch.bfloat16):
            return None
        if not (_is_zeros(table) and is_sorted(ids) and op_name(self._node) == "index_put" and _is_checked(ids, count)):
            return None
        if same(fake(ids).shape[0], 1):  # Inductor would fold the ones into a column that is not aligned
            return None
        # A negative id counts from the end, so each row of the result has two groups.
        like = {"dtype": fake(ids).dtype, "device": fake(ids).device, "requires_grad": False}
        every_id = self._add(prims.iota.default, 2 * count, start=-count, step=1, **like)
        ends = self._add(aten.searchsorted.Tensor, ids, every_id, right=True, out_int32=True)
        shape = [self._length(ids), _ALIGNED_HALVES]
        ones = self._add(aten.full.default, shape, 1, dtype=torch.bfloat16, device=fake(ids).device)
        # Inductor would store a plain transpose by rows, which are not aligned.
        ones = self._add(aten.as_strided.default, ones, shape[::-1], [1, _ALIGNED_HALVES])
        sums = self._add(aten._grouped_mm.default, ones, values, ends)
        sums.meta[ADDED] = True
        halves = self._add(aten.reshape.default, self._add(aten.select.int, sums, 1, 0), [2, count, width])
        return self._add(aten.sum.dim_IntList, halves, [0])

    def _inverse(self, order: Node) -> Node:
        if order not in self._inverses:
            like = {"dtype": torch.int64, "device": fake(order).device}
            length = self._length(order)
            positions = self._add(prims.iota.default, length, start=0, step=1, requires_grad=False, **like)
            unset = self._add(aten.empty.memory_format, [length], **like)
            inverse = self._add(aten.index_put.default, unset, [order], positions)
            self._inverses |= {order: inverse, inverse: order}
        return self._inverses[order]

    def _length(self, vector: Node) -> int | Node:
        length = static(fake(vector).shape[0])
        return self._add(aten.sym_size.int, vector, 0) if length is None else length

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else self._add(prims.convert_element_type.default, x, dtype)


def _will_be_equal(left: Size, right: Size) -> bool:
    """The tokens and their choices may each have a dynamic size. If those agree now, a guard keeps them so."""
    are_dynamic = all(has_hint(size) and static(size) is None for size in (left, right))
    return same(left, right) or (are_dynamic and hint(left) == hint(right) and bool(left == right))


def _is_zeros(node: Node) -> bool:
    node = origin_of(node)
    value = arguments(node)["fill_value"] if op_name(node) == "full" else None
    return isinstance(value, int | float) and value == 0


def _is_checked(ids: Node, count: int) -> bool:
    """Whether they also index a table of that many rows, so that one out of range is an error all the same."""
    gathers = (rows_of(user) for user in ids.users if op_name(user) == "index")
    return any(rows and rows.indices is ids and same(fake(rows.table).shape[0], count) for rows in gathers)


def unroll_combines(graph: Graph) -> None:
    """Has Inductor add up a token's experts in one loop, which reads each row whole.

    Its reduction along a middle dim runs at a third of the memory's speed.
    """
    replacements = {}
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        given = arguments(total)
        x = fake(given["self"])
        is_combine = x.dim() == 3 and given["dim"] in ([1], [-2]) and static(x.shape[1]) in _UNROLLED
        if is_combine and not given["keepdim"] and x.is_contiguous() and x.dtype == fake(total).dtype in FLOATS:
            replacements[total] = add_call(graph, total, torch.ops.epifuse.combine.default, given["self"])
    replace(graph, replacements)


def _lower(x: Any) -> Any:
    with config.patch(unroll_reductions_threshold=_UNROLLED.stop):
        total = lowering.lowerings[aten.sum.dim_IntList](lowering.to_dtype(x, torch.float32), [1])
    return lowering.to_dtype(total, x.get_dtype())


# As separate additions, Inductor would store the addends whenever they take more than a few loads to compute.
torch.library.define("epifuse::combine", "(Tensor x) -> Tensor")
torch.library.impl("epifuse::combine", "default", lambda x: x.sum(1))
lowering.register_lowering(torch.ops.epifuse.combine.default, type_promotion_kind=None)(_lower)
