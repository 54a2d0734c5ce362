"""The one training loop, for fine-tuning and pretraining, under every runner.

`run_trial` takes a `Job` and yields `Record`s. The `Trainer` holds the model and takes the steps. This module
decides when to report, evaluate, prune and save a checkpoint, and how the trial ends.
"""

import contextlib
import math
import time
from collections.abc import Generator, Iterator
from functools import partial

import torch
import transformers

from trainables.data.examples import HeldOut
from trainables.errors import DivergedError, InputError
from trainables.hardware.memory import release_memory
from trainables.scoring.metrics.recorded import RETAIN_LOSS
from trainables.scoring.spec import beside_users
from trainables.tasks import TASKS
from trainables.training import checkpoints
from trainables.training.branches import Branches
from trainables.training.job import Job, Outbox, Record, last_record
from trainables.training.process_group import ProcessGroup
from trainables.training.schedules import first_pruning_step, rung_places, rung_steps
from trainables.training.trainer import Trainer
from trainables.training.trial_files import CurvePoint, SplitScores, write_scores
from trainables.training.trial_model import ModelCache

RECORD_SECONDS = 1.5
CHECKPOINT_SECONDS = 600  # without checkpoint_every
# A final loss this many times that of guessing uniformly is a blow-up that happened to stay finite.
DIVERGED_RATIO = 3


def run_trial(
    job: Job, cache: ModelCache | None = None, group: ProcessGroup | None = None, outbox: Outbox | None = None
) -> Generator[Record, None, None]:
    """Run one trial, and yield its records.

    An error becomes a last record with a final status, except that a checkpoint which does not fit the job
    raises `InputError`. A trial that is stopped through its outbox ends without a final record.
    """
    transformers.utils.logging.disable_progress_bar()
    last = Record()
    try:
        for last in _attempt(job, cache or ModelCache(), group, outbox):
            yield last
        return
    except Exception as error:
        if isinstance(error, InputError) and last.total_steps is None and job.resume_from:
            raise  # a checkpoint that does not fit is the user's to mend, not a failed trial
        last = last_record(last, error)
    # Only here, outside the handler, has the traceback let go of the run's tensors.
    release_memory(torch.device(job.device))
    yield last


def _attempt(
    job: Job, cache: ModelCache, group: ProcessGroup | None, outbox: Outbox | None
) -> Iterator[Record]:
    group, outbox = group or ProcessGroup(), outbox or Outbox(job)
    try:
        trainer = Trainer(job, cache, group, _ReferenceWatch(group, outbox))
    except _GivenUpError:
        if not outbox.stopped:
            yield Record(status="failed", interrupted="time_limit")
        return
    try:
        yield from train(trainer, outbox)
    except GeneratorExit:
        trainer.close()
        raise
    trainer.close()  # not after an error, which may have left the base half changed


class _GivenUpError(Exception):
    """A stop or the deadline came while the reference was being scored. The cache keeps its rows so far."""


class _ReferenceWatch:
    """Reports progress and checks for a stop while the reference model is scored, which can take an hour."""

    def __init__(self, group: ProcessGroup, outbox: Outbox) -> None:
        self._group, self._outbox, self._told_at = group, outbox, time.monotonic()

    def __call__(self, rows: int) -> None:
        if time.monotonic() - self._told_at > RECORD_SECONDS:
            self._outbox.put(Record(reference_rows=rows))
            self._told_at = time.monotonic()
        if self._group.from_lead(lambda: self._outbox.is_late or self._outbox.stopped):
            raise _GivenUpError


def train(trainer: Trainer, outbox: Outbox | None = None) -> Iterator[Record]:
    """Train to the last step, yielding a record every second or two and at each evaluation."""
    job, group = trainer.job, trainer.group
    outbox = outbox or Outbox(job)
    trainer.evaluator.counter.tell = lambda scoring: outbox.put(Record(scoring=scoring))
    rungs = rung_steps(trainer.total_steps, job.rungs) if job.prunable and not trainer.course.found else {}
    outbox.curve.places = rung_places(rungs, trainer.total_steps)
    for point in trainer.recovered_points:  # the driver may never have received these rungs
        if point.step in rungs and job.objective.metric in point.metrics:
            outbox.curve.costs[rungs[point.step]] = job.objective.cost(point.metrics[job.objective.metric])
    yield _record(trainer, trainer.recovered_points)
    best, course = _Best(trainer), trainer.course
    try:
        while True:
            if not (yield from _steps(trainer, outbox, rungs, best)):
                return
            if not isinstance(course, Branches) or course.found.ended:
                break
            began = time.time()
            scores = _interim_scores(trainer, None)
            course.read(scores, time.time() - began)
            yield _record(trainer, [], scores)
    except DivergedError:
        if not isinstance(course, Branches) or not course.found.best:
            raise
        course.end("diverged")  # a shorter branch was sound
    if isinstance(course, Branches):
        course.restore_best()
    try:
        last = _finish(trainer, best)
    except Exception as error:
        # Scoring may run out of memory where training did not. Keep what was trained.
        is_as_trained = trainer.step and not best.restored and not course.found
        if is_as_trained and group.size == 1 and not isinstance(error, DivergedError):
            with contextlib.suppress(OSError):
                trainer.save_checkpoint(outbox.unstored_points())
        raise
    yield last


def _steps(
    trainer: Trainer, outbox: Outbox, rungs: dict[int, int], best: "_Best"
) -> Generator[Record, None, bool]:
    """Train to the end of the run or of its present branch. Return False if the trial stopped before that."""
    job, settings, group = trainer.job, trainer.settings, trainer.group
    saved_at = time.monotonic()
    while trainer.step < trainer.total_steps:
        trainer.take_step()
        forks = trainer.course.after_step()

        at_end, rung = trainer.step == trainer.total_steps, rungs.get(trainer.step)
        evaluates = _every(settings.eval_every, trainer.step) and not at_end
        # The workers' clocks differ, so the lead worker decides for all.
        reports, saves, is_stopping, stopped = group.from_lead(partial(_due, trainer, saved_at, outbox))
        if stopped:
            return False
        saves |= forks
        if not (reports or saves or evaluates or at_end or rung):
            continue
        points = trainer.meter.read()
        trainer.compare_peaks()
        if lost := [point.step for point in points if "loss" not in point.metrics]:
            trainer.step = lost[0]
            yield _record(trainer, [point for point in points if point.step < trainer.step])
            raise DivergedError(f"The training loss is not finite at step {trainer.step}.")
        trainer.course.hear(points)
        scores = {}
        if evaluates or rung:
            scores = _interim_scores(trainer, best if evaluates else None)
        record = _record(trainer, points, scores).model_copy(
            update={"rung": rung, "before_checkpoint": saves}
        )
        if rung:
            cost = job.objective.cost(scores[job.objective.metric])
            is_behind = group.from_lead(partial(outbox.is_behind, rung, cost, best.cost))
            if is_behind and trainer.step >= first_pruning_step(settings, trainer.total_steps):
                yield record.model_copy(update={"status": "pruned"})
                return False
        yield record
        if saves:
            trainer.save_checkpoint(outbox.unstored_points())
            saved_at = time.monotonic()
            if is_stopping:
                yield _record(trainer, []).model_copy(
                    update={"status": "failed", "interrupted": "time_limit"}
                )
                return False
            if job.remote:
                yield _record(trainer, [])  # putting a record uploads the checkpoint
    return True


def _due(trainer: Trainer, saved_at: float, outbox: Outbox) -> tuple[bool, bool, bool, bool]:
    """Say which are due: a record, a checkpoint, a stop for the time limit, and a stop by the driver."""
    at_end, period = trainer.step == trainer.total_steps, trainer.settings.checkpoint_every
    is_stopping = not at_end and outbox.is_late
    saves = (
        at_end or _every(period, trainer.step) if period else time.monotonic() - saved_at > CHECKPOINT_SECONDS
    )
    return trainer.meter.unread_seconds > RECORD_SECONDS, saves or is_stopping, is_stopping, outbox.stopped


def _every(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0


def _record(trainer: Trainer, points: list[CurvePoint], scores: dict[str, float] | None = None) -> Record:
    if scores:
        points = [*points, CurvePoint(step=trainer.step, time=time.time(), metrics=scores)]
    return Record(
        step=trainer.step,
        total_steps=trainer.total_steps,
        metrics=trainer.costs() | (scores or {}),
        points=points,
        length=trainer.course.found and trainer.course.found.model_copy(deep=True),
        hardware=trainer.hardware(),
    )


def _interim_scores(trainer: Trainer, best: "_Best | None") -> dict[str, float]:
    """Evaluate in mid-training. Answers are generated, and retain rows scored, only for the objective."""
    needed = [metric for metric in trainer.job.metrics if metric.name == trainer.job.objective.metric]
    retains = trainer.job.objective.metric == RETAIN_LOSS.name
    scores = trainer.evaluator.summary(
        trainer.evaluator.scores("eval", needed, retains=retains, is_final=False), "eval"
    )
    if best:
        best.consider(scores)
    return scores


class _Best:
    """Tracks the best weights so far for `end_on: best`. They are kept on disk, so they survive a kill."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._path = checkpoints.best_path(trainer.job.folder)
        self.cost, self.restored = math.inf, False
        # A trial that finds its length ends on its best branch in any case.
        self.is_wanted = trainer.settings.end_on == "best" and not trainer.course.found
        earlier = trainer.job.resume_from and trainer.job.resume_from.with_name(self._path.name)
        if earlier and earlier.exists() and self.is_wanted:
            saved = trainer.read_state(earlier)
            if saved["step"] <= trainer.total_steps:
                self.cost = saved["cost"]
                if trainer.group.leads and earlier.resolve() != self._path.resolve():  # into another folder
                    checkpoints.write_state(self._path, saved)

    def consider(self, scores: dict[str, float]) -> None:
        trainer = self._trainer
        cost = trainer.job.objective.cost(scores[trainer.job.objective.metric])
        if self.is_wanted and cost < self.cost:
            self.cost = cost
            trainer.write_state(
                self._path, {"step": trainer.step, "cost": cost, "weights": trainer.weights()}
            )

    def restore(self) -> int:
        trainer = self._trainer
        saved = trainer.read_state(self._path) if trainer.group.leads else {}
        self.restored = True
        trainer.set_weights(saved.get("weights"))
        return trainer.group.from_lead(lambda: int(saved["step"]))


def _finish(trainer: Trainer, best: _Best) -> Record:
    """Score the trained model, save it if it is wanted, and return the trial's last record."""
    job, objective = trainer.job, trainer.job.objective

    stored: dict[HeldOut, SplitScores] = {}

    def is_best(metrics: dict[str, float]) -> bool:
        return job.to_beat is None or objective.cost(metrics[objective.metric]) <= objective.cost(job.to_beat)

    def scored(split: HeldOut) -> dict[str, float]:
        def answers_if(losses: SplitScores) -> bool:
            return (
                split == "test"
                or not job.answers_if_best
                or is_best(trainer.evaluator.summary(losses, split))
            )

        stored[split] = scores = trainer.evaluator.scores(split, job.metrics, answers_if=answers_if)
        if trainer.group.leads:
            write_scores(job.folder, split, scores)
        trainer.compare_peaks()
        return trainer.evaluator.summary(scores, split)

    if trainer.total_steps > trainer.resumed_at:
        trainer.stepper.backend.verify()
    record = _record(trainer, [], scored("eval"))
    metrics = record.metrics
    if best.is_wanted:
        step = trainer.step
        if job.settings.checkpoint_every:  # a longer run may go on from here
            best.consider(metrics)
        if best.cost < objective.cost(metrics[objective.metric]):
            step = best.restore()
            metrics |= scored("eval")
        metrics |= beside_users({"best_step": step}, job.metrics)
    if trainer.step and metrics["eval_loss"] > DIVERGED_RATIO * math.log(trainer.trial_model.vocabulary_size):
        raise DivergedError(f"The loss grew to {metrics['eval_loss']:.3g}, far above that of guessing.")
    beats = is_best(metrics)
    is_judged = beats or not job.is_judged_if_best
    if job.scores_test and is_judged:
        metrics |= scored("test")
    metrics |= beside_users(trainer.evaluator.routing(), job.metrics) | trainer.trial_model.check_base()
    metrics |= trainer.evaluator.serving(times_answers=job.times_answers and is_judged)
    if job.benchmarks and (beats or not job.benchmarks_if_best):
        stored["eval"].rows |= (benchmarks := trainer.evaluator.benchmarks())
        metrics |= {name: rows.value for name, rows in benchmarks.items()}
        if trainer.group.leads:
            write_scores(job.folder, "eval", stored["eval"])
    if TASKS[job.task].writes_sample:
        record.sample = trainer.evaluator.sample()
    if job.saves_model and beats:
        trainer.trial_model.save(job.folder / "model", trainer.stepper.parallel.whole)
        record.saved_model = True
    record.status = "finished"
    return record
