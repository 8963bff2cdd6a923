"""What an adapter does."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from epifuse import _core
from epifuse._errors import OperandError

HOST = -1  # any other device is a GPU's index
LEGACY_STREAM = 1  # DLPack's number for the stream that CUDA calls 0


class Adapter:
    """Presents one framework to the core. This base refuses everything.

    `layout`, `read` and `write` check an operand and give a view of it, which is one of: a `_core.Tensor`, a DLPack
    capsule, a Python number, or a tensor of the framework. The core reads the last through DLPack's C exchange API
    where it can, and else asks `describe`. `name` is the operand's, for errors.
    """

    has_streams = True
    """False if `stream` is not the one that the framework itself works on."""
    storage: Callable[[Any], Any] | None = None
    """Where a storage can shrink under its views: gives a view's, which has `nbytes()`."""
    storage_offset: Callable[[Any], Any] | None = None
    """With `storage`: how many elements of it lie before the view."""
    result: Callable[[Any, Any], Any] | None = None
    """Given a tensor from `empty`, and the call's first operand: what the caller gets, if not the tensor itself."""

    def read(self, value: Any, name: str) -> Any:
        raise OperandError(f"{name} is of type {type(value).__name__}: pass a number or a tensor with DLPack")

    def write(self, value: Any, name: str) -> Any:
        return self.read(value, name)

    def layout(self, value: Any, name: str) -> Any:
        """For a tensor whose data will not be touched."""
        return self.read(value, name)

    def describe(self, value: Any, name: str) -> _core.Tensor:
        raise NotImplementedError

    def stream(self, device: int) -> int:
        """The framework's current stream on a GPU."""
        return 0

    def share(self, value: Any, stream: int) -> None:
        """Makes another framework's `stream` wait for the work queued on `value`."""
        value.__dlpack__(stream=stream or LEGACY_STREAM)

    def take_back(self, device: int, stream: int) -> None:
        """Makes this framework's later work, and its reuse of freed memory, wait for what is queued on `stream`."""
        raise NotImplementedError

    def finish(self, device: int) -> None:
        """Blocks until the current stream has done its work. A stream that is being captured has none."""
        raise NotImplementedError

    def is_being_captured(self, value: Any) -> bool:
        """Whether work on `value` is known to go into a CUDA graph."""
        return False

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> Any:
        """A new tensor from the framework's allocator. `strides` are the contiguous ones."""
        raise NotImplementedError

    def mark_written(self, value: Any) -> None:
        """Called for each `out=` tensor once the work is queued."""


class NumberAdapter(Adapter):
    """Numbers of other types than bool, int and float themselves."""

    def read(self, value: Any, name: str) -> int | float:
        return int(value) if isinstance(value, numbers.Integral) else float(value)


class DescriptionAdapter(Adapter):
    """A `_core.Tensor` stands for a tensor where only its layout matters."""

    def layout(self, value: Any, name: str) -> Any:
        return value


class JaxTracerAdapter(Adapter):
    def read(self, value: Any, name: str) -> Any:
        raise OperandError(
            f"a fused function cannot run under jax.jit, grad or vmap, where {name} has no data: call it outside them"
        )


def dtype_name(dtype: object) -> str:
    """PyTorch's name for a type of any framework."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def unsupported_dtype(name: str, dtype: object) -> OperandError:
    return OperandError(f"{name} has type {dtype_name(dtype)}; the types are {', '.join(_core.DTYPES)}")
