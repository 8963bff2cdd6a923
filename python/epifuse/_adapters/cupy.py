"""CuPy."""

from __future__ import annotations

from typing import Any

import cupy

from epifuse import _core
from epifuse._adapters.base import Adapter
from epifuse._adapters.numpy import describe_array, numpy_dtype
from epifuse._errors import OperandError


class CupyAdapter(Adapter):
    def read(self, value: Any, name: str) -> _core.Tensor:
        if any(step % value.itemsize for step in (value.data.ptr, *value.strides)):
            raise OperandError(f"{name} is not aligned to its elements: pass a copy")
        return describe_array(value, name, value.data.ptr, value.data.device_id)

    def stream(self, device: int) -> int:
        with cupy.cuda.Device(device):
            return int(cupy.cuda.get_current_stream().ptr)

    def share(self, value: Any, stream: int) -> None:
        with value.device:
            super().share(value, stream)

    def take_back(self, device: int, stream: int) -> None:
        with cupy.cuda.Device(device):
            done = cupy.cuda.Event(disable_timing=True)
            cupy.cuda.runtime.eventRecord(done.ptr, stream)
            cupy.cuda.get_current_stream().wait_event(done)

    def finish(self, device: int) -> None:
        with cupy.cuda.Device(device):
            if not (stream := cupy.cuda.get_current_stream()).is_capturing():
                stream.synchronize()

    def is_being_captured(self, value: Any) -> bool:
        with value.device:
            return bool(cupy.cuda.get_current_stream().is_capturing())

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.empty(shape, numpy_dtype(dtype))


ADAPTER = CupyAdapter()
