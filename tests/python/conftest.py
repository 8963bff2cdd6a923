"""What all the tests share: the `gpu` marker, the `device` and `on_twin` fixtures, a seed and caches of their own."""

import os

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import fresh_cache
from torch_helpers import QUICK_CPP

import twin


def pytest_collection_modifyitems(items):
    # A count, because asking whether CUDA is available would start it before the tests fork.
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and there is none"))


@pytest.fixture(scope="package", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless EPIFUSE_CACHE_DIR asks for a folder."""
    os.environ.setdefault("EPIFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="package", autouse=True)
def _private_inductor(tmp_path_factory):
    """One setting for every test, and no code from another run.

    Inductor decides once in a process whether it vectorises, and its cache's keys leave that out: a process that does
    not vectorise would fail to build what another one cached.
    """
    with config.patch(QUICK_CPP), fresh_cache(dir=tmp_path_factory.getbasetemp()):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def on_twin():
    with twin.process() as call:
        yield call
