"""Rewrites a linear layer with cross-entropy, on the joint graph, so that neither pass sweeps over the logits.

It follows the product to all its readers. `_loss_terms` reads what they are given, and the ops of `_loss_ops` take the
place of the three matmuls. A reader that fits none of this leaves the whole head as it is.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch.fx import Graph, Node

from epifuse import Error
from epifuse.torch._aliases import backward_nodes, has_backward_pass
from epifuse.torch._expressions import HALVES, Expr, Kind, Unsupported, read
from epifuse.torch._fusion import layout_of
from epifuse.torch._graph_edits import add_traced, remove_dead_work, replace
from epifuse.torch._import import import_node
from epifuse.torch._loss_float16 import REFIT, normalised, others_share, unit_bounds
from epifuse.torch._loss_masks import Packing, find_packing, has_no_poles
from epifuse.torch._loss_ops import (
    EXPONENTIALS,
    GRADIENT_PRODUCT,
    Exponentials,
    GradientProduct,
    Logits,
    launcher_of,
    spec_of,
)
from epifuse.torch._loss_rows import Cut, Cuts, Rows
from epifuse.torch._loss_terms import CAST, MOVES, Algebra, Basis, Term, Terms, source_of
from epifuse.torch._matmuls import import_matmul, operands_of
from epifuse.torch._nodes import (
    arguments,
    count,
    fake,
    has_hint,
    hint,
    is_along_rows,
    is_pointwise,
    is_tensor,
    op_name,
    reach,
    same,
    same_shape,
)
from epifuse.torch._op import first_line, log
from epifuse.torch._printer import Printer
from epifuse.torch._saving import lasting
from epifuse.torch._settings import Settings
from epifuse.torch._sizes import read_sizes_from_inputs
from epifuse.torch._target import has_fast_kernels, target_of

aten = torch.ops.aten

# Below these, the passes that go take about as long as the launches that come.
_FEWEST_LOGITS = {torch.bfloat16: 2**25, torch.float16: 3 * 2**26}
_CLASSES_PER_FEATURE = 12  # with fewer, float16's passes over the input take as long as those over the logits
_FEWEST_RESULTS = 3 * 2**22  # about three waves of tiles
_LONGEST_CHAIN = 32


def rewrite_loss_heads(graph: Graph, settings: Settings) -> None:
    if not has_backward_pass(graph) or config.emulate_precision_casts or settings.backend == "cutlass":
        return
    for maximum in list(graph.find_nodes(op="call_function", target=aten.amax.default)):
        product = _product_behind(maximum) if maximum.users else None
        if product and _is_worth_it(product, settings):
            read_sizes_from_inputs(graph)
            try:
                replace(graph, _Head(product, maximum, settings).replacements())
            except Unsupported as reason:
                log.info("%s keeps its logits for the backward pass: %s", product, reason)
                remove_dead_work(graph)


def _product_behind(maximum: Node) -> Node | None:
    node = maximum.all_input_nodes[0]
    for _ in range(_LONGEST_CHAIN if is_along_rows(maximum) else 0):
        if op_name(node) in ("mm", "addmm"):
            return node
        if not _keeps_rows(node) or not (operands := list(filter(is_tensor, node.all_input_nodes))):
            break
        node = max(operands, key=count)
    return None


def _keeps_rows(node: Node) -> bool:
    return is_tensor(node) and (is_pointwise(node) or op_name(node) in (*MOVES, CAST, "slice", "slice_scatter"))


def is_large_head(logits: Tensor, settings: Settings) -> bool:
    if logits.dtype not in _FEWEST_LOGITS or not has_fast_kernels(logits.device, settings):
        return False
    return math.prod(map(hint, logits.shape)) >= (1 if settings.force else _FEWEST_LOGITS[logits.dtype])


def _is_worth_it(product: Node, settings: Settings) -> bool:
    """A checkpoint would not keep the exponentials, and the backward pass cannot name a size that depends on data."""
    features, classes = map(hint, fake(operands_of(product)[1]).shape)
    if fake(product).dtype == torch.float16 and classes < _CLASSES_PER_FEATURE * features and not settings.force:
        return False
    has_sizes = all(has_hint(size) for operand in operands_of(product) for size in fake(operand).shape)
    return "recompute" not in product.meta and has_sizes and is_large_head(fake(product), settings)


@dataclass(frozen=True)
class _Multiplication:
    """Of the logits' gradient by `other`. Its sum over the rows is one too, by ones."""

    node: Node
    terms: Terms
    other: Node
    is_left: bool
    is_transposed: bool

    @property
    def sums_over_rows(self) -> bool:
        return self.is_left == self.is_transposed


@dataclass(frozen=True)
class _Stored:
    """What the forward op leaves for the backward pass. `unit` and `greatest` are in the matrix's order of rows."""

    powers: Node
    unit: Node
    greatest: Node
    largest: Node | None
    """Of each row's elements but the label's, in units, if the op gives it."""
    logits: Logits
    tensors: list[Node]


class _Head:
    def __init__(self, product: Node, maximum: Node, settings: Settings) -> None:
        self._product, self._settings, self._width = product, settings, fake(product).shape[-1]
        self._dtype, self._is_float16 = fake(product).dtype, fake(product).dtype == torch.float16
        self._backward = backward_nodes(product.graph)
        self._forward = set(product.graph.nodes) - self._backward - {product.graph.output_node()}
        self._late = {*reach(product, lambda node: node.users), *self._backward}
        self._packing: Packing | None = None
        self._sums_over_rows: list[Node] = []
        self._cuts: dict[Node, Cuts] = {product: ()}
        """Of each full-size value that depends on the product."""
        self._chain: dict[Node, Cuts] = {product: ()}
        self._readers: list[tuple[Node, Node]] = []
        for node in product.graph.nodes:
            self._follow(node)
        if maximum.all_input_nodes[0] not in self._chain:
            raise Unsupported("its logits are no elementwise function of it")
        self._logits = source_of(maximum.all_input_nodes[0])
        self._rows = Rows(product)
        self._algebra = Algebra(self._rows, self._chain, self._logits, self._late)
        self._multiplications: list[_Multiplication] = []
        self._kept: dict[Node, bool] = {}
        """The members of the chain that must be stored, and whether the user gets them."""

    def replacements(self) -> dict[Node, Node]:
        for reader, operand in self._readers:
            self._rows.origin = reader if reader.op != "output" else self._product
            self._take(reader, operand)
        if not all(self._kept.values()):  # then Inductor needs one full-size tensor where we would need two
            raise Unsupported("something else reads its logits")
        forms = {_form(multiplication.terms) for multiplication in self._multiplications}
        if len(forms) != 1:
            raise Unsupported("its gradients are not products of one matrix")
        if self._is_float16 and len({multiplication.terms for multiplication in self._multiplications}) != 1:
            raise Unsupported("its gradients differ, and float16 has the range for only one")
        # Each label's element of a gradient may need statistics of its own, so the op is made after those are known.
        at_labels = {}
        for multiplication in self._multiplications:
            self._rows.origin, terms = multiplication.node, multiplication.terms
            at_labels[terms] = self._algebra.at_labels(tuple(term for term in terms if term.basis is not Basis.ONE))
        self._rows.origin = self._product
        # A grouped product can leave out rows, or a part of K, but no columns.
        can_skip = not self._kept and all(x.is_left or x.sums_over_rows for x in self._multiplications)
        if can_skip and has_no_poles(list(self._chain)):
            gradients = [term for multiplication in self._multiplications for term in multiplication.terms]
            statistics = self._algebra.replacements
            self._packing = find_packing(
                self._rows, operands_of(self._product)[0], statistics, gradients, self._cuts, self._late, self._forward
            )
        assert self._algebra.labels
        self._labels = self._packed(self._algebra.labels)
        replacements, stored = self._exponentials(forms.pop())
        scaled: dict[Terms, tuple[Node, Node]] = {}
        for multiplication in sorted(self._multiplications, key=lambda x: not x.sums_over_rows):
            self._rows.origin, terms = multiplication.node, multiplication.terms
            if terms not in scaled:
                scaled[terms] = self._label_and_scale(terms, at_labels[terms], stored)
            replacements[multiplication.node] = self._multiply(multiplication, *scaled[terms], stored.powers)
        return replacements | self._algebra.replacements

    def _lasting(self, x: Node) -> Node:
        """In float16 the backward pass computes some logits again."""
        return lasting(x, self._product, self._backward) if self._is_float16 else x

    def _packed(self, x: Node, dim: int = 0) -> Node:
        return self._rows.call(aten.index.Tensor, x, [*[None] * dim, self._packing.order]) if self._packing else x

    def _unpacked(self, x: Node) -> Node:
        return self._rows.call(aten.index.Tensor, x, [self._packing.places]) if self._packing else x

    def _follow(self, node: Node) -> None:
        operands = [x for x in node.all_input_nodes if x in self._cuts]
        if not operands:
            return
        is_spread = is_pointwise(node) and not all(same(fake(x).numel(), fake(node).numel()) for x in operands)
        if is_spread or not (_keeps_rows(node) and fake(node).dim() > 0 and same(fake(node).shape[-1], self._width)):
            self._readers += [(node, operand) for operand in operands]
            return
        first, cuts = operands[0], self._cuts[operands[0]]
        if op_name(node) == "slice_scatter" and not same_shape(fake(first).shape, fake(node).shape):
            cuts = cuts[:-1]
        elif op_name(node) == "slice" and not same_shape(fake(first).shape, fake(node).shape):
            cuts = (*cuts, Cut.of(node, first, node))
        self._cuts[node] = cuts
        others = [x for x in node.all_input_nodes if x not in self._cuts and is_tensor(x)]
        is_of_chain = all(self._chain.get(x) == self._cuts[first] for x in operands) and all(map(self._is_side, others))
        if is_of_chain and op_name(node) != "slice_scatter":
            self._chain[node] = cuts

    def _is_side(self, x: Node) -> bool:
        """Whether it is one number or one for each class, which the product's op can read."""
        is_vector = fake(x).dim() > 0 and same(fake(x).shape[-1], self._width) and same(fake(x).numel(), self._width)
        is_near = fake(x).device == fake(self._product).device
        return x not in self._late and is_near and (is_vector or same(fake(x).numel(), 1))

    def _take(self, reader: Node, operand: Node) -> None:
        name, cuts = op_name(reader), self._cuts[operand]
        if name in ("amax", "sum", "mean", "gather") and reader.args[0] is operand and is_along_rows(reader):
            self._algebra.reduce(reader, cuts)
        elif operand in self._chain:
            while op_name(operand) in (*MOVES, "slice"):
                operand = operand.all_input_nodes[0]
            if self._chain[operand] or not fake(operand).is_contiguous():
                raise Unsupported("a part of its logits is returned")
            self._kept[operand] = self._kept.get(operand, False) or reader.op == "output"
        elif cuts:
            raise Unsupported(f"{reader} reads a full-size value")
        elif name == "sum" and _is_over_rows(reader):
            ones = self._rows.full(1, dtype=self._dtype)
            self._multiplications.append(_Multiplication(reader, self._algebra.terms_of(operand, ()), ones, True, True))
        else:
            is_transposed = name == "permute" and list(arguments(reader)["dims"]) == [1, 0]
            for matmul in list(reader.users) if is_transposed else [reader]:
                self._take_matmul(matmul, reader if is_transposed else operand, operand)

    def _take_matmul(self, matmul: Node, factor: Node, gradient: Node) -> None:
        others = [x for x in matmul.all_input_nodes if x is not factor]
        if matmul.target is not aten.mm.default or not others or fake(matmul).dtype != self._dtype:
            raise Unsupported(f"{matmul} reads a full-size value")
        terms, is_left = self._algebra.terms_of(gradient, ()), matmul.args[0] is factor
        self._multiplications.append(_Multiplication(matmul, terms, others[0], is_left, factor is not gradient))

    def _exponentials(self, form: Term) -> tuple[dict[Node, Node], _Stored]:
        """First, the replacements for the statistics and the kept values."""
        algebra, printer = self._algebra, Printer({})
        a, b = operands = list(map(self._lasting, operands_of(self._product)))
        if self._packing or self._is_float16:
            ends = self._packing.ends if self._packing else self._rows.full(fake(a).shape[0], [1], torch.int32)
            operands = [self._packed(a), self._rows.call(aten.unsqueeze.default, b, 0), ends]
        self._print_chain(printer, operands, [self._logits, *form.slopes, *algebra.picks, *self._kept])

        def name(node: Node) -> str:
            return printer.name_of(read(node))

        def vector(columns: tuple[Node, ...]) -> list[str]:
            if not all(map(self._is_side, columns)):
                raise Unsupported("a weight of the classes depends on the logits or on a gradient")
            return [f"{name(column)}.float()" for column in columns]

        logits = name(self._logits)
        results = [f'torch.where(is_label, {name(x)}.float(), float("-inf")).amax(1, True)' for x in algebra.picks]
        results += [f"({' * '.join([logits, *vector(columns)])}).sum(1, True)" for columns in algebra.sums]
        factors = [*map(name, form.slopes), *vector(form.columns)]
        if has_largest := self._is_float16 and bool(factors):  # which may be of any size
            results.append("torch.where(is_label, 0.0, stored.abs()).amax(1, True) / unit")
        results += map(name, self._kept)
        leaves = [leaf.node for leaf in printer.tensors]
        sides = leaves[len(operands) :]
        if printer.sizes or leaves != [*operands, *sides] or not all(map(self._is_side, sides)):
            raise Unsupported("its logits need more than numbers and vectors of columns")
        parameters = [f"in{index}" for index in range(len(printer.tensors))]
        is_vector = [False] * len(operands) + [not same(fake(side).numel(), 1) for side in sides]
        vectors = list(itertools.compress(parameters, is_vector))
        texts = Logits(parameters, vectors, printer.statements, logits, factors, self._is_float16)
        spec = Exponentials(
            texts.guess,
            texts.program(results),
            self._settings.program_options(),
            [False, True, *is_vector[2:]],
            len(algebra.picks) + len(algebra.sums) + has_largest,
            [str(fake(node).dtype).removeprefix("torch.") for node in self._kept],
        )
        tensors = [*operands, *(self._rows.reshape(self._lasting(side), [-1]) for side in sides)]
        op = self._rows.call(EXPONENTIALS, str(spec), tensors, self._labels)
        self._compile(spec, op)
        unit, powers, *rest = (self._rows.call(operator.getitem, op, i) for i in range(len(op.meta["val"])))
        stand_ins = [algebra.greatest, algebra.total, *algebra.picks.values(), *algebra.sums.values()]
        largest = self._unpacked(rest.pop(len(stand_ins))) if has_largest else None
        kept = zip(self._kept, rest[len(stand_ins) :], strict=True)
        replacements = {node: self._rows.reshape(stored, fake(node).shape) for node, stored in kept}
        replacements |= {node: self._unpacked(vector) for node, vector in zip(stand_ins, rest, strict=False)}
        return replacements, _Stored(powers, unit, rest[0], largest, texts, [a, *tensors[1:]])

    def _print_chain(self, printer: Printer, operands: list[Node], roots: list[Node]) -> None:
        """On the product's own rows. The logits stay float32, unless the user gets some of them or what they come from.

        A float16 product is rounded too, so that it overflows where PyTorch's does.
        """
        needed, are_seen = set(roots), bool(self._kept) or any(map(self._picks_a_logit, self._algebra.replacements))
        for member in reversed(self._chain):
            if member in needed:
                needed.update(member.all_input_nodes)
        for member in (x for x in self._chain if x in needed):
            if member is self._product:
                expression = import_matmul(member)
                if len(operands) == 3:
                    (matmul,), loads = expression.find(Kind.PRODUCT), tuple(read(x, "load") for x in operands)
                    expression = expression.with_part(matmul, Expr("grouped_mm", loads, matmul.dtype, matmul.shape))
            elif op_name(member) in (*MOVES, "slice"):
                source = read(member.all_input_nodes[0])
                expression = Expr("copy", (source,), fake(member).dtype, source.shape)
            elif (expression := import_node(member)).kind not in (Kind.POINTWISE, Kind.COPY):
                raise Unsupported(f"{member} is not elementwise")
            is_inexact = fake(member).dtype in HALVES and not expression.is_exact and expression.op != "to_half"
            is_seen = are_seen or (self._is_float16 and member is self._product)
            printer.define(member, expression, is_rounded=is_seen and is_inexact)

    def _picks_a_logit(self, statistic: Node) -> bool:
        """The user may round it, which in PyTorch changes nothing. It must not then exceed its row's logsumexp."""
        is_pick = op_name(statistic) == "gather" or (op_name(statistic) == "amax" and fake(statistic).dtype in HALVES)
        return is_pick and statistic.all_input_nodes[0] in self._chain

    def _compile(self, spec: Exponentials, op: Node) -> None:
        """Into the kernel cache. If that fails, the head can still stay with Inductor."""
        target = target_of(fake(self._product).device, self._settings.arch)
        given: Any = torch.fx.map_arg(op.args[1:], fake)
        results: Any = op.meta["val"]
        results = [results[0], results[1].as_strided(fake(self._product).shape, results[1].stride()), *results[2:]]
        flag = results[0].new_empty((), dtype=torch.bool)
        layouts = functools.partial(map, functools.partial(layout_of, device=target.device))
        call = (
            tuple(layouts([*given[0], given[1], results[0], flag])),
            {"out": tuple(layouts([flag, results[0], *results]))},
        )
        try:
            program = launcher_of(spec.program, spec.options).fused._program
            program.outputs(*call)
            if target.is_gpu and not self._settings.arch:
                program.compiler_logs(*call, target.arch)
        except Error as error:
            raise Unsupported(f"the compiler refuses it: {first_line(error)}") from None

    def _fills_the_gpu(self, matmul: Node) -> bool:
        """Otherwise it is better off with all its rows, since a grouped product cannot split its long K."""
        return count(matmul) >= _FEWEST_RESULTS or not target_of(fake(matmul).device, self._settings.arch).is_gpu

    def _label_and_scale(self, terms: Terms, at_labels: Node, stored: _Stored) -> tuple[Node, Node]:
        """Each label's element of the stored matrix, and each row's scale."""
        rows, algebra, unit = self._rows, self._algebra, stored.unit
        traced = functools.partial(add_traced, rows.origin.graph, rows.origin)
        share = traced(_some_share, algebra.vector(next(x for x in terms if x.basis is Basis.EXP)), at_labels)
        if self._is_float16:
            largest = stored.largest or traced(
                others_share, algebra.total, algebra.picks[self._logits], algebra.greatest
            )
            classes = rows.full(self._width, [])
            *bounds, overflows = traced(unit_bounds, share, at_labels, largest, classes)
            spec = spec_of(stored.logits.refit, self._settings.program_options())
            sources = self._packing.order if self._packing else rows.arange(fake(unit).shape[0])
            bounds = list(map(self._packed, bounds))
            unit = rows.call(REFIT, spec, stored.tensors, sources, stored.greatest, stored.powers, bounds)
        label, scale = traced(functools.partial(_rounded_label, self._dtype), share, at_labels, self._unpacked(unit))
        if self._is_float16:  # a loss scaler must see what it would in PyTorch
            label = traced(lambda x, overflows: torch.where(overflows, x * torch.inf, x), label, overflows)
        return label, scale

    def _multiply(self, multiplication: _Multiplication, stored: Node, scale: Node, powers: Node) -> Node:
        algebra, node, other = self._algebra, multiplication.node, multiplication.other
        is_left, is_transposed = multiplication.is_left, multiplication.is_transposed
        named = {}
        if self._packing and (multiplication.sums_over_rows or self._fills_the_gpu(node)):
            named["ends"] = self._packing.ends
        if uniform := next((term for term in multiplication.terms if term.basis is Basis.ONE), None):
            factors = [algebra.vector(uniform), algebra.column(uniform.columns)][:: -1 if is_transposed else 1]
            column, row = add_traced(node.graph, node, functools.partial(_factors_of_addend, is_left), other, *factors)
            named |= {"column": column if multiplication.sums_over_rows else self._packed(column), "row": row}
        scale = scale if is_left else self._rows.reshape(scale, [1, -1])
        if multiplication.sums_over_rows:
            dim = 0 if is_left else 1
            if self._is_float16:
                other, named["scale"] = add_traced(node.graph, node, functools.partial(normalised, dim), other, scale)
            else:
                other = self._rows.cast(self._rows.call(aten.mul.Tensor, other, scale), self._dtype)
            other = self._packed(other, dim)
        else:
            named["scale"] = self._packed(scale)
        dtype, options = str(fake(node).dtype).removeprefix("torch."), self._settings.program_options()
        spec = GradientProduct(is_left, is_transposed, list(named), dtype, options, node.name)
        tensors = [other, *named.values()]
        # The weight's gradient goes first, so that its scaled operand is gone before the input's gradient is made.
        after = list(self._sums_over_rows) if node in self._backward and not multiplication.sums_over_rows else []
        result = self._rows.call(
            GRADIENT_PRODUCT, str(spec), powers, self._width, self._labels, self._packed(stored), tensors, after
        )
        if not multiplication.sums_over_rows:
            result = self._unpacked(result)
        elif multiplication.other not in self._late:
            self._sums_over_rows.append(result)
        return result if op_name(node) == "mm" else self._rows.reshape(result, fake(node).shape)


def _is_over_rows(total: Node) -> bool:
    rank, dims = fake(total.all_input_nodes[0]).dim(), arguments(total).get("dim") or ()
    return sorted(dim % rank for dim in dims) == list(range(rank - 1)) and rank > 1


def _form(terms: Terms) -> Term:
    """What the stored matrix must be. A gradient is that, a label's element, and perhaps a column times a row."""
    exponentials, uniform, shifted = ([x for x in terms if x.basis is b] for b in (Basis.EXP, Basis.ONE, Basis.SHIFTED))
    if len(exponentials) != 1 or shifted or len(uniform) > 1 or any(term.slopes for term in uniform):
        raise Unsupported("its gradient is more than a softmax, a label and a matrix of rank one")
    return Term(Basis.EXP, None, exponentials[0].columns, exponentials[0].slopes)


def _some_share(share: Tensor, at_label: Tensor) -> Tensor:
    """Where the softmax has no share in the gradient, the label still needs a scale."""
    least = at_label * 2.0**-40
    return torch.where(share.abs() < least.abs(), least, share)


def _rounded_label(dtype: torch.dtype, share: Tensor, at_label: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """A label's element of the stored matrix, and its row's scale, for a gradient of `share` * exp(logit - greatest).

    That element is most of the gradient. So the scale is moved to undo its rounding, at the others' expense.
    """
    scale, step = torch.where(share == 0, 0.0, share / unit), round(torch.finfo(dtype).eps * 2**23)
    wanted = torch.where(scale.abs() <= 2.0**-120, 0.0, at_label / scale)
    rounded = ((wanted.view(torch.int32) + step // 2) & -step).view(torch.float32)  # Inductor would skip a cast
    is_tiny = wanted.abs() <= max(torch.finfo(dtype).tiny, 2.0**-100)
    return rounded.to(dtype), torch.where(is_tiny, scale, at_label / rounded)


def _factors_of_addend(is_left: bool, other: Tensor, column: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """A column times a row, multiplied by `other`, is another column times another row."""
    column, row = column.reshape(-1, 1), row.reshape(1, -1)
    if is_left:
        return column, (row.t() * other).sum(0, keepdim=True)
    return (other * column.t()).sum(1, keepdim=True), row
