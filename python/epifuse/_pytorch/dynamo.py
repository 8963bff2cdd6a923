"""A call inside torch.compile, which becomes one op of its graph.

A function is recorded at compile time, outside Dynamo's sight. Dynamo then traces the recording's reader, and so guards
on all that the function read, and makes graph inputs of the tensors that it captured.
"""

from __future__ import annotations

import functools
import threading
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext, comptime

from epifuse._program import Execute, Program, without_out
from epifuse._pytorch.call import Call, spec_string
from epifuse._pytorch.sizes import example_number
from epifuse._record import Function

_variants = SimpleNamespace()
"""Compiled code finds its recording here by a name that never changes its meaning."""
_chosen = threading.local()


def call(
    source: Program | Function, execute: Execute, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: Any
) -> Any:
    if isinstance(source, Program):
        if _are_operands(args, without_out(kwargs, source.takes_out)[0]):
            return execute(source, args, source.seeded(args, kwargs, torch))
        problem = "an argument is neither one of PyTorch's tensors nor a number"
    else:
        inputs, out = without_out(kwargs, source.takes_out)
        comptime(_choose)
        name, problem = _choice()
        if name:
            variant = getattr(_variants, name)
            operands = variant.read(source.function, args, inputs)
            if operands is not None and source.key == variant.key and _are_operands(operands, {}):
                return variant.finish(
                    execute(variant.program, operands, variant.program.seeded(operands, {"out": out}, torch))
                )
            problem = "it reads something that the compiled code has changed, or an array that is not PyTorch's"
    torch._dynamo.graph_break(msg=f"A fused function cannot be compiled: {problem}")
    return torch.compiler.disable(eagerly)(source, args, kwargs)  # type: ignore[no-untyped-call]


def _are_operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(isinstance(x, (torch.Tensor, int, float)) for x in (*args, *kwargs.values()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _choice() -> tuple[str, str]:
    return _chosen.name, _chosen.problem


def _choose(context: ComptimeContext) -> None:
    """Finds the recording for the locals of `call`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    try:
        source, args, inputs = (
            _real(translator.symbolic_locals[name], translator) for name in ("source", "args", "inputs")
        )
        variant, _ = source.select(_check, args, inputs)
    except Exception as error:  # which the call outside the graph then raises again
        _chosen.name, _chosen.problem = "", str(error)
    else:
        _chosen.name, _chosen.problem = f"variant_{id(variant)}", ""
        setattr(_variants, _chosen.name, variant)


def _check(program: Program, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    kinds = "".join("t" if isinstance(x, torch.Tensor) else "i" if isinstance(x, int) else "f" for x in operands)
    parts = ([x for x, kind in zip(operands, kinds, strict=True) if kind == wanted] for wanted in "tif")
    Call(spec_string(program.key, kinds, (), ()), *parts).under_autocast().output_layouts()


def _real(variable: Any, translator: Any) -> Any:
    """The object that one of Dynamo's variables stands for, with fake tensors, and examples for symbolic numbers."""
    real = functools.partial(_real, translator=translator)
    variable = variable.realize()
    if isinstance(variable, variables.misc.CellVariable):
        return real(translator.output.side_effects.load_cell(variable))
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.tensor.SymNodeVariable):
        return example_number(variable.sym_num)
    if isinstance(variable, variables.NNModuleVariable):
        return translator.output.get_submodule(variable.module_key)
    if isinstance(variable, variables.UserMethodVariable):
        return MethodType(variable.get_function(), real(variable.self_args()[0]))
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return variable.get_function()
    kind = variable.python_type()
    if kind is dict:
        return {real(key.vt): real(value) for key, value in variable.items.items()}
    if issubclass(kind, tuple | list):
        items = map(real, variable.unpack_var_sequence(translator))
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    return (
        variable.value if isinstance(variable, variables.UserDefinedObjectVariable) else variable.as_python_constant()
    )
