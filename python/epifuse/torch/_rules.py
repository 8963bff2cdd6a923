"""The rewrites of expressions. Each is a row, and one test runs both sides of every row on hostile data.

A rewrite changes only what a region would compute: work that stays with Inductor keeps its own nodes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from epifuse.torch._expressions import FLOATS, HALVES, Expr, apply, read, reduce, reshape
from epifuse.torch._nodes import fake, hint, same, same_shape
from epifuse.torch._patterns import Definitions, Match, matches, pattern_of

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """Both sides are one function of real numbers, with the same infinities and NaN. The replacement may re-associate
    float32 arithmetic, and skips the roundings between the pattern's ops, as Inductor's loops do.
    """

    name: str
    pattern: Callable[..., Expr]
    replacement: Callable[..., Expr]
    """It takes the pattern's parameters by name, as `guard` does."""
    guard: Callable[..., bool] = lambda **_: True


def _exp(x: Expr) -> Expr:
    return apply("exp", x)


def _sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def _logistic(x: Expr) -> Expr:
    """The sigmoid in Inductor's `silu_backward`."""
    return apply("reciprocal", 1 + _exp(-x))


_KAPPA, _BETA = 0.044715, math.sqrt(2 / math.pi)
_ERF_ARGUMENTS: list[Callable[[Expr], Expr]] = [lambda x: x * math.sqrt(0.5), lambda x: x / math.sqrt(2)]
_TANH_ARGUMENTS: list[Callable[[Expr], Expr]] = [
    lambda x: _BETA * (x + _KAPPA * (x * x * x)),
    lambda x: _BETA * (x + _KAPPA * x * x * x),
    lambda x: _BETA * x * (1 + _KAPPA * x * x),
]
_HALF_PRODUCTS: list[Callable[[Expr, Expr], Expr]] = [lambda x, y: 0.5 * x * y, lambda x, y: x * (0.5 * y)]


def _gelu_rules(function: str, approximate: str, arguments: list[Callable[[Expr], Expr]]) -> Iterator[Rule]:
    def rule(argument: Callable[[Expr], Expr], half_product: Callable[[Expr, Expr], Expr]) -> Rule:
        return Rule(
            f"gelu by {function}",
            lambda x: half_product(x, 1 + apply(function, argument(x))),
            lambda x: apply("gelu", x, parameters=(approximate,)),
        )

    return (rule(argument, half_product) for argument in arguments for half_product in _HALF_PRODUCTS)


def _gelu_slope(x: Expr) -> Expr:
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * (_BETA / 2 * _exp(x * x * -0.5))


def _tanh_gelu_slope(x: Expr) -> Expr:
    tanh = apply("tanh", _TANH_ARGUMENTS[0](x))
    return 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * (_BETA * (1 + 3 * _KAPPA * (x * x)))


def _silu_backward_rule(sigmoid: Callable[[Expr], Expr]) -> Rule:
    return Rule(
        "silu's gradient",
        lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
        lambda grad, x: apply("silu_backward", grad, x),
    )


def _shifted(x: Expr, dims: Dims) -> Expr:
    return x - reduce("amax", x, dims)


def _logsumexp(x: Expr, dims: Dims, shaped: Callable[[Expr], Expr]) -> Expr:
    greatest = reduce("amax", x, dims)
    shift = apply("where", apply("eq", apply("abs", greatest), math.inf), 0.0, greatest)
    return apply("log", shaped(reduce("sum", _exp(x - shift), dims))) + shaped(shift)


def _logsumexp_rule(shaped: Callable[[Expr], Expr]) -> Rule:
    return Rule("logsumexp", lambda x, dims: _logsumexp(x, dims, shaped), lambda x, dims: reduce("logsumexp", x, dims))


def _log_softmax(x: Expr, dims: Dims) -> Expr:
    return _shifted(x, dims) - apply("log", reduce("sum_exp", x, dims))


def _gather(x: Expr, labels: Expr, dims: Dims) -> Expr:
    return Expr("gather", (x, labels), x.dtype, labels.shape, dims)


def _picked(x: Expr, labels: Expr, dims: Dims) -> Expr:
    sides = Expr("arange", (), torch.int64, x.shape[-1:]), read(labels.node, "label", x.shape[-1])
    # In 64 bits, the comparison makes a wide tile's epilogue spill.
    is_label = apply("eq", *(Expr("to_integer", (side,), torch.int32, side.shape) for side in sides))
    return reduce("amax", apply("where", is_label, x, -math.inf), dims)


def _is_one_label_a_row(x: Expr, labels: Expr, dims: Dims) -> bool:
    if not x.shape:
        return False
    is_stored = labels.op == "read" and labels.dtype == torch.int64 and hint(x.shape[-1]) < 2**31
    return is_stored and dims == (len(x.shape) - 1,) and same_shape(labels.shape, [*x.shape[:-1], 1])


def _cross_entropy_rule(stored: Callable[[Expr], Expr]) -> Rule:
    return Rule(
        "a label's log-probability",
        lambda x, labels, dims: _gather(stored(_log_softmax(x, dims)), labels, dims),
        lambda x, labels, dims: (
            _picked(x, labels, dims) - reduce("amax", x, dims) - apply("log", reduce("sum_exp", x, dims))
        ),
        _is_one_label_a_row,
    )


RULES = [
    *_gelu_rules("erf", "none", _ERF_ARGUMENTS),
    *_gelu_rules("tanh", "tanh", _TANH_ARGUMENTS),
    Rule("silu by exp", lambda x: x / (1 + _exp(-x)), lambda x: apply("silu", x)),
    Rule("silu by sigmoid", lambda x: x * _sigmoid(x), lambda x: apply("silu", x)),
    Rule(
        "gelu's gradient by erf",
        lambda grad, x: grad * _gelu_slope(x),
        lambda grad, x: apply("gelu_backward", grad, x, parameters=("none",)),
    ),
    Rule(
        "gelu's gradient by tanh",
        lambda grad, x: grad * _tanh_gelu_slope(x),
        lambda grad, x: apply("gelu_backward", grad, x, parameters=("tanh",)),
    ),
    *map(_silu_backward_rule, (_sigmoid, _logistic, lambda x: _logistic(x) * 1)),
    *map(_logsumexp_rule, (lambda x: x, lambda x: reshape(x, x.shape[:1]))),
    Rule(
        "a softmax's denominator",
        lambda x, dims: reduce("sum", _exp(_shifted(x, dims)), dims),
        lambda x, dims: reduce("sum_exp", x, dims),
    ),
    *map(_cross_entropy_rule, (lambda x: x, lambda x: Expr("to_half", (x,), torch.bfloat16, x.shape))),
    Rule("a label's element", _gather, _picked, _is_one_label_a_row),
]


def rewrite(node: Node, expression: Expr, definitions: Definitions) -> Expr:
    """The node's expression after the first rule that applies, if any does."""
    top = expression.operands[0] if expression.op == "reshape" and expression.operands[0].operands else expression
    for rule, pattern in _rules_by_op().get(top.op, ()) if top.dtype in FLOATS else ():
        for match in matches(pattern, top, definitions):
            bound = {name: _widened(value) for name, value in match.bound.items()}
            if _keeps_to_itself(node, match) and _are_floats(match) and rule.guard(**bound):
                result = rule.replacement(**bound)
                if same(result.numel, expression.numel):  # else a constant or a reshape took part in a broadcast
                    return reshape(result, expression.shape).typed(expression.dtype)
    return expression


@functools.cache
def _rules_by_op() -> dict[str, list[tuple[Rule, Expr]]]:
    rules: dict[str, list[tuple[Rule, Expr]]] = {}
    for rule in RULES:
        pattern = pattern_of(rule.pattern)
        rules.setdefault(pattern.op, []).append((rule, pattern))
    return rules


def _widened(value: Expr | Dims) -> Expr | Dims:
    if isinstance(value, Expr) and value.dtype in HALVES:
        return Expr("copy", (value,), torch.float32, value.shape)
    return value


def _are_floats(match: Match) -> bool:
    tensors = (value for name, value in match.bound.items() if name not in ("dims", "labels"))
    return all(value.dtype.is_floating_point and value.op != "number" for value in tensors)


def _keeps_to_itself(node: Node, match: Match) -> bool:
    """A 16-bit value that something else reads may be stored, and then all its readers must see it rounded."""
    readers = {node, *match.inner}
    return all(readers.issuperset(inner.users) for inner in match.inner if fake(inner).dtype in HALVES)
