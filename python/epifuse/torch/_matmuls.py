"""Reads ATen's matmuls: a bare product, with the op's own scales and bias around it."""

from __future__ import annotations

import torch
from torch.fx import Node

from epifuse.torch._casts import cast
from epifuse.torch._expressions import FLOATS, FP8, Expr, Unsupported, matmul, reshape
from epifuse.torch._import import Call, Reader, imported_by
from epifuse.torch._nodes import arguments, fake, is_tensor, op_name, same, same_shape


def import_matmul(node: Node) -> Expr:
    """Raises Unsupported."""
    if any(is_tensor(operand) and fake(operand).device != fake(node).device for operand in node.all_input_nodes):
        raise Unsupported("its operands are on several devices")
    return imported_by(_READERS[op_name(node)], node)


def operands_of(node: Node) -> list[Node]:
    """A and B."""
    return list(arguments(node).values())[_READERS[op_name(node)] is _biased :][:2]


def _factors(call: Call) -> tuple[Expr, Expr]:
    a, b = (call.tensor(operand, "load") for operand in operands_of(call.whole))
    types = [torch.int8] if call.name == "_int_mm" else FLOATS
    if not ((a.dtype in FP8 and b.dtype in FP8 and "scaled" in call.name) or (a.dtype == b.dtype and a.dtype in types)):
        raise Unsupported(f"epifuse does not multiply {a.dtype} by {b.dtype}")
    return a, b


def _product(call: Call) -> Expr:
    return matmul(*_factors(call))


def _grouped(call: Call) -> Expr:
    given, (a, b) = call.named, _factors(call)
    if given["offs"] is None or len(a.shape) != 2 or given["bias"] is not None or given.get("scale_result") is not None:
        raise Unsupported("its groups are neither rows nor stretches of K, or it has a bias")
    rest = (call.tensor(given[name], "load") for name in ("scale_a", "scale_b", "offs") if name in given)
    return Expr(call.name.removeprefix("_"), (a, b, *rest), torch.float32, tuple(call.result.shape))


def _biased(call: Call) -> Expr:
    """An operand whose factor is 0 is not read, so its NaNs do not spread."""
    alpha, beta = call.named["alpha"], call.named["beta"]
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
        raise Unsupported("its alpha is 0, or its factors are dynamic")
    product = call.scaled(_product(call), alpha)
    return product if beta == 0 else product + call.scaled(call.unrounded(call.values[0]), beta)


def _scaled(call: Call) -> Expr:
    given, product = call.named, _product(call)
    nodes = [given["scale_a"], given["scale_b"]]
    if "recipe_a" in given:
        # The recipes 0 and 1 are by tensor and by row; the swizzle 0 is none.
        blocks = any(list(given[key]) not in ([0], [1]) for key in ("recipe_a", "recipe_b"))
        if blocks or any(given["swizzle_a"]) or any(given["swizzle_b"]) or given["contraction_dim"]:
            raise Unsupported("it is scaled by blocks, or names its own inner dims")
        nodes = [scales[0] for scales in nodes]
    if given.get("scale_result") is not None or call.result.dtype == torch.float8_e5m2:
        raise Unsupported("it has a scale_result, or gives float8_e5m2")
    m, n = product.shape
    left, right = scales = [call.tensor(node) for node in nodes]
    for scale, vector in zip(scales, ([m, 1], [1, n]), strict=True):
        is_single = same(scale.numel, 1) and len(scale.shape) <= 2
        if scale.dtype != torch.float32 or not (is_single or same_shape(scale.shape, vector)):
            raise Unsupported("it is scaled by blocks")
    # Two scalars are multiplied once, not for each element.
    result = product * (left * right) if same(left.numel * right.numel, 1) else product * left * right
    if given["bias"] is not None:
        result += reshape(call.tensor(given["bias"]), [n])
    if call.result.dtype not in FP8:
        return result
    if call.result.is_cuda:  # cuBLAS saturates
        return Expr("to_fp8", (result,), call.result.dtype, result.shape)
    return cast(result, call.result.dtype, call.result.device)


GROUPED = ("_grouped_mm", "_scaled_grouped_mm")
_READERS: dict[str, Reader] = {
    **dict.fromkeys(GROUPED, _grouped),
    **dict.fromkeys(("mm", "bmm", "_int_mm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _biased),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _scaled),
}
MATMULS = frozenset(_READERS)
