"""Each spelling of a product, in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._pytorch import block_scales, functions, groups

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
            **dict.fromkeys(("grouped_mm", "_grouped_mm"), self._grouped_mm),
            "scaled_grouped_mm": self._scaled_grouped_mm,
            "_scaled_grouped_mm": self._private_scaled_grouped_mm,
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
        # PyTorch's own backward pass scales after its GEMMs, where a small alpha cannot flush float16's gradient.
        if self._keeps(a, b) and a.dtype == torch.float16 and not isinstance(alpha, Tensor):
            product = (torch.addmm if a.ndim == 2 else torch.baddbmm)(a.new_zeros(()), a, b, beta=0, alpha=alpha)
        else:
            product = self._wide(self._mm(a, b)) * alpha
        return self._finished(product, self._wide(x) * beta if beta else None, out_dtype)

    def _by_blocks(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None = None) -> Tensor:
        a = block_scales.dequantised(self._wide(a), self._wide(scale_a))
        return self._grouped_mm(a, block_scales.dequantised(self._wide(b).mT, self._wide(scale_b)).mT, offs)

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
        if block_scales.are_inferred(a, b, scale_a, scale_b):
            return self._finished(self._by_blocks(a, b, scale_a, scale_b.mT), bias, out_dtype)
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
        if block_scales.is_named(scale_recipe_a):
            scales = block_scales.named(a, scale_a, scale_recipe_a), block_scales.named(b.mT, scale_b, scale_recipe_b)
            return self._finished(self._by_blocks(a, b, *scales), bias, output_dtype)
        return self._private_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=output_dtype)

    def _grouped_mm(
        self, a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        if offs is None:
            return self._finished(self._mm(a, b), bias, out_dtype)
        if a.is_floating_point() and not self._keeps(a, b):
            a, b = self._wide(a), self._wide(b)
        multiply = groups.multiply_rows if b.ndim == 3 else groups.multiply_along_k
        return self._finished(multiply(self._mm, a, b, offs), bias, out_dtype)

    def _private_scaled_grouped_mm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        offs: Tensor | None = None,
        bias: Any = None,
        scale_result: None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        if b.ndim == 3 and block_scales.are_inferred(a, b, scale_a, scale_b):
            return self._finished(self._by_blocks(a, b, scale_a, scale_b.mT, offs), bias, out_dtype)
        product = self._wide(self._grouped_mm(a, b, offs))
        scale_a = self._wide(scale_a).reshape(*product.shape[:-1], 1)
        scale_b = self._wide(scale_b).reshape(len(product if offs is None else offs), 1, product.shape[-1])
        if offs is not None:
            if product.ndim == 2:
                group = groups.group_of_each(len(product), offs)
                scale_b, is_in_a_group = scale_b[group.clamp(max=len(offs) - 1), 0], (group < len(offs))[:, None]
            else:
                is_in_a_group = (groups.starts_of(offs) < offs)[:, None, None]
            scale_a, scale_b = scale_a.where(is_in_a_group, 1), scale_b.where(is_in_a_group, 1)
        return self._finished(product * scale_a * scale_b, bias, out_dtype)

    def _scaled_grouped_mm(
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
        offs: Tensor | None = None,
        output_dtype: torch.dtype | None = None,
        contraction_dim: Any = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        scale_a, scale_b = (x if isinstance(x, Tensor) else x[0] for x in (scale_a, scale_b))
        if block_scales.is_named(scale_recipe_a):
            scale_a = block_scales.named(a, scale_a, scale_recipe_a, offs)
            scale_b = block_scales.named(b.mT, scale_b, scale_recipe_b)
            return self._finished(self._by_blocks(a, b, scale_a, scale_b, offs), bias, output_dtype)
        return self._private_scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias, out_dtype=output_dtype)
