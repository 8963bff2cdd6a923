"""The generated function that repeats, on each call, what a recording read from outside."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from epifuse._steps import spell


class Source(NamedTuple):
    """A value from outside the function."""

    slot: str
    """The reader's variable or constant that holds it."""
    path: str
    """How it was reached, in words that are the same in every recording."""
    value: Any

    @property
    def is_constant(self) -> bool:
        return not self.slot.startswith(("v", "function", "args", "kwargs"))


class Reader:
    def __init__(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        roots = {"function": function, "args": args, "kwargs": kwargs}
        self.function, self.args, self.kwargs = (Source(name, name, value) for name, value in roots.items())
        self._values = roots
        self._constants: dict[str, object] = {}
        self._lines: dict[str, None] = {}
        """Each line of the reader, in order."""
        self._known: dict[str, Source] = {}

    def constant(self, value: object) -> Source:
        if value is None or type(value) in (bool, int, float, str):
            return Source(spell(value), spell(value), value)
        slot = f"c{id(value):x}"
        self._constants[slot] = self._values[slot] = value
        return Source(slot, getattr(value, "__qualname__", type(value).__name__), value)

    def read(self, template: str, *sources: Source, repeatable: bool = True, expected: Any = ()) -> Source:
        """Evaluates an expression, now and on each call. `template` has a {} for each source.

        `expected` are the exceptions for which the caller notes a quicker condition itself.
        """
        expression = template.format(*(source.slot for source in sources))
        if repeatable and expression in self._known:
            return self._known[expression]
        try:
            value = eval(expression, self._values)
        except Exception as error:  # which the function may catch, and so depend on
            if not isinstance(error, expected):
                kind = self.constant(type(error)).slot
                self._lines[f"try: {expression}\n    except {kind}: pass\n    else: return None"] = None
            raise
        slot = f"v{len(self._lines)}"
        self._values[slot] = value
        self._lines[f"{slot} = {expression}"] = None
        self._known[expression] = Source(slot, template.format(*(source.path for source in sources)), value)
        return self._known[expression]

    def attribute(self, owner: Source, name: str) -> Source:
        try:
            if name.isidentifier() and not keyword.iskeyword(name):
                return self.read(f"{{}}.{name}", owner, expected=AttributeError)
            return self.read("getattr({}, {})", owner, self.constant(name), expected=AttributeError)
        except AttributeError:
            self._lines[f"if hasattr({owner.slot}, {name!r}): return None"] = None
            raise

    def require(self, template: str, *sources: Source) -> None:
        """Notes a condition that holds now, and that the recording depends on."""
        if not all(source.is_constant for source in sources):
            self._lines[f"if not ({template.format(*(source.slot for source in sources))}): return None"] = None

    def require_same(self, source: Source) -> None:
        """For an object that is told by its identity."""
        self.require("{} is {}", source, self.constant(source.value))

    def require_type(self, source: Source) -> None:
        self.require("type({}) is {}", source, self.constant(type(source.value)))

    def require_equal(self, source: Source) -> None:
        self.require_type(source)
        if type(source.value) is float and source.value == 0:  # the two zeros are equal
            sign = math.copysign(1, source.value)
            self.require(f"{{0}} == 0 and {{1}}(1.0, {{0}}) == {sign}", source, self.constant(math.copysign))
        elif source.value == source.value:
            self.require("{} == {}", source, self.constant(source.value))
        else:  # NaN
            self.require("{0} != {0}", source)

    def compile(self, operands: list[str], result: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`read(function, args, kwargs)`, which gives the operands or None, and `finish(outputs)`, the result."""
        body = "".join(f"    {line}\n" for line in self._lines)
        code = f"def read(function, args, kwargs):\n{body}    return ({''.join(f'{x}, ' for x in operands)})\n"
        code += f"def finish(outputs):\n    return {result}\n"
        names: dict[str, Any] = dict(self._constants)
        exec(compile(code, "<epifuse: what a fused function reads>", "exec"), names)
        return names["read"], names["finish"]


def is_reading(frame: FrameType | None) -> bool:
    """Whether the frame is part of a read, which each call repeats."""
    while frame and frame.f_code is not Reader.read.__code__:
        frame = frame.f_back
    return frame is not None
