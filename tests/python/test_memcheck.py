"""compute-sanitizer's memcheck on each family of kernels. The command gives each operand an allocation of its own."""

import re
import shutil

import pytest

from commands import EPIFUSE, epifuse, run

BUSY = """
def busy(accum, bias, x):
    h = accum + bias + x
    return h, relu(h).float().mT, h.amax(-2), h.sum(-1)
"""
GROUPS = """
def groups(accum, w):
    gate, up = accum.chunk(2, -1)
    return rms_norm((silu(gate) * up).unflatten(-1, (-1, 32)), (32,), w, 1e-6)
"""


def busy(dtype, m=328, n=296, k=528, batch="", side="bf16", b_order=":T"):
    return BUSY, f"{dtype}:{batch}{m}x{k} {dtype}:{batch}{k}x{n}{b_order} bias={side}:{n} x={side}:{batch}{m}x{n}"


# The program and its operands, options, and a pattern for the configuration's label.
FAMILIES = {
    "cooperative": (*busy("bf16"), "--max-sms 2", r"128x256-coop-s\d+$"),
    "ping_pong_sharing_a": (*busy("f16", b_order=""), "--max-sms 2", r"pingpong-s\d+-shareA$"),
    "sharing_b_in_batches": (*busy("bf16", batch="3x"), "", r"coop-s\d+-shareB$"),
    "few_rows_split_k": (*busy("bf16", m=5, k=2056), "", r"-k\d+$"),
    "repacked_and_unaligned": (*busy("bf16", m=131, n=257, k=67), "", "coop"),
    "promoted_fp8": (*busy("e4m3"), "", "128x"),
    "n_major_fast_fp8": (*busy("e5m2", b_order=""), "--fast-accum", "pingpong"),
    "int8": (*busy("i8", side="i8"), "", "coop"),
    "tf32": (*busy("f32", side="f32"), "--tf32", "coop"),
    "column_groups": (GROUPS, "bf16:200x136 bf16:136x448:T w=bf16:32", "", "coop"),
    "float32": (*busy("f32", m=131, n=257, k=67), "", "portable"),
    "portable": (*busy("bf16", b_order=""), "--backend portable", r"128x128-portable"),
    "portable_fp8_split_k": (*busy("e4m3", m=5, k=2064), "--backend portable", r"-k\d+$"),
}


def label_of(family):
    """A label that does not exist gets an error that lists those that do."""
    program, operands, options, pattern = FAMILIES[family]
    refusal = epifuse(f"explain - {operands} {options} --arch sm_90a", 1, {"EPIFUSE_CONFIG": "none"}, input=program)
    return next(label for label in re.findall(r"\d+x\d+-[\w-]+", refusal) if re.search(pattern, label))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_planner_offers_each_family(family):
    program, operands, options, _ = FAMILIES[family]
    label = label_of(family)
    assert label in epifuse(
        f"explain - {operands} {options} --arch sm_90a", env={"EPIFUSE_CONFIG": label}, input=program
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_memcheck_is_clean(family):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer on PATH")
    program, operands, options, _ = FAMILIES[family]
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--padding=256", "--report-api-errors=no"]
    words = f"run - {operands} {options} --check".split()
    done = run(*sanitizer, *EPIFUSE, *words, env={"EPIFUSE_CONFIG": label_of(family)}, input=program)
    assert "ran on the GPU" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
