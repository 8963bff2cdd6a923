"""The torch.compile pass on whole models, and its choice of what pays."""

import copy
import dataclasses
import random
from unittest import mock

import flux
import models
import pytest
import race
import torch
import torch.nn.functional as F
import workloads
from torch_helpers import FORCE, as_on_h100, normal, plan, plan_for_h100, scaled_mm_on_cpu, work_left


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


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
    programs = [decision.program for decision in record.decisions]
    assert all(decision.fused for decision in record.decisions)
    # Q and K of the two streams and of the single block are normed and rotated in their matmuls.
    assert sum(text.count("torch.rsqrt") for text in programs if "torch.cat" in text) == 6
    # Q, K, V and the residual stream are written into their cats, and so is GELU beside attention.
    assert sorted(cats_of(record.graphs[0])) == [[False, True], *[[True, True]] * 4]
    if precision != "bf16":
        assert sum("F.gelu" in text and ".amax" in text for text in programs) == 3


def test_a_maximum_over_a_cat_is_taken_part_by_part():
    def fn(a, b, other):
        joined = torch.cat([other, (a @ b).relu()], -1)
        return joined, joined.abs().amax(), joined.float().sum(-1)

    record = plan(fn, normal(24, 16), normal(16, 320), normal(24, 8))
    assert ".amax" in record.decisions[0].program
    assert ".sum" in record.decisions[0].program


def test_work_is_pushed_through_a_cat_with_a_dynamic_last_part():
    def fn(a, c, b, table):
        return (torch.cat([a @ b, c @ b]) * table).unflatten(-1, (-1, 8)).flip(0)

    arguments = normal(8, 16), normal(20, 16), normal(16, 32), normal(28, 32)
    torch._dynamo.mark_dynamic(arguments[1], 0)
    torch._dynamo.mark_dynamic(arguments[3], 0)
    plan(fn, *arguments, dynamic=None)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_hugging_face_models_train_as_in_eager(name):
    model, *data = models.build(name, layers=1, device="cpu", small=True)
    record = plan(model, *data, check=False)
    assert all(decision.fused for decision in record.decisions)
    results = models.stepper(record.compiled, model, "train")(*data)
    assert models.fault(results, *models.references(model, "train", *data)) is None


@pytest.mark.parametrize(
    ("name", "pays"),
    [
        ("plain_4k", False),
        ("flux_mlp_up", True),
        ("lm_head_lse", True),
        ("decode_down", False),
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
    ("m", "n", "k", "pays"), [(3000, 3000, 1024, True), (3000, 3000, 1000, False), (256, 256, 32768, False)]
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


@dataclasses.dataclass
class Step:
    function: object
    operands: list


def random_function(seed, rows=12, columns=24):
    """A DAG of matmuls, pointwise work, views, reductions, cats and opaque ops, on [rows, columns] tensors."""
    chance = random.Random(seed)
    kinds = [
        (1, lambda w, x: x @ w),
        (2, lambda w, x, y: torch.addmm(y, x, w)),
        (1, lambda w, x: F.gelu(x)),
        (1, lambda w, x: x.tanh() * w[0]),
        (2, lambda w, x, y: x + y),
        (2, lambda w, x, y: x * y.sigmoid()),
        (2, lambda w, x, y: x - y.mean(0)),
        (2, lambda w, x, y: x * y.amax(-1, keepdim=True).tanh()),
        (1, lambda w, x: x.cumsum(0) / rows),
        (1, lambda w, x: x.T.contiguous().view(rows, columns)),
        (1, lambda w, x: x.view(rows, -1, 4).softmax(-1).flatten(1)),
        (2, lambda w, x, y: torch.cat([x[:, 0::2], y[:, columns // 2 :]], -1)),
        (2, lambda w, x, y: torch.cat([x[:4], y[4:]]).sin()),
        (1, lambda w, x: x.logsumexp(0).expand(rows, -1)),
    ]
    steps = []
    for index in range(chance.randint(5, 10)):
        arity, function = chance.choices(kinds, [4, 2] + [1] * (len(kinds) - 2))[0] if index else kinds[0]
        steps.append(Step(function, [chance.randint(max(0, index - 2), index) for _ in range(arity)]))
    returned = chance.sample(range(1, len(steps)), 2)

    def fn(x, w):
        values = [x]
        for step in steps:
            values.append(step.function(w, *(values[i] for i in step.operands)))
        return values[-1], values[returned[0]].sum(1), values[returned[1]] * 2

    return fn, torch.randn(rows, columns), torch.randn(columns, columns) / columns**0.5


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    torch.manual_seed(seed)
    fn, x, w = random_function(seed)
    if seed % 3:
        record = plan(fn, x.requires_grad_(seed % 3 == 1), w, options=FORCE)
        assert not {"mm", "addmm"} & {name for graph in record.graphs for name in work_left(graph)}
    else:  # some are fused and some not
        with as_on_h100():
            plan(fn, x.requires_grad_(), w, options={})
