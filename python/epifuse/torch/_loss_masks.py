"""Finds the rows that a loss ignores, such as padding and prompts, so that no GEMM of its head need compute them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from epifuse.torch._graph_edits import add_traced
from epifuse.torch._loss_rows import Cuts, Rows
from epifuse.torch._loss_terms import CAST, MOVES, Term, is_elementwise, is_zero, structure_of
from epifuse.torch._nodes import fake, is_pointwise, is_tensor, op_name, same

aten = torch.ops.aten


@dataclass(frozen=True)
class Packing:
    """An order of the product's rows in which those that count come first. They are one group, which `ends` ends."""

    order: Node
    places: Node
    """Its inverse."""
    ends: Node


def find_packing(
    rows: Rows,
    a: Node,
    statistics: Mapping[Node, Node],
    gradients: Iterable[Term],
    full_size: Mapping[Node, Cuts],
    late: Collection[Node],
    forward: Collection[Node],
) -> Packing | None:
    """If one mask hides some rows' `statistics` from the forward pass, and makes their `gradients` 0.

    `a` is the product's A, `late` are the nodes that its op cannot read, and `forward` the user's own that need no
    gradient.
    """
    masks: dict[Hashable, tuple[Node, bool, Node]] = {}
    for statistic in (x for x in statistics if x in forward):
        operand = statistic.all_input_nodes[0]
        if (choices := _choices_after(statistic, full_size, forward)) is None:
            return None
        for condition, is_kept in choices:
            masks[_key(condition, is_kept, forward), full_size[operand]] = condition, is_kept, operand
    if len(masks) != 1:
        return None
    condition, is_kept, like = masks.popitem()[1]
    if condition in late or not _are_masked(gradients, _key(condition, is_kept, forward), statistics, forward):
        return None
    counts = rows.reshape(
        condition if is_kept else rows.call(aten.bitwise_not.default, condition), [*fake(like).shape[:-1], 1]
    )
    counts = rows.take_in(counts, like, full_size[like], torch.bool)
    return Packing(*add_traced(rows.origin.graph, rows.origin, _pack, counts, a))


def _pack(counts: Tensor, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row that is not finite counts too: PyTorch multiplies it by 0, and its NaNs in the gradients show the fault."""
    counts = counts.flatten() | ~a.isfinite().all(1)
    so_far, rows = counts.cumsum(0), torch.arange(counts.shape[0], device=counts.device)
    places = torch.where(counts, so_far - 1, so_far[-1] + rows - so_far)
    return torch.zeros_like(rows).scatter(0, places, rows), places, so_far[-1:].int()


def _choices_after(
    statistic: Node, full_size: Collection[Node], forward: Collection[Node]
) -> list[tuple[Node, bool]] | None:
    """The condition of each `where` at which its way ends, and the value that keeps it. None if it gets further."""
    choices, reached = [], [statistic]
    for node in reached:
        for user in (
            x for x in node.users if x not in full_size and (x in forward or x.op == "output") and x not in reached
        ):
            is_by_row = is_pointwise(user) or op_name(user) in (*MOVES, CAST, "select")
            if not (is_by_row and is_tensor(user) and same(fake(user).numel(), fake(node).numel())):
                return None
            condition = user.all_input_nodes[0]
            if op_name(user) == "where" and any(map(is_zero, user.args[1:])) and condition is not node:
                if not same(fake(condition).numel(), fake(user).numel()):
                    return None
                choices.append((condition, user.args[1] is node))
            else:
                reached.append(user)
    return choices if has_no_poles(reached) else None


def has_no_poles(nodes: Sequence[Node]) -> bool:
    """Of a node, and then functions of it. A skipped row is all zeros, where they and their slopes must be finite."""
    return all(_has_no_pole(node, nodes) for node in nodes[1:])


def _has_no_pole(node: Node, reached: Collection[Node]) -> bool:
    name = op_name(node)
    if name == "log":
        return op_name(total := node.all_input_nodes[0]) == "sum" and op_name(total.all_input_nodes[0]) == "exp"
    if name == "pow":
        return isinstance(exponent := node.args[1], int | float) and exponent >= 1 and exponent % 1 == 0
    return node.args[1] not in reached if name == "div" else name in _WITHOUT_POLES


def _key(condition: Node, is_kept: bool, forward: Collection[Node]) -> Hashable:
    """Equal for conditions that keep the same rows. Our own scatters only undo a cut, but the user's may move rows."""
    name, operands = op_name(condition), condition.all_input_nodes
    if name in (*MOVES, "expand", "bitwise_not") and same(fake(operands[0]).numel(), fake(condition).numel()):
        return _key(operands[0], is_kept != (name == "bitwise_not"), forward)
    if name == "slice_scatter" and is_kept and is_zero(operands[0]) and condition not in forward:
        return _key(operands[1], is_kept, forward)
    if name in ("eq", "ne") and is_elementwise(condition):
        return tuple(map(structure_of, condition.args)), is_kept == (name == "eq")
    return structure_of(condition), is_kept


def _are_masked(
    gradients: Iterable[Term], key: Hashable, replacements: Mapping[Node, Node], forward: Collection[Node]
) -> bool:
    @functools.cache
    def is_masked(node: Node) -> bool:
        if node in replacements:
            return is_masked(replacements[node])
        name, args = op_name(node), node.args
        masked = [isinstance(x, Node) and is_masked(x) for x in args] if name in _KEEP_ZEROS else []
        if name == "where":
            condition: Any = args[0]
            return all(masked[1 + side] or _key(condition, side == 0, forward) == key for side in (0, 1))
        if name in ("add", "sub", "slice_scatter", "select_scatter"):
            return all(masked[:2])
        return any(masked) if name == "mul" else is_zero(node) or masked[:1] == [True]

    return all(term.rows is not None and is_masked(term.rows) for term in gradients)


_WITHOUT_POLES = {*MOVES, CAST, *"select slice add sub neg mul exp tanh sigmoid abs where clamp_min clamp_max".split()}
_WITHOUT_POLES |= {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or"}
_KEEP_ZEROS = (*MOVES, CAST, *"expand slice neg div mul add sub where slice_scatter select_scatter".split())
