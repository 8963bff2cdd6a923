"""A fused function as PyTorch sees it. Importing this registers its ops, and does not import Dynamo.

A plain call goes straight to the core. Under autograd, autocast or a tracer it goes through the op `epifuse::fused`.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from epifuse._adapters.base import dtype_name
from epifuse._dataflow import dataflow
from epifuse._program import Layout, Program
from epifuse._pytorch import dispatch, op
from epifuse._pytorch.call import autocast_type
from epifuse._pytorch.sizes import example_number, example_shape
from epifuse._steps import Steps

__all__ = ["example_number", "example_shape", "is_dynamo_compiling"]


def is_watched() -> bool:
    """Whether something would miss a call that went round the dispatcher. Every call asks, so it must be quick."""
    return (
        _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode  # a mode before dispatch is not on the stack
        or _is_any_autocast_enabled()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def needs_op(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call that the core has refused is one that the op can make."""
    values = _flat(args, kwargs)
    return any(map(_is_special, values)) and _can_dispatch(values)


def _is_special(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return isinstance(x, torch.SymInt | torch.SymFloat)
    is_wrapped = isinstance(x, FakeTensor | FunctionalTensor) or _functorch.is_functorch_wrapped_tensor(x)
    return is_wrapped or x.is_meta or (x.requires_grad and torch.is_grad_enabled())


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    out = kwargs.get("out")
    return [*args, *kwargs.values(), *(out if isinstance(out, tuple | list) else ())]


def _can_dispatch(values: Sequence[Any]) -> bool:
    """The results are of the first tensor's kind. Other subclasses with a dispatch of their own do not know our op."""
    plain = torch.Tensor.__torch_dispatch__
    tensors = [x for x in values if isinstance(x, torch.Tensor) or (hasattr(x, "__dlpack__") and not _is_number(x))]
    is_first = bool(tensors) and isinstance(tensors[0], torch.Tensor)
    kinds = {type(x) for x in tensors if isinstance(x, torch.Tensor)}
    return is_first and all(
        issubclass(kind, FakeTensor | FunctionalTensor) or kind.__torch_dispatch__ is plain for kind in kinds
    )


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) or type(x).__name__.startswith("bool")


def _as_pytorchs(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(map(_as_pytorchs, x))
    if isinstance(x, torch.Tensor | bool):
        return x
    if _is_number(x):
        return int(x) if isinstance(x, numbers.Integral) else float(x) if isinstance(x, numbers.Real) else bool(x)
    return torch.from_dlpack(x) if hasattr(x, "__dlpack__") else x  # type: ignore[attr-defined]


def through_op(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _can_dispatch(_flat(args, kwargs)):
        return program.native.run(args, kwargs)
    return dispatch.fused(program, _as_pytorchs(args), {name: _as_pytorchs(x) for name, x in kwargs.items()})


def reference(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return dispatch.reference(program, _as_pytorchs(args), {name: _as_pytorchs(x) for name, x in kwargs.items()})


def as_autocast(steps: Steps, values: list[Any], tensor: Any) -> tuple[str, list[Any]]:
    """The text and the layouts that the op would give the core for these, on that tensor's device."""
    if not (target := autocast_type(tensor)):
        return steps.text(), values
    flow = dataflow(steps, tuple(isinstance(x, Layout) for x in values))
    plan = flow.autocast(tuple(x.dtype for x in values if isinstance(x, Layout)), dtype_name(target))
    early = iter(plan.cast_first)
    return plan.text, [
        x._replace(dtype=dtype_name(target)) if isinstance(x, Layout) and next(early) else x for x in values
    ]


def hide_from_dynamo(*functions: Any) -> None:
    """Makes Dynamo leave these, and all that they call, alone where compiled code runs them eagerly."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


hide_from_dynamo(is_watched, op._Differentiable.backward)
