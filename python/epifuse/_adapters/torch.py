"""PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from epifuse import _core
from epifuse._adapters.base import HOST, Adapter, unsupported_dtype
from epifuse._errors import DeviceError, OperandError

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _core.DTYPES]
PLAIN = (torch.Tensor, torch.nn.Parameter)

# Inductor's way to the stream, which builds no Stream object. Builds without CUDA lack it.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
_current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# Inductor's allocators, which skip the dispatcher.
_guards: Any = torch._C._dynamo.guards
_empty_on_host, _empty_on_gpu = _guards._empty_strided_cpu, _guards._empty_strided_cuda


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """Code that retries with a smaller batch catches PyTorch's error; code that uses epifuse catches ours."""


def _holds_no_data(tensor: torch.Tensor) -> bool:
    """Fake, distributed and quantised tensors, and their kin, keep their values elsewhere or nowhere."""
    return tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class TorchAdapter(Adapter):
    storage = staticmethod(torch.Tensor.untyped_storage)
    storage_offset = staticmethod(torch.Tensor.storage_offset)

    def read(self, value: torch.Tensor, name: str) -> torch.Tensor:
        if value.requires_grad and torch.is_grad_enabled():
            raise OperandError(
                f"{name} requires grad, which only a call whose first tensor is PyTorch's, and whose tensors are all "
                "plain ones, can give: convert the others, or detach it"
            )
        if type(value) not in PLAIN and _holds_no_data(value):
            raise OperandError(f"{name} is a {type(value).__name__}, which has no data of its own: pass a plain tensor")
        return value.resolve_neg() if value.is_neg() else value

    def write(self, value: torch.Tensor, name: str) -> torch.Tensor:
        if value.is_neg():
            raise OperandError(f"{name} is a lazily negated view, and cannot be written")
        if value.is_inference() and not torch.is_inference_mode_enabled():
            raise OperandError(f"{name} is an inference tensor, and cannot be written outside torch.inference_mode()")
        return self.read(value, name)

    def layout(self, value: torch.Tensor, name: str) -> _core.Tensor:
        return self.describe(value, name)

    def describe(self, value: torch.Tensor, name: str) -> _core.Tensor:
        if value.layout != torch.strided or value.is_nested:
            raise OperandError(f"{name} is sparse, nested or opaque ({value.layout}): pass a dense, strided tensor")
        if value.dtype not in DTYPES:
            raise unsupported_dtype(name, value.dtype)
        if value.device.type not in ("cpu", "cuda", "meta"):
            raise OperandError(f"{name} is on {value.device}; epifuse runs on CUDA and the CPU only")
        try:
            address = 0 if _holds_no_data(value) else value.data_ptr()
        except RuntimeError as error:  # the tensors inside torch.func's transforms
            raise OperandError(f"{name} has no data of its own: {error}") from None
        device = HOST if value.is_cpu else value.device.index or 0
        return _core.Tensor(address, DTYPES.index(value.dtype), value.shape, value.stride(), device)

    def stream(self, device: int) -> int:
        stream: int = _raw_stream(device)
        return stream

    def share(self, value: torch.Tensor, stream: int) -> None:
        with torch.cuda.device(value.device):
            super().share(value.detach(), stream)

    def take_back(self, device: int, stream: int) -> None:
        other = torch.cuda.get_stream_from_external(stream, device) if stream else torch.cuda.default_stream(device)
        torch.cuda.current_stream(device).wait_stream(other)

    def finish(self, device: int) -> None:
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().synchronize()

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> Any:
        try:
            if device == HOST:
                return _empty_on_host(shape, strides, DTYPES[dtype])
            if device == _current_gpu():
                return _empty_on_gpu(shape, strides, DTYPES[dtype])
            return torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=torch.device("cuda", device))
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"no room for {_core.DTYPES[dtype]}{list(shape)}: free some memory or use smaller operands, and call "
                f"again. {error}"
            ) from None

    def mark_written(self, value: torch.Tensor) -> None:
        # So that autograd notices if it has saved the old value.
        torch.autograd.graph.increment_version(value)


ADAPTER = TorchAdapter()
