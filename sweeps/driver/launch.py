"""The user's side of the driver process: it starts `process.py`, and follows the results until that ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from sweeps.config.sweep import Sweep
from sweeps.driver.local_ray import ray_environment, scratch_folder
from sweeps.driver.process import DISK_FULL, Start
from sweeps.folder.results import Results
from sweeps.folder.storage import load_results
from sweeps.resources.ray_job import cluster_address
from sweeps.resources.signals import WARNINGS, handling
from trainables.errors import SweepError, without_secrets

_POLL_SECONDS, _LONGEST_PAUSE = 0.25, 5
_CPU_SHARE = 0.01  # what following may take from the trials as the results grow


@contextlib.contextmanager
def waiting_driver(work: str, sweep: Sweep) -> Iterator[subprocess.Popen[bytes]]:
    """Start the driver process early, and kill its process group when the block is left.

    The driver only imports `work`, a `module:function`, until `drive_and_follow` has it call that.
    """
    address = cluster_address(sweep.resources)
    forks = ["--fork"] if sweep.resources.fork_workers and not address else []
    environment = ray_environment(on_cluster=bool(address), offline=sweep.kind.is_prepared)
    if sweep.resources.address:
        environment["RAY_ADDRESS"] = sweep.resources.address  # which Ray takes `auto` to mean
    with (
        scratch_folder() as scratch,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "sweeps.driver.process", work, scratch, *forks],
            env=environment,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches us alone, and we pass it on in order
        ) as driver,
    ):
        try:
            yield driver
        finally:
            _kill_group(driver)


def drive_and_follow(
    driver: subprocess.Popen[bytes], start: Start, folder: Path, show: Callable[[Results], None]
) -> None:
    """Set the waiting driver going, and call `show` whenever the results change, until it ends."""
    assert driver.stdin is not None
    start.log.touch()
    try:
        with _stopping_on_signals(driver) as stopped, handling(WARNINGS, partial(_pass_on_warning, driver)):
            with contextlib.suppress(BrokenPipeError):  # its status tells, below
                driver.stdin.write(start.model_dump_json().encode() + b"\n")
            _follow(driver, folder, show)
    finally:
        _ask_to_stop(driver)
        driver.wait()
    if driver.returncode and stopped.is_set():
        raise KeyboardInterrupt
    if driver.returncode == DISK_FULL:
        raise SweepError(
            f"The disk that holds {folder} is full. What was saved is intact: "
            "make room, and the same command resumes the sweep."
        )
    if driver.returncode:
        last = without_secrets(start.log.read_text(errors="replace").strip().rpartition("\n")[2])
        raise SweepError(
            f"The sweep's process ended with status {driver.returncode}: {last}\n"
            f"See {start.log}. The same command resumes the sweep."
        )


def _follow(driver: subprocess.Popen[bytes], folder: Path, show: Callable[[Results], None]) -> None:
    def version() -> int | None:
        path = folder / "results.json"
        return path.stat().st_mtime_ns if path.exists() else None

    seen, pause = version(), _POLL_SECONDS
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(pause)
        if (now := version()) != seen:
            seen, since = now, time.thread_time()
            show(load_results(folder))
            pause = min(max(_POLL_SECONDS, (time.thread_time() - since) / _CPU_SHARE), _LONGEST_PAUSE)
        if driver.returncode is not None:
            return


def _ask_to_stop(driver: subprocess.Popen[bytes]) -> None:
    assert driver.stdin is not None
    driver.stdin.close()


def _pass_on_warning(driver: subprocess.Popen[bytes]) -> None:
    assert driver.stdin is not None
    with contextlib.suppress(BrokenPipeError, ValueError):  # it is ending already
        driver.stdin.write(b"!")


def _kill_group(driver: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(driver.pid, signal.SIGKILL)


@contextlib.contextmanager
def _stopping_on_signals(driver: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
    """Ask the driver to stop at the first SIGINT or SIGTERM, and kill it at the second."""
    stopped = threading.Event()

    def stop() -> None:
        (_kill_group if stopped.is_set() else _ask_to_stop)(driver)
        stopped.set()

    with handling((signal.SIGINT, signal.SIGTERM), stop):
        yield stopped
