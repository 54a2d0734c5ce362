"""The driver's half of `sweepwright run`, in a process of its own.

It drives the sweep with Ray Tune as the executor, keeps MLflow up to date meanwhile, and writes the report.
"""

import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sweeps.driver.local_ray import ray_for
from sweeps.driver.loop import drive, job_for
from sweeps.driver.process import Requests, Start
from sweeps.driver.ray_start import ray_logs
from sweeps.driver.tune_experiment import write_experiment
from sweeps.driver.tuning import run_on_tune
from sweeps.folder.final_model import fetch_final_scores
from sweeps.folder.manifest import load_manifest
from sweeps.folder.opening import remove_leftovers
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import LOG, Storage, open_storage
from sweeps.scheduling.scheduler import Scheduler
from sweeps.tracking.store import import_mlflow
from sweeps.tracking.writer import writers_for
from trainables.errors import without_secrets
from trainables.faults import is_disk_full


def drive_on_ray(start: Start, scratch: Path, asked: Requests) -> None:
    storage = open_storage(start.where)
    # Ray is left last, when the results are safe and no thread of ours can get in the way of its shutdown.
    with storage.writing(start.claim_token), ExitStack() as ray:
        _drive(start, storage, scratch, asked, ray)


def _drive(start: Start, storage: Storage, scratch: Path, asked: Requests, ray: ExitStack) -> None:
    manifest = load_manifest(storage.folder)
    recorder = Recorder(manifest, storage)
    stop, writers = asked.stop, writers_for(manifest, storage, start.tracking_uri, start.mirror_uri)
    recorder.start(writers[0].stored_uri)
    remove_leftovers(recorder.results, storage)
    scheduler = Scheduler(recorder, start.deadline)

    def note_tracking() -> None:
        for state in (state for writer in writers for state in writer.news()):
            recorder.note_tracking(state)

    def stopping() -> bool:
        scheduler.is_stopping = asked.save_and_stop.is_set()
        if stop.is_set() and recorder.results.status == "running" and not scheduler.is_done:
            # Before Tune winds down, because `ray job stop` may wait no more than three seconds.
            recorder.stop()
            for writer in writers:
                writer.start()
                writer.hurry()
        note_tracking()
        recorder.save_if_due()
        if scheduler.has_begun:  # no sooner, since opening the store would slow the workers' start
            for writer in writers:
                writer.start()
        return stop.is_set() or scheduler.must_halt

    def may_retry() -> bool:
        if stop.is_set() or scheduler.must_halt:
            return False
        recorder.warn(f"Ray did not start at the first try. Its own account is in {LOG}.")
        recorder.save()
        return True

    def on_ray(scheduler: Scheduler) -> None:
        try:
            # Ray's start is mostly waiting, and Tune imports MLflow whether or not we track.
            with ThreadPoolExecutor(1) as meanwhile:
                meanwhile.submit(import_mlflow)
                ray.enter_context(ray_for(manifest.placement, scratch, may_retry))
            signal.signal(signal.SIGTERM, lambda *_: stop.set())  # Ray has just set its own
            jobs = partial(job_for, manifest=manifest, storage=storage, deadline=start.deadline)
            run_on_tune(scheduler, jobs, manifest.placement, scratch, stopping)
        except Exception as error:
            scheduler.break_off()
            account = without_secrets("".join(traceback.format_exception(error)))
            if is_disk_full(error):
                recorder.halt("disk_full")
            recorder.warn(f"The sweep broke off: {account.strip().splitlines()[-1].rstrip('.')}. See {LOG}.")
            print(ray_logs(scratch), account, sep="\n", file=sys.stderr)
        note_tracking()

    try:
        drive(scheduler, on_ray, lambda: stop.is_set() or asked.save_and_stop.is_set())
        from sweeps.report.write import write_files

        storage.fetch_predictions()
        fetch_final_scores(recorder.results, storage)
        write_files(storage.folder, storage.uri)
        write_experiment(recorder.results, storage.folder)
    finally:
        for writer in writers:
            writer.finish()
            note_tracking()
            recorder.save()
