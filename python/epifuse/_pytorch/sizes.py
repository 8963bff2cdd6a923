"""Plain numbers for the sizes that PyTorch's tracers make symbolic. Asking for one adds no guard."""

from __future__ import annotations

from typing import Any

import torch

_UNKNOWN = 64  # for a size that depends on data


def example_number(value: Any) -> Any:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    node: Any = value.node
    if node.hint is not None:
        return node.pytype(node.hint)
    known = node.expr.xreplace(node.shape_env.backed_var_to_val)
    return node.pytype(known.subs(dict.fromkeys(known.free_symbols, _UNKNOWN)))


def example_shape(tensor: Any) -> tuple[int, ...]:
    state = torch._C._get_tracing_state()
    if state:  # under torch.jit.trace each size would be a tensor
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tuple(map(example_number, tensor.shape))
    finally:
        if state:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
