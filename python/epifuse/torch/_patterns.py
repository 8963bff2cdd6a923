"""Matches expressions by their structure, across the nodes that spell them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from epifuse.torch._casts import rounded
from epifuse.torch._expressions import FLOATS, Expr, Kind

Definitions: TypeAlias = Callable[[Node], Expr | None]
"""What a node computes, if a match may look into it."""

_COMMUTATIVE = ("add", "mul", "eq")


def pattern_of(function: Callable[..., Expr]) -> Expr:
    """Each parameter stands for a tensor, but `dims` for the dims of every reduction."""
    names = inspect.signature(function).parameters
    return function(
        *((1,) if name == "dims" else Expr("variable", (), torch.float32, (2, 2), (name,)) for name in names)
    )


@dataclass(frozen=True)
class Match:
    bound: Mapping[str, Any] = field(default_factory=dict)
    inner: frozenset[Node] = frozenset()
    """The nodes that it looked into."""


def matches(pattern: Expr, expression: Expr, definitions: Definitions, so_far: Match | None = None) -> Iterator[Match]:
    so_far = so_far or Match()
    expression = _without_copies(expression, definitions)
    if pattern.op == "variable":
        yield from _bind(pattern.parameters[0], expression, so_far)
        return
    if expression.op == "read" and (definition := definitions(expression.node)):
        if definition.literal is None:
            so_far = Match(so_far.bound, so_far.inner | {expression.node})
        expression = definition
    if pattern.literal is not None:
        constants = expression.literal, pattern.literal
        if len({constant if constant is None else rounded(constant, torch.float32) for constant in constants}) == 1:
            yield so_far
    elif pattern.op == expression.op and (expression.dtype in FLOATS or pattern.dtype == expression.dtype):
        has_dims = pattern.kind in (Kind.REDUCTION, Kind.GATHER)
        for match in _bind("dims", expression.parameters, so_far) if has_dims else [so_far]:
            if has_dims or pattern.parameters == expression.parameters:
                orders = [expression.operands, *([expression.operands[::-1]] if pattern.op in _COMMUTATIVE else [])]
                for operands in orders:
                    yield from _all_match(pattern.operands, operands, definitions, match)


def _all_match(
    patterns: tuple[Expr, ...], expressions: tuple[Expr, ...], definitions: Definitions, so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in matches(patterns[0], expressions[0], definitions, so_far):
        yield from _all_match(patterns[1:], expressions[1:], definitions, match)


def _bind(name: str, value: Any, so_far: Match) -> Iterator[Match]:
    if name not in so_far.bound:
        yield Match({**so_far.bound, name: value}, so_far.inner)
    elif _identity(so_far.bound[name]) == _identity(value):
        yield so_far


def _identity(value: Any) -> object:
    return value.node if isinstance(value, Expr) and value.op == "read" else value


def _without_copies(expression: Expr, definitions: Definitions) -> Expr:
    """Each use of a 16-bit tensor may have its own float32 copy."""
    while True:
        definition = definitions(expression.node) if expression.op == "read" else expression
        if definition is None or definition.op != "copy":
            return expression
        expression = definition.operands[0]
