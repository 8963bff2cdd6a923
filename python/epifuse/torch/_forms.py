"""How each ATen op is written in epifuse's language."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from epifuse.torch._nodes import arguments, fake, has_hint, is_tensor, op_name, same, static

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
TYPES = (*FLOATS, *FP8, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
MAX_RANK = 8
RESHAPES = ("view", "reshape", "_unsafe_view")  # the ops that are given their new sizes


class Kind(enum.Enum):
    POINTWISE = enum.auto()  # also constants, which have no operands
    COPY = enum.auto()  # the same numbers in new memory: a clone, or a cast that a program has no need of
    RESHAPE = enum.auto()  # a view of all the elements
    SLICE = enum.auto()  # a view of some
    EXPAND = enum.auto()
    CAT = enum.auto()
    REDUCTION = enum.auto()


VIEWS = (Kind.RESHAPE, Kind.SLICE, Kind.EXPAND)


@dataclass(frozen=True)
class Form:
    """An expression of the language: `template`, filled with nodes, numbers, sizes and lists of these."""

    kind: Kind
    template: str
    arguments: tuple[Any, ...]
    cost: int = 0
    """About how many instructions an element takes."""
    dims: tuple[int, ...] = ()
    """What a reduction or a cat works along, counted from the front."""
    selects: bool = False
    """A reduction that finds an extreme, which later work may compare with the elements."""
    feeds_back: bool = False
    """A reduction whose own expression holds another."""

    @property
    def operands(self) -> list[Node]:
        found: dict[Node, None] = {}
        torch.fx.map_arg(self.arguments, found.setdefault)
        return list(found)


def is_supported(node: object) -> bool:
    """Whether a program can read or write this tensor."""
    if not isinstance(node, Node) or not is_tensor(node):
        return False
    tensor = fake(node)
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg())
    return plain and tensor.dtype in TYPES and tensor.dim() <= MAX_RANK and all(map(has_hint, tensor.shape))


def describe(node: Node) -> Form | None:
    """The node in the language, if the language has it."""
    rule = _RULES.get(op_name(node))
    if rule is None or not is_supported(node):
        return None
    form = rule(node, {} if op_name(node) == "getitem" else arguments(node))
    return form if form and all(map(is_supported, form.operands)) and is_printable(form.arguments) else None


def is_printable(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return all(map(is_printable, argument))
    if isinstance(argument, torch.SymInt):
        return has_hint(argument)
    return isinstance(argument, Node | bool | int | float)


def pointwise(template: str, *values: Any, cost: int = 1) -> Form:
    return Form(Kind.POINTWISE, template, values, cost)


def reduction(name: str, x: Node, dims: Any, keepdim: bool, cost: int = 2) -> Form | None:
    """`dims` is ATen's: one, several, or none for all."""
    rank = fake(x).dim()
    if rank == 0:
        return None
    dims = sorted({dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))})
    template = f"{{0}}.{name}({dims[0] if len(dims) == 1 else dims}{', keepdim=True' if keepdim else ''})"
    return Form(Kind.REDUCTION, template, (x,), cost, tuple(dims), selects=name not in ("sum", "mean"))


def _computed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    """A Python number as a tensor of that type would hold it."""
    if not isinstance(number, bool | int | float):
        return number
    with unset_fake_temporarily():
        exact = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()


Rule = Callable[[Node, dict[str, Any]], Form | None]


def _plain(template: str, cost: int) -> Rule:
    """For an op whose arguments all appear in the template, in order."""

    def rule(node: Node, given: dict[str, Any]) -> Form | None:
        fits = f"{{{len(given) - 1}}}" in template and f"{{{len(given)}}}" not in template
        return pointwise(template, *given.values(), cost=cost) if fits else None

    return rule


def _sum_or_difference(sign: str) -> Rule:
    def rule(node: Node, given: dict[str, Any]) -> Form:
        left, right, *rest = given.values()
        if not rest or (isinstance(rest[0], int | float) and rest[0] == 1):
            return pointwise(f"{{0}} {sign} {{1}}", left, right)
        return pointwise(f"{{0}} {sign} {{1}} * {{2}}", left, right, rest[0])

    return rule


def _scaled_term(sign: str, cost: int) -> Rule:
    """addcmul and addcdiv, which only some releases decompose. Integers would wrap before they were promoted."""

    def rule(node: Node, given: dict[str, Any]) -> Form | None:
        if not all(fake(given[name]).dtype.is_floating_point for name in ("tensor1", "tensor2")):
            return None
        return pointwise(f"{{0}} + {{1}} {sign} {{2}} * {{3}}", *given.values(), cost=cost)

    return rule


def _divide(node: Node, given: dict[str, Any]) -> Form | None:
    left, right, *rest = given.values()
    if rest and rest[0] is not None:
        return pointwise(f'torch.div({{0}}, {{1}}, rounding_mode="{rest[0]}")', left, right, cost=12)
    if not fake(node).dtype.is_floating_point:  # prims.div truncates integers
        return None
    if isinstance(right, int | float) and 1e-30 < abs(right) < 1e30 and isinstance(left, Node):
        return pointwise("{0} * {1}", left, 1 / right)
    return pointwise("{0} / {1}", left, right, cost=6)


def _power(node: Node, given: dict[str, Any]) -> Form:
    base, exponent = given.values()
    if isinstance(exponent, int | float) and exponent in (2, 3) and fake(base).dtype.is_floating_point:
        return pointwise(" * ".join(["{0}"] * int(exponent)), base, cost=int(exponent) - 1)
    return pointwise("torch.pow({0}, {1})", base, exponent, cost=30)


def _compare(sign: str) -> Rule:
    def rule(node: Node, given: dict[str, Any]) -> Form:
        left, right = given.values()
        if isinstance(left, Node) and fake(left).dtype in HALVES:  # PyTorch compares in the tensor's own type
            right = _rounded(right, fake(left).dtype)
        return pointwise(f"{{0}} {sign} {{1}}", left, right)

    return rule


def _logical(template: str) -> Rule:
    def rule(node: Node, given: dict[str, Any]) -> Form:
        holes = [f"{{{i}}}" if fake(x).dtype == torch.bool else f"({{{i}}} != 0)" for i, x in enumerate(given.values())]
        return pointwise(template.format(*holes), *given.values())

    return rule


def _cast(node: Node, given: dict[str, Any]) -> Form:
    x, target = given["a"], fake(node).dtype
    if _computed_as(fake(x).dtype) == _computed_as(target) and target not in FP8:
        return Form(Kind.COPY, "{0}", (x,))
    if target in FP8:
        return pointwise(f"{{0}}.to({target}).float()", x, cost=2)
    return pointwise(f"{{0}}.to({_computed_as(target)})", x)


def _constant(node: Node, number: Any) -> Form:
    tensor = fake(node)
    template = f"torch.full({{0}}, {{1}}, dtype={_computed_as(tensor.dtype)})"
    return pointwise(template, list(tensor.shape), _rounded(number, tensor.dtype), cost=0)


def _iota(node: Node, given: dict[str, Any]) -> Form:
    template = f"(torch.arange({{0}}) * {{1}} + {{2}}).to({fake(node).dtype})"
    if fake(node).dtype == torch.int64 and (static(given["start"]), static(given["step"])) == (0, 1):
        template = "torch.arange({0})"
    return pointwise(template, given["length"], given["step"], given["start"], cost=0)


def _shaped(kind: Kind, method: str) -> Rule:
    def rule(node: Node, given: dict[str, Any]) -> Form | None:
        x = next(iter(given.values()))
        if fake(x).dtype != fake(node).dtype:  # a view of the bits
            return None
        return Form(kind, f"{{0}}.{method}({{1}})", (x, list(fake(node).shape)))

    return rule


def _expand(node: Node, given: dict[str, Any]) -> Form | None:
    # matmul expands its operands even when they have the shape already.
    grows = not same(fake(given["self"]).numel(), fake(node).numel())
    return (_shaped(Kind.EXPAND, "expand") if grows else _shaped(Kind.RESHAPE, "reshape"))(node, given)


def _along(x: Node, dim: int, index: str, *values: Any) -> Form:
    """`x[..., index]`, with the index at `dim`."""
    rank = fake(x).dim()
    before = "..., " if dim % rank == rank - 1 else ":, " * (dim % rank)
    return Form(Kind.SLICE, f"{{0}}[{before}{index}]", (x, *values))


def _slice(node: Node, given: dict[str, Any]) -> Form:
    start, end, step = given["start"], given["end"], given["step"]
    first, last = start is None or static(start) == 0, end is None or (static(end) or 0) >= 2**62
    index = f"{'' if first else '{1}'}:{'' if last else '{2}'}{'' if static(step) == 1 else ':{3}'}"
    return _along(given["self"], given["dim"], index, 0 if first else start, 0 if last else end, step)


def _piece(node: Node, _: dict[str, Any]) -> Form | None:
    """One result of an op that has several."""
    whole, index = node.args
    name = op_name(whole)
    if name not in ("split", "split_with_sizes", "unbind", "var_mean", "prepare_softmax_online"):
        return None
    assert isinstance(whole, Node) and isinstance(index, int)
    given = arguments(whole)
    x, dim = next(iter(given.values())), given.get("dim", ())
    if name == "unbind":
        return _along(x, dim, "{1}", index)
    if name == "var_mean":
        return _variance(x, given) if index == 0 else reduction("mean", x, dim, given.get("keepdim", False))
    if name == "prepare_softmax_online":
        return _sum_of_exponentials(x, dim) if index else reduction("amax", x, dim, True)
    lengths = [piece.shape[dim] for piece in whole.meta["val"]]
    return _along(x, dim, "{1}:{2}", sum(lengths[:index]), sum(lengths[: index + 1]))


def _variance(x: Node, given: dict[str, Any]) -> Form | None:
    mean = reduction("mean", x, given.get("dim"), True)
    if mean is None or "correction" not in given or given["correction"] != 0:
        return None
    template = f"({{0}} - {mean.template}).square().mean({list(mean.dims)}, keepdim={given['keepdim']})"
    return Form(Kind.REDUCTION, template, (x,), 5, mean.dims, feeds_back=True)


def _sum_of_exponentials(x: Node, dim: int) -> Form:
    template = f"torch.exp({{0}} - {{0}}.amax({dim}, keepdim=True)).sum({dim}, keepdim=True)"
    return Form(Kind.REDUCTION, template, (x,), 8, (dim % fake(x).dim(),), selects=True, feeds_back=True)


def _cat(node: Node, given: dict[str, Any]) -> Form:
    dim = given["dim"] % fake(node).dim()
    return Form(Kind.CAT, f"torch.cat({{0}}, {dim})", (list(given["tensors"]),), dims=(dim,))


def _reduce(name: str) -> Rule:
    def rule(node: Node, given: dict[str, Any]) -> Form | None:
        x, *rest = given.values()
        if rest and is_tensor(rest[0]):  # max and min of two tensors
            return None
        # A sum of floats into integers would convert each element first.
        if fake(x).dtype.is_floating_point != fake(node).dtype.is_floating_point:
            return None
        if name == "sum" and fake(node).dtype not in (*FLOATS, torch.int64):
            return None
        return reduction(name, x, given.get("dim", given.get("dims")), given.get("keepdim", False))

    return rule


def _functions(prefix: str, arity: int, cost: int, names: str) -> dict[str, Rule]:
    holes = ", ".join(f"{{{i}}}" for i in range(arity))
    return {name: _plain(f"{prefix}.{name}({holes})", cost) for name in names.split()}


_RULES: dict[str, Rule] = {
    **_functions("torch", 1, 1, "abs neg relu floor ceil round trunc isnan isinf"),
    **_functions("torch", 1, 4, "sign sqrt rsqrt reciprocal exp exp2 log log2"),
    **_functions("torch", 1, 10, "sigmoid tanh erf expm1 log1p"),
    **_functions("torch", 1, 20, "sin cos"),
    **_functions("torch", 2, 1, "maximum minimum"),
    **_functions("torch", 3, 1, "where"),
    "add": _sum_or_difference("+"),
    "sub": _sum_or_difference("-"),
    "mul": _plain("{0} * {1}", 1),
    "fma": _plain("{0} * {1} + {2}", 1),
    "addcmul": _scaled_term("*", 2),
    "addcdiv": _scaled_term("/", 7),
    "div": _divide,
    "true_divide": _divide,
    "remainder": _plain("{0} % {1}", 12),
    "pow": _power,
    "clamp_min": _plain("torch.clamp({0}, min={1})", 1),
    "clamp_max": _plain("torch.clamp({0}, max={1})", 1),
    "eq": _compare("=="),
    "ne": _compare("!="),
    "lt": _compare("<"),
    "le": _compare("<="),
    "gt": _compare(">"),
    "ge": _compare(">="),
    "bitwise_and": _plain("{0} & {1}", 1),
    "bitwise_or": _plain("{0} | {1}", 1),
    "bitwise_xor": _plain("{0} ^ {1}", 1),
    "bitwise_not": _plain("~{0}", 1),
    "logical_and": _logical("{} & {}"),
    "logical_or": _logical("{} | {}"),
    "logical_xor": _logical("{} ^ {}"),
    "logical_not": _logical("~{}"),
    "convert_element_type": _cast,
    "clone": lambda node, given: Form(Kind.COPY, "{0}", (given["self"],)),
    "full": lambda node, given: _constant(node, given["fill_value"]),
    "scalar_tensor": lambda node, given: _constant(node, given["s"]),
    "iota": _iota,
    **dict.fromkeys([*RESHAPES, "squeeze", "unsqueeze", "alias"], _shaped(Kind.RESHAPE, "reshape")),
    "expand": _expand,
    "permute": lambda node, given: Form(Kind.RESHAPE, "{0}.permute({1})", (given["self"], list(given["dims"]))),
    "slice": _slice,
    "select": lambda node, given: _along(given["self"], given["dim"], "{1}", given["index"]),
    "getitem": _piece,
    "cat": _cat,
    **{name: _reduce(name) for name in ("sum", "mean", "amax", "amin")},
    "max": _reduce("amax"),
    "min": _reduce("amin"),
}
DESCRIBED = frozenset(_RULES)
