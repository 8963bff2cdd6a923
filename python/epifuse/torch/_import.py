"""Reads one ATen node as a typed expression. Promotions become casts, and nothing is rewritten."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node

from epifuse.torch._casts import cast, scalar
from epifuse.torch._expressions import (
    COMPARISONS,
    FLOATS,
    FP8,
    INTEGERS,
    Expr,
    Kind,
    Unsupported,
    apply,
    cat,
    computed_as,
    expand,
    read,
    reduce,
    reshape,
)
from epifuse.torch._nodes import (
    RESHAPES,
    SPLITS,
    arguments,
    fake,
    has_hint,
    is_tensor,
    op_name,
    original_op,
    same_shape,
    static,
)

_TYPES = (*FLOATS, *FP8, *INTEGERS, torch.bool)
_MOST_DIMS = 8
# PyTorch decomposes these in float32. The cast that ends each is not the user's, and Inductor skips it.
_WIDENED_ACTIVATIONS = [f"aten.{name}{suffix}.default" for name in ("silu", "gelu") for suffix in ("", "_backward")]
_LACKING = "the language does not have it"


def import_node(node: Node) -> Expr:
    """Raises Unsupported."""
    name = op_name(node)
    if name not in _READERS:
        raise Unsupported(_LACKING)
    expression = imported_by(_READERS[name], node)
    is_to_bfloat16 = expression.op == "to_half" and expression.dtype == torch.bfloat16  # float16's also cuts the range
    if is_to_bfloat16 and original_op(node) in _WIDENED_ACTIVATIONS:
        return Expr("to_result", expression.operands, expression.dtype, expression.shape)
    return expression


def imported_by(reader: Reader, node: Node) -> Expr:
    require_supported(node)
    expression = reader(Call(node))
    result = fake(node)
    if expression.dtype == torch.float32 and result.dtype in FLOATS:
        expression = expression.typed(result.dtype)
    if expression.kind is Kind.LEAF:
        expression = Expr("copy", (expression,), expression.dtype, expression.shape)
    if expression.dtype != result.dtype or not same_shape(expression.shape, result.shape):
        raise Unsupported(f"it gives {result.dtype}{list(result.shape)}, unlike the same op in the language")
    return expression


def require_supported(node: Node) -> None:
    """That a program can read or write this tensor."""
    if not is_tensor(node):
        raise Unsupported(_LACKING)
    tensor = fake(node)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("a tensor is sparse, nested or lazily negated")
    if tensor.dtype not in _TYPES or tensor.dim() > _MOST_DIMS:
        raise Unsupported(f"the language has no {tensor.dim()}-D tensors of {tensor.dtype}")


class Call:
    """A node's arguments. For a `getitem` they are those of the op that it picks a result of."""

    def __init__(self, node: Node) -> None:
        self.result = fake(node)
        is_piece = op_name(node) == "getitem"
        self.whole = node.all_input_nodes[0] if is_piece else node
        self.index: Any = node.args[1] if is_piece else None
        if op_name(self.whole) in ("", "getitem"):
            raise Unsupported(_LACKING)
        self.name = op_name(self.whole)
        self.named = arguments(self.whole)
        self.values = list(self.named.values())

    def tensor(self, node: Node, op: str = "read") -> Expr:
        require_supported(node)
        return read(node, op)

    @property
    def first(self) -> Expr:
        return self.tensor(self.values[0])

    def convert(self, value: Any, dtype: torch.dtype | None = None) -> Expr:
        """A tensor or a number in that type, which by default is the result's."""
        dtype, device = dtype or self.result.dtype, self.result.device
        return cast(self.tensor(value), dtype, device) if is_tensor(value) else scalar(value, dtype, device)

    def promoted(self, *values: Any) -> list[Expr]:
        if self.result.dtype in FP8:
            raise Unsupported("it computes in fp8")
        return [self.convert(value) for value in values]

    def unrounded(self, value: Any) -> Expr:
        """A scalar that ATen's kernels take in float32, though the result has fewer bits."""
        return self.convert(value, computed_as(self.result.dtype))

    def scaled(self, x: Expr, factor: Any) -> Expr:
        return x if isinstance(factor, int | float) and factor == 1 else x * self.unrounded(factor)


Reader = Callable[[Call], Expr]


def _function(op: str, arity: int) -> Reader:
    def reader(call: Call) -> Expr:
        if len(call.values) != arity:
            raise Unsupported(_LACKING)
        return apply(op, *call.promoted(*call.values))

    return reader


def _sum_or_difference(call: Call) -> Expr:
    def term(value: Any) -> Expr:
        return call.unrounded(value) if call.result.is_cuda and not is_tensor(value) else call.promoted(value)[0]

    left, right, *alpha = call.values
    return apply(call.name, term(left), call.scaled(term(right), alpha[0] if alpha else 1))


def _factors(call: Call) -> tuple[Expr, Expr]:
    """Of a product or a quotient. The CPU takes a second operand of one element as it takes a number."""
    left, right = call.values[:2]
    is_scalar = not is_tensor(right) or (not call.result.is_cuda and fake(right).dim() == 0)
    return (
        call.promoted(left)[0] if is_tensor(left) else call.unrounded(left),
        call.unrounded(right) if is_scalar else call.promoted(right)[0],
    )


def _integer_division(call: Call, op: str) -> Expr:
    left, right = call.promoted(*call.values[:2])
    if right.literal is None or right.literal <= 0:
        raise Unsupported("only PyTorch reports an integer division by zero")
    return apply(op, left, right)


def _divide(call: Call) -> Expr:
    mode = call.named.get("rounding_mode")
    if not call.result.is_floating_point():
        if mode != "floor":
            raise Unsupported(_LACKING)
        return _integer_division(call, "floor_divide")
    left, right = _factors(call)
    if mode == "floor":
        return apply("floor_divide", left, right)
    if call.result.is_cuda and not is_tensor(call.values[1]) and right.literal != 0:  # as ATen's CUDA kernel does
        quotient = left * (call.unrounded(1 / call.values[1]) if right.literal else apply("reciprocal", right))
    else:
        quotient = left / right
    if mode is None:
        return quotient
    is_rounded = is_tensor(call.values[1]) and fake(call.values[1]).dim() > 0  # before it is truncated
    return apply("trunc", quotient.typed(call.result.dtype) if is_rounded else quotient)


def _remainder(call: Call) -> Expr:
    return _function("remainder", 2)(call) if call.result.is_floating_point() else _integer_division(call, "remainder")


def _multiply_add(call: Call) -> Expr:
    left, right, addend = call.promoted(*call.values)
    return left * right + addend


def _add_scaled(op: str) -> Reader:
    def reader(call: Call) -> Expr:
        if not call.result.is_floating_point():
            raise Unsupported(_LACKING)
        addend, left, right = call.promoted(*call.values[:3])
        return addend + apply(op, call.scaled(left, call.values[3]), right)

    return reader


def _power(call: Call) -> Expr:
    base, exponent = call.promoted(*call.values)
    if exponent.literal in (1, 2, 3) and call.values[1] in (1, 2, 3):  # ATen multiplies
        return math.prod([base] * (int(exponent.literal) - 1), start=base)
    if not call.result.is_floating_point():
        raise Unsupported(_LACKING)
    return apply("pow", base, exponent)


def _compare(call: Call) -> Expr:
    values = [fake(value) if is_tensor(value) else value for value in call.values]
    if any(torch.is_tensor(value) and value.dtype in FP8 for value in values):
        raise Unsupported("it computes in fp8")
    _, dtype = elementwise_dtypes(*values, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)
    if dtype not in _TYPES:
        raise Unsupported(f"it compares in {dtype}")
    return apply(call.name, *(call.convert(value, dtype) for value in call.values))


def _where(call: Call) -> Expr:
    return apply("where", call.convert(call.values[0], torch.bool), *call.promoted(*call.values[1:]))


def _full(name: str) -> Reader:
    def reader(call: Call) -> Expr:
        (value,) = call.promoted(call.named[name])
        if value.literal is None:
            return expand(value, call.result.shape)
        return dataclasses.replace(value, op="full", shape=tuple(call.result.shape))

    return reader


def _iota(call: Call) -> Expr:
    positions = Expr("arange", (), torch.int64, tuple(call.result.shape))
    if static(call.named["step"]) != 1:
        positions *= call.convert(call.named["step"], torch.int64)
    if static(call.named["start"]) != 0:
        positions += call.convert(call.named["start"], torch.int64)
    return cast(positions, call.result.dtype, call.result.device)


def _view(call: Call, op: str, *parameters: Any) -> Expr:
    if not all(x is None or (isinstance(x, int | torch.SymInt) and has_hint(x)) for x in parameters):
        raise Unsupported("a size depends on data")
    if call.first.dtype != call.result.dtype:
        raise Unsupported("it views the bits as another type")
    return Expr(op, (call.first,), call.result.dtype, tuple(call.result.shape), parameters)


def _dim(call: Call) -> int:
    dim: int = call.named["dim"] % max(len(call.first.shape), 1)
    return dim


def _expand(call: Call) -> Expr:
    # matmul expands its operands even when they have the shape already.
    return _view(call, "expand" if expand(call.first, call.result.shape).op == "expand" else "reshape")


def _slice(call: Call) -> Expr:
    start, end, step = (call.named[name] for name in ("start", "end", "step"))
    is_to_the_end = end is None or (static(end) or 0) >= 2**62
    return _view(call, "slice", _dim(call), start, None if is_to_the_end else end, step)


def _cat(call: Call) -> Expr:
    parts = [call.convert(part) for part in call.named["tensors"]]
    if any(len(part.shape) != call.result.dim() for part in parts):  # an empty vector joins anything
        raise Unsupported(_LACKING)
    return cat(parts, call.named["dim"])


def _reduced_dims(call: Call) -> list[int]:
    """ATen takes one, several, or none for all."""
    rank = len(call.first.shape)
    dims = call.named.get("dim", call.named.get("dims"))
    if rank == 0 or (len(call.values) > 1 and is_tensor(call.values[1])):  # max and min also take two tensors
        raise Unsupported(_LACKING)
    return sorted({dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))})


def _reduction(op: str) -> Reader:
    def reader(call: Call) -> Expr:
        if op == "sum" and call.result.dtype not in (*FLOATS, torch.int64):
            raise Unsupported(_LACKING)
        return reshape(reduce(op, call.promoted(call.values[0])[0], _reduced_dims(call)), call.result.shape)

    return reader


def _index_of_extremum(op: str) -> Reader:
    def reader(call: Call) -> Expr:
        x, dims = call.first, _reduced_dims(call)
        if len(dims) > 1:
            x, dims = reshape(x, [x.numel]), [0]
        return reshape(dataclasses.replace(reduce(op, x, dims), dtype=torch.int64), call.result.shape)

    return reader


def _dropout_mask(call: Call) -> Expr:
    mask, seed = call.whole, call.tensor(call.named["seed"], "load")
    factors = (x for user in mask.users if op_name(user) == "mul" for x in user.all_input_nodes if is_tensor(x))
    masked = [x for x in factors if x < mask and same_shape(fake(x).shape, call.result.shape)]
    operands = seed, *map(call.tensor, masked[:1])
    return Expr("dropout_mask", operands, torch.bool, tuple(call.result.shape), (call.named["p"],))


def _variance(call: Call) -> Expr:
    x, dims = call.first, _reduced_dims(call)
    correction, length = call.named.get("correction", ""), static(math.prod(x.shape[dim] for dim in dims))
    correction = 1 if correction is None else correction
    if not isinstance(correction, int | float) or length is None or length <= correction:
        raise Unsupported(_LACKING)
    centred = x - reduce("mean", x, dims)
    return reshape(
        call.scaled(reduce("mean", centred * centred, dims), length / (length - correction)), call.result.shape
    )


def _piece(call: Call) -> Expr:
    """One result of an op that has several."""
    if call.name == "var_mean":
        return _reduction("mean")(call) if call.index else _variance(call)
    if call.name in ("max", "min"):
        return (_index_of_extremum(f"arg{call.name}") if call.index else _reduction(f"a{call.name}"))(call)
    if call.name == "prepare_softmax_online":
        return reduce("sum_exp" if call.index else "amax", call.first, [_dim(call)])
    if call.name not in SPLITS:
        raise Unsupported(_LACKING)
    if call.name == "unbind":
        return _view(call, "select", _dim(call), call.index)
    lengths = call.values[1]
    start = sum(lengths[: call.index]) if isinstance(lengths, list) else lengths * call.index
    return _view(call, "slice", _dim(call), start, start + call.result.shape[_dim(call)], 1)


def _gather(call: Call) -> Expr:
    operands = call.first, call.tensor(call.named["index"])
    return Expr("gather", operands, call.result.dtype, tuple(call.result.shape), (_dim(call),))


def _index(call: Call) -> Expr:
    indices = call.named["indices"]
    if len(indices) != 1 or fake(indices[0]).dtype not in (torch.int32, torch.int64) or fake(indices[0]).dim() != 1:
        raise Unsupported(_LACKING)
    operands = call.tensor(call.values[0], "load"), call.tensor(indices[0], "load")
    return Expr("index", operands, call.result.dtype, tuple(call.result.shape))


_UNARY = "abs neg relu floor ceil round trunc sign sqrt rsqrt reciprocal exp exp2 log log2 sigmoid tanh erf expm1 log1p"
_READERS: dict[str, Reader] = {
    **{name: _function(name, 1) for name in [*_UNARY.split(), "sin", "cos", "bitwise_not"]},
    **{name: _function(name, 2) for name in ("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{f"logical_{name}": _function(f"bitwise_{name}", 1 + (name != "not")) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _function("bitwise_left_shift", 2)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _function("bitwise_right_shift", 2)),
    **dict.fromkeys(("isnan", "isinf"), lambda call: apply(call.name, call.first)),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("add", "sub"), _sum_or_difference),
    **dict.fromkeys(("div", "true_divide"), _divide),
    "mul": lambda call: apply("mul", *_factors(call)),
    "remainder": _remainder,
    "fma": _multiply_add,
    "addcmul": _add_scaled("mul"),
    "addcdiv": _add_scaled("div"),
    "pow": _power,
    "clamp_min": _function("maximum", 2),
    "clamp_max": _function("minimum", 2),
    "where": _where,
    "convert_element_type": lambda call: call.convert(call.values[0]),
    "clone": lambda call: call.first,
    "full": _full("fill_value"),
    "scalar_tensor": _full("s"),
    "iota": _iota,
    **dict.fromkeys([*RESHAPES, "squeeze", "unsqueeze", "alias"], lambda call: _view(call, "reshape")),
    "expand": _expand,
    "permute": lambda call: _view(call, "permute", *(dim % call.result.dim() for dim in call.named["dims"])),
    "slice": _slice,
    "select": lambda call: _view(call, "select", _dim(call), call.named["index"]),
    "getitem": _piece,
    "cat": _cat,
    **{name: _reduction(name) for name in ("sum", "mean", "amax", "amin")},
    "max": _reduction("amax"),
    "min": _reduction("amin"),
    **{name: _index_of_extremum(name) for name in ("argmax", "argmin")},
    "dropout_mask": _dropout_mask,
    "var": _variance,
    "gather": _gather,
    "index": _index,
}
IMPORTED = frozenset(_READERS)
