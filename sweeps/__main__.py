"""Where the `sweepwright` command and `python -m sweeps` begin."""

import os
import sys

from trainables import HEAP_SETTINGS

_RESTARTED = "SWEEPWRIGHT_RESTARTED"


def start() -> None:
    # `train` is its own worker, and glibc reads its settings only as a process starts.
    if sys.argv[1:2] == ["train"] and sys.platform == "linux" and not os.environ.pop(_RESTARTED, None):
        environment = os.environ | HEAP_SETTINGS | {_RESTARTED: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    from sweeps.commands.cli import main

    main()


if __name__ == "__main__":
    start()
