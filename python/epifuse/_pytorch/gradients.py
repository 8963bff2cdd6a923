"""The backward pass: that of the program's meaning in PyTorch, fused on a GPU by the torch.compile back end."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from epifuse._pytorch.call import Call, spec_of
from epifuse._pytorch.evaluation import Evaluation
from epifuse._pytorch.functions import cast

log = logging.getLogger("epifuse.torch")

COMPILED_ON = {"cuda"}
"""The devices on which a backward pass is worth the seconds that compiling it takes."""


def gradients(
    string: str,
    tensors: list[Tensor],
    integers: list[int],
    reals: list[float],
    products: list[Tensor],
    output_gradients: list[Tensor | None],
    wanted: list[bool],
) -> list[Tensor | None]:
    """One for each tensor that is wanted, or None if none reaches it, so that an optimiser leaves it alone.

    `products` are the saved ones, or none, to have them computed again.
    """
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each is an object of its own, so that a tensor that was passed twice gets each part of its gradient once.
        inputs = [
            x.view_as(x) if differentiable and x.requires_grad else x.detach().requires_grad_(is_wanted)
            for x, is_wanted in zip(tensors, wanted, strict=True)
        ]
        call = Call(string, inputs, integers, reals)
        saved = dict(zip(call.spec.flow.saved_products(call.dtypes), products, strict=False))
        # A product that is computed again is not rounded, as it was not in the forward pass.
        pinned = call.spec.flow.telling_casts if _may_drop_casts() else ()
        outputs = Evaluation(call.spec.steps, call.arguments(), None if differentiable else saved, pinned).outputs
        pairs = zip(outputs, output_gradients, strict=True)
        flowing = [(cast(y, dy.dtype), dy) for y, dy in pairs if dy is not None and y.requires_grad]
    leaves = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    if not flowing:
        return [None] * len(leaves)
    ys, dys = zip(*flowing, strict=True)
    with torch._C._DisableAutocast():
        return list(torch.autograd.grad(ys, leaves, dys, create_graph=differentiable, allow_unused=True))


def _may_drop_casts() -> bool:
    """Whether this is being traced into a graph of the user's, which Inductor may compile in its default way."""
    config = sys.modules.get("torch._inductor.config")
    return torch._C._len_torch_dispatch_stack() > 0 and not (config and config.emulate_precision_casts)


def backward(
    call: Call, products: Sequence[Tensor], output_gradients: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    arguments = (*call, list(products), list(output_gradients), list(wanted))
    is_plain = not (
        torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    )
    is_plain = is_plain and all(dy is None or _is_ordinary(dy) for dy in output_gradients)
    if is_plain and call.tensors[0].device.type in COMPILED_ON:
        return _compiled(call.string)(*arguments[1:])
    return gradients(*arguments)


def _is_ordinary(x: Tensor) -> bool:
    return type(x) is Tensor and not torch._C._functorch.is_legacy_batchedtensor(x)


@functools.lru_cache(maxsize=1024)
def _compiled(string: str) -> Callable[..., list[Tensor | None]]:
    from epifuse.torch import backend

    torch.compiler.allow_in_graph(gradients)  # type: ignore[no-untyped-call]
    spec = spec_of(string)

    def template(*arguments: Any) -> list[Tensor | None]:
        return gradients(string, *arguments)

    # Dynamo keeps its graphs, and limits their number, for each code object.
    code = template.__code__.replace(co_name=f"{spec.steps.name}_backward_{abs(hash(string)):x}")
    options = {f"epifuse.{name}": spec.program.options[name] for name in ("tune", "max_sms")}
    options["emulate_precision_casts"] = True  # a cast that the kernel rounded at must round here too
    options["comprehensive_padding"] = False  # PyTorch 2.11 may write a padded buffer in one order, and read another
    function = torch.compile(
        FunctionType(code, globals(), closure=template.__closure__), backend=backend, options=options
    )

    def run(*arguments: Any) -> list[Tensor | None]:
        nonlocal function
        try:
            return function(*arguments)  # type: ignore[no-any-return]
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("The backward pass of %s runs unfused, as it did not compile: %s", spec.steps.name, error)
            function = template
            return template(*arguments)

    return run
