"""The planner's verdict on some products, and its wording for `explain` and the log."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from epifuse.torch._expressions import Expr, Kind
from epifuse.torch._flow import Value
from epifuse.torch._fusion import Fusion
from epifuse.torch._graph_edits import ADDED
from epifuse.torch._hidden_matmuls import hidden_type, is_hidden_matmul, is_woq_int8
from epifuse.torch._matmuls import operands_of
from epifuse.torch._nodes import fake, op_name, same
from epifuse.torch._region import Region
from epifuse.torch._report import Decision, shape_of, where_of
from epifuse.torch._sparse import dense_equivalent, sparse_operands
from epifuse.torch._widened import as_written

_WORDS = {"to_fp8": "fp8 cast", "to_integer": "integer cast", "sum_exp": "sum of exp", "maximum": "clamp"}
_WORDS |= {"decoded": "weight decoding", "minimum": "clamp", "gelu_backward": "gelu'", "silu_backward": "silu'"}
_WORDS |= {"dropout_mask": "dropout"}
_SILENT = ("to_half", "to_result", "to_float32", "full", "arange")


@dataclass
class Verdict:
    """On products that would make one op."""

    products: Sequence[Value]
    reason: str
    region: Region | None = None
    fusion: Fusion | None = None
    saved: float | None = None
    """Microseconds."""
    is_fused: bool = False
    decisions: dict[Node, Decision] = field(default_factory=dict)

    @property
    def gain(self) -> float:
        return self.saved if self.is_fused and self.saved else 0

    @property
    def matmuls(self) -> list[Node]:
        return [node for product in self.products for node in product.matmuls]

    def record(self) -> None:
        """Before the region is contracted."""
        self.decisions = {node: _decision(node, self) for node in self.matmuls if ADDED not in node.meta}

    def withdraw(self, reason: str) -> None:
        self.is_fused = False
        self.decisions = {
            node: dataclasses.replace(x, fused=False, reason=reason) for node, x in self.decisions.items()
        }


def _decision(node: Node, verdict: Verdict) -> Decision:
    loaded = [x for product in verdict.products if product.expression for x in product.computes.nodes("load")]
    # As the user wrote them, if Inductor's padding was undone.
    unpadded = {
        user: x for x in loaded for user in x.users if op_name(user) == "constant_pad_nd" and user not in loaded
    }
    a, b = as_written(node, *(fake(unpadded.get(x, x)) for x in operands_of(node)))
    if is_hidden_matmul(node):
        a, b = (x.to(hidden_type(node)) for x in (a, b.T if is_woq_int8(node) else b))
    if sparse_operands(node):
        a, b = dense_equivalent(node)
    title = " @ ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in (a, b))
    region, count = verdict.region, len(verdict.matmuls)
    work = [f"{count} matmuls"] * (count > 1) + list(dict.fromkeys(_words(region) if region else ()))
    return Decision(
        f"{node.name} ({title})",
        verdict.is_fused,
        verdict.reason,
        verdict.fusion.printed.text if verdict.fusion else "",
        tuple(value.node.name for value in region.body if value.node is not node) if region else (),
        _stops(region) if region else (),
        where_of(node),
        shape_of(a, b),
        tuple(work),
        None if verdict.saved is None else verdict.saved / count,
    )


def _words(region: Region) -> Iterator[str]:
    for value in region.body:
        for part in reversed(list(value.computes.walk())):
            is_work = part.kind in (Kind.POINTWISE, Kind.REDUCTION, Kind.CAT) and part.op not in _SILENT
            is_work |= part.op in ("index", "index_copy")
            if is_work and (not value.is_product or part.find(Kind.PRODUCT) or part.op == "decoded"):
                yield "bias" if _is_bias(part) else _WORDS.get(part.op, part.op)


def _is_bias(part: Expr) -> bool:
    return part.op == "add" and any(x.shape and not same(x.numel, part.numel) for x in part.operands)


def _stops(region: Region) -> tuple[str, ...]:
    stops, body = dict(region.reach.stops), set(region.body)
    for value in region.reach.members:
        if value not in body and not value.is_view and any(operand in body for operand in value.operands):
            stops[value] = "it is cheaper in the loop of Inductor's that follows"
    return tuple(f"{value} ({op_name(value.node) or value.node.op}): {why}" for value, why in stops.items())
