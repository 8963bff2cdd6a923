"""`epifuse.torch.explain`: it changes nothing, misses no matmul, and prints a short table."""

import collections
import importlib
import itertools
import queue
import random
import re
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse.torch import Decision, Explanation, _model_state, explain

FORCE = {"epifuse.force": True}
CALLS = 0


class Lora(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base_layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return (self.base_layer(x) + self.lora_B(self.lora_A(x.float())) * 2).to(x.dtype)


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.qkv, self.up, self.down = linear(1024, 3072), linear(1024, 4096), linear(4096, 1024)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, 128)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.1).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


def stack(layers, linear=lambda *sizes: nn.Linear(*sizes, dtype=torch.bfloat16), device="meta"):
    with torch.device(device):
        model = nn.Sequential(collections.OrderedDict(layers=nn.Sequential(*(Block(linear) for _ in range(layers)))))
        return model, torch.empty(4, 1024, 1024, dtype=torch.bfloat16)


def pair():
    return torch.randn(16, 32), torch.randn(32, 32)


def line_of(function, offset):
    return f"test_explain.py:{function.__code__.co_firstlineno + offset}"


def test_it_changes_nothing():
    class Model(nn.Module):
        made = 0

        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.lock = nn.Linear(32, 32), nn.BatchNorm1d(32), threading.Lock()
            self.steps, self.history = 0, []

        def forward(self, x, cache):
            global CALLS
            CALLS += 1
            Model.made += 1
            self.steps += 1
            y = F.dropout(self.norm(self.linear(x.mul_(2)))) * random.random()
            torch._dynamo.graph_break()
            self.last = cache["keys"] = torch.cat([cache["keys"], y])
            cache["pages"][0].add_(1)
            self.history.append(y)
            return y

    def train(x, cache):
        nonlocal losses
        losses += 1
        torch.manual_seed(7)
        model(x, cache).sum().backward()
        optimizer.step()

    model, x, losses = Model(), torch.ones(16, 32), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    cache = {"keys": (keys := torch.ones(1, 32)), "pages": (torch.ones(3),)}
    weight, state = model.linear.weight, {name: value.clone() for name, value in model.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()
    report = explain(train, x, cache, options=FORCE)
    assert [decision.backward for decision in report.decisions] == [False, True]
    assert not report.stopped
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.linear.weight is weight is optimizer.param_groups[0]["params"][0]
    assert weight.grad is None
    assert not optimizer.state
    assert (CALLS, Model.made, model.steps, losses, model.history, hasattr(model, "last")) == (0, 0, 0, 0, [], False)
    assert cache["keys"] is keys
    assert cache["pages"][0].eq(1).all()
    assert x.eq(1).all()
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


LAZY_TABLES = """
import functools, torch

LENGTH, TABLE, TABLES, REGISTRY = 0, None, {}, []

@functools.lru_cache
def cached(n):
    return torch.ones(n)

class Model(torch.nn.Module):
    @staticmethod
    @functools.cache
    def static(n):
        return torch.ones(n)

    def tables(self, n):
        global NEW, LENGTH, TABLE
        if not hasattr(Model, "table"):
            Model.table = torch.ones(n)
            NEW = torch.ones(n)
        if LENGTH < n:
            LENGTH, TABLE = n, torch.ones(n)
        if n not in TABLES:
            TABLES[n] = [torch.ones(n)]
        REGISTRY.append(n)
        return Model.table + NEW + TABLE + TABLES[n][0] + cached(n) + self.static(n)

    def forward(self, a, b, is_eager):
        return a @ b + (torch.compiler.disable(self.tables) if is_eager else self.tables)(32)
"""


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize(("is_installed", "is_eager"), [(False, False), (False, True), (True, False), (True, True)])
def test_tables_made_on_first_use_are_not_kept(is_installed, is_eager, tmp_path, monkeypatch):
    (tmp_path / "lazy_tables.py").write_text(LAZY_TABLES)
    monkeypatch.syspath_prepend(tmp_path)
    if is_installed:
        monkeypatch.setattr(_model_state, "_LIBRARIES", (*_model_state._LIBRARIES, str(tmp_path)))
    sys.modules.pop("lazy_tables", None)
    module, (a, b) = importlib.import_module("lazy_tables"), pair()
    model, earlier = module.Model(), module.cached(3)
    assert len(explain(model, a, b, is_eager).decisions) == 1
    assert (hasattr(module, "NEW"), hasattr(module.Model, "table"), module.LENGTH) == (False, False, 0)
    assert len(module.REGISTRY) == is_installed
    assert module.cached(3) is earlier
    torch.testing.assert_close(model(a, b, False), a @ b + 6)


def test_a_threads_own_variables_are_put_back():
    kept = threading.local()
    kept.calls = 0
    explain(torch.compiler.disable(lambda a, b: vars(kept).update(table=a @ b, calls=1)), *pair())
    assert vars(kept) == {"calls": 0}


def test_a_stand_in_that_is_sent_away_is_refused():
    sent = queue.Queue()
    explain(torch.compiler.disable(lambda a, b: sent.put(a @ b)), *pair())
    with pytest.raises(epifuse.Error, match="kept from epifuse.torch.explain"):
        sent.get() + torch.ones(32)


def test_counters_and_generators_do_not_advance():
    counter, generator, legacy, own = (
        itertools.count(3, 2),
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(0),
    )
    draw = torch.compiler.disable(lambda: (next(counter), generator.random(), legacy.rand(), own.random()))
    assert len(explain(lambda a, b: a @ b * sum(draw()), *pair()).decisions) == 1
    assert draw() == (3, np.random.default_rng(0).random(), np.random.RandomState(0).rand(), random.Random(0).random())


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lazy_modules_stay_lazy(device):
    model = nn.Sequential(nn.LazyLinear(8, device=device), nn.LazyBatchNorm1d(device=device))
    x = torch.randn(16, 32, device=device)
    assert explain(model, x).decisions[0].shape == "f32 16x8x32"
    assert [type(layer) for layer in model] == [nn.LazyLinear, nn.LazyBatchNorm1d]
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(x[:, :5]).isfinite().all()
    assert model[0].weight.shape == (8, 5)


def test_it_computes_nothing():
    a = torch.zeros(1, dtype=torch.bfloat16).expand(2**20, 2**20)
    (decision,) = explain(lambda a: (a @ a).relu(), a, options=FORCE).decisions
    assert decision.shape == f"bf16 {2**20}x{2**20}x{2**20}"


def test_compiled_code_is_kept_and_not_run():
    def backend(graph, inputs):
        compilations.append(inputs)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    def fn(a, b):
        return (a @ b).relu()

    compilations, runs, compiled = [], [], torch.compile(fn, backend=backend)
    compiled(*pair())
    assert len(explain(compiled, torch.randn(8, 32), pair()[1]).decisions) == 1
    eager_caller = torch.compiler.disable(lambda a, b: compiled(a, b), recursive=False)
    assert len(explain(lambda a, b: eager_caller(a, b) @ b, *pair()).decisions) == 2
    compiled(*pair())
    assert (len(compilations), len(runs)) == (1, 2)


def test_graph_breaks_are_followed_and_named():
    def fn(a, b):
        y = F.gelu(a @ b).sort().values
        torch._dynamo.graph_break()
        y = y @ b.T
        if y.sum() > 0:
            y = y @ b
        return y

    a, b = pair()
    report = explain(fn, a.requires_grad_(), b, options=FORCE)
    assert [decision.where for decision in report.decisions] == [line_of(fn, line) for line in (1, 3, 5, 5, 3, 1)]
    assert [text.partition(": ")[0] for text in report.breaks] == [line_of(fn, 2), line_of(fn, 4)]
    assert report.guesses == (line_of(fn, 4),)
    assert "F.gelu" in report.decisions[0].program
    for words in ["Forward pass", "Backward pass", f"Graph break at {line_of(fn, 2)}", "stops at sort", "6 of 6"]:
        assert words in str(report)


def test_it_says_where_it_had_to_stop():
    def fn(a, b):
        return (a @ b)[:, 0].nonzero().float().T @ a

    report = explain(fn, *pair())
    assert len(report.decisions) == 1
    assert f"Stopped at {line_of(fn, 1)}: aten.nonzero" in str(report)


def test_a_break_in_a_loop_is_named_and_inputs_are_read():
    def fn(a, b, lengths):
        for length in lengths:
            a = a[: int(length)] @ b
            torch._dynamo.graph_break()
        return a

    report = explain(fn, *pair(), torch.tensor([12, 5]))
    assert [decision.shape for decision in report.decisions] == ["f32 12x32x32", "f32 5x32x32"]
    assert "runs in eager mode" in report.breaks[-1]
    assert not report.guesses


def test_subgraphs_and_recomputed_dropout():
    def fn(a, b):
        y = torch.utils.checkpoint.checkpoint(lambda a: F.dropout(a @ b).sin(), a, use_reentrant=False)
        return y, torch.cond(b.sum() > 0, lambda b: b @ b, lambda b: (b @ b).cos(), (b,))

    a, b = pair()
    report = explain(fn, a.requires_grad_(), b, arch="sm_90a")
    assert sum(not decision.backward for decision in report.decisions) == 3


def test_the_models_own_error_is_raised():
    model = nn.Linear(8, 8)
    weight = model.weight
    with pytest.raises(RuntimeError, match="reduction dim|cannot be multiplied"):
        explain(model, torch.ones(4, 9))
    assert model.weight is weight
    with pytest.raises(epifuse.Error, match="arch is 'H100'"):
        explain(model, torch.ones(4, 8), arch="H100")


def test_a_graph_counts_each_time_that_it_runs():
    def layer(a, b):
        y = a @ b
        torch._dynamo.graph_break()
        return y.relu()

    assert len(explain(lambda a, b: layer(layer(layer(a, b), b), b), *pair()).decisions) == 3


@pytest.mark.parametrize("arch", [None, "sm_90a"])
def test_matmuls_that_cannot_be_fused_are_listed(arch):
    eager_product = torch.compiler.disable(lambda a, b: a @ b)

    def fn(a, b, experts, ends, codes, scales):
        grouped = F.grouped_mm(a, experts, offs=ends)
        weight_only = F.linear(a, codes.to(a.dtype)) * scales
        batches = torch.addbmm(scales[:1], a.view(2, 8, 32), experts)
        return grouped, a @ b[0], weight_only, a.double() @ b.double(), batches, eager_product(a, b)

    a, b, experts, scales = (torch.randn(shape).bfloat16() for shape in [(16, 32), (32, 32), (2, 32, 64), (48,)])
    ends, codes = torch.tensor([8, 16], dtype=torch.int32), torch.ones(48, 32, dtype=torch.int8)
    decisions = explain(fn, a, b, experts, ends, codes, scales, arch=arch).decisions
    assert len(decisions) == 6
    reasons = {decision.shape: decision.reason for decision in decisions}
    assert "bf16 16x64x32" in reasons
    assert "no kernel for addbmm" in reasons["bf16 2x8x64x32"]
    assert any("into a sum" in reason for reason in reasons.values())
    assert "eager mode" in reasons["bf16 16x32x32"]


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_it_plans_for_a_gpu_without_one(device):
    model, x = stack(1, device=device)
    with torch.no_grad():
        qkv, up, down = explain(model, x, arch="sm_90a").decisions
        assert not any(decision.fused for decision in explain(model, x).decisions)
    assert [decision.where for decision in (qkv, up, down)] == ["layers.0.qkv", "layers.0.up", "layers.0.down"]
    assert (up.fused, up.shape, "gelu" in up.fused_work) == (True, "bf16 4096x4096x1024", True)
    assert up.saved > 5
    assert next(model.parameters()).device.type == device


def test_layers_are_folded():
    model, x = stack(2, Lora)
    # An adapter on the graph's own input is not rewritten, so the first layer would differ from the second.
    report = explain(nn.Sequential(collections.OrderedDict(first=nn.Tanh(), model=model)), x, arch="sm_90a")
    assert sum(not decision.backward for decision in report.decisions) == 18
    assert re.search(r"layers\.\{0\.\.1\}\.\n(    .*\n)*?    \{qkv,up\}\.lora_A +4 ", str(report))
    assert len(str(report).splitlines()) < 45
    assert all("layers" in decision.where for decision in report.decisions)


def test_the_table():
    def fused(where, node):
        stops = (f"{node} (sort): no such op",)
        return Decision("", True, "", stops=stops, where=where, shape="f16 8x8x8", fused_work=("relu",), saved=1.5)

    paths = [f"model.layers.{layer}.{name}" for layer in (0, 1, 2, 10) for name in ("q", "k")]
    last = Decision("", False, "too small", where="head model.py:7", shape="f32 8x2x8", saved=-3, backward=True)
    report = Explanation((*(fused(path, f"sort_{index}") for index, path in enumerate(paths)), last), ("a.py:1: why",))
    assert str(report).splitlines() == [
        "Forward pass",
        "  where            count  shape      fused with  us saved  why it stops",
        "  model.layers.{0..2,10}.",
        "    {q,k}              8  f16 8x8x8  relu            12.0  stops at sort: no such op",
        "",
        "Backward pass",
        "  where            count  shape      fused with  us saved  why it stops",
        "  head model.py:7      1  f32 8x2x8  -               -3.0  not fused: too small",
        "",
        "Graph break at a.py:1: why",
        "8 of 9 matmuls fused, saving about 12.0 us",
    ]


@pytest.mark.gpu
def test_the_plan_for_a_gpu_is_the_plan_on_it():
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()).replace("sm_90", "sm_90a")
    plans = explain(*stack(1, device="cuda")), explain(*stack(1), arch=arch)
    real, foreseen = ([(x.where, x.shape, x.fused, x.fused_work) for x in plan.decisions] for plan in plans)
    assert real == foreseen
