"""Each example leaves epifuse's answer in `result` and PyTorch's, in float32, in `expected`."""

import runpy
from pathlib import Path

import pytest
import torch

from run import as_list

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_matches_pytorch(example, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    torch.manual_seed(0)
    names = runpy.run_path(str(example), run_name="__main__")
    for got, want in zip(as_list(names["result"]), as_list(names["expected"]), strict=True):
        assert got.device.type == device
        # One rounding to the output's type, and float32 sums in another order.
        torch.testing.assert_close(got.float(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-3)
