"""Runs the back end's pass without Inductor's code generation, which takes seconds a graph on the CPU."""

import contextlib
import copy
import logging
import warnings

import torch
from torch.utils._pytree import tree_leaves

from epifuse.torch._dry_run import DryRun
from epifuse.torch._nodes import VIEW_OPS

FORCE = {"epifuse.force": True}
M, N, K = 24, 320, 16  # N is too wide for a reduction to feed back
# Probing the CPU's vector instructions and precompiling headers take longer than all of the tests that generate code.
QUICK_CPP = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


def normal(*shape, dtype=torch.bfloat16, scale=1.0, grad=False):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_(grad)


@contextlib.contextmanager
def no_warnings():
    """The back end survives its own bugs, and only logs them."""
    handler = logging.Handler(logging.WARNING)
    records = []
    handler.emit = records.append
    logging.getLogger("epifuse.torch").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("epifuse.torch").removeHandler(handler)
    assert not records, "\n".join(map(logging.Formatter().format, records))


def pair(dtype=torch.bfloat16, grad=False, n=N):
    return normal(M, K, dtype=dtype, grad=grad), normal(K, n, dtype=dtype, scale=K**-0.5, grad=grad)


def whole_numbers(*shape, dtype=torch.bfloat16, most=3):
    """Their products have the same bits in any order of summation."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def with_product(values, rows=16):
    """A and B whose product has these finite values in each row, or this one value in each of N columns."""
    values = values.expand(N) if values.dim() == 0 else values
    return torch.ones(rows, 8, dtype=values.dtype), torch.cat([values[None], values.new_zeros(7, len(values))])


def attention_beside_an_mlp(device="cpu"):
    """A function and its arguments. As in FLUX's single block, attention's gradient is a slice of a product."""

    def fn(x, up, down):
        heads = x.unflatten(-1, (2, 64)).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return torch.cat([attended, (x @ up).tanh()], -1) @ down

    shapes = (2, 24, 128), (128, 64), (192, 32)
    return fn, [normal(*shape, scale=0.2).to(device).requires_grad_() for shape in shapes]


def step(fn, args, module=None):
    """The outputs, and then the gradients of whatever asks for one."""
    leaves = [x for x in [*args, *(module.parameters() if module else ())] if torch.is_tensor(x) and x.requires_grad]
    with torch.set_grad_enabled(bool(leaves)):
        outputs = tree_leaves(fn(*args))
    if not leaves:
        return outputs
    generator = torch.Generator().manual_seed(1)
    sources = [y for y in outputs if y.requires_grad]
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in sources]
    return [*outputs, *torch.autograd.grad(sources, leaves, seeds, allow_unused=True, materialize_grads=True)]


def widened(x):
    if not torch.is_tensor(x) or not x.is_floating_point():
        return x
    return x.detach().float().requires_grad_(x.requires_grad)


def assert_as_good_as_eager(results, fn, args):
    """Types, shapes and strides are eager's, and the error against float32 is about eager's or less."""
    module = fn if isinstance(fn, torch.nn.Module) else None
    wide = copy.deepcopy(fn).float() if module else fn
    eager, exact = step(fn, args, module), step(wide, list(map(widened, args)), module and wide)
    for index, (got, want, truth) in enumerate(zip(results, eager, exact, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), index
        steps = [(x, y) for x, y, size in zip(got.stride(), want.stride(), got.shape, strict=True) if size > 1]
        assert all(x == y for x, y in steps), (index, got.stride(), want.stride())
        if not want.is_floating_point():  # it may differ from eager's only where float32's does, and be that
            assert ((got == want) | (got == truth)).all(), index
            continue
        got, want, truth = (x.detach().double() for x in (got, want, truth))
        finite = want.isfinite()
        torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True, msg=str(index))
        if finite.any():
            allowed = 3 * (want - truth)[finite].abs().max() + 1e-5 * truth[finite].abs().max() + 1e-7
            assert (got - truth)[finite].abs().max() <= allowed, index


def plan(fn, *args, options=FORCE, dynamic=False, check=True):
    """Compiles, runs and checks `fn`, and gives the record of the decisions."""
    torch.compiler.reset()
    dry_run = DryRun(options=options)
    compiled = torch.compile(fn, backend=dry_run, fullgraph=True, dynamic=dynamic)
    with no_warnings():
        results = step(compiled, args, fn if isinstance(fn, torch.nn.Module) else None)
    if check:
        assert_as_good_as_eager(results, fn, args)
    dry_run.compiled, dry_run.results = compiled, results
    return dry_run


def assert_equals_eager(fn, *args, **settings):
    """Bit for bit. Gives the record of the decisions."""
    record = plan(fn, *args, check=False, **settings)
    for got, want in zip(record.results, step(fn, args), strict=True):
        assert got.dtype == want.dtype
        got, want = (x.double() if x.is_floating_point() else x for x in (got, want))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    return record


def programs(record):
    return "".join(dict.fromkeys(decision.program for decision in record.decisions if decision.fused))


def ops_of(graph):
    return graph.graph.find_nodes(op="call_function", target=torch.ops.epifuse.gemm.default)


def assert_whole(record, ops=1):
    """That many ops compute everything."""
    assert all(decision.fused for decision in record.decisions)
    assert [work_left(graph) for graph in record.graphs] == [[]] * len(record.graphs)
    assert sum(len(ops_of(graph)) for graph in record.graphs) == ops


def work_left(graph):
    """The ops of a planned graph that Inductor would have to compute."""
    free = {"gemm", "getitem", "sym_size", *VIEW_OPS}
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and torch.is_tensor(node.meta.get("val"))]
    return [name for node in nodes if (name := node.target.__name__.split(".")[0]) not in free]


@contextlib.contextmanager
def scaled_mm_on_cpu():
    """PyTorch 2.11's own CPU kernel has no row-wise scales. This one also takes the float32 of a reference run."""

    def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
        product = a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)
        return product.to(torch.float32 if a.dtype == torch.float32 else out_dtype or a.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("_scaled_mm", scaled_mm, "CPU")
        yield


def empty(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def plan_for_h100(fn, *args, grad=False):
    """The decisions at sizes that are too large to run here. Tensors from `torch.empty` take no memory."""
    torch.compiler.reset()
    dry_run = DryRun(arch="sm_90a")

    class Planned(BaseException):
        pass

    def backend(graph, inputs):
        dry_run(graph, inputs)
        raise Planned

    with no_warnings(), torch.set_grad_enabled(grad), contextlib.suppress(Planned):
        torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(*args)
    return dry_run
