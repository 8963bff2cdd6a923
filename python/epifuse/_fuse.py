"""`fuse`, and the callable that it returns."""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from epifuse import _core
from epifuse._adapters.base import dtype_name
from epifuse._errors import Error

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    out_dtype: object
    fast_accum: bool
    tf32: bool
    tune: bool
    max_sms: int | None
    backend: Literal["auto", "hopper", "portable", "cutlass", "cpu"]


class Fused:
    """A matrix product with its epilogue, made by `fuse`. It can be pickled, and shared between threads."""

    __module__ = "epifuse"

    def __init__(self, text: str, options: Options, origin: str = "") -> None:
        self._text = text
        self._options = _checked(options)
        self._origin = origin
        native: dict[str, Any] = self._options | {"backend": _core.Backend[self._options["backend"]]}
        self._program = _core.Program(text.encode(errors="surrogatepass"), os.fsencode(origin), **native)
        self.__name__ = self._program.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Computes the program with `accum = a @ b`, and returns a tensor, or a tuple if it has several outputs.

        `a` and `b` come first, by position; the inputs follow, by position or by name. `out=` is a tuple with, for each
        output, a tensor to write or None. `a` may be a tuple of two matrices, which stand side by side.
        """
        compiler = sys.modules.get("torch.compiler")
        if compiler and compiler.is_dynamo_compiling():
            # Else it would compile the adapter's methods.
            return compiler.disable(_core.Program.run)(self._program, args, kwargs)
        return self._program.run(args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Describes the kernel, tiles, bytes moved and buffers saved for these arguments. It needs no GPU."""
        return self._program.explain(args, kwargs, "")

    def emit(self, /, *args: Any, target: str = "cuda", arch: str | None = None, **kwargs: Any) -> str | bytes:
        """What `epifuse emit` prints for these arguments: text, or bytes for a cubin. It reads no data.

        `target` is "cuda", "ptx", "cubin" or "cutlass". `arch` is by default the GPU present, or else "sm_90a".
        """
        if target not in list(_core.Target.__members__):
            raise Error(f"target is {target!r}, and must be one of {', '.join(_core.Target.__members__)}")
        if not isinstance(arch, str | None):
            raise Error(f"arch is {arch!r}, and must be a name such as 'sm_90a', or None")
        code = self._program.emit(args, kwargs, _core.Target[target], arch or "")
        return code if target == "cubin" else code.decode()

    def __repr__(self) -> str:
        return f"<epifuse.Fused {self.__name__}({', '.join(['a', 'b', '/', *self._program.parameters])})>"

    def __reduce__(self) -> tuple[Any, ...]:
        dtype = self._options["out_dtype"]
        options = self._options | {"out_dtype": None if dtype is None else _core.DTYPES[dtype]}
        return Fused, (self._text, options, self._origin), {"__doc__": self.__doc__}


@overload
def fuse(program: str | Callable[..., Any], /, **options: Unpack[Options]) -> Fused: ...
@overload
def fuse(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(program: str | Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Fuses `program`, a function of `accum` or the text of one, with the product `accum = a @ b`.

    The program is parsed and never run. With options alone, `fuse` gives a decorator.

    Options:
        out_dtype: the type of outputs that are neither cast nor reduced; A's by default, or bfloat16 for fp8 and int8.
        fast_accum: leave fp8 sums in the tensor cores, and do not promote them to float32 every 128 of K.
        tf32: let float32 operands be rounded to tf32.
        tune: time the best kernels on first use, and keep the winner on disk.
        max_sms: the most multiprocessors to occupy.
        backend: "auto", "hopper", "portable", "cutlass" or "cpu".
    """
    if program is None:
        _checked(options)
        return functools.partial(fuse, **options)
    if isinstance(program, str):
        return Fused(program, options)
    from epifuse._source import source_of  # inspect is slow to import, and text does not need it

    text, origin = source_of(program)
    fused = Fused(text, options, origin)
    fused.__doc__ = program.__doc__
    return fused


def _checked(options: Options) -> dict[str, Any]:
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


def _out_dtype(dtype: object) -> int | None:
    if dtype is None:
        return None
    if dtype_name(dtype) not in _core.DTYPES:
        raise Error(f"out_dtype is {dtype!r}, and must be a framework's type or its name, such as 'bfloat16'")
    return _core.DTYPES.index(dtype_name(dtype))


def _max_sms(count: int | None) -> int:
    if count is None:
        return 0
    if not hasattr(count, "__index__") or count < 0:
        raise Error(f"max_sms is {count!r}, and must be a number of multiprocessors, or None for all")
    return min(operator.index(count), 2**31 - 1)
