"""The loss head: a linear layer with cross-entropy, whose logits neither pass sweeps over. And argmax, for decoding."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    FORCE,
    assert_as_good_as_eager,
    assert_equals_eager,
    assert_whole,
    empty,
    no_warnings,
    normal,
    plan,
    plan_for_h100,
    programs,
    step,
    whole_numbers,
    widened,
)

from epifuse.torch import _loss_head, _loss_returned
from epifuse.torch._dry_run import DryRun
from epifuse.torch._nodes import VIEW_OPS, hint, op_name

CLASSES = 777
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def _no_logits_are_used(monkeypatch):
    monkeypatch.setattr(_loss_returned, "are_logits_used", False)
    monkeypatch.setattr(_loss_returned, "may_be_recomputed", False)


def operands(scale=1.0, dtype=torch.bfloat16, length=12, device="cpu"):
    x, w = normal(3, length, 32, scale=scale, dtype=dtype), normal(CLASSES, 32, scale=0.3, dtype=dtype)
    labels = torch.randint(CLASSES, (3, length)).masked_fill(torch.rand(3, length) < 0.2, -100)
    floats = (t.to(device).requires_grad_() for t in (x, w))
    return *floats, labels.to(device), torch.rand(CLASSES).to(device)


def loss(logits, labels, *args, **kwargs):
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), *args, **kwargs)


def by_hand(x, w, labels, weights):
    logits = F.linear(x, w).float()
    normaliser = logits.logsumexp(-1)
    return (normaliser - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0] + 0.01 * normaliser**2).mean()


def returning(x, w, labels, weights):
    logits = F.linear(x, w)
    return loss(logits, labels), logits.detach(), logits.argmax(-1)


HEADS = {
    "plain": lambda x, w, labels, weights: loss(F.linear(x, w), labels),
    "16_bit_loss": lambda x, w, labels, weights: F.cross_entropy(F.linear(x, w).flatten(0, 1), labels.flatten()),
    "smoothing_and_class_weights": lambda x, w, labels, weights: loss(x @ w.T, labels, weights, label_smoothing=0.1),
    "token_weights": lambda x, w, labels, weights: loss(x @ w.T, labels, reduction="none") * weights[: labels.numel()],
    "soft_cap_and_shift": lambda x, w, labels, weights: loss((3 * torch.tanh(x @ w.T / 3))[:, :-1], labels[:, 1:]),
    "bias_and_temperature": lambda x, w, labels, weights: loss(F.linear(x, w, w[:, 0] * 2) / 0.7, labels),
    "masked_classes": lambda x, w, labels, weights: loss((x @ w.T).masked_fill(weights < 0.3, -30.0), labels),
    "weights_by_column": lambda x, w, labels, weights: loss(x @ w.T.contiguous(), labels, label_smoothing=0.1),
    "tied_weights": lambda x, w, labels, weights: loss(F.linear(x + w[labels.clamp(min=0)], w), labels),
    "frozen_weights": lambda x, w, labels, weights: loss(x @ w.detach().T.contiguous(), labels, reduction="sum"),
    "by_hand_with_a_z_loss": by_hand,
    "returned_logits": returning,
}


def full_size_work(record):
    """The ops of both passes that give a tensor as large as the logits."""
    nodes = (node for graph in record.graphs for node in graph.graph.nodes if node.op == "call_function")
    wide = (x for x in nodes if torch.is_tensor(t := x.meta.get("val")) and t.dim() > 1 and t.shape[-1] == CLASSES)
    return [
        name
        for x in wide
        if x.meta["val"].numel() > 32 * CLASSES and (name := op_name(x)) not in (*VIEW_OPS, "getitem")
    ]


@pytest.mark.parametrize("name", HEADS)
@HALVES
def test_no_pass_reads_the_logits(name, dtype):
    record = plan(HEADS[name], *operands(dtype=dtype), check=name != "returned_logits")
    assert "gemm_loss_gradient" in programs(record)
    assert set(full_size_work(record)) <= ({"expand"} if "class_weights" in name else set())
    assert all(decision.fused for decision in record.decisions)
    skips_rows = name not in ("by_hand_with_a_z_loss", "returned_logits")
    assert all(("grouped_mm" in x.program) == skips_rows for x in record.decisions if "gradient" in x.program)
    assert ("grouped_mm" in record.decisions[0].program) == (skips_rows or dtype == torch.float16)


def test_the_forward_pass_may_multiply_by_the_softmax_too():
    def function(x, w, labels, weights):
        logits = F.linear(x, w)
        return loss(logits, labels), logits.detach().softmax(-1) @ w.detach()

    assert "gemm_loss_gradient" in programs(plan(function, *operands()))


def test_any_logits_and_any_sizes():
    """Whole numbers make the logits exact, so that even a huge loss has gradients to compare."""
    function = HEADS["soft_cap_and_shift"]
    plan(function, *operands(), dynamic=True)
    function = HEADS["smoothing_and_class_weights"]
    record = plan(function, *operands(), dynamic=True)
    for length, scale in ((12, 2.0**-30), (5, 1.0), (7, 8.0), (12, 2.0**12), (9, 2.0**100)):
        _, _, labels, weights = operands(length=length)
        x, w = whole_numbers(3, length, 32) * scale, whole_numbers(CLASSES, 32, most=2)
        given = x.requires_grad_(), w.requires_grad_(), labels, weights
        assert_as_good_as_eager(step(record.compiled, given), function, given)
    assert "grouped_mm" in programs(record)
    assert len(record.graphs) == 2


@HALVES
@pytest.mark.parametrize("start", [0, 1])
def test_a_size_that_only_a_gradient_has_whole_is_computed_from_the_inputs(dtype, start):
    def function(x, w, labels, weights):
        return loss(F.linear(x, w)[:, start:], labels[:, start:], reduction="none")

    assert "gemm_loss_gradient" in programs(plan(function, *operands(dtype=dtype), dynamic=True))


@pytest.mark.parametrize(("odd", "label"), [(math.nan, 5), (math.inf, 5), (math.nan, -100), (-math.inf, -100)])
@HALVES
def test_a_row_that_is_not_finite_spoils_what_it_does_in_pytorch(odd, label, dtype):
    x, *rest = operands(dtype=dtype)
    x.data[0, 0, 0], rest[1][0, 0] = odd, label
    assert not plan(HEADS["plain"], x, *rest).results[2].isfinite().any()


def test_a_dropped_token_that_is_not_finite_spoils_only_the_weights_gradient():
    x, *rest = operands()
    x.data[0, -1, 0] = math.nan
    record = plan(lambda x, w, labels, _: loss((x @ w.T)[:, :-1], labels[:, 1:]), x, *rest, check=False)
    assert [bool(result.isfinite().all()) for result in record.results] == [True, True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, labels, weights: (loss(logits := F.linear(x, w), labels), logits * 2),
        lambda x, w, labels, weights: loss(logits := F.linear(x, w), labels) + logits.float().square().mean(),
        lambda x, w, labels, weights: loss(logits := x @ w.T, labels) + loss(logits, labels.clamp(min=0).flip(1)),
        lambda x, w, labels, weights: loss(logits := (x @ w.T).float() + 1e3 * weights, logits.argmax(-1)),
        lambda x, w, labels, weights: loss(3 * torch.tanh(x @ w.T / 3), labels, label_smoothing=0.1),
        lambda x, w, labels, weights: loss(x @ w.T * x[..., :1], labels),
        lambda x, w, labels, weights: loss((logits := x[0] @ w.T)[:, None] + logits, labels[0].repeat(12)),
    ],
    ids=["logits_with_a_gradient", "penalty", "two_labels", "own_labels", "smoothed_cap", "scale_by_row", "pairs"],
)
def test_other_heads_keep_their_logits(function):
    assert "gemm_loss_gradient" not in programs(plan(function, *operands()))


def test_a_gradient_that_is_rounded_to_fp8_is_not_rewritten():
    def function(x, w, labels, weights):
        return loss((x @ w.T).to(torch.float8_e4m3fn), labels, reduction="sum")

    assert "gemm_loss_gradient" not in programs(plan(function, *operands(), check=False))


def float16_logits(kind, rows=160):
    """Operands whose logits are all but exact, so that the gradient's own errors show. The weights have a mean."""
    x, w = whole_numbers(rows, 32, dtype=torch.float16) / 8, whole_numbers(CLASSES, 32, dtype=torch.float16) / 4
    labels = torch.randint(CLASSES, (rows,))
    w[:, 0], w[:, 1], w[5, 1], x[:, 1] = 4, 0, 1, 0
    if kind == "wild":
        x *= 2.0 ** torch.randint(7, (rows, 1))
    elif kind != "flat":  # one class is far above the rest
        x[:, 1] = 19 if kind == "wrong" else 8
        labels = labels.clamp(min=6) if kind == "wrong" else labels * 0 + 5
    return x.requires_grad_(), w.requires_grad_(), labels


def scaled_gradients(function, scale, x, w, labels):
    return torch.autograd.grad(function(x, w, labels) * scale, (x, w))


@pytest.mark.parametrize("z_loss", [0, -1e4], ids=["plain", "mostly_labels"])
def test_float16_is_as_exact_as_pytorch_and_overflows_with_it(z_loss):
    def function(x, w, labels):
        logits = F.linear(x, w).float()
        return (logits.logsumexp(-1) / (1 - z_loss) - logits.gather(-1, labels[:, None])[:, 0]).mean()

    compiled = plan(function, *float16_logits("flat")).compiled
    overflowed = []
    for kind, scale in itertools.product(("flat", "wild", "wrong", "right"), (1.0, 2.0**14, 2.0**24)):
        given = float16_logits(kind)
        exact = scaled_gradients(function, scale, *map(widened, given))
        ours, eager = (scaled_gradients(each, scale, *given) for each in (compiled, function))
        for got, want, truth in zip(ours, eager, exact, strict=True):
            overflowed.append(not want.isfinite().all())
            assert overflowed[-1] != got.isfinite().all(), (kind, scale)
            assert overflowed[-1] or (got - truth).norm() <= 1.5 * (want - truth).norm(), (kind, scale)
    assert 0 < sum(overflowed) < len(overflowed) / 2


@torch._functorch.config.patch(donated_buffer=False)
def test_a_large_loss_scale_keeps_the_least_float16_probabilities_in_each_backward_pass():
    x, w, labels = float16_logits("right")
    x.data[:, 1], w.data[5, 0] = 27, 0  # the gradient's first column is then that of the other classes alone
    function = functools.partial(HEADS["plain"], weights=None)
    value = plan(function, x, w, labels, dynamic=True, check=False).compiled(x, w, labels)
    for scale in (2.0**34, math.inf, 2.0**38):
        got = torch.autograd.grad(value * scale, x, retain_graph=True)[0][:, 0]
        want = scaled_gradients(function, scale, widened(x), widened(w), labels)[0][:, 0]
        assert torch.allclose(got.float(), want, rtol=2e-3, atol=0) if scale < math.inf else not got.isfinite().any()


@pytest.mark.parametrize("copies_large", [False, True])
@torch._functorch.config.patch(donated_buffer=False)
def test_float16s_backward_pass_can_run_again_if_a_hook_copies_only_some_tensors(copies_large):
    def unpack(x):
        return x.clone() if (x.numel() > 10 * CLASSES) == copies_large else x

    x, w, labels = float16_logits("wild")
    compiled = plan(functools.partial(HEADS["plain"], weights=None), x, w, labels).compiled
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        value = compiled(x, w, labels)
    first, second = (torch.autograd.grad(value * 1024, (x, w), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_float16_logits_overflow_as_in_pytorch():
    x, *rest = operands(dtype=torch.float16)
    x.data[0, 0], rest[1][0, 0] = 3e4, 5
    assert plan(HEADS["plain"], x, *rest).results[0].isnan()


@HALVES
def test_autocast(dtype):
    def function(*given):
        with torch.autocast("cpu", dtype):
            return HEADS["plain"](*given)

    given = operands(dtype=torch.float32)
    record = plan(function, *given, check=False)
    assert "gemm_loss_gradient" in programs(record)
    for got, eager, exact in zip(record.results, step(function, given), step(HEADS["plain"], given), strict=True):
        assert (got - exact).norm() <= 1.5 * (eager - exact).norm() + 1e-4 * exact.norm()


def test_ignored_rows_are_skipped_however_many_they_are():
    x, w, labels, weights = operands()
    function = HEADS["frozen_weights"]
    compiled = plan(function, x, w, labels, weights).compiled
    for changed in (labels.clamp(min=0), torch.full_like(labels, -100), labels.where(labels == labels.max(), -100)):
        assert_as_good_as_eager(step(compiled, (x, w, changed, weights)), function, (x, w, changed, weights))


def test_a_mean_over_no_labels_has_no_gradient():
    x, w, labels, weights = operands()
    record = plan(lambda x, w, labels, weights: loss(x @ w.T, labels, weights), x, w, labels * 0 - 100, weights)
    assert "grouped_mm" in programs(record)
    assert not any(gradient.any() for gradient in record.results[1:])


def test_rows_that_anything_reads_are_not_skipped():
    def function(x, w, labels, weights):
        logits = F.linear(x, w).float().flatten(0, 1).log_softmax(-1)
        return F.nll_loss(logits, labels.flatten()), logits.detach().mean(-1)

    found = programs(plan(function, *operands()))
    assert "gemm_loss_gradient" in found
    assert "grouped_mm" not in found


def two_masks(nll, logits, labels):
    a, b = labels.flatten()[:6] % 2, labels.flatten()[6:12] % 2
    return sum(torch.where(mask, nll.view(6, 6), 0).sum() for mask in (a[:, None] == b[None], a[None] == b[:, None]))


def shifted_masks(nll, logits, labels):
    mask, zeros = labels[:, 1:] > 500, torch.zeros(nll.shape, dtype=torch.bool)
    return sum(torch.where(zeros.slice_scatter(mask, 1, *ends), nll, 0).sum() for ends in ((1, None), (0, -1)))


@pytest.mark.parametrize(
    "total",
    [
        lambda nll, logits, labels: torch.where(labels > 300, nll / logits.detach().amax(-1), 0).sum(),
        lambda nll, logits, labels: torch.where(labels > 300, nll * logits.detach().amax(-1).log(), 0).sum(),
        two_masks,
        shifted_masks,
    ],
    ids=["a pole", "a logarithm", "two masks", "shifted masks"],
)
def test_rows_are_not_skipped_if_a_row_of_zeros_would_show(total):
    def function(x, w, labels, weights):
        logits = F.linear(x, w).float()
        return total(-logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0], logits, labels)

    x, w, labels, weights = operands()
    assert "grouped_mm" not in programs(plan(function, x, w, labels.clamp(min=0), weights))


def test_rows_are_not_skipped_if_a_product_of_zero_has_no_logit():
    x, w, labels, _ = operands()
    given = (t.detach().abs().requires_grad_() for t in (x, w))
    record = plan(lambda x, w, labels: loss(10 / (x @ w.T).float(), labels), *given, labels)
    assert "gemm_loss_gradient" in programs(record)
    assert all(result.isfinite().all() for result in record.results)


@pytest.mark.parametrize("shape", [(3, 12, CLASSES), (4, 12, 1)], ids=str)
def test_a_scatter_reads_only_the_corner_of_a_larger_source(shape):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels, source):
            ctx.save_for_backward(scores := logits.log_softmax(-1), labels, source)
            return -scores.gather(-1, labels).sum()

        @staticmethod
        def backward(ctx, gradient):
            scores, labels, source = ctx.saved_tensors
            return (scores.exp() - torch.zeros_like(scores).scatter(-1, labels, source)) * gradient, None, None

    def function(x, w, labels, weights):
        source = weights[: shape[-1]].float().expand(shape)
        return Loss.apply(F.linear(x, w).float(), labels.clamp(min=0)[..., None], source)

    plan(function, *operands())


def test_a_sum_of_the_logits_as_integers_casts_them_first():
    def function(x, w, labels):
        logits = F.linear(x, w).float() / 4
        return loss(logits, labels), logits.detach().sum(-1, dtype=torch.int64)

    x, w = (whole_numbers(*shape, most=1).requires_grad_() for shape in ((3, 12, 32), (CLASSES, 32)))
    plan(function, x, w, operands()[2])


def test_float16_logits_are_computed_again_from_what_the_user_cannot_overwrite():
    def function(x, w, bias, labels):
        hidden = x * 2
        return loss(F.linear(hidden, w, bias), labels), hidden

    def run(f, x, w, bias, labels):
        result, hidden = f(x, w, bias := bias.clone(), labels)
        hidden.zero_()
        bias.zero_()
        return result

    torch.compiler.reset()
    x, w, labels, weights = operands(dtype=torch.float16)
    given, record = (x, w.detach(), weights.half(), labels), DryRun(options=FORCE)
    results = step(functools.partial(run, torch.compile(function, backend=record)), given)
    assert "gemm_loss_gradient" in programs(record)
    assert_as_good_as_eager(results, functools.partial(run, function), given)


def test_a_label_out_of_range_is_an_error():
    x, w, labels, weights = operands()
    compiled = plan(HEADS["plain"], x, w, labels, weights).compiled
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(x, w, labels + CLASSES, weights)


@HALVES
def test_through_generated_code(device, dtype):
    torch.compiler.reset()
    function = HEADS["smoothing_and_class_weights"]
    compiled = torch.compile(function, backend="epifuse", options=FORCE)
    for scale in (1.0, 50.0):  # the second is beyond the range of the first run's shift
        given = operands(scale, dtype, device=device)
        with no_warnings():
            assert_as_good_as_eager(step(compiled, given), function, given)


@HALVES
@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensors_may_come_back_as_contiguous_copies(device, dtype, dynamic):
    """As they do from `save_on_cpu(pin_memory=True)`."""
    torch.compiler.reset()
    function, given = HEADS["plain"], operands(dtype=dtype, device=device)
    compiled = torch.compile(function, backend="epifuse", options=FORCE, dynamic=dynamic)
    with no_warnings(), torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        results = step(compiled, given)
    assert_as_good_as_eager(results, function, given)


def test_a_checkpoint_recomputes_a_call_by_the_graph_that_ran_it(monkeypatch):
    """The second length makes a dynamic graph, which is too small to be rewritten."""
    monkeypatch.setattr(_loss_head, "is_large_head", lambda logits, _: hint(logits.shape[0]) > 30)
    (x, w, labels, _), function = operands(), functools.partial(HEADS["plain"], weights=None)

    def gradients(head):
        calls = [(x[:, :length].clone(), w, labels[:, :length].clone()) for length in (12, 5)]
        return torch.autograd.grad(sum(checkpoint(head, *call, use_reentrant=False) for call in calls), (x, w))

    torch.compiler.reset()
    torch._C._dynamo.eval_frame._set_lru_cache(True)  # as in a new process
    with torch._inductor.config.patch(fx_graph_cache=False):
        got = gradients(torch.compile(function, backend="epifuse", options=FORCE))
    torch.testing.assert_close(got, gradients(function), rtol=0.02, atol=2e-3)


def test_a_length_that_comes_from_a_float_is_no_internal_error():
    def function(x, w, labels, weights):
        length = int(x.shape[1] * 0.75)
        return loss(F.linear(x[:, :length], w), labels[:, :length], reduction="none")

    with no_warnings():
        plan(function, *operands(), dynamic=True)


@pytest.mark.parametrize(
    ("rows", "features", "dtype", "is_rewritten"),
    [
        (8192, 2048, torch.bfloat16, True),
        (64, 2048, torch.bfloat16, False),
        (8192, 2048, torch.float16, True),
        (8192, 8192, torch.float16, False),
    ],
)
def test_only_a_large_head_pays_on_an_h100(rows, features, dtype, is_rewritten):
    x, w = (empty(size, features, dtype=dtype, grad=True) for size in (rows, 50257))
    given = x, w, torch.empty(rows, dtype=torch.int64)
    record = plan_for_h100(lambda x, w, labels: loss(F.linear(x, w), labels), *given, grad=True)
    assert ("gemm_loss_gradient" in programs(record)) == is_rewritten
    assert len(record.decisions) == 3


def test_a_head_on_rows_that_depend_on_data_keeps_its_logits():
    def function(x, w, labels, weights):
        chosen = (labels.flatten() != -100).nonzero()[:, 0]
        return loss(F.linear(x.flatten(0, 1)[chosen], w), labels.flatten()[chosen])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert "gemm_loss_gradient" not in programs(plan(function, *operands()))


def test_a_maximum_of_the_loss_itself_is_no_head():
    with no_warnings():
        plan(lambda x, w, labels, weights: loss(F.linear(x, w), labels).amax(-1), *operands())


def test_argmax_takes_the_first_of_equal_rounded_logits():
    def function(x, w):
        logits = x @ w.T
        return logits.float().argmax(-1), *logits.min(0), logits.argmax()

    x, w = whole_numbers(5, 64, most=9), whole_numbers(CLASSES, 64, most=9)
    x[1, 0] = math.nan
    assert_whole(assert_equals_eager(function, x, torch.cat([w, w])))


def test_decoding_never_stores_its_logits_on_an_h100():
    assert_whole(plan_for_h100(lambda x, w: F.linear(x, w).float().argmax(-1), empty(32, 4096), empty(128256, 4096)))
