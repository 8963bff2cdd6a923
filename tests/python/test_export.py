"""`epifuse export`: its files are compiled as plain C, and run on the host twin and on a GPU."""

import ctypes
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import manual
import twin

PROGRAM = """
def layer(accum, bias, x, scale):
    y = x + relu(accum + bias) * (scale * 2 - 1)
    return y, y.sum(0) * (512 / accum.shape[0])
"""
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(os.path.abspath(entry) for entry in sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _on_twin(monkeypatch, tmp_path):
    twin.library()
    for name, value in {
        "DRIVER": twin.PATH,
        "NVRTC": twin.PATH,
        "CACHE_DIR": tmp_path / "cache",
        "TWIN_SMS": 4,
    }.items():
        monkeypatch.setenv(f"EPIFUSE_{name}", str(value))


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def export(text, words, status=0):
    Path("program.py").write_text(text)
    return run(sys.executable, "-m", "epifuse", "export", "program.py", *shlex.split(words), "-o", "out", status=status)


def run_plain_c(n, k, m_range, row_counts, libraries):
    operands = f"f16:48x{k} f16:{k}x{n}:T bias=f32:{n} x=f32:48x{n} scale=0.5"
    export(PROGRAM, f"{operands} --out-dtype f32 --name layer --m-range {m_range}")
    user = Path(__file__).with_name("export_user.c")
    run(
        "cc", "-std=c99", "-O1", *STRICT, f"-DN={n}", f"-DK={k}", "-Iout", user, "out/layer.c", *libraries, "-o", "user"
    )
    assert run("./user", *map(str, row_counts)).split() == ["ok"] * len(row_counts)


@pytest.mark.usefixtures("_on_twin")
def test_plain_c_on_the_twin():
    run_plain_c(72, 80, "2:140", [2, 17, 140], [twin.PATH, f"-Wl,-rpath,{twin.PATH.parent}"])


@pytest.mark.gpu
def test_plain_c_on_a_gpu():
    ctypes.CDLL("libcuda.so.1")  # in a container the loader may find it where the linker does not
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    run_plain_c(520, 328, "2:1100", [2, 131, 1100], [driver])


@pytest.mark.usefixtures("_on_twin")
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
        ("--name int", "taken"),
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
