"""Decides, for each matmul of a graph, what to fuse with it. It changes nothing."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node

from epifuse import Error, ProgramError
from epifuse.torch._estimate import gpu_of, pays_to_reduce, saving, uses_tf32
from epifuse.torch._flow import Flow, Value
from epifuse.torch._forms import Kind
from epifuse.torch._matmuls import Unsupported
from epifuse.torch._nodes import count, fake, hint, is_tensor, op_name
from epifuse.torch._op import Launcher, launcher, log, make_spec
from epifuse.torch._parts import parts_of_a
from epifuse.torch._printer import Printed, print_region
from epifuse.torch._region import Reach, Region, grow, select, whole_of
from epifuse.torch._report import Decision
from epifuse.torch._settings import Settings

_LEAST_SAVING = 0.5  # microseconds; less is within the estimate's error


@dataclass(frozen=True)
class SizeSource:
    """Where a graph gets a dynamic size: an input that is that size, or a dim of one that is a tensor."""

    node: Node
    dim: int | None = None

    @property
    def size(self) -> torch.SymInt:
        size: torch.SymInt = self.node.meta["val"] if self.dim is None else self.node.meta["val"].shape[self.dim]
        return size


@dataclass(frozen=True)
class Fusion:
    """One `epifuse::gemm`, to stand where `matmul` does and give the values of `outputs`."""

    matmul: Node
    spec: str
    parts_of_a: list[Node]
    """Empty, or two with any leading dims. As matrices they go before `tensors`, which then lacks A."""
    tensors: list[Node]
    sizes: list[SizeSource]
    outputs: list[Node]


class Planner:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.fusions: list[Fusion] = []
        self.decisions: list[Decision] = []
        self._settings = settings
        self._flow = Flow(graph)
        self._sizes = _size_sources(graph)
        self._fused_a: set[Hashable] = set()
        decisions = {node: Decision(_title(node), False, why) for node, why in self._flow.unsupported.items()}
        for matmul in self._flow.matmuls:
            decisions[matmul.node] = self._decide_safely(matmul)
        self.decisions = [decisions[node] for node in graph.nodes if node in decisions]

    def _decide_safely(self, matmul: Value) -> Decision:
        assert matmul.matmul
        title = _title(matmul.node, matmul.matmul.a, matmul.matmul.b)
        try:
            return self._decide(matmul, title)
        except Unsupported as reason:
            return Decision(title, False, str(reason))
        except Exception as error:  # a bug of ours must cost one fusion, not the user's model
            log.warning("Leaving %s to Inductor after an internal error", title, exc_info=True)
            return Decision(title, False, f"an internal error: {error!r}")

    def _decide(self, matmul: Value, title: str) -> Decision:
        region, printed, fusion = self._largest_region(matmul)
        fused, reason = self._verdict(region)
        absorbed = tuple(value.node.name for value in region.body if value is not matmul)
        decision = Decision(title, fused, reason, printed.text, absorbed, _stops(region))
        if fused:
            self._fused_a.add(_identity_of_a(matmul))
            operands = [self._flow.values[node] for node in (*fusion.parts_of_a, *fusion.tensors)]
            self._flow.contract(matmul, operands, region.outputs)
            self.fusions.append(fusion)
        return decision

    def _verdict(self, region: Region) -> tuple[bool, str]:
        device = fake(region.reach.matmul.node).device
        gpu = gpu_of(device)
        if self._settings.force and (gpu or device.type == "cpu"):
            return True, "by epifuse.force"
        if gpu is None:
            return False, f"epifuse has no fast kernel for {device}"
        saved = saving(region, gpu, follows_fused_op=_identity_of_a(region.reach.matmul) in self._fused_a)
        return saved > _LEAST_SAVING, f"fusing {'saves' if saved > 0 else 'would cost'} about {abs(saved):.1f} us"

    def _largest_region(self, matmul: Value) -> tuple[Region, Printed, Fusion]:
        """Gives up a value at a time, for as long as the compiler refuses the program."""
        banned: dict[Value, str] = {}
        while True:
            reach = grow(matmul, banned)
            if not self._settings.force and (unprofitable := _unprofitable_reductions(reach)):
                banned |= dict.fromkeys(unprofitable, "Inductor reduces it at no cost in the loop that follows")
                continue
            region, printed = select(reach, banned, self._settings.force), None
            try:
                printed = print_region(region)
                return region, printed, self._checked(region, printed)
            except (Error, Unsupported) as refusal:
                reason = str(refusal).splitlines()[0]
                suspect = printed.lines.get(refusal.line) if printed and isinstance(refusal, ProgramError) else None
                if suspect is None or suspect is matmul:
                    suspect = next((value for value in reversed(region.body) if value is not matmul), None)
                if suspect is None or suspect in banned:
                    raise Unsupported(reason) from None
                banned[suspect] = f"the compiler refuses it: {reason}"

    def _checked(self, region: Region, printed: Printed) -> Fusion:
        """Raises what running the op would."""
        matmul = region.reach.matmul.matmul
        assert matmul
        if missing := [symbol for symbol in printed.symbols if symbol not in self._sizes]:
            raise Unsupported(f"no input of the graph gives the size {missing[0]}")
        options: dict[str, Any] = {"fast_accum": matmul.fast_accum, "tf32": uses_tf32(matmul)}
        options |= {"tune": self._settings.tune, "max_sms": self._settings.max_sms}
        parts = [part.node for part in parts_of_a(region.reach.matmul)]
        spec = make_spec(printed.text, options, printed.layouts, len(printed.symbols), bool(parts))
        tensors = [*([] if parts else [matmul.a]), matmul.b, *(value.node for value in region.inputs)]
        sizes = [self._sizes[symbol] for symbol in printed.symbols]
        layouts = [*map(_matrix_layout_of, parts), *map(_layout_of, tensors)]
        hints = [hint(source.size) for source in sizes]
        _ask_compiler(launcher(spec), layouts, hints, region, fast_only=not self._settings.force)
        return Fusion(matmul.node, spec, parts, tensors, sizes, [value.node for value in region.outputs])


def _identity_of_a(product: Value) -> Hashable:
    """Not its node, since each linear layer has its own view of its input."""
    a = product.a
    return whole_of(a), *map(hint, (*fake(a.node).shape, *fake(a.node).stride()))


def _ask_compiler(op: Launcher, tensors: list[torch.Tensor], sizes: list[int], region: Region, fast_only: bool) -> None:
    arguments = op.grouped((*tensors, *sizes))
    outputs = op.fused._program.outputs(arguments, {})
    for (name, _, shape), value in zip(outputs, region.outputs, strict=True):
        if list(shape) != list(map(hint, fake(value.node).shape)):
            raise AssertionError(f"{name} has the shape {shape}, unlike {value}, in\n{op.text}")
    if not fast_only or all(value.is_view for value in region.body if not value.matmul):
        return
    # The compiler takes any view, but some only by way of memory, or with stores that are scattered.
    with unset_fake_temporarily():
        out = op.allocate(tensors[0], sizes)
    plan = op.fused._program.explain(arguments, {"out": tuple(out)}, "sm_90a")
    product = count(region.reach.matmul.node)
    large = [name for (name, _, shape) in outputs if 8 * math.prod(shape) > product]
    if "stores a temporary" in plan or any(f"stores {name} by plain writes" in plan for name in large):
        raise Unsupported("it would run by a slow route")


def _unprofitable_reductions(reach: Reach) -> list[Value]:
    across_tiles = (value for value, after in reach.members.items() if after and value.kind is Kind.REDUCTION)
    return [value for value in across_tiles if not pays_to_reduce(value)]


def _layout_of(node: Node) -> torch.Tensor:
    tensor = fake(node)
    sizes, strides = list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))
    with unset_fake_temporarily():
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")


def _matrix_layout_of(node: Node) -> torch.Tensor:
    with unset_fake_temporarily():
        return _layout_of(node).reshape(-1, hint(fake(node).shape[-1]))


def _size_sources(graph: Graph) -> dict[sympy.Expr, SizeSource]:
    inputs = graph.find_nodes(op="placeholder")
    sources = [SizeSource(node, dim) for node in inputs if is_tensor(node) for dim in range(fake(node).dim())]
    sources += [SizeSource(node) for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)]
    return {source.size.node.expr: source for source in sources if isinstance(source.size, torch.SymInt)}


def _title(node: Node, *operands: Node) -> str:
    shown = operands or [x for x in node.all_input_nodes if is_tensor(x)]
    shapes = (f"{str(fake(x).dtype).removeprefix('torch.')}{list(fake(x).shape)}" for x in shown)
    return f"{node.name} ({(' @ ' if operands else ', ').join(shapes)})"


def _stops(region: Region) -> tuple[str, ...]:
    stops = dict(region.reach.stops)
    body = set(region.body)
    for value in region.reach.members:
        if value not in body and not value.is_view and any(operand in body for operand in value.operands):
            stops[value] = "it is cheaper in the loop of Inductor's that follows"
    return tuple(f"{value} ({op_name(value.node) or value.node.op}): {why}" for value, why in stops.items())
