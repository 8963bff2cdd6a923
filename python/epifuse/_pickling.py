"""Pickles a function that cannot be imported by its name: a lambda, an inner function, or one of `__main__`."""

from __future__ import annotations

import builtins
import contextlib
import dis
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from epifuse._errors import Error


def imported(module: str, qualified_name: str) -> Any:
    """What has that name, or None."""
    found: Any = None if module == "__main__" else sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def load_named(module: str, qualified_name: str) -> Any:
    importlib.import_module(module)
    return imported(module, qualified_name)


class ByValue:
    """Is unpickled as the function: its code, and the present values of the globals and cells that it reads."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self._function)
        return pickle.loads, (file.getvalue(),)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, FunctionType) or imported(value.__module__, value.__qualname__) is value:
            return NotImplemented
        scope = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        cells = {}
        for index, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not assigned yet
                cells[index] = cell.cell_contents
        attributes = {
            name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__")
        }
        # The state comes after the function, because it may lead back to it.
        parts = (sys.implementation.cache_tag, marshal.dumps(value.__code__), value.__module__)
        return _bare_function, parts, (scope, cells, attributes), None, None, _fill


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _bare_function(python: str, marshalled: bytes, module: str) -> FunctionType:
    if python != sys.implementation.cache_tag:
        raise Error(
            f"this fused function was pickled by {python}, with its code: define it in a module that can be imported"
        )
    code = marshal.loads(marshalled)
    scope = {"__name__": f"{module} (unpickled)", "__builtins__": builtins}
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))


def _fill(function: FunctionType, state: tuple[dict[str, Any], dict[int, Any], dict[str, Any]]) -> None:
    scope, cells, attributes = state
    function.__globals__.update(scope)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in cells:
            cell.cell_contents = cells[index]
    for name, value in attributes.items():
        setattr(function, name, value)
