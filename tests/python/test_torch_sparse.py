"""Semi-structured tensors under torch.compile. On the CPU, a stand-in with a layout of its own plays cuSPARSELt."""

import contextlib
import unittest.mock
import warnings

import pytest
import torch
import torch.nn.functional as F
from sparse_cases import bf16, e4m3, pruned, whole
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT
from torch_helpers import FORCE, assert_equals_eager, ops_of, plan, programs, work_left

import epifuse
from epifuse._pytorch.sparse import unpack_sparse
from epifuse.torch import _cusparselt
from epifuse.torch._dry_run import DryRun

N, K = 96, 192
TILE_ROWS, TILE_FOURS = 64, 16


def tiled_order(rows, fours):
    """The place of each four's nibble: in padded tiles, with rows 8 apart interleaved."""
    row, four = torch.arange(rows)[:, None], torch.arange(fours)
    tile = row // TILE_ROWS * -(-fours // TILE_FOURS) + four // TILE_FOURS
    within = row // 8 % 2 + four // 4 % 4 * 2 + four % 4 * 8 + row % 8 * 32 + row // 16 % 4 * 256
    return tile * TILE_ROWS * TILE_FOURS + within


def swizzled_order(rows, fours):
    """No sum of steps gives this."""
    return tiled_order(rows, fours) ^ (torch.arange(rows)[:, None] % 4 * 2)


@contextlib.contextmanager
def stand_in_library(order):
    def value_count(rows, k):
        return rows * (k // 2 + 16)

    def compress(weight):
        rows, k = weight.shape
        values, metadata = epifuse.pack_sparse(weight)
        in_rows = metadata.transpose(0, 1).flatten(1)
        nibbles = torch.zeros(-(-rows // TILE_ROWS) * TILE_ROWS * -(-k // 4 // TILE_FOURS) * TILE_FOURS).byte()
        nibbles[order(rows, k // 4)] = torch.stack([in_rows & 15, in_rows >> 4], -1).flatten(1)[:, : k // 4]
        padded = F.pad(values.contiguous().view(torch.uint8), (0, 16 * weight.itemsize))
        joined = torch.cat([padded.flatten(), nibbles[0::2] | nibbles[1::2] << 4])
        return F.pad(joined, (0, -len(joined) % (rows * weight.itemsize))).view(rows, -1).view(weight.dtype)

    def multiply(compressed, b, bias=None, alpha=None, out_dtype=None, transpose_result=False, *algorithm):
        rows, k = len(compressed), len(b)
        values, rest = compressed.flatten().tensor_split([value_count(rows, k)])
        nibbles = torch.stack([rest.view(torch.uint8) & 15, rest.view(torch.uint8) >> 4], -1).flatten()
        nibbles = F.pad(nibbles[order(rows, k // 4)], (0, -k % 128 // 4))
        metadata = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(rows, -1, 16).transpose(0, 1)
        y = b.T.float() @ unpack_sparse(values.view(rows, -1)[:, : k // 2].float(), metadata).T
        y, dtype = y * (1 if alpha is None else alpha) + (0 if bias is None else bias), out_dtype or b.dtype
        if dtype == torch.int8:
            y = y.round().clamp(-128, 127)
        return (y if transpose_result else y.T).contiguous().to(dtype)

    _cusparselt._learnt.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cslt_compress", compress, "CPU")
        library.impl("_cslt_sparse_mm", multiply, "CPU")
        yield
    _cusparselt._learnt.cache_clear()


@pytest.fixture
def on(device):
    """Moves a tensor to a device that has cuSPARSELt, or the stand-in."""
    with stand_in_library(tiled_order) if device == "cpu" else contextlib.nullcontext():
        yield lambda x: x.to(device)


def semi_structured(weight):
    """PyTorch refuses to make one on the CPU."""
    kind = SparseSemiStructuredTensorCUSPARSELT
    with unittest.mock.patch.object(kind, "_validate_device_dim_dtype_shape"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*prototype stage")
        return kind.from_dense(weight)


def sparse_linear(on, n=N, k=K):
    layer = torch.nn.Linear(k, n, dtype=bf16).requires_grad_(False)
    layer.bias.copy_(whole(n))
    layer = on(layer)
    layer.weight = torch.nn.Parameter(semi_structured(on(pruned(n, k))), requires_grad=False)
    return layer


def assert_fused(record, ops=1):
    assert [decision.reason for decision in record.decisions if not decision.fused] == []
    assert [len(ops_of(graph)) for graph in record.graphs] == [ops]
    assert "unpack_sparse" in programs(record)
    assert not any("sparse" in str(node.target) for node in record.graphs[0].graph.nodes)


@pytest.mark.parametrize(
    ("dtype", "extras"),
    [
        (bf16, {}),
        (bf16, {"bias": bf16, "transpose_result": True}),
        (torch.float16, {"bias": torch.float16, "alpha": ()}),
        (e4m3, {"out_dtype": bf16, "alpha": ()}),
        (e4m3, {"bias": torch.float16}),
        (torch.int8, {"out_dtype": torch.int32}),
        (torch.int8, {"out_dtype": bf16, "alpha": (N,), "bias": bf16}),
        (torch.int8, {"alpha": (N,), "bias": torch.float32}),
    ],
)
def test_each_option_of_the_op(dtype, extras, on):
    extras = dict(extras)
    bias = on(whole(N, dtype=extras.pop("bias"))) if "bias" in extras else None
    alpha = on(torch.randint(1, 8, extras.pop("alpha")) / 4) if "alpha" in extras else None

    def fn(x, compressed, bias, alpha):
        return torch._cslt_sparse_mm(compressed, x.t(), bias, alpha, **extras).float().relu()

    compressed = torch._cslt_compress(on(pruned(N, K, dtype)))
    assert_fused(assert_equals_eager(fn, on(whole(32, K, dtype=dtype)), compressed, bias, alpha))


@pytest.mark.parametrize(("shape", "dynamic"), [((1,), False), ((3, 7), False), ((24,), False), ((13,), True)])
def test_a_linear_layer_needs_no_padding(shape, dynamic, on):
    model = torch.nn.Sequential(sparse_linear(on), torch.nn.ReLU())
    record = assert_equals_eager(model, on(whole(*shape, K)), dynamic=dynamic)
    assert_fused(record)
    assert not any("pad" in str(node.target) for node in record.graphs[0].graph.nodes)


def test_gate_and_up_share_a_kernel(on):
    gate, up = sparse_linear(on), sparse_linear(on)
    assert_fused(assert_equals_eager(lambda x: gate(x).relu() * up(x), on(whole(16, K))))


def test_a_block_with_a_norm_an_adapter_and_a_residual(on):
    up, down = sparse_linear(on), sparse_linear(on, K, N)
    narrow, wide = on(whole(8, K).sign()), on(whole(N, 8).sign())

    def block(x):
        h = F.rms_norm(x, [K], eps=0)
        return x + down((up(h) + F.linear(F.linear(h, narrow), wide)).sign())

    x = on(2 * torch.randint(2, (20, K)) - 1).to(bf16)  # which the norm leaves as it is
    record = plan(block, x, check=False)
    assert [decision.fused for decision in record.decisions if "unpack_sparse" in decision.program] == [True, True]
    assert torch.equal(record.results[0], block(x))


def test_a_weight_that_is_overwritten_is_not_stale(on):
    def fn(x, compressed):
        return torch._cslt_sparse_mm(compressed, x.t()).t().relu()

    x, compressed = on(whole(16, K)), torch._cslt_compress(on(pruned(N, K)))
    compiled = assert_equals_eager(fn, x, compressed).compiled
    other = on(pruned(N, K))
    compressed.data.copy_(torch._cslt_compress(other))
    with torch.no_grad():
        assert torch.equal(compiled(x, compressed), F.linear(x.float(), other.float()).to(bf16).relu())


def test_a_layout_that_cannot_be_learnt_stays_with_pytorch():
    with stand_in_library(swizzled_order):
        record = assert_equals_eager(
            lambda x, w: torch._cslt_sparse_mm(w, x.t()).relu(), whole(16, K), torch._cslt_compress(pruned(N, K))
        )
    (decision,) = record.decisions
    assert not decision.fused
    assert "layout is not known" in decision.reason


@pytest.mark.parametrize(("rows", "n", "k"), [((2, 9), 72, 160), ((16,), 128, 256)])
def test_torchaos_format_is_read_in_place(rows, n, k, device):
    ops = pytest.importorskip("torchao.ops")
    weight, x = pruned(n, k, e4m3).to(device), whole(*rows, k, dtype=e4m3).to(device)
    scales = [(torch.randint(1, 3, shape) / 2).to(device) for shape in (rows, (n,))]
    bias = whole(n).to(device)
    if device == "cuda":
        values, metadata = ops.to_sparse_semi_structured_cutlass_sm9x_f8(weight)
    else:
        values, metadata = epifuse.pack_sparse(weight)
        metadata = F.pad(metadata, (0, 0, 0, -n % 64)).view(n + -n % 64, -1)

    def fn(x, x_scale, values, metadata, scale, bias):
        return ops.rowwise_scaled_linear_sparse_cutlass_f8f8(x, x_scale, values, metadata, scale, bias, bf16).relu()

    torch.compiler.reset()
    record = DryRun(options=FORCE)
    got = torch.compile(fn, backend=record, fullgraph=True)(x, scales[0], values, metadata, scales[1], bias)
    wanted = F.linear(x.float(), weight.float()) * scales[0][..., None] * scales[1] + bias
    assert torch.equal(got, wanted.to(bf16).relu())
    assert_fused(record)
    assert work_left(record.graphs[0]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 520])
def test_a_replayed_graph_sees_new_weights(rows):
    layer, other = (sparse_linear(lambda x: x.cuda(), 1024, 1024) for _ in range(2))
    x = whole(rows, 1024).cuda()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x).relu(), backend="epifuse", options=FORCE)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        assert torch.equal(compiled(x), layer(x).relu())
        with torch.cuda.graph(graph):
            y = compiled(x)
        layer.weight.packed.copy_(other.weight.packed)
        layer.bias.copy_(other.bias)
        graph.replay()
        assert torch.equal(y, other(x).relu())
