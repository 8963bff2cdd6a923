"""Grouped products, for mixtures of experts. Small integers make every result exact."""

import shutil
import sys

import pytest
import random_groups
import random_products
import torch
import torch.nn.functional as F
from random_groups import grouped_mm
from test_kernel_builds import assert_clean
from test_products import bf16, e4m3, fused, ints, meta

import commands
import epifuse

ENDS = [3, 3, 150, 167, 167]  # two groups are empty, and rows are left over
ROWS = 180


def offsets(ends=ENDS, device="cpu"):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def assert_exact(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted.cpu().double(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=["cpu", "twin", "twin-portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def everywhere(request):
    """Calls `check(device, backend)`."""
    if not request.param.startswith("twin"):
        return lambda check: check(request.param, "auto")
    backend = "hopper" if request.param == "twin" else "portable"
    return lambda check: request.getfixturevalue("on_twin")(check, "cpu", backend)


def experts(x, rows, w, ends, bias, ids):
    return F.gelu(F.grouped_mm(x[rows], w, offs=ends) + bias[ids])


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has only torch._grouped_mm")
def test_a_python_function_gathers_multiplies_and_adds_each_experts_bias(device):
    x, w, bias = ints(50, 32), ints(5, 32, 24), ints(5, 24)
    rows, ids = torch.randint(50, (ROWS,)), torch.randint(5, (ROWS,))
    got = epifuse.fuse(experts)(*(t.to(device) for t in (x, rows, w, offsets(), bias, ids)))
    torch.testing.assert_close(
        got.cpu(), F.gelu(grouped_mm(x[rows].float(), w.float(), offsets()) + bias[ids]).to(bf16)
    )


@pytest.mark.parametrize("shapes", [((32, 16), (2, 16, 8)), ((8, 32), (32, 16)), ((2, 8, 16), (2, 16, 8))])
def test_each_form_means_what_it_does_in_pytorch(shapes):
    a, b = (ints(*shape) for shape in shapes)
    ends = offsets([8, 32])
    call = "torch._grouped_mm(a, b, ends)" if a.ndim == 2 else "torch._grouped_mm(a, b)"
    assert_exact(fused(f"return {call}", ["a", "b", "ends"])(a, b, ends), eval(call))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "ends"),
    [((0, 16), (2, 16, 8), [0, 0]), ((5, 0), (2, 0, 8), [2, 4]), ((8, 0), (0, 8), [0, 0]), ((8, 1), (1, 8), [0, 1])],
)
def test_sizes_of_zero_and_one(a_shape, b_shape, ends, device):
    operands = ints(*a_shape, device=device), ints(*b_shape, device=device), offsets(ends, device)
    assert_exact(fused("return grouped_mm(a, b, offs=e)", "abe")(*operands), grouped_mm(*operands))


def check_nans_stay_in_their_group(device, backend):
    x, dy, w = ints(ROWS, 32), ints(ROWS, 24), ints(5, 32, 24)
    x[ENDS[-1] :] = dy[ENDS[-1] :] = x[3] = w[1] = w[4] = w[0, 0, 0] = torch.nan
    options = {"out_dtype": torch.float32, "backend": backend}
    forward = fused("y = grouped_mm(x, w, offs=ends); return y, y[150:].sum()", ["x", "w", "ends"], **options)
    y, rest = forward(x.to(device), w.to(device), offsets(device=device))
    wanted = grouped_mm(x.float(), w.float(), offsets())
    assert_exact(y, wanted)
    assert_exact(rest, wanted[150:167].sum())

    backward = fused("return grouped_mm(dy.T, x, offs=ends)", ["dy", "x", "ends"], **options)
    dw = backward(dy.to(device), x.to(device), offsets(device=device))
    assert_exact(dw, grouped_mm(dy.T.float(), x.float(), offsets()))
    assert dw.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]
    assert not dw[[1, 4]].any()


def test_nans_stay_in_their_group_and_empty_groups_are_zero(everywhere):
    everywhere(check_nans_stay_in_their_group)


def check_any_offsets_suit_one_kernel(device, backend):
    x, rows, w = ints(50, 32), torch.randint(50, (ROWS,)), ints(5, 48, 32)
    body = "gate, up = grouped_mm(x[rows], w.mT, offs=ends).chunk(2, -1); y = relu(gate) * up; return y, y.sum(0)"
    f = fused(body, ["x", "rows", "w", "ends"], out_dtype=torch.float32, backend=backend)
    for ends in [ENDS, [0, 0, 0, 0, 0], [0, 0, 0, 0, ROWS], [1, 2, 3, 4, 5], [65, 130, 131, 179, ROWS]]:
        y, total = f(x.to(device), rows.to(device), w.to(device), offsets(ends, device))
        gate, up = grouped_mm(x[rows].float(), w.mT.float(), offsets(ends)).chunk(2, -1)
        assert_exact(y, gate.relu() * up)
        assert_exact(total, (gate.relu() * up).sum(0))


def test_any_offsets_suit_one_kernel(everywhere):
    everywhere(check_any_offsets_suit_one_kernel)


def check_weight_gradients_gather_their_tokens(device, backend):
    ends, count = [3, 3, 640, 657, 657], 700  # a group is longer than the steps whose indices are read together
    x, rows, dy = ints(50, 136), torch.randint(-50, 50, (count,)), ints(count, 72)
    x[7], rows[(rows == 7) | (rows == -43)], rows[ends[-1] :] = torch.nan, 0, 7
    dy[ends[-1] :] = torch.nan
    wanted = grouped_mm(dy.T.float(), x[rows].float(), offsets(ends))
    arguments = [t.to(device) for t in (x, rows, dy, offsets(ends))]
    options = {"out_dtype": torch.float32, "backend": backend}
    for product, view in [("dy.T, x[rows]", wanted), ("x[rows].T, dy", wanted.mT)]:
        f = fused(f"return grouped_mm({product}, offs=ends)", ["x", "rows", "dy", "ends"], **options)
        assert_exact(f(*arguments), view)


def test_weight_gradients_gather_their_tokens(everywhere):
    everywhere(check_weight_gradients_gather_their_tokens)


def check_a_bias_for_each_expert_takes_any_ids(device, backend):
    x, w, bias = ints(ROWS, 32), ints(5, 32, 48), ints(5, 48)
    body = "y = grouped_mm(x, w, offs=ends) + bias[ids]; return y[:, 0::2] * y[:, 1::2], y.sum(0)"
    f = fused(body, ["x", "w", "ends", "bias", "ids"], out_dtype=torch.float32, backend=backend)
    by_group = torch.searchsorted(offsets()[:-1], torch.arange(ROWS), right=True)
    for ids in [by_group, by_group.index_fill(0, torch.tensor([3, 149]), -1), torch.randint(5, (ROWS,))]:
        y = grouped_mm(x.float(), w.float(), offsets()) + bias[ids]
        gated, total = f(*(t.to(device) for t in (x, w, offsets(), bias, ids)))
        assert_exact(gated, y[:, 0::2] * y[:, 1::2])
        assert_exact(total, y.sum(0))


def test_a_bias_for_each_expert_takes_any_ids(everywhere):
    everywhere(check_a_bias_for_each_expert_takes_any_ids)


def check_scales_by_row(device, backend):
    options = {"out_dtype": torch.float32, "backend": backend}
    a, b, dy = ints(ROWS, 32, dtype=e4m3), ints(5, 16, 32, dtype=e4m3).mT, ints(16, ROWS, dtype=e4m3)
    s, t = ints(ROWS, dtype=torch.float32), ints(5, 16, dtype=torch.float32)
    wanted = grouped_mm(a.float() * s[:, None], b.float() * t[:, None], offsets())
    s[ENDS[-1] :] = t[4] = torch.nan
    recipe = "F.ScalingType.RowWise"
    f = fused(f"return F.scaled_grouped_mm(a, b, s, {recipe}, t, {recipe}, offs=e)", "abste", **options)
    arguments = [x.to(device) for x in (a, b, s, t, offsets())]
    assert_exact(f(*arguments), wanted)
    assert_exact(f.reference(*arguments), wanted)

    s = ints(5, 32, dtype=torch.float32)
    wanted = grouped_mm(dy.float(), a.float(), offsets()) * t.nan_to_num()[..., None] * s[:, None]
    f = fused("return torch._scaled_grouped_mm(a, b, s, t, e)", "abste", **options)
    arguments = [x.to(device) for x in (dy, a, t.flatten(), s.flatten(), offsets())]
    assert_exact(f(*arguments), wanted)
    assert_exact(f.reference(*arguments), wanted)


def test_scales_by_row(everywhere):
    everywhere(check_scales_by_row)


def test_gradients():
    x, w, dy = ints(ROWS, 16).float().requires_grad_(), ints(5, 16, 8).float().requires_grad_(), ints(ROWS, 8).float()
    dy[ENDS[-1] :] = torch.nan
    got = torch.autograd.grad(fused("return grouped_mm(x, w, offs=e)", "xwe")(x, w, offsets()), (x, w), dy)
    for gradient, wanted in zip(got, torch.autograd.grad(grouped_mm(x, w, offsets()), (x, w), dy), strict=True):
        assert_exact(gradient, wanted)
    assert not got[1][[1, 4]].any()


def test_a_busy_experts_gradient_is_summed_in_float32(device):
    x, w = (torch.ones(shape, dtype=bf16, device=device) for shape in ((4096, 8), (128, 8, 8)))
    y = fused("return grouped_mm(x, w, offs=e)", "xwe")(x, w.requires_grad_(), offsets([4096] * 128, device))
    assert torch.autograd.grad(y, w, torch.ones_like(y))[0][0].unique().tolist() == [4096]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_on_the_cpu(seed):
    random_products.check(seed, writer_type=random_groups.Writer)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_the_twin(seed, on_twin):
    on_twin(random_products.check, seed, "cpu", random_products.gpu_backend(seed), random_groups.Writer)


# The planner


QWEN = {
    "x": meta(4096, 2048),
    "rows": meta(32768, dtype=torch.int64),
    "h": meta(32768, 768),
    "up": meta(128, 1536, 2048),
    "down": meta(128, 2048, 768),
    "dy": meta(32768, 2048),
    "ends": meta(128, dtype=torch.int32),
}


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        ("g, u = grouped_mm(x[rows], up.mT, offs=ends).chunk(2, -1); return silu(g) * u", 2),
        ("return grouped_mm(h, down.mT, offs=ends)", 2),
        ("return grouped_mm(dy, down, offs=ends)", 2),
        ("return grouped_mm(dy.T, h, offs=ends)", 1),
        ("return grouped_mm(h.T, x[rows], offs=ends)", 1),
        ("return grouped_mm(x[rows].T, h, offs=ends)", 1),
        ("return grouped_mm(h, down.mT, offs=ends) + down[:, :, 0][rows]", 2),
    ],
)
def test_a_layers_operands_are_read_in_place_by_kernels_that_keep_their_speed(body, kernels):
    program = fused(body, QWEN)._program
    logs = program.compiler_logs((), QWEN, "sm_90a")
    assert len(logs) == program.estimate((), QWEN, "sm_90a").kernels == kernels
    assert_clean(logs)


def test_the_estimate_counts_only_the_weights_that_rows_can_use():
    def microseconds(rows):
        operands = QWEN | {"h": meta(rows, 768)}
        program = fused("return grouped_mm(h, down.mT, offs=ends)", operands)._program
        return program.estimate((), operands, "sm_90a").microseconds

    every_weight = QWEN["down"].nbytes / 3.35e6  # at an H100's bandwidth
    assert microseconds(8) < every_weight / 4
    assert every_weight < microseconds(256) < 2 * every_weight < microseconds(32768)


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_and_gives_the_same_bits():
    x, w, ends = torch.randn(ROWS, 64).to("cuda", bf16), torch.randn(5, 64, 48).to("cuda", bf16), offsets(device="cuda")
    f = fused("y = grouped_mm(x, w, offs=e); return y, y.sum(0)", "xwe")
    f(x, w, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = f(x, w, ends)
    ends.copy_(offsets([0, 70, 71, 99, ROWS]))
    graph.replay()
    assert all(map(torch.equal, replayed, f(x, w, ends)))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
def test_memcheck_is_clean_on_ragged_edges():
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--padding=256", "--report-api-errors=no"]
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-m",
        "gpu",
        "-k",
        "nans_stay or any_offsets or gather_their or any_ids",
    ]
    done = commands.run(*sanitizer, *test, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    assert "ERROR SUMMARY: 0 errors" in done.stdout


# Bad input


def call_with_offsets(ends, b_shape, backend="auto"):
    fused("return grouped_mm(a, b, offs=e)", "abe", backend=backend)(ints(16, 16), ints(*b_shape), offsets(ends))


BAD_OFFSETS = [
    ([9, 8], (2, 16, 8)),
    ([-1, 8], (2, 16, 8)),
    ([8, 17], (2, 16, 8)),
    ([9, 8], (16, 8)),
    ([8, 17], (16, 8)),
]


@pytest.mark.parametrize(("ends", "b_shape"), BAD_OFFSETS)
def test_bad_offsets_are_errors(ends, b_shape):
    with pytest.raises(epifuse.OperandError, match=r"offs\[[01]\] is -?\d+, but must lie between"):
        call_with_offsets(ends, b_shape)


@pytest.mark.parametrize(("ends", "b_shape"), BAD_OFFSETS)
def test_bad_offsets_stop_a_kernel_before_it_leaves_a_tensor(ends, b_shape, on_twin):
    with pytest.raises(epifuse.DeviceError, match="trap"):
        on_twin(call_with_offsets, ends, b_shape, "hopper")


def call_with_a_bad_row(result):
    f = fused(f"return {result}", ["x", "rows", "w", "dy", "e"], backend="hopper")
    f(ints(16, 16), torch.arange(17), ints(2, 16, 16), ints(17, 16), offsets([8, 17]))


@pytest.mark.parametrize(
    "result",
    [
        "grouped_mm(x[rows], w, offs=e)",
        "grouped_mm(dy.T, x[rows], offs=e)",
        "grouped_mm(dy, w, offs=e) + w[:, 0][rows // 8]",
    ],
)
def test_a_bad_index_stops_the_kernel(result, on_twin):
    with pytest.raises(epifuse.DeviceError, match="trap"):
        on_twin(call_with_a_bad_row, result)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("grouped_mm(x, w)", epifuse.ProgramError, "unless both operands are 3-D"),
        ("grouped_mm(x, w, offs=e.long())", epifuse.OperandError, r"int32 vector.*int64\[5\]"),
        ("grouped_mm(x, w, offs=e[1:])", epifuse.OperandError, "offs has 4 groups, and not 5"),
        ("grouped_mm(w.mT, x.T, offs=e)", epifuse.OperandError, "the first must be 2-D"),
        ("grouped_mm(x, w, offs=e) + x @ w[0]", epifuse.ProgramError, "same groups"),
        ("grouped_mm(x, w, offs=e) + grouped_mm(x, w, offs=e // 2)", epifuse.ProgramError, "same groups"),
        ("grouped_mm(x, w, offs=(x @ w[0])[0, :5].int())", epifuse.ProgramError, "offs depends on a product"),
        ("torch._scaled_grouped_mm(x, w, x[:, 0], x[0], e)", epifuse.OperandError, "scale_b of 40 elements"),
        ("torch._scaled_grouped_mm(x, w, x[:, 0], w[:, 0].T, e)", epifuse.OperandError, r"as \[5, 8\].* is \[8, 5\]"),
    ],
)
def test_refusals(body, error, words):
    with pytest.raises(error, match=words):
        fused(f"return {body}", "xwe")(ints(ROWS, 16), ints(5, 16, 8), offsets())


@pytest.mark.parametrize(
    ("body", "target", "words"),
    [
        ("grouped_mm(dy.float().T, h.float(), offs=ends)", "cuda", "groups of K need operands of float16"),
        ("grouped_mm(h.T, h, offs=ends) + grouped_mm(-h.T, h, offs=ends)", "cuda", "must share their left operand"),
        ("grouped_mm(dy, down, offs=ends)", "cutlass", "has a grouped one"),
    ],
)
def test_what_has_no_kernel_is_refused(body, target, words):
    with pytest.raises(epifuse.OperandError, match=words):
        fused(f"return {body}", QWEN).emit(**QWEN, target=target, arch="sm_90a")
