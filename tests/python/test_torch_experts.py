"""Mixtures of experts in the torch.compile pass."""

import copy
import functools
import re

import layer_workloads
import pytest
import torch
import torch.nn.functional as F
import transformers
from test_torch_compile import last_line, python
from torch_helpers import (
    FORCE,
    QUICK_CPP,
    assert_as_good_as_eager,
    assert_equals_eager,
    empty,
    no_warnings,
    normal,
    ops_of,
    plan,
    programs,
    step,
    whole_numbers,
    widened,
    work_left,
)

import epifuse.torch
from epifuse.torch._dry_run import DryRun
from epifuse.torch._nodes import op_name
from manual import ROOT


def assert_as_close_as_eager(results, eager, exact):
    for got, want, truth in zip(results, eager, exact, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert (got - truth).norm() <= 1.5 * (want - truth).norm() + 1e-6


def atomic_additions(graph):
    def adds(node):
        return op_name(node) in ("scatter_add", "index_add") or (
            op_name(node) == "index_put" and node.args[3:] == (True,)
        )

    return list(filter(adds, graph.graph.nodes))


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
    assert re.search(r"_grouped_mm\(in\d\[in\d\],", programs(record))
    assert len(re.findall(r"_grouped_mm\(in\d, in\d\[in\d\],", programs(record))) == grad
    assert "sum" not in work_left(record.graphs[0])
    assert not any(map(atomic_additions, record.graphs))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_one_graph_trains_any_number_of_tokens(is_checkpointed):
    def layer(*arguments):
        if is_checkpointed:
            return torch.utils.checkpoint.checkpoint(layer_workloads.experts_separate, *arguments, use_reentrant=False)
        return layer_workloads.experts_separate(*arguments)

    first, second = (layer_inputs(2, tokens=tokens, grad=True) for tokens in (20, 37))
    for by_token in first[:3]:
        torch._dynamo.mark_dynamic(by_token, 0)
    record = plan(layer, *first, dynamic=None, check=False)
    exact = step(layer_workloads.experts_reference, list(map(widened, second)))
    assert_as_close_as_eager(step(record.compiled, second), step(layer, second), exact)
    assert len(record.graphs) == 2
    assert all(decision.fused for decision in record.decisions)
    assert not any(map(atomic_additions, record.graphs))


def routed(x, chosen, w):
    """Each sorted row's slot, and its product."""
    ids, order = chosen.flatten().sort(stable=True)
    return order, torch._grouped_mm(x[order // chosen.shape[1]], w, layer_workloads.group_ends(ids, len(w)))


def small_layer(tokens=6, top_k=3):
    return whole_numbers(tokens, 16, most=1), torch.randint(4, (tokens, top_k)), whole_numbers(4, 16, 16, most=1)


COMBINES = {
    "index_add": (True, lambda x, order, y: x.index_add(0, order // 3, y)),
    "scatter_add": (True, lambda x, order, y: (x * 0).scatter_add(0, (order // 3)[:, None].expand_as(y), y)),
    "tokens": (True, lambda x, order, y: x.index_put((torch.arange(6).repeat_interleave(3)[order],), y, True)),
    "index_copy": (True, lambda x, order, y: torch.empty_like(y).index_copy(0, order, y).view(6, 3, 16).sum(1)),
    "argsort": (True, lambda x, order, y: y[order.argsort()].view(6, 3, 16).sum(1)),
    "uneven": (False, lambda x, order, y: x.index_add(0, order // 4, y)),
    "no permutation": (False, lambda x, order, y: x.index_add(0, order.clamp(max=7) // 3, y)),
    "some rows": (False, lambda x, order, y: x.index_add(0, order[:12] // 3, y[:12])),
}


@pytest.mark.parametrize(("is_proven", "combine"), COMBINES.values(), ids=COMBINES)
def test_a_combine_gathers_only_where_the_graph_proves_a_permutation(is_proven, combine):
    record = assert_equals_eager(lambda x, chosen, w: combine(x, *routed(x, chosen, w)), *small_layer())
    assert bool(atomic_additions(record.graphs[0])) != is_proven
    assert sum(op_name(node) == "sort" for node in record.graphs[0].graph.nodes if node.users) == 1


def test_tokens_are_quantised_once_each_and_the_scaled_products_are_fused():
    e4m3, f32 = torch.float8_e4m3fn, torch.float32
    weights = [empty(128, 1536, 2048, dtype=e4m3), empty(128, 1536, dtype=f32)]
    weights += [empty(128, 2048, 768, dtype=e4m3), empty(128, 2048, dtype=f32)]
    tokens = empty(4096, 2048), empty(4096, 8, dtype=torch.int64), empty(4096, 8)
    record = epifuse.torch.explain(layer_workloads.experts_fp8, *tokens, *weights, arch="sm_90a")
    assert [decision.fused for decision in record.decisions] == [True, True]
    assert "_scaled_grouped_mm(in0[in1]," in programs(record)


@pytest.mark.parametrize("dim", [0, 1])
def test_only_work_by_row_goes_before_the_gather(dim):
    def fn(x, rows, w, ends):
        picked = x[rows]
        return torch._grouped_mm(picked - picked.amax(dim, keepdim=True), w, ends)

    x, _, w = small_layer()
    x[5] = 7  # no row picks it
    record = assert_equals_eager(fn, x, torch.randint(5, (12,)), w, torch.tensor([3, 3, 7, 12], dtype=torch.int32))
    amax = record.graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.amax.default)[0]
    assert len(amax.args[0].meta["val"]) == (6 if dim == 1 else 12)


@pytest.mark.parametrize(
    "work",
    [torch.relu, torch.clone, lambda x: x.repeat(1, 1), lambda x: torch.zeros_like(x) + x, lambda x: F.pad(x, (0, 0))],
    ids=["relu", "clone", "repeat", "add zeros", "pad"],
)
@pytest.mark.parametrize(("writer", "grad"), [("graph", False), ("graph", True), ("caller", True)])
def test_the_tokens_may_be_overwritten_before_the_backward_pass(work, writer, grad):
    def layer(x, rows, w, ends):
        y = torch._grouped_mm(work(x.flatten(0, 1))[rows], w, ends)
        if writer == "graph":
            x.mul_(2)
        return y

    def run(f, *arguments):
        y = f(tokens := x.view(2, 3, 16) * 1, *arguments)
        if writer == "caller":
            tokens.mul_(2)
        return y

    x, _, w = small_layer()
    arguments = torch.randint(6, (16,)), w.requires_grad_(), torch.tensor([0, 8, 8, 16], dtype=torch.int32)
    x.requires_grad_(grad)
    ours, eager = (step(functools.partial(run, f), arguments) for f in (compiled(layer, "cpu"), layer))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


def test_tokens_that_are_returned_may_be_overwritten_too():
    def layer(x, rows, w, ends):
        tokens = x + 1
        return tokens, torch._grouped_mm(tokens[rows], w, ends)

    def run(f, *arguments):
        tokens, y = f(*arguments)
        tokens.mul_(2)
        return y

    x, _, w = small_layer()
    arguments = x, torch.randint(6, (16,)), w.requires_grad_(), torch.tensor([0, 8, 8, 16], dtype=torch.int32)
    ours, eager = (step(functools.partial(run, f), arguments) for f in (compiled(layer, "cpu"), layer))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("writer", ["graph", "caller"])
def test_the_residual_may_be_overwritten_before_the_backward_pass(writer, top_k):
    def layer(x, chosen, w):
        order, y = routed(x, chosen, w)
        y = F.silu(x.index_add(0, order // top_k, (y / 4).tanh()))
        if writer == "graph":
            x.add_(3)
        return y

    def run(f, *arguments):
        y = f(tokens := x.clone(), *arguments)
        if writer == "caller":
            tokens.add_(3)
        return y.sum()

    x, chosen, w = small_layer(top_k=top_k)
    arguments = chosen, w.requires_grad_()
    ours, eager = (step(functools.partial(run, f), arguments)[1] for f in (compiled(layer, "cpu"), layer))
    assert (ours - eager).norm() < 0.02 * eager.norm()


def test_a_returned_inverse_is_the_users_own():
    def layer(x, chosen, w):
        order, y = routed(x, chosen, w)
        return y, order, (inverse := order.argsort()), inverse.argsort()

    def run(f, *arguments):
        y, order, *inverses = f(*arguments)
        return y, order, *(inverse.add_(100) for inverse in inverses)

    x, chosen, w = small_layer()
    arguments = x.requires_grad_(), chosen, w
    ours, eager = (step(functools.partial(run, f), arguments) for f in (compiled(layer, "cpu"), layer))
    torch.testing.assert_close(ours[1:], eager[1:], rtol=0.02, atol=0.1)


def test_an_inverse_that_is_split_and_joined_is_the_users_own_too():
    def layer(x, chosen, w):
        order, y = routed(x, chosen, w)
        return y, *(torch.cat(order.argsort().view(2, 9).split([n, 9 - n], 1), 1) for n in (3, 4))

    torch.compiler.reset()
    _, first, second = torch.compile(layer, backend="epifuse", options=FORCE)(*small_layer())
    assert first.add_(100).equal(second + 100)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_bias_trains_on_any_number_of_rows_whoever_multiplies(rows):
    def fn(x, ids, w, bias, ends):
        return torch._grouped_mm(x, w, ends) + bias[ids.sort().values]

    ends, bias = torch.tensor([0, 0, rows, rows], dtype=torch.int32), whole_numbers(4, 16).requires_grad_()
    given = whole_numbers(rows, 16), torch.full([rows], 2), whole_numbers(4, 16, 16), bias, ends
    (assert_equals_eager if rows == 1 else plan)(fn, *given)
    torch.compiler.reset()
    assert_as_good_as_eager(step(torch.compile(fn, backend="epifuse"), given), fn, given)


def test_a_mask_that_spreads_one_token_over_the_rows_is_kept():
    def fn(x, row, ids, w):
        ids = ids.sort().values
        ends, is_dropped = torch.histc(ids.float(), 4, 0, 3).cumsum(0).int(), (ids >= 4)[:, None]
        return torch.where(is_dropped, 0, torch._grouped_mm(torch.where(is_dropped, 0, x[row]), w, ends))

    assert_equals_eager(fn, whole_numbers(1, 16), torch.tensor([0]), torch.arange(8) % 5, whole_numbers(4, 16, 16))


def test_scatters_that_cast_are_not_interleaved():
    def fn(x, w):
        zeros = torch.zeros_like(y := x @ w / 4)
        return zeros.int().slice_scatter(y[:, :8], 1, 0, None, 2) + zeros.slice_scatter(y[:, 8:], 1, 1, None, 2)

    assert_equals_eager(fn, whole_numbers(8, 16), whole_numbers(16, 16))


def test_the_gradient_of_a_bias_takes_negative_ids_and_keeps_a_nan_to_its_expert():
    def fn(x, ids, w, bias, ends, factor):
        return (torch._grouped_mm(x, w, ends) + bias[ids.sort().values]) * factor

    ids, ends = torch.tensor([0, -1, 3, 0, -4, 1, 3, 3]), torch.tensor([2, 2, 5, 8], dtype=torch.int32)
    factor = torch.zeros(8, 1, dtype=torch.bfloat16).index_fill(0, torch.tensor([1, 2]), 1)
    factor[4] = torch.nan
    bias = whole_numbers(4, 16).requires_grad_()
    record = assert_equals_eager(fn, whole_numbers(8, 16), ids, whole_numbers(4, 16, 16), bias, ends, factor)
    assert record.results[1].isnan().any(1).tolist() == [False, True, False, False]
    assert not atomic_additions(record.graphs[1])


def compiled(fn, device):
    """Through Inductor's code generation on a GPU."""
    torch.compiler.reset()
    backend = {"backend": "epifuse", "options": FORCE} if device == "cuda" else {"backend": DryRun(options=FORCE)}
    return torch.compile(fn, fullgraph=True, dynamic=False, **backend)


def test_empty_experts_nans_and_foreign_rows_stay_where_they_are(device):
    x, _, share, gate_up, down = (t.detach().to(device) for t in layer_inputs(1, top_k=2))
    # Tokens 0 to 9 go to experts 0 and 1, and the others to 2 and 5, but for the last, which is another rank's.
    index = torch.tensor([[0, 1]] * 10 + [[2, 5]] * 9 + [[10, 10]], device=device)
    x[0] = x[19] = gate_up[3] = down[9] = torch.nan
    arguments = x.requires_grad_(), index, share.requires_grad_(), gate_up.requires_grad_(), down.requires_grad_()
    layer = compiled(layer_workloads.experts_joined, device)
    with no_warnings():
        y, dx, dshare, *dweights = results = step(layer, arguments)
    for by_token in (y, dx, dshare):
        assert by_token.isnan().any(1).tolist() == [True] + [False] * 19
        assert not by_token[19].any()
    for dw in dweights:
        assert dw.isnan().flatten(1).any(1).tolist() == [True, True] + [False] * 8
        assert dw.flatten(1).any(1).nonzero().flatten().tolist() == [0, 1, 2, 5]
    torch.testing.assert_close(step(layer, arguments), results, rtol=0, atol=0, equal_nan=True)


def test_bad_offsets_and_indices_are_errors():
    layer = compiled(lambda x, rows, w, ends: torch._grouped_mm(x[rows], w, ends).relu(), "cpu")
    x, _, w = small_layer()
    for last_row, ends in [(6, [1, 2, 3, 8]), (5, [1, 5, 3, 8]), (5, [1, 2, 3, 9])]:
        with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|decrease or overrun"):
            layer(x, torch.tensor([0] * 7 + [last_row]), w, torch.tensor(ends, dtype=torch.int32))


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
    assert "[:, 1::2]" in next(x.program for x in record.decisions if x.backward and "cat" in x.program)


def experts_of(family, experts, top_k, width, inner):
    """A block of transformers' with its router."""
    sizes = {"hidden_size": width, "num_experts_per_tok": top_k, "num_hidden_layers": 1, "vocab_size": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    if family == "qwen3_moe":
        config = transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=inner, num_experts=experts)
    else:
        config = transformers.GptOssConfig(**sizes, intermediate_size=inner, num_local_experts=experts)
    model = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm", dtype=torch.bfloat16)
    return model.layers[0].mlp


REAL_SIZES = {"qwen3_moe": (128, 8, 2048, 768), "gpt_oss": (32, 4, 2880, 2880)}


@pytest.mark.parametrize(
    ("family", "tokens"), [("qwen3_moe", 1), ("qwen3_moe", 4096), ("gpt_oss", 16), ("gpt_oss", 4096)]
)
def test_by_default_every_grouped_matmul_of_transformers_is_ours(family, tokens):
    with torch.device("meta"):
        block, x = experts_of(family, *REAL_SIZES[family]), empty(1, tokens, REAL_SIZES[family][2], grad=True)
    with no_warnings():
        decisions = epifuse.torch.explain(block, x, arch="sm_90a").decisions
    assert [decision.fused for decision in decisions if "grouped" in decision.matmul] == [True] * 6


def experts_and_arguments(family, tokens, sizes, device):
    with torch.device(device):
        experts = experts_of(family, *sizes).experts
        index, share = layer_workloads.routing(tokens, *sizes[:2], uneven=True)
        for parameter in experts.parameters():
            torch.nn.init.normal_(parameter, std=sizes[2] ** -0.5)
        return experts, (normal(tokens, sizes[2], grad=True), index, share.requires_grad_())


def in_float32(experts, arguments):
    exact = copy.deepcopy(experts).float()
    return step(exact, list(map(widened, arguments)), exact)


@pytest.mark.parametrize("family", REAL_SIZES)
def test_transformers_experts_are_as_close_to_float32_as_eager(family):
    experts, arguments = experts_and_arguments(family, 24, (4, 2, 32, 16), "cpu")
    record = plan(experts, *arguments, check=False)
    assert [decision.fused for decision in record.decisions] == [True] * 6
    assert not any(map(atomic_additions, record.graphs))
    assert_as_close_as_eager(record.results, step(experts, arguments, experts), in_float32(experts, arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_SIZES)
def test_transformers_experts_on_the_gpu_are_ours_and_as_close_to_float32_as_inductor(family):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("by default only Hopper's matmuls are fused")
    torch.compiler.reset()
    experts, arguments = experts_and_arguments(family, 1024, REAL_SIZES[family], "cuda")
    ours = torch.compile(experts, backend="epifuse", fullgraph=True)
    with no_warnings():
        results = step(ours, arguments, experts)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert all(map(torch.equal, step(ours, arguments, experts), results))
    names = [event.name for event in profile.events()]
    assert sum(name.startswith("epifuse::") for name in names) >= 6
    assert "aten::_grouped_mm" not in names
    inductors = step(torch.compile(experts, fullgraph=True), arguments, experts)
    for got, theirs, truth in zip(results, inductors, in_float32(experts, arguments), strict=True):
        assert (got - truth).norm() <= 1.1 * (theirs - truth).norm()


RANK = f"""
    import json, sys, torch, torch.distributed as dist
    sys.path[:0] = {[str(ROOT / "tests" / "python"), str(ROOT / "bench")]}
    import epifuse.torch, layer_workloads, manual

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
    page = (manual.ROOT / "docs" / "experts.md").read_text()
    exec(next(block for block in manual.fence("python").findall(page) if "all_to_all" in block))
    layer = torch.compile(parallel_layer, backend="epifuse", fullgraph=True, options={FORCE | QUICK_CPP})

    torch.manual_seed(0)
    counts, own = [], slice(2 * rank, 2 * rank + 2)
    for experts in [0, 1, 2, 3], [0, 1], [1, 2, 3], [2, 3]:  # twice a rank gets no rows
        x, seeds, shares = torch.randn(2, 12, 16), torch.randn(2, 12, 16), torch.rand(2, 12, 2)
        chosen = torch.tensor(experts)[torch.rand(2, 12, len(experts)).topk(2).indices]
        weights = torch.randn(4, 32, 16) / 4, torch.randn(4, 16, 16) / 4
        whole = [t.bfloat16().float().requires_grad_() for t in (x, shares, *weights)]
        flat = [t.flatten(0, 1) for t in (whole[0], chosen, whole[1])]
        wanted = layer_workloads.experts_reference(*flat, *whole[2:]).view_as(x)
        wanted = [wanted, *torch.autograd.grad(wanted, whole, seeds)]
        leaves = [t[part].detach().bfloat16().requires_grad_() for t, part in zip(whole, [rank, rank, own, own])]
        with torch.profiler.profile() as profile, torch._dynamo.config.patch(error_on_recompile=True):
            y = layer(leaves[0], chosen[rank], *leaves[1:], dist.group.WORLD)
            got = [y, *torch.autograd.grad(y, leaves, seeds[rank].bfloat16())]
        for ours, theirs, part in zip(got, wanted, [rank, rank, rank, own, own]):
            assert (ours - theirs[part]).norm() <= 0.02 * theirs[part].norm()
        counts.append(sum(event.name.startswith("epifuse::gemm_") for event in profile.events()))
    print(json.dumps([counts, epifuse.torch._op._warn_of_slow_path.cache_info().currsize]))
    dist.destroy_process_group()
"""


def test_the_manuals_expert_parallelism_on_two_ranks(tmp_path):
    ranks = [python(RANK, tmp_path, str(rank), tmp_path / "store") for rank in range(2)]
    try:
        assert [last_line(rank) for rank in ranks] == [[[6] * 4, 0]] * 2
    finally:
        for rank in ranks:
            rank.kill()
