"""Block-scaled fp8 in the language. Small integers make every result exact."""

import pytest
import random_block_scales
import random_products
import torch
import torch.nn.functional as F
from random_block_scales import dequantised
from test_groups import assert_exact, everywhere, offsets  # noqa: F401
from test_kernel_builds import assert_clean
from test_products import e4m3, fused, ints, meta

import epifuse

FINE, COARSE = "F.ScalingType.BlockWise1x128", "F.ScalingType.BlockWise128x128"
NAMED = f"return F.scaled_mm(a, b, sa, {FINE}, sb, {COARSE})"
QUANTISED_SWIGLU = """gate, up = torch._scaled_mm(a, b, sa, sb).chunk(2, -1)
    hidden = (F.silu(gate) * up).unflatten(-1, (-1, 128))
    scale = hidden.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (hidden / scale).to(torch.float8_e4m3fn).flatten(1), scale.squeeze(-1).float()"""
ARGUMENTS = ["a", "b", "sa", "sb"]


def scales(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def test_a_python_function_names_its_recipes(device):
    def product(a, b, sa, sb):
        return F.scaled_mm(a, b, sa, F.ScalingType.BlockWise1x128, sb, F.ScalingType.BlockWise128x128)

    a, w, sa, sw = ints(9, 512, dtype=e4m3), ints(256, 512, dtype=e4m3), scales(9, 4), scales(2, 4)
    got = epifuse.fuse(product, out_dtype=torch.float32)(*(x.to(device) for x in (a, w.T, sa, sw.T)))
    assert_exact(got, dequantised(a.float(), sa) @ dequantised(w.float(), sw).T)


def _partial_blocks_and_padding(device, backend):
    """B's scales are square, so only their strides tell their layout."""
    a, w, sa, sw = ints(70, 400, dtype=e4m3), ints(392, 400, dtype=e4m3), scales(70, 4), scales(4, 4)
    wanted = dequantised(a.float(), sa) @ dequantised(w.float(), sw).T
    product = fused(NAMED, ARGUMENTS, out_dtype=torch.float32, backend=backend)
    for sb in (sw.T, sw.T.contiguous()):
        assert_exact(product(*(x.to(device) for x in (a, w.T, sa, sb))), wanted)
    # Three blocks of K are padded to four.
    sw[:, 3] = torch.nan
    wanted = dequantised(a[:, :272].float(), sa[:, :3]) @ dequantised(w[:, :272].float(), sw[:, :3]).T
    a, w, sa, sw = (x.to(device) for x in (a, w, sa, sw))
    assert_exact(product(a[:, :272], w[:, :272].T, sa[:, :3], sw.T), wanted)


def test_a_partial_block_gets_its_scale_and_padding_is_never_read(everywhere):  # noqa: F811
    everywhere(_partial_blocks_and_padding)


def _infinite_scale(device, backend):
    a, b = torch.eye(2, 256).to(e4m3), torch.ones(256, 16).to(e4m3)
    arguments = (x.to(device) for x in (a, b, torch.tensor([[torch.inf, 1], [2, torch.inf]]), torch.ones(2, 1)))
    got = fused(NAMED, ARGUMENTS, backend=backend)(*arguments)
    assert_exact(got, torch.tensor([[torch.inf], [torch.nan]]).expand(2, 16))


def test_a_scale_multiplies_its_blocks_sum(everywhere):  # noqa: F811
    everywhere(_infinite_scale)


def _rows_in_no_group(device, backend):
    a, w, sa, sb = ints(90, 256, dtype=e4m3), ints(3, 32, 256, dtype=e4m3), scales(90, 2), scales(3, 2, 1)
    sa[71:], sb[1] = torch.nan, torch.nan
    arguments = a, w.mT, sa, sb, offsets([5, 5, 71])
    product = fused(
        "return torch._scaled_grouped_mm(a, b, sa, sb, e)", [*ARGUMENTS, "e"], out_dtype=torch.float32, backend=backend
    )
    wanted = random_block_scales._scaled_grouped_mm(a.float(), w.mT.float(), *arguments[2:])
    assert not wanted[71:].any()
    assert_exact(product(*(x.to(device) for x in arguments)), wanted)
    assert_exact(product.reference(*arguments), wanted)


def test_scales_of_no_group_do_not_count(everywhere):  # noqa: F811
    everywhere(_rows_in_no_group)


def _swiglu_with_a_block_of_zeros(device, backend):
    a, w = ints(20, 256, dtype=e4m3), ints(512, 256, dtype=e4m3)
    a[7] = 0
    arguments = [x.to(device) for x in (a, w.T, scales(20, 2) / 16, scales(2, 4))]
    swiglu = fused(QUANTISED_SWIGLU, ARGUMENTS, backend=backend)
    (values, scale), (wanted_values, wanted_scale) = swiglu(*arguments), swiglu.reference(*arguments)
    torch.testing.assert_close(scale, wanted_scale, atol=0, rtol=1e-5)
    torch.testing.assert_close(values.float(), wanted_values.float(), atol=2**-9, rtol=0.125)
    assert not values[7].float().any()
    unclamped = fused(QUANTISED_SWIGLU.replace(".clamp(min=1e-12)", ""), ARGUMENTS, backend=backend)
    values, scale = unclamped(*arguments)
    assert values[7].float().isnan().all()
    assert not scale[7].any()


def test_swiglu_quantises_its_result_by_blocks(everywhere):  # noqa: F811
    everywhere(_swiglu_with_a_block_of_zeros)


@pytest.mark.parametrize(
    ("body", "sa", "sb", "message"),
    [
        (NAMED, (64, 2), (4, 2), r"scale_a of the shape \[64, 3\].*shape \[64, 384\], but it is \[64, 2\]"),
        (NAMED, (3, 64), (4, 2), r"scale_a of the shape \[64, 3\].*but it is \[3, 64\]"),
        (NAMED, (64, 3), (2, 4), r"scale_b of the shape \[4, 2\].*shape \[384, 256\], but it is \[2, 4\]"),
        ("return torch._scaled_mm(a, b, sa, sb)", (64, 3), (2, 3), r"\[3, 256\].*\[3, 2\].*but it is \[2, 3\]"),
        ("return torch._scaled_mm(a, b, sa, sb)", (64, 1), (3, 2), r"scale_a of the shape \[64, 3\].*it is \[64, 1\]"),
        (NAMED.replace(FINE, "F.ScalingType.RowWise"), (64, 1), (4, 2), "by blocks too"),
        (NAMED.replace("1x128", "1x32"), (64, 12), (4, 2), "BlockWise1x128 or BlockWise128x128"),
        (NAMED.replace("(a, b,", "(a.half(), b.half(),"), (64, 3), (4, 2), "need matrices of float8"),
        (NAMED.replace("sb,", "sb.byte(),"), (64, 3), (4, 2), "block scales must be floats"),
        ("return _scaled_mm(a, b, (a @ b)[:, :3], sb)", (1,), (3, 2), "a block scale depends on a product"),
    ],
)
def test_what_does_not_fit_is_refused(body, sa, sb, message):
    with pytest.raises(epifuse.Error, match=message):
        fused(body, ARGUMENTS)(ints(64, 384, dtype=e4m3), ints(384, 256, dtype=e4m3), torch.ones(sa), torch.ones(sb))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_on_the_cpu(seed):
    random_products.check(seed, writer_type=random_block_scales.Writer)


@pytest.mark.parametrize("seed", range(40))
def test_the_reference_of_random_programs(seed):
    writer = random_block_scales.Writer(seed)
    program = epifuse.fuse(writer.program(), **writer.options)
    arguments = [random_products.build(spec, "cpu") for spec in writer.inputs.values()]
    torch.testing.assert_close(program.reference(*arguments), program(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_the_twin(seed, on_twin):
    on_twin(random_products.check, seed, "cpu", random_products.gpu_backend(seed), random_block_scales.Writer)


@pytest.mark.parametrize(("body", "m", "n"), [(NAMED, 4096, 7168), (NAMED, 64, 7168), (QUANTISED_SWIGLU, 4096, 4096)])
def test_one_kernel_does_it_all_and_keeps_its_speed(body, m, n):
    scale_a, scale_b = meta(56, m, dtype=torch.float32).T, meta(n // 128, 56, dtype=torch.float32).T
    operands = meta(m, 7168, dtype=e4m3), meta(n, 7168, dtype=e4m3).T, scale_a, scale_b
    logs = fused(body, ARGUMENTS)._program.compiler_logs(operands, {}, "sm_90a")
    assert len(logs) == 1
    assert_clean(logs)
