"""No command destroys what it reads, or leaves anything half written."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from commands import EPIFUSE, NO_GPU, environment, epifuse, run

PROGRAM = "def f(accum):\n    y = accum\n    return y\n"
TWO_OUTPUTS = "def f(accum):\n    return accum.sum(), accum\n"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("p.py", "f.c"):
        Path(name).write_text(PROGRAM)
    Path("two.py").write_text(TWO_OUTPUTS)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "run p.py f32:4x8 model.safetensors:w -o model.safetensors",
        "run p.py f32:4x8 model.safetensors:w:T -o hard.safetensors",
        "run p.py f32:4x8 soft.safetensors:w -o here/model.safetensors",
        "run p.py f32:4x8 model.safetensors:w -o soft.safetensors",
        "run p.py f32:4x8 model.safetensors:w -o absent/../here/model.safetensors",
        "run p.py y.npy f32:8x8 -o y.npy",
        "run p.py y.npy f32:8x8 -o here",
        "emit p.py f32:4x8 f32:8x8 -o p.py",
        "emit p.py:f f32:4x8 f32:8x8 -o p.py",
        "emit - f32:4x8 f32:8x8 -o p.py",
        "emit p.py y.npy f32:8x8 -o y.npy",
        "export f.c f32:4x8 f32:8x8 --name f -o .",
    ],
)
def test_an_output_never_replaces_an_input(words):
    files = pytest.importorskip("safetensors.torch")
    files.save_file({"w": torch.ones(8, 8), "other": torch.zeros(8)}, "model.safetensors")
    np.save("y.npy", np.ones((8, 8), np.float32))
    os.link("model.safetensors", "hard.safetensors")
    os.symlink("model.safetensors", "soft.safetensors")
    os.symlink(".", "here")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    with open("p.py") as program:
        assert "would destroy" in epifuse(words, status=2, stdin=program)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
    assert not Path("absent").exists()


def test_a_lone_output_goes_to_the_npy_file_named_and_replaces_an_old_one():
    for rows in (2, 3):
        epifuse(f"run p.py f32:{rows}x8 f32:8x4 -o new/result.npy")
        assert np.load("new/result.npy").shape == (rows, 4)
    assert os.listdir("new") == ["result.npy"]


def test_standard_output_is_appended_to():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        epifuse("emit p.py f32:4x8 f32:8x8 -o /dev/stdout", stdout=log)
    assert Path("log").read_text() == "earlier\n" + epifuse("emit p.py f32:4x8 f32:8x8")


def test_a_failed_write_keeps_the_old_outputs():
    epifuse("run two.py f32:4x4 f32:4x4 -o out")
    before = contents()

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "cannot write" in epifuse("run two.py f32:64x4 f32:4x64 -o out", status=1, preexec_fn=little_room)
    assert contents() == before


# Makes every file system one that, like NFS, has no nameless files.
NO_NAMELESS_FILES = """
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
int openat(int folder, const char* path, int flags, int mode);
int open(const char* path, int flags, int mode) {
  if ((flags & O_TMPFILE) != O_TMPFILE) return openat(AT_FDCWD, path, flags, mode);
  errno = EOPNOTSUPP;
  return -1;
}
"""


@pytest.mark.parametrize(
    ("ending", "like_nfs"),
    [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGINT, True), (signal.SIGTERM, True)],
)
def test_a_signal_while_saving_leaves_the_folder_as_it_was(ending, like_nfs, tmp_path):
    env = dict(NO_GPU)
    if like_nfs:
        run("cc", "-shared", "-fPIC", "-xc", "-", "-o", "nfs.so", input=NO_NAMELESS_FILES)
        env["LD_PRELOAD"] = tmp_path / "nfs.so"
    epifuse("run two.py f32:4x4 f32:4x4 -o out", env=env)
    # The second output goes to a pipe, which stalls the command once it has written the first.
    os.remove("out/accum.npy")
    os.mkfifo("out/accum.npy")
    before = contents()
    words = [*EPIFUSE, *"run two.py f32:512x4 f32:4x512 -o out".split()]
    command = subprocess.Popen(words, env=environment(env), stdout=subprocess.DEVNULL)
    with command, open("out/accum.npy", "rb") as pipe:
        pipe.read(1)
        assert len(os.listdir("out")) == 2 + like_nfs
        command.send_signal(ending)
        assert command.wait(timeout=60) == -ending
    assert contents() == before
