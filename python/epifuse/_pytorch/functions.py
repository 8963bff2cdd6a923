"""PyTorch's function for each name of the language. Most are PyTorch's own, and the rest are spelt out here."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._errors import Error
from epifuse._pytorch.dropout import dropout, dropout_mask
from epifuse._pytorch.sparse import unpack_sparse
from epifuse._steps import BINARY_OPERATORS

Function = Callable[..., Any]


def _floor_divide(x: Any, other: Any) -> Any:
    """PyTorch's own has no derivative, where `div` has one of 0."""
    is_on_tensors = isinstance(x, Tensor) or isinstance(other, Tensor)
    return torch.div(x, other, rounding_mode="floor") if is_on_tensors else x // other


BINARY: dict[str, Function] = {symbol: getattr(operator, f"__{name}__") for name, symbol in BINARY_OPERATORS.items()}
BINARY["//"] = _floor_divide
UNARY: dict[str, Function] = {"+": operator.pos, "-": operator.neg, "~": operator.invert}
FACTORIES = frozenset("arange zeros ones full tensor scalar_tensor dropout_mask".split())
TAKE_ONLY_TENSORS = frozenset(
    """maximum minimum logical_and logical_or logical_xor lerp addcmul addcdiv sigmoid_backward tanh_backward
    silu_backward logaddexp mse_loss l1_loss smooth_l1_loss huber_loss""".split()
)
"""The language takes a number for any of their positional arguments, and PyTorch does not."""
TAKE_ONLY_FLOATS = frozenset(
    """gelu silu elu celu selu leaky_relu logsigmoid softplus mish hardswish hardsigmoid glu lerp softshrink hardshrink
    logaddexp normalize norm vector_norm softsign tanhshrink""".split()
)
"""The language converts an integer for them, and PyTorch does not."""
KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1", "self": "input"}
KEYWORDS |= dict.fromkeys(("split_size_or_sections", "split_sizes"), "split_size")
FIRST_KEYWORDS = ("grad_output", "condition", "input", "tensor", "x")
"""The first of these that a call has names its first argument."""

_aten = torch.ops.aten
_DTYPE_ALIASES = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}  # the bare names alone


def dtype_of(path: str) -> torch.dtype | None:
    dtype = _DTYPE_ALIASES.get(path) or getattr(torch, path.rpartition(".")[2], None)
    return dtype if isinstance(dtype, torch.dtype) else None


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels cast: a float saturates on its way to fp8 or to an integer."""
    if x.dtype == dtype or dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize > 1):
        return x.to(dtype)
    if dtype.is_floating_point:
        limited = x.to(torch.float32, copy=True)
        limited.detach().clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)  # which gradients pass, as in `to`
        return limited.to(dtype)
    if not x.is_floating_point():
        return x.to(dtype)
    limits, wide = torch.iinfo(dtype), x.double().nan_to_num(0.0)
    too_large = wide >= float(limits.max)
    return wide.masked_fill(too_large, 0).clamp(min=float(limits.min)).to(dtype).masked_fill(too_large, limits.max)


def indexed(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with the gradients of an element that is picked several times added in float32."""
    may_repeat = any(isinstance(part, Tensor) and part.ndim for part in (index if type(index) is tuple else [index]))
    return x.float()[index].to(x.dtype) if may_repeat and x.requires_grad and x.element_size() == 2 else x[index]


def _sizes(*positional: Any, **named: Any) -> Any:
    """A list of integers, which may be spread out, or be given as a sequence or by any keyword."""
    given = (*positional, *named.values())
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if isinstance(min, Tensor) != isinstance(max, Tensor) and min is not None and max is not None:
        return x.clamp(min=min).clamp(max=max)
    return x.clamp(min, max)


def _extremum(name: str, is_bare: bool) -> Function:
    def extremum(x: Any, dim: Any = None, keepdim: Any = False, other: Any = None) -> Any:
        second = other if dim is None else dim
        if isinstance(x, Tensor) and not isinstance(second, Tensor) and not (is_bare and isinstance(second, float)):
            if second is None or isinstance(second, tuple | list):
                return getattr(x, f"a{name}")(second or (), keepdim)
            return getattr(x, name)(second, keepdim)
        values = list(x) if isinstance(x, tuple | list) else [x]
        values += [value for value in (second, keepdim) if value is not None and value is not False]
        if not any(isinstance(value, Tensor) for value in values):
            return functools.reduce(getattr(torch, f"sym_{name}"), values)
        return getattr(torch, f"{name}imum")(*map(torch.as_tensor, values))

    return extremum


def _index_of_extremum(name: str) -> Function:
    return lambda x, dim=None, keepdim=False: getattr(x.byte() if x.dtype == torch.bool else x, name)(dim, keepdim)


def _affine(y: Tensor, weight: Any, bias: Any = None) -> Any:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(F.rms_norm(x, _sizes(normalized_shape), eps=eps), weight)


def _layer_norm(x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _affine(F.layer_norm(x, _sizes(normalized_shape), eps=eps), weight, bias)


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value), x)


def _all_dims(x: Tensor, dim: Any) -> Any:
    return tuple(range(x.ndim)) if dim is None or (isinstance(dim, tuple | list) and not dim) else dim


def _of_number(name: str, symbolic: Function) -> Function:
    """A built-in that must not fix the value of a symbolic size."""
    return lambda x: (symbolic if isinstance(x, torch.SymInt | torch.SymFloat) else getattr(builtins, name))(x)


# A name may start with "Tensor.", "builtins." or "math.", for that spelling alone.
_SPELT_OUT: dict[str, Function] = {
    "floor_divide": _floor_divide,
    "multiply_add": lambda x, y, z: x * y + z,
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "where": lambda condition, input, other: torch.where(condition, input, other),
    "Tensor.where": lambda x, condition, other: torch.where(condition, x, other),
    "masked_fill": _masked_fill,
    "relu": lambda x, inplace=False: x.relu(),
    "gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "threshold": lambda x, threshold, value, inplace=False: torch.where(x <= threshold, value, x),
    "gelu_backward": lambda dy, input, approximate="none": _aten.gelu_backward(dy, input, approximate=approximate),
    "silu_backward": lambda dy, input: dy * input.sigmoid() * (1 + input * (1 - input.sigmoid())),
    "threshold_backward": lambda dy, input, threshold: torch.where(input <= threshold, 0, dy),
    "dropout": dropout,
    "dropout_mask": dropout_mask,
    "gather": lambda x, dim, index, sparse_grad=False: x.gather(dim, index.long()),
    "cross_entropy": lambda x, target, *rest, **named: F.cross_entropy(
        x, target if target.is_floating_point() else target.long(), *rest, **named
    ),
    **{name: _index_of_extremum(name) for name in ("argmax", "argmin")},
    **{name: _extremum(name, False) for name in ("max", "min")},
    "amax": lambda x, dim=None, keepdim=False: x.amax(_all_dims(x, dim), keepdim),
    "amin": lambda x, dim=None, keepdim=False: x.amin(_all_dims(x, dim), keepdim),
    "logsumexp": lambda x, dim=None, keepdim=False: x.logsumexp(_all_dims(x, dim), keepdim),
    "norm": lambda x, p=2, dim=None, keepdim=False: torch.linalg.vector_norm(x, 2 if p == "fro" else p, dim, keepdim),
    "softmin": lambda x, dim: (-x).softmax(dim),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "unpack_sparse": unpack_sparse,
    "identity": lambda x: x,
    **dict.fromkeys(("reshape", "view"), lambda x, *sizes, **named: x.reshape(_sizes(*sizes, **named))),
    **dict.fromkeys(("expand", "broadcast_to"), lambda x, *sizes, **named: x.expand(_sizes(*sizes, **named))),
    **dict.fromkeys(("split", "split_with_sizes"), lambda x, split_size, dim=0: x.split(split_size, dim)),
    "permute": lambda x, *dims, **named: x.permute(_sizes(*dims, **named)),
    "view_as": Tensor.reshape_as,
    "swapaxes": Tensor.transpose,
    "unflatten": torch.unflatten,
    **dict.fromkeys(("finfo", "iinfo"), lambda type: (torch.finfo if type.is_floating_point else torch.iinfo)(type)),
    **{f"builtins.{name}": _extremum(name, True) for name in ("max", "min")},
    **{f"builtins.{name}": getattr(builtins, name) for name in ("bool", "abs", "tuple", "list")},
    "builtins.float": _of_number("float", torch.sym_float),
    "builtins.int": _of_number("int", torch.sym_int),
    "builtins.len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "builtins.round": lambda x, decimals=0: (
        x.round(decimals=decimals) if torch.is_tensor(x) else round(x, decimals or None)
    ),
    "builtins.pow": lambda x, exponent: x**exponent,
    "math.sqrt": torch.sym_sqrt,
    "math.exp2": lambda x: 2.0**x,
    "math.log": lambda x, base=None: math.log(x) if base is None else math.log(x, base),
}


@functools.cache
def find(path: str, is_method: bool) -> tuple[Function, bool]:
    """The function, and whether its first argument is a tensor, for which the language would take a number too."""
    module, _, name = path.rpartition(".")
    special = "Tensor" if is_method else module or "builtins"
    if function := _SPELT_OUT.get(f"{special}.{name}"):
        return function, is_method
    if module == "math":
        return getattr(math, name), False
    is_on_tensor = name not in (*FACTORIES, "where", "finfo", "iinfo", "cat", "concat", "concatenate", "stack")
    homes = (_SPELT_OUT, Tensor, F, torch, torch.special, torch.linalg, torch.ops.aten)
    for home in homes:
        if callable(function := home.get(name) if isinstance(home, dict) else getattr(home, name, None)):
            return function, is_on_tensor
    raise Error(f"this version of PyTorch has no function {name}")
