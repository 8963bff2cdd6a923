"""`fuse`, and the callable that it returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from epifuse import _core
from epifuse._errors import Error, OperandError
from epifuse._program import Options, Program, checked

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from epifuse._record import Function

_pytorch: Any = None
"""The package of that name, once PyTorch has been seen."""


def load_pytorch() -> Any:
    global _pytorch
    if _pytorch is None:
        import epifuse._pytorch as package

        package.hide_from_dynamo(_has_pytorch, _run_eagerly, _reference_eagerly, Program.call)
        _pytorch = package
    return _pytorch


def _has_pytorch() -> bool:
    return bool(_pytorch or (sys.modules.get("torch") and load_pytorch()))


# What `torch.compiler.assume_constant_result` does. Dynamo would otherwise walk `sys.modules`, and fail if it grew.
vars(_has_pytorch)["_dynamo_marked_constant"] = True


def _run(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return program.native.run(args, kwargs)
    except OperandError:  # to ask first whether each tensor is a plain one would slow every call
        if not (_pytorch and _pytorch.needs_op(args, kwargs)):
            raise
    return _pytorch.through_op(program, args, kwargs)


def _run_eagerly(source: Program | Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return source.call(_pytorch.through_op if _pytorch and _pytorch.is_watched() else _run, args, kwargs)


def _reference_eagerly(source: Program | Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        bridge = load_pytorch()
    except ImportError as error:
        raise Error(f"reference runs the program in PyTorch, which cannot be imported: {error}") from None
    return source.call(bridge.reference, args, kwargs)


class Fused:
    """Matrix products with the work around them, made by `fuse`. It can be pickled, and shared between threads."""

    __module__ = "epifuse"

    def __init__(self, program: str | Callable[..., Any], options: Mapping[str, Any], origin: str = "") -> None:
        self._source: Program | Function
        self._method: Callable[..., Any] | None = None
        if isinstance(program, str):
            self._source = Program(program, checked(options), origin)
            self._program = self._source.native
            self.__name__ = self._program.name
            return
        from epifuse._record import Function  # inspect is slow to import, and text does not need it

        self._source = Function(program, checked(options))
        self.__name__, self.__doc__ = getattr(program, "__name__", self._source.name), program.__doc__
        self.__signature__ = self._source.signature_of_calls()
        if self._source.is_method:
            self._method = _as_method(self, self._source)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the function's own arguments. For `accum` it takes `a` and `b`, first and by position.

        `out=` is a tuple with, for each tensor of the result, a tensor to write or None.
        """
        if _has_pytorch() and _pytorch.is_dynamo_compiling():
            from epifuse._pytorch import dispatch, dynamo

            return dynamo.call(self._source, dispatch.fused, args, kwargs, _run_eagerly)
        return _run_eagerly(self._source, args, kwargs)

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same program in plain PyTorch, unfused. With float64 tensors, it computes and returns float64."""
        if _has_pytorch() and _pytorch.is_dynamo_compiling():
            from epifuse._pytorch import dispatch, dynamo

            return dynamo.call(self._source, dispatch.reference, args, kwargs, _reference_eagerly)
        return _reference_eagerly(self._source, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Describes the kernel, tiles, bytes moved and predicted time for these arguments. It needs no GPU."""
        return str(self._source.call(lambda program, *call: program.native.explain(*call, ""), args, kwargs, False))

    def emit(self, /, *args: Any, target: str = "cuda", arch: str | None = None, **kwargs: Any) -> str | bytes:
        """What `epifuse emit` prints for these arguments: text, or bytes for a cubin. It reads no data.

        `target` is "cuda", "ptx", "cubin" or "cutlass". `arch` is by default the GPU present, or else "sm_90a".
        """
        if target not in list(_core.Target.__members__):
            raise Error(f"target is {target!r}, and must be one of {', '.join(_core.Target.__members__)}")
        if not isinstance(arch, str | None):
            raise Error(f"arch is {arch!r}, and must be a name such as 'sm_90a', or None")
        choices = (_core.Target[target], arch or "")
        code: bytes = self._source.call(
            lambda program, *call: program.native.emit(*call, *choices), args, kwargs, False
        )
        return code if target == "cubin" else code.decode()

    def text(self, /, *args: Any, **kwargs: Any) -> str:
        """The program that runs for these arguments: for a function, what it was recorded as."""

        def checked_text(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
            program.native.traced_outputs(args, kwargs)
            return program.text

        return str(self._source.call(checked_text, args, kwargs, False))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._method is None:
            return self
        return self._method if instance is None else _Bound(self._method, instance)

    def __repr__(self) -> str:
        return f"<epifuse.Fused {self.__name__}{self._source.called_as()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source
        if isinstance(source, Program):
            return Fused, (source.text, source.options, source.origin)
        function = source.function
        if not isinstance(function, FunctionType):
            return Fused, (function, source.options)
        from epifuse import _pickling

        found = _pickling.imported(function.__module__, function.__qualname__)
        if found is self:
            return _pickling.load_named, (function.__module__, function.__qualname__)
        return Fused, (function if found is function else _pickling.ByValue(function), source.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        """As in Python, a function is shared, and a bound method or a module is copied with its object."""
        import copy

        source = self._source
        if isinstance(source, Program) or isinstance(source.function, FunctionType):
            return self
        return Fused(copy.deepcopy(source.function, memo), source.options)


_MEMBERS = ("reference", "explain", "emit", "text")


def _as_method(fused: Fused, source: Function) -> Callable[..., Any]:
    """What a class has under the name of a fused function. PyTorch's tracers want `forward` to be a plain function."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return fused(*args, **kwargs)

    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(method, name, getattr(source.function, name))
    vars(method).update({name: getattr(fused, name) for name in _MEMBERS}, __signature__=fused.__signature__)
    return method


class _Bound:
    """Python's own bound method would not give the instance to `reference` and its kin."""

    def __init__(self, function: Any, instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _MEMBERS:
            return functools.partial(getattr(self.__func__, name), self.__self__)
        if name == "__signature__":
            signature = self.__func__.__signature__
            return signature.replace(parameters=list(signature.parameters.values())[1:])
        return getattr(self.__func__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)


@overload
def fuse(program: str | Callable[..., Any], /, **options: Unpack[Options]) -> Fused: ...
@overload
def fuse(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(program: str | Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Makes one kernel of a function's matrix products and the work around them.

    `program` is a function, a method or a module, or the text of a function, which is parsed and never run. It writes
    its own products, or has a parameter `accum`, which is `a @ b`. With options alone, `fuse` gives a decorator.

    Options:
        out_dtype: the type of outputs that are neither cast nor reduced; A's by default, or bfloat16 for fp8 and int8.
        fast_accum: leave fp8 sums in the tensor cores, and do not promote them to float32 every 128 of K.
        tf32: let float32 operands be rounded to tf32.
        tune: time the best kernels on first use, and keep the winner on disk.
        max_sms: the most SMs to occupy.
        backend: "auto", "hopper", "portable", "cutlass" or "cpu".
    """
    if program is None:
        checked(options)
        return functools.partial(fuse, **options)
    return Fused(program, options)
