"""Rewrites that change what a product multiplies. Like the others, they change only what a region would compute."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from epifuse.torch._expressions import Expr, Kind, cat, matmul, read, reshape, transposed
from epifuse.torch._flow import Flow, Value
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import arguments, fake, hint, is_looped, op_name, same, static

_ALIGNMENT = 16  # bytes; rows that are not a multiple would be repacked


def undo_padding(flow: Flow) -> None:
    """`(a @ pad(b))[:, :n]` becomes `a @ b`, and likewise for rows. Only cuBLAS needs Inductor's padded copies.

    A padded K stays: it aligns rows.
    """
    for value in flow.values.values():
        product = value.operands[0] if value.expression and value.computes.op == "slice" else None
        if product is None or not product.is_product or len(product.users) > 1 or product.epoch != value.epoch:
            continue
        dim, start, _, step = value.computes.parameters
        dim -= len(value.computes.shape)
        if product.term.op == "matmul" and dim >= -2 and static(start or 0) == 0 and static(step) == 1:
            padded = product.term.operands[dim].node
            source = _before_padding(padded, dim) if flow.values[padded].epoch == value.epoch else None
            if source is not None and same(fake(source).shape[dim], value.computes.shape[dim]):
                flow.redefine(value, _cut(product.computes, dim, read(source, "load")), product.matmuls)


def undo_sparse_padding(flow: Flow) -> None:
    """The same for the rows that a semi-structured tensor pads for cuSPARSELt, whose result may be transposed."""
    for value in flow.values.values():
        product = value.operands[0] if value.expression and value.computes.op == "slice" else None
        is_turned = product and product.kind is Kind.RESHAPE and product.computes.parameters == (1, 0)
        if product and is_turned and len(product.users) == 1:
            product = product.operands[0]
        if product is None or not product.is_product or len(product.users) > 1 or product.term.op != "sparse_mm":
            continue
        is_transposed, x = product.computes.op == "permute", product.term.operands[0]
        rows_dim = int(is_transposed != bool(is_turned))
        dim, start, _, step = value.computes.parameters
        if x.op != "load" or len(x.shape) != 2 or dim != rows_dim or static(start or 0) != 0 or static(step) != 1:
            continue
        source = _before_padding(x.node, -2) if flow.values[x.node].epoch == value.epoch else None
        if source is not None and same(fake(source).shape[0], value.computes.shape[dim]):
            cut = _cut(product.computes.operands[0] if is_transposed else product.computes, -2, read(source, "load"))
            flow.redefine(value, (transposed(cut) if rows_dim else cut).typed(value.computes.dtype), product.matmuls)


def _before_padding(node: Node, dim: int) -> Node | None:
    """The operand, if the node only pads the end of that dim of it."""
    if op_name(node) != "constant_pad_nd":
        return None
    given = arguments(node)
    others = (static(amount) for index, amount in enumerate(given["pad"]) if index != -2 * dim - 1)
    source: Node = given["self"]
    is_longer = hint(fake(node).shape[dim]) >= hint(fake(source).shape[dim])
    return source if all(amount == 0 for amount in others) and is_longer else None


def _cut(expression: Expr, dim: int, operand: Expr) -> Expr:
    """The start of a product's dim, as far as `operand` reaches. A bias or a scale was padded too, and is cut back."""
    if len(expression.shape) < -dim or same(expression.shape[dim], 1):
        return expression
    shape = list(expression.shape)
    shape[dim] = operand.shape[dim]
    if expression.op == "matmul":
        a, b = (operand, expression.operands[1]) if dim == -2 else (expression.operands[0], operand)
        return matmul(a, b).typed(expression.dtype)
    if expression.op == "sparse_mm":
        return dataclasses.replace(expression, operands=(operand, *expression.operands[1:]), shape=tuple(shape))
    if not expression.find(Kind.PRODUCT):
        return Expr("slice", (expression,), expression.dtype, tuple(shape), (len(shape) + dim, None, shape[dim], 1))
    operands = tuple(_cut(part, dim, operand) for part in expression.operands)
    return dataclasses.replace(expression, operands=operands, shape=tuple(shape))


def read_cats_in_parts(flow: Flow) -> None:
    """An A that is a `cat` along K is read from its parts, if the cat would copy one and nothing else reads it."""
    for product in flow.products():
        term = product.term
        if term.op == "sparse_mm":
            continue
        joined = _sole_cat(flow.values[term.operands[0].node], product)
        parts = joined.computes.operands if joined and term.op == "matmul" and len(term.shape) == 2 else ()
        if all(map(_is_read_in_place, parts)) and any(is_copied_by_cat(flow.values[part.node]) for part in parts):
            a = cat([reshape(read(part.node, "load"), [term.shape[0], part.shape[-1]]) for part in parts], 1)
            flow.redefine(product, product.computes.with_part(term, matmul(a, term.operands[1])), product.matmuls)


def is_copied_by_cat(part: Value) -> bool:
    """A loop or a matmul can write its result into the cat. An input, or another library's result, lies elsewhere."""
    return not (is_looped(part.base.node) or op_name(part.base.node) in MATMULS)


def _sole_cat(a: Value, product: Value) -> Value | None:
    """The cat along K that A is a view of, if nothing else reads either."""
    k = fake(a.node).shape[-1]
    is_only_a = sum(leaf.parameters[0] is a.node for leaf in product.computes.find(Kind.LEAF)) == 1
    while len(a.users) == 1 and a.expression and a.computes.op == "reshape":
        a = a.operands[0]
    if not is_only_a or len(a.users) > 1 or a.kind is not Kind.CAT or a.epoch != product.epoch:
        return None
    return a if a.computes.parameters == (len(a.computes.shape) - 1,) and same(a.computes.shape[-1], k) else None


def _is_read_in_place(part: Expr) -> bool:
    width = static(part.shape[-1])
    is_aligned = width is not None and width > 0 and width * part.dtype.itemsize % _ALIGNMENT == 0
    return part.op == "read" and is_aligned and fake(part.node).is_contiguous()
