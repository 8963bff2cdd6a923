"""The stand-ins for the language's own names: those of PyTorch, `math` and `epifuse.ops`, and some built-ins."""

from __future__ import annotations

import builtins
import functools
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from epifuse import _core, ops
from epifuse._program import refusal_of
from epifuse._record import outside
from epifuse._record.recording import Recording
from epifuse._record.values import Number, Size, StandIn, Tensor, Value, call, compute, dtype_object, is_a, record
from epifuse._steps import CONSTANTS, Attribute, Symbol

# How the text spells each module that the language knows.
_MODULES = {name: name for name in "math torch torch.nn torch.special torch.linalg torch.ops torch.ops.aten".split()}
_MODULES |= {"torch.nn.functional": "F", "epifuse": "epifuse", "epifuse.ops": "epifuse.ops"}
_BARE_MODULES = {"F": "torch.nn.functional", "nn": "torch.nn", "aten": "torch.ops.aten"}
_BARE_MODULES |= {name: name for name in ("torch", "math", "epifuse")}


def known(recording: Recording, value: Any) -> Any:
    """The stand-in for an object that the language has a name for, or else None."""
    if isinstance(value, ModuleType):
        return _interned(recording, _MODULES[value.__name__], value) if value.__name__ in _MODULES else None
    if isinstance(value, ops._Name):
        return member(recording, "torch", None, value.__name__)
    if isinstance(value, type) and value.__module__ == "builtins" and value.__name__ in _BUILTINS:
        return builtin(recording, value.__name__)
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str):
        return None
    if type(value).__module__ == "torch._ops":
        path = f"torch.ops.{value}"
    elif getattr(value, "__qualname__", "").startswith(("TensorBase.", "Tensor.")) and not refusal_of(f"accum.{name}"):
        return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)
    else:
        name = {"log_sigmoid": "logsigmoid"}.get(name, name.removeprefix("special_").removeprefix("linalg_"))
        homes = [spelling for module, spelling in _MODULES.items() if _holds(module, name, value)]
        path = f"{homes[0]}.{name}" if homes else ""
    return _interned(recording, path, value) if path and not refusal_of(path) else None


def _holds(module: str, name: str, value: object) -> bool:
    return vars(sys.modules.get(module) or ops).get(name) is value


def _interned(recording: Recording, path: str, real: Any) -> Any:
    return recording.stand_ins.setdefault(path if real is None else id(real), Name(recording, path, real))


def member(recording: Recording, module: str, owner: Any, name: str) -> Any:
    """`owner` is the module itself, or None where the user's code never imported it."""
    real, path = getattr(owner, name, None), f"{module}.{name}"
    if name in _core.DTYPES and module != "math":
        return dtype_object(name)
    if name in CONSTANTS:
        return getattr(math, name)
    refusal = refusal_of(path)
    if real is not None and (
        refusal or isinstance(real, ModuleType | ops._Name) or not (callable(real) or "." in module or module == "F")
    ):
        return outside.stand_in(recording, recording.reader.constant(real))
    if refusal:
        recording.refuse(*refusal)
    return _interned(recording, path, real)


def missing(recording: Recording, name: str) -> Any:
    """What a global that the user has not defined stands for."""
    if name in _BUILTINS:
        return builtin(recording, name)
    if name in ("open", "input", "eval", "exec"):
        recording.refuse(
            f"'{name}' cannot be fused: the function's Python does not run on each call",
            "Call it outside, and pass its result in.",
        )
    if hasattr(builtins, name):
        return getattr(builtins, name)
    if module := _BARE_MODULES.get(name):
        return _interned(recording, _MODULES[module], sys.modules.get(module))
    if refusal := refusal_of(name):
        recording.refuse(f"'{name}' is not defined", refusal[1] if refusal[1].startswith("Did you mean") else "")
    return member(recording, "torch", None, name)


class Name(StandIn):
    """A module or a function of the language. `_real` is the object that it stands for, if there is one."""

    __slots__ = ("_path", "_real")

    def __init__(self, recording: Recording, path: str, real: Any) -> None:
        self._recording, self._path, self._real = recording, path, real

    def _argument(self) -> Symbol:
        return Symbol(self._path)

    def __getattr__(self, name: str) -> Any:
        return member(self._recording, self._path, self._real, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording, (module, _, name) = self._recording, self._path.rpartition(".")
        if module == "math":
            if any(is_a(x, Tensor) for x in args):
                recording.refuse(f"'{name}' of math takes a number, and this is a tensor", f"Write torch.{name}.")
            symbolic = any(is_a(x, Number) for x in args)
            return (
                compute(recording, "call", self._path, getattr(math, name), args)
                if symbolic
                else getattr(math, name)(*args)
            )
        if name == "dropout":
            return _dropout(recording, *args, **kwargs)
        if name == "numel":
            return args[0].numel()
        if name in ("finfo", "iinfo") and self._real is None:
            return _Limits(recording, record(recording, "call", self._path, args, kwargs))
        holds_data = name == "tensor" and args and is_a(args[0], tuple | list)
        if self._real is not None and (holds_data or name in ("finfo", "iinfo")):
            return outside.call_foreign(recording, recording.reader.constant(self._real), args, kwargs)
        return call(recording, "call", self._path, args, kwargs)


def _dropout(
    recording: Recording, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, **named: Any
) -> Any:
    """Where it drops nothing it is no step, so the call draws no seed."""
    if not named.pop("train", training) or p == 0:
        return input
    return call(recording, "call", "F.dropout", (input, p), {"inplace": True, **named} if inplace else named)


class _Limits:
    """`finfo(dtype)` where there is no PyTorch to ask."""

    def __init__(self, recording: Recording, variable: Any) -> None:
        self._recording, self._variable = recording, variable

    def __getattr__(self, name: str) -> Number:
        variable = record(self._recording, "operator", "", [Attribute(self._variable, name)])
        return Number(self._recording, variable, None)


class Builtin(Name):
    """Has the language's meaning for tensors and for numbers that are not constant, and Python's for the rest."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._path in ("isinstance", "type", "hasattr", "getattr") and args:
            args = (_as_given(self._recording, args[0], self._path), *args[1:])
        if any(is_a(x, StandIn) for x in (*args, *kwargs.values())) or self._path == "isinstance":
            result = _BUILTINS[self._path](self, *args, **kwargs)
            if result is not NotImplemented:
                return result
            if args and is_a(args[0], outside.Outside) and self._path not in ("sum", "any", "all", "max", "min"):
                return outside.call_foreign(self._recording, self._recording.reader.constant(self._real), args, kwargs)
        result = self._real(*args, **kwargs)
        return outside.class_stand_in(self._recording, result) if self._path == "type" else result

    def __or__(self, other: Any) -> Any:
        return self._real | real_class(other)

    def __ror__(self, other: Any) -> Any:
        return real_class(other) | self._real


def builtin(recording: Recording, name: str) -> Any:
    return recording.stand_ins.setdefault(name, Builtin(recording, name, getattr(builtins, name)))


def real_class(classes: Any) -> Any:
    if is_a(classes, tuple):
        return tuple(map(real_class, classes))
    return (
        classes._real if is_a(classes, Name) else classes._source.value if is_a(classes, outside.Outside) else classes
    )


def _on_numbers_or_tensors(self: Builtin, /, *args: Any, **kwargs: Any) -> Any:
    if any(is_a(x, Tensor) for x in (*args, *kwargs.values())):
        if self._path in ("float", "int", "bool"):
            return self._real(float(*args) if self._path != "bool" else args[0])  # which refuses
        return call(self._recording, "call", self._path, args, kwargs)
    if kwargs or not any(is_a(x, Number) for x in args):
        return NotImplemented
    if self._path in ("max", "min"):
        return functools.reduce(lambda x, y: compute(self._recording, "call", self._path, self._real, (x, y)), args)
    if self._path == "round" and args[1:]:
        return round(float(args[0]), *args[1:])
    return compute(self._recording, "call", self._path, self._real, args)


def _reduction(self: Builtin, /, *args: Any, **kwargs: Any) -> Any:
    is_tensor = is_a(args[0] if args else kwargs.get("input"), Tensor)
    return call(self._recording, "call", f"torch.{self._path}", args, kwargs) if is_tensor else NotImplemented


def _as_given(recording: Recording, value: Any, question: str) -> Any:
    """For a question about its class: a NumPy scalar reached the function as a number, and a shape as a tuple."""
    if origin := recording.origins.get(id(value)):
        return outside.Outside(recording, origin[1])
    if is_a(value, Size) and question in ("isinstance", "type"):
        return type(recording.tensors[0].value.shape)()
    return value


def _type(self: Builtin, value: Any) -> Any:
    recording, kind = self._recording, _class_of(value)
    if is_a(value, Tensor) and (source := recording.inputs.get(value._variable)):
        if not outside.is_library(type(source.value).__module__):
            recording.reader.require_type(source)
            kind = type(source.value)
        elif (nn := sys.modules.get("torch.nn")) and _isinstance(self, value, nn.Parameter):
            kind = nn.Parameter
    return outside.class_stand_in(recording, kind)


def _class_of(value: Any) -> type:
    if is_a(value, Number):
        return type(value._example)
    if is_a(value, Name):
        return type(value._real)
    if is_a(value, outside.Outside):
        return type(value._source.value)
    return outside.tensor_class(value._recording.tensors[0].value) if is_a(value, Tensor) else type(value)


def _isinstance(self: Builtin, value: Any, classes: Any) -> bool:
    reader = self._recording.reader
    if is_a(value, Tensor) and (source := self._recording.inputs.get(value._variable)):
        answer = reader.read("isinstance({}, {})", source, reader.constant(real_class(classes)))
        reader.require_same(answer)
        return bool(answer.value)
    return (
        issubclass(_class_of(value), real_class(classes))
        if is_a(value, StandIn)
        else isinstance(value, real_class(classes))
    )


def _hasattr(self: Builtin, value: Any, name: str) -> Any:
    if not is_a(value, StandIn):
        return NotImplemented
    reader = self._recording.reader
    if is_a(value, Name):
        return hasattr(value if value._real is None else value._real, name)
    source = value._source if is_a(value, outside.Outside) else self._recording.inputs.get(value._variable)
    if source is None:
        return hasattr(_class_of(value), name)
    answer = reader.read("hasattr({}, {})", source, reader.constant(name))
    reader.require_same(answer)
    return answer.value


def _getattr(self: Builtin, value: Any, name: str, *default: Any) -> Any:
    if default and is_a(value, Value) and not _hasattr(self, value, name):
        return default[0]
    return getattr(value, name, *default)


_BUILTINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys("float int bool abs round pow max min".split(), _on_numbers_or_tensors),
    **dict.fromkeys(("sum", "any", "all"), _reduction),
    "len": lambda self, x: x.shape[0] if is_a(x, Tensor) else NotImplemented,
    "isinstance": _isinstance,
    "hasattr": _hasattr,
    "getattr": _getattr,
    "issubclass": lambda self, kind, classes: issubclass(real_class(kind), real_class(classes)),
    "type": _type,
    "callable": lambda self, x: not is_a(x, Value) and (is_a(x, Name) or callable(x._source.value)),
}
