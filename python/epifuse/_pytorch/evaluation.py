"""The language's meaning in PyTorch: a program's steps, run one by one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from epifuse._dataflow import CASTS, VIEWS, is_product, operands_first
from epifuse._errors import Error
from epifuse._pytorch import functions
from epifuse._pytorch.functions import cast
from epifuse._pytorch.products import NARROW, Products
from epifuse._steps import Attribute, Starred, Step, Steps, Symbol, Variable

_CAST_TYPES = {"char": torch.int8, "byte": torch.uint8}
_CAST_TYPES |= {name: getattr(torch, name) for name in ("float", "half", "bfloat16", "long", "int", "bool")}
_TYPED_BY_INPUT = ("rms_norm", "layer_norm", "masked_fill")  # their other tensors do not promote the result
_MOVES = ("cat", "concat", "concatenate", "stack", "gather", "index_select", "repeat_interleave")


class _Saved(torch.autograd.Function):
    """Has the value that was saved, and the gradient of the product, which a compiler then need not compute."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, saved: Tensor) -> Tensor:
        return saved.view_as(saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _pinned(x: Tensor) -> Tensor:
    """The same 16-bit float, by way of its bits. Inductor would otherwise keep it in float32, and never round it."""
    bits = x.detach().view(torch.int16).to(torch.int32).bitwise_and(0xFFFF)
    return _Saved.apply(x, bits.to(torch.int16).view(x.dtype))  # type: ignore[no-any-return]


def _operand(x: Tensor) -> Tensor:
    """As in PyTorch, one of fp8 has no gradient. Autograd would round that to fp8, in which most are zero."""

    def refuse(_: Tensor) -> None:
        raise Error(f"no gradient passes through a product's {x.dtype} operand: detach what is quantised")

    if x.requires_grad and x.element_size() == 1:
        x = x.view_as(x)
        x.register_hook(refuse)  # type: ignore[no-untyped-call]
    return x


def _as_stored(moved: Tensor, parts: Any) -> Tensor:
    """Elements that only move keep their `.dtype`. They are widened so that their gradients add up in float32."""
    types = {getattr(part, "dtype", moved.dtype) for part in tree_leaves(parts)}
    return moved.to(types.pop()) if len(types) == 1 else moved


class Evaluation:
    """A float keeps the type that it is stored in, or was cast to, until arithmetic needs it, and is then widened.

    With `saved`, this is for a backward pass: products run in their operands' own type, as they do in PyTorch, so that
    their gradients are GEMMs of that type too, and those in `saved` have the values given there. The values
    in `pinned` keep their rounding whatever compiles these operations.
    """

    def __init__(
        self,
        steps: Steps,
        arguments: Sequence[Any],
        saved: Mapping[Variable, Tensor] | None = None,
        pinned: Collection[Variable] = (),
    ) -> None:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self.wide = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
        self.values: dict[Variable, Any] = dict(zip(steps.parameters, arguments, strict=True))
        self._device = max(tensors, key=lambda x: not x.is_cpu).device
        self._saved, self._pinned = saved, pinned
        self._eager_types = WeakIdKeyDictionary()
        """Of a widened float, the type that PyTorch would have given it, to which a product rounds its operand."""
        self._rounded_products = WeakIdKeyDictionary()
        with torch._C._DisableAutocast():
            for step in steps.steps:
                self._run(step)
            self._rounded_products.clear()  # results are not widened, so a residual's gradient is no copy
            self.outputs: list[Tensor] = tree_leaves(self._value(steps.result))

    def _run(self, step: Step) -> None:
        if step.form == "unpack":
            self._unpack(step.results, list(self._value(step.args[0])))
            return
        (result,) = step.results
        assert isinstance(result, Variable)
        value = self._product(step, result) if is_product(step) else self._other(step)
        is_half = result in self._pinned and getattr(value, "dtype", None) in (torch.bfloat16, torch.float16)
        self.values[result] = _pinned(value) if is_half else value

    def _unpack(self, targets: Sequence[Variable | Starred], items: list[Any]) -> None:
        for at, target in enumerate(targets):
            if isinstance(target, Starred):
                end = len(items) - len(targets[at + 1 :])
                items[at:end] = [items[at:end]]
        for target, item in zip(targets, items, strict=True):
            self.values[target.value if isinstance(target, Starred) else target] = item

    def _value(self, argument: Any) -> Any:
        match argument:
            case Variable():
                value = self.values[argument]
                return value.to(self.wide) if isinstance(value, Tensor) and value in self._rounded_products else value
            case Symbol(path):
                return functions.dtype_of(path) or path
            case Attribute(inner, name):
                owner = self._value(inner)
                if isinstance(owner, torch.finfo | torch.iinfo | tuple):
                    return getattr(owner, name)
                x = self._tensor(owner)
                view = x.permute(tuple(reversed(range(x.ndim)))) if name == "T" else getattr(x, name)
                return self._noted(view, [x])
            case slice(start=start, stop=stop, step=step):
                return slice(*self._value((start, stop, step)))
            case tuple() | list():
                parts = [self._value(x.value) if isinstance(x, Starred) else [self._value(x)] for x in argument]
                return type(argument)(item for part in parts for item in part)
        return argument

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        is_bool, is_float = isinstance(value, bool | torch.SymBool), isinstance(value, float | torch.SymFloat)
        dtype = torch.bool if is_bool else self.wide if is_float else torch.int64
        return torch.scalar_tensor(value, dtype=dtype, device=self._device)

    def _widened(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._widened, value))
        return value.to(self.wide) if isinstance(value, Tensor) and value.is_floating_point() else value

    def _eager_type(self, x: Tensor) -> torch.dtype:
        return self._eager_types.get(x, x.dtype)  # type: ignore[no-any-return, no-untyped-call]

    def _noted(self, result: Any, arguments: Any) -> Any:
        floats = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point()]
        if types := {self._eager_type(x) for x in [x for x in floats if x.ndim] or floats}:
            eager = types.pop() if len(types) == 1 else self.wide
            for x in tree_leaves(result):
                if isinstance(x, Tensor) and x.dtype == self.wide and not any(x is given for given in floats):
                    self._eager_types[x] = eager
        return result

    def _other(self, step: Step) -> Any:
        if self._saved is not None and step.name == "+" and (total := self._rounded_sum(step)) is not None:
            return total
        args = list(self._value(step.args))
        kwargs = {functions.KEYWORDS.get(key, key): self._value(value) for key, value in step.kwargs.items()}
        if step.form == "index":
            owner, index = args
            is_tensor = not isinstance(owner, tuple | list)
            return self._noted(functions.indexed(self._tensor(owner), index), [owner]) if is_tensor else owner[index]
        if step.form == "operator" and step.name in ("", "+") and len(args) == 1 and isinstance(args[0], Tensor):
            return args[0]
        if step.form in ("operator", "update"):
            return self._noted(self._operate(step.name, self._widened(args)), args)
        if not args:
            args = [kwargs.pop(key) for key in [key for key in functions.FIRST_KEYWORDS if key in kwargs][:1]]
        if step.form == "method" and step.name in CASTS:
            return self._cast(step.name, self._tensor(args[0]), [*args[1:], *kwargs.values()])
        return self._call(step, args, kwargs)

    def _rounded_sum(self, step: Step) -> Tensor | None:
        """A rounded product plus a bias of its type stays so, and one rounded gradient then serves both."""
        terms = [self.values[x] for x in step.args if isinstance(x, Variable)]
        if len(terms) < 2 or not all(isinstance(x, Tensor) and x.dtype == torch.bfloat16 for x in terms):
            return None
        if not any(x in self._rounded_products for x in terms):
            return None
        total: Tensor = terms[0] + terms[1]
        self._rounded_products[total] = True
        return total

    def _operate(self, symbol: str, args: list[Any]) -> Any:
        if len(args) == 1:
            return functions.UNARY[symbol](args[0]) if symbol else args[0]
        return functions.BINARY[symbol](*(tuple(x) if isinstance(x, list) else x for x in args))

    def _cast(self, name: str, x: Tensor, rest: list[Any]) -> Tensor:
        dtypes = [y.dtype if isinstance(y, Tensor) else y for y in rest if isinstance(y, Tensor | torch.dtype)]
        if not (dtype := _CAST_TYPES.get(name) or next(iter(dtypes), None)):
            return x
        result = cast(x, dtype)
        return result.view_as(result) if result is x else result  # a new object, with no eager type but its own

    def _call(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = step.function
        function, is_on_tensor = functions.find(step.name, step.form == "method")
        for ignored in ("device", "inplace"):
            kwargs.pop(ignored, None)
        if is_on_tensor and args:
            count = len(args) if name in functions.TAKE_ONLY_TENSORS else 1
            args[:count] = map(self._tensor, args[:count])
        if name in VIEWS or name in ("finfo", "iinfo"):
            return self._noted(function(*args, **kwargs), args[:1])

        # A `dtype` casts the operand, if there is one, and the result.
        dtype = kwargs.pop("dtype", None) or (args.pop() if args and isinstance(args[-1], torch.dtype) else None)
        is_new = name in functions.FACTORIES or name.endswith("_like")
        given, args, kwargs = (args, kwargs), self._widened(args), {k: self._widened(x) for k, x in kwargs.items()}
        if name in functions.FACTORIES:
            kwargs["device"] = self._device
        if dtype and is_new:
            kwargs["dtype"] = self.wide if dtype.is_floating_point else dtype
        elif dtype:
            args[0] = self._widened(cast(args[0], dtype))
        if name in functions.TAKE_ONLY_FLOATS and args:
            args[0] = args[0].to(self.wide)
        if any(x is True for x in args[1:]):  # perhaps `inplace`
            args[0] = args[0].clone() if isinstance(args[0], Tensor) else args[0]
        result = function(*args, **kwargs)
        if dtype:
            return cast(result, dtype)
        if name in _MOVES or (name == "dropout" and result is args[0]):
            result = _as_stored(result, given[0][0])
        return self._noted(result, given[0][:1] if name in _TYPED_BY_INPUT else given)

    def _product(self, step: Step, result: Variable) -> Tensor:
        step, at = operands_first(step)
        args = list(self._value(step.args))
        args[at : at + 2] = (_operand(cast(x, self._eager_type(x))) for x in args[at : at + 2])
        kwargs = {key: self._value(value) for key, value in step.kwargs.items()}
        products = Products(self.wide, keeps_types=self._saved is not None)
        product: Tensor = products.find(step.name)(*args, **kwargs)
        if self._saved is None:
            return product
        if result in self._saved and product.is_floating_point():
            product = _Saved.apply(product.to(self._saved[result].dtype), self._saved[result])
        if product.dtype in NARROW and not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
            self._rounded_products[product] = True
        return product
