"""Quantised models under torch.compile: decoded weights, the matmuls that Inductor hides, and block-scaled fp8."""

import contextlib
import inspect
from unittest import mock

import layer_workloads
import pytest
import torch
import torch.nn.functional as F
from torch._inductor import decomposition
from torch_helpers import (
    FORCE,
    assert_equals_eager,
    assert_whole,
    empty,
    no_warnings,
    normal,
    ops_of,
    plan,
    plan_for_h100,
    programs,
    whole_numbers,
    work_left,
)

import epifuse.torch
from epifuse.torch._dry_run import DryRun
from epifuse.torch._op import launcher

M, N, K = 8, 48, 256
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def codes(*shape, dtype=torch.uint8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def low_first(q):
    return torch.stack([q & 15, q >> 4], -1).flatten(-2)


def int8_by_group(q, scale):
    return (q.unflatten(1, (-1, 32)) * scale[..., None]).flatten(1).to(BF16)


def fp8_by_feature(q, scale):
    return (q.float() * scale).to(BF16)


def int4_with_zeros(q, scale, zero):
    nibbles = torch.stack([q >> 4, q & 15], -1).view(N, -1, 128)
    return ((nibbles.to(BF16) - zero[..., None]) * scale[..., None]).flatten(1)


def signed_int4(q):
    q = q.view(torch.int8)
    return torch.stack([q << 4 >> 4, q >> 4], -1).flatten(1).to(BF16)


def words_by_shifts(q, scale):
    nibbles = (q[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=q.device)) & 15
    return (nibbles.flatten(1) - 8).to(BF16) * scale.repeat_interleave(64, 1)


def words_by_slices(q, scale):
    nibbles = q.new_zeros(N, K)
    for at in range(8):
        nibbles[:, at::8] = (q >> 4 * at) & 15
    return (nibbles - 8).to(torch.int8).to(BF16) * scale


def bytes_by_columns(q):
    pairs = torch.empty(N, K // 2, 2, dtype=BF16, device=q.device)
    pairs[..., 1], pairs[..., 0] = q & 15, q >> 4
    return pairs.flatten(1)


def nf4(q, table, scale):
    return (table[low_first(q).long()].view(-1, 64) * scale[:, None]).view(N, K).to(BF16)


def pairs_from_a_table(q, table):
    return F.embedding(q.int(), table).flatten(1)


def mxfp4(blocks, exponents):
    values = torch.tensor(E2M1, dtype=BF16, device=blocks.device)[low_first(blocks).int()]
    return torch.ldexp(values, exponents.int()[..., None] - 127).flatten(-2).to(BF16)


DECODINGS = {
    int8_by_group: lambda: (codes(N, K, dtype=torch.int8), torch.randn(N, K // 32)),
    fp8_by_feature: lambda: (normal(N, K).to(E4M3), torch.randn(N, 1)),
    int4_with_zeros: lambda: (codes(N, K // 2), normal(N, K // 128), normal(N, K // 128, scale=4)),
    signed_int4: lambda: (codes(N, K // 2),),
    words_by_shifts: lambda: (codes(N, K // 8, dtype=torch.int32), normal(N, K // 64)),
    words_by_slices: lambda: (codes(N, K // 8, dtype=torch.int32), normal(N, 1)),
    bytes_by_columns: lambda: (codes(N, K // 2),),
    nf4: lambda: (codes(N * K // 2), torch.randn(16), torch.rand(N * K // 64)),
    pairs_from_a_table: lambda: (codes(N, K // 2), normal(256, 2)),
    mxfp4: lambda: (codes(N, K // 32, 16), codes(N, K // 32) % 16 + 120),
}


@pytest.mark.parametrize("decode", DECODINGS)
def test_a_decoded_weight_has_eagers_bits_and_no_dense_copy(decode, device):
    """The identity's product is the weight."""
    arguments = [x.to(device) for x in (torch.eye(K, dtype=BF16), *DECODINGS[decode]())]
    record = assert_equals_eager(lambda x, *stored: F.linear(x, decode(*stored)), *arguments)
    assert_whole(record)
    assert "weight decoding" in record.decisions[0].fused_work
    (op,) = ops_of(record.graphs[0])
    fakes = [node.meta["val"] for node in op.args[1]]
    operands = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in fakes]
    assert "B decoded in registers" in launcher(op.args[0]).fused._program.explain((*operands,), {}, "sm_90a")


@pytest.mark.skipif(bool(torch.ldexp(torch.zeros(1), torch.tensor(128)).isnan()), reason="this PyTorch's does not")
def test_ldexp_reaches_the_ends_of_its_range():
    def fn(x, q, exponents):
        return F.linear(x, torch.ldexp(low_first(q).to(BF16) / 2, exponents).to(BF16))

    q, exponents = torch.full((2, 16), 0x10, dtype=torch.uint8), torch.tensor([[128], [-127]], dtype=torch.int32)
    record = plan(fn, torch.eye(32, dtype=BF16), q, exponents, check=False)
    assert_whole(record)
    assert record.results[0][:2].tolist() == [[0, 0], [2.0**127, 2.0**-128]]


def test_experts_in_mxfp4_as_transformers_decodes_them(device):
    from transformers.integrations import mxfp4 as integration

    def experts(x, blocks, exponents, ends):
        return torch._grouped_mm(x, integration._convert_moe_packed_tensors(blocks, exponents), ends).relu()

    stored = codes(3, N, 2, 16), codes(3, N, 2) % 4 + 126, torch.tensor([5, 5, 24], dtype=torch.int32)
    record = assert_equals_eager(experts, *(x.to(device) for x in (whole_numbers(24, 64), *stored)))
    assert_whole(record)
    assert "minimum" not in programs(record)


def test_weights_that_share_their_tokens_are_decoded_in_one_op():
    def swiglu(x, gate, up, scale):
        return F.silu(F.linear(x, words_by_shifts(gate, scale))) * F.linear(x, words_by_shifts(up, scale))

    gate, scale = DECODINGS[words_by_shifts]()
    assert_whole(plan(swiglu, normal(M, K), gate, gate.flip(0), scale))


def test_each_product_of_a_shared_weight_decodes_it():
    def fn(x, y, q, scale):
        weight = words_by_shifts(q, scale)
        return F.linear(x, weight), F.linear(y, weight), F.linear(y.relu(), words_by_shifts(q, scale))

    record = plan(fn, normal(M, K), normal(3, K), *DECODINGS[words_by_shifts]())
    assert work_left(record.graphs[0]) == ["relu"]


def test_a_weight_that_is_stored_anyway_is_read_where_it_lies():
    def fn(x, q, scale):
        weight = words_by_shifts(q, scale)
        return F.linear(x, weight).relu(), weight

    assert ">>" not in programs(plan(fn, normal(M, K), *DECODINGS[words_by_shifts]()))


def test_a_scale_that_the_tokens_use_too_has_one_set_of_bits():
    def fn(x, q, logarithm):
        scale = logarithm.exp()
        return F.linear(x / scale, q * scale)

    text = programs(plan(fn, normal(M, K), codes(N, K, dtype=torch.int8), normal(K)))
    assert "decoded" in text
    assert "exp" not in text


def test_a_buffer_that_is_not_filled_is_not_taken_for_interleaved_codes():
    def fn(x, q):
        weight = torch.ones(N, K, dtype=BF16)
        weight[:, 0::4], weight[:, 1::4] = q & 15, q >> 4
        return F.linear(x, weight)

    assert_equals_eager(fn, whole_numbers(M, K), codes(N, K // 4))


def test_a_negative_code_is_an_error_where_it_is_in_eager_mode():
    def fn(x, q, table):
        return F.linear(x, F.embedding(q.int(), table)[..., 0])

    x, q, table = normal(M, K), codes(N, K, dtype=torch.int8), normal(128, 1)
    record = plan(fn, x, q.clamp(min=0), table)
    assert_whole(record)
    with torch.no_grad(), pytest.raises(IndexError):
        record.compiled(x, q, table)


def test_gradients_pass_a_frozen_narrow_weight():
    def qlora(x, q, scale, down, up):
        return F.linear(x, words_by_shifts(q, scale)) + F.linear(F.linear(x, down), up)

    adapter = normal(8, K, grad=True), normal(N, 8, grad=True)
    plan(qlora, normal(M, K, grad=True), *DECODINGS[words_by_shifts](), *adapter)


def test_any_number_of_tokens_shares_one_graph():
    x, stored = normal(M, K), DECODINGS[int4_with_zeros]()
    torch._dynamo.mark_dynamic(x, 0)
    record = plan(lambda x, *stored: F.linear(x, int4_with_zeros(*stored)).relu(), x, *stored, dynamic=None)
    x = whole_numbers(19, K)
    with torch.no_grad():
        torch.testing.assert_close(record.compiled(x, *stored), F.linear(x, int4_with_zeros(*stored)).relu())
    assert_whole(record)


# What Inductor rewrites first


def int8_mlp(x, residual, *weights):
    return layer_workloads.mlp_of(layer_workloads.int8_linear)(x, residual, *weights)


def int8_mlp_inputs(*rows, width=64, inner=96):
    weights = [(codes(n, k, dtype=torch.int8), normal(n, scale=0.002)) for n, k in ((2 * inner, width), (width, inner))]
    return normal(*rows, width), normal(*rows, width), *weights[0], *weights[1]


@contextlib.contextmanager
def one_row_becomes_a_sum():
    """Inductor spares only the CPU this decomposition, and tells it by the operand's device."""
    originals = {function: function.__code__ for function in map(inspect.unwrap, (decomposition.mm, decomposition.bmm))}
    for function, code in originals.items():
        function.__code__ = code.replace(co_consts=tuple(() if x == ("cpu", "mps") else x for x in code.co_consts))
    try:
        yield {"coordinate_descent_tuning": True}
    finally:
        for function, code in originals.items():
            function.__code__ = code


@pytest.mark.parametrize("rows", [(M,), (2, 5)])
def test_inductors_int8_pattern_is_fused(rows):
    assert_whole(plan(int8_mlp, *int8_mlp_inputs(*rows)), ops=2)


def test_a_matmul_that_became_a_sum_is_fused():
    with one_row_becomes_a_sum() as options:
        record = plan(int8_mlp, *int8_mlp_inputs(1), options=FORCE | options)
    assert [decision.matmul[:3] for decision in record.decisions] == ["sum", "sum"]
    assert_whole(record, ops=2)


def test_a_dense_matmul_that_became_a_sum_stays_one():
    with one_row_becomes_a_sum() as options:
        record = plan(F.linear, normal(1, K), normal(N, K), options=FORCE | options)
    assert [decision.reason for decision in record.decisions] == ["Inductor turns it into a sum"]


def test_a_sum_is_fused_only_where_that_beats_inductors_one_pass_over_the_codes():
    def fn(x, large, small, experts, chosen):
        picked = experts[chosen].to(BF16).mT
        return F.linear(x, large.to(BF16)), F.linear(x, small.to(BF16)), torch.bmm(x.expand(2, 1, -1), picked)

    weights = [empty(*shape, 4096, dtype=torch.int8) for shape in ((28672,), (256,), (8, 14336))]
    with one_row_becomes_a_sum() as options, torch._inductor.config.patch(options):
        record = plan_for_h100(fn, empty(1, 4096), *weights, empty(2, dtype=torch.int64))
    assert [(x.matmul[:3], x.fused) for x in record.decisions] == [("sum", True), ("sum", False), ("sum", False)]


@pytest.mark.parametrize("is_summed", [False, True])
def test_what_is_not_fused_is_inductors_own_graph(is_summed):
    def graph_of(dry_run):
        torch.compiler.reset()
        with torch.no_grad(), contextlib.suppress(Exception):  # a lowering cannot be run node by node
            torch.compile(int8_mlp, backend=dry_run)(*int8_mlp_inputs(1))
        return [(getattr(node.target, "__name__", ""), str(node.args)) for node in dry_run.graphs[0].graph.nodes]

    with one_row_becomes_a_sum() if is_summed else contextlib.nullcontext() as options:
        ours = graph_of(dry_run := DryRun(options=options))
        with mock.patch("epifuse.torch._backend.is_hidden_matmul", return_value=False):
            assert ours == graph_of(DryRun(options=options))
    assert ["no fast kernel for cpu" in decision.reason for decision in dry_run.decisions] == [True, True]


def test_through_code_generation(device):
    def fn(x, q, scale, *stored):
        return F.linear(layer_workloads.int8_linear(x, q, scale), mxfp4(*stored))

    first = torch.eye(K, dtype=torch.int8), whole_numbers(K)
    arguments = [x.to(device) for x in (whole_numbers(M, K), *first, codes(N, 8, 16), codes(N, 8) % 2 + 127)]
    torch.compiler.reset()
    with no_warnings(), torch.no_grad(), torch.profiler.profile() as profile:
        got = torch.compile(fn, backend="epifuse", options=FORCE)(*arguments)
    assert torch.equal(got, fn(*arguments))
    assert sum(event.name.startswith("epifuse::gemm_decoded") for event in profile.events()) >= 2


def test_explain_names_a_hand_tuned_kernel():
    arguments = empty(1, K), empty(N, K, dtype=torch.int8), empty(N)
    (decision,) = epifuse.torch.explain(torch._weight_int8pack_mm, *arguments).decisions
    assert not decision.fused
    assert "_weight_int8pack_mm is a hand-tuned kernel" in decision.reason


# torchao


@pytest.mark.parametrize(
    "make_config",
    [
        lambda q: q.Int8WeightOnlyConfig(),
        lambda q: q.Float8WeightOnlyConfig(),
        lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
    ],
    ids=["int8", "fp8", "int4"],
)
def test_torchaos_weight_only_configurations(make_config):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 32)).bfloat16()
    quantization.quantize_(model.requires_grad_(False), make_config(quantization))
    x = normal(2, 5, 64)
    record = plan(model, x, check=False)
    torch.testing.assert_close(record.results[0], model(x), atol=0.01, rtol=0.02)
    assert len(ops_of(record.graphs[0])) == 2
    assert work_left(record.graphs[0]) == []


def test_every_linear_layer_of_a_quantised_llama_is_fused():
    """bench/quantised_model.py does the same with a pretrained one, through code generation."""
    pytest.importorskip("torchao")
    import quantised_model
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, tokens = quantised_model.quantised(transformers.LlamaForCausalLM(config).bfloat16()), torch.arange(12)[None]
    record = plan(lambda tokens: model(tokens, use_cache=False).logits, tokens, check=False)
    assert sum(decision.fused and "decoded" in decision.program for decision in record.decisions) == 8
    torch.testing.assert_close(record.results[0], model(tokens).logits, atol=0.01, rtol=0.02)


# Block-scaled fp8


def block_inputs(m, n, k, device="cpu"):
    a, w = whole_numbers(m, k).to(E4M3), whole_numbers(n, k).to(E4M3)
    scales = 2.0 ** torch.randint(-1, 2, (k // 128, m)).t(), 2.0 ** torch.randint(-1, 2, (n // 128, k // 128))
    return [x.to(device) for x in (a, scales[0], w, scales[1])]


def named_block_product(a, a_scale, w, w_scale):
    return torch.ops.aten._scaled_mm_v2(a, w.t(), [a_scale], [4], [0], [w_scale.t()], [5], [0], None, BF16)


@pytest.mark.parametrize("product", [layer_workloads.block_product, named_block_product])
def test_block_scales_in_either_spelling(product, device):
    if product is named_block_product and device == "cuda" and torch.__version__ < "2.12":
        pytest.skip("PyTorch 2.11's own fake of this op refuses the scales that it asks for")
    arguments = block_inputs(M, 256, 512, device)
    record = plan(lambda *x: product(*x).relu(), *arguments, check=False)
    assert_whole(record)
    assert torch.equal(
        record.results[0], layer_workloads.block_reference(*(x.float() for x in arguments)).to(BF16).relu()
    )


def test_one_op_does_swiglu_and_quantises_by_blocks(device):
    a, *rest = block_inputs(M, 512, 512, device)
    a[3] = 0
    record = plan(layer_workloads.block_swiglu, a, *rest, check=False)
    assert_whole(record)
    product = layer_workloads.block_reference(*(x.float() for x in (a, *rest))).to(BF16)
    values, scale = layer_workloads.quantise(layer_workloads.swiglu(product).unflatten(-1, (-1, 128)))
    assert record.results[1].stride() == (1, M)
    torch.testing.assert_close(record.results[1], scale[..., 0], atol=0, rtol=0.01)
    torch.testing.assert_close(record.results[0].float(), values.flatten(1).float(), atol=0.01, rtol=0.13)
    assert not record.results[0][3].float().any()


def test_separate_block_scaled_weights_are_one_op():
    def swiglu(a, a_scale, gate, gate_scale, up, up_scale):
        product = layer_workloads.block_product
        return F.silu(product(a, a_scale, gate, gate_scale)) * product(a, a_scale, up, up_scale)

    assert_whole(plan(swiglu, *block_inputs(M, 128, 256), *block_inputs(M, 128, 256)[2:], check=False))


@pytest.mark.parametrize("name", ["block_plain", "block_swiglu", "block_decode", "int8_m1", "int4_m1", "int4_m128"])
def test_the_benchmarks_layers_are_fused_on_an_h100(name):
    (workload,) = (x for x in layer_workloads.workloads() if x.name == name)
    arguments = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.inputs("meta")]
    record = plan_for_h100(workload.fn, *arguments)
    assert all(decision.fused for decision in record.decisions)
    assert work_left(record.graphs[0]) == []
