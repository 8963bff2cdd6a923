"""Every function and cast, swept over float32 and compared with PyTorch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import epifuse

COLUMNS = 1024
SPECIAL = [0, 2**-149, 2**-140, 2**-126, 1e-30, 0.1, 0.5, 1 - 2**-24, 1, 1.5, 2, 3, 20, 448, 1e30, 3.4e38, math.inf]
SPECIAL = torch.tensor([math.nan, *SPECIAL, *(-x for x in SPECIAL[1:])])
aten = torch.ops.aten

EXACT = {name + "(x)": getattr(torch, name) for name in "abs neg sign floor ceil round trunc".split()}
FUNCTIONS = {
    name + "(x)": getattr(torch, name)
    for name in "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p erf tanh sigmoid".split()
}
ACTIVATIONS = {name + "(x)": getattr(F, name) for name in "silu gelu softplus mish elu".split()} | {
    "gelu(x, approximate='tanh')": lambda x: F.gelu(x, approximate="tanh"),
    "silu_backward(accum + 1, x)": lambda x: aten.silu_backward(torch.ones_like(x), x),
    "gelu_backward(accum + 1, x)": lambda x: aten.gelu_backward(torch.ones_like(x), x),
    "gelu_backward(accum + 1, x, 'tanh')": lambda x: aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"),
}


def as_rows(*parts):
    values = torch.cat(parts).float()
    return F.pad(values, (0, -len(values) % COLUMNS), value=1).view(-1, COLUMNS)


def every_binade(step):
    return torch.arange(-(2**31), 2**31, step).int().view(torch.float32)


def evaluate(expressions, device, x, y=None):
    """Each expression as the epilogue of a product of zeros, so that it runs in the kernel that users' programs do."""
    text = f"def sweep(accum, x, y):\n    x = x - accum\n    return ({', '.join(expressions)},)"
    a, b = (torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in [(len(x), 64), (64, COLUMNS)])
    results = epifuse.fuse(text, out_dtype=torch.float32)(a, b, x.to(device), 0 if y is None else y.to(device))
    return [result.cpu() for result in (results if isinstance(results, tuple) else [results])]


def check(functions, device, *arguments, relative=1e-5, absolute=1e-6):
    wrong = []
    for (text, function), got in zip(functions.items(), evaluate(functions, device, *arguments), strict=True):
        want = function(*(argument.double() for argument in arguments))
        slack = (want.abs() * relative).clamp(min=absolute).nan_to_num(0, 0, 0)
        good = torch.where(want.isnan(), got.isnan(), ((want - slack).float() <= got) & (got <= (want + slack).float()))
        if not good.all():
            at = [argument[~good][0].item() for argument in arguments]
            wrong.append(f"{text}: {(~good).sum()} wrong; {got[~good][0].item()} for {want[~good][0].item()} at {at}")
    assert not wrong, "\n".join(wrong)


@pytest.fixture(scope="module")
def sweep():
    return as_rows(SPECIAL, every_binade(16411), torch.linspace(-17, 17, 2**18))


def test_exact_functions(device, sweep):
    check(EXACT, device, sweep, relative=0, absolute=0)


@pytest.mark.parametrize("functions", [FUNCTIONS, ACTIVATIONS], ids=["functions", "activations"])
def test_functions_meet_the_bound(functions, device, sweep):
    check(functions, device, sweep)


def test_sines_meet_the_bound_up_to_ten_million(device, sweep):
    near = sweep[~sweep.isfinite() | (sweep.abs() <= 1e7)]
    check({"sin(x)": torch.sin, "cos(x)": torch.cos}, device, as_rows(near, torch.linspace(-1e4, 1e4, 2**18)))


def test_whole_powers_of_two_are_exact_down_to_the_least_denormal(device):
    check({"exp2(x)": torch.exp2}, device, as_rows(torch.arange(-160, 130)), relative=0, absolute=0)


def test_powers_meet_the_bound(device):
    torch.manual_seed(0)
    bases = ((2 * torch.rand(2**17) - 1) * 2.0 ** torch.randint(-16, 8, [2**17])).exp2()
    exponents = (150 * torch.rand(2**17) - 21) / bases.log2()
    x, y = torch.cartesian_prod(SPECIAL, SPECIAL).T
    check({"x**y": torch.pow}, device, as_rows(x, bases), as_rows(y, exponents))


def test_quotients_that_fit_are_exact(device):
    torch.manual_seed(0)
    quotient, divisor = torch.randint(1, 4096, [2, 2**17]) * 2.0 ** torch.randint(-50, 50, [2, 2**17])
    check({"x / y": torch.div}, device, as_rows(quotient * divisor), as_rows(divisor), relative=0, absolute=0)


def test_division_of_any_pair(device):
    def remainder(x, y):  # NumPy's is exact, whatever the quotient
        return torch.from_numpy(x.numpy() % y.numpy())

    torch.manual_seed(0)
    x, y = torch.cartesian_prod(SPECIAL, SPECIAL).T
    wild = torch.randint(-(2**31), 2**31, [2, 2**16]).int().view(torch.float32)
    tame = torch.randint(-999, 999, [2, 2**16]) / 10
    x, y = as_rows(x, wild[0], tame[0]), as_rows(y, wild[1], tame[1])
    check({"x / y": torch.div, "x // y": torch.floor_divide}, device, x, y, relative=2**-22, absolute=2**-148)
    with pytest.warns(RuntimeWarning, match="invalid value"):
        check({"x % y": remainder}, device, x, y, relative=0, absolute=0)


def saturated(x, dtype):
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
        return x.clamp(-limit, limit).to(dtype)
    if dtype == torch.bool:
        return x != 0
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    inside = torch.where((x > least) & (x.double() < most), x, 0).to(dtype)
    return inside.masked_fill(x <= least, least).masked_fill(x.double() >= most, most)


def test_casts_round_to_even_and_saturate(device):
    names = "float16 bfloat16 float8_e4m3fn float8_e5m2 int8 uint8 int32 int64 bool".split()
    ties = every_binade(0x7000).view(torch.int32)
    x = as_rows(SPECIAL, *((ties + nudge).view(torch.float32) for nudge in (-1, 0, 1)))
    for name, got in zip(names, evaluate([f"x.to(torch.{name})" for name in names], device, x), strict=True):
        want = saturated(x, getattr(torch, name))
        got, want = (z.float() if z.is_floating_point() else z for z in (got, want))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_narrow_float_widens_exactly(device, dtype):
    x = torch.arange(2**16).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype).view(-1, COLUMNS)
    torch.testing.assert_close(evaluate(["x"], device, x)[0], x.float(), rtol=0, atol=0, equal_nan=True)
