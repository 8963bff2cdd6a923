"""A fused function under autograd, PyTorch's tracers and transforms, and distributed training."""

import copy
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import epifuse
from commands import run
from epifuse._pytorch import gradients

SCALE = 2.0
FUSED = torch.ops.epifuse.fused.default


def swiglu(x, w, bias, scale=1.0):
    gate, up = (x @ w.T + bias).chunk(2, -1)
    h = F.silu(gate) * up * scale * SCALE
    return h, h.square().sum(-1)


TEXT = """
def swiglu(accum, bias, scale=1.0):
    gate, up = (accum + bias).chunk(2, -1)
    h = silu(gate) * up * scale * 2
    return h, h.square().sum(-1)
"""
OF_ACCUM = epifuse.fuse(TEXT)


@pytest.fixture(params=["function", "text"])
def fused(request):
    return epifuse.fuse(swiglu) if request.param == "function" else lambda x, w, *rest: OF_ACCUM(x, w.T, *rest)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(device="cpu", rows=6, grad=True, dtype=torch.float32):
    shapes = [(rows, 8), (16, 8), (16,)]
    return [(torch.randn(shape, device=device, dtype=dtype) / 2).requires_grad_(grad) for shape in shapes]


def step(function, *arguments, leaves=None):
    outputs = function(*arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = leaves or [x for x in arguments if isinstance(x, torch.Tensor)]
    return outputs, torch.autograd.grad(sum(y.float().sin().sum() for y in outputs), leaves)


def close(got, want):
    assert_close(got, want, rtol=1e-3, atol=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(8, 16), nn.Linear(16, 8), nn.GELU()

    def hidden(self, x):
        return self.act(self.up(x)) * (0.5 if self.training else 1.0)

    def output(self, h, x):
        return x + self.down(h)

    def forward(self, x):
        return self.output(self.hidden(x), x)


class FusedBlock(Block):
    hidden, output = epifuse.fuse(Block.hidden), epifuse.fuse(Block.output)


class FusedForward(nn.Linear):
    @epifuse.fuse
    def forward(self, x):
        return F.relu(F.linear(x, self.weight, self.bias))


def twins(device="cpu"):
    plain, ours = Block().to(device), FusedBlock().to(device)
    ours.load_state_dict(plain.state_dict())
    return plain, ours


def train(model, x, parameters=None):
    return step(model, x, leaves=[x, *(parameters or model).parameters()])


# Autograd


def test_gradients(fused, device):
    arguments = operands(device)
    close(step(fused, *arguments, 0.5), step(swiglu, *arguments, 0.5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, bias: x @ w.T + 2 * (x[:, :4] @ w[:, 4:].T) + bias,
        lambda x, w, bias: F.silu(x @ w[:8].T) * F.linear(x.tanh(), w[8:], bias[8:]),
        lambda x, w, bias: torch.addmm(bias, x[torch.arange(3, device=x.device) // 2], w.T, alpha=2).tanh(),
    ],
    ids=["sum", "gate", "gathered"],
)
def test_gradients_of_several_products_and_computed_operands(function):
    arguments = operands()
    close(step(epifuse.fuse(function), *arguments), step(function, *arguments))


def test_tensor_passed_twice_and_output_left_unused(fused):
    x = torch.randn(16, 16, requires_grad=True)
    close(*(torch.autograd.grad(f(x, x, x[0])[0].sum(), x) for f in (fused, swiglu)))


def test_second_derivatives(fused):
    def penalty(function):
        def run(*arguments):
            (gradient,) = torch.autograd.grad(function(*arguments)[1].sum(), arguments[0], create_graph=True)
            return gradient * 1e-3

        return run

    arguments = operands()
    close(step(penalty(fused), *arguments), step(penalty(swiglu), *arguments))


def test_tangents(fused):
    x, w, bias = operands(grad=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        close(*(forward_ad.unpack_dual(f(dual, w, bias)[0]).tangent for f in (fused, swiglu)))


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append((x.dtype, *x.shape)) or x, lambda x: x):
        function(*arguments)
    return sorted(saved, key=str)


def test_it_saves_only_what_the_backward_pass_reads():
    x, w, bias = operands(dtype=torch.bfloat16)
    residual, narrow = torch.randn(6, 16).bfloat16(), torch.bfloat16
    linear = epifuse.fuse(lambda x, w, bias, residual: residual + 2 * (x @ w.T + bias))
    assert saved_by(linear, x, w, bias, residual) == [(narrow, 16, 8), (narrow, 6, 8)]
    assert (narrow, 6, 16) in saved_by(epifuse.fuse(lambda x, w: F.gelu(x @ w.T)), x, w)
    assert (torch.float32, 6, 16) in saved_by(epifuse.fuse(lambda x, w: F.relu(x @ w.T - 1)), x, w)


@pytest.mark.parametrize(
    ("logits", "saved"),
    [
        ("F.linear(x.float(), w.float())", torch.float32),
        ("x.half() @ w.half().T", torch.float32),
        ("torch.mm(x, w.T, out_dtype=torch.float32)", torch.float32),
        ("(x * torch.ones(8)) @ (w * torch.ones(8)).T", torch.float32),
        ("x.float().sin().bfloat16() @ w.T", torch.bfloat16),
        ("x.float().sin().type_as(x) @ w.T", torch.bfloat16),
    ],
)
def test_a_product_is_saved_as_bfloat16_only_if_that_is_its_type(logits, saved):
    fused = epifuse.fuse(f"def f(x, w): return ({logits}).logsumexp(-1)")
    assert (saved, 6, 16) in saved_by(fused, *operands(dtype=torch.bfloat16)[:2])


def test_a_small_alpha_does_not_flush_float16s_gradient(device):
    def scaled(bias, x, w):
        return torch.addmm(bias * 2, x, w, alpha=2**-14)

    x, w = (torch.full((8, 8), value, dtype=torch.float16, device=device) for value in (1024, 1))
    y = epifuse.fuse(scaled)(x * 0, x, w.requires_grad_())
    assert torch.autograd.grad(y, w, torch.full_like(y, 2**-12))[0].unique().tolist() == [2**-13]


@pytest.mark.parametrize(
    "operand",
    ["F.rms_norm(x, (2,), gain, 0.0)", "F.layer_norm(x, (2,), gain, None, 0.0)", "x.masked_fill(x > 0, gain[0])"],
)
def test_a_float32_argument_that_does_not_promote_leaves_the_operand_rounded(operand):
    fused = epifuse.fuse(f"def f(x, gain, w): return {operand} @ w", out_dtype=torch.float32)
    given = torch.tensor([[1.0, -1]]).bfloat16(), torch.tensor([257.0, 256]), torch.tensor([[1.0], [0]]).bfloat16()
    assert fused(*given).item() == fused.reference(*given).item() == 256


@pytest.mark.parametrize(
    "moved", ["torch.cat([x, x])", "torch.cat([x, i[None]])", "x.index_select(0, i)", "F.dropout(x, 0.5, False)", "+x"]
)
def test_both_passes_see_one_dtype_of_what_is_only_moved(moved):
    fused = epifuse.fuse(f"def f(x, w, i): return x @ w * torch.finfo(({moved}).dtype).eps")
    x, w = (torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    y = fused(x, w, torch.tensor([0]))
    assert torch.autograd.grad(y, w)[0] == y


def test_an_input_that_no_gradient_reaches_gets_none(device, monkeypatch):
    x, w, bias = operands(device)
    for compiled_on in ((), (device,)):
        monkeypatch.setattr(gradients, "COMPILED_ON", compiled_on)
        y, _ = epifuse.fuse(lambda x, w, bias: ((y := x @ w.detach().T), y + bias))(x, w, bias)
        found = torch.autograd.grad(y.sum(), (x, w, bias), allow_unused=True)
        assert [gradient is None for gradient in found] == [False, True, True]


def test_a_row_that_is_picked_often_has_its_gradients_added_in_float32(device):
    x, w, table = operands(device, rows=2048, dtype=torch.bfloat16)
    y = epifuse.fuse(lambda x, w, table, ids: x @ w.T + table[ids])(x, w, table, x.new_zeros(2048, 1).long())
    assert torch.autograd.grad(y.sum(), table)[0][0] == 2048 * 16


def test_a_gradient_through_an_fp8_operand_is_refused_and_not_flushed():
    def quantised(x, w, bias):
        scale = torch.full((), 1e-3)
        return torch._scaled_mm(*((t / scale).to(torch.float8_e4m3fn) for t in (x, w.T)), scale, scale, bias)

    fused, (x, w, bias) = epifuse.fuse(quantised), operands()
    with pytest.raises(epifuse.Error, match="no gradient passes through a product's torch.float8_e4m3fn operand"):
        fused(x, w, bias).sum().backward()
    assert torch.autograd.grad(fused(x.detach(), w.detach(), bias).sum(), bias)[0].unique() == 6


def test_program_with_no_room_for_a_saved_product_trains():
    def many(x, w, bias):
        y = (x @ w.T + bias).tanh()
        return tuple(y * index for index in range(16))

    arguments = operands()
    close(step(epifuse.fuse(many), *arguments), step(many, *arguments))


def test_residual_in_place_trains():
    add = epifuse.fuse(lambda x, w, residual: residual + x @ w.T)

    def in_place(x, w, bias):
        stream = bias.expand(6, 16) * 2
        return add(x, w, stream, out=(stream,))

    arguments = operands()
    close(step(in_place, *arguments), step(lambda x, w, bias: 2 * bias + x @ w.T, *arguments))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    (plain, ours), x = twins(), torch.randn(6, 8, requires_grad=True)
    checkpoint(ours, x, use_reentrant=reentrant).sin().sum().backward()
    close([x.grad, *(p.grad for p in ours.parameters())], list(train(plain, x)[1]))


def test_compiled_backward_pass_does_not_multiply_again(device, monkeypatch, caplog):
    monkeypatch.setattr(gradients, "COMPILED_ON", {device})
    gradients._compiled.cache_clear()
    fused, arguments = epifuse.fuse(swiglu), operands(device)
    close(step(fused, *arguments), step(swiglu, *arguments))
    outputs = fused(*arguments)
    loss = sum(y.sin().sum() for y in outputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    names = [event.name for event in profile.events()]
    assert sum(name in ("aten::mm", "aten::addmm") or name.startswith("epifuse::") for name in names) == 2
    assert not any(name.startswith("aten::silu") for name in names)
    assert "unfused" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_backward_pass_rounds_where_the_kernel_did(dtype):
    @epifuse.fuse
    def gated(x, w):
        y = x @ w
        return torch.where(y.to(dtype).float() > 1, y, 0) + torch.relu((-y).to(dtype) + 1)

    x, w = torch.tensor([[1.0001], [1.5], [0.9999], [0.5]], requires_grad=True), torch.ones(1, 1)
    torch.compile(lambda x, w: gated(x, w), fullgraph=True)(x, w).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0, -1]


@pytest.mark.parametrize("loss", [lambda y, q: ((y - q) ** 2).sum(), lambda y, q: ((-q + y) ** 2).sum(), F.mse_loss])
def test_compiled_backward_pass_keeps_a_rounding_error(loss):
    @epifuse.fuse
    def commitment(x, w):
        y = x @ w
        return loss(y, y.bfloat16().float().detach())

    x, w = torch.tensor([[1 + 2**-10]], requires_grad=True), torch.ones(1, 1)
    torch.compile(lambda x, w: commitment(x, w), fullgraph=True)(x, w).backward()
    assert x.grad.item() == 2**-9


def test_a_backward_pass_that_pytorch_cached_does_not_outlast_an_upgrade(monkeypatch):
    fused, derive = epifuse.fuse("def f(x, w): return 3 * (x @ w)"), gradients.backward

    def gradient():
        torch.compiler.reset()
        x = torch.ones(1, 1, requires_grad=True)
        torch.compile(lambda x, w: fused(x, w), fullgraph=True)(x, torch.ones(1, 1)).sum().backward()
        return x.grad.item()

    assert gradient() == 3
    monkeypatch.setattr(gradients, "backward", lambda *call: [-each for each in derive(*call)])
    monkeypatch.setattr("epifuse._pytorch.call.source_digest", lambda: "a later one")
    assert gradient() == -3


# Transforms and modes


def test_vmap_grad_and_jvp(fused):
    x, w, bias = operands(grad=False)
    batch = torch.randn(3, 6, 8)
    for transformed in (
        lambda f: torch.vmap(f, (0, None, None))(batch, w, bias),
        lambda f: torch.vmap(torch.func.grad(lambda w, x: f(x, w, bias)[1].sum()), (None, 0))(w, batch),
        lambda f: torch.func.jvp(lambda x: f(x, w, bias), (x,), (batch[0],)),
        lambda f: torch.func.functionalize(f)(x, w, bias),
    ):
        close(transformed(fused), transformed(swiglu))


def test_autocast_has_pytorchs_types(device):
    (plain, ours), x = twins(device), torch.randn(6, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        assert ours.hidden(x).dtype == ours.hidden.reference(x).dtype == torch.bfloat16
        assert OF_ACCUM(x, plain.up.weight.T, plain.up.bias)[0].dtype == torch.bfloat16
        assert epifuse.fuse(lambda x, w: (y := x @ w.T).view(*y.shape, 1))(x.bfloat16(), plain.up.weight).ndim == 3
        assert epifuse.fuse("def f(x, w): return (x @ w.T).to(x.dtype)")(x, x.detach()).dtype == torch.float32
        scaled = epifuse.fuse(lambda x, w, scale: x @ w.T * scale)
        assert [scaled(x, x, s).dtype for s in (x[0, 0], x[0, :1])] == [torch.bfloat16, torch.float32]
        assert_close(train(ours, x), train(plain, x), rtol=0.03, atol=0.03)  # the residual stays float32


def test_fake_and_meta_tensors(fused):
    want = [(y.shape, y.dtype) for y in fused(*operands(dtype=torch.bfloat16))]
    outputs, found = step(fused, *operands("meta", dtype=torch.bfloat16))
    assert [(y.shape, y.dtype) for y in outputs] == want
    assert found[1].shape == (16, 8)
    with FakeTensorMode():
        assert [(y.shape, y.dtype) for y in fused(*operands(dtype=torch.bfloat16))] == want


def test_opcheck(device):
    class Checked(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.arguments = args
            return function(*args)

    arguments = operands(device, grad=False)
    with Checked() as seen:
        epifuse.fuse(lambda x, w, bias, n: torch.tanh(x @ w.T * n + bias))(*arguments, 3)
    spec, _, *rest = seen.arguments
    torch.library.opcheck(FUSED, (spec, [x.requires_grad_() for x in arguments], *rest))


# Tracers


@pytest.mark.parametrize("how", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
def test_make_fx(fused, how):
    graph = make_fx(lambda x, w, bias: fused(x, w, bias), **how)(*operands(grad=False))
    assert FUSED in [node.target for node in graph.graph.nodes]
    arguments = operands(rows=9 if "tracing_mode" in how else 6)
    close(step(graph, *arguments), step(swiglu, *arguments))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error:Converting a tensor")
def test_jit_trace():
    plain, ours = twins()
    x = torch.randn(9, 8)
    close(torch.jit.trace(ours, torch.randn(6, 8))(x), plain(x))


def test_out_under_a_tracer_keeps_its_digits():
    def function(a, b, out):
        return epifuse.fuse("def f(accum): return accum")(a, b, out=(out,))

    a, b = torch.tensor([[256.0, 1]]).bfloat16(), torch.ones(2, 1).bfloat16()
    make_fx(function)(a * 0, b, torch.empty(1, 1))(a, b, out := torch.empty(1, 1))
    assert out.item() == 257


@pytest.mark.parametrize(("fused", "backend"), [("function", "aot_eager"), ("text", "eager")], indirect=["fused"])
def test_compile_whole(fused, backend):
    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    for rows, scale in ((6, 1.0), (9, 0.5)):
        arguments = operands(rows=rows)
        close(step(compiled, *arguments, scale), step(swiglu, *arguments, scale))


@pytest.mark.parametrize("backend", ["inductor", "epifuse"])
def test_compile_a_model(backend, device):
    (plain, ours), x = twins(device), torch.randn(6, 8, device=device, requires_grad=True)
    close(train(torch.compile(ours, backend=backend, fullgraph=True), x, ours), train(plain, x))


@pytest.mark.parametrize("imports", ["epifuse, torch", "torch, epifuse"])
def test_modules_may_be_imported_while_dynamo_traces(imports):
    """As a finaliser or another thread may."""
    code = f"""import gc, sys, {imports}
layer, x = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Dropout(0.5)), torch.ones(8, 2)
torch.nn.init.ones_(layer[0].weight)
fused, text = epifuse.fuse(layer), epifuse.fuse("def f(accum): return dropout(accum, 0.5)")
compiled = torch.compile(lambda x: fused(x) + text.reference(x, x[:2]), backend="eager", fullgraph=True)
gc.callbacks.append(lambda *_: sys.modules.setdefault(f"module_{{len(sys.modules)}}", gc))
assert set(compiled(x).flatten().tolist()) <= {{0, 4, 8}}"""
    run(sys.executable, "-c", code)


def test_compiled_code_follows_what_the_function_reads(monkeypatch):
    graphs, (plain, ours), x = [], twins(), torch.randn(6, 8)
    fused, layer, arguments = epifuse.fuse(swiglu), FusedForward(8, 16), operands(grad=False)

    def model(x):
        return ours(x), fused(x, *arguments[1:]), fused.reference(x, *arguments[1:]), layer(x)

    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for change in (lambda: None, ours.eval, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)):
        change()
        for x in (torch.randn(6, 8), torch.randn(7, 8)):
            want = swiglu(x, *arguments[1:])
            close(
                compiled(x), (plain.train(ours.training)(x), want, want, F.linear(x, layer.weight, layer.bias).relu())
            )
    assert len(graphs) == 3


def test_compiled_code_follows_a_branch_on_a_size():
    function = lambda x, w, act: {"y": act(x @ w.T) * (2 if x.shape[0] > 6 else 3)}  # noqa: E731
    fused = epifuse.fuse(function)
    compiled = torch.compile(
        lambda x, w: fused(x, w, lambda y: y.relu()), backend="eager", fullgraph=True, dynamic=True
    )
    for rows in (6, 9, 5):
        x, w, _ = operands(rows=rows)
        close(compiled(x, w), function(x, w, torch.relu))


def test_compile_takes_methods_and_containers_as_arguments():
    (plain, _), x = twins(), torch.randn(6, 8)
    fused = epifuse.fuse(lambda x, method, extra: method(x) * extra["scales"][1])
    compiled = torch.compile(
        lambda x: fused(x, plain.hidden, {"scales": [1, x[:, :1]]}), backend="eager", fullgraph=True
    )
    close(compiled(x), plain.hidden(x) * x[:, :1])


def test_compile_gives_the_functions_own_error():
    fused, (x, w, _) = epifuse.fuse(lambda x, w: (x @ w.T).topk(2)), operands()
    with pytest.raises(epifuse.ProgramError, match="'topk' is PyTorch's"):
        torch.compile(fused, backend="eager")(x, w)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="'topk' is PyTorch's"):
        torch.compile(fused, backend="eager", fullgraph=True)(x, w)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [FusedBlock, lambda: FusedForward(8, 16)], ids=["block", "forward"])
def test_export(make, strict):
    model, x = make(), torch.randn(9, 8)
    exported = torch.export.export(
        model, (torch.randn(6, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict
    )
    assert FUSED in [node.target for node in exported.run_decompositions().graph.nodes]
    close(exported.module()(x), model(x))


def test_exported_model_loads_in_a_new_process(tmp_path):
    model, x = FusedBlock(), torch.randn(6, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "data.pt")
    code = """import torch, epifuse
x, y = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y)"""
    run(sys.executable, "-c", code, cwd=tmp_path)


def test_copies_of_a_model_use_their_own_weights():
    model, x = FusedBlock(), torch.randn(6, 8)
    model.bound = epifuse.fuse(model.up.forward)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        nn.init.zeros_(twin.up.weight)
        close(twin.bound(x), twin.up.bias.expand(6, 16))
        close(twin(x), Block.output(twin, Block.hidden(twin, x), x))


# Distributed training


def train_in_parallel(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda x: fully_shard(x, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True),
    ):
        torch.manual_seed(0)
        (plain, ours), batch = twins(), torch.randn(2, 6, 8)
        for model, x in ((plain, batch), (wrap(ours), batch[rank])):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        close(
            [p.full_tensor() if hasattr(p, "full_tensor") else p for p in ours.parameters()], list(plain.parameters())
        )
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(train_in_parallel, (tmp_path,), nprocs=2)
