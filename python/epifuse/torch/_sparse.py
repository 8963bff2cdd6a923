"""Reads products with 2:4 sparse weights: cuSPARSELt's, which PyTorch's semi-structured tensors call, and torchao's.

No copy of a weight is kept. Its values and its metadata are read where they lie.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from epifuse._sparse import PANEL_BYTES, PANEL_K
from epifuse.torch._casts import cast
from epifuse.torch._cusparselt import bytes_of, learn_layout
from epifuse.torch._expressions import FP8, HALVES, Expr, Unsupported, apply, reshape, transposed
from epifuse.torch._import import Call, Reader
from epifuse.torch._nodes import SEMI_STRUCTURED_MM, TORCHAO_SPARSE_MM, Size, arguments, fake, op_name, same, static

_CUSPARSELT_MM = "_cslt_sparse_mm"


def sparse_operands(node: Node) -> list[Node]:
    """The dense operand and the sparse one, or none if the node is no sparse product."""
    names = {
        _CUSPARSELT_MM: ("dense_B", "compressed_A"),
        SEMI_STRUCTURED_MM: ("dense", "packed"),
        TORCHAO_SPARSE_MM: ("input", "weight"),
    }
    return [arguments(node)[name] for name in names.get(op_name(node), ())]


def dense_equivalent(node: Node) -> tuple[torch.Tensor, torch.Tensor]:
    """Fake tensors for the A and the B of the same product with the weight as a dense B."""
    x, weight = map(fake, sparse_operands(node))
    x = x if _has_k_last(node) else x.T
    return x, weight.new_empty(x.shape[-1], weight.shape[0])


def sums_fp8_in_tensor_cores(node: Node) -> bool:
    """On an H100 both libraries have the errors of `use_fast_accum`, and somewhat less only for a float32 result."""
    return any(fake(x).dtype in FP8 for x in sparse_operands(node)) and fake(node).dtype != torch.float32


def _has_k_last(node: Node) -> bool:
    """Of the dense operand."""
    return op_name(node) == TORCHAO_SPARSE_MM or bool(arguments(node).get("should_transpose_dense"))


def _sliced(x: Expr, dim: int, start: int, length: int) -> Expr:
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    return x if same(x.shape[dim], length) else Expr("slice", (x,), x.dtype, shape, (dim, start, start + length, 1))


def _product(x: Expr, values: Expr, metadata: Expr, *steps: tuple[int, ...]) -> Expr:
    dtype = torch.int32 if x.dtype == torch.int8 else torch.float32
    return Expr("sparse_mm", (x, values, metadata), dtype, (*x.shape[:-1], values.shape[0]), steps)


def _fixed(*sizes: Size) -> list[int]:
    known = [size for size in map(static, sizes) if size is not None]
    if len(known) < len(sizes):
        raise Unsupported("the sparse weight's shape is dynamic")
    return known


def _rows(call: Call) -> Expr:
    """The dense operand, as [M, K]. Layers that share it each have a transpose of their own."""
    dense = sparse_operands(call.whole)[0]
    if _has_k_last(call.whole):
        return call.tensor(dense, "load")
    if op_name(dense) == "permute" and [dim % 2 for dim in arguments(dense)["dims"]] == [1, 0]:
        return call.tensor(dense.all_input_nodes[0], "load")
    return transposed(call.tensor(dense, "load"))


def _cusparselt(call: Call) -> Expr:
    x, node = _rows(call), sparse_operands(call.whole)[1]
    compressed = call.tensor(node, "load")
    if x.dtype != compressed.dtype or x.dtype not in (*HALVES, torch.float8_e4m3fn, torch.int8):
        raise Unsupported(f"epifuse does not multiply {x.dtype} by sparse {compressed.dtype}")
    if len(compressed.shape) != 2 or not fake(node).is_contiguous() or not same(fake(node).storage_offset(), 0):
        raise Unsupported("the compressed weight is not as cuSPARSELt made it")
    n, width = _fixed(*compressed.shape)
    k = int(x.shape[-1])  # a guard, which only the one K that suits this weight can meet
    layout = learn_layout(fake(node), k)
    in_rows = _sliced(reshape(compressed, [n * width]), 0, layout.values_start, n * layout.values_pitch)
    values = _sliced(reshape(in_rows, [n, layout.values_pitch]), 1, 0, k // 2)
    count = n * width * compressed.dtype.itemsize
    all_bytes = Expr("load", (), torch.uint8, (count,), (node, bytes_of))
    metadata = _sliced(all_bytes, 0, layout.metadata_start, count - layout.metadata_start)

    result = _finished(call, _product(x, values, metadata, layout.row_steps, layout.four_steps))
    is_as_computed = call.named.get("transpose_result") or call.named.get("fuse_transpose")
    return result if is_as_computed else transposed(result)


def _finished(call: Call, product: Expr) -> Expr:
    """With cuSPARSELt's own scale, bias and rounding. It reads both by their addresses, whatever their types are."""
    alpha, bias = call.named.get("alpha"), call.named["bias"]
    dtype, device, n = call.result.dtype, call.result.device, product.shape[-1]
    if dtype == product.dtype and alpha is None and bias is None:
        return product
    result = cast(product, torch.float32, device)
    if alpha is not None and same(fake(alpha).numel(), 1):
        result *= reshape(cast(call.tensor(alpha), torch.float32, device), [])
    elif alpha is not None:
        result *= _vector(call, alpha, torch.float32, n)
    if bias is not None:
        wanted = torch.float16 if dtype in FP8 else dtype if dtype.is_floating_point else torch.float32
        result += _vector(call, bias, wanted, n)
    if dtype in FP8:
        return Expr("to_fp8", (result,), dtype, result.shape)
    if dtype.is_floating_point:
        return result
    return Expr("to_integer", (apply("round", result),), dtype, result.shape)  # which saturates


def _vector(call: Call, node: Node, dtype: torch.dtype, length: Size) -> Expr:
    tensor = fake(node)
    if tensor.dtype != dtype or not same(tensor.numel(), length) or not tensor.is_contiguous():
        raise Unsupported(f"its bias or its alpha is not a contiguous vector of {dtype}")
    return reshape(call.tensor(node), [length])


def _torchao(call: Call) -> Expr:
    """Its format is epifuse's, but for rows of metadata that pad N."""
    given: dict[str, Any] = call.named
    x, values, metadata = (call.tensor(given[name], "load") for name in ("input", "weight", "weight_meta"))
    n, half_k, padded_n, row_bytes = _fixed(*values.shape, *metadata.shape)
    panels = -(-2 * half_k // PANEL_K)
    is_whole = padded_n >= n and row_bytes == panels * PANEL_BYTES and fake(given["weight_meta"]).is_contiguous()
    if x.dtype not in FP8 or values.dtype not in FP8 or metadata.dtype != torch.uint8 or not is_whole:
        raise Unsupported("its operands are not in torchao's sparse fp8 format")
    x_scale, scale = (call.tensor(given[name]) for name in ("input_scale", "weight_scale"))
    if not same(x_scale.numel * x.shape[-1], x.numel) or not same(scale.numel, n):
        raise Unsupported("its scales are not one for each row")
    product = _product(x, values, _sliced(reshape(metadata, [panels, padded_n, PANEL_BYTES]), 1, 0, n))
    result = product * reshape(x_scale, [*x.shape[:-1], 1]) * reshape(scale, [n])
    return result if given["bias"] is None else result + reshape(call.tensor(given["bias"]), [n])


SPARSE_READERS: dict[str, Reader] = {
    _CUSPARSELT_MM: _cusparselt,
    SEMI_STRUCTURED_MM: _cusparselt,
    TORCHAO_SPARSE_MM: _torchao,
}
