"""Several matmuls in one op of the torch.compile pass: weights side by side, sums, and cats along K."""

import json
import math

import layer_workloads
import pytest
import torch
import torch.nn.functional as F
from torch_helpers import (
    FORCE,
    K,
    M,
    N,
    assert_as_good_as_eager,
    assert_equals_eager,
    assert_whole,
    empty,
    normal,
    ops_of,
    pair,
    plan,
    plan_for_h100,
    step,
    whole_numbers,
    work_left,
)

import epifuse.torch


def weight(n, k=K, **details):
    return normal(n, k, scale=k**-0.5, **details)


def products_in_each_op(graph):
    return [json.loads(op.args[0])["program"].count("@") for op in ops_of(graph)]


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def lora(x, w, bias, down, up):
    """As peft writes it."""
    result = F.linear(x, w, bias)
    return (result + F.linear(F.linear(x.to(down.dtype), down), up) * 1.5).to(result.dtype)


def test_swiglu_from_two_weights():
    assert_whole(plan(swiglu, normal(2, M, K), weight(N), weight(N)))


def test_q_k_and_v_with_their_norms_and_rope():
    def fn(x, wq, wk, wv, bias, gain, cos, sin):
        q, k, v = (F.linear(x, w, bias[: len(w)]).unflatten(-1, (-1, 32)).transpose(1, 2) for w in (wq, wk, wv))
        normed = (F.rms_norm(y, (32,), gain, 1e-6) for y in (q, k))
        return *(y * cos + torch.cat((-y[..., 16:], y[..., :16]), -1) * sin for y in normed), v

    weights = weight(128), weight(64), weight(64)
    assert_whole(plan(fn, normal(2, M, K), *weights, normal(128), normal(32), normal(M, 32), normal(M, 32)))


def test_weights_side_by_side_at_other_sizes():
    record = plan(swiglu, normal(2, M, K), weight(N), weight(N), dynamic=True)
    other = normal(3, 5, K), weight(40), weight(40)
    assert_as_good_as_eager(step(record.compiled, other), swiglu, other)
    assert_whole(record)


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(lambda a, b, y: a.T @ b, id="another_view_of_a"),
        pytest.param(lambda a, b, y: a @ (b * y.sum(0).sign()), id="needs_the_first"),
    ],
)
def test_products_that_cannot_lie_side_by_side(second):
    def fn(a, b):
        y = a @ b
        return y, second(a, b, y)

    record = assert_equals_eager(fn, whole_numbers(K, K, dtype=torch.float32), whole_numbers(K, N, dtype=torch.float32))
    assert products_in_each_op(record.graphs[0]) == [1, 1]


def test_the_gradient_of_a_shared_input_is_one_sum():
    record = plan(swiglu, normal(2, M, K, grad=True), weight(N), weight(N))
    assert list(map(products_in_each_op, record.graphs)) == [[2], [2]]


def test_a_sum_of_products_with_factors_and_other_addends():
    def fn(a, b, c, d, bias, x):
        return x - (F.linear(a, b.T, bias).view(2, -1, N) * 0.5 - (c @ d).view(2, -1, N)) + 1 + (c @ b).view(2, -1, N)

    c, d = whole_numbers(M, K, most=1), whole_numbers(K, N, most=1)
    arguments = whole_numbers(M, K, most=1), whole_numbers(K, N, most=1), c, d, whole_numbers(N), whole_numbers(2, 1, N)
    assert_whole(assert_equals_eager(fn, *arguments))


def test_a_term_that_is_also_returned_is_added_as_it_is_stored():
    def fn(a, b, c, d):
        y = a @ b
        return y, y.float() + (c @ d).float()

    record = assert_equals_eager(fn, *(whole_numbers(*shape, most=30) for shape in [(M, K), (K, N)] * 2))
    assert products_in_each_op(record.graphs[0]) == [1, 1]


def test_a_product_that_is_broadcast_is_no_term():
    record = plan(lambda a, b, c, d: (a @ b).view(2, -1, N) + c[: M // 2] @ d, *pair(), *pair())
    assert products_in_each_op(record.graphs[0]) == [1, 1]


@pytest.mark.parametrize("adapters", [torch.bfloat16, torch.float32], ids=str)
def test_loras_main_product_takes_its_adapter(adapters):
    down, up = weight(8, dtype=adapters, grad=True), weight(N, 8, dtype=adapters, grad=True)
    record = plan(lora, normal(2, M, K, grad=True), weight(N), normal(N), down, up)
    assert [max(products_in_each_op(graph)) for graph in record.graphs] == [2, 2]


def test_float32_adapters_keep_their_digits_and_infinities():
    def fn(x, w, h, up):
        return (x @ w + h @ up).bfloat16()

    # The adapter's terms cancel down to their 11th bit.
    h, up = torch.tensor([[1 + 2.0**-10, -1.0]] * M), torch.ones(2, N)
    h[1, 0], up[1, 1] = math.inf, -math.inf
    record = assert_equals_eager(fn, whole_numbers(M, K), torch.zeros(K, N, dtype=torch.bfloat16), h, up)
    assert products_in_each_op(record.graphs[0]) == [2]
    assert record.results[0][0, 0] == 2.0**-10


def after_cat(x, y, z, w):
    return F.linear(torch.cat([x, y.tanh(), z], -1), w).relu()


def test_a_cat_along_k_is_read_from_its_parts():
    record = plan(after_cat, normal(2, 5, 40), normal(2, 5, 16), normal(2, 5, 24), normal(N, 80), dynamic=None)
    assert "cat" not in work_left(record.graphs[0])
    other = normal(3, 7, 40), normal(3, 7, 16), normal(3, 7, 24), normal(N, 80)
    assert_as_good_as_eager(step(record.compiled, other), after_cat, other)
    assert "cat" not in work_left(record.graphs[1])  # with dynamic rows


@pytest.mark.parametrize(
    ("joined", "widths"),
    [
        pytest.param(lambda x, y: torch.cat([x, y], -1), (47, 33), id="unaligned"),
        pytest.param(lambda x, y: torch.cat([x.sin(), y.sin()], -1), (64, 16), id="written_in_place"),
        pytest.param(lambda x, y: torch.cat([x, y], -1).T, (64, 16), id="transposed"),
        pytest.param(lambda x, y: torch.cat([x, y], -1).view(-1, 80), (128, 32), id="other_rows"),
    ],
)
def test_other_cats_are_kept(joined, widths):
    record = plan(lambda x, y, w: joined(x, y) @ w, *(normal(80, width) for width in widths), normal(80, 8))
    assert "cat" in work_left(record.graphs[0])


def test_cutlass_takes_single_products():
    inputs = empty(512, 256), empty(1024, 256), empty(1024, 256)
    options = FORCE | {"epifuse.backend": "cutlass"}
    decisions = epifuse.torch.explain(swiglu, *inputs, options=options, arch="sm_90a").decisions
    assert [(decision.fused, decision.program.count("@")) for decision in decisions] == [(True, 1)] * 2
    assert "F.silu" in decisions[0].program


def kernels_of(op):
    """On an H100."""
    spec = json.loads(op.args[0])
    operands = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for x in torch.fx.map_arg(op.args[1], lambda node: node.meta["val"])
    )
    return epifuse.fuse(spec["program"]).emit(*operands, arch="sm_90a").count("__global__")


@pytest.mark.parametrize(
    ("fn", "shapes", "products"),
    [
        (swiglu, [(4096, 4096), (14336, 4096), (14336, 4096)], 2),
        (layer_workloads.qkv_rope, [(2, 2048, 4096), (4096, 4096), (1024, 4096), (1024, 4096), *[(2048, 128)] * 2], 3),
        (layer_workloads.lora_linear, [(8192, 4096), (4096, 4096), (16, 4096), (4096, 16)], 2),
    ],
    ids=["swiglu", "qkv_rope", "lora"],
)
def test_joins_that_pay_are_one_kernel(fn, shapes, products):
    (graph,) = plan_for_h100(fn, *(empty(*shape) for shape in shapes)).graphs
    assert products_in_each_op(graph)[-1] == products
    assert kernels_of(ops_of(graph)[-1]) == 1


@pytest.mark.parametrize(("n", "is_ours"), [(4096, False), (16384, True)])
def test_a_bare_matmul_stays_with_cublas_unless_it_is_long(n, is_ours):
    (decision,) = plan_for_h100(torch.mm, empty(8192, 4096), empty(4096, n)).decisions
    assert decision.fused == is_ours
