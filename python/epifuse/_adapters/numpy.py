"""NumPy, whose DLPack export leaves out the types of ml_dtypes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from epifuse import _core
from epifuse._adapters.base import HOST, Adapter, unsupported_dtype
from epifuse._errors import OperandError


@functools.cache
def numpy_dtype(dtype: int) -> Any:
    name = _core.DTYPES[dtype]
    if name != "bfloat16" and not name.startswith("float8"):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise OperandError(f"an output is {name}, which NumPy lacks: install ml_dtypes, or set out_dtype") from None
    return np.dtype(getattr(ml_dtypes, name))


@functools.cache
def _position(dtype: np.dtype[Any]) -> int | None:
    return _core.DTYPES.index(dtype.name) if dtype.name in _core.DTYPES else None


def describe_array(array: Any, name: str, address: int, device: int) -> _core.Tensor:
    """For arrays with NumPy's types and its strides in bytes."""
    dtype = _position(array.dtype)
    if dtype is None:
        raise unsupported_dtype(name, array.dtype)
    tensor = _core.Tensor(address, dtype, array.shape, [step // array.itemsize for step in array.strides], device)
    tensor.owner = array
    return tensor


def _is_addressable(array: Any) -> bool:
    """False for the other byte order, and for fields of packed records."""
    return bool(array.dtype.isnative and array.flags.aligned)


class NumpyAdapter(Adapter):
    def read(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            if value.dtype.kind not in "biu" and _position(value.dtype) is None:
                raise unsupported_dtype(name, value.dtype)
            return value.item()
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise OperandError(f"{name} is a masked array, whose mask would be lost: pass {name}.filled(...)")
        if not _is_addressable(value):
            value = value.astype(value.dtype.newbyteorder("="))
        return describe_array(value, name, value.ctypes.data, HOST)

    def write(self, value: Any, name: str) -> Any:
        if not value.flags.writeable:
            raise OperandError(f"{name} is read-only")
        if not _is_addressable(value):
            raise OperandError(f"{name} must be aligned, and in this machine's byte order")
        return self.read(value, name)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> Any:
        return np.empty(shape, numpy_dtype(dtype))


ADAPTER = NumpyAdapter()
