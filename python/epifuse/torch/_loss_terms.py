"""Reads the full-size values of a loss, in either pass, as sums of a few terms that need no full-size work.

A term is a vector of rows, times vectors of columns, times functions of the product, times one of four matrices.
Sums and gathers along its rows then follow from a few statistics, which the product's epilogue can give.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from epifuse.torch._expressions import FP8, Unsupported
from epifuse.torch._loss_rows import Cut, Cuts, Rows
from epifuse.torch._nodes import RESHAPES, arguments, fake, is_along_rows, is_tensor, op_name, same, same_shape

aten = torch.ops.aten

CAST = "convert_element_type"
MOVES = (*RESHAPES, "alias", "clone", "squeeze", "unsqueeze")
"""The ops that keep every element, in order."""


class Basis(enum.Enum):
    ONE = enum.auto()
    SHIFTED = enum.auto()  # the logits less each row's maximum
    EXP = enum.auto()  # the exponentials of those
    LABEL = enum.auto()  # 1 at each row's label, and 0 elsewhere


@dataclass(frozen=True)
class Term:
    basis: Basis
    rows: Node | None = None
    """None stands for ones."""
    columns: tuple[Node, ...] = ()
    slopes: tuple[Node, ...] = ()
    """Functions of the product, such as a soft cap's derivative."""


Terms: TypeAlias = tuple[Term, ...]


class Algebra:
    """`chain` has the elementwise functions of the product, each with its cuts, and `logits` is one of them.

    The statistics are stand-ins, for the caller to replace once it knows them all.
    """

    def __init__(self, rows: Rows, chain: Mapping[Node, Cuts], logits: Node, late: Collection[Node]) -> None:
        """`late` are the nodes that the product's own op cannot read."""
        self._rows, self._chain, self._logits, self._late = rows, chain, logits, late
        self.width = fake(logits).shape[-1]
        self.greatest, self.total = rows.full(0), rows.full(0)
        self.picks: dict[Node, Node] = {}
        """For a member of the chain, its element at each label."""
        self.sums: dict[tuple[Node, ...], Node] = {}
        """For some columns, the sum of the logits times those."""
        self.labels: Node | None = None
        self.replacements: dict[Node, Node] = {}
        self._labels_key: Hashable = None
        self._terms: dict[tuple[Node, Cuts], Terms] = {}

    def reduce(self, node: Node, cuts: Cuts) -> None:
        """Finds the replacement for a maximum, a sum, a mean or a gather along the rows."""
        if node in self.replacements:
            return
        if not fake(node).is_floating_point():
            raise Unsupported(f"{node} gives integers")
        operand, name = node.all_input_nodes[0], op_name(node)
        if name == "amax":
            if self._chain.get(operand) != cuts or source_of(operand) is not self._logits:
                raise Unsupported("it takes a second maximum")
            vector = self.greatest
        elif name == "gather":
            self._note_labels(arguments(node)["index"], operand, cuts)
            terms = self.terms_of(operand, cuts)
            vector = self._picked(source_of(operand)) if operand in self._chain else self.at_labels(terms)
        else:
            vector = self._added(map(self._row_sum, self.terms_of(operand, cuts)))
            vector = self._rows.call(aten.div.Tensor, vector, self.width) if name == "mean" else vector
        self.replacements[node] = self._rows.give_out(vector, node, cuts)

    def at_labels(self, terms: Terms) -> Node:
        return self._added(map(self._at_label, terms))

    def column(self, factors: Iterable[Node]) -> Node:
        """Their product, as a vector."""
        vectors = [self._rows.reshape(self._rows.cast(x, torch.float32), [-1]) for x in factors]
        return self._multiplied(vectors) if vectors else self._rows.full(1, [self.width])

    def vector(self, term: Term) -> Node:
        return term.rows or self._rows.full(1)

    def terms_of(self, node: Node, cuts: Cuts) -> Terms:
        """Of a full-size value. Roundings to 16 bits are skipped, as Inductor's loops skip them."""
        if (node, cuts) not in self._terms:
            self._terms[node, cuts] = self._read(node, cuts)
        return self._terms[node, cuts]

    def _read(self, node: Node, cuts: Cuts) -> Terms:
        name = op_name(node)
        if node in self._chain:
            if self._chain[node] != cuts:
                raise Unsupported("it meets other rows")
            if source_of(node) is self._logits:
                return Term(Basis.SHIFTED), Term(Basis.ONE, self.greatest)
            return (Term(Basis.ONE, slopes=(source_of(node),)),)
        if not name or not fake(node).is_floating_point() or name == "getitem":
            raise Unsupported(f"{node} is no function of a few vectors")
        if fake(node).dtype in FP8:
            raise Unsupported(f"{node} is rounded to fp8")
        first, *rest = arguments(node).values()
        if name in (*MOVES, CAST, "expand"):
            return self._moved(first, node, cuts)
        if name == "full":
            return self._operand(rest[0], node, cuts)
        if name in ("slice", "slice_scatter"):
            return self._sliced(node, first, rest[0], cuts)
        if name in ("scatter", "scatter_add") and len(rest) == 3 and is_zero(first) and is_along_rows(node):
            _, index, source = rest
            if is_tensor(source) and not same_shape(fake(source).shape, fake(index).shape):
                raise Unsupported(f"{node} reads only a corner of its source")
            self._note_labels(index, node, cuts)
            return self._product((Term(Basis.LABEL),), self._operand(source, node, cuts))
        return self._pointwise(node, first, rest, cuts)

    def _moved(self, operand: Node, node: Node, cuts: Cuts) -> Terms:
        if op_name(node) == "expand":
            return self._operand(operand, node, cuts)
        if fake(operand).dim() == 0 or not same(fake(operand).shape[-1], self.width):
            raise Unsupported(f"{node} mixes rows and columns")
        return self.terms_of(operand, cuts)

    def _sliced(self, node: Node, first: Node, second: Any, cuts: Cuts) -> Terms:
        whole, part = (first, node) if op_name(node) == "slice" else (node, second)
        if same_shape(fake(whole).shape, fake(part).shape):
            return self.terms_of(first if part is node else part, cuts)
        cut = Cut.of(node, whole, part)
        if part is node and cuts[-1:] == (cut,):
            return self.terms_of(whole, cuts[:-1])
        if part is node or not is_zero(first):
            raise Unsupported("it meets other rows")
        is_inside = self._rows.take_in(self._rows.full(1, []), part, (*cuts, cut), torch.bool)
        return self._masked(self.terms_of(part, (*cuts, cut)), is_inside)

    def _pointwise(self, node: Node, first: Any, rest: list[Any], cuts: Cuts) -> Terms:
        name, operand = op_name(node), functools.partial(self._operand, user=node, cuts=cuts)
        if name == "neg":
            return self._product(operand(first), operand(-1))
        if name in ("add", "sub") and isinstance(rest[1], int | float):
            factor = rest[1] if name == "add" else -rest[1]
            return self._sum((*operand(first), *self._product(operand(rest[0]), operand(factor))))
        if name == "mul":
            return self._product(operand(first, is_factor=True), operand(rest[0], is_factor=True))
        if name == "div" and len(rest) == 1 and _is_plain_vector(divisor := operand(rest[0])):
            inverse = self._rows.call(aten.reciprocal.default, self.vector(divisor[0]))
            return self._product(operand(first), (Term(Basis.ONE, inverse),))
        if name == "exp" and (terms := operand(first))[:1] == (Term(Basis.SHIFTED),) and _is_plain_vector(terms[1:]):
            return (Term(Basis.EXP, self._rows.call(aten.exp.default, self.vector(terms[1]))),)
        if name == "where" and (is_zero(rest[0]) or is_zero(rest[1])):
            kept = operand(rest[0] if is_zero(rest[1]) else rest[1])
            condition = first if is_zero(rest[1]) else self._rows.call(aten.bitwise_not.default, first)
            if _is_same_along_rows(condition):
                return self._masked(kept, self._rows.take_in(condition, node, cuts, torch.bool))
            if first not in self._late and all(term.basis is not Basis.SHIFTED for term in kept):  # which may be -inf
                return self._product(kept, operand(condition))
        raise Unsupported(f"{node} is no function of a few vectors")

    def _operand(self, x: Any, user: Node, cuts: Cuts, is_factor: bool = False) -> Terms:
        """It may be broadcast to its user's shape."""
        if isinstance(x, int | float):
            return (
                () if x == 0 and op_name(user) == "full" else (Term(Basis.ONE, None if x == 1 else self._rows.full(x)),)
            )
        if not is_tensor(x):
            raise Unsupported(f"{user} reads a dynamic number")
        if _is_same_along_rows(x):
            if op_name(x) == "sum" and is_along_rows(x) and same_shape(fake(x.args[0]).shape, fake(user).shape):
                self.reduce(x, cuts)
            return (Term(Basis.ONE, self._rows.take_in(x, user, cuts)),)
        if same_shape(fake(x).shape, fake(user).shape):
            terms = self.terms_of(x, cuts)
            return (Term(Basis.ONE, slopes=(source_of(x),)),) if is_factor and x in self._chain else terms
        if same(fake(x).numel(), self.width):
            return (Term(Basis.ONE, columns=(x,)),)
        raise Unsupported(f"{x} is neither a vector nor of the logits' size")

    def _sum(self, terms: Iterable[Term]) -> Terms:
        """Like terms are added in order, so that a maximum cancels exactly where PyTorch's does."""
        alike: dict[Term, list[Term]] = {}
        for term in terms:
            alike.setdefault(dataclasses.replace(term, rows=None), []).append(term)
        return tuple(
            dataclasses.replace(kind, rows=self._added(map(self.vector, those))) if those[1:] else those[0]
            for kind, those in alike.items()
        )

    def _product(self, left: Terms, right: Terms) -> Terms:
        def product(x: Term, y: Term) -> Term:
            if Basis.ONE not in (x.basis, y.basis):
                raise Unsupported("it multiplies two full-size values")
            rows = self._multiplied([x.rows, y.rows]) if x.rows and y.rows else x.rows or y.rows
            return Term(y.basis if x.basis is Basis.ONE else x.basis, rows, x.columns + y.columns, x.slopes + y.slopes)

        return self._sum(product(x, y) for x in left for y in right)

    def _masked(self, terms: Terms, is_kept: Node) -> Terms:
        if any(term.basis is Basis.SHIFTED for term in terms):
            raise Unsupported("it masks logits, which may be infinite")
        zeros = self._rows.full(0)
        return tuple(
            dataclasses.replace(term, rows=self._rows.call(aten.where.self, is_kept, self.vector(term), zeros))
            for term in terms
        )

    def _at_label(self, term: Term) -> Node:
        if self.labels is None:
            raise Unsupported("it has no labels")
        factors = [self.vector(term), *map(self._picked, term.slopes)]
        if term.columns:
            flat = self._rows.reshape(self.labels, [-1])
            found = self._rows.call(aten.gather.default, self.column(term.columns), 0, flat)
            found = self._rows.reshape(found, [-1, 1])
            if term.rows:  # if every row is ignored, the columns of a mean's gradient are infinite
                found = self._rows.call(
                    aten.where.self, self._rows.call(aten.ne.Scalar, term.rows, 0), found, term.rows
                )
            factors.append(found)
        if term.basis in (Basis.SHIFTED, Basis.EXP):
            gap = self._rows.call(aten.sub.Tensor, self._picked(self._logits), self.greatest)
            factors.append(gap if term.basis is Basis.SHIFTED else self._rows.call(aten.exp.default, gap))
        return self._multiplied(factors)

    def _row_sum(self, term: Term) -> Node:
        if term.basis is Basis.LABEL:
            return self._at_label(term)
        if term.slopes or (term.basis is Basis.EXP and term.columns):
            raise Unsupported("it takes a sum that the product's op does not")
        if term.basis is Basis.EXP:
            return self._multiplied([self.vector(term), self.total])
        total = self._rows.call(aten.sum.default, self.column(term.columns))
        if term.basis is Basis.SHIFTED:
            if term.columns not in self.sums:
                self.sums[term.columns] = self._rows.full(0)
            total = self._rows.call(aten.sub.Tensor, self.sums[term.columns], self._multiplied([self.greatest, total]))
        return self._multiplied([self.vector(term), total])

    def _picked(self, member: Node) -> Node:
        if member not in self.picks:
            self.picks[member] = self._rows.full(0)
        return self.picks[member]

    def _note_labels(self, index: Node, like: Node, cuts: Cuts) -> None:
        if not same_shape(fake(index).shape, [*fake(like).shape[:-1], 1]):
            raise Unsupported("it has not one label for each row")
        key = structure_of(index), cuts
        if self.labels is None and index not in self._late:
            # By way of a gather from 0, 1, 2 and on, a label that is out of range is PyTorch's own error.
            given = self._rows.reshape(self._rows.take_in(index, like, cuts, torch.int64), [-1])
            checked = self._rows.call(aten.gather.default, self._rows.arange(self.width), 0, given)
            self.labels, self._labels_key = self._rows.reshape(checked, [-1, 1]), key
        if key != self._labels_key:
            raise Unsupported("it has several sets of labels, or they depend on the logits")

    def _added(self, vectors: Iterable[Node]) -> Node:
        given = list(vectors) or [self._rows.full(0)]
        return functools.reduce(lambda x, y: self._rows.call(aten.add.Tensor, x, y), given)

    def _multiplied(self, vectors: Iterable[Node]) -> Node:
        return functools.reduce(lambda x, y: self._rows.call(aten.mul.Tensor, x, y), vectors)


def source_of(member: Node) -> Node:
    """The member of the chain of which this is a view or a float32 copy."""
    while op_name(member) in (*MOVES, "slice") or (
        op_name(member) == CAST and fake(member).dtype == torch.float32 and _is_of_floats(member)
    ):
        member = member.all_input_nodes[0]
    return member


def _is_of_floats(cast: Node) -> bool:
    return fake(cast.all_input_nodes[0]).is_floating_point()


def _is_same_along_rows(x: Node) -> bool:
    return fake(x).dim() == 0 or same(fake(x).shape[-1], 1)


def _is_plain_vector(terms: Terms) -> bool:
    return [dataclasses.replace(term, rows=None) for term in terms] == [Term(Basis.ONE)]


def is_zero(x: Any) -> bool:
    name = {"full": "fill_value", "scalar_tensor": "s"}.get(op_name(x))
    return name is not None and isinstance(value := arguments(x)[name], int | float) and value == 0


def structure_of(node: object) -> Hashable:
    """Equal for tensors with the same elements in order. The two passes each mask and reshape the labels anew."""
    if not isinstance(node, Node):
        return node
    if op_name(node) in MOVES and fake(node).dtype == fake(node.all_input_nodes[0]).dtype:
        return structure_of(node.args[0])
    if op_name(node) in ("where", "ne", "eq", "scalar_tensor") and is_elementwise(node):
        return node.target, fake(node).dtype, *map(structure_of, node.args)
    return node


def is_elementwise(node: Node) -> bool:
    """Whether it broadcasts nothing but single numbers, so that its operands' shapes make no difference."""
    return all(
        is_tensor(x) and (same(fake(x).numel(), 1) or same(fake(x).numel(), fake(node).numel()))
        for x in node.all_input_nodes
    )
