"""Starts of a sweep without Ray: the real preflight, scheduler and verdict, with each trial run in turn."""

from sweeps.config.sweep_file import read_sweep
from sweeps.driver.jobs import job_for
from sweeps.folder.opening import begun_sweep, refuse_changes, settle
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import Storage
from sweeps.preflight.fitting import coverage_of
from sweeps.preflight.preparation import prepare
from sweeps.preflight.resuming import bring_up_to_date
from sweeps.scheduling.scheduler import Scheduler
from sweeps.verdict.conclude import conclude
from trainables.training.job import Record
from trainables.training.loop import run_trial

OWN = {"name": "own", "trainer": "math:hypot", "resources": {"device": "cpu", "cpus": 1, "at_once": 1}}


def opened(folder, content, overrides=()):
    """The recorder of a new start, and the notes that it would print."""
    folder.mkdir(exist_ok=True)
    storage = Storage(folder)
    earlier = begun_sweep(storage)
    manifest, notes = prepare(read_sweep(content, overrides), earlier).manifest, []
    if earlier:
        refuse_changes(earlier, manifest, storage)
        notes = bring_up_to_date(earlier, manifest, storage)
    manifest = settle(manifest, storage)
    return Recorder(
        manifest, storage, {arm: coverage_of(manifest, arm) for arm in manifest.sweep.arms}
    ), notes


def play(recorder, score=None, most=1000, after_each=lambda: None):
    """`score` gives a trial's metrics, or None if it diverges. Without it the real loop runs."""
    scheduler = Scheduler(recorder)
    if not scheduler.is_done:
        recorder.reopen(conclude)
    for _ in range(most):
        if not (assignment := scheduler.next()):
            break
        if score:
            metrics = score(assignment.trial)
            status = "finished" if metrics else "diverged"
            records = [Record(status=status, step=1, total_steps=1, metrics=metrics or {})]
        else:
            records = run_trial(job_for(assignment, recorder.manifest, recorder.storage, None))
        for record in records:
            scheduler.take(assignment.trial.id, record)
        after_each()
    recorder.close(None if scheduler.is_done else "stopped", conclude)
    return recorder.results


def counts(results, stage):
    return {arm: sum((t.arm, t.stage) == (arm, stage) for t in results.trials) for arm in results.arms}
