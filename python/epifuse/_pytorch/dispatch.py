"""Hands a call to one of the ops. Dynamo traces this too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epifuse._errors import OperandError
from epifuse._program import Program, without_out
from epifuse._pytorch.call import spec_string
from epifuse._pytorch.op import FUSED, REFERENCE

spec_string._dynamo_marked_constant = True  # type: ignore[attr-defined]  # assume_constant_result, without importing Dynamo


def fused(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _dispatch(FUSED, (False,), program, args, kwargs)


def reference(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _dispatch(REFERENCE, (), program, args, kwargs)


def _dispatch(
    op: Callable[..., Any], rest: tuple[Any, ...], program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    kwargs, out = without_out(kwargs, program.takes_out)
    kinds, tensors, integers, reals = "", [], [], []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            kinds += "t"
            tensors.append(value)
        elif isinstance(value, (int, torch.SymInt)):
            kinds += "b" if isinstance(value, bool) else "i"
            integers.append(int(value) if isinstance(value, bool) else value)
        elif isinstance(value, (float, torch.SymFloat)):
            kinds += "f"
            reals.append(value)
        else:
            raise OperandError(f"an argument is of type {type(value).__name__}: pass a tensor or a number")
    types = tuple([None if target is None else str(target.dtype).removeprefix("torch.") for target in out])
    outputs = op(spec_string(program.key, kinds, tuple(kwargs), types), tensors, integers, reals, *rest)
    for index, target in enumerate(out):
        if target is not None and target.shape != outputs[index].shape:
            raise OperandError(
                f"out[{index}] has the shape {list(target.shape)}, and its output {list(outputs[index].shape)}"
            )
    if out:
        outputs = [x if target is None else target.copy_(x) for x, target in zip(outputs, out)]  # noqa: B905
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
