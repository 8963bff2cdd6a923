"""The language's functions that choose elements: argmax, gather, indexing by tensors, cross-entropy and dropout."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import epifuse
import twin
from epifuse._pytorch.dropout import dropout_mask

M, N = 37, 300


def operands(device):
    """Small whole numbers, so that the product is exact and full of ties."""
    a, b = (torch.randint(-2, 3, shape).bfloat16() for shape in ((M, 16), (16, N)))
    odd = torch.zeros(M, N)
    odd[1, 7] = odd[1, 250] = odd[5, 7] = math.nan
    odd[2], odd[3, 100:102], odd[4] = -math.inf, math.inf, 2.0**27
    labels = torch.randint(N, (M,)).masked_fill(torch.arange(M) % 5 == 0, -100)
    given = {"a": a, "b": b, "odd": odd, "labels": labels, "rows": torch.randint(M, (9,)), "weight": torch.rand(N)}
    return {name: x.to(device) for name, x in given.items()}


@pytest.fixture(params=["cpu", "twin", "twin-portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request):
    """Takes expressions, with semicolons or lines between them, and a tolerance."""
    if not request.param.startswith("twin"):
        return functools.partial(compare, request.param, "auto")
    backend = "hopper" if request.param == "twin" else "portable"
    return functools.partial(request.getfixturevalue("on_twin"), compare, "cpu", backend)


def compare(device, backend, listed, tolerance=0):
    torch.manual_seed(0)
    expressions = [x.strip() for x in listed.replace("\n", ";").split(";")]
    given = operands(device)
    text = f"def f({', '.join(given)}):\n    y = a @ b\n    return {', '.join(expressions)},"
    fused = epifuse.fuse(text, out_dtype=torch.float32, backend=backend)
    names = {**given, "y": given["a"].float() @ given["b"].float(), "torch": torch, "F": F}
    names["dropout_mask"] = functools.partial(dropout_mask, device=device)
    wanted = [eval(expression, names) for expression in expressions]
    for results in (fused(**given), fused.reference(**given)):
        for expression, got, want in zip(expressions, results, wanted, strict=True):
            torch.testing.assert_close(
                got, want, equal_nan=True, msg=lambda m, e=expression: f"{e}: {m}", rtol=tolerance, atol=tolerance
            )


def test_indices_of_extrema_are_the_first_of_equals_and_the_first_nan(check):
    expressions = """(y + odd).argmax(-1); (y + odd).argmin(1, keepdim=True); torch.argmax(y + odd, 0); y.argmax()
    (y * 0).argmax(1); (y + odd).max(1).indices; (y + odd).min(0)[1]; (y + odd).max(dim=-1).values; y.int().argmin(1)
    y.unflatten(1, (-1, 20)).argmax(-1); y.unflatten(1, (-1, 4)).argmin(-1); y.long()[:, :50].argmax(1)
    odd.argmax(1)"""
    check(expressions)


def test_gathers_and_several_indices(check):
    expressions = """(y + odd).gather(1, labels.clamp(min=0)[:, None]); torch.gather(y, 0, rows[None, :])
    y.gather(1, rows.reshape(3, 3)); y + odd.gather(1, labels.abs()[:, None])
    y[torch.arange(37, device=a.device), labels]
    y.unflatten(1, (6, 50))[rows, :, rows]; y.unflatten(1, (50, 6))[rows[:, None], rows]; y[:, 2:][rows, 3]"""
    check(expressions)


def test_an_index_with_no_dims_is_an_integer(check):
    check("y.unflatten(1, (6, 50))[rows[0], :, rows]; y + odd.unflatten(0, (37, 1))[rows[1] - 37, :, labels[:1]]")


def test_cross_entropy(check):
    expressions = """F.cross_entropy(y, labels); F.cross_entropy(y + odd, labels.abs(), reduction="none")
    F.cross_entropy(y, labels, weight, label_smoothing=0.2); F.cross_entropy(y, labels, weight, reduce=False)
    F.cross_entropy(y, labels.clamp(min=3), ignore_index=3, reduction="sum", label_smoothing=0.1)
    F.cross_entropy(y, weight.expand(37, 300) / 150, weight, label_smoothing=0.1); F.cross_entropy(y, labels * 0 - 100)
    F.cross_entropy(y.unflatten(1, (100, 3)), (labels % 100)[:, None].expand(37, 3), reduction="none")"""
    check(expressions, 2e-5)


def test_a_dropouts_mask_is_the_same_in_tiles_and_in_sweeps(check):
    expressions = """y * dropout_mask([37, 300], 0.3, rows[0]); dropout_mask([37, 300], 0.3, rows[0])
    y.unflatten(1, (-1, 20)) * dropout_mask([37, 15, 20], 0.5, -rows[1]); dropout_mask([5, 3], 0.5, 7)"""
    check(expressions)


def call_twice(backend):
    fused = epifuse.fuse("def f(accum, shift, _only_if): return accum + shift, accum.sum(1) + shift", backend=backend)
    a, b = torch.ones(M, 16).bfloat16(), torch.ones(16, 304).bfloat16()
    out = fused(a, b, 1, torch.tensor(True))
    fused(a, b, 2, torch.tensor(False), out=out)
    return [x.unique().tolist() for x in out]


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_flag_on_the_device_skips_every_kernel_of_a_call(on_twin, backend):
    assert on_twin(call_twice, backend) == [[17], [16 * 304 + 1]]


def call_with_a_bad_label():
    epifuse.fuse("def f(a, b, odd, labels, rows, weight): return cross_entropy(a @ b, labels + 1)")(**operands("cpu"))


def test_a_bad_label_stops_a_kernel():
    with twin.process() as call, pytest.raises(epifuse.DeviceError, match="trap"):
        call(call_with_a_bad_label)


def test_gradients_of_a_loss_and_of_a_maximum(device):
    def loss(a, b, labels):
        y = a @ b
        return F.cross_entropy(y, labels, label_smoothing=0.1) + y.max(0).values.mean()

    a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in ((M, 16), (16, N)))
    labels = operands(device)["labels"]
    got, want = (torch.autograd.grad(f(a, b, labels), (a, b)) for f in (epifuse.fuse(loss), loss))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "result", ["F.cross_entropy(accum, labels)", "accum.argmax(1)", "accum.gather(1, labels[:, None])"]
)
def test_the_logits_are_not_stored(result):
    a, b = torch.empty(512, 64, dtype=torch.bfloat16), torch.empty(64, 4096, dtype=torch.bfloat16)
    program = epifuse.fuse(f"def f(accum, labels): return {result}")._program
    assert program.estimate((a, b, torch.zeros(512, dtype=torch.int64)), {}, "sm_90a").temporary_bytes < 512 * 4096 // 8


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("F.cross_entropy(y, labels + 300)", "out of bounds"),
        ("F.cross_entropy(y, labels, ignore_index=-1)", "index -100 is out of bounds"),
        ("y.gather(1, labels[:, None])", "index -100 is out of bounds"),
        ("y.gather(0, rows[None].expand(2, 9) + 37)", "out of bounds"),
        ("y[rows * 0, rows * 0 + 300]", "index 300 is out of bounds"),
        ("y.gather(1, labels)", "needs indices that fit"),
        ("y.gather(1, odd)", "must be int64 or int32"),
        ("F.cross_entropy(y, rows)", "needs labels of the shape"),
        ("F.cross_entropy(y, labels, weight[1:])", "one weight for each class"),
        ("F.cross_entropy(y, labels, label_smoothing=2)", "between 0 and 1"),
        ("y[:, :0].argmax(1)", "has no value"),
    ],
)
def test_errors(result, words):
    given = operands("cpu")
    with pytest.raises(epifuse.Error, match=words):
        epifuse.fuse(f"def f({', '.join(given)}):\n    y = a @ b\n    return {result}")(**given)
