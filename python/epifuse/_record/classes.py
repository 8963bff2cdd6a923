"""Real objects of the user's classes in a recording: those made from tensors, and copies of named tuples.

Their methods would read the real globals, unseen. So each is of a subclass, which reads its members through stand-ins.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from epifuse._record import outside
from epifuse._record.recording import Recording

_BOOKKEEPING = ("_fields", "_field_defaults", "_abc_impl", "_is_protocol", "_is_runtime_protocol")
_FIELDS = ("member_descriptor", "getset_descriptor", "_tuplegetter")
_OWN_PLACE = ("__new__", "__init_subclass__", "__class_getitem__", "__del__", "__annotate_func__")


def original(kind: type) -> type:
    return vars(kind).get("_epifuse_original", kind)  # type: ignore[no-any-return]


def followed(recording: Recording, kind: type) -> Any:
    """The class to make objects of, in the place of this one."""
    key = ("followed", kind)
    if key not in recording.stand_ins:
        forbid_methods(recording, kind)
        members = {name: _member(recording, kind, name, x) for name, x in _members(kind) if name not in _OWN_PLACE}
        notices = any("__init_subclass__" in vars(base) for base in _own_bases(kind))
        recording.stand_ins[key] = kind
        if members and type(kind) in (type, abc.ABCMeta) and not notices:
            members |= {"__slots__": (), "__module__": kind.__module__, "_epifuse_original": kind}
            members.setdefault("__hash__", kind.__hash__)
            recording.stand_ins[key] = type(kind)(kind.__name__, (kind,), members)
    return recording.stand_ins[key]


def make(recording: Recording, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A dataclass's constructor would call its factories unseen, so they are called here."""
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if outside.is_followed(factory := field.default_factory):
            recording.unfollowed[factory.__code__] = kind.__name__  # type: ignore[union-attr]
            signature = inspect.signature(kind)
            if field.name in signature.parameters and field.name not in signature.bind(*args, **kwargs).arguments:
                kwargs = kwargs | {field.name: outside.stand_in(recording, recording.reader.constant(factory))()}
    return followed(recording, kind)(*args, **kwargs)


def forbid_methods(recording: Recording, kind: type) -> None:
    """Has the recording refuse a method of this class that is called as it is, and not followed."""
    for _, member in _members(kind):
        for function in (member, *(getattr(member, part, None) for part in ("fget", "__func__", "func"))):
            if outside.is_followed(function):
                recording.unfollowed[function.__code__] = kind.__name__  # type: ignore[union-attr]


def has_members(member: enum.Enum) -> bool:
    """Whether an enumeration has methods, or its member has attributes, of the user's."""
    names = [*(name for name, _ in _members(type(member))), *vars(member)]
    return any(
        not name.endswith("_") or name.endswith("__")
        for name in names
        if name not in (*type(member).__members__, "__objclass__")
    )


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not outside.is_library(base.__module__)]


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """Those that the user wrote."""
    for base in _own_bases(kind):
        for name, member in vars(base).items():
            if next(x for x in kind.__mro__ if name in vars(x)) is not base:
                continue
            function = getattr(member, "__func__", member)
            if isinstance(function, FunctionType):
                if outside.is_followed(function) and not _is_generated(base, function):
                    yield name, member
            elif not (name.startswith("__") or name in _BOOKKEEPING or type(member).__name__ in _FIELDS):
                yield name, member


def _is_generated(base: type, function: FunctionType) -> bool:
    if dataclasses.is_dataclass(base) and function.__name__ in ("__init__", "__eq__", "__setattr__", "__delattr__"):
        return function.__code__.co_filename == "<string>"
    return str(function.__globals__.get("__name__")).startswith("namedtuple_")


def _member(recording: Recording, kind: type, name: str, real: Any) -> Any:
    def read() -> Any:
        return outside.stand_in(recording, recording.reader.attribute(recording.reader.constant(kind), name))

    if isinstance(real, FunctionType):
        return lambda self, /, *args, **kwargs: read()(self, *args, **kwargs)
    if isinstance(real, property):
        return property(lambda self: read().fget(self), lambda self, value: read().fset(self, value))
    if isinstance(real, functools.cached_property):
        return functools.cached_property(lambda self: read().func(self))
    if hasattr(real, "__get__") and not isinstance(real, staticmethod | classmethod):
        reason = f"'{name}' is a {type(real).__name__} of a {kind.__name__} made from tensors, which cannot be fused"
        return property(lambda *_: recording.refuse(reason, "Make it a plain method."))
    return _ClassAttribute(read)


class _ClassAttribute:
    def __init__(self, read: Any) -> None:
        self._read = read

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._read()


def attributes_of(value: Any) -> dict[str, Any]:
    fields = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: getattr(value, name) for name in fields if hasattr(value, name)} | getattr(value, "__dict__", {})


def restored(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """An object with these contents. Its constructor is not run: what that does is part of the recording."""
    if issubclass(kind, tuple):
        value = tuple.__new__(kind, items)
    elif issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        value = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(value, key, item)
    else:
        value = object.__new__(kind)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value
