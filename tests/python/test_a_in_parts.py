"""An A that is given as two matrices, side by side. Small integers make every result exact."""

import functools
import re
from dataclasses import dataclass, field

import pytest
import torch

import epifuse
import twin

N = 200


@dataclass(frozen=True)
class Case:
    is_repacked: bool
    dtype: torch.dtype = torch.bfloat16
    rows: int = 270
    widths: tuple[int, int] = (192, 1000)
    layouts: tuple[str, str] = ("rows", "padded")
    taken: slice = field(default_factory=lambda: slice(None))
    options: dict = field(default_factory=dict)


CASES = {
    "aligned": Case(False),
    "one_row": Case(False, rows=1, widths=(64, 8)),
    "some_rows": Case(False, taken=slice(3, None, 2)),
    "fp8": Case(False, torch.float8_e4m3fn, widths=(128, 144)),
    "misaligned": Case(True, widths=(64, 67), layouts=("rows", "rows")),
    "transposed": Case(True, torch.float32, widths=(32, 40), layouts=("columns", "rows"), options={"tf32": True}),
    "broadcast": Case(True, layouts=("broadcast", "rows")),
    "portable": Case(True, torch.float8_e5m2, widths=(128, 48), options={"backend": "portable"}),
}


def integers(rows, columns, dtype, device, layout="columns"):
    values = torch.randint(-1, 2, (rows, columns), dtype=torch.float32, device=device)
    if layout == "padded":
        frame = torch.full((rows, columns + 64), torch.nan, device=device)
        frame[:, :columns] = values
        return frame.to(dtype)[:, :columns]
    values = values.to(dtype)
    return {"rows": values, "columns": values.T.contiguous().T, "broadcast": values[:1].expand_as(values)}[layout]


def prepare(case, device, **options):
    torch.manual_seed(0)
    parts = [integers(case.rows, k, case.dtype, device, x) for k, x in zip(case.widths, case.layouts, strict=True)]
    rows = ":".join(str(x or "") for x in (case.taken.start, case.taken.stop, case.taken.step))
    fused = epifuse.fuse(f"def f(accum): return accum[{rows}].float()", **options)
    return fused, tuple(parts), integers(sum(case.widths), N, case.dtype, device)


def check(name, device, label="", **options):
    case = CASES[name]
    fused, parts, b = prepare(case, device, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPIFUSE_CONFIG", label)
        result = fused(parts, b)
    assert torch.equal(result, (torch.cat([x.float() for x in parts], 1) @ b.float())[case.taken])


def aligned_labels(device):
    fused, parts, b = prepare(CASES["aligned"], device)
    return fused._program.configurations((parts, b), {}, "")


def first_labels(pattern):
    """The aligned case's first configuration for each match of the pattern."""
    return list({"".join(re.findall(pattern, label)): label for label in reversed(aligned_labels("meta"))}.values())


@pytest.fixture(scope="module")
def on_twin(tmp_path_factory):
    with twin.process(sms=16, cache=tmp_path_factory.mktemp("cache")) as call:
        yield call


@pytest.mark.parametrize("name", CASES)
def test_the_product_is_that_of_the_cat(name, device):
    check(name, device, **(CASES[name].options if device == "cuda" else {}))


@pytest.mark.parametrize("name", CASES)
def test_parts_are_repacked_only_if_they_must_be(name):
    fused, parts, b = prepare(CASES[name], "meta", **CASES[name].options)
    assert ("repacked" in fused.explain(parts, b)) == CASES[name].is_repacked


@pytest.mark.parametrize("name", ["some_rows", "misaligned", "broadcast"])
def test_on_the_twin(on_twin, name):
    on_twin(check, name, "cpu")


def check_shared_and_split():
    check("aligned", "cpu", next(label for label in aligned_labels("cpu") if "shareA-k" in label))


def test_a_cluster_shares_both_parts_and_splits_k_on_the_twin(on_twin):
    on_twin(check_shared_and_split)


@pytest.mark.gpu
def test_each_schedule_and_the_tuner():
    for label in first_labels("pingpong|b2|share.|-k|^192"):
        check("aligned", "cuda", label)
    check("aligned", "cuda", tune=True)


ones = functools.partial(torch.ones, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((ones(4, 64),), "a tuple of two"),
        ((ones(4, 64), 2), "is a number"),
        ((ones(4, 64), ones(5, 8)), "as many rows"),
        ((ones(4, 64), ones(4, 8).half()), "one type"),
        ((ones(1, 4, 64), ones(1, 4, 8)), "matrices"),
        ((ones(4, 72), ones(4, 0)), "at least one column"),
        ((ones(4, 40), ones(4, 32)), "a multiple of 64"),
        ((ones(4, 64), ones(4, 16)), "80 and 72, differ"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, message):
    with pytest.raises(epifuse.OperandError, match=message):
        epifuse.fuse("def f(accum): return accum")(parts, ones(72, 8))


def test_an_output_may_not_overlap_the_second_part():
    tail = ones(4, 8)
    with pytest.raises(epifuse.OperandError, match="overlaps a's second part"):
        epifuse.fuse("def f(accum): return accum")((ones(4, 64), tail), ones(72, 8), out=(tail,))


def test_cutlass_refuses_parts():
    with pytest.raises(epifuse.OperandError, match="two parts"):
        epifuse.fuse("def f(accum): return accum", backend="cutlass").explain((ones(4, 64), ones(4, 8)), ones(72, 8))
