"""The stand-ins for what a function reads from outside itself. Each read leaves its check in the reader."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import inspect
import itertools
import numbers
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from epifuse import _core, _fuse
from epifuse._adapters import is_tensor
from epifuse._adapters.base import dtype_name
from epifuse._program import Program
from epifuse._record import classes, library
from epifuse._record.reader import Source
from epifuse._record.recording import Globals, Recording, example, flattened
from epifuse._record.values import Number, StandIn, Tensor, Value, is_a, is_dtype, refuse_function
from epifuse._steps import Symbol

_LARGEST_COPY = 64  # a longer tuple, list or dict is read item by item, as the function asks
_OWNERS = {"torch": "PyTorch's", "numpy": "NumPy's", "cupy": "CuPy's", "jax": "JAX's", "scipy": "SciPy's"}
_RANDOM = ("rand", "normal", "bernoulli", "multinomial", "poisson")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The standard modules whose results depend on their arguments alone.
_PURE = "builtins cmath collections copy dataclasses fractions functools itertools math operator types typing".split()


def tensor_class(tensor: object) -> type:
    """PyTorch's tracers replace a tensor by one of a subclass, which makes no difference here."""
    base: type | None = getattr(sys.modules.get("torch"), "Tensor", None)
    return base if base and isinstance(tensor, base) else type(tensor)


def stand_in(recording: Recording, source: Source, varies: bool = False) -> Any:
    """What the function gets for a value from outside. With `varies`, numbers in it are inputs, and not constants."""
    reader, value = recording.reader, source.value
    recording.spend(1)
    if isinstance(value, enum.Enum | str | bytes | frozenset):
        classes.forbid_methods(recording, type(value))
        if isinstance(value, enum.Enum) and not isinstance(value, str | int | float) and classes.has_members(value):
            reader.require_same(source)
            return _outside(recording, source)
    if value is None or type(value) is bool or isinstance(value, enum.Enum) or is_dtype(value):
        reader.require_same(source)
        return library.known(recording, value) or value
    if type(value) in (int, float) or type(value).__name__ in ("SymInt", "SymFloat"):
        if varies or type(value) not in (int, float) or recording.is_changing(source):
            reader.require_type(source)
            return _input(recording, source, lambda name: Number(recording, name, example(value), source.slot))
        reader.require_equal(source)
        return value
    if isinstance(value, str | bytes | range | slice | frozenset):
        reader.require_equal(source)
        return value
    if isinstance(value, numbers.Real) or (
        type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    ):
        reader.require_type(source)
        kind = "int" if isinstance(value, numbers.Integral) else "float" if isinstance(value, numbers.Real) else "bool"
        number = stand_in(recording, reader.read(f"{kind}({{}})", source), varies)
        if kind == "float" or is_a(number, Number):  # Python shares its small ints, so their ids tell nothing
            recording.origins[id(number)] = number, source
        return number
    if is_tensor(value):
        reader.require("isinstance({}, {})", source, reader.constant(tensor_class(value)))
        recording.tensors.append(source)
        return _unique(
            recording, source, Tensor, lambda: _input(recording, source, functools.partial(Tensor, recording))
        )
    if (isinstance(value, tuple) or type(value) in (list, dict)) and len(value) <= _LARGEST_COPY:
        if isinstance(value, tuple) and not hasattr(value, "_make"):
            return _copy(recording, source, varies)
        return _unique(recording, source, type(value), lambda: _copy(recording, source, varies))
    if isinstance(value, type) and (issubclass(value, BaseException) or value in (tuple, list, dict, str)):
        reader.require_same(source)
        return value
    if name := library.known(recording, value):
        reader.require_same(source)
        return name
    return _outside(recording, source)


def class_stand_in(recording: Recording, kind: type) -> Any:
    if kind.__module__ == "builtins":
        return library.known(recording, kind) or kind
    return stand_in(recording, recording.reader.constant(classes.original(kind)))


def _unique(recording: Recording, source: Source, kind: object, make: Callable[[], Any]) -> Any:
    """Where the function may ask, an object has one stand-in, and each call checks which of a kind are the same."""
    if not recording.has_identity:
        return make()
    for peer, earlier in recording.peers[kind]:
        if peer.slot != source.slot:
            recording.reader.require("{} is {}" if peer.value is source.value else "{} is not {}", source, peer)
        if peer.value is source.value:
            return earlier
    recording.peers[kind].append((source, made := make()))
    return made


def _asks_identity(code: CodeType) -> bool:
    """`is None` does not count."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return (
        any(
            this.opname == "IS_OP" and (last.opname != "LOAD_CONST" or type(last.argval) is bool)
            for last, this in pairs
        )
        or not {"id", "is_", "is_not"}.isdisjoint(code.co_names)
        or any(_asks_identity(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _input(recording: Recording, source: Source, make: Any) -> Any:
    if source.slot not in recording.stand_ins:
        variable = recording.variable("input")
        if (name := _name_of(source)).isidentifier():
            recording.name(variable, name)
        recording.inputs[variable] = source
        recording.stand_ins[source.slot] = make(variable)
    return recording.stand_ins[source.slot]


def name_arguments(recording: Recording, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if is_a(value, Value):
            recording.name(value._variable, name)


def _copy(recording: Recording, source: Source, varies: bool) -> Any:
    reader, value = recording.reader, source.value
    reader.require_type(source)
    if isinstance(value, dict):
        reader.require("tuple({}) == {}", source, reader.constant(tuple(value)))
    else:
        reader.require(f"len({{}}) == {len(value)}", source)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    items = [stand_in(recording, reader.read("{}[{}]", source, reader.constant(key)), varies) for key in keys]
    if isinstance(value, tuple):
        if not hasattr(value, "_make"):
            return tuple(items)
        attributes = stand_in(recording, reader.attribute(source, "__dict__")) if hasattr(value, "__dict__") else {}
        return classes.restored(classes.followed(recording, type(value)), items, attributes)
    copy: Any = dict(zip(keys, items, strict=True)) if isinstance(value, dict) else list(items)

    def is_unchanged() -> bool:
        now = list(copy.values()) if isinstance(copy, dict) else copy
        return len(now) == len(items) and all(map(operator.is_, now, items))

    recording.copies.append((f"a {type(value).__name__} from outside", is_unchanged))
    return copy


def _outside(recording: Recording, source: Source) -> Any:
    reader, value = recording.reader, source.value
    if (earlier := recording.stand_ins.get(id(value))) is not None:
        if earlier._source.slot != source.slot:
            reader.require("{} is {}", source, earlier._source)
        return earlier
    if isinstance(value, FunctionType):  # by its code, so that all the closures made from it share a recording
        reader.require_same(reader.attribute(source, "__code__"))
    elif isinstance(value, type | ModuleType):
        reader.require_same(source)
    elif not isinstance(value, MethodType):
        reader.require_type(source)
    made = recording.stand_ins[id(value)] = Outside(recording, source)
    if isinstance(value, type | ModuleType | MethodType):
        return made
    return _unique(recording, source, value.__code__ if isinstance(value, FunctionType) else type(value), lambda: made)


class Outside(StandIn):
    """Any other object: a configuration, a module, a function."""

    __slots__ = ("_source",)
    _source: Source

    def __init__(self, recording: Recording, source: Source) -> None:
        object.__setattr__(self, "_recording", recording)
        object.__setattr__(self, "_source", source)

    def _read(self, template: str, *others: Any) -> Any:
        sources = [_source_of(self._recording, other) for other in others]
        if None in sources:
            self._argument()
        return stand_in(self._recording, self._recording.reader.read(template, self._source, *filter(None, sources)))

    def _argument(self) -> Any:
        value = self._source.value
        if type(value).__name__ in ("device", "Device"):
            return None  # all the tensors of a call are on one device
        if dtype_name(value) in _core.DTYPES:
            return Symbol(f"torch.{dtype_name(value)}")
        self._recording.refuse(
            f"'{_name_of(self._source)}' is of type {type(value).__name__}, and cannot be an operand",
            "Pass a number, or a tensor with DLPack.",
        )

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return class_stand_in(self._recording, type(self._source.value))

    def __getattribute__(self, name: str) -> Any:
        if name in ("__module__", "__doc__"):  # which this class has too
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        return stand_in(self._recording, self._recording.reader.attribute(self._source, name))

    def __mro_entries__(self, bases: object) -> NoReturn:
        self._recording.refuse(
            f"a class derived from {_name_of(self._source)} cannot be defined in a fused function", "Define it outside."
        )

    def __delattr__(self, name: str) -> NoReturn:
        self._recording.refuse_change(f"the attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self._recording.refuse_change(f"the attribute {name!r}")

    def __setitem__(self, key: object, value: object) -> NoReturn:
        self._recording.refuse_change(f"an item of {_name_of(self._source)!r}")

    def __getitem__(self, key: Any) -> Any:
        return self._read("{}[{}]", key)

    def __contains__(self, item: Any) -> bool:
        return bool(self._read("{1} in {0}", item))

    def __iter__(self) -> Iterator[Any]:
        reader = self._recording.reader
        if isinstance(self._source.value, Iterator) and not self._source.path.endswith(")"):
            self._recording.refuse_change(f"the iterator {_name_of(self._source)!r}")
        yield from _copy(self._recording, reader.read("tuple({})", self._source), False)

    def __len__(self) -> int:
        return int(self._read("len({})"))

    def __bool__(self) -> bool:
        return bool(self._read("bool({})"))

    def __eq__(self, other: object) -> bool:
        if is_dtype(other):  # NumPy's types, against those that a tensor's stand-in gives
            return dtype_name(other) == dtype_name(self._source.value)
        return self is other or bool(self._read("{} == {}", other))

    def __hash__(self) -> int:
        self._recording.reader.require("{} == {}", self._source, self._recording.reader.constant(self._source.value))
        return hash(self._source.value)

    def __repr__(self) -> str:
        return str(self._read("repr({})"))

    def __str__(self) -> str:
        return str(self._read("str({})"))

    def __or__(self, other: Any) -> Any:
        return self._source.value | library.real_class(other)

    def __ror__(self, other: Any) -> Any:
        return library.real_class(other) | self._source.value

    def __enter__(self) -> NoReturn:
        self._recording.refuse(
            f"'with' on a {type(self._source.value).__name__} cannot be fused",
            "Put it around the call of the fused function. To stop a gradient, write x.detach().",
        )

    def __exit__(self, *error: object) -> None:
        pass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording, source, value = self._recording, self._source, self._source.value
        if isinstance(value, FunctionType) and is_followed(value):
            return _rebound(recording, source)(*args, **kwargs)
        if isinstance(value, MethodType) and is_followed(value.__func__):
            return self.__func__(self.__self__, *args, **kwargs)
        if isinstance(value, functools.partial):
            return self.func(*self.args, *args, **(self.keywords | kwargs))
        if isinstance(value, _fuse._Bound):
            return self.__func__(self.__self__, *args, **kwargs)
        if isinstance(value, _fuse.Fused):
            if isinstance(value._source, Program) or value._source.takes_accum:
                recording.refuse(
                    f"'{value.__name__}' is a fused function of text or of accum, and cannot be part of another",
                    "Call it outside this one, or write its products out in a Python function.",
                )
            return self._read("{}._source.function")(*args, **kwargs)
        if modules := sys.modules.get("torch.nn.modules.module"):
            if value is modules.Module.__call__ and is_a(args[0], Outside):
                return _forward(args[0], modules)(*args[1:], **kwargs)
            if isinstance(value, modules.Module):
                call = recording.reader.attribute(recording.reader.constant(type(value)), "__call__")
                if call.value is not modules.Module.__call__:
                    return stand_in(recording, call)(self, *args, **kwargs)
                recording.reader.require_same(call)  # quicker than the check of its code
                return _forward(self, modules)(*args, **kwargs)
        if not isinstance(value, type) and callable(value) and is_followed(type(value).__call__):
            return self.__getattr__("__call__")(*args, **kwargs)
        return call_foreign(recording, source, args, kwargs)


def _forward(module: Outside, modules: ModuleType) -> Any:
    """All that `nn.Module.__call__` calls, where there are no hooks."""
    recording, source = module._recording, module._source
    reader, remedy = recording.reader, "Remove them, or call the module outside the fused function."
    for owner, prefix, what in (
        (source, "", "with hooks"),
        (reader.constant(modules), "_global", "under global hooks"),
    ):
        has_none = reader.read(f"not ({' or '.join(f'{{0}}.{prefix}{hooks}' for hooks in _HOOKS)})", owner)
        if not has_none.value:
            name, kind = _name_of(source), type(source.value).__name__
            recording.refuse(f"'{name}' is a {kind} {what}, which cannot be fused", remedy)
        reader.require("{}", has_none)
    return module.forward


def _name_of(source: Source) -> str:
    return str(re.findall(r"\w+", source.path)[-1])


def _package(value: object) -> str:
    owner = getattr(value, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    return owner.partition(".")[0]


def is_followed(function: object) -> bool:
    """Whether the recording runs its code on stand-ins. Libraries' code is not, but for PyTorch's modules."""
    if not isinstance(function, FunctionType):
        return False
    module = str(function.__globals__.get("__name__"))
    if module == "torch" and function.__name__ == "is_tensor":
        return True
    if module.startswith("torch.nn.modules."):
        return module != "torch.nn.modules.module"
    return not is_library(module)


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _OWNERS or package in sys.stdlib_module_names


def _source_of(recording: Recording, value: Any) -> Source | None:
    """How the reader can make this value; None if it holds a tensor, or something that the function made itself."""
    reader = recording.reader
    if is_a(value, Outside):
        return value._source  # type: ignore[no-any-return]
    if is_a(value, Number):
        return reader.read(value._expression) if value._expression else reader.constant(value._settled())
    if is_a(value, library.Name):
        return None if value._real is None else reader.constant(value._real)
    if is_a(value, tuple | list):
        items = [_source_of(recording, item) for item in value]
        template = f"[{'{}, ' * len(items)}]" if is_a(value, list) else f"({'{}, ' * len(items)})"
        return None if None in items else reader.read(template, *filter(None, items))
    is_plain = value is None or is_a(value, bool | int | float | str | bytes | range | slice | enum.Enum | type)
    return reader.constant(value) if is_plain or is_dtype(value) else None


def call_foreign(recording: Recording, callee: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of code that is not followed. With no tensor among its arguments, the reader repeats it on each call."""
    value, package = callee.value, _package(callee.value)
    owner = getattr(value, "__self__", None)
    is_plumbing = package in sys.stdlib_module_names and (owner is None or isinstance(owner, type | ModuleType))
    is_container = isinstance(value, type) and package not in _OWNERS
    leaves = flattened([args, kwargs])
    name = getattr(value, "__name__", _name_of(callee)).removeprefix("linalg_").removeprefix("special_")
    if package == "torch" and name.startswith(_RANDOM):  # a call that tries two recordings would draw twice
        recording.refuse(f"'{name}' draws random numbers, and cannot be fused", "Draw them outside, and pass them in.")
    if package == "torch" and name.startswith("set_"):
        recording.refuse(f"'{name}' would not affect a fused function", "Call it outside; x.detach() stops a gradient.")
    if (
        package.lstrip("_") in _PURE
        and is_plumbing
        and (any(is_a(x, Number) for x in leaves) or isinstance(value, type))
    ):
        return value(*args, **kwargs)
    if not any(is_a(x, Tensor) for x in leaves):
        sources = [_source_of(recording, x) for x in (*args, *kwargs.values())]
        if None not in sources and all(map(str.isidentifier, kwargs)):
            template = f"{{}}({', '.join(['{}'] * len(args) + [f'{key}={{}}' for key in kwargs])})"
            return stand_in(
                recording, recording.reader.read(template, callee, *filter(None, sources), repeatable=False)
            )
    if is_container and not is_plumbing:
        return classes.make(recording, value, args, kwargs)
    if is_plumbing:
        return value(*args, **kwargs)
    if name == "apply" and isinstance(owner, type):
        refuse_function(recording, owner.__name__, "PyTorch's autograd.Function, with a backward pass of its own")
    if isinstance(value, FunctionType) and is_followed(inspect.unwrap(value)):
        recording.refuse(
            f"'{name}' has a decorator from {value.__globals__['__name__']}, which cannot be fused",
            "Put the decorator around the call of the fused function.",
        )
    if owner is not None and package in sys.stdlib_module_names:
        recording.refuse_change(f"a {type(owner).__name__} from outside")
    refuse_function(recording, name, _OWNERS.get(package, f"a {type(value).__name__}, not a plain Python function"))


class _Scope(Globals):
    """A followed function's globals."""

    def __init__(self, recording: Recording, function: Source) -> None:
        self._recording, self._function = recording, function
        self._found: dict[str, Any] = {"super": self._super}
        self._found["globals"] = lambda: _outside(recording, recording.reader.attribute(function, "__globals__"))
        own_builtins = {"__import__": self._import, "__build_class__": builtins.__build_class__}
        super().__init__(__name__=str(function.value.__globals__.get("__name__")), __builtins__=own_builtins)
        recording.copies.append(
            ("a global variable", lambda: set(self) <= {"__name__", "__builtins__", "__warningregistry__"})
        )

    def __missing__(self, name: str) -> Any:
        if name not in self._found:
            recording, reader = self._recording, self._recording.reader
            real = self._function.value.__globals__
            if not name.isidentifier():  # one that a tool has put there, as pytest does for `assert`
                return real[name]
            if name in real:
                source = reader.read(f"{{}}.__globals__[{name!r}]", self._function)
                self._found[name] = stand_in(recording, source)
            else:
                reader.require(f"{name!r} not in {{}}.__globals__", self._function)
                self._found[name] = library.missing(recording, name)
        return self._found[name]

    def _import(self, name: str, scope: Any = None, local: Any = None, members: Any = (), level: int = 0) -> Any:
        module = builtins.__import__(name, self._function.value.__globals__, None, members, level)
        return stand_in(self._recording, self._recording.reader.constant(module))

    def _super(self, *given: Any) -> Any:
        frame = sys._getframe(1)
        kind, instance = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        return _Parent(self._recording, library.real_class(kind), instance)


class _Parent:
    """`super()`."""

    def __init__(self, recording: Recording, kind: type, instance: Any) -> None:
        self._parts = recording, kind, instance

    def __getattribute__(self, name: str) -> Any:
        recording, kind, instance = object.__getattribute__(self, "_parts")
        value = library.real_class(instance)
        bases = (value if isinstance(value, type) and issubclass(value, kind) else type(value)).__mro__
        base = next((base for base in bases[bases.index(kind) + 1 :] if name in vars(base)), None)
        is_local = base and isinstance(getattr(vars(base)[name], "__globals__", None), Globals)
        if base is None or is_local or (value is instance and is_library(base.__module__)):
            return getattr(super(kind, value), name)
        member, real = (
            stand_in(recording, recording.reader.attribute(recording.reader.constant(base), name)),
            vars(base)[name],
        )
        if isinstance(real, property):
            return member.fget(instance)
        if isinstance(real, classmethod):
            return functools.partial(member.__func__, class_stand_in(recording, bases[0]))
        return (
            functools.partial(member, instance)
            if callable(real) and hasattr(real, "__get__") and not isinstance(real, staticmethod)
            else member
        )


def _rebound(recording: Recording, source: Source) -> Any:
    """The function's code, with stand-ins for its globals, cells and defaults."""
    key = ("rebound", source.slot)
    if key not in recording.stand_ins:
        is_first = "rebound" not in recording.stand_ins
        recording.stand_ins["rebound"] = True
        function, reader = source.value, recording.reader
        if _asks_identity(function.__code__):
            recording.need_identity()
        cells = [_cell(recording, source, index) for index in range(len(function.__code__.co_freevars))]
        clone = FunctionType(function.__code__, _Scope(recording, source), function.__name__, None, tuple(cells))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):  # those of the fused function itself are arguments like any other
                setattr(clone, defaults, stand_in(recording, reader.attribute(source, defaults), varies=is_first))
        if is_first:
            name_arguments(recording, {name: x.default for name, x in inspect.signature(clone).parameters.items()})
        recording.stand_ins[key] = clone
    return recording.stand_ins[key]


def _cell(recording: Recording, function: Source, index: int) -> CellType:
    name = function.value.__code__.co_freevars[index]
    try:
        source = recording.reader.read(f"{{}}.__closure__[{index}].cell_contents", function)
    except ValueError:  # not assigned yet
        return CellType()
    contents = stand_in(recording, source._replace(path=f"{function.path}.{name}"))
    cell = CellType(contents)
    recording.copies.append((f"the variable {name!r}", lambda: cell.cell_contents is contents))
    return cell
