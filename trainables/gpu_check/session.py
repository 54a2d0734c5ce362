"""Running the checks in a child process, so that a crash, a hang or a broken CUDA context costs only one."""

import multiprocessing
import os
import platform
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel

from trainables.capabilities import has_bitsandbytes
from trainables.errors import InputError
from trainables.gpu_check.outcome import Check, Outcome, outcome_of
from trainables.settings import Device
from trainables.storage.files import replace_text

SECONDS = 450  # for all checks, so that the command ends within 8 minutes
SECONDS_EACH = 120
_BENCH_SECONDS = 1800
_LIBRARIES = ("torch", "transformers", "peft")

Suite = Callable[[Device, Path], dict[str, Check]]


class Report(BaseModel):
    """The file for a user to send. It holds no name of theirs, other than in a traceback's paths."""

    format: Literal[1] = 1
    device: str
    memory_mb: float | None
    system: str
    versions: dict[str, str]
    checks: list[Outcome] = []


def check(device: Literal["cuda", "cpu"], *, bench: bool = False, out: Path | None = None) -> bool:
    """Prints each outcome as it comes, and writes them to `out`. True if none failed."""
    started, out = time.monotonic(), out or Path("gpu-bench.json" if bench else "gpu-check.json")
    report = _empty_report(device)
    print(f"{report.device}, torch {report.versions['torch']}", flush=True)
    try:
        replace_text(out, report.model_dump_json(indent=1))
    except OSError as error:
        raise InputError(
            f"{out} cannot be written: {error.strerror}. Give another file with --out."
        ) from error
    suite, in_all, each = (
        (_bench, _BENCH_SECONDS, _BENCH_SECONDS) if bench else (_checks, SECONDS, SECONDS_EACH)
    )
    for outcome in outcomes(suite, device, started + in_all, each):
        print(outcome.describe(), flush=True)
        report.checks.append(outcome)
        replace_text(out, report.model_dump_json(indent=1) + "\n")
    counts = Counter(outcome.status for outcome in report.checks)
    failed = counts["FAILED"] + counts["NOT RUN"]
    skipped = f", and {counts['SKIPPED']} that need bitsandbytes were skipped" if counts["SKIPPED"] else ""
    ended = f"{failed} checks FAILED or did not run" if failed else f"All {counts['ok']} checks passed"
    print(f"\n{ended}{skipped}. Wrote {out}.")
    return not failed


def _empty_report(device: Device) -> Report:
    from trainables.hardware.detection import device_name
    from trainables.hardware.gpus import smallest_gpu

    gpu = smallest_gpu() if device == "cuda" else None
    libraries = (*_LIBRARIES, "bitsandbytes") if has_bitsandbytes() else _LIBRARIES
    versions = {name: metadata.version(name) for name in libraries} | {"python": platform.python_version()}
    if device == "cuda" and gpu is None:
        raise InputError(
            f"torch {versions['torch']} finds no CUDA GPU. Run this on a machine with one and a CUDA build "
            "of torch, or try the check itself with --device cpu."
        )
    return Report(
        device=device_name(device),
        memory_mb=gpu.memory_mb if gpu else None,
        system=platform.platform(),
        versions=versions,
    )


def _checks(device: Device, folder: Path) -> dict[str, Check]:
    from trainables.gpu_check.checks import all_checks

    return all_checks(device, folder)


def _bench(device: Device, folder: Path) -> dict[str, Check]:
    from trainables.gpu_check.bench import all_measures

    return all_measures(device, folder)


def outcomes(suite: Suite, device: Device, deadline: float, seconds_each: float) -> Iterator[Outcome]:
    """One for each check of the `suite`. After one that raises or never ends, a new process goes on."""
    context, done = multiprocessing.get_context("spawn"), 0
    names = ["starting"]
    with tempfile.TemporaryDirectory() as folder:
        while done < len(names) and time.monotonic() < deadline:
            ours, theirs = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(suite, device, Path(folder), done, theirs))
            child.start()
            theirs.close()
            try:
                while done < len(names):
                    since = time.monotonic()
                    found = _received(ours, child, min(seconds_each, deadline - since))
                    if isinstance(found, list):
                        names = found
                        continue
                    if is_lost := isinstance(found, str):
                        found = Outcome(name=names[done], status="FAILED", problem=found)
                    assert isinstance(found, Outcome)
                    yield found.model_copy(update={"seconds": time.monotonic() - since})
                    done += 1
                    if is_lost or found.traceback:
                        break
                else:
                    child.join(10)
            finally:
                _end(child)
    yield from (Outcome(name=name, status="NOT RUN", problem="time ran out") for name in names[done:])


def _received(pipe: Connection, child: BaseProcess, seconds: float) -> list[str] | Outcome | str:
    """The checks' names, the next outcome, or why none came."""
    if not pipe.poll(max(seconds, 0)):
        return f"it had not ended after {seconds:.0f} s"
    try:
        found: list[str] | Outcome = pipe.recv()
    except EOFError:
        child.join(5)
        return f"its process ended with status {child.exitcode}"
    return found


def _end(child: BaseProcess) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    child.kill()
    child.join()


def _serve(suite: Suite, device: Device, folder: Path, done: int, pipe: Connection) -> None:
    os.environ.update(SWEEPWRIGHT_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
    checks = suite(device, folder / f"from-{done}")
    pipe.send(list(checks))
    for name, one in list(checks.items())[done:]:
        pipe.send(outcome_of(name, one))
