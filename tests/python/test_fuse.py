"""`epifuse.fuse`: where programs come from, options, arguments, errors and pickling."""

import copy
import enum
import importlib.metadata
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch

import epifuse
from epifuse import ops
from epifuse.ops import gelu, relu

A = torch.arange(12.0).view(3, 4) - 5
B = torch.arange(20.0).view(4, 5) - 9
PRODUCT = A @ B
BIAS = torch.arange(5.0)
AFFINE = "def affine(accum, bias, scale=2):\n    return accum * scale + bias"
SHIFT = 3
FLOOR = float("-inf")


def python(code, *arguments):
    command = [sys.executable, *(["-c", code] if code else []), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_import_brings_no_framework():
    loaded = python("import sys, epifuse; print(*sys.modules)").stdout.split()
    assert "epifuse" in loaded
    assert not {"torch", "numpy", "cupy", "nvidia"} & set(loaded)


def test_version_is_the_distributions():
    assert epifuse.__version__ == importlib.metadata.version("epifuse")


def test_module_runs_the_command_line(tmp_path):
    program = tmp_path / "p.py"
    program.write_text("def p(accum):\n    y = accum * 0 + 7\n    return y")
    assert python("", "-m", "epifuse", "run", program, "f32:2x3", "f32:3x4", "-o", tmp_path).returncode == 0
    assert np.load(tmp_path / "y.npy").tolist() == [[7] * 4] * 2
    assert python("", "-m", "epifuse", "run", program, "f32:2x3", "f32:5x4").returncode == 2


def test_decorator_keeps_name_and_docstring():
    @epifuse.fuse
    def both(accum, bias):
        """Two outputs."""
        h = relu(accum + bias)
        return h, h.sum(-1)

    h, total = both(A, B, BIAS)
    assert torch.equal(h, (PRODUCT + BIAS).relu())
    assert torch.equal(total, h.sum(-1))
    assert (both.__name__, both.__doc__) == ("both", "Two outputs.")
    assert repr(both) == "<epifuse.Fused both(a, b, /, bias)>"


def test_decorator_with_options_on_several_lines():
    @epifuse.fuse(
        **{"out_dtype": torch.float16},  # noqa: PIE804
    )
    def narrow(accum):
        return accum

    assert torch.equal(narrow(A, B), PRODUCT.half())


def test_numbers_come_from_globals_closures_and_defaults():
    def make(scale, offset):
        def epilogue(accum, extra=offset):
            return torch.maximum(accum * scale + SHIFT + extra, FLOOR)

        return epifuse.fuse(epilogue)

    assert torch.equal(make(np.float32(0.5), -1)(A, B), PRODUCT * 0.5 + 2)
    assert torch.equal(make(4, 0.25)(A, B, extra=1), PRODUCT * 4 + 4)


def test_inner_names_hide_outer_ones():
    SHIFT = 10

    @epifuse.fuse
    def epilogue(accum, FLOOR):
        return accum + SHIFT + FLOOR

    assert torch.equal(epilogue(A, B, 1), PRODUCT + 11)


def test_modules_may_have_any_name():
    import torch.nn.functional as functional

    @epifuse.fuse
    def epilogue(accum):
        return functional.relu(accum) + ops.relu(accum) + epifuse.ops.relu(accum)

    assert torch.equal(epilogue(A, B), 3 * PRODUCT.relu())


def test_functions_types_and_sizes_may_come_from_outside():
    activation, dtype, form, sizes = torch.nn.functional.gelu, torch.half, "tanh", [2, 3]

    @epifuse.fuse
    def epilogue(accum):
        return activation(accum / 64, approximate=form).split(sizes, -1)[1].to(dtype)

    torch.testing.assert_close(epilogue(A, B), activation(PRODUCT / 64, approximate=form)[:, 2:].half())


def test_every_name_in_ops_is_in_the_language():
    names = [name for name in vars(ops) if not name.startswith("_")]
    assert len(names) > 70
    for name in names:
        assert epifuse.fuse(f"def f(accum):\n    alias = {name}\n    return accum")(A, B).equal(PRODUCT)


@pytest.mark.parametrize("program", [3, torch.relu, dict, b"def f(accum): return accum"])
def test_only_functions_and_text_are_programs(program):
    with pytest.raises(epifuse.Error, match="fuse takes a Python function"):
        epifuse.fuse(program)


def test_text_is_never_run(tmp_path):
    text = f"import antigravity\n@open({str(tmp_path / 'made')!r}, 'w')\ndef f(accum: exit()): return accum"
    assert torch.equal(epifuse.fuse(text).reference(A, B), PRODUCT)
    assert "antigravity" not in sys.modules
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.float16, np.float16, np.dtype("float16"), "float16"], ids=repr)
def test_out_dtype_of_any_framework(dtype):
    assert epifuse.fuse(AFFINE, out_dtype=dtype)(A, B, BIAS).dtype == torch.float16


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "ampere"},
        {"out_dtype": torch.complex64},
        {"max_sms": -1},
        {"max_sms": 2.5},
        {"tune": "no"},
        {"x": 1},
    ],
    ids=str,
)
def test_bad_option_is_named(options):
    with pytest.raises(epifuse.Error, match=next(iter(options))):
        epifuse.fuse(AFFINE, **options)


def test_inputs_by_position_keyword_and_default():
    affine = epifuse.fuse(AFFINE)
    assert torch.equal(affine(A, B, BIAS), PRODUCT * 2 + BIAS)
    assert torch.equal(affine(A, B, BIAS, 3), PRODUCT * 3 + BIAS)
    assert torch.equal(affine(A, B, scale=0.5, **{"".join("bias"): True}), PRODUCT / 2 + 1)


@pytest.mark.parametrize("two", [np.float64(2), np.int8(2), Fraction(2), enum.IntEnum("N", "one two").two], ids=repr)
def test_any_real_number_is_a_number(two):
    assert torch.equal(epifuse.fuse(AFFINE)(A, B, two), PRODUCT * 2 + 2)


def test_no_input_name_is_special():
    named = epifuse.fuse("def named(accum, a, b, self, out): return accum + a + b + self + out")
    target = torch.empty(3, 5)
    assert torch.equal(named(A, B, a=1, b=2, self=3, out=BIAS), PRODUCT + 6 + BIAS)
    assert named(A, B, 1, 2, 3, 4, out=(target,)) is target
    assert torch.equal(target, PRODUCT + 10)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A,), {}, "by position"),
        ((A, B, 1, 2, 3), {}, "5 arguments"),
        ((A, B), {}, "bias"),
        ((A, B, 1), {"bias": 1}, "'bias' twice"),
        ((A, B, 1), {"gain": 1}, "no input named 'gain'"),
        ((A, B, None), {}, "bias is of type NoneType"),
        ((A, B, [1.0]), {}, "bias is of type list"),
        ((A, B, 2**63), {}, "bias .* int64"),
        ((2.0, B, 1), {}, "a is a number"),
        ((A, B, 1), {"out": (1,)}, r"out\[0\] is a number"),
        ((A, B, 1), {"out": (None, None)}, "out"),
    ],
)
def test_bad_call_is_named(args, kwargs, message):
    with pytest.raises(epifuse.OperandError, match=message):
        epifuse.fuse(AFFINE)(*args, **kwargs)


def test_out_gives_the_tensors_back():
    two = epifuse.fuse("def two(accum, x): return x + accum, accum.sum(1)")
    x = torch.ones(3, 5)
    first, second = two(A, B, x, out=[x, None])
    assert first is x
    assert torch.equal(x, PRODUCT + 1)
    assert torch.equal(second, PRODUCT.sum(1))


def test_fused_function_pickles_with_its_options():
    @epifuse.fuse(out_dtype=torch.float16)
    def local(accum):
        return accum + SHIFT

    for twin in (pickle.loads(pickle.dumps(local)), copy.deepcopy(local)):
        assert twin(A, B).dtype == torch.float16
        assert torch.equal(twin(A, B), (PRODUCT + 3).half())


@epifuse.fuse
def shifted(accum):
    return accum + SHIFT


def test_function_of_a_module_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(shifted)) is shifted


def test_inner_function_pickles_with_what_it_reads(tmp_path):
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    fused = epifuse.fuse(lambda accum, n=2: relu(power(accum, n)) + SHIFT * np.pi)
    (tmp_path / "f").write_bytes(pickle.dumps((fused, A.numpy(), B.numpy())))
    code = f"import pickle; f, a, b = pickle.load(open({str(tmp_path / 'f')!r}, 'rb')); print(f(a, b)[0, 0])"
    assert float(python(code).stdout) == pytest.approx(PRODUCT[0, 0].item() ** 2 + 3 * np.pi)


def test_program_error_pickles_with_its_place_and_remedy():
    with pytest.raises(epifuse.ProgramError) as caught:
        epifuse.fuse("def f(accum):\n    return rellu(accum)")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error), error.line, error.column) == (epifuse.ProgramError, str(caught.value), 2, 12)
    assert "relu" in error.remedy
    assert "^" not in error.remedy


def test_threads_share_a_function():
    affine = epifuse.fuse(AFFINE)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: affine(A[: 1 + i % 3], B, i), range(200)))
    assert all(torch.equal(result, PRODUCT[: 1 + i % 3] * 2 + i) for i, result in enumerate(results))


def test_calls_keep_no_references():
    affine, bias, target = epifuse.fuse(AFFINE), BIAS.clone(), torch.empty(3, 5)
    before = sys.getrefcount(bias), sys.getrefcount(target)
    affine(A, B, bias=bias, out=(target,))
    fresh = affine(A, B, bias)
    assert (sys.getrefcount(bias), sys.getrefcount(target)) == before
    assert sys.getrefcount(fresh) == sys.getrefcount(bias)


def test_explain_needs_no_data_and_takes_parameters():
    a, b = (torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta") for _ in range(2))
    assert "4096" in epifuse.fuse(AFFINE).explain(a, b.requires_grad_(), 1.0)


@pytest.mark.parametrize("target", ["cuda", "cutlass"])
def test_emit_gives_what_the_command_prints(target, tmp_path):
    (tmp_path / "p.py").write_text(AFFINE)
    command = ["emit", tmp_path / "p.py", "bf16:256x64", "bf16:64x128", "bias=bf16:128", "--target", target]
    operands = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(256, 64), (64, 128), (128,)])
    printed = python("", "-m", "epifuse", *command, "--arch", "sm_90a").stdout
    assert epifuse.fuse(AFFINE).emit(*operands, target=target, arch="sm_90a") == printed


def test_emit_gives_a_cubin_as_bytes_and_names_a_bad_target():
    assert epifuse.fuse(AFFINE).emit(A, B, BIAS, target="cubin", arch="sm_80").startswith(b"\x7fELF")
    with pytest.raises(epifuse.Error, match="target is 'sass'"):
        epifuse.fuse(AFFINE).emit(A, B, BIAS, target="sass")


def test_ops_are_only_names():
    with pytest.raises(epifuse.Error, match="epifuse.ops.gelu has a meaning only inside"):
        gelu(A)
    assert "gelu" in ops.__all__
    assert not {"sum", "max", "bool"} & set(ops.__all__)
