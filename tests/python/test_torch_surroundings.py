"""The rewrites of what lies around real models' matmuls: attention's masks and copies, patches, casts and repeats."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_helpers import FORCE, assert_as_good_as_eager, no_warnings, normal, ops_of, plan, step, work_left

from epifuse.torch._attention import pack_masks
from epifuse.torch._dry_run import DryRun
from epifuse.torch._nodes import arguments, op_name
from epifuse.torch._settings import Settings

TOKENS, HEAD = 16, 16


def attention(mask_of, repeat=lambda x: x.repeat_interleave(2, 1)):
    def fn(x, wq, wk, wv):
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (wq, wk, wv))
        mask = mask_of(torch.arange(x.shape[1], device=x.device), x)
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask)

    return fn


def attention_operands(grad, device="cpu"):
    shapes = (2, TOKENS, 32), (4 * HEAD, 32), (2 * HEAD, 32), (2 * HEAD, 32)
    return [normal(*shape, scale=0.4).to(device).requires_grad_(grad) for shape in shapes]


def kernels_of(record):
    nodes = (node for graph in record.graphs for node in graph.graph.nodes)
    return [arguments(node) for node in nodes if op_name(node).startswith("_scaled_dot_product")]


def additive(places, x):
    return torch.where(places[:, None] >= places, 0.0, torch.finfo(x.dtype).min).to(x.dtype)


# With whether each is dropped, and whether the kernel then is causal.
MASKS = {
    "causal": (lambda places, x: places[:, None] >= places, True, True),
    "additive": (additive, True, True),
    "all": (lambda places, x: (places[:, None] >= 0).expand(2, 1, -1, TOKENS), True, False),
    "window": (lambda places, x: (places[:, None] >= places) & (places[:, None] - places < TOKENS - 1), False, False),
    "one ahead": (lambda places, x: places[:, None] + 1 >= places, False, False),
    "by sample": (lambda places, x: places[:, None] + places[:2, None, None, None] >= places, False, False),
    "by input": (lambda places, x: (places[:, None] >= places) & (x[0, 0, 0] < 100), False, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_if_it_is_known_to_be_causal_or_empty(name):
    mask_of, is_dropped, is_causal = MASKS[name]
    grad = name in ("causal", "window")
    kernels = kernels_of(plan(attention(mask_of), *attention_operands(grad)))
    assert [(x["attn_mask"] is None, x["is_causal"]) for x in kernels] == [(is_dropped, is_causal)] * (1 + grad)
    assert [x["key"].meta["val"].shape[1] for x in kernels] == [2] * (1 + grad)


def hidden_afterwards(places, x):
    mask = places >= 0
    mask[-3:] = False
    return mask


ROWS = {
    "all": lambda places, x: places >= 0,
    "zeros": lambda places, x: (places * 0).to(x.dtype),
    "some": lambda places, x: places < 12,
    "additive": lambda places, x: additive(places, x)[:, 3],
    "by input": lambda places, x: x[0, :, 0] < 100,
    "random": lambda places, x: torch.rand(TOKENS) < 2,
    "hidden afterwards": hidden_afterwards,
}


@pytest.mark.parametrize("name", ROWS)
def test_a_mask_of_whole_rows_is_made_contiguous_only_if_it_is_known_to_hide_none(name):
    def backend(module, inputs):
        pack_masks(module, Settings(force=True))
        packed.append(bool(module.graph.find_nodes(op="call_method", target="contiguous")))
        return module

    torch.compiler.reset()
    fn = attention(lambda places, x: ROWS[name](places, x)[:, None].expand(x.shape[0], 1, -1, TOKENS))
    packed, operands = [], attention_operands(False)
    torch._dynamo.mark_dynamic(operands[0], 0)
    torch.compile(fn, backend=backend, fullgraph=True)(*operands)
    assert packed == [name in ("all", "zeros")]


def test_masks_may_be_made_under_pytorchs_transforms():
    def fn(q):
        places = torch.arange(TOKENS)
        mapped = torch.vmap(torch.vmap(lambda i, j: i >= 0, (None, 0)), (0, None))(places, places)

        def total(q):
            return F.scaled_dot_product_attention(q, q, q, q.new_zeros(TOKENS, 1).expand(-1, TOKENS)).sum()

        return F.scaled_dot_product_attention(q, q, q, mapped), torch.func.grad(total)(q)

    plan(fn, torch.randn(2, 2, TOKENS, HEAD))


def test_the_backward_pass_does_not_read_heads_from_a_cache_that_is_written_again():
    def layer(x, wq, wk, cache, positions):
        q, k = (F.linear(x, w).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (wq, wk))
        heads = cache.index_copy_(2, positions, k).repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, heads, heads)

    def two_chunks(f, x, wq, wk):
        cache = x.new_zeros(2, 2, TOKENS, HEAD)
        return [f(part, wq, wk, cache, torch.arange(8) + 8 * index) for index, part in enumerate(x.chunk(2, 1))]

    torch.compiler.reset()
    x, wq, wk, _ = attention_operands(False)
    given, compiled = (x, wq.requires_grad_(), wk), torch.compile(layer, backend="epifuse", options=FORCE)
    results = step(functools.partial(two_chunks, compiled), given)
    assert_as_good_as_eager(results, functools.partial(two_chunks, layer), given)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_causal_mask_stays_unless_the_scale_is_positive(scale):
    def fn(x, w):
        heads, places = F.linear(x, w)[:, None], torch.arange(TOKENS)
        return F.scaled_dot_product_attention(heads, heads, heads, places[:, None] >= places, scale=scale)

    (kernel,) = kernels_of(plan(fn, *attention_operands(False)[:2]))
    assert kernel["attn_mask"] is not None


def test_nans_show_in_attention_over_a_few_keys():
    x, *weights = attention_operands(False)
    weights[0][0, 0] = torch.nan  # only in Q, since one in V shows anyway
    assert plan(attention(MASKS["causal"][0]), x[:, :3], *weights).results[0].isnan().any()


def test_a_mask_of_a_dynamic_size_stays():
    (kernel,) = kernels_of(plan(attention(MASKS["causal"][0]), *attention_operands(False), dynamic=True))
    assert kernel["attn_mask"] is not None


def test_heads_that_are_tiled_are_not_taken_as_shared():
    fn = attention(lambda places, x: None, lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2))
    assert [x["key"].meta["val"].shape[1] for x in kernels_of(plan(fn, *attention_operands(True)))] == [4, 4]


def test_heads_that_are_tiled_by_way_of_a_batch_of_one_are_not_taken_as_shared():
    fn = attention(lambda places, x: None, lambda x: x[:, :, None].expand(2, -1, -1, -1, -1).reshape(1, 4, -1, HEAD))
    x, *weights = attention_operands(False)
    assert [x["key"].meta["val"].shape[1] for x in kernels_of(plan(fn, x[:1], *weights))] == [4]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend"), [("causal", "CUDNN"), ("window", "CUDNN"), ("all", "CUDNN"), ("causal", "EFFICIENT")]
)
@torch._functorch.config.patch(enable_autograd_cache=False)  # its key leaves out the choice of attention
def test_attention_on_a_gpu(name, backend):
    torch.compiler.reset()
    layer, operands = attention(MASKS[name][0]), attention_operands(True, "cuda")

    def fn(*operands):
        return layer(*operands).contiguous()

    with sdpa_kernel([getattr(SDPBackend, f"{backend}_ATTENTION"), SDPBackend.MATH], set_priority=True), no_warnings():
        results, codes = run_and_get_code(step, torch.compile(fn, backend="epifuse", options=FORCE), operands)
    assert all(f"_scaled_dot_product_{backend.lower()}_attention" in code for code in codes)
    assert ("tl.where" in codes[0]) == (name == "window")
    assert_as_good_as_eager(results, fn, operands)


@pytest.mark.parametrize(
    ("image", "kernel", "layout", "dynamic"),
    [
        ((2, 3, 16, 12), (4, 4), torch.contiguous_format, False),
        ((3, 3, 15, 13), (4, 2), torch.channels_last, True),
        ((2, 3, 2, 8, 8), (2, 4, 4), torch.contiguous_format, False),
    ],
)
def test_a_convolution_over_patches_is_a_matmul(image, kernel, layout, dynamic):
    def fn(x, weight, bias, out):
        y = (F.conv2d if len(kernel) == 2 else F.conv3d)(x, weight, bias, stride=kernel)
        return y, y.flatten(2).transpose(1, 2) @ out

    x = normal(*image).contiguous(memory_format=layout)
    torch._dynamo.mark_dynamic(x, 0) if dynamic else None
    weights = normal(16, 3, *kernel, scale=0.2, grad=True), normal(16, grad=True), normal(16, 8, grad=True)
    record = plan(fn, x, *weights, dynamic=None)
    assert not [name for graph in record.graphs for name in work_left(graph) if "convolution" in name]


def test_a_dynamic_image_may_be_one_patch_high():
    def fn(x, weight, out):
        return F.conv2d(x, weight, stride=4).flatten(2).transpose(1, 2) @ out

    weights = normal(16, 3, 4, 4, scale=0.2, grad=True), normal(16, 8, grad=True)
    record, flat = plan(fn, normal(2, 3, 8, 12), *weights, dynamic=None), (normal(5, 3, 4, 16), *weights)
    with no_warnings():
        assert_as_good_as_eager(step(record.compiled, flat), fn, flat)


@pytest.mark.parametrize("settings", [{"stride": 2}, {"stride": 4, "padding": 1}, {"stride": 4, "dilation": 2}])
def test_other_convolutions_stay(settings):
    def fn(x, weight, out):
        return F.conv2d(x, weight, **settings).flatten(2).transpose(1, 2) @ out

    record = plan(fn, normal(2, 3, 16, 16), normal(16, 3, 4, 4), normal(16, 8))
    assert "convolution" in work_left(record.graphs[0])


def adapter(x, down, up):
    return (F.linear(F.linear(x.relu().float(), down), up) * 2).to(x.dtype)


def test_float32_adapters_read_bfloat16_activations_where_they_lie():
    torch.manual_seed(0)
    x, down, up = normal(2, 80, 320), *(normal(*s, dtype=torch.float32, grad=True) for s in ((8, 320), (256, 8)))
    record = plan(adapter, x, down, up, check=False)
    wide = [node for graph in record.graphs for node in graph.graph.nodes if torch.is_tensor(node.meta.get("val"))]
    assert all(x.meta["val"].numel() < 160 * 256 for x in wide if x.meta["val"].dtype == torch.float32)
    # The gradients keep float32's precision.
    for got, want in zip(record.results[1:], step(adapter, [x, down, up])[1:], strict=True):
        assert (got - want).abs().max() < 2e-6 * want.abs().max()
    shapes = "160x8x320", "160x256x8", "256x8x160", "160x8x256", "8x320x160"
    assert sorted(x.shape for x in record.decisions) == sorted(f"f32 {shape}" for shape in shapes)


def test_float32_adapters_keep_every_bit_of_any_weight(device):
    down = (torch.rand(8, 64) + 1) * 2.0 ** torch.linspace(-149, 126, 64).round()
    identity = torch.eye(64, dtype=torch.bfloat16, device=device)
    record = plan(lambda x, w: F.linear(x.relu().float(), w), identity, down.to(device), check=False)
    assert "cat" in work_left(record.graphs[0])
    assert torch.equal(record.results[0].cpu(), down.T)


@pytest.mark.parametrize("cast", [torch.Tensor.long, torch.Tensor.bool, lambda x: x.float().view(torch.int32)])
def test_only_a_cast_to_float32_is_a_widening(cast):
    record = plan(lambda x, w: (cast(x) * 0.5) @ w, normal(24, 32, scale=3), normal(32, 8, dtype=torch.float32))
    assert "cat" not in work_left(record.graphs[0])


def test_gradients_do_not_read_an_input_through_any_view():
    def fn(x, w):
        return x.unfold(0, 32, 32).float() @ w

    torch.compiler.reset()
    x, w, gradients = normal(24 * 32), normal(32, 8, dtype=torch.float32, grad=True), []
    for model in (fn, torch.compile(fn, backend=DryRun(options=FORCE))):
        y = model(buffer := x.clone(), w)
        buffer.zero_()
        gradients.append(torch.autograd.grad(y.sum(), w))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 1, lambda x: x * 2], ids=["input", "no-op", "result"])
def test_gradients_do_not_read_what_was_overwritten(source):
    def fn(x, memory, down, q):
        repeated = memory.repeat_interleave(2, 1)
        x = source(x)
        result = F.linear(x.float(), down).sum() + F.scaled_dot_product_attention(q, repeated, repeated).float().sum()
        memory.add_(1)
        return result, x

    torch.compiler.reset()
    inputs = normal(2, 24, 32), normal(1, 2, TOKENS, HEAD)
    weights = normal(8, 32, dtype=torch.float32, grad=True), normal(1, 4, TOKENS, HEAD, grad=True)
    gradients = []
    for model in (fn, torch.compile(fn, backend=DryRun(options=FORCE))):
        x, memory = (tensor.clone() for tensor in inputs)
        loss, returned = model(x, memory, *weights)
        x.add_(1)
        returned.add_(1)
        gradients.append(torch.autograd.grad(loss, weights))
    torch.testing.assert_close(*gradients)


def test_infinities_do_not_meet_the_zeros_of_a_split_weight():
    x, weight = normal(24, 32), torch.ones(32, 8)
    x[1, 2], x[2, 3], weight[5, 1], weight[6, 2] = torch.inf, torch.nan, -torch.inf, 0
    record = plan(lambda x, weight: x.float() @ weight, x, weight)
    assert record.results[0][1, 0] == torch.inf
    assert "cat" in work_left(record.graphs[0])


def test_layers_that_each_convert_one_input_share_it():
    def fn(x, *weights):
        return [F.linear((x * factor).to(w.dtype), w).relu() for factor, w in zip((2, 2, -2), weights, strict=True)]

    record = plan(fn, normal(24, 32, dtype=torch.float32), *(normal(64, 32) for _ in range(3)))
    assert len(ops_of(record.graphs[0])) == 2
    assert work_left(record.graphs[0]).count("mul") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1536, 3072, 8192])
def test_long_rows_are_quantised_to_eagers_bits(width):
    def fn(x, a, b):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(max=4).log2().ceil().exp2() / 256
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), (a @ b).relu()

    torch.compiler.reset()
    x, a, b = (normal(*shape).cuda() for shape in ((2048, width), (64, 64), (64, 64)))
    x[0, :2], x[1, 0], x[2] = torch.tensor([torch.inf, -1e30]).to(x), torch.nan, 0
    with no_warnings():
        (got, _), (code,) = run_and_get_code(torch.compile(fn, backend="epifuse", options=FORCE), x, a, b)
    torch.testing.assert_close(got.float(), fn(x, a, b)[0].float(), rtol=0, atol=0, equal_nan=True)
    assert "R0_BLOCK: tl.constexpr =" in code  # no loop over the row
    assert (
        "448" not in code.partition("@triton.jit")[2].partition("tl.store")[0]
        or torch.cuda.get_device_capability()[0] != 9
    )


@pytest.mark.gpu
def test_float32_adapters_on_a_gpu():
    torch.compiler.reset()
    x = normal(2, 1024, 1024).cuda()
    down, up = (normal(*s, dtype=torch.float32).cuda().requires_grad_() for s in ((16, 1024), (1024, 16)))
    with no_warnings():
        results = step(torch.compile(adapter, backend="epifuse"), [x, down, up])
    for got, want in zip(results[1:], step(adapter, [x, down, up])[1:], strict=True):
        assert (got - want).abs().max() < 1e-5 * want.abs().max()
