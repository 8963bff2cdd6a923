"""Reads ATen's matmuls: a bare product, with the op's own scales and bias around it."""

from __future__ import annotations

import torch
from torch.fx import Node

from epifuse.torch._casts import cast
from epifuse.torch._expressions import FLOATS, FP8, Expr, Unsupported, matmul, reshape
from epifuse.torch._hidden_matmuls import hidden_operands
from epifuse.torch._import import Call, Reader, imported_by
from epifuse.torch._nodes import arguments, fake, has_hint, is_tensor, op_name, same, same_shape
from epifuse.torch._sparse import SPARSE_READERS, sparse_operands


def import_matmul(node: Node) -> Expr:
    """Raises Unsupported."""
    if any(is_tensor(operand) and fake(operand).device != fake(node).device for operand in node.all_input_nodes):
        raise Unsupported("its operands are on several devices")
    # Whether fusing a dense matmul pays depends on its sizes. A grouped one gains at any number of rows.
    sizes = (size for x in node.all_input_nodes if is_tensor(x) for size in fake(x).shape)
    if op_name(node) not in GROUPED and not all(map(has_hint, sizes)):
        raise Unsupported("a size depends on data")
    return imported_by(_READERS[op_name(node)], node)


def operands_of(node: Node) -> list[Node]:
    """A and B."""
    if special := hidden_operands(node) or sparse_operands(node):
        return special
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
    scales, recipes = _scales(call) if "scale_a" in given else ([], ())
    rest = (call.tensor(node, "load") for node in (*scales, given["offs"]))
    op = "scaled_grouped_mm" if scales else "grouped_mm"
    return Expr(op, (a, b, *rest), torch.float32, tuple(call.result.shape), recipes)


def _biased(call: Call) -> Expr:
    """An operand whose factor is 0 is not read, so its NaNs do not spread."""
    alpha, beta = call.named["alpha"], call.named["beta"]
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
        raise Unsupported("its alpha is 0, or its factors are dynamic")
    product = call.scaled(_product(call), alpha)
    return product if beta == 0 else product + call.scaled(call.unrounded(call.values[0]), beta)


def _scales(call: Call) -> tuple[list[Node], tuple[str, ...]]:
    """The two scales, and the recipes if they are named and are by blocks."""
    given = call.named
    if "recipe_a" not in given:
        return [given["scale_a"], given["scale_b"]], ()
    recipes = tuple(_RECIPES.get(tuple(given[key]), "") for key in ("recipe_a", "recipe_b"))
    if not all(recipes) or any(given["swizzle_a"]) or any(given["swizzle_b"]) or given["contraction_dim"]:
        raise Unsupported("its scales are swizzled or by blocks of fewer than 128, or it names its own inner dims")
    return [given["scale_a"][0], given["scale_b"][0]], recipes if any("Block" in x for x in recipes) else ()


def _scaled(call: Call) -> Expr:
    given, product, (nodes, recipes) = call.named, _product(call), _scales(call)
    if given.get("scale_result") is not None or call.result.dtype == torch.float8_e5m2:
        raise Unsupported("it has a scale_result, or gives float8_e5m2")
    m, n = product.shape
    left, right = scales = [call.tensor(node) for node in nodes]
    if any(scale.dtype != torch.float32 for scale in scales):
        raise Unsupported("its scales are not float32")
    pairs = zip(scales, ([m, 1], [1, n]), strict=True)
    if recipes or not all((same(x.numel, 1) and len(x.shape) <= 2) or same_shape(x.shape, row) for x, row in pairs):
        loaded = (call.tensor(node, "load") for node in nodes)
        result = Expr("scaled_mm", (*product.operands, *loaded), product.dtype, product.shape, recipes)
    else:  # two scalars are multiplied once, not for each element
        result = product * (left * right) if same(left.numel * right.numel, 1) else product * left * right
    if given["bias"] is not None:
        result += reshape(call.tensor(given["bias"]), [n])
    if call.result.dtype not in FP8:
        return result
    if call.result.is_cuda:  # cuBLAS saturates
        return Expr("to_fp8", (result,), call.result.dtype, result.shape)
    return cast(result, call.result.dtype, call.result.device)


# F.ScalingType's members, by their numbers.
_RECIPES = {(0,): "TensorWise", (1,): "RowWise", (4,): "BlockWise1x128", (5,): "BlockWise128x128"}
GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_READERS: dict[str, Reader] = {
    **SPARSE_READERS,
    **dict.fromkeys(GROUPED, _grouped),
    **dict.fromkeys(("mm", "bmm", "_int_mm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _biased),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _scaled),
}
MATMULS = frozenset(_READERS)
