"""The CUTLASS printer and back end. A build takes about a minute, so two are made here and the rest only on a GPU."""

import ctypes
import dataclasses
import re
from pathlib import Path

import evt_model
import pytest
import torch

import commands
import epifuse
import run
import twin
from spec import Call, K, M, N, Program, bf16, boolean, e4m3, f16, f32, gemm, i32, i64

# Nearly all of the corners are beyond EVT.
ACCEPTANCE = [case for (group, _), case in run.load(Path(run.__file__).parent).items() if group != "corners"]
CASES = {case.name: case for case in ACCEPTANCE if isinstance(case, Program)} | {
    case.name: case
    for case in [
        Program(
            "negative_and_repeated_constants",
            "return (accum * -2 + -2) * -2 - 0.5, maximum(accum, -math.inf) * 1e-7 + -0.5",
            gemm(bf16, 264, 264, 4096),
        ),
        Program(
            "shared_integers_keep_every_bit",
            "z = relu(accum)\nbig = z.to(int32) + 16777217\nreturn z + z, big, big * count + big, (big % 2) * z",
            gemm(count=i64(M, 1)),
            [f16, i32, i64, f16],
        ),
        Program(
            "work_after_reductions_of_batches",
            """
            y = accum * gate + x
            return y, y.sum((0, 1)), rsqrt(y.square().mean(-1) + eps) * w, y.amin((1, 2)), y.amax().half()
            """,
            Call(f16(3, 136, K), f16(K, 264), gate=f16(3, 1, 264), x=f16(136, 264), eps=0.5, w=f32(136)),
            [f16, f32, f32, f32, f16],
        ),
        Program(
            "logsumexp_of_masked_inputs",
            "x = accum * 8 + mask\nreturn x.logsumexp(-1), x.logsumexp(0)",
            gemm(bf16, mask=f32(M, N, data=lambda m, n: torch.where(n < 2 * m, -torch.inf, 0))),
            [f32, f32],
        ),
        Program(
            "every_visitor",
            """
            y = where(keep, relu(alpha * accum * s + C) + aux * row - col + odd, -1.5)
            return y, (y * 2).to(float8_e4m3fn).T, y > 0, y.amax(0), y.mean(1)
            """,
            gemm(
                bf16,
                208,
                336,
                keep=boolean(336),
                alpha=0.5,
                s=f32(data=[2]),
                C=bf16(208, 336),
                aux=f32(208, 336),
                row=bf16(336),
                col=f32(208, 1),
                odd=i64(208, 336),
            ),
            [bf16, e4m3, boolean, f32, f32],
        ),
    ]
}


def toolchain():
    """nvcc and CUTLASS's folder, as `epifuse info` finds them."""
    found = dict(re.findall(r"^(nvcc|CUTLASS) +(.*)", commands.epifuse("info"), re.MULTILINE))
    for what in found.values():
        if what.startswith("not available"):
            pytest.skip(what)
    return found["nvcc"], found["CUTLASS"]


def source_of(name, call=0):
    case = CASES[name]
    a, b, inputs, out = run.arguments(case.call_list[call], "cpu")
    return evt_model.source_of(epifuse.fuse(case.source, **case.options), a, b, **inputs, **out)


def visitors_of(source):
    return re.findall(r"= fusion::Sm90(\w+)", source)


def emit(program, words, status=0):
    return commands.epifuse(f"emit - --target cutlass {words}", status, input=program)


# Cases with a call that EVT cannot express, and a word of the reason.
REFUSED = {
    name: reason
    for reason, names in {
        "one at a time|stack or cat": """swiglu_halves swiglu_interleaved swiglu_keeps_its_input pairs_by_unbind
            swiglu_backward_halves swiglu_backward_interleaved rope_on_neighbours rope_on_halves qkv_in_thirds
            qkv_with_fewer_keys""",
        "feeding back": "rmsnorm_for_each_head fp8_scales_for_each_128_columns softmax_over_a_narrow_n",
        "one stride each": """batches rows_split_into_samples gate_for_each_sample heads_come_before_tokens
            reduction_through_a_view""",
        "arange": "masks_from_positions logsumexp_of_masked_rows cross_entropy",
        "the batch alone": "over_batches",
        "one batch stride": "batches_that_broadcast",
        "16-bit or 8-bit": "fp32_keeps_its_accuracy tf32",
        "16 bytes|along K": """fp8_with_row_major_b int8_dequantised odd_sizes one_row aligned_and_then_offset
            zero_and_wide_strides""",
        "empty": "empty_k empty_m_or_n",
    }.items()
    for name in names.split()
}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.error])
def test_the_source_computes_the_program_or_is_refused(name):
    case = CASES[name]
    fused = epifuse.fuse(case.source, **case.options)
    torch.manual_seed(0)
    reasons = []
    for call in case.call_list:
        try:
            run.check_call(case, lambda *args, **kwargs: evt_model.call(fused, *args, **kwargs), call, "cpu")
        except (epifuse.ProgramError, epifuse.OperandError) as error:
            reasons.append(str(error))
    assert bool(reasons) == (name in REFUSED), reasons
    assert all(re.search(f"CUTLASS.*({REFUSED[name]})", reason) for reason in reasons), reasons


def test_a_value_added_to_itself_is_computed_once():
    source = source_of("value_added_to_itself")
    assert "cute::seq<0, 0>" in source
    assert visitors_of(source).count("AccFetch") == visitors_of(source).count("TopologicalVisitor") == 1


def test_a_tree_stays_a_tree():
    visitors = visitors_of(source_of("accum_returned_beside_tanh_bias"))
    assert {"EVT", "AuxStore", "ColBroadcast"} <= set(visitors)
    assert "TopologicalVisitor" not in visitors


def test_dead_branches_leave_nothing():
    assert not re.search("poison|ignored|Reduction", source_of("dead_code_and_unused_inputs"))


def test_each_kind_of_input_and_output_has_its_visitor():
    kinds = """AccFetch SrcFetch AuxLoad AuxStore RowBroadcast ColBroadcast ScalarBroadcast Compute RowReduction
        ColReduction EVT TopologicalVisitor"""
    assert set(visitors_of(source_of("every_visitor"))) == set(kinds.split())


def test_no_size_stride_or_number_is_baked_in():
    program = "def f(accum, x, s):\n    return (accum * s + x).mean(-2), accum"
    small, large = (
        emit(program, words).partition("// For the operands")[0]
        for words in ["f16:8x8 f16:8x16 x=f16:8x16 s=1.5", "f16:3x999x64 f16:3x64x256 x=f16:999x256 s=-7.0"]
    )
    assert small == large


def test_names_never_become_code():
    program = "def f(accum, int, é, è):\n    m = accum + int * é + è  # */ \\\n    return m"
    source = emit(program, "f16:8x8 f16:8x8 int=f16:8 é=1.0 è=2.0")
    fields = re.search(r"int64_t m, n, k, batch;(.*?)swizzle", source, re.DOTALL)[1]
    assert re.findall(r"(\w+);", fields) == ["a", "b", "in_int", "out_m", "in___", "in____2"]
    assert source.isascii()


PLAIN = "def f(accum):\n    return accum"


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (
            "--tile 128x256 --cluster 1x2",
            ["_128, cute::_256, cute::_128>", "_1, cute::_2, cute::_1>", "CooperativeFP8"],
        ),
        ("--schedule ping-pong", ["KernelTmaWarpSpecializedPingpongFP8FastAccum", "PersistentScheduler"]),
        ("--schedule stream-k --name my_gemm", ["StreamKScheduler", "int my_gemm(const my_gemm_arguments*"]),
    ],
)
def test_the_configuration_can_be_chosen(words, wanted):
    source = emit(PLAIN, f"e4m3:64x64 e5m2:64x64:T --fast-accum {words}")
    assert [text for text in wanted if text not in source] == []


def test_fp8_is_promoted_by_default():
    assert "KernelTmaWarpSpecializedCooperative;" in emit(PLAIN, "e4m3:64x64 e4m3:64x64:T")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--tile 100x100", "64, 128 or 256 rows"),
        ("--tile 256x256", "fit in registers"),
        ("--tile 64x64 --schedule stream-k", "only ping-pong"),
        ("--cluster two", "MxN"),
        ("--name 'a; b'", "C identifier"),
        ("--name tanh", "taken"),
        ("--name norm", "taken"),
        ("--arch sm_80", "sm_90a"),
    ],
)
def test_a_bad_configuration_is_refused(words, complaint):
    assert complaint in emit(PLAIN, f"f16:64x64 f16:64x64 {words}", status=2)


def test_visitors_alone():
    whole, alone = (emit(PLAIN + ".relu()", f"f16:64x64 f16:64x64 {flag}") for flag in ("", "--visitors-only"))
    assert visitors_of(alone) == visitors_of(whole)
    assert "fusion_arguments(const" in alone
    assert not re.search("CollectiveBuilder|extern", alone)
    assert alone.index("using Fusion") < alone.index("EPIFUSE_DEVICE") < len(alone) / 4


@pytest.mark.parametrize(
    ("b", "comment"), [("f16:64x32", "row-major [K, N], {1, *, *}"), ("f16:64x32:T", "column-major [K, N], {*, 1, *}")]
)
def test_the_struct_tells_bs_layout(b, comment):
    assert f"epifuse_tensor b;  // float16, {comment}" in emit(PLAIN, f"f16:64x64 {b}")


def computed_numbers(source, calls, folder):
    """What the source's own host code makes of each initialiser: its numbers, or None if it refuses."""
    struct = re.search(r"#ifndef EPIFUSE_TENSOR.*?\} epifuse_gemm_arguments;", source, re.DOTALL)[0]
    completed = re.search(r"struct Completed.*?using Arguments = \w+;", source, re.DOTALL)[0]
    shown = " << ' ' << ".join(f"x.{name}" for name in re.findall(r" (computed\w*) = 0;", completed))
    show = f"void show(Arguments x) {{ x.is_valid ? std::cout << {shown} << '\\n' : std::cout << '\\n'; }}"
    main = "".join(f"show(epifuse_gemm_arguments{{{call}}});" for call in calls)
    headers = "".join(f"#include <{name}>\n" for name in ("cmath", "cstdint", "iostream"))
    text = f"{headers}{struct}\n{completed}\n{show}\nint main() {{ {main} }}"
    commands.run("c++", "-std=c++20", "-xc++", "-", "-o", folder / "show", input=text)
    return [sorted(map(float, line.split())) or None for line in commands.run(folder / "show").stdout.splitlines()]


def test_the_entry_computes_counts_and_other_numbers(tmp_path):
    program = """def f(x, w, bias, s):
        y = (x @ w.T + bias) * x.shape[-1] ** -0.5 * (len(bias) // s) + s
        return y.T.mean(-1), y.flatten().mean()"""
    source = emit(program, "x=f16:64x64 w=f16:64x64 bias=f16:64 s=2")
    assert source.count("int64_t in_s") == 1
    calls = [f".m = 10, .n = 48, .k = 16, .batch = 1, .in_s = {s}" for s in (5, 0)]
    assert computed_numbers(source, calls, tmp_path) == [[0.25, 9, 10, 480], None]


def test_a_size_that_the_entry_cannot_tell_is_held_to_the_examples(tmp_path):
    source = emit("def f(accum): return accum / len(accum)", "f16:2x3x64x64 f16:64x64")
    calls = [f".m = 10, .n = 48, .k = 16, .batch = {batch}" for batch in (6, 12)]
    assert computed_numbers(source, calls, tmp_path) == [[2], None]


class Arguments(ctypes.Structure):
    """Of a kernel with two tensors besides A and B."""

    _fields_ = (
        *[(size, ctypes.c_int64) for size in ("m", "n", "k", "batch")],
        *[(tensor, ctypes.c_int64 * 4) for tensor in ("a", "b", "y", "z0")],
        *[(setting, ctypes.c_int64) for setting in ("swizzle", "max_sms")],
    )


def nvcc(source, folder, *flags):
    compiler, headers = toolchain()
    (folder / "kernel.cu").write_text(source)
    common = ["-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a"]
    done = commands.run(compiler, *common, "-I", headers, *flags, "kernel.cu", "-o", "kernel", cwd=folder, timeout=1200)
    assert "serialized" not in done.stderr
    return folder / "kernel"


def test_a_source_builds_and_its_entry_checks_its_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIFUSE_CUTLASS", "tile=64x64,cluster=1x1")
    library = ctypes.CDLL(nvcc(source_of("value_added_to_itself"), tmp_path, "-shared", "-Xcompiler=-fPIC"))
    library.epifuse_gemm_error.restype = ctypes.c_char_p

    def complaint(**changes):
        tensors = {"a": (16, K, 1, 0), "b": (16, K, 1, 0), "y": (16, N, 1, 0), "z0": (16, N, 1, 0)}
        arguments = Arguments(**{"m": M, "n": N, "k": K, "batch": 1} | tensors | changes)
        return library.epifuse_gemm_error(library.epifuse_gemm(ctypes.byref(arguments), None, 0, None)).decode()

    assert "Invalid Problem" in complaint(m=2**31)
    for changes in [{"z0": (18, N, 1, 0)}, {"y": (16, N + 1, 1, 0)}, {"b": (16, 1, N, 0)}, {"a": (0, K, 1, 0)}]:
        assert "Invalid Layout" in complaint(**changes)
    assert "Invalid Layout" in complaint(batch=2)  # whose results would overwrite one another


def test_every_visitor_compiles_with_no_float_atomics(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIFUSE_CUTLASS", "tile=64x64,cluster=1x1")
    assert nvcc(source_of("every_visitor"), tmp_path, "-c", "--keep").read_bytes().startswith(b"\x7fELF")
    atomics = re.findall(r"\b(?:atom|red)\.\S+", (tmp_path / "kernel.ptx").read_text())
    assert atomics
    assert all(atomic.endswith("u32") for atomic in atomics)


# Stands in for nvcc and the kernel: the library prints the arguments as the source's own struct lays them out.
FAKE_NVCC = r"""#!/bin/bash
[ "$1" = --version ] && exit
echo built >> "$0.log"
{ echo '#include <stdint.h>'; echo '#include <stdio.h>'
  sed -n '/^#ifndef EPIFUSE_TENSOR/,/^} epifuse_gemm_arguments/p' "$3"
  cat <<'END'
int epifuse_gemm_workspace_bytes(const void* args, size_t* bytes) { *bytes = 96; return 0; }
const char* epifuse_gemm_error(int status) { return "too tall"; }
int epifuse_gemm(const epifuse_gemm_arguments* x, void* workspace, size_t bytes, void* stream) {
  printf("%ld %ld %ld %ld; %ld %ld; %ld %ld; %g %ld; %ld; %d\n", x->m, x->n, x->k, x->batch, x->b.strides[0],
         x->b.strides[1], (long)x->in_v.data % 256, x->in_v.strides[1], x->in_s, x->in_i, x->max_sms,
         workspace && bytes == 96);
  return x->m > 100;
}
END
} | cc -shared -fPIC -x c - -o "$5"
"""


def test_the_back_end_builds_once_and_fills_in_the_arguments(tmp_path):
    for name, text in {"bin/nvcc": FAKE_NVCC, "include/cutlass/cutlass.h": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/nvcc").chmod(0o700)
    twin.library()
    paths = {"CUDA_HOME": tmp_path, "CUTLASS_PATH": tmp_path, "EPIFUSE_CACHE_DIR": tmp_path / "cache"}

    def run_with(a, status=0, **env):
        program = "def f(accum, v, s, i):\n    return (accum * s + v[8::2]).to(int32) + i"
        words = f"run - {a} f16:16x24:T v=f32:56 s=-1.5 i=7 --backend cutlass --max-sms 6"
        return commands.epifuse(words, status, paths | {"EPIFUSE_DRIVER": twin.PATH} | env, input=program)

    assert "40 24 16 3; 16 1; 32 2; -1.5 7; 6; 1" in run_with("f16:3x40x16")
    assert "could not run: too tall" in run_with("f16:200x16", status=1)
    assert (tmp_path / "bin/nvcc.log").read_text() == "built\n"
    assert "pip install --no-deps nvidia-cutlass" in run_with("f16:8x16", status=1, CUTLASS_PATH=tmp_path / "bin")
    assert "for Hopper" in run_with("f16:8x16", status=1, EPIFUSE_TWIN_CAPABILITY="80")


# Each is one build: the case, which of its calls, and the configuration. Run them with `pytest -n 20 -m gpu`.
ON_THE_GPU = [
    ("value_added_to_itself", slice(None), ""),
    ("value_used_at_two_depths", slice(None), ""),
    ("accum_returned_beside_tanh_bias", slice(None), "cluster=1x2"),
    ("alpha_beta_aux_bias", slice(None), "tile=128x256"),
    ("dead_code_and_unused_inputs", slice(None), "tile=64x128,cluster=1x1"),
    ("negative_and_repeated_constants", slice(None), "schedule=stream-k,cluster=1x1"),
    ("nan_survives", slice(None), "tile=64x64"),
    ("every_visitor", slice(None), "tile=64x64"),
    ("shared_integers_keep_every_bit", slice(None), "tile=64x64"),
    ("transposed_outputs", slice(None), "schedule=cooperative"),
    ("strided_slices_of_inputs", slice(None), "tile=64x128"),
    ("sums", slice(None), "tile=128x64"),
    ("logsumexp_of_masked_inputs", slice(None), "tile=64x64"),
    ("work_after_reductions_of_batches", slice(None), "tile=128x64,schedule=cooperative"),
    ("in_place", slice(None), ""),
    ("many_tiles_for_each_block", slice(None), ""),
    ("e4m3_scales_end_with_the_rows", slice(1, None), ""),
    ("fp8_fast_accum", slice(None), ""),
    ("fp8_output_and_amax", slice(None), ""),
    ("int8_dequantised", slice(1), "tile=64x128"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "calls", "choices"), ON_THE_GPU, ids=[row[0] for row in ON_THE_GPU])
def test_on_the_gpu(name, calls, choices, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    toolchain()
    monkeypatch.setenv("EPIFUSE_CUTLASS", choices)
    torch.manual_seed(0)
    run.check_program(dataclasses.replace(CASES[name], calls=CASES[name].call_list[calls]), "cuda", "cutlass")
