"""Narrow weights, which the Hopper kernel decodes in its main loop."""

import os
import re
import unittest.mock

import pytest
import random_products
import random_quantised
import torch
import torch.nn.functional as F
from random_groups import grouped_mm
from test_kernel_builds import assert_clean
from test_products import bf16, e4m3, fused, ints

import epifuse
import twin

N, K = 80, 320  # K ends inside a step
LOW_FIRST = "torch.stack([q & 15, q >> 4], -1).flatten(-2)"
HIGH_FIRST = "torch.stack([q >> 4, q & 15], -1).flatten(-2)"
WORDS = "((q[..., None] >> torch.arange(0, 32, 4).int()) & 15).flatten(-2)"
IN_PAIRS, IN_FLOAT32, BY_TABLE, BY_CELLS = "in pairs", "through float32", "by a table of 16", "weight by weight"


def codes(*shape, dtype=torch.uint8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def normal(*shape, dtype=bf16):
    return torch.randn(shape).to(dtype)


def by_group(name, size):
    return f"{name}.repeat_interleave({size}, -1)"


# The weight as [n, k], its inputs for a size and a type, and how the main loop decodes it.
FORMATS = {
    "int8": ("q.to(x.dtype)", lambda n, k, t: {"q": codes(n, k, dtype=torch.int8)}, IN_PAIRS),
    "int8_by_columns": (
        "(q.to(x.dtype) * s).T",
        lambda n, k, t: {"q": codes(k, n, dtype=torch.int8), "s": normal(n, dtype=t)},
        IN_PAIRS,
    ),
    "fp8": (
        "(q.float() * s).to(x.dtype)",
        lambda n, k, t: {"q": normal(n, k, dtype=e4m3), "s": torch.randn(n, 1)},
        IN_FLOAT32,
    ),
    "int4_with_zeros": (
        f"({HIGH_FIRST}.to(x.dtype) - {by_group('z', 64)}.to(x.dtype)) * {by_group('s', 64)}",
        lambda n, k, t: {"q": codes(n, k // 2), "s": normal(n, k // 64, dtype=t), "z": codes(n, k // 64)},
        IN_PAIRS,
    ),
    "int4_with_any_zeros": (
        f"({LOW_FIRST}.to(x.dtype) - {by_group('z', 32)}).to(x.dtype) * {by_group('s', 32)}",
        lambda n, k, t: {"q": codes(n, k // 2), "s": normal(n, k // 32, dtype=t), "z": normal(n, k // 32, dtype=t)},
        IN_PAIRS,
    ),
    "signed_int4": (
        "torch.stack([q << 4 >> 4, q >> 4], -1).flatten(-2).to(x.dtype) * s",
        lambda n, k, t: {"q": codes(n, k // 2, dtype=torch.int8), "s": normal(dtype=t)},
        IN_PAIRS,
    ),
    "words": (
        f"({WORDS} - 8).to(x.dtype) * {by_group('s', 16)}",
        lambda n, k, t: {"q": codes(n, k // 8, dtype=torch.int32), "s": normal(n, k // 16, dtype=t)},
        IN_PAIRS,
    ),
    "words_by_slices": (
        f"(torch.stack([{', '.join(f'(q >> {4 * i}) & 15' for i in range(8))}], -1).flatten(1) - 8).to(x.dtype)",
        lambda n, k, t: {"q": codes(n, k // 8, dtype=torch.int32)},
        IN_PAIRS,
    ),
    "gptq": (
        f"({WORDS.replace('q[', 'q.T[')} - ({WORDS.replace('q[', 'z[')} + 1).T.repeat_interleave(64, 1)).to(x.dtype)"
        f" * {by_group('s.T', 64)}",
        lambda n, k, t: {
            "q": codes(k // 8, n, dtype=torch.int32),
            "s": normal(k // 64, n, dtype=t),
            "z": codes(k // 64, n // 8, dtype=torch.int32),
        },
        IN_PAIRS,
    ),
    "mxfp4": (
        f"(t[{LOW_FIRST}.int()] * torch.exp2(e.int() - 127)[..., None]).flatten(1).to(x.dtype)",
        lambda n, k, t: {"q": codes(n, k // 32, 16), "e": codes(n, k // 32) % 8 + 123, "t": normal(16, dtype=t)},
        BY_TABLE,
    ),
    "nf4_with_quantised_scales": (
        "(torch.stack([t[(q >> 4).long()], t[(q & 15).long()]], -1).view(-1, 64)"
        " * (u[s.long()] * f.repeat_interleave(16)).to(x.dtype)[:, None]).view(-1, x.shape[-1])",
        lambda n, k, t: {
            "q": codes(n * k // 2),
            "t": normal(16, dtype=t),
            "s": codes(n * k // 64),
            "u": torch.randn(256),
            "f": torch.randn(n * k // 1024),
        },
        BY_TABLE,
    ),
    "int2": (
        "((q[..., None] >> torch.arange(0, 8, 2).to(torch.uint8)) & 3).flatten(1).to(x.dtype) * s",
        lambda n, k, t: {"q": codes(n, k // 4), "s": normal(n, 1, dtype=t)},
        BY_CELLS,
    ),
    "table_of_256_and_a_scale_along_k": (
        "t[q.long()] * s",
        lambda n, k, t: {"q": codes(n, k), "t": normal(256, dtype=t), "s": normal(k, dtype=t)},
        BY_CELLS,
    ),
}


@pytest.fixture(scope="module")
def on_twin():
    with twin.process(sms=16) as call:
        yield call


@pytest.fixture(params=["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_hopper(request):
    """Calls `check(device, *arguments)`."""
    if request.param == "cuda":
        return lambda check, *arguments: check("cuda", *arguments)
    return lambda check, *arguments: request.getfixturevalue("on_twin")(check, "cpu", *arguments)


def on(device, arguments):
    return {name: x.to(device) for name, x in arguments.items()}


def linear(name, rows, n, k, dtype=bf16, body="return {}"):
    weight, draw, _ = FORMATS[name]
    arguments = {"x": normal(rows, k, dtype=dtype), **draw(n, k, dtype)}
    return fused(body.format(f"F.linear(x, {weight})"), arguments), arguments


def route(function, arguments):
    (line,) = (line for line in function.explain(**on("meta", arguments)).splitlines() if "operands" in line)
    return line


@pytest.mark.parametrize("name", FORMATS)
def test_explain_names_the_route(name):
    line = route(*linear(name, 1, N, K))
    assert "B decoded in registers" in line
    assert line.endswith(FORMATS[name][2])


def has_eagers_weights(device, name, dtype):
    """Each row of x picks one k, so the product is those weights."""
    torch.manual_seed(0)
    function, arguments = linear(name, 1, N, K, dtype)
    picked = torch.arange(0, K, 5)
    arguments["x"] = torch.eye(K, dtype=dtype)[picked]
    weight = eval(FORMATS[name][0], {"torch": torch}, arguments)
    assert torch.equal(function(**on(device, arguments)).cpu(), weight.T[picked])


@pytest.mark.parametrize("name", ["int4_with_zeros", "gptq", "nf4_with_quantised_scales"])
def test_weights_have_eagers_bits_on_the_twin(name, on_twin):
    on_twin(has_eagers_weights, "cpu", name, torch.float16 if name == "gptq" else bf16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_have_eagers_bits(name, dtype):
    has_eagers_weights("cuda", name, dtype)


def keeps_extreme_scales(device):
    """From denormal weights up to the largest floats. With so few rows, warps whose scales allow it take a shortcut."""
    scale = (2.0 ** torch.linspace(-133, 123, N * K // 64).round() * 1.5).to(bf16).view(N, -1)
    function, arguments = linear("int4_with_zeros", 16, N, K)
    arguments |= {"x": torch.eye(K, dtype=bf16)[::21], "s": scale, "z": codes(N, K // 64) % 16}
    weight = eval(FORMATS["int4_with_zeros"][0], {"torch": torch}, arguments)
    assert torch.equal(function(**on(device, arguments)).cpu(), weight.T[::21])


def test_any_scale_rounds_as_in_eager_mode(on_hopper):
    on_hopper(keeps_extreme_scales)


def keeps_every_exponent(device, table_dtype, exponent_dtype):
    """An MX byte of 0 is the denormal 2^-127. A signed byte reaches powers that only float32 holds."""
    function, arguments = linear("mxfp4", 16, N, K)
    exponents = (torch.arange(N * K // 32) % 255).to(exponent_dtype).view(N, -1)
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) / (1 if exponent_dtype == torch.int8 else 8)
    arguments |= {"x": torch.eye(K, dtype=bf16)[::21], "e": exponents, "t": torch.cat([table, -table]).to(table_dtype)}
    weight = eval(FORMATS["mxfp4"][0], {"torch": torch}, arguments)
    assert torch.equal(function(**on(device, arguments)).cpu(), weight.T[::21])


@pytest.mark.parametrize("dtypes", [(bf16, torch.uint8), (torch.float32, torch.uint8), (bf16, torch.int8)])
def test_the_least_exponents_give_eagers_tiny_weights(on_hopper, dtypes):
    on_hopper(keeps_every_exponent, *dtypes)


def ignores_what_padding_decodes_to(device):
    """TMA fills the last step with codes of 0, which are infinite here."""
    arguments = {"x": ints(3, K), "q": 2 ** torch.randint(4, (N, K), dtype=torch.int8)}
    function = fused("return F.linear(x, (8 / q).to(x.dtype))", arguments, out_dtype=torch.float32)
    assert "decoded" in route(function, arguments)
    assert torch.equal(function(**on(device, arguments)).cpu(), arguments["x"].float() @ (8 / arguments["q"]).T)


def test_padding_does_not_count(on_hopper):
    on_hopper(ignores_what_padding_decodes_to)


def decodes_experts(device):
    """As gpt-oss has them: gate and up alternate. Experts without rows have NaN scales, and rows are left over."""
    ends = torch.tensor([3, 3, 20, 20], dtype=torch.int32)
    scale = ints(4, 2 * N, K // 32)
    scale[1::2] = torch.nan
    arguments = {"x": ints(23, K), "q": codes(4, 2 * N, K // 2), "s": scale, "t": ints(16), "ends": ends}
    weight = f"(t[{LOW_FIRST}.int()] * {by_group('s', 32)}).mT"
    body = f"y = F.grouped_mm(x, {weight}, offs=ends); return y[:, 0::2].clamp(-2, 2) * y[:, 1::2]"
    function = fused(body, arguments, out_dtype=torch.float32)
    assert "decoded" in route(function, arguments)
    y = grouped_mm(arguments["x"].float(), eval(weight, {"torch": torch}, arguments).float(), ends)
    assert torch.equal(function(**on(device, arguments)).cpu(), y[:, 0::2].clamp(-2, 2) * y[:, 1::2])


def test_experts(on_hopper):
    on_hopper(decodes_experts)


def splits_k(device):
    arguments = {"x": ints(2, 2048), "gate": codes(32, 2048, dtype=torch.int8), "up": codes(32, 2048, dtype=torch.int8)}
    body = "return F.linear(x, gate.to(x.dtype)).clamp(-2, 2) * F.linear(x, up.to(x.dtype))"
    function = fused(body, arguments, out_dtype=torch.float32)
    moved = on(device, arguments)
    assert "-k" in function._program.configurations((), moved, "")[0]
    x, gate, up = (value.float() for value in arguments.values())
    assert torch.equal(function(**moved).cpu(), F.linear(x, gate).clamp(-2, 2) * F.linear(x, up))


def test_two_weights_with_split_k(on_hopper):
    on_hopper(splits_k)


def takes_tiles_in_turn(device):
    """Each block has several tiles, the last of which is not full."""
    features = 64 * (700 if device == "cuda" else 70) + 8
    arguments = {"x": ints(3, 384), "w": codes(features, 384, dtype=torch.int8)}
    function = fused("return F.linear(x, w.to(x.dtype))", arguments, out_dtype=torch.float32)
    moved = on(device, arguments)
    label = next(label for label in function._program.configurations((), moved, "") if "-half" in label)
    with unittest.mock.patch.dict(os.environ, EPIFUSE_CONFIG=label):
        assert torch.equal(function(**moved).cpu(), F.linear(*(value.float() for value in arguments.values())))


def test_blocks_that_leave_half_of_each_sm_free(on_hopper):
    on_hopper(takes_tiles_in_turn)


def keeps_constants_apart(device, first, second):
    arguments = {"x": ints(2, 64), "q": codes(32, 64, dtype=torch.int8), "p": codes(32, 64, dtype=torch.int8)}
    weights = f"(q.float() {first}).to(x.dtype).T", f"(p.float() {second}).to(x.dtype).T"
    function = fused(f"return (x @ {weights[0]}).clamp(-2, 2) * (x @ {weights[1]})", arguments, out_dtype=torch.float32)
    assert "decoded" in route(function, arguments)
    gate, up = (arguments["x"].float() @ eval(weight, {}, arguments).float() for weight in weights)
    assert torch.equal(function(**on(device, arguments)).cpu(), gate.clamp(-2, 2) * up)


@pytest.mark.parametrize("constants", [("* 1001", "* 1003"), ("- 3", "- 5")])
def test_weights_side_by_side_keep_their_own_constants(constants, on_hopper):
    on_hopper(keeps_constants_apart, *constants)


def computes_into_the_workspace(device):
    """AWQ packs its words along N."""
    arguments = {"x": ints(3, 64), "q": codes(64, 16, dtype=torch.int32), "s": ints(2, 128)}
    weight = f"{WORDS}.to(x.dtype) * s.repeat_interleave(32, 0)"
    function = fused(f"return x @ ({weight})", arguments, out_dtype=torch.float32)
    assert route(function, arguments).endswith("B computed into the workspace")
    wanted = arguments["x"].float() @ eval(weight, {"torch": torch}, arguments).float()
    assert torch.equal(function(**on(device, arguments)).cpu(), wanted)


def test_other_weights_go_through_the_workspace(on_hopper):
    on_hopper(computes_into_the_workspace)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_on_the_twin(seed, on_twin):
    on_twin(random_products.check, seed, "cpu", "hopper", random_quantised.writer)


@pytest.mark.parametrize("seed", [*range(30), 67, 175, 188])  # in the last three, a code less its zero needs 9 bits
def test_random_programs_on_the_cpu(seed):
    random_products.check(seed, writer_type=random_quantised.writer)


def llama(name, rows):
    with torch.device("meta"):
        return linear(name, rows, 28672, 4096, body="gate, up = {}.chunk(2, -1); return F.silu(gate) * up")


@pytest.mark.parametrize(
    ("name", "rows"), [("int8", 1), ("int4_with_zeros", 16), ("int4_with_zeros", 2048), ("mxfp4", 1), ("mxfp4", 128)]
)
def test_kernels_keep_their_speed(name, rows):
    function, arguments = llama(name, rows)
    assert_clean(function._program.compiler_logs((), arguments, "sm_90a"))


@pytest.mark.parametrize(("name", "leaves_room"), [("int8", True), ("int4_with_zeros", False)])
def test_one_token_leaves_room_for_the_next_kernel_unless_decoding_bounds_it(name, leaves_room):
    function, arguments = llama(name, 1)
    assert ("-half" in function._program.configurations((), arguments, "sm_90a")[0]) == leaves_room


def test_4_bit_weights_fill_the_gpu_so_that_no_sm_is_crowded():
    with torch.device("meta"):
        function, arguments = linear("int4_with_zeros", 1, 4096, 14336)
    blocks, splits = re.search(
        r"-b(\d)-s\d+-k(\d+)", function._program.configurations((), arguments, "sm_90a")[0]
    ).groups()
    assert 4096 // 64 * int(splits) > 0.9 * 132 * int(blocks)


def test_a_costly_decoding_runs_once_for_many_rows():
    assert "decoded in registers" in route(*llama("table_of_256_and_a_scale_along_k", 16))
    assert "computed into the workspace" in route(*llama("table_of_256_and_a_scale_along_k", 16384))


def test_a_scale_that_does_not_fit_is_refused_with_both_shapes():
    function, arguments = linear("int4_with_zeros", 1, N, K)
    with pytest.raises(epifuse.OperandError, match=r"(?s)\[80, 320\].*\[80, 256\].*s is bfloat16\[80, 4\]"):
        function(**arguments | {"s": normal(N, 4)})


def test_a_group_size_that_does_not_fit_is_refused_with_both_shapes():
    arguments = {"x": ints(1, K), "q": codes(N, K), "s": normal(N, 2, 1)}
    function = fused("return F.linear(x, (q.view(80, 2, 128) * s).flatten(1))", arguments)
    with pytest.raises(epifuse.OperandError, match=r"\[80, 2, 128\].*\[80, 320\]"):
        function(**arguments)


def test_no_output_overwrites_what_the_weights_are_decoded_with():
    arguments = {"x": ints(1, K), "q": codes(N, K), "s": normal(1, N)}
    function = fused("return x @ (q.T * s)", arguments)
    with pytest.raises(epifuse.OperandError, match="pass a copy"):
        function(**arguments, out=arguments["s"])
