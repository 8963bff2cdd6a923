"""2:4 sparse weights in a program. Small integers make every result exact."""

import re

import pytest
import sparse_cases
import torch
import torch.nn.functional as F
from sparse_cases import CASES, PATTERNS, assert_exact, bf16, e4m3, pruned, whole
from test_kernel_builds import assert_clean
from test_products import meta

import epifuse
from epifuse.ops import unpack_sparse

SPARSE_WGMMA = "wgmma.mma_async.sp"
METADATA_IS_COPIED = ("stepped_rows",)  # its rows start inside a warp's 16


@epifuse.fuse(out_dtype=torch.float32)
def linear(x, values, metadata):
    return F.linear(x, unpack_sparse(values, metadata))


def test_the_format_is_the_documented_one():
    weight = torch.zeros(2, 136, dtype=bf16)
    weight[1, :8] = torch.tensor([0, 5, 0, 7, 3, 0, 0, 0])
    weight[1, 132:] = torch.tensor([0, 0, 1, 2])
    values, metadata = epifuse.pack_sparse(weight)
    assert (values.shape, metadata.shape, metadata.dtype) == ((2, 68), (2, 2, 16), torch.uint8)
    assert values[1, :4].tolist() == [5, 7, 3, 0]
    assert metadata[0, 1, 0] == 0b0100_1101
    assert metadata[1, 1, 0] == 0b1110_0100


@pytest.mark.parametrize("dtype", [bf16, torch.float16, torch.float32, e4m3, torch.int8])
def test_each_of_the_eleven_patterns_comes_back(dtype, device):
    assert len(PATTERNS) == 11
    weight = (PATTERNS * torch.tensor([1, -2, 3, -4])).flatten().repeat(3, 1).to(dtype).to(device)
    values, metadata = epifuse.pack_sparse(weight)
    nibbles = torch.stack([metadata & 15, metadata >> 4])
    assert ((nibbles & 3) < (nibbles >> 2)).all()
    assert_exact(linear(torch.eye(44, device=device).to(dtype), values, metadata), weight.cpu().double().T)


def test_a_weight_that_is_not_sparse_is_refused_by_its_first_crowded_four():
    weight = pruned(5, 64)
    weight[3, 8:12] = torch.tensor([1, 0, float("nan"), 2])
    weight[4, 0:4] = 1
    with pytest.raises(epifuse.OperandError, match=re.escape("weight[3, 8:12] is [1.0, 0.0, nan, 2.0]")):
        epifuse.pack_sparse(weight)


@pytest.mark.parametrize("weight", [torch.zeros(8), torch.zeros(2, 8, dtype=torch.float64), [[0, 0, 1, 1]]])
def test_only_a_matrix_is_packed(weight):
    with pytest.raises(epifuse.OperandError, match="pack_sparse takes"):
        epifuse.pack_sparse(weight)


@pytest.mark.parametrize(
    ("values", "metadata", "wanted"),
    [
        (meta(8, 33), meta(1, 8, 16, dtype=torch.uint8), "K a multiple of 4"),
        (meta(8, 128), meta(1, 8, 16, dtype=torch.uint8), "uint8[2, 8, 16]"),
        (meta(8, 32), meta(1, 8, 16, dtype=torch.int8), "uint8[1, 8, 16]"),
    ],
)
def test_operands_in_another_format_are_refused(values, metadata, wanted):
    with pytest.raises(epifuse.OperandError, match=re.escape(wanted)):
        linear.emit(meta(4, 2 * values.shape[1]), values, metadata, arch="sm_90a")


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        ("[2], None", "four_steps"),
        ("[2, 4], [1]", "row_steps"),
        ("[-2], [1]", "row_steps"),
        ("[8], [1]", "out of bounds"),
    ],
)
def test_steps_that_do_not_suit_the_tensors_are_refused(steps, wanted):
    program = epifuse.fuse(f"def f(x, values, metadata): return F.linear(x, unpack_sparse(values, metadata, {steps}))")
    with pytest.raises(epifuse.Error, match=wanted):
        program(whole(3, 8), whole(2, 4), torch.full((2,), 0x44, dtype=torch.uint8))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (3, 0, 8), (3, 8, 0), (1, 1, 4)])
def test_sizes_of_zero_and_one(m, n, k, device):
    x, weight = whole(m, k), pruned(n, k)
    assert_exact(linear(x.to(device), *epifuse.pack_sparse(weight.to(device))), x.double() @ weight.double().T)


@pytest.mark.parametrize("name", CASES)
def test_the_bits_of_the_dense_product(name, device):
    sparse_cases.check(name, device)
    arguments, wanted = sparse_cases.prepare(name, device)
    program = sparse_cases.program(CASES[name])
    assert_exact(program.reference(*arguments), wanted)
    source = program.emit(*arguments, arch="sm_90a")
    assert (SPARSE_WGMMA in source) == CASES[name].is_fast
    assert ("epifuse_prepare" not in source) == (CASES[name].is_fast and name not in METADATA_IS_COPIED)


@pytest.mark.parametrize("name", CASES)
def test_the_bits_of_the_dense_product_on_the_twin(name, on_twin):
    on_twin(sparse_cases.check, name, "cpu")


def test_the_portable_kernel_takes_the_slow_route(on_twin):
    on_twin(sparse_cases.check, "odd", "cpu", "portable")


def check_configuration(name, device, pattern):
    label = next(label for label in sparse_cases.labels(name, device) if re.fullmatch(pattern, label))
    sparse_cases.check(name, device, label=label)


@pytest.mark.parametrize("where", ["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("one_row", r"64x.*-k[3-9]"),  # some split starts in the middle of a panel
        ("one_row_fp8", r".*-parts.*-k\d"),
        ("few_rows", r".*-b2.*"),
        ("stepped", r"128x192-pingpong.*-shareB"),
        ("stepped_fp8", r".*-parts.*-k\d"),
        ("bias", r"128x192-pingpong.*-shareB"),
        ("bias", r"256x192-coop.*-shareA"),
        ("column_major_3d", r"192x128-pingpong.*"),
        ("interleaved", r"128x256-coop-parts.*"),
        ("fp8", r"256x128-coop.*-shareB"),
        ("fp8_fast", r"192x192-coop-parts.*"),
    ],
)
def test_other_configurations(name, pattern, where, request):
    if where == "twin":
        request.getfixturevalue("on_twin")(check_configuration, name, "cpu", pattern)
    else:
        check_configuration(name, "cuda", pattern)


def check_strange_operands(device):
    x, weight = whole(20, 256).to(device), pruned(72, 256).to(device)
    values, metadata = epifuse.pack_sparse(weight)
    wanted = x.cpu().double() @ weight.cpu().double().T
    # TMA can read neither, so both are copied first.
    assert_exact(linear(x, values.T.contiguous().T, metadata.mT.contiguous().mT), wanted)
    # A nibble whose places do not ascend spoils its own row of the weight, and nothing else.
    metadata[:, 5] = torch.arange(16, device=device) * 17
    got = linear(x, values, metadata)
    assert_exact(got[:, 6:], wanted[:, 6:])


def test_other_strides_and_bad_metadata(device):
    check_strange_operands(device)


def test_other_strides_and_bad_metadata_on_the_twin(on_twin):
    on_twin(check_strange_operands, "cpu")


def test_gradients_reach_the_input_and_the_kept_values():
    x, weight = whole(6, 16).requires_grad_(), pruned(8, 16)
    values, metadata = epifuse.pack_sparse(weight)
    values.requires_grad_()
    got = torch.autograd.grad(linear(x, values, metadata).sum(), (x, values))
    assert_exact(got[0], weight.double().sum(0).expand(6, -1))
    kept = epifuse.pack_sparse(x.detach().sum(0) * (weight != 0))[0]
    assert got[1][values != 0].sum() == kept.sum()


@pytest.mark.parametrize(("dtype", "fast_accum", "rows"), [(bf16, False, 4608), (e4m3, False, 4608), (e4m3, True, 16)])
def test_kernels_keep_their_speed(dtype, fast_accum, rows):
    text = "def f(x, v, m, bias): return F.gelu(F.linear(x, unpack_sparse(v, m), bias), approximate='tanh')"
    operands = meta(rows, 3072, dtype=dtype), meta(12288, 1536, dtype=dtype), meta(24, 12288, 16, dtype=torch.uint8)
    program = epifuse.fuse(text, fast_accum=fast_accum)._program
    logs = program.compiler_logs((*operands, meta(12288)), {}, "sm_90a")
    assert len(logs) == 1
    assert_clean(logs)
