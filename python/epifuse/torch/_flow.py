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

from epifuse.torch._activations import Activations
from epifuse.torch._forms import VIEWS, Form, Kind, describe
from epifuse.torch._logsumexp import describe_logsumexp
from epifuse.torch._matmuls import MATMULS, Matmul, Unsupported, read_matmul
from epifuse.torch._nodes import count, is_tensor, op_name
from epifuse.torch._op import log

# Ops with no form that Inductor still compiles into its own loops, besides those tagged as pointwise.
_LOOPED = {"var_mean", "var", "prepare_softmax_online", "gather", "index", "embedding", "argmax", "argmin", "any"}
_LOOPED |= {"max", "min", "prod", "constant_pad_nd", "slice_scatter", "select_scatter", "inductor_random", "rev"}
_OVERTAKEN = 4  # how many matmuls a smaller one may go ahead of


@dataclass(eq=False)
class Value:
    node: Node
    position: int
    epoch: int
    """How many side effects come before it. Work never moves across one."""
    form: Form | None = None
    matmul: Matmul | None = None
    looped: bool = False
    """Whether Inductor would compute it inside a kernel of its own making, and so need not store its operands."""
    operands: list[Value] = field(default_factory=list)
    users: dict[Value, None] = field(default_factory=dict)
    turn: int = -1
    """The latest matmul that it depends on, which alone may absorb it. No cycle can then form between regions."""
    depth: int = 0
    """The longest chain of library calls before it. Inductor can join two loops only at one depth."""

    @property
    def kind(self) -> Kind | None:
        return self.form.kind if self.form else None

    @property
    def expression(self) -> Form:
        """Of a value in a region."""
        form = self.matmul.form if self.matmul else self.form
        assert form
        return form

    @property
    def a(self) -> Value:
        """Of a matmul."""
        assert self.matmul
        return next(operand for operand in self.operands if operand.node is self.matmul.a)

    @property
    def is_view(self) -> bool:
        return self.kind in VIEWS

    @property
    def is_in_memory(self) -> bool:
        """Whether it would be stored whatever becomes of the work around it."""
        if self.is_view:
            return self.operands[0].is_in_memory
        return not self.looped or self.kind is Kind.CAT or any(not reader.looped for reader in self.readers())

    def readers(self) -> Iterator[Value]:
        """The users, looking through views."""
        for user in self.users:
            yield from user.readers() if user.is_view else [user]

    def __repr__(self) -> str:
        return self.node.name


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.values: dict[Node, Value] = {}
        self.unsupported: dict[Node, str] = {}
        """The matmuls that cannot be fused, and why."""
        self._results: dict[Node, Matmul] = {}
        self._activations = Activations(config.emulate_precision_casts)
        self._mirror(graph)
        for value in reversed(self.values.values()):
            if _is_root(value.node) or value.users:
                for operand in value.operands:
                    operand.users[value] = None
        self.matmuls = self._take_turns()

    def contract(self, matmul: Value, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        """Makes the outputs the results of one opaque op."""
        op = Value(matmul.node, matmul.position, matmul.epoch, operands=list(inputs), depth=matmul.depth)
        for operand in op.operands:
            operand.users[op] = None
        for output in outputs:
            self._unlink(output)
            output.form, output.matmul, output.looped, output.operands = None, None, False, [op]
            op.users[output] = None

    @staticmethod
    def _unlink(value: Value) -> None:
        """Drops what only that value needed."""
        dead = [value]
        while dead:
            user = dead.pop()
            for operand in user.operands:
                if operand.users.pop(user, False) is None and not operand.users and not _is_root(operand.node):
                    dead.append(operand)

    def _mirror(self, graph: Graph) -> None:
        epoch = 0
        for position, node in enumerate(graph.nodes):
            epoch += _has_side_effect(node)
            form = self._read(node)
            value = self.values[node] = Value(node, position, epoch, matmul=self._results.get(node))
            operands = node.all_input_nodes
            if value.matmul:
                operands = [value.matmul.a, value.matmul.b, *value.matmul.form.operands]
            elif form:
                value.form, operands = form, form.operands
            value.operands = [self.values[operand] for operand in dict.fromkeys(operands)]
            value.looped = value.form is not None or is_looped(node)
            value.depth = max((operand.depth for operand in value.operands), default=0)
            value.depth += is_tensor(node) and not value.looped and bool(value.operands)

    def _read(self, node: Node) -> Form | None:
        try:
            if op_name(node) not in MATMULS:
                return self._activations.describe(node) or describe_logsumexp(node) or describe(node)
            matmul = read_matmul(node)
            self._results[matmul.node] = matmul
        except Unsupported as reason:
            self.unsupported[node] = str(reason)
        except Exception:  # a form of an op that we have not met must cost that op alone
            log.warning("Leaving %s to Inductor after an internal error", node.format_node(), exc_info=True)
        return None

    def _take_turns(self) -> list[Value]:
        """Orders the matmuls as the graph does, but a small one goes before the large one whose result it may scale."""
        order: list[Value] = []
        ancestors: dict[Value, int] = {}  # a bit for each matmul
        bits: dict[Value, int] = {}
        for value in self.values.values():
            ancestors[value] = 0
            for operand in value.operands:
                ancestors[value] |= ancestors[operand] | bits.get(operand, 0)
            if value.matmul and value.users:
                bits[value], place = 1 << len(order), len(order)
                while place > max(len(order) - _OVERTAKEN, 0) and not ancestors[value] & bits[order[place - 1]]:
                    if count(order[place - 1].node) <= count(value.node):
                        break
                    place -= 1
                order.insert(place, value)
        turns = {value: turn for turn, value in enumerate(order)}
        for value in self.values.values():
            value.turn = turns.get(value, max((operand.turn for operand in value.operands), default=-1))
        return order


def _is_root(node: Node) -> bool:
    """Whether it stays in the graph with no user in the mirror. A size that is read from a tensor needs the tensor."""
    return node.op == "output" or op_name(node).startswith("sym_") or (node.op == "call_function" and not node.users)


def is_looped(node: Node) -> bool:
    if op_name(node) == "getitem":
        return is_looped(node.all_input_nodes[0])
    if not op_name(node) or _has_side_effect(node):
        return False
    return op_name(node) in _LOOPED or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _has_side_effect(node: Node) -> bool:
    """Writes, and the ops whose order matters: collectives, and draws from PyTorch's own generator."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    draws = config.fallback_random and torch.Tag.nondeterministic_seeded in node.target.tags
    return bool(node.target._schema.is_mutable or "c10d" in node.target.namespace or draws)
