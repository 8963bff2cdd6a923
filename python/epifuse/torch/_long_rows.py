"""Has Inductor keep a LayerNorm's long rows in registers.

Once the residual's add has moved into a matmul, all that is left of that kernel is the norm. Beyond 1,024 elements
Inductor would loop over a row with a running variance, which divides for every element and is slower than the memory.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch._inductor import config
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V

from epifuse.torch._lowering import has_fused_ops

_LONGEST_ROW = 8192


class _Choices:
    """Inductor's heuristics, or the user's, but for one."""

    def __init__(self, others: Any) -> None:
        self._others = others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._others, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor may compile in another process."""
        return _Choices, (self._others,)

    def should_use_persistent_reduction(self, features: Any, *args: Any, **kwargs: Any) -> bool:
        return self._others.should_use_persistent_reduction(features, *args, **kwargs) or _is_norm(features)


def _is_norm(features: Any) -> bool:
    return bool(
        config.triton.persistent_reductions
        and any(node.node.get_reduction_type() == "welford_reduce" for node in features.reduction_nodes())
        and features.get_reduction_hint() == ReductionHint.INNER
        and V.graph.sizevars.statically_known_leq(features.reduction_numel, _LONGEST_ROW)
        and has_fused_ops()
    )


def long_rows_in_registers() -> contextlib.AbstractContextManager[Any]:
    choices: Any = _Choices(V.choices)
    scope: contextlib.AbstractContextManager[Any] = V.set_choices_handler(choices)
    return scope
