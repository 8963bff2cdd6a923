"""A quick run of tests/fuzz/torch_fuzzer, and proof that it can fail. `make fuzz-torch` is the long run."""

import re
import subprocess
import sys

import pytest
import torch

from manual import ROOT
from torch_fuzzer import oracle, shrink
from torch_fuzzer.model import Input, Model
from torch_fuzzer.routes import Route, Tape
from torch_fuzzer.runs import run_eager


def fuzz(*arguments):
    command = [sys.executable, "-m", "torch_fuzzer", *arguments, "--shrink-seconds", "5"]
    run = subprocess.run(command, cwd=ROOT / "tests" / "fuzz", capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return tuple(map(int, re.findall(r"(\d+) models in \d+ s: (\d+) had a fused op", run.stdout)[-1]))


def test_random_models_node_by_node(device):
    models, fused = fuzz("0:48", "--device", device)
    assert models == 48
    assert fused >= 40


def test_random_models_through_code_generation(device):
    assert fuzz("3000:3004", "--codegen", "--device", device) == (4, 4)


OPERANDS = (
    Input("x0", "torch.randint(-200, 201, [m, 32], generator=rng(0)).to(float16)"),
    Input("x1", "torch.randint(-120, 121, [32, 64], generator=rng(1)).to(float16)"),
)


def judge_as(monkeypatch, right, wrong):
    """A model, and a subject that computes `wrong` wherever it says `right`. Plain Inductor is eager mode."""

    def run_compiled(model, device, backend, options, codegen):
        lines = [line.replace(right, wrong) if backend == "epifuse" else line for line in model.lines]
        return run_eager(Model(model.inputs, tuple(lines), model.results, model.sizes), device)

    monkeypatch.setattr(oracle, "run_compiled", run_compiled)
    model = Model(
        OPERANDS, ("v0 = x0 @ x1", "v1 = v0 * 2", f"v2 = {right}", "v3 = v1.sum(0)"), ("v0", "v2", "v3"), (16,)
    )
    return model, oracle.judge(model, oracle.Subject()).fault


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("v0.isinf()", "(x0.float() @ x1.float()).isinf()", "value"),
        ("v0 > 0", "v0 >= 1000", "value"),
        ("(v0.float() / 41).floor()", "(v0.float() * (1 / 41)).floor()", "value"),
        ("F.gelu(v0.float() / 1e5) + 1e-5", "F.gelu(v0.float() / 1e5)", "value"),
        ("v0.float() * 1000", "(v0 * 1000).float()", "value"),
        ("x0.float() @ x1.float() / 3", "(x0.float() @ x1.float() / 3).bfloat16().float()", "value"),
        ("v0.clone()", "v0[:]", "alias"),
        ("v0.t().contiguous()", "v0.t().clone()", "layout"),
        ("v0.relu()", "v0.relu().add(x0.zero_()[0, 0])", "value"),
        ("v0[torch.tensor([16])]", "v0[torch.tensor([15])]", "no error"),
        ("(v0 / 7 * 0.3 + 1).floor()", "(v0.float() / 7 * 0.3 + 1).floor().half()", None),
        ("(v0 / 9e4).tanh() > 0.3", "(v0.float() / 9e4).tanh() > 0.3", None),
        ("(x0.float() / 3).sum(1)", "(x0.float() / 3).flip(1).cumsum(1)[:, -1].clone()", None),
    ],
)
def test_the_oracle_tells_faults_from_other_roundings(monkeypatch, right, wrong, kind):
    _, fault = judge_as(monkeypatch, right, wrong)
    assert (fault and fault.kind) == kind


@pytest.mark.parametrize(("device", "sums"), [("cpu", {258}), ("cuda", {256, 258})])
def test_only_a_gpus_routes_round_each_atomic_addition(device, sums):
    """In bfloat16, 256 + 1 is 256. So 256, 1 and 1 give 258 only if the ones come first, or are added in float32."""
    addends = Input("x0", "torch.tensor([256, 1, 1], dtype=bfloat16)")
    model = Model((addends,), ("v0 = x0.new_zeros(1).index_add(0, torch.zeros(3, dtype=int64), x0)",), ("v0",), (1,))
    tape = Tape(model)
    replays = (tape.replay(Route(number, device)) for number in range(0, 60, 3))
    assert {x.item() for tensors in replays for x in tensors.values() if x.numel() == 1} == sums


@pytest.mark.parametrize(("term", "sums"), [(1150001, {73600064, 73600016}), (115001, {7360064})])
def test_a_route_adds_a_products_terms_in_order(term, sums):
    terms, ones = Input("x0", f"torch.full([m, 64], {term}.0)"), Input("x1", "torch.ones(64, 1)")
    tape = Tape(Model((terms, ones), ("v0 = x0 @ x1",), ("v0",), (1,)))
    assert {tape.replay(Route(number, "cpu"))["v0 at m=1"].item() for number in range(12)} == sums


def test_a_failure_is_shrunk_to_a_script(monkeypatch):
    model, fault = judge_as(monkeypatch, "v0 > 0", "v0 < 0")
    small, _ = shrink.shrink(model, fault, oracle.Subject(), seconds=60)
    assert small.lines == ("v0 = x0 @ x1", "v2 = v0 > 0")
    exec(shrink.script(small, oracle.Subject(backend="eager")), names := {})
    assert torch.equal(*names["ours"], *names["eager"])
