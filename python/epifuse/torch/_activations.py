"""Finds activations, and their gradients, in the primitives that they were decomposed into.

They are known by their values and not by their spelling, which varies between models and PyTorch's releases: a chain of
smooth ops on one tensor is evaluated at a few points. Smooth functions that agree there, the tails included, are equal.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epifuse.torch._forms import FLOATS, Form, is_supported, pointwise
from epifuse.torch._nodes import arguments, fake, op_name, same_shape

_POINTS = (-60.0, -2.3, -0.4, 0.0, 1e-4, 0.7, 1.9, 60.0)
_TOLERANCE = 1e-5  # relative; it lets constants be cut short
_MOST_CURVES = 32  # for a node, which bounds the work on long chains


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def _normal_cdf(x: float) -> float:
    return 0.5 * (1 + math.erf(x * math.sqrt(0.5)))


def _tanh_cdf(x: float) -> float:
    return 0.5 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu_slope(x: float) -> float:
    return _normal_cdf(x) + x * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(x: float) -> float:
    cdf = _tanh_cdf(x)
    return cdf + 2 * x * cdf * (1 - cdf) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)


def _sampled(*rows: tuple[str, int, Callable[[float], float]]) -> list[tuple[str, int, list[float]]]:
    return [(template, cost, [function(x) for x in _POINTS]) for template, cost, function in rows]


_ACTIVATIONS = _sampled(
    ("F.gelu({0})", 14, lambda x: x * _normal_cdf(x)),
    ('F.gelu({0}, approximate="tanh")', 10, lambda x: x * _tanh_cdf(x)),
    ("F.silu({0})", 8, lambda x: x * _sigmoid(x)),
    ("torch.sigmoid({0})", 7, _sigmoid),
)
_GRADIENTS = _sampled(
    ("gelu_backward({1}, {0})", 20, _gelu_slope),
    ('gelu_backward({1}, {0}, approximate="tanh")', 16, _gelu_tanh_slope),
    ("silu_backward({1}, {0})", 11, lambda x: _sigmoid(x) * (1 + x * (1 - _sigmoid(x)))),
)

_SMOOTH: dict[str, Callable[..., float]] = {
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "pow": math.pow,
    "exp": math.exp,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
    "convert_element_type": float,
}


class _Basis(NamedTuple):
    """Stands for `f(x)`, or for `factor * f(x)`."""

    x: Node
    factor: Node | None = None


_Curves = dict[_Basis, Sequence[float]]


class Activations:
    """Looks at nodes in the graph's order."""

    def __init__(self, keep_roundings: bool) -> None:
        self._types = (torch.float32,) if keep_roundings else FLOATS
        self._curves: dict[Node, _Curves] = {}

    def describe(self, node: Node) -> Form | None:
        if op_name(node) not in _SMOOTH or not self._is_real(node):
            return None
        operands = [value for value in arguments(node).values() if not isinstance(value, torch.dtype)]
        if not all(isinstance(x, int | float) or self._is_real(x, like=node) for x in operands):
            return None
        curves = self._combine(op_name(node), operands)
        self._curves[node] = dict(list(curves.items())[:_MOST_CURVES])
        if op_name(node) == "convert_element_type":
            return None
        for basis, values in curves.items():
            for template, cost, wanted in _GRADIENTS if basis.factor else _ACTIVATIONS:
                if all(math.isclose(u, v, rel_tol=_TOLERANCE) for u, v in zip(values, wanted, strict=True)):
                    return pointwise(template, *filter(None, basis), cost=cost)
        return None

    def _is_real(self, node: Any, like: Node | None = None) -> bool:
        if not is_supported(node) or fake(node).dtype not in self._types:
            return False
        return like is None or same_shape(fake(node).shape, fake(like).shape)

    def _of(self, node: Node) -> _Curves:
        """Every way to see the node as a curve, the nearest first."""
        return {_Basis(node): _POINTS, **self._curves.get(node, {})}

    def _combine(self, name: str, operands: list[Any]) -> _Curves:
        tensors = [x for x in operands if isinstance(x, Node)]
        known = [self._of(x) for x in tensors]
        curves: _Curves = {}
        for basis in known[0]:
            if all(basis in other for other in known) and (not basis.factor or _is_linear(name, operands)):
                rows = iter(known)
                columns = [next(rows)[basis] if isinstance(x, Node) else [x] * len(_POINTS) for x in operands]
                with contextlib.suppress(ArithmeticError, ValueError):
                    curves[basis] = list(map(_SMOOTH[name], *columns))
        if name == "mul" and len(tensors) == 2:
            for left, right in (tensors, tensors[::-1]):
                curves = self._extended(left, right) | curves | self._scaled(left, right)
        return curves

    def _extended(self, product: Node, curve: Node) -> _Curves:
        """`(factor * f(x)) * g(x)`"""
        others = self._of(curve)
        return {
            basis: list(map(operator.mul, values, others[_Basis(basis.x)]))
            for basis, values in self._of(product).items()
            if basis.factor and _Basis(basis.x) in others
        }

    def _scaled(self, factor: Node, curve: Node) -> _Curves:
        """`factor * f(x)`, where a constant multiple of a tensor counts as that tensor too."""
        return {
            _Basis(basis.x, source.x): [line[-1] / _POINTS[-1] * value for value in values]
            for source, line in self._of(factor).items()
            if not source.factor and _is_proportional(line)
            for basis, values in self._of(curve).items()
            if not basis.factor
        }


def _is_proportional(values: Sequence[float]) -> bool:
    return all(math.isclose(value, x * values[-1] / _POINTS[-1]) for value, x in zip(values, _POINTS, strict=True))


def _is_linear(name: str, operands: list[Any]) -> bool:
    """Whether a factor that is common to the tensors among the operands is one of the result."""
    tensors = [isinstance(x, Node) for x in operands]
    if name in ("add", "sub"):
        return tensors[0] and tensors[1]
    if name == "mul":
        return sum(tensors) == 1
    return name in ("neg", "convert_element_type") or (name == "div" and not tensors[1])
