"""Dropout, in fused functions and through torch.compile: its mask's statistics, and that there is only one mask."""

import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_helpers import FORCE, no_warnings, plan, plan_for_h100, programs, work_left

import epifuse
from epifuse._pytorch.dropout import dropout_mask

TEXT = """def two(x, w, p=0.25):  # (
    y = x @ w
    return F.dropout(y, p,), torch.dropout(F.dropout(y, training=False), p, True)
"""


def ones(rows=70, columns=200, device="cpu", grad=False):
    """Their product is 1 everywhere, and x's gradient counts what is kept of each row."""
    x, w = torch.ones(rows, 16), torch.full((16, columns), 1 / 16)
    return [t.to(device, torch.bfloat16).requires_grad_(grad) for t in (x, w)]


@pytest.mark.parametrize("seed", [0, 1, -(2**63), 0x123456789ABCDEF])
def test_masks_look_independent(seed):
    def noise(seed):
        return (dropout_mask([512, 512], 0.3, seed, "cpu").float() - 0.7) / 0.21**0.5

    mask = noise(seed)
    shifted = torch.fft.irfft2(torch.fft.rfft2(mask).abs() ** 2).flatten()[1:] / 512
    pairs = [(x @ x.T).fill_diagonal_(0) / 512**0.5 for x in (mask, mask.T)]
    sums = [mask.sum(dim) / 512**0.5 for dim in (0, 1)]
    for scores in (shifted, *pairs, *sums):  # each is about standard normal
        assert 0.88 < scores.std() < 1.12
        assert scores.abs().max() < 6
    for other in (torch.ones(()), noise(seed + 1), noise(seed + 2**32)):
        assert abs((mask * other).sum() / 512) < 4


def test_text_follows_the_generator_and_agrees_with_its_reference(device):
    fused, operands = pickle.loads(pickle.dumps(epifuse.fuse(TEXT))), ones(device=device)
    results = []
    for function in (fused, fused, fused.reference):
        torch.manual_seed(3)
        results.append([*function(*operands), *function(*operands)])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    for index, result in enumerate(results[0]):
        assert result.float().unique().tolist() == [0, pytest.approx(4 / 3, rel=0.01)]
        assert (result == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert not any(torch.equal(result, other) for other in results[0][:index])


def test_the_mask_belongs_to_the_elements_and_not_to_the_tiles(device):
    def layer(x, w, seed):
        y = (x @ w).unflatten(1, (-1, 8)).transpose(0, 1)
        return F.dropout(y, 0.5, seed=seed), F.dropout(x, 0.5, seed=seed) @ w, F.dropout(y.sum(0), 0.5, seed=seed)

    fused, operands = epifuse.fuse(layer), (*ones(device=device), torch.tensor(-5, device=device))
    torch.testing.assert_close(fused(*operands), fused.reference(*operands), rtol=0, atol=0)


def test_ends_of_the_range_and_numpy():
    fused, (x, w) = epifuse.fuse(TEXT), (t.float().numpy() for t in ones())
    assert (fused(x, w, 0.0)[0] == 1).all()
    assert (fused(x, w, 1.0)[0] == 0).all()
    assert np.isnan(fused(x * np.nan, w)[0]).all()
    random.seed(1)
    first, second = fused(x, w)[0], fused(x, w)[0]
    random.seed(1)
    assert (fused(x, w)[0] == first).all()
    assert (first != second).any()
    assert (fused(x, w, dropout_seed=7)[0] == fused(x, w, dropout_seed=7)[0]).all()
    with pytest.raises(epifuse.ProgramError, match="between 0 and 1"):
        fused(x, w, 1.5)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.Dropout(0.5)

    def forward(self, x, w):
        return F.dropout(self.drop(x @ w), 0.5, self.training)


def assert_one_mask(function, *operands):
    y = function(*operands)
    (gradient,) = torch.autograd.grad(y, operands[0], torch.ones_like(y))
    assert 0.15 < (y != 0).float().mean() < 0.35
    assert torch.equal(gradient[:, 0], (y.float().sum(1) / 16).bfloat16())
    return y


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_fused_module_has_one_mask(device, is_checkpointed):
    module = Layer()
    fused = epifuse.fuse(module)
    function = (lambda *x: checkpoint(fused, *x, use_reentrant=False)) if is_checkpointed else fused
    for rows in (70, 33):
        assert_one_mask(function, *ones(rows, device=device, grad=True))
    module.eval()
    state = torch.get_rng_state()
    assert (fused(*ones(device=device)) == 1).all()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fused", [epifuse.fuse(Layer()), epifuse.fuse("def f(accum): return dropout(dropout(accum))")])
def test_a_fused_function_in_a_compiled_graph(fused):
    compiled = torch.compile(lambda x, w: fused(x, w), backend="aot_eager", fullgraph=True, dynamic=True)
    first, second, _ = (assert_one_mask(compiled, *ones(rows, grad=True)) for rows in (70, 70, 33))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_back_end_takes_dropout_into_the_epilogue(is_checkpointed, dynamic):
    layer = Layer()
    function = (lambda x, w: checkpoint(layer, x, w, use_reentrant=False)) if is_checkpointed else layer
    record = plan(function, *ones(grad=True), check=False, dynamic=dynamic)
    assert programs(record).count("dropout_mask(") >= 2
    assert work_left(record.graphs[0]) == ["inductor_seeds"]
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(assert_one_mask(record.compiled, *ones(grad=True)))
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


REENTERED = {
    "before_and_after_a_matmul": lambda x, w: F.dropout(F.dropout(x, 0.3) @ w, 0.3),
    "a_matmul_in_the_backward_pass_alone": lambda x, w: x * (torch.rand_like(x) > 0.3) @ w,
    "batched_only_without_gradients": lambda x, w: F.dropout(x.transpose(0, 1) @ (w * 2), 0.3),
    "beside_other_draws": lambda x, w: F.dropout((x + torch.randn_like(x).sign()) @ w, 0.3),
}


@pytest.mark.parametrize("name", REENTERED)
def test_a_reentrant_checkpoint_gets_the_same_masks_with_and_without_gradients(name, device):
    torch.compiler.reset()
    compiled, results = torch.compile(REENTERED[name], backend="epifuse", options=FORCE), []
    operands = [torch.ones(shape, device=device).bfloat16().requires_grad_() for shape in ((2, 8, 16), (16, 24))]
    for has_gradients in (False, True):
        torch.manual_seed(1)
        with no_warnings(), torch.set_grad_enabled(has_gradients):
            results.append(compiled(*operands))
    assert results[0].unique().numel() > 1
    assert torch.equal(*results)


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_memory_budget_keeps_the_seeds(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_one_mask(plan(Layer(), *ones(grad=True), check=False).compiled, *ones(grad=True))


@pytest.mark.parametrize(
    "drop",
    [
        epifuse.fuse(lambda x, w: F.dropout(torch.relu(x @ w))),
        lambda x, w: F.dropout(torch.relu(x @ w).transpose(0, 1)),
    ],
    ids=["in a fused function", "of a transposed tensor"],
)
@torch._functorch.config.patch(activation_memory_budget=0.5)
def test_a_memory_budget_keeps_the_seeds_of_other_masks(drop):
    torch.compiler.reset()
    x, w = torch.randn(8, 16, 128, requires_grad=True), (torch.randn(128, 128) / 11).requires_grad_()
    y = torch.compile(lambda x, w: drop(drop(x, w), w) @ w, backend="epifuse", options=FORCE)(x, w)
    y.backward(y.detach())
    torch.testing.assert_close((x.grad * x).sum(), y.square().sum(), rtol=1e-3, atol=0)  # y is homogeneous in x


def test_inductors_loops_compute_the_mask_that_the_epilogue_did(device):
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(
        lambda x, w: checkpoint(layer, x, w, use_reentrant=False), backend="epifuse", options=FORCE
    )
    with no_warnings():
        assert_one_mask(compiled, *ones(device=device, grad=True))


def test_fallback_random_leaves_dropout_to_pytorch():
    record = plan(Layer(), *ones(grad=True), check=False, options=FORCE | {"fallback_random": True})
    assert "dropout" not in programs(record)


def test_dropout_before_a_norm_pays_on_an_h100():
    def fn(x, w, bias, residual):
        return F.layer_norm(F.dropout(F.linear(x, w, bias), 0.1) + residual, [768])

    operands = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((16384, 3072), (768, 3072), 768, (16384, 768)))
    assert "dropout_mask" in programs(plan_for_h100(fn, *operands))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["fuse", "compile"])
def test_each_replay_of_a_graph_has_a_new_mask(route):
    function = epifuse.fuse(Layer()) if route == "fuse" else torch.compile(Layer(), backend="epifuse", options=FORCE)
    operands = ones(device="cuda")
    function(*operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(*operands)
    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        results.append(y.clone())
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


@pytest.mark.gpu
def test_a_graph_of_cupys_needs_a_seed_that_it_changes():
    cupy = pytest.importorskip("cupy")
    dropped = epifuse.fuse("def dropped(x, w): return F.dropout(x @ w, 0.5)")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, seed = cupy.ones((64, 64), cupy.float16), cupy.zeros((), cupy.int64)
        seed += 1
        dropped(x, x, dropout_seed=seed)
        stream.begin_capture()
        with pytest.raises(epifuse.OperandError, match="repeat one dropout mask"):
            dropped(x, x)
        seed += 1
        y = dropped(x, x, dropout_seed=seed)
        graph, results = stream.end_capture(), []
        for _ in range(2):
            graph.launch()
            results.append(y.get())
    assert (results[0] != results[1]).any()
