"""Random programs on the CPU, against PyTorch. random_cases.py says how to run them on a GPU."""

import pytest
import torch

import random_cases
import run


@pytest.mark.parametrize("case", random_cases.CASES, ids=lambda case: case.name)
def test_program(case):
    torch.manual_seed(0)
    run.check_program(case, "cpu", None)


def test_a_seed_always_gives_one_program():
    first, again, other = (random_cases.random_program(seed) for seed in (17, 17, 18))
    assert (first.source, vars(first.calls)) == (again.source, vars(again.calls))
    assert first.source != other.source


def test_programs_use_the_whole_language():
    sources = [random_cases.random_program(seed).source for seed in range(500)]
    for name in "chunk unbind cat stack permute flatten logsumexp arange where to".split():
        assert sum(f"{name}(" in source for source in sources) >= 0.03 * len(sources), name
