"""An RMSNorm between two matmuls: the first sums its squares, and the second applies its scale."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch_helpers import (
    FORCE,
    assert_as_good_as_eager,
    assert_whole,
    empty,
    normal,
    plan,
    plan_for_h100,
    programs,
    step,
    work_left,
)

from epifuse.torch._dry_run import DryRun

ROWS, WIDTH = 24, 320


def llama_norm(x, gain, eps):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma_norm(x, gain, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * (1.0 + gain.float())).type_as(x)


def torch_norm(x, gain, eps):
    return F.rms_norm(x, x.shape[-1:], gain, eps)


def block(norm, eps=1e-6):
    def fn(a, w, residual, gain, gate, up, bias):
        x = residual + F.linear(a, w)
        h = norm(x, gain, eps)
        return x, F.silu(F.linear(h, gate)) * F.linear(h, up, bias)

    return fn


def operands(dtype=torch.bfloat16, scale=1.0):
    shapes = (2, ROWS, 16), (WIDTH, 16), (2, ROWS, WIDTH), (WIDTH,), (64, WIDTH), (64, WIDTH), (64,)
    scales = scale, 0.25, scale, 1, WIDTH**-0.5, WIDTH**-0.5, 1
    return [normal(*shape, dtype=dtype, scale=size) for shape, size in zip(shapes, scales, strict=True)]


@pytest.mark.parametrize(("norm", "dynamic"), [(llama_norm, False), (gemma_norm, True), (torch_norm, False)])
def test_no_kernel_is_left_for_the_norm(norm, dynamic):
    arguments = operands()
    torch._dynamo.maybe_mark_dynamic(arguments[0], 1) if dynamic else None
    torch._dynamo.maybe_mark_dynamic(arguments[2], 1) if dynamic else None
    assert_whole(plan(block(norm), *arguments, dynamic=None), ops=2)


@pytest.mark.parametrize("eps", [0.0, 1e-6, 10.0])
def test_rows_of_any_size_and_gains_of_zero(eps):
    torch.manual_seed(0)
    arguments = operands()
    sizes = torch.tensor([0, 1e-12, 1e-3, 1, 1e4, 1e15] * (ROWS // 6)).bfloat16()[:, None]
    arguments[0] *= sizes
    arguments[2] *= sizes
    arguments[2][0, 3, 5] = torch.inf
    arguments[3][::3] = 0
    fn = block(llama_norm, eps)
    record = plan(fn, *arguments, check=False)
    assert_whole(record, ops=2)
    got, eager = record.results[1].double(), fn(*arguments)[1].double()
    exact = block(torch_norm, eps)(*(x.double() for x in arguments))[1]
    assert torch.equal(got.isnan(), eager.isnan())
    assert got.isnan().any()
    ours, theirs = ((x - exact).nan_to_num().abs().mean((0, 2)).view(-1, 6).mean(0) for x in (got, eager))
    assert (ours <= 1.1 * theirs).all()


@pytest.mark.parametrize("norm", [llama_norm, gemma_norm, torch_norm])
def test_rows_at_the_ends_of_the_range(norm, device):
    def fn(a, w, residual, gain, out):
        return norm(residual + a @ w, gain, 1e-12) @ out

    sizes = torch.tensor([1e-39, 1e-38, 1e17, 1e20, 1e37, 6e37, 1, 1])[:, None]
    residual = (torch.randn(8, WIDTH) * sizes).bfloat16()
    residual[6, 5], residual[7, 5] = torch.inf, torch.nan
    arguments = normal(8, 16, scale=0), normal(16, WIDTH), residual, normal(WIDTH, scale=3), normal(WIDTH, 256)
    record = plan(fn, *(x.to(device) for x in arguments), check=False)
    assert_whole(record, ops=2)
    got, eager, exact = record.results[0].cpu(), fn(*arguments), fn(*(x.double() for x in arguments))
    assert not got[3:6].any() and not eager[3:6].any()
    assert got[6:].isnan().all() and eager[6:].isnan().any(1).all()
    ours, theirs = ((x - exact)[:3].abs().mean(1) for x in (got, eager))
    assert (ours <= 1.2 * theirs).all()


def test_a_scale_from_other_squares_stays_before_the_matmul():
    def fn(a, w, out):
        x = (a @ w).float()
        return (x * (x.tanh().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(a.dtype) @ out

    plan(fn, normal(ROWS, 16, scale=1e25), normal(16, WIDTH), normal(WIDTH, 32))


def test_float16_keeps_its_norm_and_does_not_overflow():
    arguments = operands(torch.float16, scale=5000)
    arguments[3] *= 30
    arguments[4] /= 30
    arguments[5] /= 30
    record = plan(block(llama_norm), *arguments)
    assert record.results[1].isfinite().all()
    assert "mul" in work_left(record.graphs[0])


def test_a_normed_value_that_something_else_reads_is_computed_as_written():
    def fn(a, w, gain, out):
        h = llama_norm(a @ w, gain, 1e-6)
        return h, h @ out

    record = plan(fn, normal(ROWS, 16), normal(16, WIDTH), normal(WIDTH), normal(WIDTH, 32))
    assert "*" not in record.decisions[1].program


def test_emulated_casts_keep_the_norms_roundings():
    record = plan(block(llama_norm), *operands(), options=FORCE | {"emulate_precision_casts": True})
    assert "mul" in work_left(record.graphs[0])


def test_the_estimate_moves_the_scale_in_a_prefill():
    shapes = (8192, 4096), (2560, 4096), (8192, 2560), (2560,), (9728, 2560), (9728, 2560), (9728,)
    record = plan_for_h100(block(llama_norm), *(empty(*shape) for shape in shapes))
    assert_whole(record, ops=2)
    assert "rsqrt" in programs(record)
    assert all(decision.saved > 0 for decision in record.decisions)


def test_a_norm_that_a_tile_finishes_stays_there():
    shapes = (65536, 1024), (128, 1024), (65536, 128), (128,), (1024, 128), (1024, 128), (1024,)
    record = plan_for_h100(block(llama_norm), *(empty(*shape) for shape in shapes))
    assert_whole(record, ops=2)
    assert not any("norm's work" in decision.reason for decision in record.decisions)


def mlp(norm, eps=1e-6):
    def fn(x, gain, gate, up, down):
        h = norm(x, gain, eps)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    return fn


def mlp_operands(dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (2, ROWS, WIDTH), (WIDTH,), (288, WIDTH), (288, WIDTH), (WIDTH, 288)
    return [normal(*shape, dtype=dtype, scale=WIDTH**-0.5 if len(shape) == 2 else 1) for shape in shapes]


@pytest.mark.parametrize("norm", [llama_norm, gemma_norm, torch_norm])
def test_the_gradient_is_finished_by_the_matmuls_after_the_norm(norm):
    arguments = mlp_operands()
    arguments[0] *= torch.tensor([0, 1e-3, 1, 1e4] * (ROWS // 4)).bfloat16()[:, None]
    arguments[1][::3] = 0
    arguments = [x.requires_grad_() for x in arguments]
    record = plan(mlp(norm), *arguments, check=False)
    assert "sum" not in work_left(record.graphs[1])
    assert any("silu_backward" in x.program and ".sum(1" in x.program for x in record.decisions)
    eager = step(mlp(norm), arguments)
    exact = step(mlp(norm), [x.detach().double().requires_grad_() for x in arguments])
    for got, want, truth in zip(record.results, eager, exact, strict=True):
        ours, theirs = ((x - truth).abs() for x in (got, want))
        if got.dim() == 3:  # each size of row by itself
            ours, theirs = (x.view(-1, 4, WIDTH).mean((0, 2)) for x in (ours, theirs))
            assert (ours <= 1.1 * theirs).all()
        assert ours.mean() <= 1.1 * theirs.mean()


def test_a_norms_gradient_does_not_read_a_product_that_the_user_may_overwrite():
    def fn(x, gain, up, down):
        z = llama_norm(x, gain, 1e-6) @ up
        return z.relu() @ down, z

    def run(f, *arguments):
        y, z = f(*arguments)
        z.mul_(3)
        return y

    torch.compiler.reset()
    arguments = [normal(*shape, scale=0.2, grad=True) for shape in ((ROWS, 64), (64,), (64, 64), (64, 64))]
    results = step(functools.partial(run, torch.compile(fn, backend=DryRun(options=FORCE))), arguments)
    assert_as_good_as_eager(results, functools.partial(run, fn), arguments)


def test_rows_whose_squares_overflow_have_eagers_gradient():
    arguments = mlp_operands()
    arguments[0][0, 0] *= 1e20
    assert plan(mlp(llama_norm), *(x.requires_grad_() for x in arguments)).results[1].isfinite().all()


def test_float16_keeps_its_norms_gradient():
    record = plan(mlp(llama_norm), *(x.requires_grad_() for x in mlp_operands(torch.float16)))
    assert not any("silu_backward" in x.program and ".sum(" in x.program for x in record.decisions)


@pytest.mark.parametrize(("rows", "pays"), [(4096, True), (64, False)])
def test_the_estimate_takes_the_sum_earlier_in_a_large_step(rows, pays):
    shapes = (rows, 4096), (4096,), (14336, 4096), (14336, 4096), (4096, 14336)
    record = plan_for_h100(mlp(llama_norm), *(empty(*shape, grad=True) for shape in shapes), grad=True)
    assert any("silu_backward" in x.program and ".sum(" in x.program for x in record.decisions) == pays
    assert ("sum" not in work_left(record.graphs[1])) == pays
