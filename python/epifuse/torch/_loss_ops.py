"""The two ops that a linear layer with cross-entropy becomes in training. `_loss_head` puts them into the joint graph.

The first stores exp(logit - shift), with one shift for each row, and the rows' statistics. The gradient of the logits
is that matrix times a scale for each row, but for one element, the label's. So the second op writes that element, and
multiplies; the scale is in its epilogue or in its other operand. Nothing else passes over the matrix.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from epifuse.torch._loss_float16 import LARGEST, UNIT_COLUMNS, guess_lines, refit_lines, samples_of, units_in
from epifuse.torch._nodes import fake
from epifuse.torch._op import Launcher, launcher, make_spec
from epifuse.torch._report import Decision, shape_of, where_of

# A row's shift is guessed from a sample of its logits. bfloat16 has float32's range, so the greatest exponential may be
# as far as exp(_RANGE) from 1 either way, and leave room for the sums and the scales. Beyond that the GEMM runs again.
_SAMPLED_COLUMNS = 256
_HEADROOM = 30.0
_RANGE = 32.0
_PITCH = 64  # elements; the stored rows start on cache lines


@dataclass(frozen=True)
class Exponentials:
    """The first op's spec. Its tensors are A, B, perhaps the end of the rows that count, and vectors or numbers."""

    guess: str
    program: str
    options: dict[str, Any]
    by_column: list[bool]
    """Whether each tensor's last dim runs along the logits' columns."""
    statistics: int
    """How many more vectors than the unit, the maximum and the sum it gives."""
    kept: list[str]
    """The types of the full-size values that the user returns, which come last."""

    def __str__(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Logits:
    """The lines that compute the logits from some parameters, and the programs that begin with them."""

    parameters: list[str]
    vectors: list[str]
    """The parameters that have one element for each class."""
    body: list[str]
    name: str
    factors: list[str]
    """They multiply the stored matrix."""
    is_float16: bool

    @property
    def guess(self) -> str:
        if self.is_float16:
            return self._text("guess_shift", ["labels", "samples"], guess_lines(self.vectors, self.body, self.name))
        return self._text("guess_shift", [], [*self.body, f"return {self.name}.amax(1, True) + {_HEADROOM}"])

    @property
    def refit(self) -> str:
        parameters = ["rows", "greatest", "unit", "powers", "_only_if"]
        return self._text("gemm_exp_rows", parameters, refit_lines(self.body, self.name, self.factors))

    def program(self, results: list[str]) -> str:
        """`results` may use `is_label`, `stored` and `unit`."""
        stored, reach = "stored", _RANGE
        if self.is_float16:  # no scale is made of a unit that is far out, so only the sums need room
            stored, reach = f"stored.clamp({-LARGEST if self.factors else None}, {LARGEST})", 2 * _RANGE
        returned = ["~fits.all()", "torch.where(fits, shift, greatest)", "unit", stored, "greatest", "total", *results]
        lines = [
            *self.body,
            f"is_label = torch.arange({self.name}.shape[1]).int() == labels.int()",
            f"powers = torch.exp({self.name} - shift)",
            f"greatest = {self.name}.amax(1, True)",
            "unit = torch.exp(greatest - shift)",
            "total = torch.where(greatest.isinf(), 1.0, powers.sum(1, True) / unit)",
            f"fits = (greatest - shift).abs() <= {reach}",
            f"stored = {' * '.join(['powers', *self.factors])}",
            f"return {', '.join(returned)}",
        ]
        return self._text("gemm_exp", ["labels", "shift", "_only_if"], lines)

    def _text(self, name: str, parameters: list[str], lines: list[str]) -> str:
        return "\n    ".join([f"def {name}({', '.join([*self.parameters, *parameters])}):", *lines]) + "\n"


def spec_of(text: str, options: Mapping[str, Any]) -> str:
    return make_spec(text, {"out_dtype": "float32", **options}, [], 0)


def launcher_of(text: str, options: Mapping[str, Any]) -> Launcher:
    return launcher(spec_of(text, options))


@functools.lru_cache(maxsize=256)
def _read_exponentials(spec: str) -> tuple[Exponentials, Launcher, Launcher]:
    fields = Exponentials(**json.loads(spec))
    return fields, launcher_of(fields.guess, fields.options), launcher_of(fields.program, fields.options)


def _allocate_exponentials(spec: str, tensors: list[Tensor], labels: Tensor) -> list[Tensor]:
    """The unit, exp(maximum - shift), then the matrix, the maximum, the sum of exp(logit - maximum), and the rest.

    The matrix comes with its padding, since a hook on saved tensors may give back a contiguous copy.
    """
    fields, (a, b, *_) = _read_exponentials(spec)[0], tensors
    shape = a.shape[0], b.shape[-1]
    width = shape[1] + UNIT_COLUMNS * (a.dtype == torch.float16)
    powers = a.new_empty((shape[0], (width + _PITCH - 1) // _PITCH * _PITCH))
    unit, *vectors = (a.new_empty((shape[0], 1), dtype=torch.float32) for _ in range(3 + fields.statistics))
    return [unit, powers, *vectors, *(a.new_empty(shape, dtype=getattr(torch, dtype)) for dtype in fields.kept)]


def _exponentials(spec: str, tensors: list[Tensor], labels: Tensor) -> list[Tensor]:
    fields, guess, program = _read_exponentials(spec)
    results = _allocate_exponentials(spec, tensors, labels)
    out = results[0], results[1][:, : tensors[1].shape[-1]], *results[2:]
    guessed, shift = torch.empty_like(results[0]), torch.empty_like(results[0])
    flags = shift.new_ones(2, 16, dtype=torch.bool)  # each on 16 bytes
    if tensors[0].dtype == torch.float16:
        guess(*tensors, labels, samples_of(labels), out=(guessed,))
    else:
        step = max(tensors[1].shape[-1] // _SAMPLED_COLUMNS, 1)
        sample = slice(0, step * _SAMPLED_COLUMNS, step)
        guess(*(x[..., sample] if cut else x for x, cut in zip(tensors, fields.by_column, strict=True)), out=(guessed,))
    program(*tensors, labels, guessed, flags[0, 0], out=(flags[1, 0], shift, *out))
    # The same kernel gives the same logits, to the bit. It returns at once unless the first run set the flag.
    program(*tensors, labels, shift, flags[1, 0], out=(flags[0, 0], guessed, *out))
    if tensors[0].dtype == torch.float16:
        units_in(results[1]).copy_(results[0])
    return results


@dataclass(frozen=True)
class GradientProduct:
    """The second op's spec. Its first tensor is the other operand, and `parameters` name the rest."""

    is_left: bool
    is_transposed: bool
    parameters: list[str]
    """Any of `scale`, for the result; `column` and `row`, whose product it adds; `ends`, of the rows that count."""
    dtype: str
    options: dict[str, Any]
    origin: str
    """The name of the node that it replaces. Without it, two equal gradients would be merged, and share memory."""

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @property
    def program(self) -> str:
        a, b = ["powers.T" if self.is_transposed else "powers", "other"][:: 1 if self.is_left else -1]
        if "ends" not in self.parameters:
            result = f"{a} @ {b}"
        elif self.is_left == self.is_transposed:
            result = f"torch._grouped_mm({a}, {b}, offs=ends).squeeze(0)"
        else:
            result = f"torch._grouped_mm({a}, {b}[None], offs=ends)"
        if "scale" in self.parameters:  # a token that the loss drops has no gradient, even if its logits are NaN
            result = f"torch.where(scale == 0, 0.0, {result} * scale)"
        result += " + column * row" * ("row" in self.parameters)
        return f"def gemm_loss_gradient({', '.join(['powers', 'other', *self.parameters])}):\n    return {result}\n"

    def operands(self, powers: Tensor, classes: int, other: Tensor) -> tuple[Tensor, Tensor]:
        """For their shapes."""
        matrix = powers[:, :1].expand(-1, classes)  # a slice would add a guard
        gradient = matrix.t() if self.is_transposed else matrix
        return (gradient, other) if self.is_left else (other, gradient)


@functools.lru_cache(maxsize=256)
def _read_product(spec: str) -> tuple[GradientProduct, Launcher]:
    fields = GradientProduct(**json.loads(spec))
    return fields, launcher_of(fields.program, fields.options)


def _allocate_product(
    spec: str, powers: Tensor, classes: int, labels: Tensor, at_labels: Tensor, tensors: list[Tensor], *_: Any
) -> Tensor:
    fields = _read_product(spec)[0]
    a, b = fields.operands(powers, classes, tensors[0])
    return powers.new_empty((a.shape[0], b.shape[1]), dtype=getattr(torch, fields.dtype))


def _gradient_product(
    spec: str,
    powers: Tensor,
    classes: int,
    labels: Tensor,
    at_labels: Tensor,
    tensors: list[Tensor],
    after: list[Tensor],
) -> Tensor:
    """It does not read `after`, which only come before it."""
    # Every reader of the matrix writes the labels' elements first, so the write is seen by no one, autograd included.
    matrix = powers.data[:, :classes].scatter_(1, labels, at_labels)
    result = _allocate_product(spec, powers, classes, labels, at_labels, tensors)
    _read_product(spec)[1](matrix, *tensors, out=(result,))
    return result


torch.library.define("epifuse::exponentials", "(str spec, Tensor[] tensors, Tensor labels) -> Tensor[]")
torch.library.impl("epifuse::exponentials", ("cpu", "cuda"), _exponentials)
torch.library.register_fake("epifuse::exponentials", _allocate_exponentials)
torch.library.define(
    "epifuse::gradient_product",
    "(str spec, Tensor powers, SymInt classes, Tensor labels, Tensor at_labels, Tensor[] tensors, Tensor[] after)"
    " -> Tensor",
)
torch.library.impl("epifuse::gradient_product", ("cpu", "cuda"), _gradient_product)
torch.library.register_fake("epifuse::gradient_product", _allocate_product)
EXPONENTIALS = torch.ops.epifuse.exponentials.default
GRADIENT_PRODUCT = torch.ops.epifuse.gradient_product.default


def loss_decision(node: Node) -> Decision | None:
    """For `explain` and the log, if the node is one of the two ops."""
    arguments: Any = node.args
    if node.target is EXPONENTIALS:
        program, work = _read_exponentials(arguments[0])[0].program, "cross-entropy"
        a, b = map(fake, arguments[1][:2])
    elif node.target is GRADIENT_PRODUCT:
        fields, work = _read_product(arguments[0])[0], "cross-entropy'"
        _, powers, classes, _, _, (other, *_), _ = torch.fx.map_arg(arguments, lambda x: x.meta["val"])
        program, (a, b) = fields.program, fields.operands(powers, classes, other)
    else:
        return None
    shape, reason = shape_of(a, b), "as part of a loss head, which saves the passes over its logits"
    return Decision(
        f"{node.name} ({shape})", True, reason, program, where=where_of(node), shape=shape, fused_work=(work,)
    )
