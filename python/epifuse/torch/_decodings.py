"""Finds weights that are decoded from narrow codes, and makes the decoding part of the product's B.

Like the other rewrites, this changes only what a region would compute. Each step of a decoding is rounded to its type,
as in eager mode.
"""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from epifuse.torch._casts import cast
from epifuse.torch._expressions import FLOATS, Expr, Kind, Unsupported, apply, cat, expand, matmul, read, reshape
from epifuse.torch._flow import Flow, Value
from epifuse.torch._hidden_matmuls import hidden_operands, hidden_type, is_hidden_matmul, is_woq_int8
from epifuse.torch._import import Call, imported_by, require_supported
from epifuse.torch._nodes import (
    VIEW_OPS,
    arguments,
    count,
    fake,
    hint,
    is_tensor,
    op_name,
    same,
    same_shape,
    static,
    stored_bytes,
)

_MOST_PARTS = 400  # of a decoding as it is printed, in which a value that is read twice counts twice
_DEEPEST = 40
_LARGEST_TABLE = 1024
_MOST_INTERLEAVED = 32
_NARROW = 0.8  # the most that codes and scales take, as a share of the decoded weight


@dataclass(frozen=True)
class Decoding:
    """`value` as a product that decodes its B."""

    value: Value
    expression: Expr
    matmuls: tuple[Node, ...]


def find_decodings(flow: Flow) -> Iterator[list[Decoding]]:
    """For each decoded weight, the products that multiply by it. The caller may redefine them all as they come."""
    for value in flow.values.values():
        with contextlib.suppress(Unsupported):
            if value.users and is_hidden_matmul(value.node):
                yield [Decoding(value, _hidden_product(value, flow), (value.node,))]
            elif (products := _sharing_b(value, flow)) and products[0] is value:
                yield [Decoding(x, _plain_product(x, products, flow), x.matmuls) for x in products]


def decoded_weights(expression: Expr) -> list[Expr]:
    return [part for part in expression.walk() if part.op == "decoded"]


def _weight_of(value: Value, flow: Flow) -> Value | None:
    """What a plain product's B is a view of."""
    if not (value.users and value.is_product and value.term.op in ("matmul", "grouped_mm")):
        return None
    b = value.term.operands[1]
    return flow.values[b.node].base if b.op == "load" and b.dtype in FLOATS else None


def _sharing_b(value: Value, flow: Flow) -> list[Value]:
    """All that read its weight, in order, if they are products with that for their B."""
    weight = _weight_of(value, flow)
    readers = sorted(set(weight.readers()), key=lambda x: x.position) if weight and _is_loop(weight) else []
    return readers if all(_weight_of(x, flow) is weight for x in readers) else []


def _plain_product(value: Value, products: list[Value], flow: Flow) -> Expr:
    others = [
        leaf.node
        for product in products
        for leaf in product.computes.walk()
        if leaf is not product.term.operands[1] and leaf.op in ("read", "load", "label")
    ]
    b = value.term.operands[1]
    return value.computes.with_part(b, _decoded(b.node, b.dtype, _Inliner(flow, products, others)))


def _hidden_product(value: Value, flow: Flow) -> Expr:
    node, dtype, (x, weight) = value.node, hidden_type(value.node), hidden_operands(value.node)
    for tensor in (node, x, weight):
        require_supported(tensor)
    a = cast(read(x, "load"), dtype, fake(x).device)
    inliner = _Inliner(flow, [value], [x])
    if not is_woq_int8(node):
        product = matmul(a, _decoded(weight, dtype, inliner))
        rounded = Expr("to_half", (product,), dtype, product.shape)
        return Expr("copy", (rounded,), fake(node).dtype, product.shape)
    codes, scales = read(weight, "load"), node.kwargs["scales"]
    assert isinstance(scales, Node)
    if len(codes.shape) != 2 or not same(a.shape[-1], codes.shape[1]) or [1, 0] not in node.args:
        raise Unsupported("its weight is no matrix with a row for each feature")
    transposed = Expr("permute", (codes,), codes.dtype, codes.shape[::-1], (1, 0))
    product = matmul(a, Expr("decoded", (transposed,), dtype, transposed.shape))
    # torchao keeps its scales in float32, and their cast would be a kernel of its own.
    scaled = Expr("to_half", (product,), dtype, product.shape) * inliner.expression_of(scales)
    if not same_shape(scaled.shape, fake(node).shape):
        raise Unsupported("its rows are reshaped")
    return scaled.typed(dtype)


def _decoded(b: Node, dtype: torch.dtype, inliner: _Inliner) -> Expr:
    """Raises Unsupported unless B is computed from much less memory than it would take, and for products alone."""
    expression = inliner.expression_of(b)
    has_codes = any(fake(node).dtype not in (*FLOATS, torch.bool) for node in expression.nodes())
    if not has_codes or sum(map(stored_bytes, expression.nodes())) > _NARROW * count(b) * dtype.itemsize:
        raise Unsupported("it is not decoded from narrow codes")
    return Expr("decoded", (expression,), dtype, expression.shape)


class _Inliner:
    """Writes a value out in terms of what is in memory."""

    def __init__(self, flow: Flow, products: list[Value], others: Collection[Node]) -> None:
        """`others` are the products' operands beside B."""
        self._flow, self._epochs, self._parts = flow, {product.epoch for product in products}, 0
        self._private = _read_only_by(products, others)

    def expression_of(self, node: Node, depth: int = 0) -> Expr:
        value = self._flow.values[node]
        definition = self._definition(value)
        if definition is None:
            require_supported(node)
            return read(node, "load")
        if depth > _DEEPEST:
            raise Unsupported("its decoding is too long")
        return self._inlined(definition, depth + 1)

    def _inlined(self, part: Expr, depth: int) -> Expr:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Unsupported("its decoding is too long")
        if part.op == "read":
            return self.expression_of(part.node, depth)
        return dataclasses.replace(part, operands=tuple(self._inlined(x, depth) for x in part.operands))

    def _definition(self, value: Value) -> Expr | None:
        node = value.node
        if self._epochs != {value.epoch} or not is_tensor(node):
            return None
        definition = value.expression if value.kind not in (Kind.PRODUCT, Kind.REDUCTION) else None
        if reader := _READERS.get(op_name(node)):
            with contextlib.suppress(Unsupported):
                definition = imported_by(reader, node)
        if definition is None or definition.nodes("load", "label"):
            return None
        if any(fake(x).device != fake(node).device for x in definition.nodes()):
            return None
        # Work that Inductor does too would have two sets of bits.
        is_free = value.is_view or (definition.is_exact and not (value.looped and value.is_in_memory))
        return definition if value in self._private or is_free else None


def _is_loop(value: Value) -> bool:
    return value.looped or op_name(value.node) in _READERS


def _read_only_by(products: list[Value], others: Collection[Node]) -> set[Value]:
    """The products, and the nearest of the values that only their B needs."""
    private = set(products)
    waiting = [(-operand.position, id(operand), operand) for product in products for operand in product.operands]
    heapq.heapify(waiting)
    while waiting and len(private) < _MOST_PARTS:  # from the last, so that a value's users are settled before it
        *_, value = heapq.heappop(waiting)
        if _is_loop(value) and value not in private and value.node not in others and private.issuperset(value.users):
            private.add(value)
            for operand in value.operands:
                heapq.heappush(waiting, (-operand.position, id(operand), operand))
    return private


# Readers of the ops that only decodings need.


def _look_up(call: Call) -> Expr:
    """An entry may be several weights, such as the two of a byte."""
    table = call.first
    given = call.named["index" if call.name == "gather" else "indices"]
    indices, *others = given if isinstance(given, list | tuple) else [given]
    is_by_rows = not others and len(table.shape) in ((1,) if call.name == "gather" else (1, 2))
    if not is_by_rows or hint(table.numel) > _LARGEST_TABLE or fake(indices).dtype not in (torch.int32, torch.int64):
        raise Unsupported("it is no look-up in a small table")
    positions = call.tensor(indices)
    if call.name != "index":  # the others take no negative index, so one is made too large
        positions = apply("where", apply("lt", positions, 0), _LARGEST_TABLE, positions)
    return Expr("index", (table, positions), table.dtype, (*positions.shape, *table.shape[1:]))


def _ldexp(call: Call) -> Expr:
    """In two steps, since the power of two may be beyond float32's normal numbers where the result is not.

    MX formats define their scale as that one float, and a second step would slow their main loop.
    """

    def normal(exponent: Expr) -> Expr:
        return apply("minimum", apply("maximum", exponent, -126), 127)

    x, exponent = call.promoted(call.values[0])[0], call.unrounded(call.values[1])
    if _is_mx_exponent(call.values[1]):
        return x * apply("exp2", exponent)
    nearly = (x * apply("exp2", normal(exponent))).typed(call.result.dtype)
    return nearly * apply("exp2", normal(exponent - normal(exponent)))


def _is_mx_exponent(node: Node) -> bool:
    """Whether it is a byte less 127."""

    def source(x: Node) -> Node:
        return source(x.all_input_nodes[0]) if op_name(x) in (*VIEW_OPS, "convert_element_type") else x

    biased = source(node)
    is_unbiased = op_name(biased) == "sub" and biased.args[1:] == (127,) and not biased.kwargs
    return is_unbiased and fake(source(biased.all_input_nodes[0])).dtype == torch.uint8


def _bits(call: Call) -> Expr:
    """Signed integers as unsigned ones, or the other way round."""
    x, dtype = call.first, call.result.dtype
    if {x.dtype, dtype} != {torch.int8, torch.uint8}:
        raise Unsupported("it views the bits as another type")
    return cast(x, dtype, call.result.device)


def _interleaved(call: Call) -> Expr:
    """A buffer that is filled piece by piece, as by `out[:, 0::2] = low` or `out[..., 1] = high`."""
    shape, dim = list(call.result.shape), call.named["dim"] % call.result.dim()
    is_strided = call.name == "slice_scatter"
    period = static(call.named["step"] if is_strided else shape[dim]) or 0
    if not 1 < period <= _MOST_INTERLEAVED:
        raise Unsupported("it interleaves nothing")
    piece_shape = [*shape[:dim], *([shape[dim] // period] if is_strided else []), 1, *shape[dim + 1 :]]
    pieces: dict[int, Expr] = {}
    node = call.whole
    while len(pieces) < period:
        given = arguments(node) if op_name(node) == call.name else {}
        if not given or given["dim"] % len(shape) != dim or (is_strided and static(given["step"]) != period):
            raise Unsupported("it does not fill its buffer")
        at, piece = static((given["start"] or 0) if is_strided else given["index"]), call.convert(given["src"])
        if at is None or not 0 <= at < period or not same(piece.numel * period, call.result.numel()):
            raise Unsupported("it does not fill its buffer")
        pieces.setdefault(at, reshape(piece, piece_shape))
        node = given["self"]
    return reshape(cat([pieces[at] for at in range(period)], dim + is_strided), shape)


_READERS = {
    **dict.fromkeys(("index", "embedding", "gather"), _look_up),
    "ldexp": _ldexp,
    "view": _bits,
    "lift_fresh_copy": lambda call: call.first,
    "copy": lambda call: expand(call.convert(call.named["src"]), call.result.shape),
    **dict.fromkeys(("slice_scatter", "select_scatter"), _interleaved),
}
