"""`epifuse export`: its files are compiled as plain C, and run on the host twin and on a GPU."""

import ctypes
import math
import os
import re
import unittest.mock
from pathlib import Path

import pytest
import torch

import manual
import twin
from commands import epifuse, run

PROGRAM = """
def layer(accum, bias, x, scale):
    y = x + relu(accum + bias) * (scale * 2 - 1)
    return y, y.sum(0) * (512 / accum.shape[0])
"""
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _on_twin(monkeypatch, tmp_path):
    for name, value in twin.variables(cache=tmp_path / "cache").items():
        monkeypatch.setenv(name, value)


def export(text, words, status=0):
    Path("program.py").write_text(text)
    return epifuse(f"export program.py {words} -o out", status, env={})


def run_plain_c(n, k, m_range, row_counts, libraries):
    operands = f"f16:48x{k} f16:{k}x{n}:T bias=f32:{n} x=f32:48x{n} scale=0.5"
    export(PROGRAM, f"{operands} --out-dtype f32 --name layer --m-range {m_range}")
    user = Path(__file__).with_name("export_user.c")
    run(
        "cc", "-std=c99", "-O1", *STRICT, f"-DN={n}", f"-DK={k}", "-Iout", user, "out/layer.c", *libraries, "-o", "user"
    )
    assert run("./user", *map(str, row_counts)).stdout.split() == ["ok"] * len(row_counts)


@pytest.mark.usefixtures("_on_twin")
def test_plain_c_on_the_twin():
    run_plain_c(72, 80, "2:140", [2, 17, 140], [twin.PATH, f"-Wl,-rpath,{twin.PATH.parent}"])


@pytest.mark.gpu
def test_plain_c_on_a_gpu():
    ctypes.CDLL("libcuda.so.1")  # in a container the loader may find it where the linker does not
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    run_plain_c(520, 328, "2:1100", [2, 131, 1100], [driver])


@pytest.mark.usefixtures("_on_twin")
@pytest.mark.usefixtures("_on_twin")
def test_a_written_product_is_exported_with_its_own_parameters():
    text = "def layer(bias, w, x):\n    return relu(F.linear(x.T, w, bias))\n"
    export(text, "x=f16:80x48 w=f16:48x80 bias=f32:48 --name layer --m-range 8:64:8 --follows-m bias=")
    operands = re.findall(r"^ +(in_\w+|out_\w+) +\w+ (\[.*\])$", Path("out/layer.h").read_text(), re.M)
    assert operands == [("in_bias", "[48]"), ("in_w", "[48, 80]"), ("in_x", "[80, M]"), ("out_0", "[M, 48]")]


def test_marked_dims_follow_in_proportion():
    gated = "def f(accum, gate): return accum.view(-1, 16, 32) * gate[:, None]"
    words = "bf16:64x64 bf16:64x32 gate=bf16:4x32 --name gated --m-range 32:128"
    assert "following M" in export(gated, words, status=2)
    assert not Path("out").exists()
    assert "7 values of M" in export(gated, f"{words} --follows-m gate=0")
    header = Path("out/gated.h").read_text()
    assert re.search(r"in_gate +bfloat16 \[M / 16, 32\]", header)
    assert "bfloat16 [M / 16, 16, 32]" in header


@pytest.mark.usefixtures("_on_twin")
def test_users_names_never_become_code():
    text = (
        "def größe(accum, int, größe, m):  # */ #error\n    workspace = accum + int + größe + m\n    return workspace"
    )
    export(text, "bf16:2x64 bf16:64x32 int=bf16:32 größe=bf16:32 m=3 --name f")
    assert Path("out/f.h").read_text().isascii()
    run("c++", "-fsyntax-only", *STRICT, "-xc++", "out/f.c")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--name 'x;y'", "C identifier"),
        ("--name ../up", "C identifier"),
        *[(f"--name {name}", "taken") for name in "int tanh read isnan offsetof string cudaMalloc SIZE_MAX".split()],
        ("--name f --m-range 9:3", "LOW <= HIGH"),
        ("--name f --m-range 1-9", "LOW:HIGH"),
        ("--name f --m-range 1:1000000", "limit"),
        ("--name f --follows-m y=0", "not a tensor input"),
        ("--name f --follows-m x=2", "no dim 2"),
        ("--name f --backend cpu", "back end"),
    ],
)
def test_bad_requests_write_nothing(words, message):
    assert message in export("def f(accum, x): return accum + x", f"bf16:8x64 bf16:64x32 x=bf16:8x32 {words}", status=2)
    assert not Path("out").exists()


def load_export(text, words):
    """The library of an export named f, for the twin."""
    export(text, f"{words} --name f")
    libm = ["-lm"] if "-lm" in Path("out/f.h").read_text() else []
    run("cc", "-std=c99", *STRICT, "-shared", "-fPIC", "-Wl,-z,defs", "out/f.c", twin.PATH, *libm, "-o", "f.so")
    return Path("f.so").resolve()


@pytest.fixture(scope="module")
def twin_call():
    with twin.process() as call:
        yield call


def call_export(library, calls, gpu=None, capture=False):
    """For each tuple of numbers, the status and the first element that f gives for zeros, or -7 if it wrote none."""
    driver, memory, stream = twin.library(), twin.Memory(), ctypes.c_void_p(64)
    tensors = [memory.add(torch.zeros(rows, 8), writable=True) for rows in (8, 8, 8, 1 << 15)]
    out, room = tensors[2], ctypes.c_size_t(tensors[3].nbytes)
    a, b, y, workspace = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
    if capture:
        driver.cuStreamBeginCapture_v2(stream, 0)
    results = []
    with unittest.mock.patch.dict(os.environ, {f"EPIFUSE_TWIN_{name}": str(x) for name, x in (gpu or {}).items()}):
        for numbers in calls:
            out.fill_(-7)
            typed = [ctypes.c_double(x) if isinstance(x, float) else ctypes.c_int64(x) for x in numbers]
            status = ctypes.CDLL(library).f(ctypes.c_int64(8), a, b, *typed, y, workspace, room, stream)
            results.append((status, out[0, 0].item()))
    if capture:
        driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    memory.clear()
    return results


ZEROS = "f32:8x8 f32:8x8 --m-range 8:8"
ARITHMETIC = "1 / s + math.log(t) + t**s + s // 0.75 + s % -0.75 + math.floor(t) + 100 // i + -7 % j + abs(i) ** 3 % 5"


@pytest.mark.usefixtures("_on_twin")
def test_numbers_are_pythons_and_so_are_their_errors(twin_call):
    library = load_export(f"def f(accum, s, t, i, j): return accum + ({ARITHMETIC})", f"{ZEROS} s=1.0 t=1.0 i=1 j=1")
    good = [(2.0, 3.5, 7, 3), (-1.25, 0.5, -9, -4), (0.1, 40.0, 2**20, -1)]
    bad = [(0.0, 1.0, 1, 1), (1.0, -1.0, 1, 1), (1.0, 0.0, 1, 1), (400.0, 10.0, 1, 1), (1.0, math.inf, 1, 1)]
    bad += [(1.0, math.nan, 1, 1), (1.0, 1.0, 0, 1), (1.0, 1.0, 1, 0), (1.0, 1.0, 2**21, 1)]
    results = twin_call(call_export, library, good + bad)
    wanted = [eval(ARITHMETIC, {"math": math}, dict(zip("stij", numbers, strict=True))) for numbers in good]
    assert results == [(0, pytest.approx(value)) for value in wanted] + [(-7, -7)] * len(bad)


@pytest.mark.usefixtures("_on_twin")
def test_a_gpu_with_too_little_shared_memory_is_refused(twin_call):
    library = load_export("def f(accum): return accum", f"{ZEROS} --arch sm_80")
    needed = int(re.search(r"EFX_MOST_SHARED_BYTES (\d+)", Path("out/f.c").read_text())[1])
    for shared_bytes, result in [(needed - 1, (-6, -7)), (needed, (0, 0))]:
        assert twin_call(call_export, library, [()], {"CAPABILITY": 86, "SHARED_BYTES": shared_bytes}) == [result]


@pytest.mark.usefixtures("_on_twin")
def test_a_capture_works_on_a_driver_whose_graphs_lack_dependent_launch(twin_call):
    library = load_export("def f(accum): return accum", ZEROS)
    assert twin_call(call_export, library, [()], {"DRIVER_VERSION": 12020}, True) == [(0, -7)]


def write_the_manuals_example():
    manual.run_commands("export.md")
    include, call = manual.code("export.md", "c").split("\n", 1)
    names = "int64_t m, void* a, void* b, void* bias, void* h, void* workspace, struct CUstream_st* stream"
    Path("user.c").write_text(f"{include}\nint use({names}) {{\n{call}return status;\n}}\n")


def test_the_manuals_example():
    write_the_manuals_example()
    run("cc", "-std=c99", *STRICT, "-fsyntax-only", "-Ikernels", "user.c", "kernels/mlp.c")


@pytest.mark.usefixtures("_on_twin")
def test_the_manuals_example_runs_on_the_twin():
    write_the_manuals_example()
    run("cc", "-shared", "-fPIC", "-Ikernels", "user.c", "kernels/mlp.c", twin.PATH, "-o", "user.so")
    with twin.process() as call:
        assert call(call_with_ones, Path("user.so").resolve()) == (0, [129])  # gelu(256 * 0.5 + 1)


def call_with_ones(library):
    a, b, bias, h = (torch.ones(shape, dtype=torch.bfloat16) for shape in [(2, 256), (1024, 256), 1024, (2, 1024)])
    memory = twin.Memory()
    tensors = [memory.add(x, writable=False) for x in (a, b, bias)] + [memory.add(h, writable=True)]
    tensors.append(memory.add(torch.empty(1 << 20, dtype=torch.uint8), writable=True))
    twin.library().cuCtxPushCurrent_v2(ctypes.c_void_p(1))
    status = ctypes.CDLL(library).use(ctypes.c_int64(2), *(ctypes.c_void_p(x.data_ptr()) for x in tensors), None)
    return status, h.unique().tolist()
