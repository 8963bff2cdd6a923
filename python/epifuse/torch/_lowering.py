"""`epifuse::gemm` in Inductor's IR.

As an ordinary custom op it would allocate its own results, at the dispatcher's cost. Here they are Inductor's buffers:
it plans and reuses their memory, and a `cat` that alone reads one makes it a slice of its own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from epifuse.torch._nodes import fake
from epifuse.torch._op import GEMM, launcher
from epifuse.torch._shared_parts import may_lie_in_a_cat


class _Result(ir.InputsKernel):
    """A buffer that a launch writes. It is no operation, but Inductor takes only a few classes as already stored."""

    def __init__(self, layout: ir.Layout, launch: _Launch) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> ir.Operation:
        return self.launch

    def get_operation_name(self) -> str:
        return self.launch.get_operation_name()

    def should_allocate(self) -> bool:
        return True

    def decide_layout(self) -> None:
        if isinstance(self.layout, ir.FlexibleLayout):
            self.freeze_layout()


class _Launch(ir.ExternKernel):
    def __init__(self, spec: str, tensors: list[Any], sizes: Sequence[Any], layouts: list[ir.Layout]) -> None:
        nothing = ir.NoneLayout(device=layouts[0].device)
        super().__init__(None, nothing, self.unwrap_storage(tensors), tuple(sizes), op_overload=GEMM)
        self.spec = spec
        self.name = V.graph.register_buffer(self)
        self.places = [layout.over for layout in launcher(spec).layouts]
        self.results = [
            _Result(layout, self) if place is None else ir.MutationOutput(nothing, tensors[place], self)
            for layout, place in zip(layouts, self.places, strict=True)
        ]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self.results]

    def should_allocate(self) -> bool:
        return False

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        """A result can be allocated only once the sizes that depend on data are known."""
        fresh = (result for result in self.results if isinstance(result, _Result))
        of_results = (result.get_layout().get_free_symbol_uses(unbacked_only) for result in fresh)
        return super().get_free_symbol_uses(unbacked_only).union(*of_results)

    def codegen(self, wrapper: Any) -> None:
        module = wrapper  # partitions and subgraphs are functions in their parent's module
        while getattr(module, "parent_wrapper", None) is not None:
            module = module.parent_wrapper
        name = f"epifuse_{hashlib.sha256(self.spec.encode()).hexdigest()[:16]}"
        module.add_import_once("from epifuse.torch._op import launcher as epifuse_launcher")
        module.add_import_once(f"{name} = epifuse_launcher({self.spec!r})")
        # A result that nothing reads after all has no buffer.
        out = ["None" if x.get_name() in V.graph.removed_buffers else x.get_name() for x in self.results]
        arguments = self.codegen_args()
        out = [result if place is None else arguments[place] for result, place in zip(out, self.places, strict=True)]
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{name}({', '.join(arguments)}, out=({', '.join(out)},))")


def _realized(x: Any, like: torch.Tensor) -> Any:
    """Any strides will do; those of a buffer that has none yet follow eager's, which suit the tensor cores."""
    x = ir.ExternKernel.realize_input(x)
    if isinstance(x, ir.StorageBox) and isinstance(x.get_layout(), ir.FlexibleLayout) and like.dim() > 1:
        order = ir.get_stride_order(like.stride(), V.graph.sizevars.shape_env)
        x = ir.ExternKernel.require_stride_order(x, order, allow_padding=True)
    return x


def _layout(tensor: torch.Tensor, is_part: bool) -> ir.Layout:
    sizes = convert_shape_to_inductor(tensor.shape)
    if is_part:
        return ir.FlexibleLayout(tensor.device, tensor.dtype, sizes)
    return ir.FixedLayout(tensor.device, tensor.dtype, sizes, convert_shape_to_inductor(tensor.stride()))


def _lower(spec: str, tensors: list[Any], sizes: list[Any]) -> Any:
    node: Any = V.graph.current_node
    parts = {result.args[1] for result in node.users if may_lie_in_a_cat(result)}
    layouts = [_layout(tensor, index in parts) for index, tensor in enumerate(node.meta["val"])]
    operands = [_realized(x, fake(source)) for x, source in zip(tensors, node.args[1], strict=True)]
    launch = _Launch(spec, operands, sizes[: launcher(spec).size_parameters], layouts)
    return [
        ir.TensorBox.create(result) if place is None else tensors[place]
        for result, place in zip(launch.results, launch.places, strict=True)
    ]


def has_fused_ops() -> bool:
    """Of the graph that Inductor is compiling."""
    return any(isinstance(operation, _Launch) for operation in V.graph.operations)


def register() -> None:
    lowering.register_lowering(GEMM, type_promotion_kind=None)(_lower)
    lowering.needs_realized_inputs.add(GEMM)
