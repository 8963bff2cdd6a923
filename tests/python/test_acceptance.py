"""The acceptance cases of tests/acceptance that are programs, a test each."""

from pathlib import Path

import pytest
import torch

import run
from spec import Program

PROGRAMS = {
    "/".join(key): case for key, case in run.load(Path(run.__file__).parent).items() if isinstance(case, Program)
}
TARGETS = [
    pytest.param("cpu", None, id="cpu"),
    pytest.param("cuda", "auto", id="cuda-auto", marks=pytest.mark.gpu),
    pytest.param("cuda", "portable", id="cuda-portable", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("device", "backend"), TARGETS)
def test_program(name, device, backend):
    torch.manual_seed(0)
    run.check_program(PROGRAMS[name], device, backend)
