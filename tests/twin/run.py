"""Runs the acceptance cases' programs on the host twin: the real planner, kernels and launches, with no GPU.

Prints each failure in full and then the totals. Exits with 1 if any case failed or none ran.
"""

import argparse
import fnmatch
import runpy
import sys
import time
import types
from pathlib import Path

import torch

import twin

ACCEPTANCE = twin.FOLDER.parent / "acceptance"
sys.path.append(str(ACCEPTANCE))
acceptance = types.SimpleNamespace(**runpy.run_path(str(ACCEPTANCE / "run.py")))


def parse_flags():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", metavar="NAME")
    parser.add_argument("--group", metavar="A,B", type=names, default=["*"])
    parser.add_argument("--only", metavar="A,B", type=names, default=["*"], help="names of cases, or shell patterns")
    parser.add_argument("--cases", metavar="FOLDER", type=Path, default=ACCEPTANCE)
    parser.add_argument("--sms", metavar="N", type=int, default=4, help="multiprocessors")
    parser.add_argument("--capability", type=int, choices=twin.SHARED_BYTES, default=90)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="picks the order in which threads run")
    parser.add_argument("--first", action="store_true", help="stop at the first failure")
    parser.add_argument("--verbose", action="store_true", help="print the cases that pass too")
    return parser.parse_args()


def selected_cases(flags):
    def matches(name, patterns):
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    return {
        f"{group}/{name}": case
        for (group, name), case in acceptance.load(flags.cases).items()
        if isinstance(case, acceptance.Program) and matches(group, flags.group) and matches(name, flags.only)
    }


def passes(label, case, flags):
    torch.manual_seed(0)
    twin.library().twin_seed(flags.seed)
    start, launches = time.perf_counter(), twin.library().twin_launches()
    try:
        acceptance.check_program(case, "cpu", flags.backend)
    except Exception as error:
        print(f"FAIL {label}: {type(error).__name__}: {error}", flush=True)
        return False
    if flags.verbose:
        launches = twin.library().twin_launches() - launches
        print(f"ok   {label}: {launches} launches, {time.perf_counter() - start:.1f} s", flush=True)
    return True


def main():
    flags = parse_flags()
    torch.set_num_threads(1)
    twin.install(sms=flags.sms, capability=flags.capability)
    results = []
    for label, case in selected_cases(flags).items():
        results.append(passes(label, case, flags))
        if flags.first and not results[-1]:
            break
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
