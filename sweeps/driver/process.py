"""The driver: the process that runs a checked sweep.

    python -m sweeps.driver.process MODULE:FUNCTION SCRATCH [--fork]

It is apart from the user's process because Ray is configured through the environment at import, prints
from many threads and takes over signals. It is started early, and imports while the sweep is being checked.
A line on its standard input sets it going. It stops in good order when that closes, which happens however
the user's process ends. A byte after that line passes on a warning signal, such as Slurm's.
"""

import contextlib
import errno
import io
import os
import pkgutil
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from sweeps.driver.fork_server import start_fork_server
from sweeps.resources.signals import WARNINGS
from trainables.capabilities import ray_survives_a_fork
from trainables.faults import is_disk_full
from trainables.fields import Checked
from trainables.runners.worker import importing

DISK_FULL = errno.ENOSPC  # as an exit status
_WATCH_SECONDS = 0.5


class Start(Checked):
    """The message that sets the driver going, with what differs from one start to the next.

    It is sent through a pipe, because a URI may hold a password.
    """

    where: str
    log: Path
    claim_token: str | None
    tracking_uri: str | None
    mirror_uri: str | None = None
    deadline: float | None


@dataclass(frozen=True)
class Requests:
    """What the driver is asked while it runs."""

    stop: threading.Event = field(default_factory=threading.Event)
    save_and_stop: threading.Event = field(
        default_factory=threading.Event
    )  # stop, but save checkpoints first


def main() -> None:
    asked = Requests()
    signal.signal(signal.SIGTERM, lambda *_: asked.stop.set())  # `ray job stop` signals all of a job
    for number in WARNINGS:  # so may Slurm. Ray's processes inherit this, and would otherwise die of it
        signal.signal(number, signal.SIG_IGN)
    status, scratch = 0, Path(sys.argv[2])
    _clear_up_after_a_kill(scratch)
    forks, forks_late = "--fork" in sys.argv[3:], ray_survives_a_fork()
    try:
        if forks and not forks_late:
            start_fork_server(scratch)
        with importing(), contextlib.suppress(Exception):  # it fails again below, where there is a log
            pkgutil.resolve_name(sys.argv[1])
        if forks and forks_late:  # then no worker has to import Ray
            start_fork_server(scratch)
        if line := io.FileIO(0, closefd=False).readline():  # unbuffered, to leave what follows
            _run(Start.model_validate_json(line), scratch, asked)
    except OSError as error:
        if not is_disk_full(error):
            raise
        status = DISK_FULL  # the log may be on that disk too
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)  # Ray is down and every file closed; taking the libraries apart would cost seconds


def _clear_up_after_a_kill(scratch: Path) -> None:
    """Fork a watcher that removes `scratch` and kills the driver's process group once the driver is gone.

    The user's process does that too, but may be killed with the driver. Ray's agent would then stay for a
    minute.
    """
    driver = os.getpid()
    if not os.fork():
        try:
            while os.getppid() == driver:
                time.sleep(_WATCH_SECONDS)
            shutil.rmtree(scratch, ignore_errors=True)
            os.killpg(driver, signal.SIGKILL)  # it leads a group, which holds this process too
        finally:
            os._exit(0)


def _run(start: Start, scratch: Path, asked: Requests) -> None:
    with start.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    def watch_input(descriptor: int) -> None:
        while os.read(descriptor, 1):
            asked.save_and_stop.set()
        asked.stop.set()

    threading.Thread(target=watch_input, args=(os.dup(0),), daemon=True).start()
    pkgutil.resolve_name(sys.argv[1])(start, scratch, asked)


if __name__ == "__main__":
    main()
