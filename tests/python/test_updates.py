"""`+=` and `inplace=True` in a fused function: in a plain call, in training and under autocast."""

import pytest
import torch
import torch.nn.functional as F
from test_fused_in_pytorch import close, operands, step

import epifuse


def updates_an_alias(x, w):
    y = skip = x @ w.T
    y += 1
    return y.tanh() + skip


def updates_a_row(x, w):
    row = (y := x @ w.T)[torch.tensor(1)]
    row += 1
    return y


def updates_a_cast_to_its_own_type(x, w):
    y = x @ w.T
    y += torch.ones(16)
    same = y.to(x.dtype)
    same += 1
    return y


def updates_a_cast_to_a_products_type(x, w):
    same = x.type_as(x @ w.T)
    same += 1
    return same.bfloat16() @ w.T + x @ w.T


def updates_a_cast_of_zeros(x, w):
    total = torch.zeros_like(y := x @ w.T)
    same = total.bfloat16()
    same += y
    return total + y


def drops_in_place(x, w):
    F.dropout(y := x @ w.T, inplace=True)
    return y


CASTS = [updates_a_cast_to_its_own_type, updates_a_cast_to_a_products_type, updates_a_cast_of_zeros]


@pytest.mark.parametrize("function", [updates_an_alias, updates_a_row, *CASTS, drops_in_place])
@pytest.mark.parametrize(("grad", "autocast"), [(False, False), (True, False), (False, True)])
def test_reading_what_an_update_has_changed_is_refused(function, grad, autocast):
    x, w, _ = operands(grad=grad, dtype=torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast), pytest.raises(epifuse.ProgramError, match="another name"):
        epifuse.fuse(function)(x, w)


def test_a_cast_of_accum_is_a_value_of_its_own():
    fused = epifuse.fuse("def f(accum): y = accum.bfloat16(); y += 1; return y, accum")
    assert [y.item() for y in fused(*torch.ones(2, 1, 1).bfloat16())] == [2, 1]


def test_16_bits_that_are_widened_are_a_value_of_their_own():
    fused = epifuse.fuse("def f(x, w): h = x.float(); h += 1; return h.to(x.dtype) @ w + x")
    assert fused(*torch.ones(2, 1, 1).bfloat16()).item() == 3


def test_the_kernel_saves_a_product_that_is_updated_in_place():
    def updated(x, w, bias):
        y = x @ w.T
        y += bias
        return F.silu(y, inplace=True)

    fused, arguments = epifuse.fuse(updated), operands()
    close(step(fused, *arguments), step(lambda x, w, bias: F.silu(x @ w.T + bias), *arguments))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(*arguments)
    assert "aten::mm" not in [event.name for event in profile.events()]
