"""The Python that a fused function may hold. Each function is compared with itself, unfused."""

import collections
import dataclasses
import enum
import functools
import gc
import inspect
import math
import operator
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import epifuse
from commands import run
from epifuse import _core

generator = torch.Generator().manual_seed(0)
X, W, BIAS = (torch.randn(shape, generator=generator) for shape in [(6, 8), (16, 8), (16,)])
PRODUCT = X @ W.T
SCALE = 2.0
Pair = collections.namedtuple("Pair", "low high")
Mode = enum.Enum("Mode", "PLAIN GATED")


@dataclasses.dataclass
class Config:
    heads: int = 2
    eps: float = 1e-3
    mode: Mode = Mode.GATED

    @property
    def gain(self):
        return self.heads**-0.5


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    norm: torch.Tensor | None = None


CONFIG, ACTIVATIONS, TANH_GELU = Config(), {"relu": F.relu, "silu": torch.nn.SiLU()}, nn.GELU("tanh")


def gelu(x):
    return x * torch.sigmoid(1.702 * x)


def rotate_half(x):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-second, first), dim=-1)


def power(x, n):
    return 1 if n == 0 else x * power(x, n - 1)


def doubling(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def with_loops(x, w):
    y = x @ w.T
    for index, factor in enumerate((0.5, 0.25)):
        y = y + factor * torch.tanh(y) + index
    n = 3
    while n:
        y, n = y / 2, n - 1
    return y


def with_configuration(x, w):
    *lead, _ = x.shape
    heads = F.linear(x, w).view(*lead, CONFIG.heads, -1)
    assert heads.shape[-1] % 2 == 0 and heads.dim() == 3
    if CONFIG.mode is Mode.GATED:
        heads = heads * torch.sigmoid(heads)
    return F.rms_norm(heads, heads.shape[-1:], eps=CONFIG.eps) * CONFIG.gain


def with_inner_functions(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None, *, gain: float = 3):
    import math as maths

    def shifted(y: torch.Tensor, by: float | None = None):
        return y + (maths.pi if by is None else by)

    y = F.linear(x, w, bias)
    y += 1
    return shifted(y * gain)


def with_questions(x, w):
    y = x @ w.T
    assert isinstance(y, torch.Tensor) and torch.is_tensor(x) and isinstance(CONFIG, Config)
    assert isinstance(y.shape[0], int) and type(SCALE) is float and type(TANH_GELU) is nn.GELU
    assert x.dtype is torch.float32 and y.shape == (6, 16) and x.device.type == "cpu" and not hasattr(CONFIG, "bias")
    return y.masked_fill(torch.arange(y.size(1), device=x.device) > len(y), torch.finfo(y.dtype).min)


FORMS = {
    "own_gelu": lambda x, w: gelu(x @ w.T),
    "helper": lambda x, w: rotate_half(x @ w.T),
    "recursion": lambda x, w: power(x @ w.T, 3),
    "decorated": doubling(lambda x, w: x @ w.T),
    "captured_tensor": lambda x, w: x @ w.T + BIAS,
    "module": lambda x, w: TANH_GELU(x @ w.T),
    "new_module": lambda x, w: nn.Softmax(dim=-1)(x @ w.T),
    "table": lambda x, w: ACTIVATIONS["silu"](ACTIVATIONS.get("relu")(x @ w.T) - 1),
    "partial": functools.partial(lambda x, w, act: act(x @ w.T), act=functools.partial(F.gelu, approximate="tanh")),
    "comprehension": lambda x, w: sum(part * (i + 1) for i, part in enumerate((x @ w.T).chunk(4, -1))),
    "reduce": lambda x, w: functools.reduce(operator.mul, (x @ w.T).split(8, -1)),
    "sizes": lambda x, w: x @ w.T / math.sqrt(x.shape[-1]) + max(w.shape[0], 3) + math.prod(x.shape),
    "numpy_on_numbers": lambda x, w: x @ w.T * np.sqrt(2 / np.pi) / np.sqrt(x.shape[-1]),
    "new_tensors": lambda x, w: x @ w.T * torch.linspace(0, 1, 16) + torch.tensor([[1.0]] * 6) + x.new_ones(16),
    "extrema": lambda x, w: (x @ w.T).max(-1).values + (x @ w.T).min(dim=1)[0],
    "dict": lambda x, w: {"y": (y := x @ w.T), "more": [y.sum(-1), None, (y + 1,)]},
    "named_tuple": lambda x, w: Pair(*(x @ w.T).chunk(2, -1)),
    "loops": with_loops,
    "configuration": with_configuration,
    "inner_functions": with_inner_functions,
    "questions": with_questions,
}


@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
def test_form_gives_what_python_gives(function):
    fused, want = epifuse.fuse(function), function(X, W)
    for got in (fused(X, W), fused(X, W), fused.reference(X, W)):
        assert type(got) is type(want)
        assert_close(got, want)


def test_dataclass_is_a_result():
    got = epifuse.fuse(lambda x, w: Result(x @ w.T))(X, W)
    assert (type(got), got.norm) == (Result, None)
    assert_close(got.hidden, PRODUCT)


def test_defaults_keywords_and_none():
    fused = epifuse.fuse(with_inner_functions)
    for _ in range(2):
        for kwargs in ({}, {"bias": BIAS}, {"bias": None, "gain": 0.5}):
            assert_close(fused(X, w=W, **kwargs), with_inner_functions(X, W, **kwargs))
    with pytest.raises(epifuse.OperandError, match="'shift'"):
        fused(X, W, shift=1)


def test_accum_may_stand_anywhere():
    fused = epifuse.fuse(lambda bias, accum, act=gelu: [act(accum + bias), (accum,)])
    assert_close(fused(X, W.T, BIAS), (gelu(PRODUCT + BIAS), PRODUCT))
    assert_close(fused(X, W.T, act=lambda y: y * 3, bias=1)[0], 3 * PRODUCT + 3)


class Layer(nn.Linear):
    def __init__(self, bias=True, scale=0.5):
        super().__init__(8, 16, bias)
        self.act, self.scale = nn.Sequential(nn.SiLU(), nn.Identity(), nn.ReLU(inplace=True)), scale

    def plain(self, x):
        y = self.act(super().forward(x))
        return y * self.scale if self.training else y

    forward = epifuse.fuse(plain)

    @epifuse.fuse
    def epilogue(self, accum, shift=0):
        return accum + self.bias + shift


def test_method_follows_its_object():
    first, second = Layer(), Layer(bias=False, scale=3)
    for training in (True, False, True):
        for layer in (first, second):
            layer.train(training)
            layer.weight = nn.Parameter(torch.randn(16, 8))
            assert_close(layer(X), layer.plain(X))
    assert_close(first.forward.reference(X), first.plain(X))
    assert "16" in first.forward.explain(X)
    assert list(inspect.signature(first.forward).parameters) == ["x"]
    assert_close(first.epilogue(X, W.T, shift=1), PRODUCT + first.bias + 1)


def test_method_may_be_fused_later_or_be_static(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", epifuse.fuse(nn.Linear.forward))
    monkeypatch.setattr(nn.Linear, "static", epifuse.fuse(staticmethod(lambda x: x @ W.T)), raising=False)
    layer = nn.Linear(8, 16)
    assert_close(layer(X), F.linear(X, layer.weight, layer.bias))
    assert_close(layer.static(X), PRODUCT)


def test_recording_keeps_no_tensor_alive():
    x, layer = X.clone(), Layer()
    references = weakref.ref(x), weakref.ref(layer.weight)
    gc.disable()
    try:
        with torch.no_grad():
            epifuse.fuse(lambda x, layer: rotate_half(layer.plain(x)))(x, layer)
        del x, layer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_bound_method_and_module_are_functions_too():
    layer, model = Layer(), nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU())
    assert_close(epifuse.fuse(layer.plain)(X), layer.plain(X))
    assert_close(epifuse.fuse(model)(X), model(X))
    assert_close(epifuse.fuse(lambda x: layer(x) + 1)(X), layer.plain(X) + 1)


def test_new_values_from_outside_are_used(monkeypatch):
    scale, sizes, config, act = 2.0, [4, 12], types.SimpleNamespace(shift=1), torch.relu

    def function(x, w):
        return act(gelu(x @ w.T * scale * SCALE + config.shift)).split(sizes, -1)[0]

    fused = epifuse.fuse(function)
    assert_close(fused(X, W), function(X, W))
    scale = 5.0
    assert_close(fused(X, W), function(X, W))
    act = torch.tanh
    for change in (
        lambda: None,
        sizes.reverse,
        lambda: setattr(config, "shift", BIAS),
        lambda: monkeypatch.setitem(globals(), "SCALE", math.nan),
        lambda: monkeypatch.setitem(globals(), "SCALE", -1),
        lambda: monkeypatch.setitem(globals(), "gelu", torch.sin),
    ):
        change()
        assert_close(fused(X, W), function(X, W), equal_nan=True)


def test_name_defined_later_replaces_the_languages(monkeypatch):
    fused = epifuse.fuse(lambda accum: silu(accum))  # noqa: F821
    assert_close(fused(X, W.T), F.silu(PRODUCT))
    monkeypatch.setitem(globals(), "silu", torch.neg)
    assert_close(fused(X, W.T), -PRODUCT)


def test_call_of_foreign_code_is_repeated():
    fused = epifuse.fuse(lambda accum: accum * torch.is_grad_enabled() + np.random.rand())
    with torch.no_grad():
        first, second = fused(X, W.T), fused(X, W.T)
    assert 0 <= first.min() <= first.max() <= 1
    assert not torch.equal(first, second)
    assert fused(X, W.T).min() < 0


def test_dropout_follows_the_seed_and_the_mode():
    dropout = nn.Dropout(0.25)
    fused, w = epifuse.fuse(lambda x, w: dropout(x @ w.T)), torch.ones(400, 1)
    for x in (torch.ones(5, 1, requires_grad=True), torch.ones(7, 1, requires_grad=True)):
        torch.manual_seed(0)
        first, second = fused(x, w), fused(x, w)
        torch.manual_seed(0)
        assert torch.equal(fused(x, w), first)
        assert not torch.equal(first, second)
        assert_close(first.unique(), torch.tensor([0, 4 / 3]))
        assert abs(first.mean() - 1) < 0.06
        assert_close(torch.autograd.grad(first.sum(), x)[0], first.sum(1, keepdim=True))
    dropout.eval()
    assert fused(x, w).unique().tolist() == [1]


def test_new_sizes_and_numbers_compile_nothing():
    state = types.SimpleNamespace(temperature=1.5)

    @epifuse.fuse
    def function(x, w, scale=1.0):
        assert scale > 0
        return rotate_half((x @ w.T).view(*x.shape[:-1], -1, 64)) * scale / math.sqrt(x.shape[0]) / state.temperature

    def compiled(rows, depth, *scale):
        x, w = (torch.empty(size, depth, dtype=torch.bfloat16, device="meta") for size in (rows, 4096))
        state.temperature += 1
        return function.emit(x, w, *scale, arch="sm_90a")

    compiled(4096, 1024)  # the temperature is a constant until it has changed
    assert len({compiled(4096, 1024), compiled(4096, 1024, 0.3), compiled(4090, 1024, 7.0)}) == 1


def test_branches_on_sizes_and_numbers_are_followed_without_recording_again():
    def function(x, w, scale):
        print("recorded")
        y = x @ w.T
        for _ in range(x.shape[0] // 3):
            y = y + 1
        return y.flatten(0, 1) if x.dim() == 3 else y * scale if scale > 1 else y

    fused, calls = epifuse.fuse(function), [(X, 2.0), (X, 0.5), (X[:3], 3.0), (X.view(2, 3, 8), 3.0), (X[:4], 4.0)]
    for x, scale in calls:
        assert_close(fused(x, W, scale), function(x, W, scale))
    variants = fused._source._variants
    for x, scale in calls:
        assert_close(fused(x, W, scale), function(x, W, scale))
    assert fused._source._variants is variants
    assert len(variants) == 4


def test_assert_holds_on_every_call():
    @epifuse.fuse
    def even(accum):
        assert accum.shape[0] % 2 == 0, "an odd number of rows"
        return accum

    even(X, W.T)
    with pytest.raises(AssertionError, match="an odd number of rows"):
        even(X[:5], W.T)


def test_outputs_and_inputs_keep_their_names():
    @epifuse.fuse
    def named(x, weight):
        hidden = x @ weight.T + BIAS
        return hidden, hidden.sum(-1)

    text = named.text(X, W)
    assert text.startswith("def named(x, weight, BIAS):")
    assert text.endswith("return (hidden, out1)")
    assert_close(epifuse.fuse(text)(X, W, BIAS), named(X, W))


def test_it_works_at_the_prompt_and_without_pytorch():
    typed = """
import sys; sys.modules["torch"] = None
import math, numpy as np, epifuse
from epifuse.ops import relu, float16
bias = np.ones(4, np.float32)
def leaky(y, slope=0.5):
    return relu(y) - slope * relu(-y)

@epifuse.fuse
def layer(x, w):
    assert x.dtype == np.float32
    y = leaky(x @ w + bias) / math.sqrt(w.shape[1])
    return {"y": y.to(float16), "sum": sum(y.clamp(max=finfo(float16).max), -1)}

result = layer(np.ones((1, 3), np.float32), -np.ones((3, 4), np.float32))
print(result["y"].dtype, result["y"].tolist(), result["sum"].tolist())
"""
    assert run(sys.executable, "-i", input=typed).stdout == "float16 [[-0.5, -0.5, -0.5, -0.5]] [-2.0]\n"


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x


@torch.no_grad()
def decorated(accum):
    return accum


def under_no_grad(accum):
    with torch.no_grad():
        return accum


def counting(accum):
    CONFIG.heads += 1


def writing(accum):
    accum[0] = 1


def in_helper(y):
    return y + y.topk(2)


LOG, HOOKED = [], nn.ReLU()
HOOKED.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("function", "message", "quoted"),
    [
        (lambda accum: np.exp(accum), r"'exp' is NumPy's, and cannot be fused(.|\n)*torch.exp", "exp"),
        (lambda accum: torch.topk(accum, 2), r"'topk' is PyTorch's, and cannot be fused(.|\n)*outside", "topk"),
        (lambda accum: in_helper(accum), "'topk' is PyTorch's, and cannot be fused", "topk"),
        (lambda accum: rellu(accum), r"'rellu' is not defined(.|\n)*'relu'", "rellu"),  # noqa: F821
        (lambda accum: accum + torch.randn(16), "'randn' draws random numbers", "randn"),
        (lambda accum: (torch.set_grad_enabled(False), accum)[1], "'set_grad_enabled' would not affect", "set_grad"),
        (lambda accum: accum.relu_(), "in place", "relu_"),
        (lambda accum: accum.sum().item(), "'item' cannot be fused", "item"),
        (lambda accum: accum if accum.sum() > 0 else -accum, r"a branch on a tensor(.|\n)*where", "accum"),
        (lambda accum: math.exp(accum), "takes a number", "exp"),
        (lambda accum: F.gelu(accum, exact=True), "exact", "F.gelu"),
        (lambda accum: accum.softmax(0), "one GEMM pass", "accum"),
        (lambda accum: Square.apply(accum), "'Square' is PyTorch's autograd.Function", "Square"),
        (lambda accum: HOOKED(accum), "'HOOKED' is a ReLU with hooks", "HOOKED"),
        (lambda accum: accum + CONFIG, "'CONFIG' is of type Config", "CONFIG"),
        (lambda accum: LOG.append(accum) or accum, "changes a list", "(lambda"),
        (lambda accum: {accum}, "cannot return a set", "(lambda"),
        (under_no_grad, "'with' on a no_grad", ""),
        (lambda accum: decorated(accum), "'decorated' has a decorator from torch", "decorated"),
        (counting, "changes the attribute 'heads'", "CONFIG"),
        (writing, "a write into a tensor", "accum"),
    ],
)
def test_refusal_says_what_and_where(function, message, quoted):
    with pytest.raises(epifuse.ProgramError, match=message) as caught:
        epifuse.fuse(function).explain(X, W.T)
    error = caught.value
    assert str(error).startswith(f"{__file__}: line {error.line}, column {error.column}: ")
    line = inspect.getsourcelines(sys.modules[__name__])[0][error.line - 1]
    assert line.rstrip() in str(error)
    assert line[error.column - 1 :].startswith(quoted)
    assert (LOG, CONFIG.heads) == ([], 2)


def test_shapes_that_do_not_fit_point_into_the_function():
    def function(x, w, bias):
        return x @ w.T + bias

    with pytest.raises(epifuse.OperandError, match=r"do not broadcast\n +return x @ w.T \+ bias(.|\n)*bias"):
        epifuse.fuse(function)(X, W, BIAS[:3])


def endless(accum):
    while True:
        pass


def branching(depth):
    return depth and branching(depth - 1) + branching(depth - 1)


@pytest.mark.parametrize(
    "function",
    [
        endless,
        lambda accum: power(accum, -1),
        lambda accum: accum + branching(60),
        lambda accum: sum(accum * i for i in range(10**12)),
        lambda accum: [(accum := accum + i).shape for i in range(10**12)],
    ],
)
def test_limits_refuse_what_would_not_end(function):
    tracer, compiled = sys.gettrace(), _core.compile_count()
    with pytest.raises(epifuse.ProgramError, match="limit"):
        epifuse.fuse(function)(X, W.T)
    assert (sys.gettrace(), _core.compile_count()) == (tracer, compiled)
