"""Starts of a sweep without Ray: the real way in and the real loop, with trials run in this process."""

from sweeps.commands.opening import open_sweep
from sweeps.drafting.sources import read_file
from sweeps.driver.loop import InProcess, drive, job_for
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import Storage
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.scheduler import Scheduler
from trainables.training.job import Record

OWN = {"name": "own", "trainer": "math:hypot", "resources": {"device": "cpu", "cpus": 1, "at_once": 1}}


def opened(folder, content, overrides=()):
    """The recorder of a new start, and its notes on the stored trials."""
    storage, file = Storage(folder), read_file(content, overrides)
    with open_sweep(storage, lambda earlier: (prepare(file, earlier).manifest, [])) as sweep:
        return Recorder(sweep.write(), storage), sweep.notes


def play(recorder, score=None, most=1000, after_each=lambda: None):
    """`score` gives a trial's metrics, or None if it diverges. Without it the trials really run."""
    scheduler, assigned = Scheduler(recorder), []

    def job_of(assignment):
        assigned.append(assignment.trial)
        return job_for(assignment, recorder.manifest, recorder.storage, None)

    def scored(job, outbox):
        metrics = score(assigned[-1])
        outbox.put(
            Record(status="finished" if metrics else "diverged", step=1, total_steps=1, metrics=metrics or {})
        )

    def after(assignment, record):
        if record.status != "running":
            scheduler.is_stopping = len(assigned) >= most
            after_each()

    drive(scheduler, InProcess(job_of, after, scored if score else None))
    return recorder.results


def counts(results, stage):
    return {arm: sum((t.arm, t.stage) == (arm, stage) for t in results.trials) for arm in results.arms}
