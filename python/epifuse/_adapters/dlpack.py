"""Any other producer of DLPack."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

from epifuse import _core
from epifuse._adapters import load
from epifuse._adapters.base import HOST, LEGACY_STREAM, Adapter
from epifuse._errors import OperandError

GPU_DEVICE_TYPES = (2, 13)  # CUDA memory, and managed memory


@functools.cache
def _lender() -> Adapter | None:
    """DLPack's Python protocol has no allocator, so on a GPU another framework lends its own, and its stream."""
    installed = [name for name in ("cupy", "torch") if importlib.util.find_spec(name)]
    return load(min(installed, key=lambda name: name not in sys.modules)) if installed else None


def _from_dlpack(tensor: Any, a: Any) -> Any:
    namespace = a.__array_namespace__() if hasattr(a, "__array_namespace__") else None
    package = sys.modules.get(type(a).__module__.partition(".")[0])
    for owner in (namespace, type(a), package):
        if convert := getattr(owner, "from_dlpack", None):
            return convert(tensor)
    return tensor


class DLPackAdapter(Adapter):
    has_streams = False
    result = staticmethod(_from_dlpack)

    def read(self, value: Any, name: str) -> Any:
        if getattr(value, "requires_grad", False):
            raise OperandError(
                f"{name} requires grad, which a fused function gives only to PyTorch's tensors: detach it"
            )
        try:
            device_type, index = value.__dlpack_device__()
            ordering = {"stream": self.stream(index) or LEGACY_STREAM} if device_type in GPU_DEVICE_TYPES else {}
            try:
                return value.__dlpack__(**ordering, max_version=(1, 1))
            except TypeError:  # a producer from before DLPack 1
                return value.__dlpack__(**ordering)
        except BufferError as error:
            raise OperandError(f"{name} cannot be exported through DLPack: {error}") from error

    def stream(self, device: int) -> int:
        lender = _lender()
        return lender.stream(device) if lender else 0

    def take_back(self, device: int, stream: int) -> None:
        """DLPack does not tell which streams the producer uses, so the host waits."""
        if lender := _lender():
            lender.take_back(device, stream)
            lender.finish(device)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> Any:
        if device == HOST:
            return _core.host_array(shape, dtype)
        lender = _lender()
        if lender is None:
            raise OperandError("a's framework has no allocator that epifuse can use: install CuPy or PyTorch")
        return lender.empty(shape, strides, dtype, device)


ADAPTER = DLPackAdapter()
