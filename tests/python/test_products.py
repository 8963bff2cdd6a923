"""Programs that write their own products. Small integers make every result exact."""

import re

import pytest
import random_products
import torch
import torch.nn.functional as F

import epifuse
import twin

bf16, e4m3 = torch.bfloat16, torch.float8_e4m3fn


def ints(*shape, dtype=bf16, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def meta(*shape, dtype=bf16):
    return torch.empty(shape, dtype=dtype, device="meta")


def fused(body, arguments, **options):
    return epifuse.fuse(f"def f({', '.join(arguments)}):\n    {body}", **options)


def assert_as_in_pytorch(expression, device, backend="auto", **arguments):
    wide = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()}
    wanted = eval(expression, {"torch": torch, "F": F}, wide)
    moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}
    got = fused(f"return {expression}", arguments, out_dtype=torch.float32, backend=backend)(**moved)
    torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "expression",
    [
        "x @ w",
        "x.matmul(w[:, 0])",
        "x[0] @ w",
        "torch.mm(x, w)",
        "torch.bmm(xs, w.expand(2, -1, -1))",
        "torch.addmm(bias, x, w, beta=2, alpha=-3)",
        "torch.addmm(bias / 0, x, w, beta=s - 3)",
        "bias.baddbmm(xs, w.expand(2, -1, -1), alpha=s)",
        "F.linear(xs, w.T, bias)",
        "F.linear(x, weight=w[:, 0])",
        "x @ w - s * (x[:, :8] @ w[8:]) / 4",
        "torch.cat([x[:, 3:], x[:, :3]], 1) @ w",
        "x[rows] @ w",
        "(x @ w).index_select(1, rows.abs())",
        "x @ (w * bias.repeat_interleave(2)[::2])",
    ],
)
def test_spellings(expression, device):
    operands = {"x": ints(5, 16), "xs": ints(2, 5, 16), "w": ints(16, 24), "bias": ints(24)}
    assert_as_in_pytorch(expression, device, **operands, rows=torch.tensor([4, -1, 0]), s=3)


def test_int_mm_is_int32(device):
    x, w = ints(32, 16, dtype=torch.int8), ints(16, 24, dtype=torch.int8)
    got = fused("return torch._int_mm(x, w)", "xw")(x.to(device), w.to(device))
    torch.testing.assert_close(got.cpu(), x.int() @ w.int())


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    "call",
    ["torch._scaled_mm(a, b, s, t, c)", "F.scaled_mm(a, b, s, F.ScalingType.{0}, [t], [F.ScalingType.{0}], bias=c)"],
)
def test_scaled_mm(call, by_row, device):
    a, b, c = ints(5, 32, dtype=e4m3), ints(16, 32, dtype=e4m3).T, ints(16)
    s, t = (ints(*shape, dtype=torch.float32) for shape in ([(5, 1), (1, 16)] if by_row else [(), (1,)]))
    f = fused("return " + call.format("RowWise" if by_row else "TensorWise"), "abstc")
    got = f(*(x.to(device) for x in (a, b, s, t, c)))
    assert torch.equal(got.cpu(), (a.float() @ b.float() * s * t + c).to(bf16))


def test_an_operand_is_rounded_to_its_type_in_pytorch_and_a_product_is_not(device):
    x, w = torch.full((1, 2), 128, dtype=bf16, device=device), torch.ones(2, 1, dtype=bf16, device=device)
    assert fused("return (x + 0.25) @ w - 256", "xw")(x, w).item() == 0
    assert fused("return x @ w + 0.25 * (w.T @ w) - 256", "xw")(x, w).item() == 0.5


def test_out_dtype_follows_the_first_left_operand():
    x = ints(4, 8, dtype=torch.float32)
    assert fused("return x.half() @ x.half().T", "x")(x).dtype == torch.float16


def test_accum_may_meet_other_products(device):
    x, w, h, up = (ints(*shape, device=device) for shape in [(5, 16), (16, 24), (5, 8), (24, 8)])
    got = fused("return accum + a @ b.T", ["a", "accum", "b"], out_dtype=torch.float32)(x, w, h, b=up)
    assert torch.equal(got, x.float() @ w.float() + h.float() @ up.float().T)


def test_one_products_nan_stays_out_of_another(device):
    x, y, w = ints(5, 16), ints(5, 8), ints(16, 24)
    x[1, 2] = torch.nan
    assert_as_in_pytorch("torch.cat([x @ w, y @ w[8:]], 1)", device, x=x, y=y, w=w)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_shifts(dtype, device):
    q, n = torch.arange(-100, 100, 7).to(dtype)[:, None], torch.tensor([0, 1, 4, 7, 8, 31, 32, 63, 64, -1]).to(dtype)
    x = ints(1, 8, device=device)
    f = fused("return x @ x.T, q << n, q >> n, q >> 1 + (1 << 1) & 3", "xqn")
    for got, wanted in zip(f(x, q.to(device), n.to(device))[1:], [q << n, q >> n, q >> 3 & 3], strict=True):
        torch.testing.assert_close(got.cpu(), wanted)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.add(x @ w, p, alpha=2)",
        "torch.sub(x @ w, p, alpha=2)",
        "torch.rsub(p, x @ w, alpha=2)",
        "torch.addcmul(x @ w, p, p, value=2)",
        "torch.addcdiv(x @ w, p, p * 0 + 1.0, value=2)",
    ],
)
def test_alpha_and_value_apply_after_promotion(expression):
    assert_as_in_pytorch(expression, "cpu", x=ints(5, 16), w=ints(16, 24), p=torch.full((24,), 200, dtype=torch.uint8))


@pytest.mark.parametrize("seed", range(150))
def test_random_program(seed):
    random_products.check(seed)


@pytest.fixture(scope="module")
def on_twin(tmp_path_factory):
    with twin.process(sms=16, cache=tmp_path_factory.mktemp("cache")) as call:
        yield call


@pytest.mark.parametrize("seed", range(12))
def test_random_program_on_the_twin(on_twin, seed):
    on_twin(random_products.check, seed, "cpu", random_products.gpu_backend(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_program_on_a_gpu(seed):
    random_products.check(seed, "cuda", random_products.gpu_backend(seed))


def check_lora(pattern, backend="hopper"):
    """Each split of K has its own share of the stretches: some have none of the scaled one, and one has only that."""
    operands = {"x": ints(200, 520), "w": ints(136, 520), "h": ints(200, 330), "up": ints(136, 330), "s": 3}
    expression = "x @ w.T + s * (h @ up.T)"
    labels = fused(f"return {expression}", operands, backend=backend)._program.configurations((), operands, "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPIFUSE_CONFIG", next(label for label in labels if re.search(pattern, label)))
        assert_as_in_pytorch(expression, "cpu", backend, **operands)


@pytest.mark.parametrize(
    ("pattern", "backend"), [("pingpong.*-k3", "hopper"), ("shareA-k3", "hopper"), ("-k3", "portable")]
)
def test_split_k_crosses_stretches_on_the_twin(on_twin, pattern, backend):
    on_twin(check_lora, pattern, backend)


def check_infinite_scale():
    operands = {"x": ints(8, 16).abs() + 1, "y": -ints(8, 16).abs(), "w": ints(16, 24).abs() + 1, "z": ints(8, 16)}
    assert_as_in_pytorch("(x @ w + y @ w) / s + z @ w", "cpu", **operands, s=torch.zeros(()))


def test_a_sum_is_scaled_as_a_whole_on_the_twin(on_twin):
    on_twin(check_infinite_scale)


def gather_past_the_end():
    fused("return x[arange(6)] @ w", "xw")(ints(5, 16), ints(16, 24))


def check_alike_segments(device, backend):
    x, gains = ints(70, 48), [ints(32) for _ in range(3)]
    weights = [ints(48, n) for n in (288, 40, 64, 96)]
    names = ["x", "w0", "w1", "w2", "w3", "g0", "g2", "g3", "s"]
    results = [f"((x @ w{i} * s).unflatten(1, (-1, 32)) * g{i}).transpose(0, 1)" for i in (0, 2, 3)]
    results += ["F.relu(x @ w1)", *(f"(x @ w{i} * s).amax(1)" for i in (0, 2, 3))]
    results.insert(1, results.pop(3))
    f = fused(f"return {', '.join(results)}", names, out_dtype=torch.float32, backend=backend)
    arguments = [x, *weights, *gains, ints(70, 1)]
    assert len(re.findall(r"struct Kernel::Segment", f.emit(*arguments, arch="sm_90a"))) == 2
    scope = {name: t.double() for name, t in zip(names, arguments, strict=True)}
    for got, result in zip(f(*(t.to(device) for t in arguments)), results, strict=True):
        torch.testing.assert_close(got.cpu().double(), eval(result, {"F": F}, scope), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_segments_that_are_alike_share_their_code_on_the_twin(on_twin, backend):
    on_twin(check_alike_segments, "cpu", backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_segments_that_are_alike_share_their_code(backend):
    check_alike_segments("cuda", backend)


def test_a_bad_index_stops_the_kernel_before_it_reads_on_the_twin(tmp_path):
    with twin.process(cache=tmp_path) as call, pytest.raises(epifuse.DeviceError, match="trapped"):
        call(gather_past_the_end)


# Kernels


def kernels(body, **operands):
    text = fused(body, operands).emit(**operands, arch="sm_90a")
    return re.findall(r'extern "C" __global__ .* epifuse_([a-z]+)\d*\(', text)


def configuration(body, **operands):
    return re.search(r"hopper \S+", fused(body, operands).explain(**operands))[0]


ROPE = """
    heads = {}.unflatten(-1, (-1, 128))
    low, high = F.rms_norm(heads, (128,)).chunk(2, -1)
    {} = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)"""
QKV = ROPE.format("q", "q") + ROPE.format("k", "k") + "\n    return q, k, v"


def test_swiglu_from_two_weights_is_planned_as_from_one():
    x, half, body = meta(4096, 4096), meta(11008, 4096), "return F.silu(x @ gate.T) * F.linear(x, up)"
    assert kernels(body, x=x, gate=half, up=half) == ["gemm"]
    joined = configuration("gate, up = (x @ w.T).chunk(2, -1); return F.silu(gate) * up", x=x, w=meta(22016, 4096))
    assert configuration(body, x=x, gate=half, up=half) == joined


def test_qkv_from_three_weights_is_planned_as_from_one():
    shared = {"x": meta(4096, 4096), "cos": meta(4096, 1, 64), "sin": meta(4096, 1, 64)}
    apart = shared | {"wq": meta(4096, 4096), "wk": meta(1024, 4096), "wv": meta(1024, 4096)}
    body = "q, k, v = x @ wq.T, x @ wk.T, x @ wv.T" + QKV
    assert kernels(body, **apart) == ["gemm"]
    joined = configuration("q, k, v = (x @ w.T).split([4096, 1024, 1024], -1)" + QKV, **shared, w=meta(6144, 4096))
    assert configuration(body, **apart) == joined


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("x @ w.T + s * (h @ up.T)", ["gemm"]),
        ("F.linear(x, w, w[0]) - F.linear(h, up) / s", ["gemm"]),
        ("torch.cat([h, x[:, 16:], h], 1) @ w.T", ["gemm"]),
        ("x.view(8, -1, 1024)[::2, 1:] @ w[:512].T", ["gemm"]),
        ("x @ w + h @ up.T", ["prepare", "gemm"]),  # the small factor is copied, to be N-major like w
        ("x @ w.T + h[:, 1:] @ up[:, 1:].T", ["repack", "repack", "gemm"]),
        ("x @ w.T + torch.cat([h * s, h], 1) @ torch.cat([up, up * s], 1).T", ["prepare", "gemm"]),
        ("F.gelu(x) @ (w * s).T", ["prepare", "gemm"]),
    ],
)
def test_large_operands_are_read_in_place(expression, wanted):
    operands = {"x": meta(2048, 1024), "w": meta(1024, 1024), "h": meta(2048, 8), "up": meta(1024, 8), "s": 0.3}
    assert sorted(kernels(f"return {expression}", **operands)) == sorted(wanted)
    if "gelu" not in expression:
        assert not re.search(
            r"workspace +\S+ MiB", fused(f"return {expression}", operands, max_sms=1).explain(**operands)
        )


def test_either_spelling_of_one_product_gives_the_same_cutlass_kernel():
    x, w, bias = meta(256, 128), meta(512, 128), meta(512)
    written = fused("accum = x @ w.T; return relu(accum + bias)", ["x", "w", "bias"]).emit(x, w, bias, target="cutlass")
    assert written == fused("return relu(accum + bias)", ["accum", "bias"]).emit(x, w.T, bias, target="cutlass")


# Bad input


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("return x @ x", epifuse.OperandError, ["line 2", "bfloat16[5, 16] by bfloat16[5, 16]", "16 and 5"]),
        ("return (x * scale) @ w", epifuse.OperandError, ["float32[5, 16] by bfloat16[16, 24]", "scale is float32"]),
        ("return torch.mm(x[None], w)", epifuse.OperandError, ["two matrices", "[1, 5, 16]"]),
        ("return F.linear(x, w.T, x[:2, :1, None])", epifuse.OperandError, ["cannot expand", "[2, 1, 1]"]),
        ("return torch._scaled_mm(x, w, scale, scale)", epifuse.OperandError, ["scale_a", "[5, 1]", "[16]"]),
        ("h = relu(x @ w)\n    return h.to(x.dtype) @ w.T", epifuse.ProgramError, ["line 3", "line 2", "two calls"]),
        ("y = x @ w\n    return y, w.T @ w", epifuse.ProgramError, ["line 3", "[24, 16]", "[5, 16]", "two calls"]),
        ("return x @ w + x.float() @ w.float()", epifuse.ProgramError, ["types differ", "float32[5, 16]", "Cast"]),
        ("return x + w", epifuse.ProgramError, ["no matrix product"]),
        ("return " + " + ".join(["x @ w"] * 33), epifuse.ProgramError, ["limit of 32"]),
        ("return x[scale] @ w", epifuse.ProgramError, ["int64 or int32"]),
        ("return x[arange(6)] @ w", epifuse.OperandError, ["index 5 is out of bounds", "size is 5"]),
        ("return x.index_select(0, -arange(2)) @ w", epifuse.OperandError, ["index -1 is out of bounds"]),
    ],
)
def test_refusals(body, error, words):
    with pytest.raises(error) as raised:
        fused(body, ["x", "w", "scale"])(ints(5, 16), ints(16, 24), torch.ones(16))
    assert [word for word in words if word not in str(raised.value)] == []


def test_float64_is_refused_with_the_cast():
    with pytest.raises(epifuse.OperandError, match=r"t is float64\[24\].*cast it to float32"):
        fused("return x @ w * sin(t)", "xwt")(ints(5, 16), ints(16, 24), torch.ones(24, dtype=torch.float64))


def test_an_output_may_replace_an_input_only_if_that_is_not_multiplied():
    x, w, y = ints(8, 8), ints(8, 8), ints(8, 8)
    f, wanted = fused("return x @ w + y", "xwy"), x @ w + y
    assert torch.equal(f(x, w, y, out=(y,)), wanted)
    with pytest.raises(epifuse.OperandError, match="is also input 'x'"):
        f(x, w, y, out=(x,))


@pytest.mark.parametrize(("expression", "words"), [("x @ w + x @ w.T", "has several"), ("relu(x) @ w", "computes an")])
def test_cutlass_takes_only_a_plain_product(expression, words):
    with pytest.raises(epifuse.OperandError, match=words):
        fused(f"return {expression}", "xw").emit(meta(64, 64), meta(64, 64), target="cutlass")
