"""Typed expressions: what a node of the graph computes, in ops that epifuse's language has.

Floats are computed in float32. An expression of a 16-bit type is rounded to it, except at the top of a node's
expression, where `_rounding` decides.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from epifuse.torch._nodes import Size, fake, same, same_shape

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Unsupported(Exception):
    """Says why some work stays with Inductor."""


class Kind(enum.Enum):
    LEAF = enum.auto()
    POINTWISE = enum.auto()  # constants too
    COPY = enum.auto()  # the same numbers in new memory, perhaps in a wider type
    RESHAPE = enum.auto()  # a view of all the elements
    SLICE = enum.auto()  # a view of some
    EXPAND = enum.auto()
    CAT = enum.auto()
    REDUCTION = enum.auto()  # over `parameters`, the dims, which stay with size 1
    PRODUCT = enum.auto()
    INDEX = enum.auto()  # rows of a table
    GATHER = enum.auto()  # the language lacks it, but a rewrite may remove it


VIEWS = (Kind.RESHAPE, Kind.SLICE, Kind.EXPAND)


@dataclass(frozen=True)
class Op:
    kind: Kind
    cost: int = 0
    """About how many instructions an element takes in one of Inductor's loops."""
    is_exact: bool = True
    """Whether every implementation gives the same bits, which also fit the operands' type."""
    is_stepped: bool = False
    """Whether the least change of an operand can change the result by much."""


def _ops(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OPS = {
    # `read` takes a node's value, and `load` takes it from memory. `label` loads indices that must be below a bound.
    **_ops("read load label number variable", Op(Kind.LEAF)),
    **_ops("full arange", Op(Kind.POINTWISE)),
    **_ops("abs neg relu maximum minimum where", Op(Kind.POINTWISE, 1)),
    **_ops(
        "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift", Op(Kind.POINTWISE, 1)
    ),
    **_ops("floor ceil round trunc sign isnan isinf to_integer", Op(Kind.POINTWISE, 1, is_stepped=True)),
    **dict.fromkeys(COMPARISONS, Op(Kind.POINTWISE, 1, is_stepped=True)),
    "to_float32": Op(Kind.POINTWISE, 1),
    "to_half": Op(Kind.POINTWISE, 1, is_exact=False),  # Inductor's loops may skip it
    "to_result": Op(Kind.POINTWISE, is_exact=False),  # a 16-bit result, rounded only where any other op's would be
    "to_fp8": Op(Kind.POINTWISE, 2, is_exact=False, is_stepped=True),
    **_ops("floor_divide remainder", Op(Kind.POINTWISE, 12, is_exact=False, is_stepped=True)),
    **_ops("add sub mul", Op(Kind.POINTWISE, 1, is_exact=False)),
    **_ops("div sqrt rsqrt reciprocal exp exp2 log log2", Op(Kind.POINTWISE, 5, is_exact=False)),
    **_ops("sigmoid tanh erf expm1 log1p silu silu_backward", Op(Kind.POINTWISE, 10, is_exact=False)),
    **_ops("gelu gelu_backward sin cos", Op(Kind.POINTWISE, 16, is_exact=False)),
    "pow": Op(Kind.POINTWISE, 30, is_exact=False),
    # Its operands are a seed and perhaps the value that it masks, which it does not read, but joins in a region.
    "dropout_mask": Op(Kind.POINTWISE, 12),
    **_ops("copy index_copy", Op(Kind.COPY)),
    "decoded": Op(Kind.POINTWISE, is_exact=False),  # a product's B, computed from narrow codes and rounded to its type
    **_ops("reshape permute", Op(Kind.RESHAPE)),
    **_ops("slice select", Op(Kind.SLICE)),
    "expand": Op(Kind.EXPAND),
    "cat": Op(Kind.CAT),
    **_ops("amax amin", Op(Kind.REDUCTION, 2)),
    **_ops("argmax argmin", Op(Kind.REDUCTION, 8, is_stepped=True)),
    **_ops("sum mean", Op(Kind.REDUCTION, 2, is_exact=False)),
    # `sum_exp` is the sum of exp(x - max(x)), which takes one pass over x.
    **_ops("logsumexp sum_exp", Op(Kind.REDUCTION, 8, is_exact=False)),
    # A grouped product's operands are A, B and the offsets, with a scaled one's two scales before those.
    # `scaled_mm` has A, B and two scales by blocks. The `parameters` of either, if any, name F.scaled_mm's recipes.
    **_ops("matmul scaled_mm grouped_mm scaled_grouped_mm", Op(Kind.PRODUCT, is_exact=False)),
    # A, and the values and the metadata of a 2:4 sparse weight, with its steps, if any, as `parameters`.
    "sparse_mm": Op(Kind.PRODUCT, is_exact=False),
    "index": Op(Kind.INDEX, 1),
    "gather": Op(Kind.GATHER, is_exact=False),
}

Operand: TypeAlias = "Expr | float"


@dataclass(frozen=True, eq=False)
class Expr:
    op: str
    operands: tuple[Expr, ...]
    dtype: torch.dtype
    shape: tuple[Size, ...]
    parameters: tuple[Any, ...] = ()

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def node(self) -> Node:
        """Of a `read`, a `load` or a `label`."""
        node: Node = self.parameters[0]
        return node

    @property
    def conversion(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Of a `load` of what Inductor is first to compute from the node, contiguous, if the region is fused."""
        return self.parameters[1] if self.op == "load" and len(self.parameters) > 1 else None

    @property
    def literal(self) -> float | None:
        """The value, if it is one Python number everywhere."""
        is_literal = self.op in ("number", "full") and isinstance(self.parameters[0], int | float)
        return self.parameters[0] if is_literal else None

    @property
    def is_exact(self) -> bool:
        return all(OPS[part.op].is_exact or not part.dtype.is_floating_point for part in self.walk())

    def walk(self) -> Iterator[Expr]:
        """Every part once, each before its operands."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (part := waiting.pop())
            waiting += [operand for operand in dict.fromkeys(part.operands[::-1]) if operand not in seen]
            seen.update(part.operands)

    def find(self, kind: Kind) -> list[Expr]:
        return [part for part in self.walk() if part.kind is kind]

    def nodes(self, *ops: str) -> list[Node]:
        """Those that its leaves name, or just its leaves of these ops."""
        return list(dict.fromkeys(part.node for part in self.walk() if part.op in (ops or ("read", "load", "label"))))

    def typed(self, dtype: torch.dtype) -> Expr:
        """The same float32 computation as a value of another floating type."""
        if dtype == self.dtype or self.kind is not Kind.LEAF:
            return dataclasses.replace(self, dtype=dtype)
        return Expr("copy", (self,), dtype, self.shape)

    def with_part(self, old: Expr, new: Expr) -> Expr:
        if self is old:
            return new.typed(old.dtype)
        return dataclasses.replace(self, operands=tuple(x.with_part(old, new) for x in self.operands))

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)


def computed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def read(node: Node, op: str = "read", *parameters: Any) -> Expr:
    return Expr(op, (), fake(node).dtype, tuple(fake(node).shape), (node, *parameters))


def number(value: float, dtype: torch.dtype) -> Expr:
    """`dtype` must hold the value."""
    python_type = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return Expr("number", (), dtype, (), (python_type(value),))


def apply(op: str, *given: Operand, parameters: tuple[Any, ...] = ()) -> Expr:
    """A pointwise op. Nothing is promoted: the operands are all floats or all of one type, but for a condition."""
    values = given[1:] if op == "where" else given
    (dtype,) = {computed_as(x.dtype) for x in values if isinstance(x, Expr)}
    operands = tuple(x if isinstance(x, Expr) else number(x, dtype) for x in given)
    result = torch.bool if op in (*COMPARISONS, "isnan", "isinf") else dtype
    return Expr(op, operands, result, _broadcast([x.shape for x in operands]), parameters)


def _broadcast(shapes: list[tuple[Size, ...]]) -> tuple[Size, ...]:
    """Unlike PyTorch's, it adds no guard."""
    dims = range(-max(map(len, shapes)), 0)
    return tuple(next((s[dim] for s in shapes if len(s) >= -dim and not same(s[dim], 1)), 1) for dim in dims)


def reduce(op: str, x: Expr, dims: Sequence[int]) -> Expr:
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    return Expr(op, (x,), computed_as(x.dtype), shape, tuple(dims))


def reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    return x if same_shape(x.shape, shape) else Expr("reshape", (x,), x.dtype, tuple(shape))


def transposed(x: Expr) -> Expr:
    """Of a matrix."""
    return Expr("permute", (x,), x.dtype, x.shape[::-1], (1, 0))


def expand(x: Expr, shape: Sequence[Size]) -> Expr:
    return reshape(x, shape) if same(x.numel, math.prod(shape)) else Expr("expand", (x,), x.dtype, tuple(shape))


def cat(parts: Sequence[Expr], dim: int) -> Expr:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return Expr("cat", tuple(parts), parts[0].dtype, tuple(shape), (dim % len(shape),))


def matmul(a: Expr, b: Expr) -> Expr:
    dtype = torch.float32 if a.dtype.is_floating_point else torch.int32
    return Expr("matmul", (a, b), dtype, (*a.shape[:-1], b.shape[-1]))
