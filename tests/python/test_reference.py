"""`reference` has the language's meaning, and a fused function has the gradients of `reference` in float64.

On a GPU, where each backward pass is compiled, 100 random programs are checked by

    pytest -n 16 tests/python/test_reference.py -k "gradients and cuda"
"""

from pathlib import Path

import pytest
import test_language as language
import torch

import epifuse
import reference
import run
from random_cases import random_program
from spec import Program

ACCEPTED = [x for x in run.load(Path(run.__file__).parent).values() if isinstance(x, Program) and not x.error]
SMALL = [case for case in ACCEPTED if torch.Size(case.call_list[0].a.shape).numel() < 50_000]
CASES = [*SMALL, *map(random_program, range(100))]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_gives_what_the_kernel_must(case):
    torch.manual_seed(0)
    call = case.call_list[0]
    a, b, inputs, _ = run.arguments(call, "cpu")
    fused = epifuse.fuse(case.source, **case.options)
    wanted = reference.evaluate(case.source, a, b, inputs, False)
    results = zip(run.as_list(fused.reference(a, b, **inputs)), run.as_list(fused(a, b, **inputs)), wanted, strict=True)
    for index, (got, kernels, want) in enumerate(results):
        run.compare(f"output {index}", got, kernels.dtype, *reference.bounds(want, kernels.dtype))


TABLES = [
    getattr(language, name) for name in ("ARITHMETIC", "ACTIVATIONS", "TYPES", "POSITIONS", "REDUCTIONS", "VIEWS")
]
# Spellings that PyTorch itself lacks.
EXTRA = """
sum(accum, axis=-1, keepdims=True); max(accum, 0.5); min(accum, -1).values; max(accum, [0]); maximum(0, accum)
permute(accum, indices=(1, 0)); reshape(accum, new_shape=(-1,)); relu(input=accum); relu(x + 1, True); identity(x)
multiply_add(x, 2, v); gelu(i32, "tanh"); alpha.float() + x; sigmoid(alpha) * x; x.to(int); x.to(bool); (x * 999).char()
(x * 999).to(float8_e4m3fn).float(); (odd * 1e30).long(); split(tensor=x, split_size_or_sections=4, dim=1)
accum.logsumexp(); accum.T.view(-1); x.clamp(v, 1); where(condition=mask, self=x, other=1); x.softmax(-1, float16)
"""


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("table", [*TABLES, EXTRA], ids=lambda table: table.split("(")[0].strip())
def test_each_function_has_one_meaning_as_text_as_reference_and_recorded(table):
    constants, parameters = {"M": language.M, "N": language.N}, ", ".join(["accum", *language.INPUTS])
    for expression in language.expressions(table):
        text = epifuse.fuse(f"M, N = {language.M}, {language.N}\ndef f({parameters}): return {expression}")
        recorded = epifuse.fuse(eval(f"lambda {parameters}: {expression}", constants))
        want = text(language.A, language.B, **language.INPUTS)
        for function in (text.reference, recorded):
            got = function(language.A, language.B, **language.INPUTS)
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6, equal_nan=True, msg=expression)


def test_float64_is_for_reference_alone():
    fused = epifuse.fuse(lambda x, w: torch.sin(x @ w).to(x.dtype))
    x, w = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.equal(fused.reference(x, w), torch.sin(x @ w))
    with pytest.raises(epifuse.OperandError, match="float64"):
        fused(x, w)


def is_trained(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize > 1


def trainable_programs(count):
    """Those with 16 or 32 bits in their operands, and no cast to fp8, which would round a gradient to two digits."""
    cases = map(random_program, range(10_000))
    return [next(x for x in cases if x.calls.a.dtype.itemsize > 1 and "float8" not in x.text) for _ in range(count)]


def gradients(function, arguments, weights=None):
    leaves = [x.requires_grad_() for x in arguments if is_trained(x)]
    outputs = run.as_list(function(*arguments))
    weights = weights or [torch.randn(y.shape).to(y) if y.requires_grad else None for y in outputs]
    pairs = [(y, dy.to(y)) for y, dy in zip(outputs, weights, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in leaves], weights
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, leaves, dys, materialize_grads=True), weights


@pytest.mark.parametrize("case", trainable_programs(100), ids=lambda case: case.name)
def test_gradients_are_those_of_float64(case, device, caplog):
    torch.manual_seed(0)
    a, b, inputs, _ = run.arguments(case.calls, device)
    fused = epifuse.fuse(case.source, **case.options)
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in (a, b, *inputs.values())]
    got, weights = gradients(fused, arguments)
    wide = [x.detach().double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in arguments]
    wide = [
        x.to(given.dtype) if x is not given and not is_trained(given) else x
        for x, given in zip(wide, arguments, strict=True)
    ]
    wanted, _ = gradients(fused.reference, wide, weights)
    # A gradient is rounded a few times, to the coarsest type that it passes through.
    types = [x.dtype for x in (*arguments, *weights) if is_trained(x)]
    types += [dtype for dtype in (torch.float16, torch.bfloat16) if str(dtype) in case.text]
    tolerance = max(1e-4, *(4 * torch.finfo(dtype).eps for dtype in types))
    scale = max(want.norm() for want in wanted)
    for index, (ours, want) in enumerate(zip(got, wanted, strict=True)):
        assert (ours.double() - want).norm() <= tolerance * (want.norm() + 1e-3 * scale), f"gradient {index}"
    assert "unfused" not in caplog.text
