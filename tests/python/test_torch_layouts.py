"""A stored result has eager's order of dims. Only generated code depends on it: it tells a view from a copy by it."""

import pytest
import torch
from torch_helpers import FORCE, no_warnings, whole_numbers


def reshape_is_written(x, w, rows):
    q = (x @ w).view(2, 8, 2, 2, 4).permute(2, 0, 3, 1, 4)[0].transpose(1, 2).flip(-1)
    return q.reshape(16, 8).index_fill(0, rows, 7), q


def memory_is_read_in_order(x, w, rows):
    y = (x @ w).relu().t()[:8]
    return [each.flip(0).as_strided((4, 4), (4, 1)) + 1 for each in (y, y.t())]


def channels_last(x, w):
    return torch.cat([(x @ each).relu().view(2, 2, 4, 16).permute(0, 3, 1, 2) for each in (w, w.t())], 1)


def reshape_of_a_cat_is_written(x, w, rows):
    both = channels_last(x, w)
    return both.permute(0, 2, 3, 1).reshape(16, 32).index_fill(0, rows, 7), both


def cat_is_read_as_bytes(x, w, rows):
    return channels_last(x, w).permute(0, 2, 3, 1).view(torch.uint8)


def cat_enters_a_branch(x, w, rows):
    return torch.cond(rows.sum() > 0, lambda y: y + 1, lambda y: y * 2, (channels_last(x, w),))


def cat_has_a_short_dim(x, w, rows):
    both = torch.cat([each.view(2, 1, 8, 16).permute(0, 3, 1, 2) for each in ((x @ w).relu(), w)], 1)
    return both.permute(0, 2, 3, 1).reshape(16, -1).index_fill(0, rows, 77), both


def cat_has_two_formats(x, w, rows):
    both = torch.cat([(x @ w).relu().view(2, 2, 4, 16).permute(0, 3, 1, 2), w.view(2, 16, 2, 4)], 1)
    return torch.cond(rows.sum() > 0, lambda y: y + 1, lambda y: y * 2, (both,))


def work_follows_a_reshaped_cat(x, w, rows):
    y = torch.cat([(x @ each).view(2, 8, 16).mT for each in (w, w.t())], 1).view(2, 32, 2, 4).abs()
    return y.reshape(16, -1).index_fill(0, rows, 77), y


@pytest.mark.parametrize(
    "fn",
    [
        reshape_is_written,
        memory_is_read_in_order,
        reshape_of_a_cat_is_written,
        cat_is_read_as_bytes,
        cat_enters_a_branch,
        cat_has_a_short_dim,
        cat_has_two_formats,
        work_follows_a_reshaped_cat,
    ],
)
def test_what_follows_a_stored_view_sees_eagers_layout(fn, device):
    if fn is cat_enters_a_branch and device == "cuda":
        pytest.skip("plain Inductor fails this too: its kernel for a cat gives the branch other strides")
    torch.compiler.reset()
    given = [t.to(device) for t in (whole_numbers(16, 16), whole_numbers(16, 16), torch.tensor([1, 5, 9]))]
    with no_warnings():
        results = torch.compile(fn, backend="epifuse", options=FORCE)(*given)
    torch.testing.assert_close(results, fn(*given), rtol=0, atol=0)
