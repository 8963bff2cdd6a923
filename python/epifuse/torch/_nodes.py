"""Reading FX nodes and their sizes. Nothing here adds a guard, so one graph still serves every size."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._inductor import config
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

Size: TypeAlias = int | torch.SymInt

_GUESSED_SIZE = 4096

SEMI_STRUCTURED_MM = "semi_structured::cusparselt_mm"  # later releases of PyTorch hide their padding in it
TORCHAO_SPARSE_MM = "torchao::rowwise_scaled_linear_sparse_cutlass_f8f8"
_LIBRARY_OPS = (SEMI_STRUCTURED_MM, TORCHAO_SPARSE_MM)

RESHAPES = ("view", "reshape", "_unsafe_view")  # the ops that are given their new sizes
SPLITS = ("split", "split_with_sizes", "unbind")
VIEW_OPS = (*RESHAPES, *SPLITS, "squeeze", "unsqueeze", "alias", "expand", "permute", "slice", "select", "diagonal")
# The ops that Inductor compiles into its own loops, besides those tagged as pointwise.
_LOOPED = {"convert_element_type", "clone", "full", "scalar_tensor", "iota", "inductor_random", "fma", "cat", "rev"}
_LOOPED |= {"sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "var", "var_mean"}
_LOOPED |= {
    "prepare_softmax_online",
    "dropout_mask",
    "gather",
    "index",
    "embedding",
    "constant_pad_nd",
    "slice_scatter",
    "select_scatter",
}


def fake(node: Node) -> torch.Tensor:
    """The shape, type and strides of a node that is a tensor."""
    tensor: torch.Tensor = node.meta["val"]
    return tensor


def dim_order(tensor: torch.Tensor) -> list[int]:
    """From the outermost in memory to the innermost. Dims of length 1 count too, since a `cat` reads their strides."""
    return sorted(range(tensor.dim()), key=lambda dim: (-hint(tensor.stride()[dim]), same(tensor.shape[dim], 1)))


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def op_name(node: object) -> str:
    """The name of a built-in op, or of one of ours, without its overload, such as "addmm"; empty for unknown ops."""
    if not isinstance(node, Node) or node.op != "call_function":
        return ""
    if node.target is operator.getitem:
        return "getitem"
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims", "epifuse"):
        return str(node.target.overloadpacket.__name__)
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.name in _LIBRARY_OPS:
        return str(node.target._schema.name)
    return ""


def original_op(node: Node) -> str:
    """The op that PyTorch decomposed into this node, such as "aten.mm.default". PyTorch 2.11 has copies of the ops."""
    return str(node.meta.get("original_aten", ""))


def reach(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """It, its neighbours, theirs, and so on: the nearest first."""
    seen, order = {start}, [start]
    for node in order:
        yield node
        fresh = [x for x in dict.fromkeys(neighbours(node)) if x not in seen]
        seen.update(fresh)
        order.extend(fresh)


def is_looped(node: Node) -> bool:
    """Whether Inductor would compute it inside a kernel of its own making, and so need not store its operands."""
    if op_name(node) == "getitem":
        return is_looped(node.all_input_nodes[0])
    if not op_name(node) or has_side_effect(node):
        return False
    return op_name(node) in _LOOPED or is_pointwise(node)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def has_side_effect(node: Node) -> bool:
    """Writes, and the ops whose order matters: collectives, and draws from PyTorch's own generator."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "call_function" and is_mutation_op(node)
    draws = config.fallback_random and torch.Tag.nondeterministic_seeded in node.target.tags
    return bool(node.target._schema.is_mutable or "c10d" in node.target.namespace or draws)


def arguments(node: Node) -> dict[str, Any]:
    """A built-in op's arguments by name and in order, with defaults. Nodes that are numbers give their values."""
    assert isinstance(node.target, torch._ops.OpOverload)
    named = {}
    for index, parameter in enumerate(node.target._schema.arguments):
        given = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        named[parameter.name] = torch.fx.map_arg(given, lambda x: x if is_tensor(x) else x.meta.get("val", x))
    return named


def is_along_rows(node: Node) -> bool:
    """Of a reduction, a gather or a scatter: whether its only dim is the last."""
    dims, rank = arguments(node).get("dim"), fake(node.all_input_nodes[0]).dim()
    return rank > 0 and [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or ())] == [rank - 1]


def has_hint(size: Size) -> bool:
    """False for sizes that depend on data."""
    return isinstance(size, int) or size.node.hint is not None


def hint(size: Size) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    if isinstance(size, int) or has_hint(size):
        return size if isinstance(size, int) else int(size.node.hint or 0)
    sizes: Any = size.node.shape_env
    ranges = {symbol: sizes.var_to_range[symbol] for symbol in free_unbacked_symbols(size.node.expr)}
    guesses = {symbol: sympy.Integer(max(x.lower, min(x.upper, _GUESSED_SIZE))) for symbol, x in ranges.items()}
    return int(size.node.expr.xreplace(guesses).xreplace(sizes.backed_var_to_val))


def static(size: Size) -> int | None:
    """The size, if it is the same in every call."""
    return hint(size) if isinstance(size, int) or size.node.expr.is_number else None


def identity(size: Size) -> Hashable:
    """Equal for sizes that are equal in every call."""
    return hint(size) if isinstance(size, int) or size.node.expr.is_number else size.node.expr


def same(left: Size, right: Size) -> bool:
    return bool(statically_known_true(left == right))


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def count(node: Node) -> int:
    """The number of elements, by the hints."""
    return math.prod(map(hint, fake(node).shape))


def stored_bytes(node: Node) -> int:
    """The memory behind a tensor, by the hints. Broadcast dims take none."""
    tensor = fake(node)
    sizes = (hint(size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(stride))
    return math.prod(sizes) * tensor.element_size()
