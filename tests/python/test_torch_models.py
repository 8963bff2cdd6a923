"""The torch.compile pass on whole models, and its choice of what pays."""

import copy
import json
from unittest import mock

import flux
import models
import pytest
import race
import torch
import torch.nn.functional as F
import workloads
from torch_helpers import (
    FORCE,
    assert_equals_eager,
    empty,
    no_warnings,
    normal,
    ops_of,
    plan,
    plan_for_h100,
    programs,
    scaled_mm_on_cpu,
    whole_numbers,
    work_left,
)

from epifuse.torch._dry_run import DryRun


def cats_of(graph):
    """For each cat, which of its parts come straight from an op of ours."""
    cats = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    gemm = torch.ops.epifuse.gemm.default
    return [[getattr(part.args[0], "target", None) is gemm for part in cat.args[0]] for cat in cats]


@pytest.mark.parametrize(("precision", "join_qkv", "batch"), [("bf16", False, 1), ("fp8", True, 2)])
def test_flux(precision, join_qkv, batch):
    torch.manual_seed(0)
    with mock.patch.multiple(flux, HEAD=32, HEADS=3, WIDTH=96), scaled_mm_on_cpu():
        model, data = flux.Slice(join_qkv).bfloat16().requires_grad_(False), flux.inputs(batch, (8, 24), "cpu")
        del model.single_blocks[1]
        exact = copy.deepcopy(model).float()
        if precision != "bf16":
            flux.quantise_layers(model, precision)
        record = plan(model, *data, check=False)
        assert race.fault(record.results, model(*data), exact(*(x.float() for x in data))) is None
    texts = [json.loads(op.args[0])["program"] for op in ops_of(record.graphs[0])]
    assert all(decision.fused for decision in record.decisions)
    # Q and K of the two streams and of the single block are normed and rotated in their matmuls.
    assert sum(text.count("torch.rsqrt") for text in texts if "torch.cat" in text) == 6
    # Q, K, V and the residual stream are written into their cats. So is GELU beside attention, in fp8.
    assert sorted(cats_of(record.graphs[0])) == [[False, True]] * (precision != "bf16") + [[True, True]] * 4
    if precision != "bf16":
        assert sum("F.gelu" in text and ".amax" in text for text in texts) == 3


def test_a_maximum_over_a_cat_is_taken_part_by_part():
    def fn(a, b, other):
        joined = torch.cat([other, (a @ b).relu()], -1)
        return joined, joined.abs().amax(), joined.float().sum(-1)

    record = plan(fn, normal(24, 16), normal(16, 320), normal(24, 8))
    assert ".amax" in record.decisions[0].program
    assert ".sum" in record.decisions[0].program


def test_work_is_pushed_through_a_cat_with_a_dynamic_last_part():
    def fn(a, c, b, table):
        return (torch.cat([a @ b, c @ b]) * table).unflatten(-1, (-1, 8))

    arguments = normal(8, 16), normal(20, 16), normal(16, 32), normal(28, 32)
    torch._dynamo.mark_dynamic(arguments[1], 0)
    torch._dynamo.mark_dynamic(arguments[3], 0)
    record = plan(fn, *arguments, dynamic=None)
    assert all("*" in decision.program for decision in record.decisions)
    assert "mul" not in work_left(record.graphs[0])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "work",
    [
        lambda x, order: x[order],
        lambda x, order: x[order[:3] - 4].float().sum(0),
        lambda x, order: x.flatten()[order] * 2,
        lambda x, order: x.argmax(keepdim=True),
    ],
    ids=["shuffle", "sum of some rows", "elements", "argmax of all"],
)
def test_work_that_mixes_the_parts_of_a_cat_is_not_done_part_by_part(work, dim):
    def fn(a, b, c, order):
        return work(torch.cat([a @ b, c @ b], dim), order)

    assert_equals_eager(fn, *(whole_numbers(8, 8) for _ in range(3)), torch.randperm(16 if dim == 0 else 8))


def test_work_after_a_cat_is_not_done_both_whole_and_in_parts():
    def fn(a, b, other):
        y = torch.cat([other, a @ b], -1).sin()
        return y / y.amax(-1, keepdim=True)

    assert "sin" not in programs(plan(fn, normal(24, 16), normal(16, 320), normal(24, 8)))


@pytest.mark.parametrize(
    ("name", "phase"), [("gpt2", "train"), ("qwen3", "train"), ("qwen3_decode", "infer"), ("flux", "infer")]
)
def test_hugging_face_models_run_as_in_eager(name, phase):
    torch.compiler.reset()
    model, *data = models.build(name, layers=1, device="cpu", small=True)
    record = DryRun(options=FORCE)
    with no_warnings():
        results = models.stepper(model.compiled(backend=record, dynamic=False), model, phase)(*data)
    assert record.decisions
    assert all(decision.fused for decision in record.decisions)
    assert models.fault(results, *models.references(model, phase, *data)) is None


@pytest.mark.parametrize(
    ("name", "pays"),
    [
        ("plain_4k", False),
        ("flux_mlp_up", True),
        ("lm_head_lse", True),
        ("decode_down", True),
        ("fp8_flux_down", True),
    ],
)
def test_what_pays(name, pays):
    (workload,) = (each for each in workloads.WORKLOADS if each.name == name)
    inputs = [torch.empty_like(x, device="cpu") for x in workload.inputs("meta")]
    assert [decision.fused for decision in plan_for_h100(workload.fn, *inputs).decisions] == [pays]


def test_true_float32_is_left_to_the_library():
    operands = empty(4096, 4096, dtype=torch.float32), empty(4096, 4096, dtype=torch.float32)
    assert not plan_for_h100(lambda a, b: (a @ b).relu(), *operands).decisions[0].fused


def test_work_that_merges_into_a_norm_is_left_to_it():
    record = plan_for_h100(lambda a, b: F.layer_norm((a @ b) * 2, (1024,)), empty(8192, 1024), empty(1024, 1024))
    assert not record.decisions[0].fused


@pytest.mark.parametrize(
    ("m", "n", "k", "pays"),
    [(3000, 3000, 1024, True), (3000, 3000, 1000, False), (256, 256, 32768, False), (8192, 768, 3072, True)],
)
def test_a_residual_does_not_pay_for_a_slower_product(m, n, k, pays):
    def fn(a, b, x):
        h = 2 * (a @ b) + x
        return h, F.layer_norm(h, (n,))

    assert plan_for_h100(fn, empty(m, k), empty(n, k).T, empty(m, n)).decisions[0].fused == pays


def test_a_bare_product_pays_beside_a_fused_one_or_after_a_cat():
    def fn(x, y, w):
        return F.gelu(F.linear(x, w)), F.linear(x, w * 2), F.linear(y, w), torch.cat([x, y], -1) @ w.repeat(2, 1)

    record = plan_for_h100(fn, empty(2, 1024, 2048), empty(2, 1024, 2048), empty(2048, 2048))
    assert [decision.fused for decision in record.decisions] == [True, True, False, True]


def test_views_that_the_compiler_takes_slowly_are_left_outside():
    def fn(a, b):
        return F.gelu(a @ b).view(3008, 4096).T.contiguous()

    (decision,) = plan_for_h100(fn, empty(4096, 1024), empty(1024, 3008)).decisions
    assert any("slow route" in stop for stop in decision.stops)
    assert decision.fused
    assert "F.gelu" in decision.program


def test_nothing_is_fused_on_the_cpu_unless_forced():
    record = plan(workloads.softcap, normal(8, 16), normal(16, 8), options={})
    assert "mm" in work_left(record.graphs[0])
    assert "no fast kernel for cpu" in record.decisions[0].reason
