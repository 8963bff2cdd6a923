"""ATen's matmuls, each as a bare product and the first line of its epilogue."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from epifuse.torch._forms import FLOATS, FP8, Form, is_printable, is_supported, pointwise
from epifuse.torch._nodes import arguments, fake, hint, op_name, same, same_shape, static

MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")


class Unsupported(Exception):
    """Says why a matmul stays with Inductor."""


@dataclass(frozen=True)
class Matmul:
    node: Node
    """The node whose value `form` gives."""
    a: Node
    b: Node
    form: Form
    """The op's own scales and bias, applied to `accum`."""
    fast_accum: bool = False
    unpadded: tuple[Node, ...] = ()
    """The operands of which the library would be given padded copies."""

    @property
    def mnk(self) -> tuple[int, int, int]:
        *_, m, k = fake(self.a).shape
        return hint(m), hint(fake(self.b).shape[-1]), hint(k)


def read_matmul(node: Node) -> Matmul:
    """Raises Unsupported."""
    name, given = op_name(node), arguments(node)
    values = list(given.values())
    if name in ("addmm", "baddbmm"):
        matmul = Matmul(node, values[1], values[2], _biased(values[0], given["alpha"], given["beta"]))
    elif name.startswith("_scaled_mm"):
        matmul = Matmul(node, values[0], values[1], _scaled(node, given), given["use_fast_accum"])
    else:
        matmul = Matmul(node, values[0], values[1], pointwise("accum", cost=0))
    tensors = [node, matmul.a, matmul.b, *matmul.form.operands]
    if not all(map(is_supported, tensors)) or not is_printable(matmul.form.arguments):
        raise Unsupported("an operand has a type or layout that epifuse lacks, or a size that depends on data")
    if any(fake(tensor).device != fake(node).device for tensor in tensors):
        raise Unsupported("its operands are on several devices")
    a, b = fake(matmul.a).dtype, fake(matmul.b).dtype
    if not ((a in FP8 and b in FP8) or (a == b and a in FLOATS) or (a == b == torch.int8 and name == "_int_mm")):
        raise Unsupported(f"epifuse does not multiply {a} by {b}")
    return _unpadded(matmul)


def _is(number: Any, value: int) -> bool:
    return isinstance(number, int | float) and number == value


def _biased(bias: Node, alpha: Any, beta: Any) -> Form:
    product = "accum" if _is(alpha, 1) else "accum * {0}"
    if _is(beta, 0):  # the bias is not read, so its NaNs do not spread
        return pointwise(product, alpha)
    return pointwise(product + (" + {1}" if _is(beta, 1) else " + {1} * {2}"), alpha, bias, beta)


def _scaled(node: Node, given: dict[str, Any]) -> Form:
    scales = [given["scale_a"], given["scale_b"]]
    if "recipe_a" in given:
        # The recipes 0 and 1 are by tensor and by row; the swizzle 0 is none.
        blocks = any(list(given[key]) not in ([0], [1]) for key in ("recipe_a", "recipe_b"))
        if blocks or any(given["swizzle_a"]) or any(given["swizzle_b"]) or given["contraction_dim"]:
            raise Unsupported("it is scaled by blocks, or names its own inner dims")
        scales = [scale[0] for scale in scales]
    if given.get("scale_result") is not None:
        raise Unsupported("it has a scale_result")
    m, n = fake(node).shape[-2:]
    for scale, vector in zip(scales, ([m, 1], [1, n]), strict=True):
        single = same(fake(scale).numel(), 1) and fake(scale).dim() <= 2
        if fake(scale).dtype != torch.float32 or not (single or same_shape(fake(scale).shape, vector)):
            raise Unsupported("it is scaled by blocks")
    # Two scalars are multiplied once, not for each element.
    scalars = all(same(fake(scale).numel(), 1) for scale in scales)
    template, values = "accum * ({0} * {1})" if scalars else "accum * {0} * {1}", scales
    if (bias := given["bias"]) is not None:
        template, values = template + (" + {2}" if fake(bias).dim() == 1 else " + {2}.flatten()"), [*scales, bias]
    if fake(node).dtype in FP8:
        template = f"({template}).to({fake(node).dtype}).float()"
    return pointwise(template, *values, cost=2)


def _unpadded(matmul: Matmul) -> Matmul:
    """Undoes Inductor's padding of M and N, whose copies only cuBLAS needs. A padded K stays: it aligns rows."""
    result, a, b = matmul.node, matmul.a, matmul.b
    rank = fake(result).dim()
    while len(result.users) == 1 and op_name(user := next(iter(result.users))) == "slice":
        given = arguments(user)
        dim = given["dim"] % rank - rank
        source = _before_padding(a if dim == -2 else b, dim) if dim >= -2 else None
        if source is None or static(given["start"] or 0) != 0 or static(given["step"]) != 1:
            break
        if not same(fake(source).shape[dim], fake(user).shape[dim]):
            break
        result, a, b = (user, source, b) if dim == -2 else (user, a, source)
    if result is matmul.node:
        return matmul
    # A bias or a scale was padded too, and is cut back like the product.
    template = matmul.form.template
    for index, operand in enumerate(matmul.form.arguments):
        if isinstance(operand, Node) and fake(operand).dim():
            ends = zip(fake(operand).shape[-2:][::-1], fake(result).shape[::-1], strict=False)
            if None in (lengths := [1 if same(have, 1) else static(want) for have, want in ends]):
                return matmul
            cut = ", ".join(f":{length}" for length in reversed(lengths))
            template = template.replace(f"{{{index}}}", f"{{{index}}}[..., {cut}]")
    unpadded = tuple(new for new, old in ((a, matmul.a), (b, matmul.b)) if new is not old)
    return Matmul(result, a, b, dataclasses.replace(matmul.form, template=template), matmul.fast_accum, unpadded)


def _before_padding(node: Node, dim: int) -> Node | None:
    """The operand, if the node only pads the end of that dim of it."""
    if op_name(node) != "constant_pad_nd":
        return None
    given = arguments(node)
    end = 2 * (-dim - 1) + 1
    others = (static(amount) for index, amount in enumerate(given["pad"]) if index != end)
    source: Node = given["self"]
    return (
        source
        if all(amount == 0 for amount in others) and hint(fake(source).shape[dim]) <= hint(fake(node).shape[dim])
        else None
    )
