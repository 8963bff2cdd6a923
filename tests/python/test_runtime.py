"""The driver, launches and the tuner, on the host twin. Each scenario gets a process that has not met CUDA."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import re
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import commands
import epifuse
import twin
from epifuse import _adapters, _core

ADD = "def add(accum, x): return accum + x"
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "pytest"])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("twin_cache")


def run_installed(cache, scenario, *arguments):
    twin.install(sms=2, cache=cache)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return scenario(*arguments)


@pytest.fixture
def in_new_process(cache):
    def run(scenario, *arguments):
        with ProcessPoolExecutor(1, PROCESSES) as pool:
            return pool.submit(run_installed, cache, scenario, *arguments).result(timeout=300)

    return run


@contextlib.contextmanager
def environment(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


def operands(m=24, n=32, k=64):
    return [torch.randint(-1, 2, shape, dtype=torch.bfloat16) for shape in ((m, k), (k, n), (m, n))]


def assert_adds(fused, m=24):
    a, b, x = operands(m)
    assert torch.equal(fused(a, b, x), a @ b + x)


def broken_installations(old_driver):
    fused = epifuse.fuse(ADD)
    for variables, message in [
        ({"EPIFUSE_DRIVER": "/no/libcuda.so.1"}, "driver was not found.*Install"),
        ({"EPIFUSE_DRIVER": old_driver}, "too old.*11.8.*Install"),
        ({"EPIFUSE_NVRTC": "/no/libnvrtc.so"}, "NVRTC was not found.*pip install"),
        ({"EPIFUSE_NVRTC": old_driver}, "lacks nvrtcVersion.*pip install"),
    ]:
        with environment(**variables), pytest.raises(epifuse.DeviceError, match=message):
            fused(*operands())
    assert_adds(fused)


def test_a_broken_installation_says_what_to_do_and_the_next_call_works(in_new_process, tmp_path):
    source = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
    old_driver = tmp_path / "libold.so"
    commands.run("cc", "-shared", "-fPIC", "-xc", "-", "-o", old_driver, input=source)
    in_new_process(broken_installations, old_driver)


def fork_after_a_call():
    fused = epifuse.fuse(ADD)
    assert_adds(fused)
    if (child := os.fork()) == 0:
        try:
            fused(*operands())
        except epifuse.DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_adds(fused)


def test_a_forked_process_is_told_to_spawn(in_new_process):
    in_new_process(fork_after_a_call)


def use_stream(handle):
    """Also keeps the twin from forgetting the tensors of earlier calls."""
    _adapters.adapter_for(torch.Tensor).stream = lambda _device: handle
    _core.reset_adapters()


def eight_new_threads():
    use_stream(0)
    fused, barrier = epifuse.fuse("def f(accum, x, i): return accum + x * i"), threading.Barrier(8)
    calls = [(*operands(), i, torch.empty(24, 32, dtype=torch.bfloat16)) for i in range(8)]

    def work(call):
        barrier.wait(timeout=60)
        for _ in range(3):
            fused(*call[:4], out=call[4:])
        context = ctypes.c_void_p(1)
        twin.library().cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, calls)) == [None] * 8
    assert all(torch.equal(out, a @ b + x * i) for a, b, x, i, out in calls)
    assert _core.compile_count() == 1


def test_eight_new_threads_compile_once_and_leave_no_context(in_new_process):
    in_new_process(eight_new_threads)


def two_devices():
    driver, fused, current = twin.library(), epifuse.fuse(ADD), ctypes.c_int()
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(1))  # device 0
    for device in (0, 1, 1, 0):
        a, b, x = operands()
        a.twin_device = b.twin_device = x.twin_device = device
        result = fused(a, b, x)
        assert torch.equal(result, a @ b + x)
        assert (driver.twin_last_device(), result.twin_device) == (device, device)
        assert (driver.cuCtxGetDevice(ctypes.byref(current)), current.value) == (0, 0)
    x.twin_device = 1
    with pytest.raises(epifuse.OperandError, match="cuda:1"):
        fused(a, b, x)


def test_each_call_runs_on_its_tensors_device_and_restores_the_callers(in_new_process):
    in_new_process(two_devices)


def cold_capture():
    driver, stream, graph, replayable = twin.library(), ctypes.c_void_p(64), ctypes.c_void_p(), ctypes.c_void_p()
    use_stream(stream.value)
    a, b, x = operands(m=17)
    assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
    result = epifuse.fuse(ADD, tune=True)(a, b, x)
    assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
    assert driver.twin_launches() == 0
    x.fill_(2)
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
    driver.cuGraphInstantiateWithFlags(ctypes.byref(replayable), graph, ctypes.c_ulonglong())
    assert driver.cuGraphLaunch(replayable, stream) == 0
    assert torch.equal(result, a @ b + 2)


def test_a_cold_capture_is_not_tuned_and_outlives_its_program(in_new_process):
    in_new_process(cold_capture)


def capture_on_driver_535():
    os.environ["EPIFUSE_TWIN_DRIVER_VERSION"] = "12020"
    cold_capture()


def test_a_capture_works_on_a_driver_whose_graphs_lack_dependent_launch(in_new_process):
    in_new_process(capture_on_driver_535)


def streams_of_green_contexts():
    os.environ["EPIFUSE_TWIN_SMS"] = "16"
    driver, fused = twin.library(), epifuse.fuse(ADD)
    a, b, x = operands(m=1024, n=256, k=16)
    driver.twin_make_green(ctypes.c_void_p(64), 2)
    blocks = []
    for stream in (64, 0, 64):
        use_stream(stream)
        assert torch.equal(fused(a, b, x), a @ b + x)
        blocks.append(driver.twin_last_blocks())
    return blocks


def test_a_green_context_is_planned_as_its_own_sms(in_new_process):
    green, whole, green_again = in_new_process(streams_of_green_contexts)
    assert green == green_again == 2
    assert whole >= 8


def many_row_counts():
    fused = epifuse.fuse(ADD)
    for m in random.Random(0).sample(range(1, 200), 12):
        assert_adds(fused, m)
    return _core.compile_count()


def test_a_second_process_compiles_nothing(in_new_process):
    assert in_new_process(many_row_counts) <= 6
    assert in_new_process(many_row_counts) == 0


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (512, 256)])
def test_every_m_up_to_4096_takes_at_most_32_kernels(n, k):
    def matrix(rows, columns):
        return _core.Tensor(0, _core.DTYPES.index("bfloat16"), (rows, columns), (columns, 1), 0)

    program = epifuse.fuse(ADD)._program
    calls = ((matrix(m, k), matrix(k, n), matrix(1, n)) for m in range(1, 4097))
    assert len({program.emit(call, {}, _core.Target.cuda, "sm_90a") for call in calls}) <= 32


def tune_in_place(text, m, log):
    """The launches and compiles of the first call, the log, and what `explain` says with and without tuning."""
    a, b, x = operands(m, n=64)
    want = a @ b + x
    tuned = epifuse.fuse(text, tune=True, backend="portable")
    with log.open("w") as file, environment(EPIFUSE_LOG="tune", EPIFUSE_TWIN_TURN_MICROSECONDS=50):
        os.dup2(file.fileno(), 2)
        tuned(a, b, x, out=(x,))
    assert torch.equal(x, want)
    return twin.library().twin_launches(), _core.compile_count(), log.read_text(), tuned.explain(a, b, x)


def test_tuning_is_safe_in_place_and_its_record_serves_the_bucket(in_new_process, tmp_path):
    launches, _, log, explained = in_new_process(tune_in_place, ADD, 40, tmp_path / "log")
    winner = re.search(r"\d+ +(\S+) .* chosen", log)[1]
    assert launches > len(log.splitlines()) > 4
    assert "disagrees" not in log
    assert winner in explained

    renamed = "def other(accum, x):  # the same operations\n    return (accum + x)"
    launches, compiles, log, explained = in_new_process(tune_in_place, renamed, 50, tmp_path / "log")
    assert (launches, compiles, log) == (1, 0, "")
    assert winner in explained


def test_a_configuration_is_forced_by_label_or_rank():
    arguments = tuple(operands(300, 256))
    program = epifuse.fuse(ADD)._program
    labels = program.configurations(arguments, {}, "sm_90a")
    for wanted in (labels[3], 3):
        with environment(EPIFUSE_CONFIG=wanted):
            assert labels[3] in program.explain(arguments, {}, "sm_90a")
    with environment(EPIFUSE_CONFIG=len(labels)), pytest.raises(epifuse.Error, match=labels[0]):
        program.explain(arguments, {}, "sm_90a")


@pytest.mark.gpu
def test_tuning_on_a_gpu_is_safe_in_place(capfd):
    a, b, x = (tensor.cuda() for tensor in operands(1000, 1544, 128))
    want = a @ b + x
    with environment(EPIFUSE_LOG="tune"):
        epifuse.fuse(ADD, tune=True)(a, b, x, out=(x,))
    log = capfd.readouterr().err
    assert torch.equal(x, want)
    assert "chosen" in log
    assert "disagrees" not in log
