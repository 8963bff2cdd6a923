"""Puts stand-ins in all the state that a model can reach, and afterwards puts that state back.

A deep copy would miss a model that a function merely names, and fails on locks and process groups. A forked process
cannot use CUDA, or autograd once its device threads have started, and tracing a model needs both.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import itertools
import random
import site
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from epifuse.torch._report import OUR_FOLDERS
from epifuse.torch._stand_ins import StandIns

_LIBRARIES = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *OUR_FOLDERS
_NAMESPACES = SimpleNamespace, threading.local  # Python's own classes whose attributes are the user's
_UNBOUND = object()


@contextlib.contextmanager
def standing_in(stand_ins: StandIns, roots: Any) -> Iterator[Any]:
    """Gives `roots` with stand-ins for their tensors."""
    with contextlib.ExitStack() as undo:
        undo.callback(stand_ins.retire)
        has_gpus = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        undo.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count() if has_gpus else 0)))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        replaced = _Swap(stand_ins, undo).of(roots)
        if torch.get_default_device().type == "meta":
            undo.enter_context(torch.device("cpu"))
        with stand_ins.mode:
            yield replaced


class _Names:
    """Some variables of a module, a class, a cell or an object with slots, be they bound yet or not."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.before: dict[str, Any] = {}

    def read(self, name: str) -> Any:
        if isinstance(self._owner, dict | type):
            return (vars(self._owner) if isinstance(self._owner, type) else self._owner).get(name, _UNBOUND)
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _UNBOUND

    def write(self, name: str, value: Any) -> None:
        if self.read(name) is value:
            return
        bind: Any
        unbind: Any
        if isinstance(self._owner, dict):
            bind, unbind = dict.__setitem__, dict.pop
        else:  # an instance may be frozen
            bind, unbind = (
                (setattr, delattr) if isinstance(self._owner, type) else (object.__setattr__, object.__delattr__)
            )
        if value is _UNBOUND:
            unbind(self._owner, name)
        else:
            bind(self._owner, name, value)

    def _originals(self) -> dict[str, Any]:
        """Any code may add to a class, under any name."""
        added = _class_names(self._owner) if isinstance(self._owner, type) else ()
        return dict.fromkeys(added, _UNBOUND) | self.before

    def contents(self) -> list[Any]:
        return list(map(self.read, self._originals()))

    def fill(self, contents: list[Any]) -> None:
        for name, value in zip(self._originals(), contents, strict=True):
            self.write(name, value)

    def restore(self) -> None:
        self.fill([*self._originals().values()])


class _Items:
    """What a dict, list, set or deque holds. The built-in class's methods serve even where a subclass forbids them."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._base: Any = next(filter(_is_pythons, type(container).__mro__))
        self.before = self.contents()

    def contents(self) -> list[Any]:
        """A dict gives each key and then its value."""
        if issubclass(self._base, dict):
            return [x for item in self._base.items(self._container) for x in item]
        return [*self._base.__iter__(self._container)]

    def fill(self, contents: list[Any]) -> None:
        if not _are_same(self.contents(), contents):
            base, container = self._base, self._container
            base.clear(container)
            if issubclass(base, dict):
                for key, value in zip(contents[::2], contents[1::2], strict=True):
                    base.__setitem__(container, key, value)
            else:
                (base.update if issubclass(base, set) else base.extend)(container, contents)

    def restore(self) -> None:
        self.fill(self.before)


class _Swap:
    """Walks containers, attributes and closures, and the globals and classes of code that may make tensors.

    What only a library's code reaches is put back only if it holds a stand-in, since a registry that an import fills
    would not be filled again.
    """

    def __init__(self, stand_ins: StandIns, undo: contextlib.ExitStack) -> None:
        self._stand_ins, self._undo = stand_ins, undo
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._pending: list[Any] = []
        self._library_code: list[Any] = []
        self._is_in_a_library = False
        self._scopes: dict[int, _Names] = {}
        self._containers: list[_Items] = []
        self._originals: dict[int, Any] = {}
        """By the id of its substitute."""

    def of(self, roots: Any) -> Any:
        replaced = self._replacement(roots)
        while self._pending:
            self._enter(self._pending.pop())
        self._is_in_a_library, self._pending = True, self._library_code
        while self._pending:
            self._enter(self._pending.pop())
        return replaced

    def _replacement(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None) or value is _UNBOUND:
            return value
        if id(value) not in self._seen:
            replacement = self._substitute(value)
            self._seen[id(value)] = value, replacement
            if replacement is value:
                self._pending.append(value)
            else:
                self._originals[id(replacement)] = value
        return self._seen[id(value)][1]

    def _substitute(self, value: Any) -> Any:
        """Another object for one whose state cannot be put back, and for an immutable one that holds such a one."""
        if isinstance(value, UninitializedParameter | UninitializedBuffer):
            return self._lazy_stand_in(value)
        if isinstance(value, torch.Tensor):
            return self._stand_ins.of(value)
        if (type(value).__module__, type(value).__name__) == ("numpy", "ndarray"):
            return value.copy()
        if type(value) is itertools.count:  # only its text tells where it stands
            with contextlib.suppress(ValueError):
                return itertools.count(*ast.literal_eval(f"[{repr(value).removeprefix('count')[1:-1]}]"))
        if isinstance(value, functools._lru_cache_wrapper) and _may_make_tensors(_module_of(value)):
            return self._cache_to_use(value)
        if isinstance(value, tuple):
            parts, make = value, getattr(type(value), "_make", type(value))
        elif type(value) in (staticmethod, classmethod, property, MethodType):
            names = [name for name in ("__func__", "__self__", "fget", "fset", "fdel") if hasattr(value, name)]
            parts, make = tuple(getattr(value, name) for name in names), lambda parts: type(value)(*parts)
        else:
            return value
        return value if _are_same(replaced := list(map(self._replacement, parts)), parts) else make(replaced)

    def _cache_to_use(self, cache: Any) -> Any:
        """An `lru_cache` can forget only everything, so one that has tensors is set aside.

        Any other stays in use, since it may be there to make its function run once.
        """

        def forget_stand_ins() -> None:
            if self._holds_a_tensor(gc.get_referents(cache)):
                cache.cache_clear()

        self._replacement(cache.__wrapped__)
        if self._holds_a_tensor(gc.get_referents(cache)):
            return functools.lru_cache(**cache.cache_parameters())(cache.__wrapped__)
        self._undo.callback(forget_stand_ins)
        return cache

    def _lazy_stand_in(self, lazy: Any) -> Any:
        """A real tensor cannot turn into a stand-in, so when it gets its shape one takes its place."""

        def materialize(shape: Sequence[int], device: Any = None, dtype: Any = None) -> None:
            made = self._stand_ins.parameter_like(lazy, shape, device=device, dtype=dtype)
            for items in self._containers:
                items.fill([made if x is stand_in else x for x in items.contents()])

        stand_in = type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype)
        stand_in.materialize = materialize
        return stand_in

    def _enter(self, value: Any) -> None:
        if isinstance(value, dict | list | set | deque):
            self._enter_container(value)
        if isinstance(value, FunctionType | type):
            self._enter_code(value)
        elif isinstance(value, CellType):
            self._enter_names(value, ["cell_contents"])
        elif isinstance(value, functools.partial):
            self._replacement((value.func, value.args, value.keywords))
        elif (generator := _random_generator(value)) is not None:
            self._undo.callback(generator.__setstate__, generator.__getstate__())
        elif isinstance(value, _NAMESPACES) or not (_is_pythons(type(value)) or isinstance(value, ModuleType)):
            self._replacement((type(value), getattr(value, "__dict__", None)))
            kinds = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
            slots = [name for kind in kinds for name, x in vars(kind).items() if isinstance(x, MemberDescriptorType)]
            self._enter_names(value, [*slots, "__class__"])  # a lazy module changes its class

    def _enter_code(self, code: FunctionType | type) -> None:
        if isinstance(code, FunctionType):
            self._replacement((code.__closure__, code.__defaults__, code.__kwdefaults__, vars(code)))
        scope = code.__globals__ if isinstance(code, FunctionType) else _module_of(code)
        if _is_a_librarys(scope) and not self._is_in_a_library:
            self._library_code.append(code)
        elif isinstance(code, type):
            self._replacement(code.__bases__)
            if _may_make_tensors(scope):
                self._enter_names(code, _class_names(code))
        elif _may_make_tensors(scope):
            names = sorted(_names(code.__code__))
            modules = [vars(x) for x in map(scope.get, names) if isinstance(x, ModuleType)]
            for each in [scope, *filter(_may_make_tensors, modules)]:
                # Importing a submodule binds it in its package, once and for all.
                self._enter_names(each, [name for name in names if name in each or "__path__" not in each])

    def _enter_container(self, container: Any) -> None:
        self._containers.append(items := _Items(container))
        self._undo.callback(self._restore, items, self._is_in_a_library)
        replaced = list(map(self._replacement, items.before))
        if isinstance(container, dict):
            replaced[::2] = items.before[::2]
        items.fill(replaced)

    def _enter_names(self, owner: Any, names: Sequence[str]) -> None:
        if id(owner) not in self._scopes:
            self._scopes[id(owner)] = _Names(owner)
            is_a_librarys = self._is_in_a_library or (isinstance(owner, dict) and _is_a_librarys(owner))
            self._undo.callback(self._restore, self._scopes[id(owner)], is_a_librarys)
        scope = self._scopes[id(owner)]
        for name in names:
            if name not in scope.before:
                scope.before[name] = scope.read(name)
                scope.write(name, self._replacement(scope.before[name]))

    def _restore(self, place: _Names | _Items, is_a_librarys: bool) -> None:
        contents = place.contents()
        if not is_a_librarys or self._holds_a_tensor([x for x in contents if id(x) not in self._originals]):
            place.restore()
        else:
            place.fill([self._originals.get(id(x), x) for x in contents])

    def _holds_a_tensor(self, values: list[Any]) -> bool:
        """It looks only into what the walk has not seen, since the rest is put back in its own right."""
        visited: set[int] = set()
        while values:
            value = values.pop()
            if issubclass(type(value), torch.Tensor):
                return True
            if (
                id(value) not in visited
                and id(value) not in self._seen
                and not issubclass(type(value), type | ModuleType)
            ):
                visited.add(id(value))
                values += value.__closure__ or () if type(value) is FunctionType else gc.get_referents(value)
        return False


def _random_generator(value: Any) -> Any:
    """The object that holds the state, if the value draws random numbers."""
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.Generator):
        return value.bit_generator
    kinds = random.Random, *((numpy.BitGenerator, numpy.RandomState) if numpy else ())
    return value if isinstance(value, kinds) and not isinstance(value, random.SystemRandom) else None


def _module_of(code: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(getattr(code, "__module__", "")), "__dict__", {})


def _is_a_librarys(scope: Mapping[str, Any]) -> bool:
    """Of the scopes without a file, a notebook's has run code, and a built-in module's has not."""
    file = scope.get("__file__")
    return str(file).startswith(_LIBRARIES) if file else "__builtins__" not in scope


def _may_make_tensors(scope: Mapping[str, Any]) -> bool:
    """The user's modules, and those of libraries that are built on PyTorch."""
    if not _is_a_librarys(scope):
        return True
    is_ours = str(scope.get("__file__")).startswith(OUR_FOLDERS)
    return not is_ours and (scope.get("torch") is torch or scope.get("nn") is torch.nn)


def _class_names(kind: type) -> list[str]:
    return [name for name in vars(kind) if not name.startswith("__") or name == "__call__"]


def _is_pythons(kind: type) -> bool:
    """Queues, threads and loggers are shared with other threads, whose changes must not be undone."""
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _are_same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(x is y for x, y in zip(left, right, strict=True))
