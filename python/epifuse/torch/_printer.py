"""Prints a region as a program. Regions that are alike get the same text, and so share their kernels."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from epifuse.torch._expressions import HALVES, Expr, Kind
from epifuse.torch._flow import Value
from epifuse.torch._nodes import Size, fake, identity, static
from epifuse.torch._op import Layout
from epifuse.torch._outputs import stored_strides
from epifuse.torch._region import Region
from epifuse.torch._rounding import values_to_round

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "matmul": "@"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_OPERATORS |= {"bitwise_left_shift": "<<", "bitwise_right_shift": ">>"}
_FUNCTIONS = {"gelu": "F.gelu", "silu": "F.silu", "gelu_backward": "gelu_backward", "silu_backward": "silu_backward"}
# What a program is named after, as a profile shows it.
_NAMING = {*_FUNCTIONS, "grouped_mm", "relu", "sigmoid", "tanh", "rsqrt", "logsumexp", "sum_exp", "sum", "amax", "cat"}
_NAMING |= {"decoded", "argmax", "argmin", "dropout_mask"}


@dataclass(frozen=True)
class Printed:
    text: str
    tensors: list[Expr]
    """The leaves that are its parameters in0, in1 and on."""
    sizes: list[torch.SymInt]
    """The dynamic sizes. The first `size_parameters` follow the tensors as s0, s1 and on; layouts use all."""
    size_parameters: int
    layouts: tuple[Layout, ...]
    lines: dict[int, Value]
    """What each line computes."""


def print_region(region: Region, same_as: Mapping[Node, Node]) -> Printed:
    """`same_as` names the views of one A, which must be one parameter for products to share it."""
    printer = Printer(same_as)
    rounded = values_to_round(region)
    lines: dict[int, Value] = {}
    for value in region.body:
        printer.define(value.node, value.computes, is_rounded=value in rounded)
        lines.setdefault(len(printer.statements) + 1, value)
    ops = dict.fromkeys(part.op for value in region.body for part in value.computes.walk() if part.op in _NAMING)
    text = printer.finish("_".join(["gemm", *list(ops)[:3]]), [value.node for value in region.outputs])
    size_parameters = len(printer.sizes)
    layouts = tuple(
        Layout(
            str(fake(value.node).dtype).removeprefix("torch."),
            list(map(printer.size, fake(value.node).shape)),
            list(map(printer.size, stored_strides(value))),
            printer.tensors.index(value.computes.operands[0]) if value.computes.op == "index_copy" else None,
        )
        for value in region.outputs
    )
    return Printed(text, printer.tensors, printer.sizes, size_parameters, layouts, lines)


class Printer:
    def __init__(self, same_as: Mapping[Node, Node]) -> None:
        self.statements: list[str] = []
        self.tensors: list[Expr] = []
        self.sizes: list[torch.SymInt] = []
        self._same_as = same_as
        self._defined: dict[Node, str] = {}
        self._parameters: dict[Hashable, str] = {}

    def define(self, node: Node, expression: Expr, is_rounded: bool) -> None:
        text = self._computed(expression)
        if is_rounded:
            text = _rounded(text, expression.dtype)
        if not text.isidentifier():
            self.statements.append(f"x{len(self.statements)} = {text}")
            text = f"x{len(self.statements) - 1}"
        self._defined[node] = text

    def finish(self, name: str, outputs: Iterable[Node]) -> str:
        parameters = [f"in{i}" for i in range(len(self.tensors))] + [f"s{i}" for i in range(len(self.sizes))]
        result = f"return {', '.join(self._defined[node] for node in outputs)}"
        return "\n    ".join([f"def {name}({', '.join(parameters)}):", *self.statements, result]) + "\n"

    def name_of(self, leaf: Expr) -> str:
        """Of a value that is defined, or else of a parameter."""
        return self._leaf(leaf)

    def size(self, size: Size) -> int | str:
        if (known := static(size)) is not None:
            return known
        if identity(size) not in self._parameters:
            assert isinstance(size, torch.SymInt)
            self._parameters[identity(size)] = f"s{len(self.sizes)}"
            self.sizes.append(size)
        return self._parameters[identity(size)]

    def _operand(self, expression: Expr) -> str:
        text = self._computed(expression)
        return _rounded(text, expression.dtype) if expression.dtype in HALVES and _may_not_fit(expression) else text

    def _computed(self, expression: Expr) -> str:
        """Before it is rounded."""
        op, parameters = expression.op, expression.parameters
        if expression.kind is Kind.LEAF:
            return self._leaf(expression)
        if op == "matmul":
            return " @ ".join(map(self._factor, expression.operands))
        if op == "sparse_mm":
            x, *weight = *map(self._factor, expression.operands), *map(self._list, parameters)
            return f"F.linear({x}, unpack_sparse({', '.join(weight)}))"
        if expression.kind is Kind.PRODUCT:
            return self._named_product(expression)
        if op == "dropout_mask":
            return (
                f"dropout_mask({self._list(expression.shape)}, {parameters[0]}, {self._leaf(expression.operands[0])})"
            )
        operands = list(map(self._operand, expression.operands))
        if op == "index":
            return f"{_grouped(operands[0])}[{operands[1]}]"
        if op == "index_copy":  # in the graph, a negative index counts from the end
            (cache, places, source), size = operands, self.size(expression.shape[parameters[0]])
            return (
                f"{cache}.index_copy({parameters[0]}, torch.where({places} < 0, {places} + {size}, {places}), {source})"
            )
        if op in _OPERATORS:
            return f" {_OPERATORS[op]} ".join(map(_grouped, operands))
        if op == "full":
            dtype = torch.float32 if expression.dtype.is_floating_point else expression.dtype
            return f"torch.full({self._list(expression.shape)}, {self._number(parameters[0])}, dtype={dtype})"
        if op == "arange":
            return f"torch.arange({self.size(expression.shape[0])})"
        if op == "cat":
            return f"torch.cat([{', '.join(operands)}], {parameters[0]})"
        if expression.kind is Kind.POINTWISE and not op.startswith("to_"):
            approximate = ['approximate="tanh"'] * (parameters == ("tanh",))
            return f"{_FUNCTIONS.get(op, f'torch.{op}')}({', '.join([*operands, *approximate])})"
        return self._method(expression, operands[0])

    def _method(self, expression: Expr, operand: str) -> str:
        op, parameters, x = expression.op, expression.parameters, _grouped(operand)
        match op:
            case "copy" | "to_result":
                return operand
            case "to_half" | "to_fp8":
                return _rounded(operand, expression.dtype)
            case "to_float32" | "to_integer":
                return f"{x}.to({expression.dtype})"
            case "reshape" | "expand":
                return f"{x}.{op}({self._list(expression.shape)})"
            case "permute":
                return f"{x}.permute({self._list(parameters)})"
            case "slice" | "select":
                bounds = ["" if bound is None else str(self.size(bound)) for bound in parameters[1:]]
                return f"{x}[{':, ' * parameters[0]}{':'.join(bounds[:2] if bounds[2:] == ['1'] else bounds)}]"
        dims = f"({parameters[0] if len(parameters) == 1 else list(parameters)}, keepdim=True)"
        return f"torch.exp({x} - {x}.amax{dims}).sum{dims}" if op == "sum_exp" else f"{x}.{op}{dims}"

    def _named_product(self, product: Expr) -> str:
        given = list(map(self._factor, product.operands))
        if "grouped" in product.op:
            given[-1] = f"offs={given[-1]}"
        for at, recipe in enumerate(product.parameters, 2):
            given[at] += f", F.ScalingType.{recipe}"
        return f"{'F.' if product.parameters else 'torch._'}{product.op}({', '.join(given)})"

    def _factor(self, expression: Expr) -> str:
        """A product's operand keeps its type, which chooses the tensor cores' instruction."""
        if expression.op == "cat":
            return f"torch.cat([{', '.join(map(self._factor, expression.operands))}], {expression.parameters[0]})"
        if expression.op in ("to_half", "decoded"):
            return f"{_grouped(self._operand(expression.operands[0]))}.to({expression.dtype})"
        return self._computed(expression)

    def _leaf(self, leaf: Expr) -> str:
        if leaf.op == "number":
            return self._number(leaf.parameters[0])
        if leaf.op == "read" and leaf.node in self._defined:
            return self._defined[leaf.node]
        key: Hashable = (
            (leaf.node, identity(leaf.parameters[1])) if leaf.op == "label" else self._same_as.get(leaf.node, leaf.node)
        )
        if leaf.conversion:
            key = (leaf.node, leaf.conversion)
        if key not in self._parameters:
            self._parameters[key] = f"in{len(self.tensors)}"
            self.tensors.append(leaf)
        return self._parameters[key]

    def _number(self, number: Any) -> str:
        if isinstance(number, torch.SymInt):
            return str(self.size(number))
        return repr(number) if math.isfinite(number) else f'float("{number}")'

    def _list(self, sizes: Iterable[Size]) -> str:
        return f"[{', '.join(str(self.size(size)) for size in sizes)}]"


def _may_not_fit(expression: Expr) -> bool:
    """Of a 16-bit part of an expression."""
    return expression.op != "to_half" and expression.kind is Kind.POINTWISE and not expression.is_exact


def _rounded(text: str, dtype: torch.dtype) -> str:
    return f"{_grouped(text)}.to({dtype}).float()"


def _grouped(text: str) -> str:
    """In brackets, if an operator or a method could otherwise take just a part of it."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -":
            return f"({text})"
    return text
