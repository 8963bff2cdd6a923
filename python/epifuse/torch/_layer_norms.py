"""Moves a LayerNorm across the matmuls that read it, so that they multiply its input as it lies.

`((x - mean) * r * gain + bias) @ w` becomes `(x @ v - mean * v.sum(0)) * r + bias @ w`, with `v = gain * w`. The matmul
before gives `mean` and `r` from the sums of `x` and of its squares, and Inductor makes the rest in one pass over `w`.

This rewrite re-associates, and rounds `v` where the normed value was rounded. Both subtractions lose digits if a row's
mean is much larger than its deviation. Such a row sets a flag on the device, and the later op then runs again as the
model has it. It is for bfloat16: in float16, `v` could overflow or vanish.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from epifuse.torch._expressions import Expr, apply, matmul, read, reduce, reshape
from epifuse.torch._matmuls import operands_of
from epifuse.torch._nodes import Size, arguments, fake, is_by_rows, is_tensor, op_name, same, same_shape, static
from epifuse.torch._norms import CAST, WIDE_RANGE, Norm, Spares, left_operands, uncast
from epifuse.torch._region import WIDEST_WINDOW, Fallback

aten = torch.ops.aten
_LARGEST_MEAN = 16  # deviations; it costs the variance 8 of its 24 bits
_LARGEST_VARIANCE = 2.0**100  # the unscaled product must not overflow
_FLAT = 1 - 2.0**-10  # the share of `eps` in `variance + eps`


@dataclass(frozen=True)
class _Written:
    """A LayerNorm as the graph has it."""

    x: Node
    eps: float
    steps: list[tuple[str, Node]]
    """Each `mul` or `add` of a vector that follows."""


def find_layer_norms(graph: Graph) -> list[Norm]:
    found = [(normed, _written(normed), matmuls) for normed, matmuls in left_operands(graph).items()]
    return [_moved(written, normed, matmuls) for normed, written, matmuls in found if written]


def _written(normed: Node) -> _Written | None:
    shape, node = fake(normed).shape, normed
    steps: list[tuple[str, Node]] = []
    while op_name(node) in ("mul", "add", CAST) and not node.kwargs and fake(node).dtype in WIDE_RANGE:
        vectors = [x for x in node.all_input_nodes if _is_a_row(x, shape[-1])]
        others = [x for x in node.all_input_nodes if x not in vectors]
        if len(others) != 1 or len(others[0].users) > 1 or not (vectors or op_name(node) == CAST):
            break
        steps[:0] = [(op_name(node), vector) for vector in vectors]
        node = others[0]

    if op_name(node) != "mul" or list(map(op_name, node.args)) != ["sub", "rsqrt"]:
        return None
    centred, scale = node.all_input_nodes
    shifted = scale.all_input_nodes[0]
    if op_name(shifted) != "add" or shifted.kwargs or centred.kwargs or not isinstance(eps := shifted.args[1], float):
        return None
    variance, mean = shifted.all_input_nodes[0], centred.all_input_nodes[-1]
    if [op_name(variance), op_name(mean)] != ["getitem"] * 2 or op_name(both := mean.all_input_nodes[0]) != "var_mean":
        return None
    x, given = both.all_input_nodes[0], arguments(both)
    x = x.all_input_nodes[0] if op_name(x) == CAST else x
    is_layer_norm = (variance.args, mean.args) == ((both, 0), (both, 1))
    is_layer_norm &= uncast(centred.all_input_nodes[0]) is uncast(x)
    is_layer_norm &= is_by_rows(both) and given.get("correction") == 0 and given["keepdim"]
    is_alone = all(len(step.users) == 1 for step in (centred, scale, shifted, variance, mean))
    is_bfloat16 = fake(x).dtype == fake(normed).dtype == torch.bfloat16
    is_wide = same_shape(fake(x).shape, shape) and (static(shape[-1]) or 0) > WIDEST_WINDOW
    return _Written(x, eps, steps) if is_layer_norm and is_alone and is_bfloat16 and is_wide else None


def _is_a_row(node: Node, width: Size) -> bool:
    is_float = is_tensor(node) and fake(node).dtype in WIDE_RANGE and fake(node).dim() > 0
    return is_float and same(fake(node).numel(), width) and same(fake(node).shape[-1], width)


def _moved(written: _Written, normed: Node, matmuls: list[Node]) -> Norm:
    add = Spares(normed)
    x = add(aten.reshape.default, written.x, [-1, static(fake(normed).shape[-1])])
    mean, scale = _statistics(add, add.cast(x, torch.float32), written.eps)
    vectors = [(op, add(aten.reshape.default, vector, [-1, 1])) for op, vector in written.steps]

    terms, checked = {}, [add(aten.reshape.default, scale, [-1])]
    for node in matmuls:
        add = Spares(node)
        weight, sums, biases = _folded(add, operands_of(node)[1], vectors)
        term = (matmul(_load(x), _load(weight)) - _load(mean) * _load(sums)) * _load(scale)
        terms[node] = term + _bias(biases, _load(scale), written.eps) if biases else term
        checked.append(add(aten.mul.Tensor, sums, 0))  # NaN for a weight that is not finite
    flag = add(aten.any.default, add(aten.isnan.default, add(aten.cat.default, checked)))
    return Norm(matmuls, x, scale, terms, Fallback(flag, _as_written(written, _load(x), _load(mean))))


def _load(node: Node) -> Expr:
    return read(node, "load")


def _statistics(add: Spares, x: Node, eps: float) -> tuple[Node, Node]:
    """Each row's mean and `r`, which is NaN where the rewrite would lose digits or range."""
    mean = add(aten.mean.dim, x, [1], True)
    squares = add(aten.mean.dim, add(aten.mul.Tensor, x, x), [1], True)
    variance = add(aten.sub.Tensor, squares, add(aten.mul.Tensor, mean, mean))
    largest_mean = add(aten.mul.Tensor, add(aten.sqrt.default, variance), _LARGEST_MEAN)
    is_centred = add(aten.le.Tensor, add(aten.abs.default, mean), largest_mean)
    fits = add(aten.bitwise_and.Tensor, is_centred, add(aten.le.Scalar, variance, _LARGEST_VARIANCE))
    scale = add(aten.rsqrt.default, add(aten.add.Tensor, variance, eps))
    return mean, add(aten.where.self, fits, scale, add.full(torch.nan))


def _folded(add: Spares, weight: Node, vectors: list[tuple[str, Node]]) -> tuple[Node, Node, list[Node]]:
    """`v`, its sums, and if there is a bias, `bias @ w`: with `w` as it is, and then as rounded in `v`."""
    gain = bias = None
    for op, vector in vectors:
        column = add.cast(vector, torch.float32)
        if op == "mul":
            gain = add(aten.mul.Tensor, gain, column) if gain else column
            bias = bias and add(aten.mul.Tensor, bias, column)
        else:
            bias = add(aten.add.Tensor, bias, column) if bias else column
    folded, rounded = weight, (wide := add.cast(weight, torch.float32))
    forms = [wide]
    if gain:
        folded = add.cast(add(aten.mul.Tensor, wide, gain), torch.bfloat16)
        # The mean cancels only against the sums of the rounded weights, and Inductor may skip a cast.
        bits = add(aten.mul.Tensor, add.cast(add(aten.view.dtype, folded, torch.int16), torch.int32), 1 << 16)
        rounded = add(aten.view.dtype, bits, torch.float32)
        has_digits = add(aten.ge.Scalar, add(aten.abs.default, rounded), torch.finfo(torch.bfloat16).tiny)
        forms.append(add(aten.where.self, has_digits, add(aten.div.Tensor, rounded, gain), wide))
    total = functools.partial(add, aten.sum.dim_IntList)
    return folded, total(rounded, [0]), [total(add(aten.mul.Tensor, form, bias), [0]) for form in forms if bias]


def _bias(forms: list[Node], scale: Expr, eps: float) -> Expr:
    """A bias may cancel a large channel, so it must meet `v`'s rounding. But a flat row's result is the bias alone."""
    if len(forms) == 1:
        return _load(forms[0])
    return apply("where", apply("gt", scale * scale * eps, _FLAT), *map(_load, forms))


def _as_written(written: _Written, x: Expr, mean: Expr) -> Expr:
    # Where the sum has overflowed, so do the squares, and `r` is 0.
    centred = x - apply("where", apply("isinf", mean), 0, mean)
    normed = centred * apply("rsqrt", reduce("mean", centred * centred, [1]) + written.eps)
    for op, vector in written.steps:
        normed = apply(op, normed, reshape(_load(vector), x.shape[1:]))
    return Expr("to_half", (normed,), torch.bfloat16, x.shape)
