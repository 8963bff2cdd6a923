"""The `epifuse` command."""

import os
import signal
import sys

from epifuse import _core


def main() -> int:
    # Python's handlers would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _core.main([b"epifuse", *map(os.fsencode, sys.argv[1:])])


if __name__ == "__main__":
    sys.exit(main())
