"""Tensors of PyTorch, NumPy, CuPy and other producers of DLPack."""

import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import epifuse
from epifuse import _adapters, _core

A = np.arange(12, dtype=np.float32).reshape(3, 4) % 5 - 2
B = np.arange(20, dtype=np.float32).reshape(4, 5) % 3 - 1
X = np.arange(15, dtype=np.float32).reshape(3, 5)
WANT = A @ B + X
add = epifuse.fuse("def add(accum, x): return accum + x")


def tensors(device="cpu"):
    return [torch.tensor(array, device=device) for array in (A, B, X)]


class Producer:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Framework(Producer):
    @classmethod
    def from_dlpack(cls, other):
        return cls(torch.from_dlpack(other))


def test_torch_without_the_exchange_api():
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    assert add(*(x.as_subclass(Older) for x in tensors())).tolist() == WANT.tolist()


def test_torch_gradient_is_refused_only_where_it_would_be_lost():
    a, b, x = tensors()
    weight = torch.nn.Parameter(b)
    with pytest.raises(epifuse.OperandError, match="^b requires grad"):
        add(A, weight, x)
    assert add(a, weight, X).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert add(A, weight, x).tolist() == WANT.tolist()


def test_torch_autograd_notices_a_write_in_place():
    a, b, x = tensors()
    loss = (x * torch.ones((), requires_grad=True)).sum()
    add(a, b, x, out=(x,))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_inference_tensors_are_written_only_in_inference_mode():
    with torch.inference_mode():
        a, b, x = tensors()
        assert add(a, b, x, out=(x,)).tolist() == WANT.tolist()
    with pytest.raises(epifuse.OperandError, match="inference"):
        add(a, b, x, out=(x,))


def test_torch_negative_bit():
    a, b, x = tensors()
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    assert add(a, b, negated).tolist() == WANT.tolist()
    with pytest.raises(epifuse.OperandError, match="negated"):
        add(a, b, x, out=(negated,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to(torch.complex64).conj(), "complex64"),
        (lambda x: x.to(torch.float8_e4m3fnuz), "float8_e4m3fnuz"),
        (lambda x: x.to("meta"), "is on meta"),
        (lambda x: TwoTensor(x, x), "no data"),
    ],
)
def test_torch_unreadable_tensor_is_named(change, message):
    a, b, x = tensors()
    with pytest.raises(epifuse.OperandError, match=f"^x .*{message}"):
        add(a, b, change(x))


@pytest.mark.parametrize("first_row", [0, 1])
@pytest.mark.parametrize("missing", [80, 24])
def test_torch_view_of_a_shrunk_storage_is_refused(first_row, missing, device):
    a, b, x = tensors(device)
    view = torch.ones(4, 5, device=device)[first_row : first_row + 3]
    add(a, b, view)
    view.untyped_storage().resize_(80 - missing)
    with pytest.raises(epifuse.OperandError, match="^x .*(shrunk|no data)"):
        add(a, b, view)
    with pytest.raises(epifuse.OperandError, match=r"^out\[0\] .*(shrunk|no data)"):
        add(a, b, x, out=(view,))


def test_torch_default_device_does_not_move_results():
    operands = tensors()
    with torch.device("meta"):
        assert add(*operands).tolist() == WANT.tolist()


def test_torch_out_of_memory_is_both_kinds_of_error(monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("epifuse._adapters.torch._empty_on_host", exhausted)
    with pytest.raises(epifuse.DeviceError, match=r"no room for float32\[3, 5\]") as caught:
        add(*tensors())
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), torch.OutOfMemoryError)
    monkeypatch.undo()
    assert add(*tensors()).tolist() == WANT.tolist()


def test_outputs_from_layouts_alone():
    half = _core.DTYPES.index("float16")
    a, b = _core.Tensor(0, half, (7, 8), (8, 1), 0), torch.empty(8, 16, dtype=torch.float16, device="meta")
    program = epifuse.fuse("def f(accum):\n    y = accum * 2\n    return y, y.sum(0)")._program
    assert program.outputs((a, b), {}) == [("y", "float16", (7, 16)), ("out1", "float32", (16,))]


def test_an_adapter_can_be_plugged_in():
    class Boxed(Producer):
        pass

    class BoxAdapter(type(_adapters.load("numpy"))):
        def read(self, value, name):
            return super().read(-value.array, name)

    assert add(A, B, Boxed(X)).tolist() == WANT.tolist()
    _adapters.register(Boxed, BoxAdapter())
    assert add(A, B, Boxed(-X)).tolist() == WANT.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8])
def test_numpy_types(dtype):
    result = add(A.astype(dtype), B.astype(dtype), X)
    assert type(result) is np.ndarray
    assert result.dtype == (dtype if np.dtype(dtype).itemsize > 1 else ml_dtypes.bfloat16)
    assert result.tolist() == WANT.tolist()


def test_numpy_layouts():
    records = np.zeros(X.shape, dtype=[("flag", "u1"), ("x", "f4")])
    records["x"] = X
    for x in (X[::-1].copy()[::-1], np.asfortranarray(X), X.astype(">f4"), records["x"]):
        assert add(A, B, x).tolist() == WANT.tolist()
    assert add(A, B, np.broadcast_to(X[0], X.shape)).tolist() == (A @ B + X[0]).tolist()


def test_numpy_out():
    wide = np.zeros((3, 10), np.float16)
    add(A, B, X, out=(wide[:, ::-2],))
    assert wide[:, ::-2].tolist() == WANT.tolist()
    assert not wide[:, ::2].any()


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
def test_read_only_out_is_refused(wrap):
    frozen = X.copy()
    frozen.flags.writeable = False
    assert add(A, B, wrap(frozen)).tolist() == WANT.tolist()
    with pytest.raises(epifuse.OperandError, match=r"out\[0\] is read-only"):
        add(A, B, X, out=(wrap(frozen),))
    assert frozen.tolist() == X.tolist()


def test_unversioned_capsule_is_never_written():
    target = X.copy()
    with pytest.raises(epifuse.OperandError, match=r"out\[0\] may be read-only"):
        add(A, B, X, out=(OldProducer(target),))
    assert target.tolist() == X.tolist()


def test_jax_tracer_is_refused_in_one_sentence():
    tracer = type("DynamicJaxprTracer", (type("Tracer", (Producer,), {"__module__": "jax._src.core"}),), {})
    with pytest.raises(epifuse.OperandError, match="^a fused function cannot run under jax.jit"):
        add(tracer(A), B, X)


@pytest.mark.parametrize(
    ("x", "message"),
    [(X.astype(object), "object"), (np.complex64(1), "complex64"), (np.ma.masked_less(X, 3), "mask")],
    ids=["object", "complex", "masked"],
)
def test_numpy_unreadable_array_is_named(x, message):
    with pytest.raises(epifuse.OperandError, match=f"^x .*{message}"):
        add(A, B, x)


def test_numpy_without_ml_dtypes_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(epifuse.OperandError, match="install ml_dtypes"):
        epifuse.fuse("def f(accum): return accum", out_dtype="float8_e5m2")(A, B)


def test_results_are_of_the_first_operands_kind():
    a, b, x = tensors()
    assert type(add(a, B, Producer(X))) is torch.Tensor
    assert type(add(A, b, x)) is np.ndarray


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_any_producer_gets_dlpack_back(kind, device):
    result = add(*map(kind, tensors(device)))
    assert torch.from_dlpack(result).device.type == device
    assert torch.from_dlpack(result).tolist() == WANT.tolist()


def test_producer_with_from_dlpack_gets_its_own_kind(device):
    a, b, x = (Framework(tensor.bfloat16()) for tensor in tensors(device))
    result = add(a, b, x)
    assert type(result) is Framework
    assert (result.array.dtype, result.array.tolist()) == (torch.bfloat16, WANT.tolist())
    assert add(a, b, x, out=(x,)).array.tolist() == WANT.tolist()


@pytest.mark.gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    operands = [cupy.asarray(array.astype(np.float16)) for array in (A, B, X)]
    assert type(add(*operands)) is cupy.ndarray
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros_like(operands[2])
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        x[...] = operands[2]
        assert add(*operands[:2], x).get().tolist() == WANT.tolist()


@pytest.mark.gpu
def test_input_of_another_framework_is_waited_for():
    cupy = pytest.importorskip("cupy")
    a, b, values = tensors("cuda")
    x = torch.zeros_like(values)
    a, b = cupy.from_dlpack(a), cupy.from_dlpack(b)
    add(a, b, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(values)
        assert add(a, b, x).get().tolist() == WANT.tolist()
    with pytest.raises(epifuse.OperandError, match="first tensor's framework"):
        add(a, b, x, out=(x,))


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["cupy", "dlpack"])
def test_temporary_of_another_framework_outlives_the_kernel(framework):
    wrap = pytest.importorskip("cupy").from_dlpack if framework == "cupy" else Producer
    a, b, x = tensors("cuda")
    add(a, b, wrap(x))
    torch.cuda.synchronize()
    temporary = wrap(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = add(a, b, temporary)
    x.zero_()  # as the next user of its memory would, on the default stream
    torch.cuda.synchronize()
    assert result.tolist() == WANT.tolist()


@pytest.mark.gpu
def test_out_of_any_producer_is_ready_for_every_stream():
    a, b, x = map(Producer, tensors("cuda"))
    target, reader = torch.zeros(3, 5, device="cuda"), torch.cuda.Stream()
    add(a, b, x, out=(Producer(torch.empty_like(target)),))
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)
    add(a, b, x, out=(Producer(target),))
    with torch.cuda.stream(reader):
        assert target.tolist() == WANT.tolist()
