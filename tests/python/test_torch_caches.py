"""Results that are stored straight into a KV cache, by the language's `index_copy` and under torch.compile."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch_helpers import FORCE, empty, no_warnings, plan_for_h100, programs, whole_numbers, work_left

import epifuse
from epifuse.torch._dry_run import DryRun

HEAD = 32
WRITE = """
def write(x, wq, wk, cache, positions):
    k = (x @ wk).unflatten(-1, (-1, 32))
    return x @ wq, cache.index_copy(2, positions, (k - k.amax(-1, keepdim=True)).transpose(1, 2))
"""


@pytest.mark.parametrize(("batch", "tokens"), [(3, 1), (2, 70)])
def test_index_copy_writes_only_the_places_that_it_names(device, batch, tokens):
    x, wq, wk, cache = (
        whole_numbers(*s).to(device) for s in [(batch, tokens, 16), (16, 64), (16, 96), (batch, 3, 80, 32)]
    )
    positions = torch.randperm(80)[:tokens].to(device)
    k = (x @ wk).unflatten(-1, (-1, 32))
    expected = cache.index_copy(2, positions, (k - k.amax(-1, keepdim=True)).transpose(1, 2))
    q, _ = epifuse.fuse(WRITE)(x, wq, wk, cache, positions, out=(None, cache))
    assert torch.equal(q, x @ wq)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(
    ("body", "out", "words"),
    [
        ("cache.index_copy(0, at, x @ w)", False, r"Pass that tensor as out\[0\]"),
        ("cache.index_copy(0, at + 4, x @ w)", True, "index 5 is out of bounds"),
        ("cache.index_copy(0, at - 1, x @ w)", True, "index -1 is out of bounds"),
        ("cache.index_copy(1, at, x @ w)", True, "needs a source"),
        ("(cache * 2).index_copy(0, at, x @ w)", True, "writes into a parameter"),
        ("cache.index_copy(0, at, x @ w) + 1", True, "can only be returned"),
        ("cache.index_copy(0, (x @ w).argmax(1), x @ w)", True, "cannot depend on a product"),
    ],
)
def test_index_copy_refuses_and_leaves_the_cache_alone(body, out, words):
    cache = torch.zeros(5, 8)
    with pytest.raises(epifuse.Error, match=words):
        epifuse.fuse(f"def f(x, w, cache, at): return {body}")(
            torch.ones(2, 4), torch.ones(4, 8), cache, torch.arange(2), out=cache if out else None
        )
    assert not cache.any()


def decoding_step(x, wk, wv, keys, values, length):
    positions = torch.arange(x.shape[1], device=x.device) + length
    length.add_(x.shape[1])
    k, v = (F.linear(x, w).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (wk, wv))
    keys.index_copy_(2, positions, k * 2)
    values[:, :, positions - values.shape[2]] = v
    return keys.sum(2) + values.sum(2)


def step_operands(device="cpu"):
    shapes = (3, 2, 16), (64, 16), (64, 16), (3, 2, 8, HEAD), (3, 2, 8, HEAD)
    return [*(whole_numbers(*shape, dtype=torch.float32).to(device) for shape in shapes), torch.tensor(1).to(device)]


def assert_steps_are_eagers(compiled, fn, operands):
    twins = [x.clone() for x in operands]
    for _ in range(3):
        assert torch.equal(compiled(*operands), fn(*twins))
        assert all(map(torch.equal, operands, twins))


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_decoding_step_has_no_kernel_for_its_cache(device, mode):
    torch.compiler.reset()
    options = FORCE | ({"mode": mode} if mode else {})
    compiled, operands = torch.compile(decoding_step, backend="epifuse", options=options), step_operands(device)
    for state in operands[3:]:
        torch._dynamo.mark_static_address(state)
    with no_warnings():
        _, (code,) = run_and_get_code(compiled, *operands)
        operands[5].fill_(0)
        assert_steps_are_eagers(compiled, decoding_step, operands)
    assert code.count(".index_copy(2") == 2
    assert not re.search(r"fused_\w*index_(put|copy)", code)


def test_the_slow_path_writes_the_cache_too():
    torch.compiler.reset()
    record, operands = DryRun(options=FORCE), step_operands()
    compiled = torch.compile(decoding_step, backend=record)
    compiled(*(x.clone() for x in operands))
    assert "index_put" not in work_left(record.graphs[0])
    (op,) = record.graphs[0].graph.find_nodes(op="call_function", target=torch.ops.epifuse.gemm.default)
    broken = mock.Mock(side_effect=epifuse.Error("no kernel"))
    with mock.patch.multiple(epifuse.torch._op.launcher(op.args[0]), _run=broken, _refused=set()):
        assert_steps_are_eagers(compiled, decoding_step, operands)


def test_a_cache_whose_old_contents_are_read_is_left_to_inductor():
    def fn(x, wk, wv, keys, values, length):
        old = keys.cumsum(2)
        return decoding_step(x, wk, wv, keys, values, length) + old[:, :, -1]

    torch.compiler.reset()
    record = DryRun(options=FORCE)
    assert_steps_are_eagers(torch.compile(fn, backend=record), fn, step_operands())
    assert work_left(record.graphs[0]).count("index_put") == 1


def test_deterministic_algorithms_leave_the_cache_to_pytorch():
    torch.compiler.reset()
    record = DryRun(options=FORCE)
    torch.use_deterministic_algorithms(True)
    try:
        assert_steps_are_eagers(torch.compile(decoding_step, backend=record), decoding_step, step_operands())
    finally:
        torch.use_deterministic_algorithms(False)
    assert "index_copy" not in programs(record)


def test_it_pays_in_decoding():
    shapes = (8, 1, 2560), (1024, 2560), (1024, 2560), (8, 32, 512, HEAD), (8, 32, 512, HEAD)
    record = plan_for_h100(decoding_step, *(empty(*shape) for shape in shapes), torch.tensor(1))
    assert "index_put" not in work_left(record.graphs[0])
