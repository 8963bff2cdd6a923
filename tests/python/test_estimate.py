"""What the cost model says of whole calls. bench/configurations.py compares it with the clock."""

import pytest
import torch

import epifuse

M, N, K = 2048, 4096, 1024


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def estimate(body, a=None, b=None, out=None, **options):
    operands = meta(M, K) if a is None else a, meta(N, K).T if b is None else b
    fused = epifuse.fuse(f"def f(accum): return {body}", **options)
    return fused._program.estimate(operands, {} if out is None else {"out": out}, "sm_90a")


@pytest.mark.parametrize("rows", [1, 300, M])
def test_a_bare_store_costs_what_the_product_does(rows):
    bare = estimate("accum", meta(rows, K))
    assert bare.microseconds == pytest.approx(bare.product_microseconds)
    assert (bare.kernels, bare.repack_microseconds, bare.sweep_microseconds) == (1, 0, 0)
    assert (bare.temporary_bytes, bare.scattered_bytes, bare.sms) == (0, 0, 132)


@pytest.mark.parametrize(
    "body", ["gelu(accum), accum", "accum.chunk(2, -1)[0] * accum.chunk(2, -1)[1]", "accum.sum(0)"]
)
def test_the_products_time_does_not_depend_on_the_epilogue(body):
    assert estimate(body).product_microseconds == pytest.approx(estimate("accum").product_microseconds)


def test_a_reduction_adds_a_sweep_and_no_temporary():
    summed = estimate("accum, accum.sum(0)")
    assert (summed.kernels, summed.temporary_bytes) == (2, 0)
    assert 0 < summed.sweep_microseconds < summed.microseconds - summed.product_microseconds + 1e-6


def test_an_operand_that_tma_cannot_read_adds_a_repack():
    odd = estimate("accum", meta(M, K + 1)[:, 1:])
    assert odd.kernels == 2
    assert odd.repack_microseconds > 0
    assert odd.microseconds == pytest.approx(odd.product_microseconds + odd.repack_microseconds)


def test_rows_that_start_inside_a_sector_cost_time():
    misaligned = estimate("accum", meta(M, K + 8)[:, :K], meta(N, K + 8)[:, :K].T)
    assert misaligned.kernels == 1
    assert misaligned.microseconds > 1.1 * misaligned.product_microseconds


def test_slow_routes_are_counted_in_bytes():
    assert estimate("accum.reshape(-1)[3:].reshape(-1, 5).T", meta(M + 3, K), meta(N + 2, K).T).temporary_bytes > 0
    assert estimate("accum", out=meta(M, N, 3)[..., 0]).scattered_bytes == 2 * M * N


def test_fewer_sms_take_longer():
    half = estimate("accum", max_sms=66)
    assert half.sms == 66
    assert half.microseconds > 1.4 * estimate("accum").microseconds


def test_explain_gives_the_predicted_time():
    text = epifuse.fuse("def f(accum): return accum").explain(meta(M, K), meta(N, K).T)
    assert "predicted" in text
