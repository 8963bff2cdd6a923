"""FILE.py:FUNCTION picks a function out of a script, which never runs."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from commands import epifuse
from manual import ROOT

PRODUCT = "bf16:8x64 bf16:64x256:T"
EXAMPLES = {
    "cross_entropy": f"{PRODUCT} labels=u8:8",
    "gated_residual": "bf16:2x8x64 bf16:64x256:T bias=bf16:256 gate=bf16:2x256 residual=bf16:2x8x256",
    "gelu_backward": f"{PRODUCT} z=bf16:8x256",
    "mlp": f"{PRODUCT} bias=bf16:256",
    "qk_norm_rope": f"{PRODUCT} gain=f32:128 cos=f32:8x64 sin=f32:8x64",
    "swiglu": PRODUCT,
}

SCRIPT = '''"""A script with
def f(accum): in its docstring."""
import sys
import torch.nn.functional as functional
from math import (
    sqrt as root,
)
from typing import Annotated

import epifuse
import torch

open("ran", "w")
torch.manual_seed(0)
Bias = Annotated[torch.Tensor, {"rank": 1}]
WIDTH, OTHER = 16, 3
SCALE: float = 1 / root(WIDTH)
SHIFT = 1
SHIFT += 1
for dim in range(3):
    bias = h = torch.randn(dim)


class Layer:
    SCALE = 100

    def f(self, accum):
        return accum


def f(accum):
    return -accum


@torch.no_grad()
@epifuse.fuse(
    out_dtype=torch.float16, backend="cpu",
)
def f(accum, bias: Bias, width=WIDTH) -> torch.Tensor:
    h = functional.relu(accum * SCALE + bias)
# A comment at the margin.
    return h.unsqueeze(dim=0) + SHIFT * width / 16


def g(accum): return accum * OTHER


try:
    print(f"{f(*sys.argv)!r:>{WIDTH}}")
except TypeError as error:
    raise SystemExit from error

if __name__ == "__main__":
    SCALE = float(sys.argv[1])
'''


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)
    np.save("ones.npy", np.ones((8, 8), np.float32))


def result_of(program, rest=""):
    epifuse(f"run {program} ones.npy ones.npy {rest} -o y.npy")
    assert not Path("ran").exists()
    return np.load("y.npy")


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_is_a_program(name):
    assert f"{name} ran on" in epifuse(f"run examples/{name}.py:{name} {EXAMPLES[name]}", cwd=ROOT)


@pytest.mark.parametrize("program", ["script.py:f", "script.py"])
def test_a_function_brings_its_imports_constants_and_options(program):
    np.testing.assert_array_equal(result_of(program, "bias=1"), np.full((1, 8, 8), 5, np.float16), strict=True)


def test_flags_come_before_the_decorators_options():
    assert result_of("script.py:f", "bias=1 --out-dtype f32").dtype == np.float32


def test_a_function_needs_no_decorator():
    np.testing.assert_array_equal(result_of("script.py:g"), 24)


HELPERS = """
import torch

GAIN = 2


def scaled(x, by=GAIN, *, plus: float = 0):
    '''Its x and y are not the caller's.'''
    y = x * by
    return y + plus


GAIN = scaled(5)


def halves(x): return x.chunk(2, dim=-1)


def rotate_half(x):
    first, second = halves(
        x,
    )
    return torch.cat((-second, first), dim=-1)


def f(accum):
    x = y = accum + torch.arange(8)
    z = scaled(rotate_half(x), plus=scaled(y, GAIN)) - rotate_half(x + 1).sum(dim=1, keepdim=True)
    return z + x + y
"""


def test_helper_functions_mean_what_they_do_in_python():
    Path("script.py").write_text(HELPERS)
    np.testing.assert_array_equal(result_of("script.py:f"), runpy.run_path("script.py")["f"](torch.full((8, 8), 8.0)))


@pytest.mark.parametrize(
    ("helpers", "complaint"),
    [
        ("def g(x): return g(x)", "nested deeper than the limit"),
        (
            "".join(f"def g{'g' * i}(x): return gg{'g' * i}(x) + gg{'g' * i}(x)\n" for i in range(40))
            + f"def {'g' * 41}(x): return x",
            "expand beyond",
        ),
        ("def g(x):\n    if x.ndim: return x\n    return -x", "cannot use 'if'"),
        ("def g(x, y): return x", "needs a value for 'y'"),
        ("def g(*xs): return xs[0]", "no plain parameter"),
        ("scale = 2\ndef g(x): return x * scale", "f has a scale of its own"),
    ],
    ids=range(6),
)
def test_a_helper_that_cannot_be_written_out_is_refused(helpers, complaint):
    Path("script.py").write_text(f"{helpers}\ndef f(accum, scale=3): return g(accum)\n")
    assert complaint in epifuse("run script.py:f ones.npy ones.npy", status=2)


def test_a_script_saved_on_windows():
    Path("script.py").write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(result_of("script.py:g"), 24)


@pytest.mark.parametrize(
    "change",
    [
        "if len(sys.argv) > 1:\n    OTHER = 4",
        "for OTHER in (4, 5): pass",
        "OTHER = int(input())",
        "def configure():\n    global OTHER\n    OTHER = 4",
        "OTHER = [1]\nOTHER.append(2)",
    ],
)
def test_a_constant_that_only_running_could_tell_is_refused_at_its_line(change):
    Path("script.py").write_text(f"{SCRIPT}{change}\n")
    said = epifuse("run script.py:g ones.npy ones.npy", status=2)
    assert int(re.search(r"line (\d+)", said)[1]) > SCRIPT.count("\n")


@pytest.mark.parametrize(
    ("program", "more", "complaint"),
    [
        ("script.py:h", "", "no function 'h' at its top level; its functions are: f, f, g"),
        ("absent.py:f", "", "absent.py: No such file"),
        ("script.py", "@epifuse.fuse\ndef h(accum): return accum", "as script.py:FUNCTION: f, h"),
        ("script.py:h", "@epifuse.fuse(tf32=FAST)\ndef h(accum): return accum", "tf32=FAST"),
    ],
)
def test_what_cannot_be_picked_is_named(program, more, complaint):
    Path("script.py").write_text(SCRIPT + more)
    assert complaint in epifuse(f"run {program} ones.npy ones.npy", status=2)
