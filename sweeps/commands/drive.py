"""One start of a sweep, from opening its results to its report."""

import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from sweeps.driver.local_ray import WORKER_ENVIRONMENT, local_ray
from sweeps.driver.process import Start
from sweeps.driver.tuning import run_on_tune
from sweeps.folder.manifest import load_manifest
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import SweepStatus
from sweeps.folder.storage import LOG, Storage, open_storage
from sweeps.resources.cluster import joined
from sweeps.resources.placement import Placement
from sweeps.resources.ray_job import job_runtime_env
from sweeps.scheduling.scheduler import Scheduler
from sweeps.tracking.store import import_mlflow
from sweeps.tracking.writer import Writer
from trainables.errors import without_secrets
from trainables.faults import is_disk_full


def drive(start: Start, scratch: Path, stop: threading.Event) -> None:
    storage = open_storage(start.where)
    # Ray is left last, when the results are safe and no thread of ours can get in the way of its shutdown.
    with storage.writing(start.claim_token), ExitStack() as ray:
        _drive(start, storage, scratch, stop, ray)


def _drive(start: Start, storage: Storage, scratch: Path, stop: threading.Event, ray: ExitStack) -> None:
    manifest = load_manifest(storage.folder)
    recorder = Recorder(manifest, storage, {arm: manifest.coverage(arm) for arm in manifest.sweep.arms})
    recorder.results.warnings[:] = manifest.left_out.values()
    scheduler = Scheduler(recorder, start.deadline)
    writer = Writer(recorder, start.tracking_uri)
    status: SweepStatus | None = None

    def stopping() -> bool:
        if stop.is_set() and recorder.results.status == "running" and not scheduler.is_done:
            # Before Tune winds down, because `ray job stop` may wait no more than three seconds.
            recorder.results.status = "stopped"
            recorder.save()
            writer.start()
            writer.hurry()
        recorder.save_if_due()
        if scheduler.has_begun:  # no sooner, since opening the store would slow the workers' start
            writer.start()
        return stop.is_set() or scheduler.must_halt

    try:
        if not scheduler.is_done:
            recorder.reopen()
        if not scheduler.is_done and not scheduler.must_halt:
            # Ray's start is mostly waiting, and Tune imports MLflow whether or not we track.
            with ThreadPoolExecutor(1) as meanwhile:
                meanwhile.submit(import_mlflow)
                ray.enter_context(_ray(manifest.placement, scratch))
            signal.signal(signal.SIGTERM, lambda *_: stop.set())  # Ray has just set its own
            run_on_tune(scheduler, manifest.placement, scratch, stopping)
    except Exception as error:
        status, account = "failed", without_secrets("".join(traceback.format_exception(error)))
        if is_disk_full(error):
            recorder.results.halted_by = "disk_full"
        recorder.warn(f"The sweep broke off: {account.strip().splitlines()[-1].rstrip('.')}. See {LOG}.")
        print(account, file=sys.stderr)
    if recorder.results.halted_by == "same_failure":
        status = "failed"

    from sweeps.report.write import write_report

    try:
        recorder.close(status or (None if scheduler.is_done else "stopped"))
        write_report(storage.folder, storage.uri)
    finally:
        writer.finish()


def _ray(placement: Placement, scratch: Path) -> AbstractContextManager[None]:
    if not placement.on_cluster:
        return local_ray(placement, scratch)
    given = job_runtime_env().get("env_vars", {})  # Ray refuses a second value for any of these
    return joined(runtime_env={"env_vars": {k: v for k, v in WORKER_ENVIRONMENT.items() if k not in given}})
