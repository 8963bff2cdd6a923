"""Runs the acceptance cases' programs on the host twin: the real planner, kernels and launches, with no GPU.

Prints each failure in full and then the totals. Exits with 1 if any case failed or none ran.
"""

import argparse
import dataclasses
import fnmatch
import os
import random
import sys
from pathlib import Path

import twin


def parse_flags():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", metavar="NAME")
    parser.add_argument("--group", metavar="A,B", type=names, default=["*"])
    parser.add_argument("--only", metavar="A,B", type=names, default=["*"], help="names of cases, or shell patterns")
    parser.add_argument("--cases", metavar="FOLDER", type=Path, default=twin.ACCEPTANCE)
    parser.add_argument("--sms", metavar="N", type=int, default=4, help="multiprocessors")
    parser.add_argument("--capability", type=int, choices=twin.SHARED_BYTES, default=90)
    parser.add_argument("--configs", metavar="N", type=int, help="try up to N configurations for each call, at random")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="picks the order in which threads run")
    parser.add_argument("--first", action="store_true", help="stop at the first failure")
    parser.add_argument("--verbose", action="store_true", help="print the cases that pass too")
    return parser.parse_args()


def selected_cases(flags):
    def matches(name, patterns):
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    return {
        f"{group}/{name}": case
        for (group, name), case in twin.acceptance().load(flags.cases).items()
        if isinstance(case, twin.acceptance().Program) and matches(group, flags.group) and matches(name, flags.only)
    }


def variants(case, flags):
    """The case alone, or each of its calls in some of the configurations that the planner offers."""
    if not flags.configs or case.error:
        yield case, os.environ.get("EPIFUSE_CONFIG", "")
        return
    for call in case.call_list:
        alone = dataclasses.replace(case, text=case.source, calls=call)
        labels = twin.configurations(alone, flags.backend)
        chosen = random.Random(f"{case.name} {flags.seed}").sample(labels, min(flags.configs, len(labels)))
        yield from ((alone, label) for label in chosen)


def passes(name, case, label, flags):
    start = sum(os.times()[:4])
    try:
        launches = twin.check(case, flags.backend, label, flags.seed)
    except Exception as error:
        print(f"FAIL {name} {label}: {type(error).__name__}: {error}", flush=True)
        return False
    if flags.verbose:
        print(f"ok   {name} {label}: {launches} launches, {sum(os.times()[:4]) - start:.1f} CPU-s", flush=True)
    return True


def main():
    flags = parse_flags()
    twin.install(sms=flags.sms, capability=flags.capability)
    results = []
    for name, case in selected_cases(flags).items():
        results += [passes(name, variant, label, flags) for variant, label in variants(case, flags)]
        if flags.first and not all(results):
            break
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
