"""Program text with its options, as the core has checked it."""

from __future__ import annotations

import functools
import json
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from epifuse import _core
from epifuse._adapters.base import HOST, dtype_name, unsupported_dtype
from epifuse._errors import Error, ProgramError
from epifuse._seeds import SEED, draw_seed, with_seeds


class Options(TypedDict, total=False):
    out_dtype: object
    fast_accum: bool
    tf32: bool
    tune: bool
    max_sms: int | None
    backend: Literal["auto", "hopper", "portable", "cutlass", "cpu"]


class Program:
    def __init__(self, text: str, options: Mapping[str, Any], origin: str = "") -> None:
        """`options` come from `checked`. `origin` is the file that errors name."""
        text = with_seeds(text)
        self.text, self.options, self.origin = text, dict(options), origin
        self.key = json.dumps([text, self.options])
        dtype = options["out_dtype"]
        native: dict[str, Any] = self.options | {"backend": _core.Backend[options["backend"]]}
        native["out_dtype"] = None if dtype is None else _core.DTYPES.index(dtype)
        self.native = _core.Program(text.encode(errors="surrogatepass"), os.fsencode(origin), **native)
        self.takes_out = "out" in self.native.parameters
        self.seed_position = -1
        """Among a call's arguments, if the program takes a seed that the call may leave out."""
        if SEED in self.native.parameters:
            self.seed_position = self.native.parameters.index(SEED) + 2 * self.native.takes_accum

    def call(self, execute: Execute, args: tuple[Any, ...], kwargs: dict[str, Any], gives_results: bool = True) -> Any:
        return execute(self, args, kwargs if self.seed_position < 0 else self.seeded(args, kwargs))

    def seeded(self, args: tuple[Any, ...], kwargs: dict[str, Any], torch: Any = None) -> dict[str, Any]:
        """The keywords, with a fresh seed if the call needs one. Code that Dynamo traces must give `torch`."""
        if len(args) > self.seed_position or SEED in kwargs:
            return kwargs
        return {**kwargs, SEED: draw_seed((*args, *kwargs.values()), torch)}

    def called_as(self) -> str:
        return f"({', '.join(['a', 'b', '/'] * self.native.takes_accum + self.native.parameters)})"

    def changed(self, text: str) -> Program:
        return program_for(json.dumps([text, self.options]))


Execute = Callable[[Program, tuple[Any, ...], dict[str, Any]], Any]
"""Does something with a program and a call's arguments: runs it, explains it, and so on."""


def without_out(kwargs: dict[str, Any], takes_out: bool) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Parts `out=` from the inputs. One may be named `out` too: it is never a tuple, which tells them apart."""
    if "out" not in kwargs:
        return kwargs, ()
    out = kwargs["out"]
    is_sequence = isinstance(out, (tuple, list))
    if takes_out and not is_sequence:
        return kwargs, ()
    inputs = {name: value for name, value in kwargs.items() if name != "out"}
    return inputs, tuple(out) if is_sequence else () if out is None else (out,)


@functools.lru_cache(maxsize=1024)
def program_for(key: str) -> Program:
    return Program(*json.loads(key))


@functools.lru_cache(maxsize=4096)
def refusal_of(expression: str) -> tuple[str, str] | None:
    """Why the core does not know this dotted name, or this attribute of `accum`, and its remedy; None if it does."""
    try:
        Program(f"def f(accum):\n    alias = {expression}\n    return accum", checked({}))
    except ProgramError as error:
        return str(error).partition("\n")[0].partition(": ")[2], error.remedy
    return None


class Layout(NamedTuple):
    """A tensor, for questions that only its type and shape decide."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        bridge = sys.modules.get("epifuse._pytorch")
        shape = bridge.example_shape(tensor) if bridge else tuple(tensor.shape)
        return cls(dtype_name(tensor.dtype), shape)

    def described(self, name: str) -> _core.Tensor:
        dtype = "float32" if self.dtype == "float64" else self.dtype  # which `reference` takes, and the core does not
        if dtype not in _core.DTYPES:
            raise unsupported_dtype(name, dtype)
        return _core.Tensor(0, _core.DTYPES.index(dtype), self.shape, [0] * len(self.shape), HOST)


def output_layouts(program: Program, names: Sequence[str], values: Sequence[Any], positional: int) -> list[Layout]:
    """`values` are a call's arguments, with a Layout for each tensor. Those after `positional` go by name."""
    if "torch.float64" in program.text and any(isinstance(x, Layout) and x.dtype == "float64" for x in values):
        program = program.changed(program.text.replace("torch.float64", "torch.float32"))  # from a recorded `x.dtype`
    given = [x.described(name) if isinstance(x, Layout) else x for name, x in zip(names, values, strict=True)]
    keywords = dict(zip(names[positional:], given[positional:], strict=True))
    return [
        Layout(dtype, shape) for _, dtype, shape in program.native.traced_outputs(tuple(given[:positional]), keywords)
    ]


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, as a plain value."""
    known = list(Options.__annotations__)
    for name in options:
        if name not in known:
            raise Error(f"there is no option {name!r}; the options are {', '.join(known)}")
    backend = options.get("backend", "auto")
    if backend not in list(_core.Backend.__members__):
        raise Error(f"backend is {backend!r}, and must be one of {', '.join(_core.Backend.__members__)}")
    flags = {name: options.get(name, False) for name in ("fast_accum", "tf32", "tune")}
    for name, flag in flags.items():
        if flag not in (False, True):
            raise Error(f"{name} is {flag!r}, and must be True or False")
    return {
        "out_dtype": _out_dtype(options.get("out_dtype")),
        "max_sms": _max_sms(options.get("max_sms")),
        "backend": backend,
        **{name: bool(flag) for name, flag in flags.items()},
    }


def _out_dtype(dtype: object) -> str | None:
    if dtype is not None and dtype_name(dtype) not in _core.DTYPES:
        raise Error(f"out_dtype is {dtype!r}, and must be a framework's type or its name, such as 'bfloat16'")
    return None if dtype is None else dtype_name(dtype)


def _max_sms(count: int | None) -> int:
    if count is None:
        return 0
    if not hasattr(count, "__index__") or count < 0:
        raise Error(f"max_sms is {count!r}, and must be a number of SMs, or None for all")
    return min(operator.index(count), 2**31 - 1)
