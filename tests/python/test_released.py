"""Tuning records that version 0.1.0 wrote on an H100 must go on serving the calls that they were made for."""

import shutil
from pathlib import Path

import pytest

import twin
from commands import epifuse

RELEASED = Path(__file__).parents[1] / "data" / "released"
CALLS = (RELEASED / "calls.txt").read_text().splitlines()
WINNERS = ["64x128-pingpong-s8-shareA", "64x64-coop-s13", "128x128-pingpong-s5-shareB"]


@pytest.fixture
def on_h100(tmp_path):
    """The environment of an H100 whose cache holds the records."""
    for entry in shutil.copytree(RELEASED / "entries", tmp_path / "entries").iterdir():
        entry.chmod(0o600)
    return twin.variables(sms=132, cache=tmp_path) | {"EPIFUSE_TWIN_NAME": "NVIDIA H100 80GB HBM3"}


def test_the_records_open_whole(on_h100):
    listed = epifuse("cache list", env=on_h100).splitlines()[1:]
    assert sorted(line.rpartition("HBM3: ")[2] for line in listed) == sorted(WINNERS)


@pytest.mark.parametrize(("call", "winner"), list(zip(CALLS, WINNERS, strict=True)))
def test_a_call_finds_its_record(call, winner, on_h100, tmp_path):
    def last_used():
        return {entry: entry.stat().st_mtime_ns for entry in (tmp_path / "entries").iterdir()}

    before = last_used()
    assert winner in epifuse(f"explain {call} --tune", env=on_h100, cwd=RELEASED)
    # The cost model might pick the winner too, but reading an entry marks it as used.
    (read,) = [entry for entry, time in last_used().items() if time != before[entry]]
    assert read.read_text().endswith(winner)
