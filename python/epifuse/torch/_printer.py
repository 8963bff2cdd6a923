"""Prints a region as a program. Regions that are alike get the same text, and so share their kernels."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch.fx import Node

from epifuse.torch._flow import Value
from epifuse.torch._forms import HALVES, Kind
from epifuse.torch._matmuls import Unsupported
from epifuse.torch._nodes import fake, op_name
from epifuse.torch._op import Layout
from epifuse.torch._region import Region, base_of, stored_strides

_OPERATORS = {"Add": " + ", "Mul": " * ", "FloorDiv": " // ", "CleanDiv": " // ", "Mod": " % ", "PythonMod": " % "}
_NAMED = re.compile(r"\b(gelu_backward|silu_backward|gelu|silu|relu|sigmoid|tanh|rsqrt|logsumexp|sum|amax|cat)\(")


@dataclass(frozen=True)
class Printed:
    text: str
    layouts: tuple[Layout, ...]
    symbols: list[sympy.Symbol]
    """The dynamic sizes, which follow the tensors as the parameters s0, s1 and on."""
    lines: dict[int, Value]
    """What each line computes."""


def print_region(region: Region) -> Printed:
    """Raises Unsupported."""
    return _Printer(region).print()


class _Printer:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._names = {value.node: f"in{index}" for index, value in enumerate(region.inputs)}
        self._symbols: list[sympy.Symbol] = []
        self._statements: list[tuple[str, Value]] = []
        self._rounded = _values_to_round(region)

    def print(self) -> Printed:
        parameters = ["accum", *self._names.values()]
        for value in self._region.body:
            self._names[value.node] = self._define(value)
        layouts = tuple(self._layout(value) for value in self._region.outputs)
        parameters += [f"s{index}" for index in range(len(self._symbols))]
        body = [statement for statement, _ in self._statements]
        body.append(f"return {', '.join(self._names[value.node] for value in self._region.outputs)}")
        name = "_".join(["gemm", *list(dict.fromkeys(_NAMED.findall("".join(body))))[:3]])
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body]) + "\n"
        lines = {number: value for number, (_, value) in enumerate(self._statements, start=2)}
        return Printed(text, layouts, self._symbols, lines)

    def _define(self, value: Value) -> str:
        form = value.expression
        expression = form.template.format(*(_Lazy(self, argument) for argument in form.arguments))
        if value in self._rounded:
            operand = expression if expression.isidentifier() else f"({expression})"
            expression = f"{operand}.to({fake(value.node).dtype}).float()"
        if expression.isidentifier():
            return expression
        name = f"x{len(self._statements)}"
        self._statements.append((f"{name} = {expression}", value))
        return name

    def _layout(self, value: Value) -> Layout:
        tensor = fake(value.node)
        sizes, strides = list(tensor.shape), stored_strides(value)
        return Layout(str(tensor.dtype).removeprefix("torch."), self.text(sizes), self.text(strides))

    def text(self, argument: Any) -> str:
        if isinstance(argument, Node):
            return self._names[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self.text, argument))}]"
        if isinstance(argument, torch.SymInt):
            return self._size(argument.node.expr)
        if isinstance(argument, float) and not math.isfinite(argument):
            return f'float("{argument}")'
        return repr(argument)

    def _size(self, size: sympy.Expr) -> str:
        kind = type(size).__name__
        if size.is_Integer:
            return str(size)
        if size.is_Symbol:
            if size not in self._symbols:
                self._symbols.append(size)
            return f"s{self._symbols.index(size)}"
        if kind in _OPERATORS:
            return f"({_OPERATORS[kind].join(map(self._size, size.args))})"
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return f"({self._size(size.args[0])} ** {size.args[1]})"
        if kind == "Max" and len(size.args) == 2 and size.args[0] == 1:  # in the strides of a tensor that may be empty
            return self._size(size.args[1])
        raise Unsupported(f"the size {size} cannot be written in a program")


class _Lazy:
    """Prints an argument only if the template has a place for it, so that an unused one needs no name."""

    def __init__(self, printer: _Printer, argument: Any) -> None:
        self._printer, self._argument = printer, argument

    def __format__(self, _: str) -> str:
        return self._printer.text(self._argument)


def _values_to_round(region: Region) -> set[Value]:
    """The 16-bit values that must be rounded as eager rounds them, and not only when they are stored."""
    if config.emulate_precision_casts:
        exact = (Kind.RESHAPE, Kind.SLICE, Kind.EXPAND, Kind.CAT)
        changed = [value for value in region.body if value.kind not in exact and op_name(value.node) != "clone"]
        return {value for value in changed if fake(value.node).dtype in HALVES}
    # A maximum or a logsumexp must be that of the stored elements: backward passes compare the two, and subtract them.
    selected: set[Value] = set()
    for value in reversed(region.body):
        if value in selected or (value.form and value.form.selects):
            selected.update(value.operands)
    stored = set(map(base_of, region.outputs))
    return {value for value in stored & selected if fake(value.node).dtype in HALVES}
