"""What all the tests share: the `gpu` marker, the `device` and `on_twin` fixtures, a seed and a cache of their own."""

import os

import pytest
import torch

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
