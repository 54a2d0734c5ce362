"""The driver: the process that runs a checked sweep.

    python -m sweeps.driver.process MODULE:FUNCTION SCRATCH [--fork]

It is apart from the user's process because Ray is configured through the environment at import, prints
from many threads and takes over signals. It is started early, and imports while the sweep is being checked.
A line on its standard input sets it going. It stops in good order when that closes, which happens however
the user's process ends.
"""

import contextlib
import errno
import os
import pkgutil
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from sweeps.driver.fork_server import start_fork_server
from trainables.faults import is_disk_full
from trainables.fields import Checked
from trainables.runners.worker import importing

DISK_FULL = errno.ENOSPC  # as an exit status
_WATCH_SECONDS = 0.5


class Start(Checked):
    """What differs from one start to the next. It is sent through a pipe: a URI may hold a password."""

    where: str
    log: Path
    claim_token: str | None
    tracking_uri: str | None
    deadline: float | None


def main() -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # `ray job stop` signals every process of a job
    status, scratch = 0, Path(sys.argv[2])
    _clear_up_after_a_kill(scratch)
    with importing(), contextlib.suppress(Exception):  # it fails again below, where there is a log to tell
        pkgutil.resolve_name(sys.argv[1])
    try:
        if "--fork" in sys.argv[3:]:
            start_fork_server(scratch)
        if line := sys.stdin.buffer.readline():
            _run(Start.model_validate_json(line), scratch, stop)
    except OSError as error:
        if not is_disk_full(error):
            raise
        status = DISK_FULL  # the log may be on that disk too
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)  # Ray is down and every file closed; taking the libraries apart would cost seconds


def _clear_up_after_a_kill(scratch: Path) -> None:
    """The user's process does that too, but may be killed with us. Ray's agent would stay for a minute."""
    driver = os.getpid()
    if not os.fork():
        try:
            while os.getppid() == driver:
                time.sleep(_WATCH_SECONDS)
            shutil.rmtree(scratch, ignore_errors=True)
            os.killpg(driver, signal.SIGKILL)  # it leads a group, which holds this process too
        finally:
            os._exit(0)


def _run(start: Start, scratch: Path, stop: threading.Event) -> None:
    with start.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    def watch_input(descriptor: int) -> None:
        os.read(descriptor, 1)
        stop.set()

    threading.Thread(target=watch_input, args=(os.dup(0),), daemon=True).start()
    pkgutil.resolve_name(sys.argv[1])(start, scratch, stop)


if __name__ == "__main__":
    main()
