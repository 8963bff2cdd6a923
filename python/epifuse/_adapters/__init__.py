"""One adapter for each framework, imported when its first tensor is seen."""

from __future__ import annotations

import functools
import importlib
import numbers

from epifuse import _core
from epifuse._adapters.base import Adapter, DescriptionAdapter, JaxTracerAdapter, NumberAdapter

# Types go by name, so that recognising one imports nothing.
_MODULES = {"torch.Tensor": "torch", "numpy.ndarray": "numpy", "numpy.generic": "numpy", "cupy.ndarray": "cupy"}
_registered: dict[type, Adapter] = {_core.Tensor: DescriptionAdapter()}


def register(kind: type, adapter: Adapter) -> None:
    """Makes `adapter` serve `kind` and its subclasses."""
    _registered[kind] = adapter
    _core.reset_adapters()


def adapter_for(kind: type) -> Adapter:
    """The core asks once for each type."""
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
        if module := _MODULES.get(f"{base.__module__}.{base.__name__}"):
            return load(module)
        if base.__name__ == "Tracer" and base.__module__.startswith("jax."):
            return JaxTracerAdapter()
    if issubclass(kind, numbers.Real):
        return NumberAdapter()
    return load("dlpack") if hasattr(kind, "__dlpack__") else Adapter()


def is_tensor(value: object) -> bool:
    return type(adapter_for(type(value))) not in (Adapter, NumberAdapter)


@functools.cache
def load(module: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{module}").ADAPTER
    return adapter
