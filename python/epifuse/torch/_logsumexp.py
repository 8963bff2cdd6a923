"""Finds logsumexp, and the cross-entropy built on it. As decomposed, they feed a whole row's maximum back into it."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from epifuse.torch._forms import Form, Kind, describe, is_supported, reduction
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import arguments, fake, op_name, same, same_shape

_COST = 8


def describe_logsumexp(node: Node) -> Form | None:
    rule = {"add": _logsumexp, "log": _log_of_shifted_sum, "gather": _picked_log_probability}.get(op_name(node))
    return rule(node) if rule and is_supported(node) else None


def _operands(node: object, name: str) -> list[Any]:
    """The arguments if the node is that op, with no `alpha`; else Nones."""
    if op_name(node) != name:
        return [None] * 4
    assert isinstance(node, Node)
    given = arguments(node)
    return [*given.values(), None, None, None][:4] if given.get("alpha", 1) == 1 else [None] * 4


def _reduced(node: object, name: str) -> tuple[Node, tuple[int, ...]] | None:
    """The operand and the dims, if the node is that reduction."""
    form = describe(node) if isinstance(node, Node) else None
    if form is None or form.kind is not Kind.REDUCTION or not form.template.startswith(f"{{0}}.{name}("):
        return None
    return form.operands[0], form.dims


def _shifted_sum(node: object) -> tuple[Node, Node | None, tuple[int, ...]] | None:
    """Reads `exp(x - shift).sum(dims)`. The shift is None in Inductor's own op for it, which takes the maximum."""
    whole, index = node.args if isinstance(node, Node) and op_name(node) == "getitem" else (None, None)
    x, dim, *_ = _operands(whole, "prepare_softmax_online")
    if x is not None and index == 1:
        return x, None, (dim % fake(x).dim(),)
    if (total := _reduced(node, "sum")) is None:
        return None
    x, shift, *_ = _operands(_operands(total[0], "exp")[0], "sub")
    return (x, shift, total[1]) if is_supported(x) and is_supported(shift) else None


def _is_maximum(node: object, x: Node, dims: tuple[int, ...]) -> bool:
    return isinstance(node, Node) and _reduced(node, "amax") == (x, dims) and fake(node).dim() == fake(x).dim()


def _without_infinity_guard(shift: Node) -> Node:
    """Reads `where(abs(m) == inf, 0, m)` as m."""
    condition, zero, maximum, _ = _operands(shift, "where")
    magnitude, limit, *_ = _operands(condition, "eq")
    guarded = maximum is not None and limit == math.inf and _operands(magnitude, "abs")[0] is maximum
    is_zero = 0 in (_operands(zero, "full")[1], _operands(zero, "scalar_tensor")[0])
    return maximum if guarded and is_zero else shift


def _logsumexp(node: Node) -> Form | None:
    """`log(exp(x - shift).sum(dims)) + shift`, where the shift is the maximum."""
    left, right, *_ = _operands(node, "add")
    for logarithm, added in ((left, right), (right, left)):
        found = _shifted_sum(_operands(logarithm, "log")[0])
        if found is None or not is_supported(added) or not same_shape(fake(added).shape, fake(logarithm).shape):
            continue
        x, shift, dims = found
        if op_name(added) in ("squeeze", "view", "reshape"):
            added = added.args[0]
        if (shift is None or added is shift) and _is_maximum(_without_infinity_guard(added), x, dims):
            return reduction("logsumexp", x, dims, fake(node).dim() == fake(x).dim(), _COST)
    return None


def _logits_of(logarithm: object) -> tuple[Node, int] | None:
    """Reads log_softmax's `log(exp(x - x.amax(dim)).sum(dim))`."""
    found = _shifted_sum(_operands(logarithm, "log")[0])
    if found is None:
        return None
    assert isinstance(logarithm, Node)
    x, shift, dims = found
    if len(dims) != 1 or fake(logarithm).dim() != fake(x).dim() or not (shift is None or _is_maximum(shift, x, dims)):
        return None
    return (x, dims[0]) if _is_unmasked(x) else None


def _is_unmasked(x: Node) -> bool:
    """Subtracting from a logsumexp loses the digits below its last. That matters only after a mask of huge numbers."""
    while op_name(x) not in MATMULS:
        form = describe(x)
        if form is None or len(form.operands) != 1:
            return False
        x = form.operands[0]
    return op_name(x) not in ("addmm", "baddbmm") or fake(arguments(x)["self"]).dim() <= 1


def _log_of_shifted_sum(node: Node) -> Form | None:
    if (found := _logits_of(node)) is None:
        return None
    x, dim = found
    template = f"{{0}}.logsumexp({dim}, keepdim=True) - {{0}}.amax({dim}, keepdim=True)"
    return Form(Kind.REDUCTION, template, (x,), _COST + 2, (dim,), selects=True)


def _picked_log_probability(node: Node) -> Form | None:
    """`log_softmax(x, -1).gather(-1, labels)` with one label a row. A label that is out of range gives NaN."""
    source, along, labels, _ = _operands(node, "gather")
    while op_name(source) == "convert_element_type" and (cast := describe(source)) and cast.kind is Kind.COPY:
        source = cast.operands[0]
    shifted, logarithm, *_ = _operands(source, "sub")
    if (found := _logits_of(logarithm)) is None or not is_supported(labels):
        return None
    x, dim = found
    *rows, classes = fake(x).shape
    minuend, shift, *_ = _operands(shifted, "sub")
    if minuend is not x or not _is_maximum(shift, x, (dim,)) or not dim == len(rows) == along % fake(x).dim():
        return None
    if not same_shape(fake(labels).shape, [*rows, 1]) or same(classes, 1):
        return None
    picked = "torch.where(torch.arange({2}) == {1}, {0}, 0.0).sum(-1, keepdim=True)"
    template = (
        f'torch.where(({{1}} < 0) | ({{1}} >= {{2}}), float("nan"), {picked} - {{0}}.logsumexp(-1, keepdim=True))'
    )
    return Form(Kind.REDUCTION, template, (x, labels, classes), _COST + 4, (dim,), selects=True)
