"""Where the `sweepwright` command and `python -m sweeps` begin."""

import os
import sys

from trainables import HEAP_SETTINGS


def start() -> None:
    # `train` is its own worker, and glibc reads its settings only as a process starts.
    if sys.argv[1:2] == ["train"] and sys.platform == "linux" and HEAP_SETTINGS.keys() - os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HEAP_SETTINGS)
    from sweeps.cli import main

    main()


if __name__ == "__main__":
    start()
