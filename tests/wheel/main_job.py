"""What a user of the wheel does first. `make test-wheel` runs it where there is only the wheel, NumPy and NVRTC."""

import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

import epifuse

assert not any(shutil.which(compiler) for compiler in ("cc", "c++", "gcc", "nvcc"))
assert "manylinux" in distribution("epifuse").read_text("WHEEL")
assert [point.name for point in distribution("epifuse").entry_points.select(group="torch_dynamo_backends")] == [
    "epifuse"
]


@epifuse.fuse
def affine(accum, bias):
    return accum * 2 + bias


a, b, bias = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in [(5, 8), (8, 7), 7])
np.testing.assert_array_equal(affine(a, b, bias), a @ b * 2 + bias)

call = [f"{Path(__file__).parents[2]}/examples/mlp.py:mlp", "bf16:256x128", "bf16:128x512:T", "bias=bf16:512"]
assert b"check passed" in subprocess.check_output(["epifuse", "run", *call, "--check"])
assert subprocess.check_output(["epifuse", "emit", *call, "--target", "cubin"]).startswith(b"\x7fELF")
print("The wheel works.")
