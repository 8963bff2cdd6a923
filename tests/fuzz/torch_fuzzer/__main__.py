"""Compiles seeded random models, and prints each that is worse than plain Inductor's, shrunk to a few lines."""

import argparse
import math
import os
import sys

from .pool import Pool


def _seeds(text):
    ranges = ([int(end) for end in part.split(":")] for part in text.split(","))
    return [seed for ends in ranges for seed in (range(*ends) if len(ends) > 1 else ends)]


def main():
    parser = argparse.ArgumentParser("python -m torch_fuzzer", description=__doc__)
    parser.add_argument("seeds", type=_seeds, help="such as 0:3000, or 7,19,100:110")
    parser.add_argument("--codegen", action="store_true", help="run Inductor's code, not the graphs node by node")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--unforced", action="store_true", help="fuse only what pays, which on the CPU is nothing")
    parser.add_argument("--backend", choices=["epifuse", "inductor"], default="epifuse", help="the one to test")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    parser.add_argument("--shrink-seconds", type=float, default=30, help="for each failure")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["PYTHONWARNINGS"] = "ignore"
    pool = Pool(parser.parse_args())
    pool.run()
    print(pool)
    return int(bool(pool.failed) or not pool.counts["models"])


if __name__ == "__main__":
    sys.exit(main())
