"""The generated kernels, on the host twin. tests/twin/run.py runs more: any case, configuration, GPU and order."""

import re

import pytest

import twin
from epifuse import _core
from random_cases import random_program
from spec import Call, Program, bf16, e4m3, f32, gemm

CASES = {
    "/".join(key): case
    for key, case in twin.acceptance().load(twin.ACCEPTANCE).items()
    if isinstance(case, Program) and not case.error and not case.options.get("tune")
}
# The two back ends print the same epilogues, and differ in how they load and store.
PORTABLE_CASES = [
    name for name in CASES if re.match("operands/(?!fp8_long)|groups/(swiglu|qkv|rope)|views/transposed", name)
]

# Ragged in every dim, with staged inputs, vectors, two outputs and both kinds of partial sums.
BUSY = "h = accum + bias + x\nreturn h, relu(h).float(), h.amax(0), h.sum(1)"
SWEPT = {
    "bf16": Program("", BUSY, gemm(bf16, 270, 296, 520, bias=bf16(296), x=bf16(270, 296)), [bf16, f32, f32, f32]),
    "bf16_mn_major": Program("", "return accum", Call(bf16(264, 136, strides=(1, 264)), bf16(136, 264))),
    "few_rows": Program("", "return accum", gemm(bf16, 5, 200, 1100)),
    "promoted_fp8": Program("", "return accum.float()", gemm(e4m3, 270, 272, 400), [f32]),
}


def check_case(name, backend=None):
    """Cases go to the twin's process by name, since some hold lambdas."""
    return twin.check(CASES[name], backend)


@pytest.fixture(scope="module")
def on_twin(tmp_path_factory):
    with twin.process(cache=tmp_path_factory.mktemp("cache")) as call:
        yield call


@pytest.mark.parametrize(
    ("backend", "name"), [("hopper", name) for name in CASES] + [("portable", name) for name in PORTABLE_CASES]
)
def test_acceptance_case(on_twin, backend, name):
    assert on_twin(check_case, name, backend) > 0


@pytest.mark.parametrize("seed", range(40))
def test_random_program_in_any_configuration(on_twin, seed):
    case, backend = random_program(seed), ["hopper", "portable"][seed % 2]
    labels = on_twin(twin.configurations, case, backend)
    assert on_twin(twin.check, case, backend, labels[seed // 2 % len(labels)], seed) > 0


def covering(labels):
    """Few labels that show every tile, and every two of schedule, blocks, sharing and splitting that go together."""
    seen, chosen = set(), []
    for label in labels:
        tile, *words = label.split("-")
        traits = [re.sub(r"\d+", "", word) for word in words]
        shown = {tile} | {(first, second) for first in traits for second in traits}
        if not shown <= seen:
            seen |= shown
            chosen.append(label)
    return chosen


@pytest.mark.parametrize(
    ("backend", "name"), [("hopper", name) for name in SWEPT] + [("portable", "bf16"), ("portable", "bf16_mn_major")]
)
def test_each_tile_and_schedule(on_twin, backend, name):
    for seed, label in enumerate(covering(on_twin(twin.configurations, SWEPT[name], backend))):
        print(label)
        assert on_twin(twin.check, SWEPT[name], backend, label, seed) > 0


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_other_gpus_run_within_their_shared_memory(capability, tmp_path):
    names = ["pointwise/most_inputs_and_outputs", "reductions/fp8_output_and_amax", "groups/softmax_over_a_narrow_n"]
    with twin.process(capability=capability, cache=tmp_path) as call:
        for name in names:
            assert call(check_case, name) > 0
        # The tile of large products, which has the largest ring.
        label = next(
            label for label in call(twin.configurations, SWEPT["bf16"]) if label.startswith("256x128-portable")
        )
        assert call(twin.check, SWEPT["bf16"], None, label) > 0


@pytest.mark.parametrize("label", ["128x64-coop-s8-shareA", "128x64-coop-s8-shareB", "128x64-pingpong-s8"])
def test_rows_past_the_end_of_a_reach_no_result(on_twin, label):
    """They are not loaded, and the twin's shared memory starts as NaN."""
    for rows in (257, 330):
        case = Program("", "return accum, accum.sum(0)", gemm(bf16, rows, 72, 64), [bf16, f32])
        assert on_twin(twin.check, case, "hopper", label) > 0


def test_short_kernels_take_turns_on_few_sms(on_twin):
    repacked = Call(bf16(130, 150, strides=(151, 1)), bf16(150, 600))
    case = Program("", "return accum.sum(0), accum.amax(1)", repacked, [f32, f32], {"max_sms": 2})
    assert on_twin(twin.check, case) == 2 * 3  # two runs of a repack, the GEMM and a sweep


def test_a_chain_of_reductions_keeps_its_values(on_twin):
    step = "y = tanh(y - y.mean(-1, keepdim=True) * w) + x.view(70, 3, 40)\nz = z + y.amax(-1, keepdim=True)\n"
    body = f"y = accum.view(70, 3, 40)\nz = y\n{step * 5}return y, z"
    assert on_twin(twin.check, Program("", body, gemm(bf16, 70, 120, 64, w=f32(40), x=bf16(70, 120)))) > 0


def count_compiles(case, backend, label):
    before = _core.compile_count()
    twin.check(case, backend, label)
    return _core.compile_count() - before


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_new_sizes_strides_and_scalars_compile_nothing(on_twin, backend):
    def case(m, n, k, padding, alpha):
        a, b = bf16(m, k, strides=(k + padding, 1)), bf16(k, n, strides=(1, k + padding))
        call = Call(a, b, scale=bf16(m, 1), x=bf16(m, n, strides=(n + padding, 1)), alpha=alpha)
        return Program("", "h = alpha * accum * scale - x\nreturn h, h.amin(1)", call, [bf16, f32])

    first = case(200, 328, 72, 0, 0.5)
    label = on_twin(twin.configurations, first, backend)[0]
    assert on_twin(count_compiles, first, backend, label) > 0
    for other in [case(333, 328, 72, 0, 0.5), case(200, 520, 200, 0, 0.5), case(256, 512, 64, 24, -2.0)]:
        assert on_twin(count_compiles, other, backend, label) == 0
