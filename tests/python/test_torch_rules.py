"""The torch.compile pass's rewrites of expressions: each is an identity, and takes nothing that only looks like it."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch_helpers import K, M, N, assert_whole, normal, pair, plan, programs, with_product

import epifuse
from epifuse.torch._expressions import Kind, matmul, read
from epifuse.torch._printer import Printer
from epifuse.torch._rules import RULES, rewrite

ROWS = 14


def hostile_rows():
    """Small, ordinary and huge numbers, ties, and rows with infinities and NaN."""
    x = torch.randn(ROWS, N) * torch.tensor([1e-30, 1e-6, 0.1, 1, 3, 10, 100, 1e4, 1e12, 0, 1, 1, 1, 1])[:, None]
    x[9] += 2.0**27
    x[10, 1], x[11, 1], x[12], x[13, 1] = math.inf, -math.inf, -math.inf, math.nan
    return x


def evaluate(expression, tensors):
    """With ATen's own ops, in the tensors' type."""
    op, dims = expression.op, expression.parameters
    operands = [evaluate(operand, tensors) for operand in expression.operands]
    if op in ("read", "number"):
        return tensors[expression.node] if op == "read" else torch.tensor(expression.literal, dtype=torch.float64)
    if op == "sum_exp":
        return (operands[0] - operands[0].amax(dims, keepdim=True)).exp().sum(dims, keepdim=True)
    if op == "gather":
        return operands[0].gather(*dims, operands[1])
    if op in ("reshape", "to_half"):
        return operands[0]
    return getattr(torch, op)(*operands, *([dims, True] if expression.kind is Kind.REDUCTION else []))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_both_sides_of_a_rule_agree(rule):
    graph = torch.fx.Graph()
    data = {"x": hostile_rows(), "grad": torch.randn(ROWS, N), "labels": torch.randint(3, (ROWS, 1))}
    data |= {"a": torch.zeros(ROWS, 8), "b": torch.zeros(8, N), "addend": data["x"], "result": None}
    nodes = {name: graph.placeholder(name) for name in data}
    for name, node in nodes.items():
        node.meta["val"] = data[name]
    given = {name: (1,) if name == "dims" else read(nodes[name]) for name in inspect.signature(rule.pattern).parameters}
    pattern = rule.pattern(**given)
    rewritten = rewrite(nodes["result"], pattern, lambda node: None)
    assert rewritten is not pattern

    printer = Printer({})
    product = matmul(read(nodes["a"], "load"), read(nodes["b"], "load"))
    printer.define(nodes["x"], product + read(nodes["addend"]), is_rounded=False)
    printer.define(nodes["result"], rewritten, is_rounded=False)
    program = epifuse.fuse(printer.finish("rule", [nodes["result"]]), out_dtype=torch.float32)
    got = program(*(data[leaf.node.name] for leaf in printer.tensors)).double()

    def in_type(dtype):
        tensors = {
            node: x.to(dtype) if x.is_floating_point() else x
            for node in nodes.values()
            if (x := node.meta["val"]) is not None
        }
        return evaluate(pattern, tensors).double().view(got.shape)

    eager, exact = in_type(torch.float32), in_type(torch.float64)
    is_close = (got - exact).abs() <= 2 * (eager - exact).abs().nan_to_num(0, 0) + 1e-6 * exact.abs() + 1e-6
    is_alike = (got == eager) | (got.isnan() & eager.isnan())
    assert (is_close | is_alike).all()


def written_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("activation", "wanted"),
    [
        (F.gelu, ["F.gelu(x0)", "gelu_backward(x0, in2)"]),
        (torch.nn.GELU("tanh"), ['F.gelu(x0, approximate="tanh")', 'gelu_backward(x0, in2, approximate="tanh")']),
        (F.silu, ["F.silu(x0)", "silu_backward(x0, in2)"]),
        (written_out_gelu, ['F.gelu(x0, approximate="tanh")']),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), ["F.gelu(x0)"]),
    ],
    ids=["gelu", "tanh_gelu", "silu", "written_out_tanh_gelu", "written_out_gelu"],
)
def test_activations_and_their_gradients_take_their_cheap_forms(activation, wanted):
    record = plan(lambda a, b, c: activation(a @ b) @ c, *pair(grad=True), normal(N, K, scale=0.1))
    for call in wanted:
        assert call in programs(record)
    assert_whole(record, ops=5)


def test_functions_that_are_nearly_activations_are_printed_as_they_are():
    def near_misses(a, b):
        x = a @ b
        return x / (1.001 + torch.exp(-x)), x / (1 + torch.exp(-x - 1e-9)), x * torch.sigmoid(x.clamp(max=100))

    assert "silu" not in programs(plan(near_misses, *pair(torch.float32)))


def test_what_follows_an_activation_is_kept():
    def fn(a, b):
        y = F.gelu(a @ b)
        return 30000 * torch.tanh(y / 30000), y + 1e-12

    arguments = with_product(torch.tensor([1e5, 0.0]))
    capped, shifted = plan(fn, *arguments).results
    assert capped[0, 0] == pytest.approx(29924, abs=1)
    assert shifted[0, 1] == pytest.approx(1e-12)


def test_a_stored_part_of_an_activation_is_read_as_it_is_stored():
    record = plan(lambda a, b: (gate := (y := a @ b).sigmoid(), y * gate), *pair())
    assert "silu" not in programs(record)


@pytest.mark.parametrize("logit", [2.0**27, -1e30, 1000.0])
def test_large_equal_logits(logit):
    def fn(a, b, labels):
        return F.cross_entropy(a @ b, labels, reduction="none")

    record = plan(fn, *with_product(torch.tensor(logit), rows=M), torch.randint(N, (M,)))
    assert "sum_exp" in programs(record)
    torch.testing.assert_close(record.results[0], torch.full((M,), math.log(N)))


def test_a_maximum_that_is_broadcast_the_other_way_is_no_softmax():
    a, b = normal(N, K, dtype=torch.float32), normal(K, N, dtype=torch.float32, scale=0.2)
    assert "sum_exp" not in programs(plan(lambda a, b: ((y := a @ b) - y.amax(1)).exp().sum(1), a, b))
