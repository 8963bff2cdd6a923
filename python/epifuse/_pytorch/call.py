"""A call of a program, in the form that PyTorch's dispatcher can carry: a string, tensors and numbers."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse import _steps
from epifuse._adapters.base import dtype_name
from epifuse._dataflow import Dataflow, dataflow
from epifuse._digest import source_digest
from epifuse._errors import OperandError
from epifuse._program import Layout, Program, output_layouts, program_for
from epifuse._pytorch.evaluation import Evaluation
from epifuse._pytorch.functions import cast
from epifuse._pytorch.sizes import example_number


class Spec:
    """All of a call but its values. A saved graph holds it as a string, and needs nothing else."""

    def __init__(self, program: Program, kinds: str, keywords: Sequence[str], out: Sequence[str | None]) -> None:
        self.program = program
        self.kinds = kinds
        """A letter for each argument: t for a tensor, and b, i or f for a bool, an int or a float."""
        self.keywords = tuple(keywords)
        """The names of the last arguments."""
        self.out = tuple(out)
        """Empty, or for each output the type of the caller's `out=` tensor, if there is one."""
        self.positional = len(kinds) - len(keywords)
        self.steps = _steps.read(program.text, self.positional, self.keywords)

    @functools.cached_property
    def flow(self) -> Dataflow:
        return dataflow(self.steps, tuple(kind == "t" for kind in self.kinds))


def spec_string(program_key: str, kinds: str, keywords: Sequence[str], out: Sequence[str | None]) -> str:
    """PyTorch caches an op's backward pass by the op's arguments, so these name the epifuse that derives it."""
    text, options = json.loads(program_key)
    fields = {"program": text, "options": options, "kinds": kinds, "keywords": keywords, "out": out}
    return json.dumps(fields | {"epifuse": source_digest()})


@functools.lru_cache(maxsize=1024)
def spec_of(string: str) -> Spec:
    fields = json.loads(string)
    program = program_for(json.dumps([fields["program"], fields["options"]]))
    return Spec(program, fields["kinds"], fields["keywords"], fields["out"])


class Call(NamedTuple):
    """The leading arguments of each of our ops."""

    string: str
    tensors: list[Tensor]
    integers: list[int]
    reals: list[float]

    @property
    def spec(self) -> Spec:
        return spec_of(self.string)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(dtype_name(tensor.dtype) for tensor in self.tensors)

    def arguments(self) -> list[Any]:
        """In the order of the steps' parameters."""
        integers = iter(self.integers)
        given: dict[str, Any] = {"t": iter(self.tensors), "i": integers, "f": iter(self.reals)}
        given["b"] = (integer != 0 for integer in integers)
        return [next(given[kind]) for kind in self.spec.kinds]

    def output_layouts(self) -> list[Layout]:
        """It refuses what running the call would, but for sizes at which no kernel can be made."""
        spec, arguments = self.spec, self.arguments()
        names = [parameter.name for parameter in spec.steps.parameters]
        placed = [(x.device, name) for x, name in zip(arguments, names, strict=True) if _has_place(x)]
        for device, name in placed:
            if device != placed[0][0]:
                first = f"{placed[0][1]} is on {placed[0][0]}"
                raise OperandError(f"{name} is on {device}, but {first}: move all operands to one device")
        values = [Layout.of(x) if isinstance(x, Tensor) else example_number(x) for x in arguments]
        layouts = output_layouts(spec.program, names, values, spec.positional)
        if spec.out and len(spec.out) != len(layouts):
            raise OperandError(f"out has {len(spec.out)} entries, but {spec.steps.name} returns {len(layouts)}")
        return [
            Layout(out or dtype, shape)
            for (dtype, shape), out in zip(layouts, spec.out or [None] * len(layouts), strict=True)
        ]

    def evaluate(self) -> tuple[list[Tensor], Evaluation]:
        """The outputs, by plain PyTorch. With a float64 input, all the floating ones are float64."""
        dtypes = [getattr(torch, layout.dtype) for layout in self.output_layouts()]
        evaluation = Evaluation(self.spec.steps, self.arguments())
        outputs = []
        for x, dtype in zip(evaluation.outputs, dtypes, strict=True):
            stored = cast(x, torch.float64 if evaluation.wide == torch.float64 and dtype.is_floating_point else dtype)
            outputs.append(stored.clone(memory_format=torch.contiguous_format) if stored is x else stored.contiguous())
        return outputs, evaluation

    def under_autocast(self) -> Call:
        """The call that has the types that autocast asks for, whether or not it is still on."""
        if not (target := autocast_type(self.tensors[0])):
            return self
        spec = self.spec
        plan = spec.flow.autocast(self.dtypes, dtype_name(target))
        tensors = [x.to(target) if early else x for x, early in zip(self.tensors, plan.cast_first, strict=True)]
        widens = any(x.ndim and widening for x, widening in zip(self.tensors, plan.widening, strict=True))
        widened = {"out_dtype": "float32"} if widens and spec.program.options["out_dtype"] is None else {}
        key = json.dumps([plan.text, spec.program.options | widened])
        return Call(spec_string(key, spec.kinds, (), spec.out), tensors, self.integers, self.reals)


def _has_place(x: Any) -> bool:
    """A tensor of no dims on the CPU goes with any device."""
    return isinstance(x, Tensor) and (x.ndim > 0 or not x.is_cpu)


def autocast_type(tensor: Any) -> torch.dtype | None:
    device = tensor.device.type if isinstance(tensor, Tensor) else ""
    return torch.get_autocast_dtype(device) if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) else None
