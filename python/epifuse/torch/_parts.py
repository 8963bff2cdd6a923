"""Finds an A that is a `cat` along K, and is better read from the two tensors that it joins."""

from __future__ import annotations

from epifuse.torch._flow import Value, is_looped
from epifuse.torch._forms import RESHAPES, Kind, describe
from epifuse.torch._matmuls import MATMULS
from epifuse.torch._nodes import arguments, fake, op_name, same, static
from epifuse.torch._region import base_of

_ROW_BYTES = (128, 32)  # the main loop changes parts between two steps, and reads whole sectors fastest


def parts_of_a(product: Value) -> list[Value]:
    """Two values, or none if the cat is needed anyway or costs nothing."""
    cat = _sole_cat(product)
    if cat is None:
        return []
    joined = arguments(cat.node)["tensors"]
    if len(joined) != len(_ROW_BYTES):
        return []
    for node, unit in zip(joined, _ROW_BYTES, strict=True):
        tensor = fake(node)
        width = static(tensor.shape[-1])
        if not width or width * tensor.element_size() % unit:
            return []
        if tensor.dtype != fake(cat.node).dtype or not tensor.is_contiguous():
            return []
    values = {operand.node: operand for operand in cat.operands}
    parts = [values[node] for node in joined]
    return parts if any(map(is_copied_by_cat, parts)) else []


def is_copied_by_cat(part: Value) -> bool:
    """A loop or a matmul can write its result into the cat. An input, or another library's result, lies elsewhere."""
    maker = base_of(part).node
    return not (describe(maker) or is_looped(maker) or op_name(maker) in MATMULS)


def _sole_cat(product: Value) -> Value | None:
    """The cat along K that A is a view of, if nothing else reads either."""
    matmul = product.matmul
    assert matmul
    if fake(matmul.a).dim() != 2 or matmul.a in (matmul.b, *matmul.form.operands):
        return None
    value = product.a
    while len(value.users) == 1 and op_name(value.node) in RESHAPES and value.form:
        value = value.operands[0]
    if len(value.users) > 1 or value.kind is not Kind.CAT or value.epoch != product.epoch:
        return None
    shape = fake(value.node).shape
    is_along_k = value.expression.dims == (len(shape) - 1,) and same(shape[-1], fake(matmul.a).shape[-1])
    return value if is_along_k else None
