"""Tensors without data, on which a model's Python runs and computes nothing."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._functorch import config as autograd_config
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, is_fake
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.utils._pytree import tree_leaves, tree_map_only

from epifuse import Error
from epifuse.torch._report import source_line

_MOST_GUESSES = 1000  # a loop may be waiting for another value


class _MetaAsCpu(MetaTensorDescriber):
    """On the meta device attention is three matmuls and a softmax, and there is no autocast."""

    def describe_tensor(self, t: torch.Tensor, **keywords: Any) -> Any:
        description = super().describe_tensor(t, **keywords)
        return dataclasses.replace(description, device=torch.device("cpu")) if t.is_meta else description


class StandIns:
    """Tensors that have a shape and no data. A number that Python reads from a computed one is guessed to be 1."""

    def __init__(self, observe: Callable[[OpOverload, Sequence[Any]], None]) -> None:
        # No subclass will do: higher-order ops look a mode up by its exact type.
        with autograd_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.mode.fake_tensor_converter.meta_converter.describer = _MetaAsCpu()
        vars(self.mode)["dispatch"] = self._dispatch
        self.guesses: list[str] = []
        """The source line of each."""
        self._observe, self._depth = observe, 0
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._unwritten: dict[torch.UntypedStorage, torch.Tensor] = {}
        """For the storage of each stand-in that no op has written to, its real tensor."""

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        if tensor not in self._stand_ins:
            fake = self._stand_ins[tensor] = self.mode.from_tensor(tensor)
            vars(fake).update(vars(tensor) | vars(fake))  # such as the marks of dynamic dims
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta:
                self._unwritten[fake.untyped_storage()] = tensor
        return self._stand_ins[tensor]

    def parameter_like(self, lazy: torch.Tensor, shape: Sequence[int], **details: Any) -> torch.Tensor:
        """What an uninitialized parameter or buffer becomes."""
        device, dtype = details.get("device") or lazy.device, details.get("dtype") or lazy.dtype
        with self.mode:
            empty = torch.empty([*map(int, shape)], dtype=dtype, device="cpu" if str(device) == "meta" else device)
            return torch.nn.Parameter(empty, lazy.requires_grad) if isinstance(lazy, torch.nn.Parameter) else empty

    def retire(self) -> None:
        """From now on an op on a stand-in is an error. Otherwise it would quietly give another stand-in."""

        def refuse(op: OpOverload, *_: Any) -> NoReturn:
            raise Error(
                f"{op} was given a tensor without data, which the model kept from epifuse.torch.explain in a place "
                "that explain cannot restore. Clear that cache, or call the model once before explaining it"
            )

        vars(self.mode)["dispatch"] = refuse

    def _dispatch(self, op: OpOverload, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self._depth == 0:
            # The mode really runs arithmetic whose operands are all real, in place too.
            if op not in self.mode.lift_fns:
                arguments, keywords = tree_map_only(torch.Tensor, self.of, (arguments, keywords))
            if isinstance(op, OpOverload):
                self._observe(op, arguments)
                for written in tree_leaves((arguments, keywords)) if op._schema.is_mutable else ():
                    if isinstance(written, torch.Tensor) and written.layout == torch.strided:
                        self._unwritten.pop(written.untyped_storage(), None)
        self._depth += 1
        try:
            return FakeTensorMode.dispatch(self.mode, op, types, arguments, keywords)
        except DataDependentOutputException:
            if len(self.guesses) == _MOST_GUESSES:
                raise
            return self._number(arguments[0] if op is torch.ops.aten._local_scalar_dense.default else None)
        finally:
            self._depth -= 1

    def _number(self, element: torch.Tensor | None) -> Any:
        if element is not None and (real := self._unwritten.get(element.untyped_storage())) is not None:
            return real.as_strided((), (), element.storage_offset()).item()
        self.guesses.append(source_line(traceback.extract_stack()))
        return True if element is None else torch.ones((), dtype=element.dtype, device="cpu").item()
