"""Finds sums of products, which one kernel can take as successive stretches of K.

This rewrite re-associates: the sum is rounded once, and its terms are not rounded at all.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from epifuse.torch._expressions import FLOATS, Expr, apply, cat, expand, matmul, reshape
from epifuse.torch._flow import Flow, Value
from epifuse.torch._nodes import Size, same, same_shape, static

_MOST_TERMS = 8
_THIN = 128  # the deepest float32 product that is worth three bfloat16 ones
_FARTHEST = 2000  # nodes between the first term and the sum; the term's operands live until then


@dataclass(frozen=True)
class _Addend:
    factor: float
    value: Expr
    """A bare product, or else a tensor of `shape` once it is broadcast."""
    shape: tuple[Size, ...]
    matmuls: tuple[Node, ...] = ()

    @property
    def is_term(self) -> bool:
        return bool(self.matmuls)

    def broadcast_to(self, shape: tuple[Size, ...]) -> _Addend:
        return self if same(math.prod(self.shape), math.prod(shape)) else dataclasses.replace(self, shape=shape)


@dataclass(frozen=True)
class Sum:
    value: Value
    expression: Expr
    matmuls: list[Node]


def find_sums(flow: Flow) -> Iterator[Sum]:
    """The largest first. The caller may redefine each as it comes."""
    addends: dict[Node, list[_Addend]] = {}  # of the values that are linear in a product
    for value in flow.values.values():
        if value.expression and value.users and value.computes.dtype in FLOATS:
            found = _Reader(flow, value, addends).addends(value.computes, 1.0)
            if 0 < _count_terms(found) <= _MOST_TERMS and len(found) <= 2 * _MOST_TERMS:
                addends[value.node] = found
    for node, found in reversed(addends.items()):
        value = flow.values[node]
        # It ends at its last term, or at the cast that tells how many bits are kept.
        has_new_term = all(_count_terms(addends.get(x.node, [])) < _count_terms(found) for x in value.operands)
        is_end = value.users and _count_terms(found) > 1 and (has_new_term or value.computes.op == "to_half")
        if is_end and (expression := _joined(found, value.computes)):
            yield Sum(value, expression, [node for addend in found for node in addend.matmuls])


def _count_terms(addends: list[_Addend]) -> int:
    return sum(addend.is_term for addend in addends)


@dataclass(frozen=True)
class _Reader:
    flow: Flow
    value: Value
    known: dict[Node, list[_Addend]]

    def addends(self, expression: Expr, factor: float) -> list[_Addend]:
        found = self._unfolded(expression, factor)
        is_spread = any(not same(x.value.numel, expression.numel) for x in found if x.is_term)
        return found if _count_terms(found) and not is_spread else [_Addend(factor, expression, expression.shape)]

    def _unfolded(self, expression: Expr, factor: float) -> list[_Addend]:
        match expression.op, expression.operands:
            case "matmul" | "grouped_mm", _ if expression.dtype in FLOATS:
                return [_Addend(factor, expression.typed(torch.float32), expression.shape, self.value.matmuls)]
            case "read", _ if self._is_private(self.flow.values[expression.node]):
                return [dataclasses.replace(x, factor=factor * x.factor) for x in self.known[expression.node]]
            case "reshape" | "copy" | "to_half", (x,):
                return self.addends(x, factor)
            case "neg", (x,):
                return self.addends(x, -factor)
            case "add" | "sub", (x, y):
                found = [*self.addends(x, factor), *self.addends(y, factor if expression.op == "add" else -factor)]
                return [addend.broadcast_to(expression.shape) for addend in found]
            case "mul", (x, y) if y.op == "number" or x.op == "number":
                tensor, scale = (x, y.parameters[0]) if y.op == "number" else (y, x.parameters[0])
                # Else the sum could be NaN where the scaled sum is not.
                return self.addends(tensor, factor * scale) if 2**-40 < abs(factor * scale) < 2**40 else []
        return []

    def _is_private(self, operand: Value) -> bool:
        """Whether nothing else can see its bits."""
        is_read_once = sum(x.op == "read" and x.node is operand.node for x in self.value.computes.walk()) == 1
        is_near = operand.epoch == self.value.epoch and self.value.position - operand.position <= _FARTHEST
        return operand.node in self.known and len(operand.users) == 1 and is_read_once and is_near


def _joined(addends: list[_Addend], whole: Expr) -> Expr | None:
    terms = [addend for addend in addends if addend.is_term]
    shape, types = terms[0].value.shape, {term.value.operands[0].dtype for term in terms}
    if not all(same_shape(term.value.shape, shape) for term in terms) or not types.issubset(FLOATS):
        return None
    groups = {tuple(offsets.node for offsets in term.value.operands[2:]) for term in terms}
    if len(groups) > 1 or (len(types) > 1 and groups != {()}):
        return None
    if len(types) > 1:
        if types != {torch.bfloat16, torch.float32} or whole.dtype != torch.bfloat16:
            return None
        wide = [term.value.operands[0] for term in terms if term.value.operands[0].dtype == torch.float32]
        if not all(a.op == "load" and (static(a.shape[-1]) or math.inf) <= _THIN for a in wide):
            return None
        terms = [_in_bfloat16(term) if term.value.operands[0] in wide else term for term in terms]
    products = [_scaled(term.value, term.factor) for term in terms]
    rest = [_scaled(_spread(x, shape), x.factor) for x in addends if not x.is_term]
    return reshape(functools.reduce(operator.add, [*products, *rest]), whole.shape).typed(whole.dtype)


def _scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


def _spread(addend: _Addend, shape: tuple[Size, ...]) -> Expr:
    if addend.value.op == "number" or same_shape(addend.shape, shape):
        return addend.value
    return reshape(expand(addend.value, addend.shape), shape)


def _in_bfloat16(term: _Addend) -> _Addend:
    """A thin float32 product, such as a LoRA adapter's, as one of three times the depth that keeps 16 bits of it."""
    a, b = term.value.operands
    (a_high, a_finite, a_low), (b_high, b_finite, b_low) = _halves(a), _halves(b)
    product = matmul(cat([a_high, a_low, a_finite], -1), cat([b_high, b_finite, b_low], -2))
    return dataclasses.replace(term, value=product)


def _halves(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Its first 8 bits, those again with 0 for an infinity, and its next 8. An infinity must meet no needless 0."""

    def narrowed(y: Expr) -> Expr:
        return Expr("to_half", (y,), torch.bfloat16, y.shape)

    high = narrowed(x)
    is_infinite = apply("isinf", high)
    return high, narrowed(apply("where", is_infinite, 0.0, high)), narrowed(apply("where", is_infinite, 0.0, x - high))
