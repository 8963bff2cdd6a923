"""torch.compile(backend="epifuse") from end to end, through Inductor's code generation."""

import inspect
import json
import logging
import os
import subprocess
import sys
import textwrap
from unittest import mock

import models_cases
import pytest
import race
import torch
import torch.nn.functional as F
import workloads
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_helpers import (
    FORCE,
    QUICK_CPP,
    assert_as_good_as_eager,
    attention_beside_an_mlp,
    no_warnings,
    normal,
    scaled_mm_on_cpu,
    step,
    whole_numbers,
)

import epifuse
import epifuse.torch
import run
from epifuse.torch._backend import inductor_options
from epifuse.torch._fusion import Fusion
from epifuse.torch._target import Target


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        no_warnings(),
    ):
        yield


def compiled(fn, **options):
    return torch.compile(fn, backend="epifuse", fullgraph=True, options=FORCE | options)


def pair(device="cpu", m=64, n=96, k=32, dtype=torch.bfloat16):
    return normal(m, k, dtype=dtype).to(device), normal(k, n, dtype=dtype, scale=k**-0.5).to(device)


def relu_of_product(a, b):
    return (a @ b).relu()


@pytest.mark.parametrize("case", models_cases.CASES, ids=lambda case: case.name)
def test_acceptance(case, device):
    with scaled_mm_on_cpu():
        run.check_model(case, device)


def test_parts_of_a_cat_are_written_in_place(device):
    def fn(a, b, c):
        (q1, v1), (q2, v2) = ((x @ b).view(2, -1, 96).chunk(2, -1) for x in (a, c))
        return torch.cat([q1, q2], 1).tanh(), torch.cat([v1, v2], 1)

    arguments = *pair(device), normal(16, 32).to(device)
    results, (code,) = run_and_get_code(compiled(fn), *arguments)
    assert_as_good_as_eager(results, fn, arguments)
    assert "async_compile.cpp" not in code
    assert "async_compile.triton" not in code
    assert code.count("# alias") == 4


def test_a_librarys_result_is_not_copied_into_a_cat_along_k(device):
    def fn(a, b, w):
        return torch.cat([a.sort().values, (a @ b).relu()], -1) @ w

    arguments = *pair(device, k=64), pair(device, k=160)[1]
    result, (code,) = run_and_get_code(compiled(fn), *arguments)
    assert_as_good_as_eager([result], fn, arguments)
    assert "(64, 160)" not in code


@pytest.mark.gpu
def test_cudnns_attention_trains_after_an_eager_step():
    fn, arguments = attention_beside_an_mlp("cuda")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        step(fn, arguments)  # cuDNN plans for this step's strides
        results = step(compiled(fn), arguments)
    assert_as_good_as_eager(results, fn, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "kernel"), [(3072, "triton_per_"), (8200, "triton_red_")])
def test_a_layer_norms_rows_stay_in_registers_if_they_fit(width, kernel):
    def fn(a, b, x):
        h = x + a @ b
        return h, F.layer_norm(h, (width,))

    arguments = *pair("cuda", m=512, n=width, dtype=torch.float32), torch.randn(512, width, device="cuda")
    results, (code,) = run_and_get_code(compiled(fn), *arguments)
    assert kernel in code
    assert_as_good_as_eager(results, fn, arguments)

    arguments[2].add_(3000)  # a sum of squares would lose this variance
    torch.testing.assert_close(compiled(fn)(*arguments), fn(*arguments), atol=0.01, rtol=0)


def test_graph_partitions_get_their_sizes_and_results():
    """With CUDA graphs, Inductor cuts its code into functions around what cannot be captured."""

    def fn(a, b):
        y = (a @ b).view(2, -1, 96)
        return y.relu().sort().values @ b.T, y * 2

    def should_partition(scheduler, node, *_):
        return "a sort" if "sort" in str(getattr(node.node, "op_overload", "")) else None

    a, b = pair()
    with mock.patch.object(Scheduler, "should_partition", should_partition):
        fast = torch.compile(fn, backend="epifuse", dynamic=True, options=FORCE | {"graph_partition": True})
        results, (code,) = run_and_get_code(fast, a, b)
    assert "def partition_1" in code
    assert_as_good_as_eager(results, fn, (a, b))
    assert_as_good_as_eager(fast(a[:10], b), fn, (a[:10], b))


def test_matmuls_in_branches_and_checkpoints():
    def fn(flag, a, b, c):
        y = torch.utils.checkpoint.checkpoint(lambda a: F.silu(a @ b) * 2, a, use_reentrant=False)
        return torch.cond(flag, lambda y: (y @ c).relu(), lambda y: (y @ c).tanh(), [y])

    fast, operands = compiled(fn), (*pair(), normal(96, 8))
    for flag in (torch.tensor(True), torch.tensor(False)):
        y = F.silu(operands[0].float() @ operands[1].float()) * 2 @ operands[2].float()
        torch.testing.assert_close(fast(flag, *operands).float(), y.relu() if flag else y.tanh(), atol=0.2, rtol=0.02)
        assert race.fused_ops(fast, [flag, *operands]) == 2


def test_a_users_own_pass_runs_first():
    class SwapActivation(CustomGraphPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
                node.target = torch.ops.aten.abs.default

        def uuid(self):
            return "swap"

    a, b = pair(dtype=torch.float32)
    with config.patch(post_grad_custom_post_pass=SwapActivation()):
        torch.testing.assert_close(compiled(relu_of_product)(a, b), (a @ b).abs())

    def key(**options):
        return inductor_options(None, options)["post_grad_custom_post_pass"].uuid()

    assert len({key(), key(**FORCE), key(post_grad_custom_post_pass=SwapActivation())}) == 3
    assert key(post_grad_custom_post_pass=lambda graph: None) is None


@pytest.mark.skipif(not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"), reason="needs a later PyTorch")
def test_a_users_passes_in_a_list_and_on_the_joint_graph():
    calls = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            calls.append(is_inference)

        def uuid(self):
            return "aware"

    passes = {"post_grad_custom_post_pass": [Aware(), calls.append]}
    passes |= dict.fromkeys(("joint_custom_pre_pass", "joint_custom_post_pass"), calls.append)
    _, (code,) = run_and_get_code(compiled(relu_of_product, **passes), *pair())
    assert "epifuse_launcher" in code
    assert [type(call) for call in calls] == [torch.fx.Graph, torch.fx.Graph, bool, torch.fx.Graph]
    assert calls[2]


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="needs a later PyTorch")
def test_a_named_region():
    _, (code,) = run_and_get_code(
        torch.compile(relu_of_product, backend="epifuse", options=FORCE, name="mine"), *pair()
    )
    assert "epifuse_launcher" in code


@pytest.mark.parametrize(
    ("options", "tunes"),
    [
        ({"max_autotune": True}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, True),
        ({"epifuse.tune": True, "deterministic": True}, False),
    ],
    ids=str,
)
def test_options_reach_the_op(options, tunes):
    _, (code,) = run_and_get_code(compiled(relu_of_product, **{"epifuse.max_sms": 100, **options}), *pair())
    assert f'"tune": {json.dumps(tunes)}, "max_sms": 100' in code


def test_a_kernel_that_does_not_compile_stays_with_inductor():
    def fn(a, b):
        return (a @ b).relu() @ b.T

    arguments, gpu = pair(), Target("sm_90a", 0, is_gpu=True, is_hopper=True)
    with (
        mock.patch("epifuse.torch._planner.target_of", return_value=gpu),
        mock.patch.object(Fusion, "compile", side_effect=epifuse.DeviceError("NVRTC is missing")),
        mock.patch("epifuse.torch._backend.log") as log,
    ):
        result, (code,) = run_and_get_code(compiled(fn), *arguments)
    assert_as_good_as_eager([result], fn, arguments)
    assert "epifuse_launcher" not in code
    log.warning.assert_called_once_with(mock.ANY, "NVRTC is missing")


def test_a_write_to_a_cat_reaches_no_other_result(device):
    def fn(a, b, other, rows):
        y, z = torch.relu(a @ b), torch.abs(other @ b)
        both = torch.cat([y, y + 1, z])
        both[rows] = -7.0
        return both, torch.relu(y @ b.t()), z

    a, b, other = (whole_numbers(*shape, dtype=torch.float32).to(device) for shape in [(16, 8), (8, 32), (16, 8)])
    arguments = a, b, other, torch.arange(0, 48, 2, device=device)
    results = compiled(fn)(*arguments)
    torch.testing.assert_close(results, fn(*arguments))
    assert results[0].untyped_storage().data_ptr() != results[2].untyped_storage().data_ptr()


def test_a_size_is_a_value_too(device):
    def fn(a, b):
        return torch.relu(a @ b) / max(1, a.shape[0] // 64) + a.shape[0] % 7

    fast = torch.compile(fn, backend="epifuse", options=FORCE)
    for rows in (128, 200, 20):
        arguments = pair(device, m=rows, dtype=torch.float32)
        torch.testing.assert_close(fast(*arguments), fn(*arguments))
        assert race.fused_ops(fast, arguments) == 1


def test_a_label_out_of_range_is_an_error():
    fast = compiled(lambda a, b, labels: F.cross_entropy(a @ b, labels))
    a, b = pair(m=16, n=320, dtype=torch.float32)
    labels = torch.randint(320, (16,))
    torch.testing.assert_close(fast(a, b, labels), F.cross_entropy(a @ b, labels))
    for label in (320, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            fast(a, b, labels.index_fill(0, torch.tensor([3]), label))


@pytest.mark.parametrize("scaled", [lambda y: y.float() / 0.05, lambda y: y * 20], ids=["float32", "bfloat16"])
def test_a_contrastive_losss_gradient(scaled, device):
    def loss(a, b):
        logits = scaled(a @ b.t())
        return (logits.float().exp().sum(1).log() - logits.diagonal()).mean(), logits

    def gradient(function, dtype):
        a, b = (x.to(device, dtype, copy=True).requires_grad_() for x in pairs)
        return torch.autograd.grad(function(a, b)[0], a)[0].double()

    units = F.normalize(torch.randn(320, 64), dim=1)
    pairs = units.bfloat16(), F.normalize(units + 0.1 * torch.randn(320, 64), dim=1).bfloat16()
    right = gradient(loss, torch.float32)

    def error(function):
        return (gradient(function, torch.bfloat16) - right).norm()

    # On a GPU, PyTorch 2.11's own loop sums the exponentials of bfloat16 logits that it has not rounded.
    ours = error(compiled(loss))
    assert ours < 3 * error(loss) or ours < 1.1 * error(torch.compile(loss))


def test_a_recomputed_maximum_is_found_again(device):
    def fn(a, b):
        return ((a @ b).tanh() * 3).amax(-1)

    arguments = [x.requires_grad_() for x in pair(device, n=320, dtype=torch.float32)]
    torch.testing.assert_close(step(compiled(fn), arguments), step(fn, arguments), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"epifuse.fast": True}, {"epifuse.max_sms": -1}, {"epifuse.force": "yes"}, {"epifuse.backend": "tpu"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(Exception, match=next(iter(options))):
        compiled(relu_of_product, **options)(*pair())


def test_the_cpp_wrapper_gets_no_ops():
    with mock.patch("epifuse.torch._backend.log") as log:
        assert inductor_options(None, FORCE | {"cpp_wrapper": True}) == {"cpp_wrapper": True}
    log.warning.assert_called_once()


def test_modes_are_inductors():
    assert inductor_options("reduce-overhead", None)["triton.cudagraphs"]
    assert inductor_options("max-autotune-no-cudagraphs", None)["max_autotune"]


def test_autocast(device):
    layer, x = torch.nn.Linear(32, 64, device=device), torch.randn(16, 32, device=device, requires_grad=True)

    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return F.gelu(layer(x))

    for got, want in zip(step(compiled(fn), [x], layer), step(fn, [x], layer), strict=True):
        torch.testing.assert_close(got, want, rtol=0.02, atol=0.05)


def test_inference_mode():
    arguments = pair()
    with torch.inference_mode():
        assert_as_good_as_eager([compiled(relu_of_product)(*arguments)], relu_of_product, arguments)


def test_the_log(caplog):
    with caplog.at_level(logging.INFO, "epifuse.torch"):
        compiled(relu_of_product)(*pair())
    assert "torch.relu(x0)" in caplog.text


def python(script, tmp_path, *arguments):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "EPIFUSE_CACHE_DIR": str(tmp_path / "epifuse")}
    command = [sys.executable, tmp_path / "script.py", *arguments]
    environment = os.environ | caches | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def last_line(process):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


CACHED = f"""
    import json, torch
    from torch._dynamo.utils import counters
    fn = torch.compile(lambda a, b: (a @ b).relu(), backend="epifuse", dynamic=True, options={FORCE | QUICK_CPP})
    a, b = torch.randn(20, 8), torch.randn(8, 12)
    torch.testing.assert_close(fn(a, b), (a @ b).relu())
    with torch.profiler.profile() as profile:
        fn(a, b)
    ops = [event.name for event in profile.events() if event.name.startswith("epifuse::")]
    print(json.dumps([counters["inductor"]["fxgraph_cache_hit"], ops]))
"""


def test_a_second_process_runs_the_cached_graph(tmp_path):
    assert last_line(python(CACHED, tmp_path)) == [0, ["epifuse::gemm_relu"]]
    assert last_line(python(CACHED, tmp_path)) == [1, ["epifuse::gemm_relu"]]


RANK = f"""
    import copy, json, sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16, bias=False)

        def forward(self, x):
            return self.down(nn.functional.gelu(self.up(x)))

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches, seeds = Mlp(), torch.randn(2, 8, 16), torch.randn(2, 8, 16)
    wanted = torch.autograd.grad(model(batches), list(model.parameters()), seeds)

    def ops_in_a_step(parallel, whole):
        parallel(batches[rank]).backward(seeds[rank])
        with torch.profiler.profile() as profile:
            parallel(batches[rank]).backward(seeds[rank])
        # Two steps of the mean over two ranks.
        torch.testing.assert_close([whole(p.grad) for p in parallel.parameters()], list(wanted))
        return sum(event.name.startswith("epifuse::") for event in profile.events())

    settings = dict(backend="epifuse", options={FORCE | QUICK_CPP})
    ddp = torch.compile(nn.parallel.DistributedDataParallel(copy.deepcopy(model)), **settings)
    sharded = torch.compile(fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))), **settings)
    print(json.dumps([ops_in_a_step(ddp, lambda grad: grad), ops_in_a_step(sharded, lambda grad: grad.full_tensor())]))
    dist.destroy_process_group()
"""


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    ranks = [python(RANK, tmp_path, str(rank), tmp_path / "store") for rank in range(2)]
    try:
        assert [last_line(rank) for rank in ranks] == [[5, 5], [5, 5]]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.gpu
def test_cuda_graphs_and_new_sizes():
    model = torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 512))
    model = model.to("cuda", torch.bfloat16)
    fast = torch.compile(model, backend="epifuse", mode="reduce-overhead", dynamic=True)
    assert any(decision.fused for decision in epifuse.torch.explain(model, normal(4096, 512).cuda()).decisions)
    for rows in (4096, 4096, 4096, 1000, 1000, 1000):
        x = normal(rows, 512).cuda().requires_grad_()
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_good_as_eager([y.clone() for y in step(fast, [x], model)], model, [x])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "close"), [("highest", True), ("high", False)])
def test_float32_precision_is_pytorchs(precision, close):
    a, b = pair("cuda", 256, 256, 256, torch.float32)
    torch.set_float32_matmul_precision(precision)
    try:
        error = (compiled(relu_of_product)(a, b) - relu_of_product(a.double(), b.double())).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error < 1e-5 if close else 1e-5 < error < 1e-2


@pytest.mark.gpu
def test_an_odd_vocabulary_is_not_padded():
    arguments = pair("cuda", 2048, 5001, 768)
    fn = torch.compile(workloads.softcap, backend="epifuse", options={"force_shape_pad": True})
    result, (code,) = run_and_get_code(fn, *arguments)
    assert_as_good_as_eager([result], workloads.softcap, arguments)
    assert "epifuse" in code
    assert "constant_pad_nd" not in code


@pytest.mark.gpu
def test_torchao_rowwise_fp8_linear_and_gelu_are_one_op():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU()).to("cuda", torch.bfloat16)
    x = normal(4096, 1024).cuda()
    with torch.no_grad():
        exact = F.gelu(F.linear(x.float(), model[0].weight.float(), model[0].bias.float()))
        recipe = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
        quantization.quantize_(model, recipe)
        (decision,) = epifuse.torch.explain(model, x).decisions
        assert decision.fused
        assert "F.gelu" in decision.program
        fast = torch.compile(model, backend="epifuse")
        assert race.fault(fast(x), model(x), exact) is None
        assert race.fused_ops(fast, [x]) == 1
