"""Each expression is run by epifuse and by PyTorch, which must agree on shape, type and values, or both refuse."""

import math

import pytest
import torch
import torch.nn.functional as F

import epifuse

M, N = 6, 8
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -2.5, 30.0]


def make_inputs():
    generator = torch.Generator().manual_seed(0)
    whole = torch.randint(-120, 120, (M, N), generator=generator)
    return {
        "x": torch.randn(M, N, generator=generator),
        "v": torch.randn(N, generator=generator),
        "odd": torch.tensor(SPECIAL),
        "cube": torch.randn(2, M, N, generator=generator),
        "mask": whole > 0,
        "i8": whole.to(torch.int8) | 1,
        "u8": whole.flip(0).to(torch.uint8) | 1,
        "i32": whole.flip(1).to(torch.int32) * 1001 | 1,
        "i64": whole[0] | 1,
        "one": torch.tensor(3),
        "alpha": 0.75,
        "n": 2,
    }


INPUTS = make_inputs()
A, B = (torch.arange(M * 4.0).view(M, 4) % 5 - 2) / 4, torch.arange(4.0 * N).view(4, N) % 7 - 3

ARITHMETIC = """
torch.add(accum, x, alpha=alpha); accum.sub(other=v, alpha=-2); torch.rsub(accum, 1, alpha=2); accum.true_divide(v)
accum.div(v, rounding_mode="floor"); accum.div(v, rounding_mode="trunc"); accum % -0.75; accum // alpha; +accum
x ** 0; x ** 1; x ** 2; x ** 5; x ** 8; x ** 9; x ** -1; x ** -3; odd ** 0.5; odd ** -0.5; odd ** 0; x.abs() ** alpha
2 ** x; math.e ** x; 10 ** x; pow(x, n); abs(odd); torch.round(x * 9, decimals=1); (x * 90).round(decimals=-1)
accum.clamp(v, x); accum.clip(max=alpha); odd.clamp_min(0); odd.clamp_max(v); accum.clamp(1, -1); accum.clamp(max=odd)
torch.max(accum, odd); accum.min(x); x.where(mask, accum); torch.where(mask, 1, 0.5); accum.masked_fill(mask[0], one)
accum.lerp(x, 0.9); accum.lerp(x, alpha); torch.lerp(accum, x, v); (accum * 1e9).lerp(x, 1)
accum.addcmul(x, v, value=2); accum.addcdiv(x, v); odd.nan_to_num(); odd.nan_to_num(1, 2, neginf=3); accum.ge(odd)
torch.gt(odd, 0); odd.ne(odd); torch.logical_and(odd, i8); mask.logical_not(); x.logical_xor(mask); i8.bitwise_not()
torch.bitwise_or(mask, i64)
"""
ACTIVATIONS = """
F.relu(odd); F.relu6(odd); F.leaky_relu(odd, alpha); F.elu(odd, 2); F.hardtanh(odd, max_val=3); F.hardsigmoid(odd)
F.hardswish(x * 3); F.softplus(x, 2, 1); F.softplus(odd, beta=alpha); F.softplus(x * 30, threshold=50)
F.logsigmoid(odd); F.threshold(odd, 0.25, 9); F.silu(x + 0, inplace=True); F.glu(accum); torch.special.expit(x)
F.hardtanh(i8, -3.0, 5.0); torch.ops.aten.gelu_backward(accum, x)
torch.ops.aten.gelu_backward.default(accum, x, approximate="tanh"); torch.ops.aten.silu_backward(accum, x)
torch.ops.aten.sigmoid_backward(accum, x); torch.ops.aten.tanh_backward(accum, x)
torch.ops.aten.threshold_backward(accum, odd, 0)
"""
TYPES = """
i8 + u8; i8 * i8; i8 + 100; u8 - 200; i8 + one; one + 1; i32 * i64; i32 * i32; i8 + 0.5; i8 / i8; mask + mask
mask * mask; mask + 1; mask * alpha; mask + one; mask & True; i8 // 7; i32 % -7; i8.div(u8, rounding_mode="trunc")
-u8; i8 ** 3; ~u8; i8 ** 2.0; i8.square(); mask.square(); 2 ** (u8 % 7); i8 < u8; i8 < 0.5; i8 < 1000; u8 == -1
i8.clamp(-0.5, 9); i8.clamp(0, n); i8.relu(); i8.floor(); i8.sign(); i8.exp(); i8.isnan(); torch.where(mask, i8, u8)
torch.where(mask, i8, 1); i8 * n; torch.where(mask, n, 0); torch.where(mask, True, mask); i8.masked_fill(mask, 2.5)
mask.masked_fill(mask[0], 1); torch.maximum(mask, mask[0]); (x * 9).int(); x.long(); odd.bool(); i32.char()
i32.byte(); x.type_as(i8); x.to(i32); x.to(dtype=torch.long); x.to(x.device, torch.int); x.to(mask.dtype)
x.half().float(); i32.float(); x.type(torch.int16); torch.cat([i8, u8], -1); torch.cat([i8, x], -1)
torch.stack([mask, i32], -1); torch.add(mask, mask)
"""
POSITIONS = """
torch.arange(N); torch.arange(2, N); torch.arange(9, 0, -2); torch.arange(0, 1, 0.25); torch.arange(end=n)
torch.arange(0); torch.arange(n, n + N) * accum; torch.arange(N, dtype=torch.int32, device=x.device)
torch.zeros_like(i8) + i8; torch.ones_like(x, dtype=torch.bool); torch.full_like(i32, 2.5)
torch.full((M, 1), alpha) + accum; torch.full([N], 7); torch.ones(M, N) * x; torch.zeros(x.shape)
torch.tensor(2) * i8; torch.scalar_tensor(2) * i8; x * x.numel() / x.dim(); x * len(x) * len(x.shape)
x * x.size(-1) ** -0.5; x * x.size()[0] * x.ndim; x * min(alpha, 1, n) * max((1, 5, n))
x * int(alpha * 9) * float(n) * round(2.5) * abs(-n) * bool(n)
x * math.log(N, n) * math.ceil(alpha) * math.pow(n, -1); x * math.floor(-alpha) * math.erf(alpha)
x * (n > 1) * (-n // 3) * (-alpha % n); x * torch.finfo(torch.float8_e4m3fn).max
x * torch.finfo(torch.half).tiny / torch.finfo(torch.bfloat16).eps; i32.clamp(max=torch.iinfo(torch.int8).max)
"""
REDUCTIONS = """
accum.sum(axis=0, keepdims=True); accum.sum(()); accum.sum(None, True); cube.sum((-1, 0)); i8.sum(1); mask.sum()
i8.sum(0, dtype=torch.int32); i8.mean(1, dtype=torch.float32); one.sum(0); one.amax(); accum.mean(n - 1); i8.amax(0)
mask.amin(1); accum.max(-1).values; torch.min(accum, 0, True)[0]; accum.max(); i8.logsumexp(1); mask.any(1)
mask.all(0); accum.var(-1); accum.var(1, False, True); accum.std(dim=1, correction=2); accum.softmax(-1)
F.log_softmax(accum, dim=1); F.rms_norm(accum, (N,), v); F.rms_norm(accum, [N], eps=alpha)
F.layer_norm(accum, accum.shape[-1:], v, v); x[:0].sum(0); x[:0].mean(0); x[:0].amax(1); x[:0].logsumexp(0)
mask[:0].all(0); x[:, :0].softmax(-1)
"""
VIEWS = """
accum.view(*accum.shape[:-1], -1, n); accum.reshape(accum.shape[:1] + (2, 4)); torch.reshape(accum, shape=[-1])
cube.T; accum.view((1,) * 2 + accum.shape); accum.view(accum.shape[::-1]); accum.flatten().view_as(x); one.view(1, 1)
one.flatten(); cube.flatten(end_dim=1); cube.mT; v.t(); cube.movedim(0, -1); cube.movedim((0, 1), (2, 0))
cube.permute(dims=(-1, 0, 1)); cube.swapaxes(0, 2); v.expand(2, M, -1); v.expand_as(x); torch.broadcast_to(v, x.shape)
x[None, :, None].squeeze(); x[None, :, None].squeeze(0, 1); x.squeeze(0); x.unsqueeze(-1); x.clone().detach(); x[1]
x[-1, 2]; x[..., None, 1]; x[()]; x[1:-1, -100:100:3]; x[4:2]; x[:, ::100]; x[:, 1:][:, 1::2]; cube[1, ..., n:]
x.narrow(1, -3, 2); x.select(1, -1); accum.chunk(3, -1); accum.chunk(5, 1); accum.split(3, dim=1)
accum.split([1, 0, 7], -1); cube.unbind(); x[:0].chunk(2); torch.cat([x, accum[:, :n]], dim=1); torch.cat((x, x))
torch.stack([v, v], 1); torch.cat([x]); x[:0].view(-1, 4)
"""
REFUSED = """
accum + v[:3]; accum.view(-1, -1); accum.view(5, -1); x[:0].view(0, -1); accum.sum((0, -2)); accum.sum(2)
accum.permute(0); accum.expand(M, 2); accum.expand(N); accum.expand(-1, M, N); accum.flatten(1, 0)
accum.unflatten(1, (3, -1)); cube.t(); v.mT; accum.unsqueeze(3); accum[M]; accum[0, 0, 0]; accum[::0]; accum[::-1]
accum[0.5:]; accum.chunk(0); accum.split([3, 3], 1); accum.narrow(1, 6, 3); torch.cat([x, v]); torch.cat(x)
torch.cat([]); torch.stack([x, x[:1]]); accum.clamp(); -mask; mask - 1; i8 - mask; ~x; x | 1; i8 ** -1; i8.mean()
i8.softmax(1); x.masked_fill(i8, 0); i8.masked_fill(mask, -math.inf); x[:0].amax(0); x[:0].max(); torch.arange(3, 0)
torch.arange(0, 1, 0); x.div(v, rounding_mode="up"); x.shape[2]; one.size(0); x * (1 / (n - 2))
F.rms_norm(accum, [M]); F.glu(x[:, :3]); torch.zeros(-1); math.sqrt(x); x * math.sqrt(-alpha); x.add(x, 1, 2)
x.sum(0.0)
"""


def expressions(*tables):
    return [part.strip() for table in tables for line in table.splitlines() for part in line.split(";") if part]


def by_pytorch(expression):
    return eval(expression, {"torch": torch, "F": F, "math": math, "M": M, "N": N, "accum": A @ B, **INPUTS})


def by_epifuse(expression):
    text = f"M, N = {M}, {N}\ndef f(accum, {', '.join(INPUTS)}): return {expression}"
    return epifuse.fuse(text)(A, B, **INPUTS)


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("expression", expressions(ARITHMETIC, ACTIVATIONS, TYPES, POSITIONS, REDUCTIONS, VIEWS))
def test_agrees_with_pytorch(expression):
    torch.testing.assert_close(by_epifuse(expression), by_pytorch(expression), rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("expression", expressions(REFUSED))
def test_refuses_what_pytorch_refuses(expression):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError)):
        by_pytorch(expression)
    with pytest.raises(epifuse.Error, match="line 2"):
        by_epifuse(expression)


@pytest.mark.parametrize(
    "imports",
    [
        "from torch.nn.functional import gelu as act\nfrom math import pi as PI",
        "from torch import nn\nimport math as m\nact, PI = nn.functional.gelu, m.pi",
        "import torch.nn.functional as fn\nfrom math import *\nact = fn.gelu\nPI = pi",
        "from epifuse import ops\nimport torch as th\nact = ops.gelu\nPI = th.pi",
    ],
)
def test_names_follow_their_imports(imports):
    fused = epifuse.fuse(f"{imports}\ndef f(accum, scale=PI / 2): return act(accum) * scale + PI")
    torch.testing.assert_close(fused(A, B), F.gelu(A @ B) * math.pi / 2 + math.pi)


def test_a_number_that_shapes_the_program_may_change_between_calls():
    fused = epifuse.fuse("def f(accum, width): return accum.unflatten(-1, (-1, width)).sum(-1) / width")
    for width in (2, 4, 2):
        torch.testing.assert_close(fused(A, B, width), (A @ B).unflatten(-1, (-1, width)).mean(-1))
