"""The stand-ins for tensors, and for the numbers that reach the kernel as arguments."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from epifuse import _core, ops
from epifuse._adapters.base import dtype_name
from epifuse._program import refusal_of
from epifuse._record.recording import Globals, Recording, flattened
from epifuse._steps import BINARY_OPERATORS, Attribute, Step, Symbol, Variable

_GIVE_TUPLES = ("chunk", "split", "split_with_sizes", "unbind")
_OF_TENSORS = ("shape", "ndim", "dim", "size", "numel", "device")
_LONGEST_EXPRESSION = 1000


class StandIn:
    __slots__ = ("_recording",)
    _recording: Recording

    def _argument(self) -> Any:
        """What stands for it in a step."""
        raise NotImplementedError


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance`, without asking a stand-in for the class that it stands for."""
    return issubclass(type(value), kinds)


def dtype_object(name: str) -> Any:
    """The one object that recorded code sees for a type, so that `is` and `==` both work."""
    return getattr(sys.modules.get("torch") or ops, name)


def is_dtype(value: object) -> bool:
    is_torchs = is_a(value, getattr(sys.modules.get("torch"), "dtype", ()))
    return is_torchs or (is_a(value, ops._Name) and dtype_name(value) in _core.DTYPES)


def argument(recording: Recording, value: Any) -> Any:
    if is_a(value, StandIn):
        return value._argument()
    if value is None or value is ... or type(value) in (bool, int, float, str, Variable, Attribute):
        return value
    if is_a(value, tuple | list):
        return (list if is_a(value, list) else tuple)(argument(recording, item) for item in value)
    if type(value) is slice:
        return slice(*argument(recording, (value.start, value.stop, value.step)))
    if is_dtype(value):
        return Symbol(f"torch.{dtype_name(value)}")
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    recording.refuse(f"a value of type {type(value).__name__} cannot be an operand in a fused function")


def record(recording: Recording, form: Any, name: str, args: Any, kwargs: dict[str, Any] | None = None) -> Variable:
    result = recording.variable()
    named = {key: argument(recording, value) for key, value in (kwargs or {}).items() if key != "_stacklevel"}
    recording.add(Step(form, name, argument(recording, tuple(args)), named, (result,)))
    return result


def unpacked(recording: Recording, sequence: Any, count: int) -> list[Variable]:
    """Its items. The step fails for a call in which they are not as many."""
    items = [recording.variable() for _ in range(count)]
    if items:
        recording.add(Step("unpack", "", (sequence,), results=tuple(items)), is_assumption=True)
    else:
        Number(recording, record(recording, "call", "len", [sequence]), 0)._settled()
    return items


class Extrema(NamedTuple):
    values: Tensor
    indices: Tensor


def call(recording: Recording, form: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Records a function or a method of the language, and gives what stands for its result."""
    function, result = name.rpartition(".")[2], record(recording, form, name, args, kwargs)
    dim: Any = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if function in ("max", "min") and type(dim._example if is_a(dim, Number) else dim) is int:
        return Extrema(*(Tensor(recording, item) for item in unpacked(recording, result, 2)))
    if function not in _GIVE_TUPLES:
        return Tensor(recording, result)
    (count,) = recording.layout_of(record(recording, "call", "len", [result])).shape
    recording.spend(count)
    return tuple(Tensor(recording, item) for item in unpacked(recording, result, count))


def compute(recording: Recording, form: Any, name: str, function: Callable[..., Any], args: Any) -> Number:
    """Records arithmetic on numbers alone, which `function` does for their values in this call."""
    examples = [x._example if is_a(x, Number) else x for x in args]
    value = None if None in examples else function(*examples)
    result = Number(recording, record(recording, form, name, args), value)
    parts = [x._expression if is_a(x, Number) else recording.reader.constant(x).slot for x in args]
    if all(parts) and sum(map(len, parts)) < _LONGEST_EXPRESSION:
        result._expression = f"{recording.reader.constant(function).slot}({', '.join(parts)})"
    return result


def refuse_function(recording: Recording, name: str, owner: str) -> NoReturn:
    """For a function that exists, and that the language lacks."""
    if name in ("item", "tolist", "numpy", "cpu"):
        recording.refuse(
            f"'{name}' cannot be fused: a tensor has no values until the kernel has run", "Keep it a tensor."
        )
    if name.startswith(("is_", "requires_grad", "stride", "storage", "grad")):
        recording.refuse(f"'{name}' cannot be fused: a recording serves tensors that differ in it", "Ask outside.")
    if name.endswith("_") and not refusal_of(f"accum.{name[:-1]}"):
        recording.refuse(f"'{name}' works in place, and cannot be fused", f"Assign the result of {name[:-1]}().")
    remedy = f"Return the tensor that it takes, and call {name} outside the fused function."
    if not owner.startswith("PyTorch") and not refusal_of(f"torch.{name}"):
        remedy = f"Write torch.{name}, or {name} from epifuse.ops."
    recording.refuse(f"'{name}' is {owner}, and cannot be fused", remedy)


class Value(StandIn):
    __slots__ = ("_shape", "_variable")
    __array_ufunc__ = None

    def __init__(self, recording: Recording, variable: Variable) -> None:
        self._recording, self._variable = recording, variable
        self._shape: tuple[Number, ...] | None = None

    def _argument(self) -> Variable:
        return self._variable

    def _operate(self, symbol: str, function: Callable[..., Any], args: tuple[Any, ...], form: str = "operator") -> Any:
        if any(x is None or is_a(x, str | tuple | list) for x in args):
            return NotImplemented  # as in `[0] * n` and `x == None`
        if all(is_a(x, Number | int | float) for x in args):
            number = compute(self._recording, "operator", symbol, function, args)
            is_asked = self._recording.has_identity and type(number._example) is bool  # perhaps by `is True`
            return number._settled() if is_asked else number
        return Tensor(self._recording, record(self._recording, form, symbol, args))

    def __getattr__(self, name: str) -> Any:
        recording = self._recording
        if name.startswith("__") or name in ("_recording", "_variable"):
            raise AttributeError(name)
        source = recording.inputs.get(self._variable)
        is_unknown = name.startswith("_") or refusal_of(f"accum.{name}")
        if source and is_unknown and (name.startswith("_") or name in getattr(source.value, "__dict__", ())):
            from epifuse._record.outside import stand_in

            return stand_in(recording, recording.reader.attribute(source, name))  # the user's own, as `weight.scale` is
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "mT"):
            return Tensor(recording, record(recording, "operator", "", [Attribute(self._variable, name)]))
        if name in ("device", "is_cuda", "is_cpu"):
            from epifuse._record.outside import stand_in

            return stand_in(recording, recording.reader.attribute(recording.tensors[0], name))
        if refusal := refusal_of(f"accum.{name}"):
            if hasattr(getattr(sys.modules.get("torch"), "Tensor", None), name):
                refuse_function(recording, name, "PyTorch's")
            recording.refuse(*refusal)
        return lambda *args, **kwargs: call(recording, "method", name, (self, *args), kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        is_recorded = isinstance(sys._getframe(1).f_globals, Globals)  # a library needs a real class
        return self._class() if is_recorded else type(self)

    def _class(self) -> Any:
        from epifuse._record.library import builtin

        return builtin(self._recording, "type")(self)

    @property
    def shape(self) -> tuple[Number, ...]:
        if self._shape is None:
            recording = self._recording
            sizes = recording.layout_of_value(self._variable).shape
            items = unpacked(recording, Attribute(self._variable, "shape"), len(sizes))
            self._shape = Size(Number(recording, item, size) for item, size in zip(items, sizes, strict=True))
        return self._shape

    @property
    def dtype(self) -> Any:
        recording = self._recording
        own = recording.inputs.get(self._variable)
        for source in [own] if own else recording.tensors:
            if hasattr(source.value, "dtype"):
                dtype = recording.reader.attribute(source, "dtype")
                recording.reader.require("{} == {}", dtype, recording.reader.constant(dtype.value))
        return dtype_object(recording.layout_of_value(self._variable).dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def new_full(self, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return call(self._recording, "call", "torch.full", (size, fill_value), {"dtype": dtype or self.dtype})

    def new_zeros(self, *size: Any, **details: Any) -> Any:
        return self.new_full(tuple(flattened(size)), 0, **details)

    def new_ones(self, *size: Any, **details: Any) -> Any:
        return self.new_full(tuple(flattened(size)), 1, **details)

    @property
    def data(self) -> Any:
        return self.detach()

    def is_floating_point(self) -> bool:
        return "float" in dtype_name(self.dtype)

    def __neg__(self) -> Any:
        return self._operate("-", operator.neg, (self,))

    def __pos__(self) -> Any:
        return self._operate("+", operator.pos, (self,))

    def __invert__(self) -> Any:
        return self._operate("~", operator.invert, (self,))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._recording.refuse("NumPy's functions cannot be fused", "Write PyTorch's, or those of epifuse.ops.")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        recording: Recording = next(x for x in flattened([args, kwargs]) if is_a(x, Value))._recording
        recording.refuse(
            f"'{function.__name__}' is called by an object that was made from tensors, which cannot be fused",
            "Make it a plain function, or make the object outside the fused function.",
        )


class Size(tuple["Number", ...]):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Size(found) if type(index) is slice else found

    def numel(self) -> Any:
        return math.prod(self)


def _add_operator(name: str, symbol: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(Value, f"__{name}__", lambda self, other: self._operate(symbol, function, (self, other)))
    if hasattr(operator, f"__i{name}__"):  # not a comparison
        setattr(Value, f"__r{name}__", lambda self, other: self._operate(symbol, function, (other, self)))
        setattr(Value, f"__i{name}__", lambda self, other: self._operate(symbol, function, (self, other), "update"))


for _name, _symbol in BINARY_OPERATORS.items():
    _add_operator(_name, _symbol)


class Tensor(Value):
    __slots__ = ()

    def __hash__(self) -> int:
        self._recording.need_identity()
        return id(self)

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(self._recording, record(self._recording, "index", "[]", (self, index)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self._recording.refuse(
            "a write into a tensor cannot be fused", "Build the new value with where(...) or cat(...)."
        )

    def __iter__(self) -> Iterator[Tensor]:
        yield from self.unbind(0)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __abs__(self) -> Any:
        return self.abs()

    def __bool__(self) -> NoReturn:  # noqa: PLE0304
        self._recording.refuse(
            "a branch on a tensor's values cannot be fused: they are not known until the kernel has run",
            "Choose between values with torch.where(condition, a, b), and join masks with & and |.",
        )

    def __float__(self) -> NoReturn:
        self._recording.refuse(
            "a tensor cannot become a Python number here: its values are not known until the kernel has run",
            "Keep it a tensor, or pass the number to the function.",
        )

    def __repr__(self) -> str:
        return f"<tensor {self._variable.name} of a fused function>"


class Number(Value):
    """A size, a number argument, or arithmetic on those. Where Python needs its value, the recording depends on it."""

    __slots__ = ("_example", "_expression")

    def __init__(self, recording: Recording, variable: Variable, example: Any, expression: str = "") -> None:
        super().__init__(recording, variable)
        self._example = example
        self._expression = expression
        """How the reader can compute it, if no size is involved."""

    def __getattribute__(self, name: str) -> Any:
        if name in _OF_TENSORS:
            raise AttributeError(name)
        if name == "__class__" and isinstance(sys._getframe(1).f_globals, Globals):
            return self._class()
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        """The language's methods serve numbers too, but code tells a tensor from a number by its other attributes."""
        if name in _OF_TENSORS and (origin := self._recording.origins.get(id(self))):
            return getattr(origin[1].value, name)
        if name in _OF_TENSORS or (not name.startswith("_") and hasattr(self._example, name)):
            return getattr(self._example if name in _OF_TENSORS else self._settled(), name)
        return super().__getattr__(name)

    def _settled(self) -> Any:
        recording, value = self._recording, self._example
        if value is None:
            recording.refuse("this number is not known until the kernel is compiled", "Write its value.")
        if self._expression:
            recording.reader.require_equal(recording.reader.read(self._expression))
        else:
            # A list of one item where it has this value, and else an empty one, which cannot be unpacked.
            truth = self if type(value) is bool else record(recording, "operator", "==", (self, value))
            count = record(recording, "call", "int", [truth])
            if value is False:
                count = record(recording, "operator", "-", (1, count))
            unpacked(recording, record(recording, "operator", "*", ([0], count)), 1)
        return value

    def __bool__(self) -> bool:
        truth = self if type(self._example) is bool else self._operate("!=", operator.ne, (self, 0))
        return bool(truth._settled() if is_a(truth, Number) else truth)

    def __index__(self) -> int:
        return operator.index(self._settled())

    def __int__(self) -> int:
        return int(self._settled())

    def __float__(self) -> float:
        return float(self._settled())

    def __hash__(self) -> int:
        return hash(self._settled())

    def __format__(self, form: str) -> str:
        return format(self._settled(), form)

    def __repr__(self) -> str:
        return repr(self._settled())

    def __abs__(self) -> Number:
        return compute(self._recording, "call", "abs", abs, (self,))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other
