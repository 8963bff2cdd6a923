"""The `epifuse` command, run as a user runs it."""

import json
import os
import pty
import re
import resource
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import manual
import twin
from commands import NO_GPU, epifuse

MLP = "def mlp(accum, bias, scale=1):\n    h = relu(accum + bias) * scale\n    return h, h.sum(-1)\n"
SPECS = "mlp.py bf16:40x64 bf16:64x48:T bias=bf16:48"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mlp.py").write_text(MLP)
    Path("echo.py").write_text("def echo(accum, x):\n    y = x * 1\n    return y, accum\n")


@pytest.fixture
def on_twin(tmp_path):
    return twin.variables(sms=2, cache=tmp_path / "twin")


def echo(operand, **how):
    epifuse(f"run echo.py f32:1x1 f32:1x1 x={operand} -o out", **how)
    return np.load("out/y.npy")


def within_256_mib():
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))


def write_safetensors(header, data=b""):
    text = json.dumps(header).encode()
    Path("x.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def npy_bytes(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def test_run_gives_numpys_answer():
    random = np.random.default_rng(0)
    a, b, bias = (random.integers(-3, 4, shape).astype(np.float16) for shape in [(5, 16), (16, 7), (7,)])
    for name, values in {"a": a, "b": b, "bias": bias}.items():
        np.save(name, values)
    said = epifuse("run mlp.py a.npy b.npy scale=-0.5 bias=bias.npy -o results/today --check")

    h = np.maximum(a @ b + bias, 0) * np.float16(-0.5)
    assert sorted(os.listdir("results/today")) == ["h.npy", "out1.npy"]
    np.testing.assert_array_equal(np.load("results/today/h.npy"), h, strict=True)
    np.testing.assert_array_equal(np.load("results/today/out1.npy"), h.sum(-1, dtype=np.float32), strict=True)
    assert "mlp ran on the CPU" in said
    assert f"float16[5, 7]  min {h.min():g}" in said
    assert "check passed" in said


@pytest.mark.parametrize(("version", "dtype"), [((1, 0), ">f2"), ((2, 0), ">i8"), ((3, 0), "<f4"), ((1, 0), "u1")])
@pytest.mark.parametrize("order", "CF")
def test_npy_of_every_version_and_order(version, dtype, order):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, values, version)
    np.testing.assert_array_equal(echo("x.npy"), values)


@pytest.mark.parametrize("shape", [(), (3,), (0, 2)])
def test_npy_of_odd_shapes(shape):
    np.save("x.npy", np.full(shape, 2.5, np.float32))
    np.testing.assert_array_equal(echo("x.npy"), np.full(shape, 2.5, np.float32), strict=True)


def test_npy_from_other_writers():
    header = '{"shape":(2L,1L,),"descr":"=i2","fortran_order":False}'
    Path("x.npy").write_bytes(npy_bytes(header, struct.pack("<2h", 7, -9)))
    assert echo("x.npy").tolist() == [[7], [-9]]


def test_safetensors_both_ways():
    files = pytest.importorskip("safetensors.torch")
    a, b = torch.arange(12).view(3, 4).to(torch.float8_e4m3fn), torch.eye(4).to(torch.float8_e5m2)
    files.save_file({"layer:a": a, "b": b, "unread": torch.ones(2, dtype=torch.uint16)}, "x.safetensors", {"k": "v"})
    Path("p.py").write_text("def p(accum):\n    größe = accum > 4\n    return größe, accum, accum.to(int64)\n")
    epifuse("run p.py x.safetensors:layer:a x.safetensors:b -o y.safetensors")
    wanted = {"größe": a.float() > 4, "accum": a.bfloat16(), "out2": a.long()}
    torch.testing.assert_close(files.load_file("y.safetensors"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("order", "CF")
def test_an_npy_file_can_be_transposed(order):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4).copy(order)
    np.save("x.npy", values)
    np.testing.assert_array_equal(echo("x.npy:T"), values.swapaxes(1, 2))


def test_a_checkpoints_weight_can_be_b():
    files = pytest.importorskip("safetensors.torch")
    x, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    files.save_file({"x": x, "w": weight, "odd:T": x + 0, "odd": weight + 0, "bias": x[0].clone()}, "m.safetensors")
    files.save_file({"w": weight}, "lone.safetensors")
    for b in ("m.safetensors:w:T", "lone.safetensors:T"):
        epifuse(f"run - m.safetensors:x {b} -o y.npy", input="def f(accum): return accum")
        np.testing.assert_array_equal(np.load("y.npy"), x @ weight.T)
    np.testing.assert_array_equal(echo("m.safetensors:odd:T"), x)
    assert "this has 1" in epifuse("run echo.py f32:1x1 f32:1x1 x=m.safetensors:bias:T", status=2)
    assert "no tensor 'v'" in epifuse("run echo.py f32:1x1 f32:1x1 x=m.safetensors:v:T", status=2)


def test_types_that_numpy_lacks_are_saved_as_float32():
    np.save("x.npy", np.float32([1.001, 1000, -np.inf]))
    Path("p.py").write_text("def p(accum, x):\n    return x.bfloat16(), x.to(float8_e4m3fn)\n")
    epifuse("run p.py f32:1x1 f32:1x1 x=x.npy -o .")
    assert np.load("out0.npy").tolist() == [1, 1000, -np.inf]
    assert np.load("out1.npy").tolist() == [1, 448, -448]


def test_specs_are_seeded_and_close_to_normal():
    values = echo("f32:100x100")
    assert abs(values.mean()) < 0.05
    assert abs(values.std() - 1) < 0.05
    np.testing.assert_array_equal(echo("f32:100x100:T"), values.T)
    assert not np.array_equal(echo("f32:100x100 --seed 1"), values)


HUGE = "{'descr': '<f4', 'fortran_order': False, 'shape': (100000, 100000)}"
BAD_NPY = {
    "not a .npy file": b"PK\x03\x04 a zip file",
    "truncated: its header says float32[100000, 100000]": npy_bytes(HUGE, bytes(64)),
    "truncated: the file has": npy_bytes(HUGE)[:30],
    "too long": npy_bytes(HUGE.replace("100000", "1"), bytes(64)),
    "no tensor can be": npy_bytes(HUGE.replace("100000", str(2**32))),
    "claims 4294967295 bytes": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "'|O'": npy_bytes(HUGE.replace("<f4", "|O")),
    "rank is 9": npy_bytes(HUGE.replace("100000, 100000", "1," * 9), bytes(4)),
}


@pytest.mark.parametrize("complaint", BAD_NPY)
def test_bad_npy_is_refused_before_allocating(complaint):
    Path("x.npy").write_bytes(BAD_NPY[complaint])
    said = epifuse("run echo.py f32:1x1 f32:1x1 x=x.npy -o out", status=2, preexec_fn=within_256_mib)
    assert "operand x (x.npy)" in said
    assert complaint in said
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("complaint", "entry"),
    [
        ("truncated", {"shape": [10**10], "data_offsets": [0, 4 * 10**10]}),
        ("its range has 8", {"shape": [10**10]}),
        ("leave a gap", {"shape": [1], "data_offsets": [4, 8]}),
        ("whole numbers", {"shape": [-2]}),
        ("the type C64", {"dtype": "C64"}),
    ],
)
def test_bad_safetensors_is_refused_before_allocating(complaint, entry):
    write_safetensors({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}, bytes(8))
    assert complaint in epifuse("run echo.py f32:1x1 f32:1x1 x=x.safetensors:x", status=2, preexec_fn=within_256_mib)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "Usage"),
        ("frobnicate", "frobnicate"),
        ("run mlp.py bf16:4x8", "B is required"),
        ("run absent.py bf16:4x8 bf16:8x4", "absent.py: No such file"),
        ("run mlp.py absent.npy bf16:8x4", "absent.npy): No such file"),
        ("run mlp.py bf17:4x8 bf16:8x4", "bf16:4096x1024"),
        ("run mlp.py bf16:4x bf16:8x4", "whole numbers"),
        ("run mlp.py 2 bf16:8x4", "it is a number"),
        ("run mlp.py bf16:4x8 bf16:9x4 bias=1", "bfloat16[9, 4]"),
        ("run mlp.py bf16:4x8 bf16:8x4", "bias"),
        (f"run {SPECS} bais=1", "whose inputs are: bias, scale"),
        (f"run {SPECS} bias=1", "given twice"),
        (f"run {SPECS} --out-dtype half8", "half8"),
        (f"run {SPECS} --max-sms -1", "--max-sms"),
        (f"run {SPECS} -o both.npy", "can hold one output, and the program has 2"),
        (f"run {SPECS} -o both.npz", "writes no .npz files"),
        (f"explain {SPECS} --arch sm_75", "sm_80 and later"),
        (f"explain {SPECS} --arch sm_99", "does not know sm_99"),
        (f"run {SPECS} -o mlp.py", "cannot make the folder mlp.py"),
        (f"emit {SPECS} --target sass", "cubin"),
        (f"explain {SPECS} --arch gfx90a", "gfx90a"),
    ],
)
def test_bad_input_is_named(words, complaint):
    assert complaint in epifuse(words, status=2)


def test_a_program_error_shows_its_file_and_line():
    Path("p.py").write_text("def p(accum):\n    return rleu(accum)\n")
    said = epifuse("run p.py f16:4x8 f16:8x4", status=2)
    assert re.search(r"p\.py: .*line 2", said)
    assert "return rleu(accum)" in said


def test_options_and_a_program_on_standard_input():
    said = epifuse("run - f16:4x8 f16:8x4 bias=True scale=1_0 --out-dtype float32 --backend cpu", input=MLP)
    assert "ran on the CPU\n  h     float32[4, 4]" in said


@pytest.mark.parametrize("words", [f"run {SPECS} --backend hopper", f"bench {SPECS}", f"tune {SPECS}"])
def test_what_needs_a_gpu_fails_without_one(words):
    assert re.search("GPU|driver", epifuse(words, status=1))


def test_info_needs_no_gpu():
    said = epifuse("info")
    assert "programs run on the CPU" in said
    assert os.environ["EPIFUSE_CACHE_DIR"] in said


def keys_in(facts):
    children = facts.values() if isinstance(facts, dict) else facts if isinstance(facts, list) else []
    return set(facts if isinstance(facts, dict) else []).union(*map(keys_in, children))


def test_explain_as_json_has_the_texts_facts_and_the_manuals_keys():
    call = "explain mlp.py bf16:4096x1024 bf16:1024x2048:T bias=bf16:2048"
    facts, text = json.loads(epifuse(f"{call} --json")), epifuse(call)
    assert facts["outputs"][0] == {"name": "h", "dtype": "bfloat16", "shape": [4096, 2048]}
    assert facts["predicted_us"] > facts["bare_product_us"] > 2 * 4096 * 2048 * 1024 / 1e9  # a petaflop a second
    assert f"{facts['predicted_us']:.1f} us" in text
    assert facts["gemms"][0]["configuration"] in text
    page = (manual.ROOT / "docs/cli.md").read_text()
    labels = set(re.findall(r"^  (\w+(?: \w+)?)  ", text, re.MULTILINE))
    evident = {"product", "gpu", "arch", "name", "dtype", "shape"}
    assert {word for word in keys_in(facts) - evident | labels if f"`{word}`" not in page} == set()
    assert json.loads(epifuse(f"{call} --json --backend cutlass"))["gemms"][0]["backend"] == "cutlass"


def test_explain_and_emit_make_no_data():
    vast = "mlp.py bf16:1000000x65536 bf16:65536x65536:T bias=bf16:65536"
    assert "sm_90a" in epifuse(f"explain {vast}", preexec_fn=within_256_mib)
    assert "wgmma" in epifuse(f"emit {vast} --target cuda", preexec_fn=within_256_mib)
    assert "sm_80" in epifuse(f"explain {vast} --arch sm_80")


@pytest.mark.parametrize(("arch", "target"), [("sm_88", "sm_88"), ("sm_100a", "sm_100"), ("compute_90", "sm_90a")])
def test_arch_takes_what_nvrtc_knows(arch, target):
    assert f".target {target}" in epifuse(
        f"emit - f16:8x8 f16:8x8 --target ptx --arch {arch}", input="def f(accum): return accum"
    )


def test_emit_fills_the_cache_and_cache_clears_it(tmp_path):
    env = NO_GPU | {"EPIFUSE_CACHE_DIR": str(tmp_path / "cache")}
    epifuse(f"emit {SPECS} --target cubin -o kernel.cubin", env=env)
    assert Path("kernel.cubin").read_bytes().startswith(b"\x7fELF")
    assert "1 entry" in epifuse("cache", env=env)
    assert "removed 1 entry" in epifuse("cache clear", env=env)
    assert "0 entries" in epifuse("cache list", env=env)


def test_a_program_with_its_own_products_takes_every_operand_by_name(on_twin):
    Path("lora.py").write_text("def lora(x, w, h, up, s):\n    return gelu(x) @ w.T + s * (h @ up.T)\n")
    operands = "w=bf16:48x64 x=bf16:40x64 h=bf16:40x8 up=bf16:48x8 s=0.3"
    assert "check passed" in epifuse(f"run lora.py {operands} --check", env=on_twin)
    assert "'bf16:40x64' is not NAME=OPERAND" in epifuse("run lora.py bf16:40x64 bf16:64x48", status=2)
    assert "takes a single product" in epifuse(f"export lora.py {operands} --name lora -o out", status=2)


def test_run_and_bench_on_the_twin(on_twin):
    said = epifuse(f"run {SPECS} --check", env=on_twin)
    assert "ran on the GPU" in said
    assert "check passed" in said
    assert re.search(r"epifuse +[\d.]+ +[\d.]+ +15\.0 KiB", epifuse(f"bench {SPECS} --seconds 0.001", env=on_twin))


def test_tune_shows_progress_on_a_terminal(on_twin):
    screen, terminal = pty.openpty()
    said = epifuse(f"tune {SPECS} --candidates 2 --seconds 0.01", env=on_twin, stderr=terminal)
    assert "recorded" in said
    assert re.search(rb"\[[#.]+\] \w+ \d/2", os.read(screen, 4096))
    assert "tuning" in epifuse("cache", env=on_twin)


def test_the_manuals_commands_run():
    manual.run_commands("cli.md", "cutlass.md", env=NO_GPU)
    assert np.load("results/h.npy").shape == (512, 1024)
    source, prototypes = Path("shared.cu").read_text(), manual.code("cutlass.md", "c").splitlines()
    assert [line for line in prototypes if line.removesuffix(";") not in source] == []


@pytest.mark.gpu
def test_run_tune_and_bench_on_the_gpu():
    specs = "mlp.py bf16:1000x512 bf16:512x776:T bias=bf16:776"
    assert "ran on the GPU" in epifuse(f"run {specs} --check", env={})
    assert "recorded" in epifuse(f"tune {specs} --candidates 3 --seconds 0.1", env={})
    assert "ratio" in epifuse(f"bench {specs} --tune --seconds 0.02", env={})
