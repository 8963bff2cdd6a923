"""A matmul's operand that is also a part of a `cat`. Only generated code can put the two in the same memory."""

import pytest
import torch
import torch.nn.functional as F
from torch_helpers import FORCE, assert_as_good_as_eager, no_warnings, normal, plan, step, work_left

ROWS = [1, 5, 9]


def written(x):
    x[torch.tensor(ROWS, device=x.device)] = 7
    return x


def cat_is_written(x, z, w):
    return written(torch.cat([h := x.sin(), z])), torch.relu(h @ w)


def piece_of_cat_is_written(x, z, w):
    return written(torch.cat([h := x.sin(), z]).split([96, 32])[0].clone()) * 2, torch.relu(h @ w)


def part_is_written(x, z, w):
    both, y = torch.cat([h := x - x.amax(-1, keepdim=True), z]), torch.relu(h @ w)
    return both, h.index_put((torch.tensor(ROWS, device=x.device),), y[:3]).sum(0)


def part_is_computed_twice(x, z, w):
    return written(torch.cat([x.sin(), z])), F.linear(x.sin(), w, z[0])


def part_is_the_one_piece_of_a_split(x, z, w):
    return written(torch.cat([*(h := x.sin()).split(128), z])), torch.relu(h @ w)


def part_is_split_and_joined(x, z, w):
    return written(torch.cat([torch.cat((h := x.sin()).split([16, 48], 1), 1), z])), torch.relu(h @ w)


def cat_wraps_around(x, z, w):
    both = torch.cat([h := x.sin(), z], 1)
    return written(torch.cat([both, both[:, :8]], 1)), torch.relu(h @ w)


def part_is_combined(x, z, w):
    order, ends = z[:, :2].flatten().float().argsort(stable=True), torch.tensor([48, 128], device=x.device).int()
    rows = torch._grouped_mm(x[order // 2], torch.stack([w, -w]).mT, ends).sin()
    return written(torch.cat([rows, x])), torch.zeros_like(x).index_add(0, order // 2, rows)


def cat_is_saved(x, z, w):
    both = torch.cat([h := x.sin(), z])
    return torch.relu(h @ w), F.gelu(both)


def part_feeds_a_loss(x, z, w):
    both, labels = written(torch.cat([h := x.sin(), z])), torch.arange(len(x), device=x.device)
    return both, F.cross_entropy((h @ w.repeat(8, 1).T).float(), labels)


def operands(device="cpu", grad=False):
    return [normal(64, 64, scale=scale).to(device).requires_grad_(grad) for scale in (1, 1, 1 / 8)]


@pytest.mark.parametrize(
    ("fn", "grad", "is_forced"),
    [
        (cat_is_written, False, True),
        (piece_of_cat_is_written, False, True),
        (part_is_written, False, True),
        (part_is_computed_twice, False, False),
        (part_is_the_one_piece_of_a_split, False, True),
        (part_is_split_and_joined, False, True),
        (cat_wraps_around, False, True),
        (part_is_combined, False, False),
        (cat_is_saved, True, True),
        (part_feeds_a_loss, True, True),
    ],
)
def test_a_write_does_not_pass_between_a_cat_and_its_part(fn, grad, is_forced, device):
    torch.compiler.reset()
    given = operands(device, grad)
    with no_warnings():
        results = step(torch.compile(fn, backend="epifuse", options=FORCE if is_forced else {}), given)
    assert_as_good_as_eager(results, fn, given)


def test_the_caller_may_write_to_a_cat_whose_part_is_saved(device):
    def fn(x, z, w):
        return torch.cat([h := x.sin(), z]), torch.relu(h @ w)

    def scaling(f):
        def run(*given):
            both, y = f(*given)
            return both.mul_(3), y

        return run

    torch.compiler.reset()
    given = operands(device, grad=True)
    results = step(scaling(torch.compile(fn, backend="epifuse", options=FORCE)), given)
    assert_as_good_as_eager(results, scaling(fn), given)


@pytest.mark.parametrize(
    ("fn", "options", "copies"),
    [
        (lambda x, z, w: (F.pad(h := x.sin(), (0, 0, 0, 8)), torch.relu(h @ w)), FORCE, 1),
        (lambda x, z, w: (torch.cat([x.cumsum(0), z, z.cumsum(1)[:8]]), torch.relu(z @ w)), FORCE, 0),
        (cat_is_written, {}, 0),
    ],
    ids=["a pad", "no other reader", "a graph that is left as it is"],
)
def test_which_parts_are_copied(fn, options, copies):
    assert work_left(plan(fn, *operands(), options=options).graphs[0]).count("snapshot") == copies
