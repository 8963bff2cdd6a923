"""Mixtures of experts in the torch.compile pass."""

import copy
import re

import layer_workloads
import pytest
import torch
import transformers
from torch_helpers import normal, ops_of, plan, programs, step, whole_numbers, work_left


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_as_close_as_eager(results, eager, exact):
    for got, want, truth in zip(results, eager, exact, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert (got - truth).norm() <= 1.5 * (want - truth).norm() + 1e-6


def layer_inputs(weights, top_k=8, tokens=20, grad=False):
    shapes = [(10, 64 // weights, 16)] * weights + [(10, 16, 32)]
    index, share = layer_workloads.routing(tokens, 10, top_k)
    tensors = [normal(tokens, 16), share, *(layer_workloads.weight(*shape) for shape in shapes)]
    x, *rest = (tensor.requires_grad_(grad) for tensor in tensors)
    return x, index, *rest


@pytest.mark.parametrize(
    ("fn", "weights"), [(layer_workloads.experts_joined, 1), (layer_workloads.experts_separate, 2)], ids=["1", "2"]
)
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_a_layer_of_experts(fn, weights, grad):
    arguments = layer_inputs(weights, grad=grad)
    record = plan(fn, *arguments, check=False)
    wide = [x.detach().float().requires_grad_(grad) if x.is_floating_point() else x for x in arguments]
    assert_as_close_as_eager(record.results, step(fn, arguments), step(layer_workloads.experts_reference, wide))
    assert all(decision.fused for decision in record.decisions)
    assert len(ops_of(record.graphs[0])) == 2
    if not grad:  # no sorted copy of the tokens is made, and no reduction combines the experts
        assert re.search(r"_grouped_mm\(in\d\[in\d\],", programs(record))
        assert "sum" not in work_left(record.graphs[0])


def test_a_mask_of_the_tokens_that_shows_in_the_result_is_kept():
    def fn(x, rows, hidden, w, ends):
        return torch._grouped_mm(x[rows].masked_fill(hidden, 0), w, ends) + 1

    ends, rows = torch.tensor([3, 3, 12], dtype=torch.int32), torch.randint(5, (12,))
    record = plan(fn, whole_numbers(5, 16), rows, rows[:, None] > 2, whole_numbers(3, 16, 8), ends)
    assert "where" in work_left(record.graphs[0])


def test_the_gradient_of_interleaved_gates_is_written_by_the_op():
    def fn(x, w, down):
        y = x @ w
        return (y[:, 0::2].clamp(max=2).sigmoid() * (y[:, 1::2] + 1)) @ down

    record = plan(fn, normal(24, 16, grad=True), normal(16, 64, scale=0.25), normal(32, 16))
    assert work_left(record.graphs[1]) == []


SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    "config",
    [
        transformers.Qwen3MoeConfig(
            **SIZES, vocab_size=32, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2
        ),
        transformers.GptOssConfig(
            **SIZES, vocab_size=32, intermediate_size=16, num_local_experts=4, num_experts_per_tok=2
        ),
    ],
    ids=["qwen3_moe", "gpt_oss"],
)
def test_every_grouped_matmul_of_transformers_experts_is_fused(config):
    model = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm", dtype=torch.bfloat16)
    experts = model.layers[0].mlp.experts
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    index, share = layer_workloads.routing(24, 4, 2)
    arguments = normal(24, 32, grad=True), index, share.requires_grad_()
    record = plan(experts, *arguments, check=False)
    assert [decision.fused for decision in record.decisions] == [True] * 6

    exact = copy.deepcopy(experts).float()
    wide = [x.detach().float().requires_grad_() if x.is_floating_point() else x for x in arguments]
    assert_as_close_as_eager(record.results, step(experts, arguments, experts), step(exact, wide, exact))
