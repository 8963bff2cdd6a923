"""The graph as the planner sees it: a mirror of the FX graph that can be changed freely.

An activation is one value here, however many nodes spell it, and a fused region shrinks to one op. The FX graph itself
is left alone until every decision is made.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from epifuse.torch._expressions import HALVES, VIEWS, Expr, Kind, Unsupported
from epifuse.torch._import import import_node
from epifuse.torch._joint import PINNED
from epifuse.torch._matmuls import MATMULS, import_matmul
from epifuse.torch._nodes import arguments, count, fake, has_side_effect, is_looped, is_tensor, op_name
from epifuse.torch._op import log
from epifuse.torch._rules import rewrite
from epifuse.torch._sparse import sums_fp8_in_tensor_cores

SPARE = "epifuse_spare"
"""The key, in `Node.meta`, of work that a rewrite may come to read, and that is dead code until then."""


@dataclass(eq=False)
class Value:
    node: Node
    position: int
    epoch: int
    """How many side effects come before it. Work never moves across one."""
    expression: Expr | None = None
    kind: Kind | None = None
    obstacle: str = ""
    """Why it has no expression."""
    matmuls: tuple[Node, ...] = ()
    """Of a product: the graph's matmuls that its expression computes."""
    looped: bool = False
    """Whether Inductor would compute it inside a kernel of its own making, and so need not store its operands."""
    operands: list[Value] = field(default_factory=list)
    users: dict[Value, None] = field(default_factory=dict)
    turn: int = -1
    """The latest product that it depends on, which alone may absorb it. No cycle can then form between regions."""
    depth: int = 0
    """The longest chain of library calls before it. Inductor can join two loops only at one depth."""

    @property
    def computes(self) -> Expr:
        """Of a value that has an expression."""
        assert self.expression
        return self.expression

    @property
    def is_product(self) -> bool:
        return self.kind is Kind.PRODUCT

    @property
    def term(self) -> Expr:
        """Of a product: its first matmul."""
        return self.computes.find(Kind.PRODUCT)[0]

    @property
    def uses_fast_accum(self) -> bool:
        named = (node for node in self.matmuls if op_name(node))
        return any(arguments(node).get("use_fast_accum") or sums_fp8_in_tensor_cores(node) for node in named)

    @property
    def is_view(self) -> bool:
        return self.kind in VIEWS

    @property
    def is_constant(self) -> bool:
        return self.expression is not None and not self.operands

    @property
    def bytes(self) -> int:
        """As a dense tensor, by the hints."""
        return count(self.node) * fake(self.node).element_size()

    @property
    def whole(self) -> Value:
        """The value of which this is a view that keeps every element."""
        value = self
        while value.kind is Kind.RESHAPE:
            value = value.operands[0]
        return value

    @property
    def base(self) -> Value:
        """The value of which this is a view."""
        value = self
        while value.is_view:
            value = value.operands[0]
        return value

    @property
    def is_in_memory(self) -> bool:
        """Whether it would be stored whatever becomes of the work around it."""
        base = self.base
        return not base.looped or base.kind is Kind.CAT or any(not reader.looped for reader in base.readers())

    def readers(self) -> Iterator[Value]:
        """The users, looking through views."""
        waiting = [self]
        while waiting:
            for user in waiting.pop().users:
                if user.is_view:
                    waiting.append(user)
                else:
                    yield user

    def __repr__(self) -> str:
        return self.node.name


class Flow:
    def __init__(self, graph: Graph, is_rewritten: bool = True) -> None:
        """Unless `is_rewritten`, each value has its own node's operands."""
        self._is_rewritten = is_rewritten
        self.values: dict[Node, Value] = {}
        epoch = 0
        for position, node in enumerate(graph.nodes):
            epoch += has_side_effect(node)
            self.values[node] = Value(node, position, epoch, looped=is_looped(node))
            self._import(self.values[node])
        for value in reversed(self.values.values()):
            if _is_root(value.node) or value.users:
                self._link(value)

    def draft(self, value: Value, expression: Expr, matmuls: Iterable[Node]) -> Value:
        """The product that `redefine` would make, apart from the rest and with its result stored."""
        draft = Value(value.node, value.position, value.epoch, matmuls=tuple(matmuls))
        self._define(draft, expression)
        draft.users[Value(value.node, value.position + 1, value.epoch, obstacle="it is a draft")] = None
        return draft

    def redefine(self, value: Value, expression: Expr, matmuls: Iterable[Node]) -> None:
        """Computes the same value another way, with those of the graph's matmuls."""
        before = value.operands
        self._define(value, expression)
        value.matmuls = tuple(matmuls)
        waiting = [value]
        while waiting:  # what was dead is needed again
            user = waiting.pop()
            waiting += [operand for operand in user.operands if not operand.users]
            self._link(user)
        self._unlink(value, [operand for operand in before if operand not in value.operands])

    def contract(self, first: Value, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        """Makes the outputs the results of one opaque op."""
        op = Value(first.node, first.position, first.epoch, operands=list(inputs), depth=first.depth)
        self._link(op)
        for output in outputs:
            self._unlink(output, output.operands)
            output.expression, output.kind, output.looped, output.operands = None, None, False, [op]
            op.users[output] = None

    @staticmethod
    def _link(value: Value) -> None:
        for operand in value.operands:
            operand.users[value] = None

    @staticmethod
    def _unlink(value: Value, operands: list[Value]) -> None:
        """Also drops what only those operands needed."""
        dead = [(value, operands)]
        while dead:
            user, operands = dead.pop()
            for operand in operands:
                if operand.users.pop(user, False) is None and not operand.users and not _is_root(operand.node):
                    dead.append((operand, operand.operands))

    def _import(self, value: Value) -> None:
        node = value.node
        value.operands = [self.values[operand] for operand in node.all_input_nodes]
        try:
            if op_name(node) in MATMULS:
                value.matmuls = (node,)
                self._define(value, import_matmul(node))
            elif node.meta.get(PINNED):
                raise Unsupported("the backward pass may compute it again, and needs the same bits")
            else:
                self._define(value, self._rewritten(value, import_node(node)))
        except Unsupported as reason:
            value.obstacle = str(reason)
        except Exception as error:  # a form of an op that we have not met must cost that op alone
            log.warning("Leaving %s to Inductor after an internal error", node.format_node(), exc_info=True)
            value.obstacle = f"an internal error: {error!r}"

    def _rewritten(self, value: Value, expression: Expr) -> Expr:
        def definition(node: Node) -> Expr | None:
            inner = self.values[node]
            is_rounded = config.emulate_precision_casts and fake(node).dtype in HALVES
            return None if inner.is_product or inner.epoch != value.epoch or is_rounded else inner.expression

        expression = rewrite(value.node, expression, definition) if self._is_rewritten else expression
        if expression.find(Kind.GATHER):
            raise Unsupported("it gathers more than one element of each row")
        return expression

    def _define(self, value: Value, expression: Expr) -> None:
        kinds = {part.kind for part in expression.walk()} - {Kind.LEAF}
        plain = expression.kind if len(kinds) == 1 else Kind.POINTWISE
        value.kind = next((kind for kind in (Kind.PRODUCT, Kind.REDUCTION, Kind.CAT) if kind in kinds), plain)
        value.expression, value.looped = expression, not value.is_product
        value.operands = [self.values[node] for node in expression.nodes()]

    def take_turns(self, products: list[Value]) -> None:
        """`products` has each after those that it depends on."""
        turns = {product: turn for turn, product in enumerate(products)}
        for value in self.values.values():
            value.turn = turns.get(value, max((operand.turn for operand in value.operands), default=-1))
            value.depth = max((operand.depth for operand in value.operands), default=0)
            value.depth += is_tensor(value.node) and not value.looped and bool(value.operands)

    def products(self) -> list[Value]:
        """Those that something reads, in the graph's order."""
        return [value for value in self.values.values() if value.is_product and value.users]


def _is_root(node: Node) -> bool:
    """Whether it stays in the graph with no user in the mirror. A size that is read from a tensor needs the tensor."""
    is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.op == "output" or is_size or (node.op == "call_function" and not node.users and SPARE not in node.meta)
