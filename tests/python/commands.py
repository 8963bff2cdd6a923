"""Runs other programs, the `epifuse` command among them, and checks how they exit."""

import os
import shlex
import subprocess
import sys

EPIFUSE = (sys.executable, "-m", "epifuse")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def environment(variables=None):
    """This process's and `variables`. Its import path holds in any working folder."""
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return os.environ | path | {name: str(value) for name, value in (variables or {}).items()}


def run(*words, status=0, env=None, **how):
    """The finished process, with its output as text. It must exit with `status`, unless that is None."""
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 300} | how
    done = subprocess.run([str(word) for word in words], env=environment(env), text=True, **how)
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def epifuse(words, status=0, env=NO_GPU, **how):
    """Standard output, or standard error if the command is to fail. `words` is a list, or a line as for a shell."""
    done = run(*EPIFUSE, *(shlex.split(words) if isinstance(words, str) else words), status=status, env=env, **how)
    return done.stderr if status else done.stdout
