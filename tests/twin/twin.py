"""Builds the host twin, and makes epifuse take it for a GPU and host tensors for that GPU's."""

import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import hashlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import types
import unittest.mock
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import epifuse
from epifuse import _adapters, _core
from epifuse._adapters.base import HOST
from epifuse._adapters.torch import DTYPES, TorchAdapter

FOLDER = Path(__file__).resolve().parent
ACCEPTANCE = FOLDER.parent / "acceptance"
BUILD = FOLDER.parents[1] / "build" / "twin"
PATH = BUILD / "libepifuse_twin.so"

# Compute capability, and the most shared memory that a block may have.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@functools.cache
def library():
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (BUILD / "CMakeCache.txt").exists():
            subprocess.run(["cmake", "-S", FOLDER, "-B", BUILD], check=True, stdout=subprocess.DEVNULL)
        build = subprocess.run(["cmake", "--build", BUILD], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if build.returncode:
        raise RuntimeError(f"the twin does not build:\n{build.stdout}")
    twin = ctypes.CDLL(str(PATH))
    twin.twin_add_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]
    twin.twin_remove_memory.argtypes = [ctypes.c_void_p]
    return twin


class Memory:
    """The tensors that kernels may touch: from each one's first element to its last, and not a byte more."""

    def __init__(self):
        self.tensors = []

    def add(self, tensor, *, writable):
        if tensor.numel():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            library().twin_add_memory(tensor.data_ptr(), span * tensor.element_size(), writable)
        self.tensors.append(tensor)
        return tensor

    def clear(self):
        while self.tensors:
            library().twin_remove_memory(self.tensors.pop().data_ptr())


class TwinAdapter(TorchAdapter):
    """Says that host tensors are on GPU 0, or on the one that their `twin_device` attribute names."""

    storage = storage_offset = None  # `read` gives a description, which has neither

    def __init__(self):
        self.memory = Memory()

    def describe(self, value, name):
        super().describe(value, name)
        device = getattr(value, "twin_device", 0)
        tensor = _core.Tensor(value.data_ptr(), DTYPES.index(value.dtype), value.shape, value.stride(), device)
        tensor.owner = value
        return tensor

    def read(self, value, name):
        value = super().read(value, name)
        tensor = self.describe(value, name)
        self.memory.add(value, writable=False)
        return tensor

    def write(self, value, name):
        tensor = super().write(value, name)
        self.memory.add(value, writable=True)
        return tensor

    def stream(self, device):
        # Each call asks once, just after it has read A: the memory of earlier calls is the device's no more.
        a = self.memory.tensors[-1]
        self.memory.clear()
        self.memory.add(a, writable=False)
        return 0

    def empty(self, shape, strides, dtype, device):
        tensor = super().empty(shape, strides, dtype, HOST)
        tensor.twin_device = device
        tensor.untyped_storage().fill_(0xFF)
        return self.memory.add(tensor, writable=True)


def variables(*, sms=4, capability=90, cache=None):
    """The environment in which a new process has the twin for its driver and NVRTC."""
    library()
    # The product's cache cannot know that a kernel also depends on the twin's headers.
    headers = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.h")))).hexdigest()
    return {
        "EPIFUSE_DRIVER": str(PATH),
        "EPIFUSE_NVRTC": str(PATH),
        "EPIFUSE_CACHE_DIR": str(cache or BUILD / "cache" / headers[:16]),
        "EPIFUSE_TWIN_SMS": str(sms),
        "EPIFUSE_TWIN_CAPABILITY": str(capability),
        "EPIFUSE_TWIN_SHARED_BYTES": str(SHARED_BYTES[capability]),
    }


def install(**settings):
    """For the rest of this process, which must not have used a GPU, every PyTorch tensor is on the twin."""
    os.environ.update(variables(**settings))
    torch.set_num_threads(1)
    _adapters.register(torch.Tensor, TwinAdapter())


def _guarded(function, *arguments):
    faulthandler.dump_traceback_later(600, exit=True)  # a kernel may loop forever
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def process(**settings):
    """Gives `call(function, *arguments)`, which runs in a process that has the twin for its GPU.

    epifuse opens its driver once, so a process that runs other tests too cannot have the twin itself.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, functools.partial(install, **settings)) as pool:
        yield lambda *call: pool.submit(_guarded, *call).result()


@functools.cache
def acceptance():
    """tests/acceptance/run.py, whose name this folder's run.py may hide."""
    sys.path.append(str(ACCEPTANCE))
    return types.SimpleNamespace(**runpy.run_path(str(ACCEPTANCE / "run.py")))


def configurations(case, backend=None):
    """The labels that the planner offers for an acceptance case's first call."""
    a, b, inputs, out = acceptance().arguments(case.call_list[0], "cpu")
    fused = epifuse.fuse(case.source, **case.options, backend=backend or "auto")
    return fused._program.configurations((a, b), inputs | out, "")


def check(case, backend=None, label="", seed=0):
    """Checks an acceptance case, in the planner's configuration or else in `label`, and counts the launches."""
    torch.manual_seed(0)
    library().twin_seed(seed)
    before = library().twin_launches()
    with unittest.mock.patch.dict(os.environ, EPIFUSE_CONFIG=label):
        acceptance().check_program(case, "cpu", backend)
    return library().twin_launches() - before
