"""A loss head whose logits the user gets too, with or without their gradient."""

import functools

import pytest
import torch
import torch.nn.functional as F
from test_torch_loss import (
    CLASSES,
    _no_logits_are_used,  # noqa: F401 (a fixture for every test)
    full_size_work,
    loss,
    operands,
    returning,
)
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    FORCE,
    assert_as_good_as_eager,
    plan,
    programs,
    step,
)

from epifuse.torch import _loss_returned
from epifuse.torch._dry_run import DryRun


@torch._functorch.config.patch(donated_buffer=False)
def test_returned_logits_stay_intact_and_the_backward_pass_can_run_again():
    x, w, labels, weights = operands()
    value, logits, tokens = plan(returning, x, w, labels, weights, check=False).compiled(x, w, labels, weights)
    before = logits.clone()
    first, second = (torch.autograd.grad(value, (x, w), retain_graph=True) for _ in range(2))
    torch.testing.assert_close((logits, tokens, first), (before, before.argmax(-1), second), rtol=0, atol=0)
    torch.testing.assert_close(logits, F.linear(x, w))
    torch.testing.assert_close(value, loss(logits, labels))
    torch.testing.assert_close(first, torch.autograd.grad(loss(F.linear(x, w), labels), (x, w)), rtol=0.02, atol=1e-3)


class Head(torch.nn.Linear):
    """As a model of transformers ends."""

    def forward(self, x, labels):
        logits = super().forward(x.tanh()[:, 0:])
        return loss(logits, labels), logits


@pytest.mark.parametrize(("bias", "is_frozen", "dynamic"), [(False, False, False), (True, True, True)])
def test_logits_with_a_gradient_cost_nothing_until_they_are_used(bias, is_frozen, dynamic):
    head, (x, _, labels, _), record = Head(32, CLASSES, bias).bfloat16(), operands(), DryRun(options=FORCE)
    head.weight.requires_grad_(not is_frozen)
    torch.compiler.reset()
    compiled = torch.compile(head, backend=record, fullgraph=True, dynamic=dynamic)
    leaves = [t for t in (x, *head.parameters()) if t.requires_grad]
    for _ in range(2):
        (value, logits), (eager, _) = compiled(x, labels), head(x, labels)
        assert logits.requires_grad
        logits.mul_(2)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves) for y in (value, eager)), rtol=0.02, atol=1e-3)
    assert "gemm_loss_gradient" in programs(record)
    assert not full_size_work(record)
    for graphs in (2, 4, 4):  # the first use is right too, and after it the graph is compiled as it is written
        assert_as_good_as_eager(step(compiled, (x, labels), head), head, (x, labels))
        assert len(record.graphs) == graphs


def test_a_checkpoint_recomputes_the_graph_whose_logits_it_differentiates():
    def twice(head):
        return lambda x, labels: sum(
            value + logits.float().square().mean()
            for value, logits in (checkpoint(head, each, labels, use_reentrant=False) for each in (x, x * 2))
        )

    head, (x, _, labels, _) = Head(32, CLASSES, False).bfloat16(), operands()
    torch.compiler.reset()
    compiled = torch.compile(head, backend=DryRun(options=FORCE), fullgraph=True)
    got, wanted = (torch.autograd.grad(twice(each)(x, labels), (x, head.weight)) for each in (compiled, head))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=1e-3)


def test_returned_logits_keep_their_gradient_if_the_graph_ends_without_gradients():
    def function(x, w, labels):
        logits = F.linear(x, w)
        value = loss(logits, labels)
        torch.set_grad_enabled(False)
        return value, logits

    x, w, labels, _ = operands()
    with torch.enable_grad():
        _, logits = torch.compile(function, backend="epifuse", options=FORCE)(x, w, labels)
    (gradient,) = torch.autograd.grad(logits.sum(), x)
    torch.testing.assert_close(gradient, w.sum(0).expand_as(x))


@pytest.mark.parametrize("written", ["input", "logits", "nothing, but a view is returned"])
def test_logits_that_are_no_linear_layer_in_the_end_stay_in_the_graph(written):
    def function(x, w, labels, weights):
        logits = F.linear(hidden := x * 2, w)
        if written in ("input", "logits"):
            (hidden if written == "input" else logits).mul_(3)
        return loss(logits, labels), logits, logits[0] if "view" in written else hidden

    x, w, *rest = operands()
    plan(function, x, w.detach(), *rest)
    assert not _loss_returned.are_logits_used


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def reversed_result(x, w):
    return F.linear(hidden := x.tanh(), w), Reverse.apply(hidden)


def reversed_input(x, w):
    return F.linear(Reverse.apply(hidden := x.tanh()), w), hidden


def view_without_gradient(x, w):
    with torch.no_grad():
        view = x.view(3, 12, 32)
    return F.linear(view, w), x * 2


def scaled_in_a_list(x, w):
    torch._foreach_mul_([logits := F.linear(x, w)], 3.0)
    return logits, x * 2


def detached_afterwards(x, w):
    logits = F.linear(hidden := x * 2, w)
    hidden.detach_()
    return logits, x * 3


@pytest.mark.parametrize(
    "layer", [reversed_result, reversed_input, view_without_gradient, scaled_in_a_list, detached_afterwards]
)
def test_returned_logits_keep_the_gradients_around_their_layer(layer):
    def function(x, w, labels, weights):
        logits, other = layer(x, w)
        return loss(logits, labels), logits, other

    plan(function, *operands())
    assert not _loss_returned.are_logits_used


def test_autocasts_input_may_be_overwritten_before_its_logits_are_differentiated():
    def function(x, w, labels):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(logits := F.linear(x, w), labels), logits

    def run(f, x, w, labels):
        results = f(hidden := x * 1, w, labels)
        hidden += 1
        return results

    torch.compiler.reset()
    given = operands(dtype=torch.float32)[:3]
    compiled = torch.compile(function, backend=DryRun(options=FORCE))
    ours, eager = (step(functools.partial(run, f), given) for f in (compiled, function))
    assert all((got - want).norm() < 0.01 * want.norm() for got, want in zip(ours, eager, strict=True))


def autocast_head(x, w, labels):
    with torch.autocast("cpu", torch.bfloat16):
        return loss(logits := F.linear(x * 2, w), labels), logits


def assert_like_eagers_head(run, given):
    torch.compiler.reset()
    compiled = torch.compile(autocast_head, backend=(record := DryRun(options=FORCE)))
    ours, eager = (step(functools.partial(run, f), given) for f in (compiled, autocast_head))
    assert all((got - want).norm() < 0.01 * want.norm() for got, want in zip(ours, eager, strict=True))
    return record


def test_autocasts_weight_may_be_overwritten_before_its_logits_are_differentiated():
    def run(f, x, w, labels):
        results = f(x, weight := w * 1, labels)
        weight.data.zero_()
        return results

    assert "gemm_loss_gradient" in programs(assert_like_eagers_head(run, operands(dtype=torch.float32)[:3]))


def test_autocasts_weight_may_be_an_inference_tensor():
    x, w, labels, _ = operands(dtype=torch.float32)
    with torch.inference_mode():
        w = w.detach().clone()
    assert_like_eagers_head(lambda f, *given: f(*given), (x, w, labels))


@pytest.mark.parametrize(
    "pick",
    [
        lambda logits, labels: [logits.gather(-1, labels[..., None])[..., 0]],
        lambda logits, labels: [logits.float().gather(-1, labels[..., None])[..., 0].bfloat16()],
        lambda logits, labels: [logits.detach().amax(-1), loss(logits, labels)],
    ],
    ids=["label", "label, by way of float32", "maximum"],
)
def test_a_returned_logit_never_exceeds_its_logsumexp(pick):
    def function(x, w, labels):
        logits = F.linear(x, w)
        return logits.float().logsumexp(-1), *pick(logits, labels)

    w, labels = F.normalize(torch.randn(CLASSES, 64)), torch.randint(CLASSES, (3, 12))
    x = w[labels] * 14 + torch.randn(3, 12, 64) / 2  # a model that is sure and right
    record = plan(function, *(t.bfloat16().requires_grad_() for t in (x, w)), labels, check=False)
    assert "gemm_loss_gradient" in programs(record)
    assert (record.results[0] >= record.results[1]).all()
