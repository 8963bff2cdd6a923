"""Times the front end, from a program's text to the types of its outputs, at several lengths of program."""

import time
import timeit
from functools import partial

import numpy as np

import epifuse

FOUR_OPERATIONS = "    x = gelu(x * 1.5 + bias) - accum\n"


def program_of(operations: int) -> str:
    return "def chain(accum, bias):\n    x = accum\n" + FOUR_OPERATIONS * (operations // 4) + "    return x\n"


def first_call(text: str) -> None:
    # With no rows the call computes nothing, and so costs what parsing, tracing and lowering do.
    epifuse.fuse(text)(np.ones((0, 8), np.float16), np.ones((8, 8), np.float16), np.ones(8, np.float16))


def main() -> None:
    for operations in (100, 1000, 4000):
        seconds = min(
            timeit.repeat(partial(first_call, program_of(operations)), timer=time.process_time, number=1, repeat=20)
        )
        print(f"{operations:5} operations: {seconds * 1e3:6.2f} ms, {seconds * 1e6 / operations:.1f} us each")


if __name__ == "__main__":
    main()
