"""The host twin itself: a hand-written kernel is exact on it, and each bug planted in that kernel is named."""

import ctypes
import struct
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p

import pytest
import torch

import twin

M, N, K = 200, 140, 176
TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "tf32": torch.float32,
}
BUGS = {
    "kNoWaitForEmpty": "has had its 1 arrivals|still in flight|has yet to read",
    "kNoWaitForFull": "has had its 1 arrivals|still in flight|has yet to read",
    "kEarlyRelease": "a TMA load overwrites .* has yet to read",
    "kNoWaitForStore": "a shared store overwrites .* has yet to read",
    "kWrongByteCount": r"(?s)deadlock.*warp 4 .*lacks 0 of 1 arrivals and 16 bytes.*line \d+: .*kFull",
    "kTooManyRegisters": "(?s)deadlock.*registers that no warp gives up",
    "kNoClusterSync": "no barrier has been initialised",
    "kEarlyExit": "which has exited",
    "kExitWhileStoring": "exits with TMA stores pending",
    "kNoProxyFence": "no fence_async_shared",
    "kNoWarpSync": "races with a write|has yet to read",
    "kPeekAtNeighbour": "races with a (read|write) by warp",
    "kNoWgmmaFence": "no wgmma_fence",
    "kNoWaitForKernel": "before wait_for_previous_kernel",
    "kOddOrigin": "no multiple of 16 bytes",
    "kMisalignedBox": "not aligned to 1024 bytes",
    "kBeyondShared": "outside the .* of shared memory|overlaps the barrier",
    "kBeyondVector": r"(?s)reads 8 bytes out of bounds.*line \d+: const auto bias",
    "kOddVector": "misaligned access to 8 bytes",
}


class TwinError(Exception):
    pass


def call(name, *arguments):
    if result := getattr(twin.library(), name)(*arguments):
        text = c_char_p()
        twin.library().cuGetErrorString(result, byref(text))
        raise TwinError(text.value.decode())


def load_kernel(operand, swizzle, k_major, bug):
    source = f"""
        namespace epifuse::device {{
        enum Bug {{ kNone, {", ".join(BUGS)} }};
        using Operand = {operand};
        using Sum = {"i32" if operand == "i8" else "float"};
        constexpr int kSwizzle = {swizzle}, kKMajor = {int(k_major)}, kBug = {bug};
        }}
        {(twin.FOLDER / "specimen.cu").read_text()}"""
    program, module, kernel, size = c_void_p(), c_void_p(), c_void_p(), c_size_t()
    call("nvrtcCreateProgram", byref(program), source.encode(), b"", 0, None, None)
    failed = twin.library().nvrtcCompileProgram(program, 0, None)
    call("nvrtcGetProgramLogSize" if failed else "nvrtcGetCUBINSize", program, byref(size))
    output = ctypes.create_string_buffer(size.value)
    call("nvrtcGetProgramLog" if failed else "nvrtcGetCUBIN", program, output)
    call("nvrtcDestroyProgram", byref(program))
    assert not failed, output.value.decode()
    call("cuLibraryLoadData", byref(module), output, None, None, 0, None, None, 0)
    call("cuLibraryGetKernel", byref(kernel), module, b"specimen")
    call("cuKernelSetAttribute", 8, 64 << 10, kernel, 0)
    return kernel


def tensor_map(matrix, box, swizzle=16):
    encoded = torch.zeros(128, dtype=torch.uint8)
    kind = {1: 0, 2: 1, 4: 2}[matrix.element_size()]
    sizes = (c_uint64 * 3)(matrix.shape[1], matrix.shape[0], 1)
    strides = (c_uint64 * 2)(matrix.stride(0) * matrix.element_size(), 0)
    layout = (sizes, strides, (c_uint * 3)(*box, 1), (c_uint * 3)(1, 1, 1), 0, swizzle.bit_length() - 5, 0, 0)
    call("cuTensorMapEncodeTiled", c_void_p(encoded.data_ptr()), kind, 3, c_void_p(matrix.data_ptr()), *layout)
    return encoded.numpy().tobytes()


def launch(kernel, parameters, shared_bytes):
    dependent = ctypes.create_string_buffer(struct.pack("i4xI60x", 6, 1))
    config = struct.pack("7IPPI4x", 4, 1, 1, 256, 1, 1, shared_bytes, 0, ctypes.addressof(dependent), 1)
    call("cuCtxPushCurrent_v2", c_void_p(1))
    try:
        call("cuLaunchKernelEx", config, kernel, (c_char_p * 1)(parameters.ljust(512, b"\0")), None)
    finally:
        call("cuCtxPopCurrent_v2", None)


def check_specimen(operand="bf16", swizzle=128, k_major=True, bug="kNone", seeds=2):
    torch.manual_seed(0)
    dtype, sum_type = TYPES[operand], torch.int32 if operand == "i8" else torch.float32
    a, b, bias = torch.randint(-3, 4, (M, K)), torch.randint(-3, 4, (N + 4, K)), torch.randint(-3, 4, (N,))
    wanted = (a @ b[:N].T + bias).to(sum_type)
    kernel = load_kernel(operand, swizzle, k_major, bug)

    memory = twin.Memory()
    stored = [memory.add((x if k_major else x.T).to(dtype).contiguous(), writable=False) for x in (a, b)]
    bias = memory.add(bias.to(sum_type), writable=False)
    out = memory.add(torch.empty_like(wanted), writable=True)
    box = (swizzle // dtype.itemsize, 64 if k_major else 32)
    maps = [*(tensor_map(x, box, swizzle) for x in stored), tensor_map(out, (64, 16))]
    shared_bytes = 4 * 64 * (swizzle if k_major else 64) + 64 * 64 * 4 + 32
    try:
        for seed in range(seeds):
            twin.library().twin_seed(seed)
            out.fill_(-999)
            launch(kernel, b"".join(maps) + struct.pack("Pii", bias.data_ptr(), N, K), shared_bytes)
            assert torch.equal(out, wanted)
    finally:
        memory.clear()


@pytest.mark.parametrize(
    ("operand", "swizzle", "k_major"),
    [
        ("bf16", 128, True),
        ("e4m3", 64, True),
        ("e5m2", 32, True),
        ("i8", 128, True),
        ("tf32", 64, True),
        ("f16", 128, False),
        ("bf16", 64, False),
        ("f16", 32, False),
    ],
)
def test_a_sound_kernel_is_exact(operand, swizzle, k_major):
    check_specimen(operand, swizzle, k_major)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(bug):
    with pytest.raises(TwinError, match=BUGS[bug]):
        check_specimen(bug=bug, seeds=8)


@pytest.mark.parametrize(
    ("matrix", "box", "swizzle", "complaint"),
    [
        (torch.zeros(8, 64)[:, 1:], (16, 8), 16, "address"),
        (torch.zeros(8, 65), (16, 8), 16, "stride of 260 bytes"),
        (torch.zeros(8, 64), (16, 257), 16, "size of 257"),
        (torch.zeros(8, 64), (6, 8), 16, "rows of 24 bytes"),
        (torch.zeros(8, 64), (64, 8), 128, "swizzle of 128"),
    ],
)
def test_tensor_maps_keep_the_drivers_rules(matrix, box, swizzle, complaint):
    with pytest.raises(TwinError, match=complaint):
        tensor_map(matrix, box, swizzle)
