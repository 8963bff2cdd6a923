"""What only a real GPU shows: graphs, streams, threads, processes, races and great sizes."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import epifuse

pytestmark = pytest.mark.gpu
BACKENDS = pytest.mark.parametrize("backend", ["auto", "portable"])
ADD = "def add(accum, x): return accum + x"
PAUSE = 100_000_000  # clock cycles: long enough for the host to queue all that follows


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="cuda")


def integers(*shape):
    """So small that a product with K = 64, plus one of them, is exact in bfloat16."""
    return torch.randint(-1, 2, shape, dtype=torch.bfloat16, device="cuda")


@pytest.fixture(autouse=True)
def _release():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("start", ["warm", "cold", "cold_and_asked_to_tune"])
def test_graph_replays_with_a_scalar_set_after_capture(start):
    # The name makes each start a program of its own, which no cache has seen.
    text = f"def {start}(accum, s):\n    {start} = accum * s\n    return {start}, accum.sum(1)"
    fused = epifuse.fuse(text, tune=start.endswith("tune"))
    a, b, s = ones(136, 64), ones(64, 72), ones(dtype=torch.float32)
    if start == "warm":
        fused(a, b, s)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scaled, sums = fused(a, b, s)
    s.fill_(2)
    for _ in range(3):
        scaled.zero_()
        sums.zero_()
        graph.replay()
        assert scaled.unique().tolist() == [128]
        assert sums.unique().tolist() == [4608]


def test_split_k_under_replay_and_on_two_streams():
    fused = epifuse.fuse("def f(accum): return accum.float(), accum.sum()")
    a, b = integers(16, 16384), integers(16384, 128)
    want = (a.double() @ b.double()).float()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fused(a, b)
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(PAUSE)
    for _ in range(50):
        captured[0].zero_()
        graph.replay()
        results.append([x.clone() for x in captured])
        for stream in streams:
            with torch.cuda.stream(stream):
                results.append(fused(a, b))
    torch.cuda.synchronize()
    assert all(torch.equal(product, want) and total == want.sum() for product, total in results)


def test_each_call_uses_the_current_stream():
    add, a, b, x = epifuse.fuse(ADD), ones(64, 64), ones(64, 64), ones(64, 64)
    add(a, b, x)
    for value in (2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(PAUSE)
            x.fill_(value)
            assert add(a, b, x).unique().tolist() == [64 + value]


def test_host_operand_beside_gpu_ones_is_refused():
    with pytest.raises(epifuse.OperandError, match="x"):
        epifuse.fuse(ADD)(ones(8, 8), ones(8, 8), torch.ones(8))


def test_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    add, here = epifuse.fuse(ADD), ones(64, 64)
    there = here.to("cuda:1")
    for x in (here, there):
        result = add(x, x, x)
        assert (result.device, result.unique().tolist()) == (x.device, [65])
    assert torch.cuda.current_device() == 0
    with pytest.raises(epifuse.OperandError):
        add(here, here, there)


def test_first_cuda_call_of_eight_threads_at_once():
    fused = epifuse.fuse("def threaded(accum, i):\n    threaded = accum + i\n    return threaded")
    a, b, barrier = ones(200, 64), ones(64, 136), threading.Barrier(8)
    targets = [ones(200, 136) for _ in range(8)]

    def work(i):
        barrier.wait(timeout=60)
        fused(a, b, i, out=(targets[i],))  # PyTorch has made no context current on this thread
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([fused(a, b, i) for _ in range(20)]).unique().tolist()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[64 + i] for i in range(8)]
    assert [target.unique().item() for target in targets] == [64 + i for i in range(8)]


def test_forked_and_spawned_workers(tmp_path):
    script = """
        import multiprocessing, torch, epifuse

        def work(fused):
            try:
                x = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda") if inherited is None else inherited
                return fused(x, x, 1).unique().item()
            except (epifuse.DeviceError, RuntimeError) as error:
                return "spawn" in str(error)

        def in_worker(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply(work, (fused,))

        inherited = None
        if __name__ == "__main__":
            fused = epifuse.fuse("def add(accum, x): return accum + x")
            before = in_worker("fork")
            inherited = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
            print(before, work(fused), in_worker("fork"), in_worker("spawn"))
    """
    path = tmp_path / "workers.py"
    path.write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=90)
    assert done.stdout.split() == ["65.0", "65.0", "True", "65.0"], done.stderr


@pytest.mark.parametrize("writer", ["epifuse", "torch"])
def test_what_the_previous_kernel_wrote_is_never_stale(writer):
    write = epifuse.fuse(ADD)
    count = epifuse.fuse("def count(accum, s, bias, want, errors): return errors + (accum * s + bias != want)")
    a, b = ones(256, 64), ones(64, 256)
    written, errors = ones(256, 256, dtype=torch.float32), ones(256, 256, dtype=torch.int32).zero_()
    scale, bias = written[-1, -1], written[-1]
    for i in range(10_000):
        if i % 250 == 0:  # kernels overlap only when they are already queued
            torch.cuda.synchronize()
            torch.cuda._sleep(PAUSE // 4)
        if writer == "epifuse":
            write(a, b, float(i), out=(written,))
        else:
            written.fill_(64 + i)
        count(a, b, scale, bias, 65.0 * (64 + i), errors, out=(errors,))
    assert errors.sum().item() == 0
    assert count(a, b, scale, bias, 0.0, errors).unique().tolist() == [1]


def test_2000_runs_beside_a_busy_stream_are_exact():
    fused = epifuse.fuse("def f(accum, R): return accum + R, relu(accum)")
    a, b, r, noise = integers(8192, 64), integers(64, 8192), integers(8192, 8192), integers(2048, 2048)
    want = torch.stack([a @ b + r, (a @ b).relu()])
    got, wrong, busy = torch.empty_like(want), ones(dtype=torch.bool).zero_(), torch.cuda.Stream()
    for _ in range(2000):
        got.fill_(torch.nan)
        busy.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(busy):
            noise @ noise
        fused(a, b, r, out=got.unbind())
        wrong |= (got != want).any()
    assert not wrong.item()


def test_call_after_out_of_memory_works():
    add, tall = epifuse.fuse(ADD), ones(2**20, 8)
    with pytest.raises(epifuse.DeviceError, match="smaller operands"):
        add(tall, tall.T, 1)
    assert add(tall[:64], tall[:64].T, 1).unique().tolist() == [9]


def test_row_logsumexp_never_stores_its_logits():
    a = torch.randn(4096, 2048, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(128256, 2048, dtype=torch.bfloat16, device="cuda").mul_(2048**-0.5)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = epifuse.fuse("def f(accum): return accum.logsumexp(-1)")(a, weight.T)
    assert torch.cuda.max_memory_allocated() - before <= 64 << 20
    want = (a[31::32].float() @ weight.float().T).logsumexp(-1)
    torch.testing.assert_close(result[31::32], want, rtol=1e-5, atol=0)


@BACKENDS
def test_output_of_more_than_2_to_the_31_elements(backend):
    m, n = 66_001, 32_776
    a, b, bias = integers(m, 64), integers(64, n), integers(m, 1)
    result = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device="cuda")
    epifuse.fuse(ADD, backend=backend)(a, b, bias, out=(result,))
    assert (m - 300) * n > 2**31
    for rows in (slice(300), slice(-1000, None)):
        assert torch.equal(result[rows], a[rows] @ b + bias[rows])
