"""What the real NVRTC makes of the generated kernels. None of this needs a GPU."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from workloads import WORKLOADS

import commands
import epifuse
from configurations import find_workload, program
from epifuse import _core

# ptxas reports these as mere information, though each costs much of the speed.
SLOW_PATHS = r"\(C75\d\d\)|serializ|setmaxnreg|ptxas warning"
MOST_SPILLED_BYTES = 128


def assert_clean(logs):
    assert logs
    for log in logs:
        assert not re.search(SLOW_PATHS, log), log
        assert sum(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= MOST_SPILLED_BYTES, log
        assert re.search(r"Used \d+ registers", log), log


def logs_of(name, backend, arch):
    workload = find_workload(name)
    return program(workload, backend)._program.compiler_logs(tuple(workload.inputs("meta")), {}, arch)


@pytest.mark.parametrize("name", [workload.name for workload in WORKLOADS])
def test_hopper_kernels_keep_their_speed(name):
    assert_clean(logs_of(name, "hopper", "sm_90a"))


@pytest.mark.parametrize(
    ("dtype", "backend", "tf32"),
    [
        (torch.int8, "hopper", False),
        (torch.float32, "hopper", True),
        (torch.int8, "portable", False),
        (torch.float32, "portable", True),
        (torch.float32, "portable", False),
    ],
)
def test_other_types_build(dtype, backend, tf32):
    a = torch.empty(4096, 4096, dtype=dtype, device="meta")
    fused = epifuse.fuse("def f(accum): return relu(accum * 0.5)", backend=backend, tf32=tf32)
    assert_clean(fused._program.compiler_logs((a, a.T), {}, "sm_90a"))


@pytest.mark.parametrize("name", ["plain_4k", "llama_out_sumsq", "fp8_flux_up"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_gpus_get_portable_kernels(arch, name):
    assert_clean(logs_of(name, "auto", arch))


def emitted(text, target, **options):
    a = torch.empty(1024, 1024, dtype=torch.bfloat16, device="meta")
    return epifuse.fuse(text, **options)._program.emit((a, a.T), {}, target, "sm_90a").decode()


@pytest.mark.parametrize(("max_sms", "starts_next"), [(0, True), (100, False)])
def test_no_kernel_waits_on_sms_that_are_left_free(max_sms, starts_next):
    ptx = emitted("def f(accum): return accum", _core.Target.ptx, max_sms=max_sms)
    assert "griddepcontrol.wait" in ptx
    assert ("griddepcontrol.launch_dependents" in ptx) == starts_next


def test_code_grows_linearly_with_a_chain_of_reductions():
    def size(links):
        chain = "    y = y - y.mean(-1, keepdim=True)\n" * links
        return len(emitted(f"def f(accum):\n    y = accum.view(1024, 32, 32)\n{chain}    return y", _core.Target.cuda))

    assert size(90) - size(50) < 1.1 * (size(50) - size(10))


def test_a_norms_scale_is_computed_for_rows_and_not_for_cells():
    text = "def f(accum):\n    y = accum.view(1024, 8, 128)\n    return y * rsqrt((y * y).mean(-1, keepdim=True))"
    # A thread has at most 192 sums, and 32 of them are of one row of a head.
    assert 0 < emitted(text, _core.Target.ptx).count("rsqrt.approx") <= 192 // 32


# One for each main loop, and an epilogue that reduces.
SAMPLES = [
    *[(name, "hopper", "sm_90a") for name in ("plain_4k", "vit_mlp_backward", "decode_down", "fp8_flux_up_exact")],
    ("llama_swiglu", "portable", "sm_80"),
]


@pytest.mark.parametrize("release", ["12.4", "12.8", "newest"])
def test_other_nvrtcs_make_fast_kernels_too(release, monkeypatch):
    if not os.environ.get("TEST_NVRTCS"):
        pytest.skip("`make test` installs these, and names their folder in TEST_NVRTCS")
    (library,) = Path(os.environ["TEST_NVRTCS"], release).glob("nvidia/*/lib/libnvrtc.so.*")
    monkeypatch.setenv("EPIFUSE_NVRTC", str(library))
    assert re.search(rf"NVRTC +{release.replace('newest', '13')}", commands.epifuse("info"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for sample in SAMPLES:
            assert_clean(pool.submit(logs_of, *sample).result(timeout=300))
