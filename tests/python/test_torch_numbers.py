"""The numbers of the torch.compile pass: ATen's types, one set of bits for each value, and Inductor's options."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch_helpers import (
    FORCE,
    K,
    M,
    N,
    assert_as_good_as_eager,
    assert_equals_eager,
    assert_whole,
    normal,
    pair,
    plan,
    programs,
    whole_numbers,
    with_product,
    work_left,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EXTREMES = [0, -0.0, 0.5, -3, 127.5, 200, -200, 300, 464, 470, 6e4, 7e4, 3e9, -3e9, 1e19, math.inf, -math.inf, math.nan]


def test_the_check_of_these_tests_sees_wrong_masks_integers_and_infinities():
    def fn(x):
        return x > 0, x.long(), x / 0

    x = whole_numbers(8, 8)
    assert_as_good_as_eager(fn(x), fn, [x])
    for index, wrong in enumerate([~(x > 0), x.long() + 1, -x / 0]):
        with pytest.raises(AssertionError):
            assert_as_good_as_eager([*fn(x)[:index], wrong, *fn(x)[index + 1 :]], fn, [x])


# Types


@pytest.mark.parametrize("other", [FP32, BF16, torch.int32], ids=str)
def test_a_cat_promotes_its_parts(other):
    top = torch.full((8, N), 70001.0).to(other)
    assert_equals_eager(lambda a, b: torch.cat([top, a @ b]) * 1024, *with_product(torch.tensor(100.0, dtype=FP16)))


def test_alpha_and_value_come_after_promotion():
    def fn(a, b, pixels):
        y = a @ b
        return (
            y.add(pixels, alpha=2),
            y.sub(pixels, alpha=-3),
            torch.rsub(pixels, y, alpha=2),
            y.addcmul(pixels, pixels),
        )

    assert_whole(assert_equals_eager(fn, *with_product(torch.tensor(3.0)), torch.full((N,), 200, dtype=torch.uint8)))


@pytest.mark.parametrize("source", [FP32, BF16], ids=str)
def test_casts_are_atens(source):
    targets = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, FP16, torch.float8_e4m3fn]

    def fn(a, b, x):
        y = a @ b + x
        return *(y.to(dtype) for dtype in targets), y.round().clamp(-8, 7).to(torch.uint8) & 15

    x = torch.tensor(EXTREMES, dtype=source)
    assert_whole(assert_equals_eager(fn, *with_product(torch.zeros_like(x)), x))


def test_e5m2_overflows_unless_it_is_clamped():
    arguments = with_product(torch.tensor([1e5, -3e4, 3.0]))
    record = assert_equals_eager(lambda a, b: (a @ b * 2).to(torch.float8_e5m2), *arguments)
    assert record.results[0][0].float().tolist() == [math.inf, -57344, 6]
    assert_whole(assert_equals_eager(lambda a, b: (a @ b).clamp(-57344, 57344).to(torch.float8_e5m2), *arguments))


def test_what_is_promoted_to_16_bits_is_rounded():
    def fn(a, b, limit, counts):
        y = a @ b
        return y >= limit, y == 0.3, torch.where(y > 1, y, limit).float(), y.clamp(max=0.2999).float(), y == counts

    y = torch.tensor([0.3, 0.298, 256, 2], dtype=BF16)
    record = assert_equals_eager(fn, *with_product(y), torch.tensor(0.301), torch.tensor([0, 0, 257, 2]))
    assert_whole(record)
    assert record.results[0][0, 0] and record.results[-1][0, 2]


def test_integers_wrap_in_their_own_type():
    def fn(a, b, small):
        y = (a @ b).to(torch.int8)
        return y * small, y + small.to(torch.uint8), y * 3, (y % 5 - y // 3).sum(-1), y + torch.tensor(1000)

    assert_equals_eager(fn, whole_numbers(M, K), whole_numbers(K, N), whole_numbers(N, dtype=torch.int8, most=100))


def test_an_integer_division_by_zero_is_an_error():
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        plan(lambda a, b, n: (a @ b).long() % n, *pair(), torch.zeros(N, dtype=torch.int64), check=False)


def test_a_division_is_not_a_multiplication():
    record = assert_equals_eager(lambda a, b: (a @ b / 7).floor(), *with_product(torch.arange(-3000.0, 3000) * 7))
    assert_whole(record)


# One value, one set of bits


def test_a_product_is_rounded_before_it_is_read():
    a, b = with_product(torch.tensor(400.0, dtype=FP16))
    record = assert_equals_eager(lambda a, b: ((a @ b).isinf(), (a @ b) / 1024), a * 200, b)
    assert record.results[0].all()


def test_readers_inside_see_a_stored_value_rounded():
    def fn(a, b, c):
        y, z = (a @ b) * 1.37, (a @ b) * c
        return y[:, : N // 2], y.float() * 3, torch.cat([z, -z], -1), z * 3

    assert_equals_eager(fn, whole_numbers(M, K), whole_numbers(K, N), normal(N))


def test_masks_and_integers_are_eagers():
    def fn(a, b, c):
        y = (a @ b) * 0.1 * c + 0.25
        return y > 0.55, y.floor(), (y * 9).to(torch.int32)

    assert_whole(assert_equals_eager(fn, whole_numbers(M, K), whole_numbers(K, N), normal(N)))


def test_a_value_is_never_computed_both_inside_and_outside():
    def fn(a, b):
        y = (a @ b).float().sin()
        return y.bfloat16(), y == y.cumsum(0)

    record = plan(fn, *pair(), check=False)
    assert "sin" in programs(record)
    assert "sin" not in work_left(record.graphs[0])


def test_work_on_an_input_that_others_read_stays_outside():
    record = plan(lambda a, b, x: (a @ b * (y := x.sin()), y.sum(0)), *pair(), normal(M, N))
    assert "sin" not in programs(record)
    assert_whole(plan(lambda a, b, x: a @ b * x.sin(), *pair(), normal(M, N)))


def test_only_what_must_be_is_rounded():
    program = programs(plan(lambda a, b, c: F.gelu((a @ b) * c + c), *pair(), normal(N)))
    assert program.count(".float()") == 1  # the product; storing rounds the result
    assert "bfloat16" not in programs(plan(lambda a, b: (a @ b).T, *pair()))


def test_what_the_backward_pass_recomputes_and_compares_is_inductors():
    record = plan(lambda a, b: ((a @ b).tanh() * 3).amax(-1), *pair(FP32, grad=True))
    assert "tanh" not in programs(record)
    assert any("same bits" in stop for stop in record.decisions[0].stops)


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_a_gate_is_not_rounded_before_it_meets_its_value(activation):
    record = plan(lambda a, b, c: activation(a @ b) * c, *pair(), normal(M, N))
    assert programs(record).count("bfloat16") == 1  # the product's


# Inductor's options


def test_emulate_precision_casts_rounds_as_eager_does():
    def fn(a, b, c, d):
        y = a @ b
        return (y * 1.1 + c) * c - 0.3, y * torch.sigmoid(y / 64), a @ (b + 1) - d @ b

    a, b, d = (whole_numbers(*shape, most=30) for shape in [(M, K), (K, N), (M, K)])
    record = assert_equals_eager(fn, a, b, normal(M, N), d, options=FORCE | {"emulate_precision_casts": True})
    assert "sigmoid" in programs(record)


@pytest.mark.parametrize(
    "option", [("numerics", "strict"), ("batch_invariant", True), ("eager_numerics.division_rounding", True)], ids=str
)
def test_work_stays_with_inductor_under_an_option_that_we_cannot_honour(option):
    if option[0] not in config.get_config_copy():
        pytest.skip("needs a later PyTorch")
    (decision,) = plan(lambda a, b: a @ b / 7, *pair(), options=FORCE | dict([option])).decisions
    assert not decision.fused
    assert option[0] in decision.reason
