"""Vectors with an element for each row of a product, which the graph may have reshaped and sliced since."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from epifuse.torch._expressions import Unsupported
from epifuse.torch._graph_edits import add_call
from epifuse.torch._nodes import Size, arguments, fake, identity, static
from epifuse.torch._sizes import Sizes

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class Cut:
    """A slice of rows, such as the one that drops each sequence's last token. It equals the scatter that undoes it."""

    key: Hashable
    whole: tuple[Size, ...] = field(compare=False)
    part: tuple[Size, ...] = field(compare=False)
    bounds: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, node: Node, whole: Node, part: Node) -> Cut:
        given, shapes = arguments(node), (tuple(fake(whole).shape[:-1]), tuple(fake(part).shape[:-1]))
        dim, start, step = given["dim"] % fake(whole).dim(), given["start"] or 0, given["step"]
        if dim == len(shapes[0]):
            raise Unsupported("it slices the classes")
        key = dim, identity(start), identity(step), *(tuple(map(identity, shape)) for shape in shapes)
        return cls(key, *shapes, (dim, start, given["end"], step))


Cuts: TypeAlias = tuple[Cut, ...]
"""What lies between the product and a value. Reshapes keep the rows' order, and so do not count."""


class Rows:
    """Adds nodes before `origin`. A vector is a node of the shape [rows, 1], for the product's own rows."""

    def __init__(self, product: Node) -> None:
        self.origin = self._product = product
        self._sizes = Sizes(product.graph)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        def given(x: Any) -> Any:
            is_size = isinstance(x, torch.SymInt)
            return (self._sizes.node_for(x, self.origin) if static(x) is None else static(x)) if is_size else x

        return add_call(self.origin.graph, self.origin, target, *torch.fx.node.map_aggregate(args, given), **kwargs)

    def full(
        self, value: float | Size, shape: Sequence[Size] | None = None, dtype: torch.dtype = torch.float32
    ) -> Node:
        size = [fake(self._product).shape[0], 1] if shape is None else list(shape)
        return self.call(aten.full.default, size, value, dtype=dtype, device=fake(self._product).device)

    def arange(self, length: Size) -> Node:
        details = {"dtype": torch.int64, "device": fake(self._product).device, "requires_grad": False}
        return self.call(prims.iota.default, length, start=0, step=1, **details)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else self.call(prims.convert_element_type.default, x, dtype)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        return self.call(aten.reshape.default, x, list(shape))

    def take_in(self, x: Node, like: Node, cuts: Cuts, dtype: torch.dtype = torch.float32) -> Node:
        """The vector of a tensor that is the same along each row of `like`. Rows that were cut off get 0."""
        if fake(x).device != fake(self._product).device:
            raise Unsupported(f"{x} is on another device")
        x = self.call(aten.expand.default, self.cast(x, dtype), [*fake(like).shape[:-1], 1])
        for cut in reversed(cuts):
            zeros = self.full(0, cut.whole, dtype)
            x = self.call(aten.slice_scatter.default, zeros, self.reshape(x, cut.part), *cut.bounds)
        return self.reshape(x, [-1, 1])

    def give_out(self, vector: Node, like: Node, cuts: Cuts) -> Node:
        """The vector as a replacement for `like`, which has one element for each of the rows that the cuts leave."""
        for cut in cuts:
            vector = self.call(aten.slice.Tensor, self.reshape(vector, cut.whole), *cut.bounds)
        dense = self.call(aten.clone.default, vector, memory_format=torch.contiguous_format)
        return self.cast(self.reshape(dense, fake(like).shape), fake(like).dtype)
