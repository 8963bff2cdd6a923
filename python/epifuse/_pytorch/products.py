"""Each spelling of a product, in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._pytorch import functions

NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Products:
    wide: torch.dtype
    """The type of a product, which is not rounded."""
    keeps_types: bool
    """Whether operands of 16 bits are multiplied as they are instead, and give a result of their type."""

    def find(self, path: str) -> functions.Function:
        name = path.rpartition(".")[2]
        spellings: dict[str, functions.Function] = {
            **dict.fromkeys(("@", "matmul", "mm", "bmm", "_int_mm"), self._mm),
            **dict.fromkeys(("addmm", "baddbmm"), self._addmm),
            "linear": self._linear,
            "scaled_mm": self._scaled_mm,
            "_scaled_mm": self._private_scaled_mm,
        }
        return spellings[name]

    def _keeps(self, *operands: Any) -> bool:
        return self.keeps_types and all(
            isinstance(x, Tensor) and x.dtype == operands[0].dtype in NARROW for x in operands
        )

    def _wide(self, x: Any) -> Any:
        return x.to(self.wide) if isinstance(x, Tensor) and x.is_floating_point() else x

    def _finished(self, x: Tensor, bias: Any, dtype: torch.dtype | None) -> Tensor:
        x = x if bias is None else self._wide(x) + self._wide(bias)
        return x if dtype is None else functions.cast(x, dtype)

    def _mm(self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        if not a.is_floating_point():  # PyTorch has no integer matmul on a GPU; these sums are exact, and then wrap
            return self._finished((a.double() @ b.double()).long().int(), None, out_dtype)
        return self._finished(a @ b if self._keeps(a, b) else self._wide(a) @ self._wide(b), None, out_dtype)

    def _linear(self, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        if self._keeps(x, weight, bias) and bias.ndim == 1:
            return F.linear(x, weight, bias)
        return self._finished(self._mm(x, weight.t()), bias, None)

    def _addmm(self, x: Any, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        return self._finished(self._wide(self._mm(a, b)) * alpha, self._wide(x) * beta if beta else None, out_dtype)

    def _private_scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Any = None,
        scale_result: None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        product = self._wide(self._mm(a, b)) * self._wide(scale_a).reshape(-1, 1) * self._wide(scale_b).reshape(1, -1)
        return self._finished(product, bias, out_dtype)

    def _scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Any,
        scale_recipe_a: Any,
        scale_b: Any,
        scale_recipe_b: Any,
        swizzle_a: Any = None,
        swizzle_b: Any = None,
        bias: Any = None,
        output_dtype: torch.dtype | None = None,
        contraction_dim: Any = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        scale_a, scale_b = (x if isinstance(x, Tensor) else x[0] for x in (scale_a, scale_b))
        return self._private_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=output_dtype)
