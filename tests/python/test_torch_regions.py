"""What the torch.compile pass takes into a region, and that the graph still gives eager's results."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import workloads
from torch_helpers import (
    FORCE,
    K,
    M,
    N,
    assert_as_good_as_eager,
    assert_equals_eager,
    assert_whole,
    attention_beside_an_mlp,
    normal,
    ops_of,
    pair,
    plan,
    programs,
    scaled_mm_on_cpu,
    step,
    whole_numbers,
    work_left,
)

import epifuse.torch
from epifuse.torch import _planner
from epifuse.torch._dry_run import DryRun
from epifuse.torch._nodes import op_name


@pytest.mark.parametrize("workload", {w.fn: w for w in workloads.WORKLOADS}.values(), ids=lambda w: w.name)
def test_a_speed_workload_is_one_op(workload):
    with scaled_mm_on_cpu():
        assert_whole(plan(workload.fn, *dataclasses.replace(workload, mnk=(32, N, 32)).inputs("cpu")))


def test_swiglu_backward_writes_both_halves_itself():
    record = plan(lambda a, b, c: workloads.swiglu(a, b) @ c, *pair(grad=True), normal(N // 2, K, scale=0.1))
    assert "torch.cat" in programs(record)
    assert_whole(record, ops=5)


def test_of_two_matmuls_the_later_takes_their_product():
    record = plan(lambda a, b, c, d: F.silu(a @ b) * (c @ d), *pair(), *pair())
    assert "*" in record.decisions[1].program
    assert_whole(record, ops=2)


def test_a_gate_that_is_computed_later_is_still_an_input():
    record = plan(lambda a, b, c: (a @ b) * (c @ b).sigmoid(), *pair(), normal(2, K)[:1])
    assert_whole(record, ops=2)


def test_cross_entropy_never_stores_its_logits():
    labels = torch.randint(N, (M,)).index_fill(0, torch.tensor([3]), -100)
    record = plan(lambda a, b: F.cross_entropy((a @ b).float(), labels), *pair())
    (op,) = ops_of(record.graphs[0])
    assert max(output.numel() for output in op.meta["val"]) <= M


def test_cross_entropy_trains():
    labels = torch.randint(N, (M,))
    assert "gemm_exp" in programs(plan(lambda a, b: F.cross_entropy((a @ b).float(), labels), *pair(grad=True)))


def test_log_softmax_of_a_row_that_is_all_masked():
    mask = torch.zeros(M, N).index_fill(0, torch.tensor([2]), -1e30)
    plan(lambda a, b: F.log_softmax(a @ b + mask, -1), *pair(torch.float32))


def test_the_gradient_of_a_maximum_finds_it_among_the_saved_elements():
    def fn(a, b):
        return (a @ b).float().amax(-1)

    record = plan(fn, *pair(grad=True), check=False)
    assert "amax" in record.decisions[0].program
    assert all(x.isfinite().all() and x.any() for x in record.results)


def test_softmax_is_fused_only_over_narrow_rows():
    assert_whole(plan(lambda a, b: (a @ b).softmax(-1), *pair(n=40)))
    record = plan(lambda a, b: (a @ b * 0.5).softmax(-1), *pair())
    assert "exp" in work_left(record.graphs[0])
    assert any("feeds back" in stop for stop in record.decisions[0].stops)


def test_norms_and_rope_by_head():
    def fn(a, b, weight, cos, sin):
        q, k, v = (a @ b).view(2, M // 2, -1).split([192, 64, 64], -1)
        q = F.rms_norm(q.unflatten(-1, (-1, 32)), (32,), weight, 1e-6).transpose(1, 2)
        k = F.layer_norm(k.unflatten(-1, (-1, 32)), (32,), weight).transpose(1, 2)
        rotated = (x * cos + torch.cat((-x[..., 16:], x[..., :16]), -1) * sin for x in (q, k))
        return *rotated, v * 2

    assert_whole(plan(fn, *pair(), normal(32), normal(M // 2, 32), normal(M // 2, 32)))


def test_masks_positions_and_integers():
    def fn(a, b, lengths, flags):
        x = a @ b
        keep = (torch.arange(N) < lengths[:, None]) & torch.logical_not(flags)
        return x.masked_fill(~keep, -math.inf), (x > 4).sum(0), torch.where(keep, lengths[:, None] // 3, 7) + (x > -3)

    a, b = whole_numbers(M, K), whole_numbers(K, N)
    record = assert_equals_eager(fn, a, b, torch.randint(N, (M,)), torch.randint(2, (N,)))
    assert_whole(record)
    assert len(record.results[1].unique()) > 5


def test_ranges_with_a_start_and_a_step():
    def fn(a, b):
        y = a @ b
        ranges = torch.arange(1, N + 1), torch.arange(0, 2 * N, 2), torch.arange(N + 4, 4, -1, dtype=torch.int32)
        return [y + each for each in ranges]

    assert work_left(plan(fn, *(x.float() for x in pair())).graphs[0]) == []


def test_operands_keep_their_order():
    def fn(a, b, c):
        y = a @ b
        floats = c - y, y.sub(c, alpha=2), y / c, c / y, y % c, c % y, c**y, c.addcmul(y, y, value=2).addcdiv(c, y)
        quotients = y.div(c, rounding_mode="trunc"), c.div(y, rounding_mode="floor")
        choices = torch.where(y < c, y, c), y <= c, y > c, y >= c, y.clamp(min=c), y.clamp(max=c)
        return *floats, *quotients, *choices

    a, b, c = (torch.randint(1, 3, shape).float() for shape in [(8, 4), (4, 24), (24,)])
    assert work_left(plan(fn, a, b, 4 * c).graphs[0]) == []


def test_int8_product_with_scales():
    a, b = (torch.randint(-99, 99, shape, dtype=torch.int8) for shape in [(M, K), (K, N)])
    record = plan(lambda a, b, s: (torch._int_mm(a, b) * s).relu(), a, b, torch.rand(N))
    assert_whole(record)


def test_baddbmm_with_its_factors():
    operands = normal(M, N), normal(3, M, K), normal(1, K, N).expand(3, -1, -1)
    assert_whole(plan(lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=-2).tanh(), *operands))


def test_scaled_mm_v2_by_rows():
    rows = [F.ScalingType.RowWise.value]

    def fn(a, b, sa, sb):
        return torch.ops.aten._scaled_mm_v2(a, b, [sa], rows, [], [sb], rows, [], None, torch.bfloat16).relu()

    a, b, sa, sb = dataclasses.replace(workloads.WORKLOADS[-1], mnk=(32, N, 32)).inputs("cpu")[:4]
    record = plan(fn, a, b, sa, sb, check=False)
    assert_whole(record)
    torch.testing.assert_close(record.results[0], (a.float() @ b.float() * sa * sb).relu().bfloat16())


def test_outputs_keep_their_strides_and_their_aliases():
    def fn(a, b):
        y = (a @ b).relu()
        return y[:, 8:40], y.T, y.T * 2, y.view(4, 6, N).permute(2, 0, 1).contiguous(), y[:1].expand(3, -1)

    record = plan(fn, *pair())
    assert_whole(record)
    assert record.results[0].untyped_storage().data_ptr() == record.results[1].untyped_storage().data_ptr()


def test_a_slice_that_is_joined_and_returned_keeps_its_strides():
    def fn(a, b):
        part = (a @ b).relu()[:, :K]
        return part, torch.cat([part, a])

    plan(fn, *pair())


def test_attentions_gradient_keeps_its_strides():
    fn, arguments = attention_beside_an_mlp()
    backward = plan(fn, *arguments).graphs[1]
    (attention,) = (node for node in backward.graph.nodes if op_name(node).endswith("attention_for_cpu_backward"))
    run = torch.fx.Interpreter(backward, garbage_collect_values=False)
    inputs = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    run.run(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in inputs))
    assert run.env[attention.args[0]].stride() == (24 * 192, 64, 192, 1)


def test_an_input_is_read_before_it_is_overwritten():
    def fn(a, b, x):
        y = a @ b
        a.zero_()
        before = y + x
        x.add_(y)
        return before, y * x

    arguments = [*pair(torch.float32), torch.randn(M, N)]
    copies = [x.clone() for x in arguments]
    record = plan(fn, *arguments, check=False)
    torch.testing.assert_close([*record.results, *arguments], [*fn(*copies), *copies])


def test_padding_of_the_result_is_undone():
    def padded(bias, a, b):  # what Inductor's pad_mm leaves on a GPU
        return torch.addmm(F.pad(bias, (0, 3)), a, F.pad(b, (0, 3)))[:, :-3].relu()

    record = plan(padded, normal(N - 3), *pair(n=N - 3))
    assert plan(lambda a, b: (a @ F.pad(b, (0, 3)))[:, :-3], *pair(n=N - 3), check=False).results[0].is_contiguous()
    assert "[16, 317]" in record.decisions[0].matmul
    assert work_left(record.graphs[0]) == ["constant_pad_nd"]  # the bias's


def test_a_product_that_only_backward_sees_keeps_its_aligned_rows():
    def padded(a, b):
        return (a @ F.pad(b, (0, 3)))[:, :-3].sin().sum()

    a, b = pair(n=N - 3)
    forward = plan(padded, a.requires_grad_(), b).graphs[0]
    (op,) = ops_of(forward)
    assert [x.stride() for x in op.meta["val"] if x.dim() == 2] == [(N, 1)]


def test_a_matrix_and_its_transpose_are_padded_once():
    def padded(gradient, weight, x):
        return F.pad(gradient, (0, 3)) @ weight, (F.pad(gradient.T, (0, 0, 0, 3)) @ x)[:-3]

    record = plan(padded, normal(24, 13), normal(16, 8), normal(24, 8), options={})
    assert sorted(work_left(record.graphs[0])) == ["constant_pad_nd", "mm", "mm"]


def test_dynamic_sizes_need_one_graph():
    def fn(x, w, gate):
        y = F.linear(x, w)
        return workloads.swiglu(x, w.T) * gate[:, None], y.mean(1), y[:, 1:] * x.shape[0]

    def arguments(batch, rows, n):
        return normal(batch, rows, K), normal(2 * n, K, scale=0.2), normal(batch, n)

    record = plan(fn, *arguments(3, 10, 24), dynamic=True)
    for sizes in [(2, 130, 8), (5, 3, 300)]:
        other = arguments(*sizes)
        assert_as_good_as_eager(step(record.compiled, other), fn, other)
    assert len(record.graphs) == 1
    assert all(decision.fused for decision in record.decisions)


@pytest.mark.parametrize("error", [epifuse.ProgramError("refused"), epifuse.DeviceError("no NVRTC")], ids=str)
def test_an_op_that_fails_at_some_sizes_still_runs(error, caplog):
    def fn(a, b):
        return F.gelu(a @ b)

    record, arguments = plan(fn, *pair()), pair()
    (op,) = ops_of(record.graphs[0])
    with mock.patch.multiple(epifuse.torch._op.launcher(op.args[0]), _run=mock.Mock(side_effect=error), _refused=set()):
        for _ in range(2):
            assert_as_good_as_eager(step(record.compiled, arguments), fn, arguments)
    assert caplog.text.count(f"runs unfused, in eager PyTorch: {error}") == 1


def test_what_is_unsupported_stays_with_inductor():
    def fn(a, b, wide):
        return wide @ wide, (a @ b).double().cumsum(0), (a @ b).view(torch.int32) < 0

    record = plan(fn, *pair(torch.float32), torch.randn(4, 4, dtype=torch.float64))
    assert sorted(decision.fused for decision in record.decisions) == [False, True, True]


@pytest.mark.parametrize("broken", ["make_region", "Flow"])
def test_a_bug_in_the_pass_costs_only_the_fusion(broken, caplog):
    torch.compiler.reset()
    record, arguments = DryRun(options=FORCE), (*pair(), normal(M, N))
    with mock.patch.object(_planner, broken, side_effect=KeyError("planted")):
        results = step(torch.compile(workloads.shared_relu, backend=record), arguments)
    assert_as_good_as_eager(results, workloads.shared_relu, arguments)
    assert "mm" in work_left(record.graphs[0])
    assert "internal error" in caplog.text


def test_planning_asks_the_compiler_a_bounded_number_of_times():
    def scan(x, w, state):
        return torch.stack([state := torch.tanh(row + state) for row in (x @ w).unbind(1)], 1)

    with mock.patch.object(_planner, "print_region", wraps=_planner.print_region) as printed:
        record = plan(scan, torch.randn(4, 60, 32), torch.randn(32, 32), torch.randn(4, 32))
    assert record.decisions[0].fused
    assert printed.call_count <= 20


def test_vectors_and_empty_operands():
    def fn(a, b, none):
        return (a[0] @ b).relu(), (none @ b).exp().sum(0), (a[:, :0] @ b[:0]) + 1, (a @ b[:, :1]).sum()

    plan(fn, *pair(), normal(0, K))


def test_sizes_that_depend_on_data_stay_with_inductor():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        record = plan(lambda a, b: (a[a[:, 0] > 0] @ b).relu(), *pair(torch.float32))
    assert "depends on data" in record.decisions[0].reason
