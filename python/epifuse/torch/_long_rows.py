"""Has Inductor keep the long rows of a norm or a quantisation in the registers of a few warps.

Once their neighbours have moved into matmuls, these kernels only reduce a row and scale it. Beyond 1,024 elements
Inductor would loop over the row with 16 warps, which mostly wait for each other. On 4,608 rows of 3,072, on an H200,
that takes 39 us for a LayerNorm and 27 us for a quantisation, against 15 and 18 us here.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK, ReductionHint
from torch._inductor.virtualized import V

from epifuse.torch._expressions import FP8
from epifuse.torch._lowering import has_fused_ops

_SHORTEST_ROW, _LONGEST_ROW = 1025, 8192
_REDUCTIONS = ("welford_reduce", "sum", "max")
_MOST_FULL_READS = 2  # more would not fit in registers
_FEWEST_ROWS = 1024  # fewer need many warps each to fill the GPU
_ELEMENTS_A_WARP = 1024
_OWN_BLOCK_SIZES = ("use_block_ptr", "use_tensor_descriptor")  # options that constrain them


class _OneRowABlock(FixedTritonConfig):
    def __getitem__(self, name: str) -> Any:
        """Asks for code that suits any number of rows. Inductor's special code for one fails on an embedding."""
        return TRITON_MAX_BLOCK["X"] if name == "XBLOCK" else self.config[name]


class _Choices:
    """Inductor's heuristics, or the user's, but for one."""

    def __init__(self, others: Any) -> None:
        self._others = others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._others, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor may compile in another process."""
        return _Choices, (self._others,)

    def triton_kernel_kwargs(self, kernel: Any, features: Any, groups: Any, given: dict[str, Any]) -> dict[str, Any]:
        chosen: dict[str, Any] = self._others.triton_kernel_kwargs(kernel, features, groups, given)
        # Any other key says that Inductor has a plan of its own for this kernel.
        is_free = chosen.keys() <= {"features", "tiling_scores"} and len(groups) == 1 and len(groups[0]) == 2
        return chosen | _in_registers(features) if is_free and _has_long_rows(features) else chosen


def _has_long_rows(features: Any) -> bool:
    length = features.reduction_numel
    return bool(
        config.triton.persistent_reductions
        and not (config.triton.multi_kernel or config.triton.cooperative_reductions)
        and length.is_number
        and _SHORTEST_ROW <= length <= _LONGEST_ROW
        and all(node.node.get_reduction_type() in _REDUCTIONS for node in features.reduction_nodes())
        and features.get_reduction_hint() == ReductionHint.INNER
        and has_fused_ops()
    )


def _in_registers(features: Any) -> dict[str, Any]:
    nodes, length = list(features.scheduler_nodes()), int(features.reduction_numel)
    written = {name for node in nodes for name in node.get_buffer_names()}
    reads = (read for node in nodes for read in node.read_writes.reads if isinstance(read, MemoryDep))
    rows = V.graph.sizevars.optimization_hint(features.numel)
    full = {read.name for read in reads if read.numel_hint() > max(rows, length)} - written
    if len(full) > _MOST_FULL_READS:  # a running variance divides for every element, which is slower still
        has_variance = any(node.node.get_reduction_type() == "welford_reduce" for node in features.reduction_nodes())
        return {"override_persistent_reduction": True} if has_variance else {}
    is_tuned = config.max_autotune or config.max_autotune_pointwise or config.coordinate_descent_tuning
    if rows < _FEWEST_ROWS or is_tuned or any(getattr(config.triton, name, False) for name in _OWN_BLOCK_SIZES):
        return {"override_persistent_reduction": True}
    # A thread stores 16 bytes at once, so a kernel that gives fp8 does best with twice the elements in each.
    gives_fp8 = any(V.graph.get_dtype(name) in FP8 for name in written)
    warps = (1 << (length - 1).bit_length()) // (_ELEMENTS_A_WARP * (2 if gives_fp8 else 1))
    fixed = _OneRowABlock({"XBLOCK": 1, "num_warps": warps, "num_stages": 1})
    return {"override_persistent_reduction": True, "fixed_config": fixed}


def long_rows_in_registers() -> contextlib.AbstractContextManager[Any]:
    choices: Any = _Choices(V.choices)
    scope: contextlib.AbstractContextManager[Any] = V.set_choices_handler(choices)
    return scope
