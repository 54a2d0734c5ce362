"""The one loop that drives a sweep, for `run`, `train` and `finish`.

The scheduler says what to run, and an executor runs it: either Ray Tune (`tuning.py`) or this process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.storage import Storage
from sweeps.resources.ray_job import within_upload
from sweeps.resources.signals import WARNINGS, handling
from sweeps.scheduling.scheduler import Assignment, Scheduler
from trainables.tasks.task import FROM_SCRATCH
from trainables.training.job import Job, Outbox, Record

# It asks `Scheduler.next` for trials and gives their records to `Scheduler.take`, until the scheduler is done
# or must halt.
Executor = Callable[[Scheduler], None]


def drive(
    scheduler: Scheduler, executor: Executor, is_interrupted: Callable[[], bool] = lambda: False
) -> None:
    """Run what is left of a sweep. However that ends, the results get a status and a verdict."""
    try:
        if not scheduler.is_done:
            scheduler.open()
        if not scheduler.is_done and not scheduler.must_halt:
            executor(scheduler)
        if scheduler.is_done:
            scheduler.judge(is_interrupted)
    finally:
        scheduler.close()


@dataclass
class InProcess:
    """The executor that runs one trial after another in this process, with no Ray."""

    job_for: Callable[[Assignment], Job]
    show: Callable[[Assignment, Record], None]  # called once a record has been taken
    run: Callable[[Job, Outbox], None] | None = None  # by default, as the job's kind runs it

    def __call__(self, scheduler: Scheduler) -> None:
        run = self.run or _on_warm_models()
        while not scheduler.must_halt and (assignment := scheduler.next()):
            job = self.job_for(assignment)
            outbox = _ToScheduler(job, scheduler, assignment, self.show)
            with handling(WARNINGS, outbox.save_and_stop):
                run(job, outbox)


def _on_warm_models() -> Callable[[Job, Outbox], None]:
    """Return a function that runs jobs, and keeps a base model loaded from one to the next."""
    from trainables.runners.staging import run_job
    from trainables.training.trial_model import ModelCache

    models = ModelCache()
    return lambda job, outbox: run_job(job, outbox, models)


class _ToScheduler(Outbox):
    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        assignment: Assignment,
        show: Callable[[Assignment, Record], None],
    ) -> None:
        super().__init__(job)
        self._scheduler, self._assignment, self._show = scheduler, assignment, show

    def save_and_stop(self) -> None:
        super().save_and_stop()
        self._scheduler.is_stopping = True

    def put(self, record: Record) -> None:
        self._scheduler.take(self._assignment.trial.id, record)
        self._show(self._assignment, record)


def job_for(assignment: Assignment, manifest: SweepManifest, storage: Storage, deadline: float | None) -> Job:
    """Make a job that a worker on any node can run. It goes on from its latest checkpoint, if it has one."""
    trial, root = assignment.trial, Path() if storage.uri else storage.folder.absolute()
    job = manifest.job(trial.ran_with, root, assignment.folder)
    checkpoint = storage.latest_checkpoint(assignment.folder)
    source, copy = job.source, manifest.model_copy_dir(trial.settings.get("model") or FROM_SCRATCH)
    if source and copy and manifest.placement.on_cluster:
        source = source.model_copy(update={"path": root / copy})
    portable = {
        "source": source,
        "remote": storage.uri,
        "import_from": within_upload(job.import_from) or job.import_from,
        "resume_from": checkpoint and root / checkpoint,
        "deadline": deadline,
    }
    return job.model_copy(update=portable | assignment.terms)
