"""The ops `epifuse::fused`, which is what autograd and the tracers see of a call, and `epifuse::reference`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from epifuse._errors import ProgramError
from epifuse._pytorch import gradients
from epifuse._pytorch.call import Call
from epifuse._pytorch.functions import cast

_CALL = "str spec, Tensor[] tensors, SymInt[] integers, float[] reals"
_library = torch.library.Library("epifuse", "FRAGMENT")  # type: ignore[no-untyped-call]
# With `saving`, the outputs are followed by the products that the backward pass reads.
_library.define(f"fused({_CALL}, bool saving) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
_library.define(f"reference({_CALL}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
FUSED, REFERENCE = torch.ops.epifuse.fused.default, torch.ops.epifuse.reference.default


def _in_pytorch(call: Call, saving: bool) -> list[Tensor]:
    outputs, evaluation = call.evaluate()
    saved = call.spec.flow.saved_products(call.dtypes) if saving else {}
    products = (cast(evaluation.values[name], getattr(torch, dtype)) for name, dtype in saved.items())
    return outputs + [x.clone(memory_format=torch.contiguous_format) for x in products]


def _reference(call: Call, saving: bool = False) -> list[Tensor]:
    return _in_pytorch(call.under_autocast(), saving)


def _fake(call: Call, saving: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _in_pytorch(call, saving)]


def _run(call: Call, saving: bool) -> list[Tensor]:
    spec, arguments = call.spec, call.arguments()
    out: list[Tensor | None] = []
    if any(spec.out):
        layouts = call.output_layouts()
        out = [call.tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in layouts]
    saved = spec.flow.saved_products(call.dtypes) if saving else {}
    if saved:
        try:
            program = spec.program.changed(spec.flow.saving(call.dtypes))
            return list(program.native.run(tuple(arguments), {"out": (*out, *[None] * len(saved))} if out else {}))
        except ProgramError:  # if the fault is the program's own, the next run reports it
            pass
    keywords = dict(zip(spec.keywords, arguments[spec.positional :], strict=True))
    results = spec.program.native.run(tuple(arguments[: spec.positional]), keywords | ({"out": out} if out else {}))
    outputs = list(results) if isinstance(results, tuple) else [results]
    return outputs + (_in_pytorch(call, True)[len(outputs) :] if saved else [])


class _Differentiable(torch.autograd.Function):
    """It keeps only what the backward pass reads, so a residual costs no memory, and may be changed afterwards."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        flow = call.spec.flow
        results = _below_autograd(call, True)
        ctx.output_count = len(results) - len(flow.saved_products(call.dtypes))
        products = results[ctx.output_count :]
        ctx.call = call._replace(tensors=[])
        ctx.layouts = [(x.shape, x.dtype, x.device) for x in tensors]
        needed = (x if flow.is_needed(name) else None for x, name in zip(tensors, flow.tensors, strict=True))
        ctx.save_for_backward(*needed, *products)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*products)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if x is None else x
            for x, (shape, dtype, device) in zip(saved, ctx.layouts, strict=False)
        ]
        call = ctx.call._replace(tensors=tensors)
        found = iter(gradients.backward(call, saved[len(tensors) :], output_gradients[: ctx.output_count], wanted))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _below_autograd(call: Call, saving: bool) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return FUSED(*call, saving)  # type: ignore[no-any-return]


def _autograd(call: Call, saving: bool) -> list[Tensor]:
    duals = map(forward_ad.unpack_dual, call.tensors) if forward_ad._current_level >= 0 else ()
    if any(dual.tangent is not None for dual in duals):
        return _in_pytorch(call, saving)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)):
        return _below_autograd(call, saving)
    results = _Differentiable.apply(call, *call.tensors)
    return list(results[: None if saving else len(results) - len(call.spec.flow.saved_products(call.dtypes))])


def _autocast(call: Call, saving: bool) -> list[Tensor]:
    call = call.under_autocast()
    with torch._C._DisableAutocast():
        return FUSED(*call, saving)  # type: ignore[no-any-return]


def _kernel(function: Any) -> Any:
    return lambda *arguments: function(Call(*arguments[:4]), *arguments[4:])


# The transforms of torch.func, such as vmap and grad, see plain PyTorch.
_KERNELS = {"CPU": _run, "CUDA": _run, "Autograd": _autograd, "FuncTorchDynamicLayerFrontMode": _reference}
for _key, _function in (_KERNELS | {"AutocastCPU": _autocast, "AutocastCUDA": _autocast}).items():
    _library.impl("fused", _kernel(_function), _key)  # type: ignore[no-untyped-call]
torch.library.register_fake("epifuse::fused", _kernel(_fake), lib=_library)
for _key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
    _library.impl("reference", _kernel(_reference), _key)  # type: ignore[no-untyped-call]
