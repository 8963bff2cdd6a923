"""Lets a model's Python run without computing anything, and without leaving a trace in the model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import site
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, is_fake
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.utils._pytree import tree_leaves, tree_map_only

from epifuse.torch._report import OUR_FOLDERS, source_line

_MOST_GUESSES = 1000  # a loop may be waiting for another value
_LIBRARIES = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *OUR_FOLDERS


class _MetaAsCpu(MetaTensorDescriber):
    """On the meta device attention is three matmuls and a softmax, and there is no autocast."""

    def describe_tensor(self, t: torch.Tensor, **keywords: Any) -> Any:
        description = super().describe_tensor(t, **keywords)
        return dataclasses.replace(description, device=torch.device("cpu")) if t.is_meta else description


class StandIns:
    """Tensors that have a shape and no data. A number that Python reads from a computed one is guessed to be 1."""

    def __init__(self, observe: Callable[[OpOverload, Sequence[Any]], None]) -> None:
        # No subclass will do: higher-order ops look a mode up by its exact type.
        with autograd_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.mode.fake_tensor_converter.meta_converter.describer = _MetaAsCpu()
        vars(self.mode)["dispatch"] = self._dispatch
        self.guesses: list[str] = []
        """The source line of each."""
        self._observe, self._depth = observe, 0
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._unwritten: dict[torch.UntypedStorage, torch.Tensor] = {}
        """For the storage of each stand-in that no op has written to, its real tensor."""

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        if tensor not in self._stand_ins:
            fake = self._stand_ins[tensor] = self.mode.from_tensor(tensor)
            vars(fake).update(vars(tensor) | vars(fake))  # such as the marks of dynamic dims
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta:
                self._unwritten[fake.untyped_storage()] = tensor
        return self._stand_ins[tensor]

    def _dispatch(self, op: OpOverload, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self._depth == 0:
            # The mode really runs arithmetic whose operands are all real, in place too.
            if op not in self.mode.lift_fns:
                arguments, keywords = tree_map_only(torch.Tensor, self.of, (arguments, keywords))
            if isinstance(op, OpOverload):
                self._observe(op, arguments)
                for written in tree_leaves((arguments, keywords)) if op._schema.is_mutable else ():
                    if isinstance(written, torch.Tensor) and written.layout == torch.strided:
                        self._unwritten.pop(written.untyped_storage(), None)
        self._depth += 1
        try:
            return FakeTensorMode.dispatch(self.mode, op, types, arguments, keywords)
        except DataDependentOutputException:
            if len(self.guesses) == _MOST_GUESSES:
                raise
            return self._number(arguments[0] if op is torch.ops.aten._local_scalar_dense.default else None)
        finally:
            self._depth -= 1

    def _number(self, element: torch.Tensor | None) -> Any:
        if element is not None and (real := self._unwritten.get(element.untyped_storage())) is not None:
            return real.as_strided((), (), element.storage_offset()).item()
        self.guesses.append(source_line(traceback.extract_stack()))
        return True if element is None else torch.ones((), dtype=element.dtype, device="cpu").item()


@contextlib.contextmanager
def standing_in(stand_ins: StandIns, roots: Any) -> Iterator[Any]:
    """Puts a stand-in for each tensor that `roots` can reach. Afterwards all that they can reach is as it was."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        has_gpus = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        undo.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count() if has_gpus else 0)))
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        replaced = _Swap(stand_ins, undo).of(roots)
        if torch.get_default_device().type == "meta":
            undo.enter_context(torch.device("cpu"))
        with stand_ins.mode:
            yield replaced


class _Swap:
    """Walks containers, attributes and closures, and the globals and classes of code that is not a library's.

    A deep copy would miss a model that a function merely names, and fails on locks and process groups.
    """

    def __init__(self, stand_ins: StandIns, undo: contextlib.ExitStack) -> None:
        self._stand_ins, self._undo = stand_ins, undo
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._pending: list[Any] = []

    def of(self, roots: Any) -> Any:
        replaced = self._replacement(roots)
        while self._pending:
            self._enter(self._pending.pop())
        return replaced

    def _replacement(self, value: Any) -> Any:
        """The value itself, unless it is a tensor, an array or a tuple that holds one."""
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._seen:
            replacement = value
            if isinstance(value, torch.Tensor):
                replacement = self._stand_ins.of(value)
            elif isinstance(value, tuple):
                if not _are_same(items := list(map(self._replacement, value)), value):
                    replacement = getattr(type(value), "_make", type(value))(items)
            elif (type(value).__module__, type(value).__name__) == ("numpy", "ndarray"):
                replacement = value.copy()
            else:
                self._pending.append(value)
            self._seen[id(value)] = value, replacement
        return self._seen[id(value)][1]

    def _enter(self, value: Any) -> None:
        if isinstance(value, dict | list | set | deque):
            self._enter_container(value)
        if isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, CellType):
            self._enter_attribute(value, "cell_contents")
        elif isinstance(value, MethodType):
            self._replacement((value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            self._replacement((value.func, value.args, value.keywords))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.callback(value.setstate, value.getstate())
        elif isinstance(value, type):
            self._enter_class(value)
        elif isinstance(value, SimpleNamespace) or not (_is_pythons(type(value)) or isinstance(value, ModuleType)):
            self._replacement(type(value))
            self._replacement(getattr(value, "__dict__", None))
            for kind in type(value).__mro__:
                for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                    if isinstance(member, MemberDescriptorType):
                        self._enter_attribute(value, name)

    def _enter_container(self, container: Any) -> None:
        before = _contents(container)
        self._undo.callback(_refill, container, before)
        replaced = list(map(self._replacement, before))
        if isinstance(container, dict):
            replaced[::2] = before[::2]
        _refill(container, replaced)

    def _enter_function(self, function: FunctionType) -> None:
        self._replacement((function.__closure__, function.__defaults__))
        if not function.__code__.co_filename.startswith(_LIBRARIES):
            names = _names(function.__code__)
            modules = [x for x in map(function.__globals__.get, names) if isinstance(x, ModuleType)]
            for scope in [function.__globals__, *(vars(module) for module in modules if not _is_a_librarys(module))]:
                for name in names & scope.keys():
                    self._enter_name(scope, name, scope.__setitem__)

    def _enter_class(self, kind: type) -> None:
        if not _is_a_librarys(sys.modules.get(kind.__module__)):
            self._replacement(kind.__bases__)
            for name in [name for name in vars(kind) if not name.startswith("__") or name == "__call__"]:
                self._enter_name(vars(kind), name, functools.partial(setattr, kind))

    def _enter_name(self, scope: Mapping[str, Any], name: str, assign: Callable[[str, Any], None]) -> None:
        def write(value: Any) -> None:
            if name not in scope or scope[name] is not value:
                assign(name, value)

        self._undo.callback(write, scope[name])
        write(self._replacement(scope[name]))

    def _enter_attribute(self, owner: Any, name: str) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            before = object.__getattribute__(owner, name)
            self._undo.callback(object.__setattr__, owner, name, before)
            object.__setattr__(owner, name, self._replacement(before))


def _is_a_librarys(module: ModuleType | None) -> bool:
    """A notebook's `__main__` has no file either."""
    if module is None or module.__name__ == "__main__":
        return module is None
    return (vars(module).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES)


def _is_pythons(kind: type) -> bool:
    """Queues, threads and loggers are shared with other threads, whose changes must not be undone."""
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _are_same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(x is y for x, y in zip(left, right, strict=True))


def _base(container: Any) -> Any:
    """The built-in class, whose methods serve even where a subclass forbids them."""
    return next(filter(_is_pythons, type(container).__mro__))


def _contents(container: Any) -> list[Any]:
    """A dict gives each key and then its value."""
    base = _base(container)
    return (
        [x for item in base.items(container) for x in item] if issubclass(base, dict) else [*base.__iter__(container)]
    )


def _refill(container: Any, contents: list[Any]) -> None:
    if not _are_same(_contents(container), contents):
        base = _base(container)
        base.clear(container)
        if issubclass(base, dict):
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                base.__setitem__(container, key, value)
        else:
            (base.update if issubclass(base, set) else base.extend)(container, contents)
