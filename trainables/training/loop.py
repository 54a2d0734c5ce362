"""The one loop, for fine-tuning and pretraining, under every runner."""

import contextlib
import math
import sys
import time
import traceback
from collections.abc import Generator, Iterator
from functools import partial

import torch
import transformers

from trainables.data.examples import HeldOut
from trainables.errors import InputError
from trainables.hardware.memory import is_out_of_memory, release_memory
from trainables.redaction import without_secrets
from trainables.storage.files import is_disk_full
from trainables.storage.remote import RemoteError
from trainables.training import checkpoints
from trainables.training.evaluation import DivergedError, summary
from trainables.training.job import Job, Record
from trainables.training.process_group import Team, is_lost_peer
from trainables.training.schedules import rung_steps
from trainables.training.trainer import Run
from trainables.training.trial_files import Point, write_scores
from trainables.training.trial_model import Shelf

RECORD_SECONDS = 1.5
CHECKPOINT_SECONDS = 600  # without checkpoint_every
# A final loss this many times that of guessing uniformly is a blow-up that happened to stay finite.
DIVERGED_RATIO = 3


def run_trial(
    job: Job, shelf: Shelf | None = None, team: Team | None = None
) -> Generator[Record, None, None]:
    """Every record of a trial. The last has a final status, whatever went wrong. Close it to prune."""
    transformers.utils.logging.disable_progress_bar()
    last = Record()
    try:
        for last in _attempt(job, shelf or Shelf(), team):
            yield last
        return
    except Exception as error:
        if isinstance(error, InputError) and last.total_steps is None and job.resume_from:
            raise  # a checkpoint that does not fit is the user's to mend, not a failed trial
        last = last_record(last, error)
    # Only here, outside the handler, has the traceback let go of the run's tensors.
    release_memory(torch.device(job.device))
    yield last


def last_record(before: Record, error: Exception) -> Record:
    """How a trial ends on `error`, given the record before."""
    record = before.model_copy(update={"points": [], "rung": None, "saved_model": False})
    if isinstance(error, DivergedError):
        record.status, record.error = "diverged", str(error)
        return record
    print(without_secrets("".join(traceback.format_exception(error))), file=sys.stderr)
    record.status = "out_of_memory" if is_out_of_memory(error) else "failed"
    record.error = without_secrets(f"{type(error).__name__}: {error}")
    if is_disk_full(error):
        record.interrupted = "disk_full"
    elif record.status == "failed" and (is_lost_peer(error) or isinstance(error, RemoteError)):
        record.interrupted = "lost"
    return record


def _attempt(job: Job, shelf: Shelf, team: Team | None) -> Iterator[Record]:
    run = Run(job, shelf, team)
    try:
        yield from train(run)
    except GeneratorExit:
        run.close()
        raise
    run.close()  # not after an error: nothing vouches for that base


def train(run: Run) -> Iterator[Record]:
    """Train to the last step, yielding a record every second or two and at each evaluation."""
    settings = run.settings
    rungs = rung_steps(settings, run.total_steps) if run.job.prunable else {}
    yield _record(run, [])
    best, saved_at = _Best(run), time.monotonic()
    while run.step < run.total_steps:
        parts = run.next_parts()
        run.update(parts, run.gradients(parts))

        at_end = run.step == run.total_steps
        evaluates = _every(settings.eval_every, run.step) and not at_end
        # The workers' clocks differ, so the lead's counts.
        reports, saves, gives_way = run.team.from_lead(partial(_due, run, saved_at))
        if not (reports or saves or evaluates or at_end or run.step in rungs):
            continue
        points = run.meter.read()
        run.compare_peaks()
        if lost := [point.step for point in points if "loss" not in point.metrics]:
            run.step = lost[0]
            yield _record(run, [point for point in points if point.step < run.step])
            raise DivergedError(f"The training loss is not finite at step {run.step}.")
        scores = {}
        if evaluates or run.step in rungs:
            scores = run.on_lead(partial(_interim_scores, run, best if evaluates else None))
        yield _record(run, points, scores).model_copy(
            update={"rung": rungs.get(run.step), "before_checkpoint": saves}
        )
        # After the yield, so that a checkpoint is never ahead of the curve that was delivered.
        if saves:
            run.save_checkpoint()
            saved_at = time.monotonic()
            if gives_way:
                yield _record(run, []).model_copy(update={"status": "failed", "interrupted": "time_limit"})
                return
            if run.job.remote:
                yield _record(run, [])  # a record is what sends a checkpoint on its way
    try:
        last = run.on_lead(partial(_finish, run, best))
    except Exception as error:
        # Scoring may run out of memory where training did not. Keep what was trained.
        if run.step and run.team.size == 1 and not isinstance(error, DivergedError) and not best.restored:
            with contextlib.suppress(OSError):
                run.save_checkpoint()
        raise
    yield last


def _due(run: Run, saved_at: float) -> tuple[bool, bool, bool]:
    """Whether it is time for a record, for a checkpoint, and to give way to the sweep's time limit."""
    at_end, period = run.step == run.total_steps, run.settings.checkpoint_every
    gives_way = not at_end and run.job.deadline is not None and time.time() > run.job.deadline
    saves = at_end or _every(period, run.step) if period else time.monotonic() - saved_at > CHECKPOINT_SECONDS
    return run.meter.unread_seconds > RECORD_SECONDS, saves or gives_way, gives_way


def _every(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0


def _record(run: Run, points: list[Point], scores: dict[str, float] | None = None) -> Record:
    if scores:
        points = [*points, Point(step=run.step, time=time.time(), metrics=scores)]
    return Record(
        step=run.step,
        total_steps=run.total_steps,
        metrics=run.costs() | (scores or {}),
        points=points,
        hardware=run.hardware(),
    )


def _interim_scores(run: Run, best: "_Best | None") -> dict[str, float]:
    """Answers are generated only if the objective needs them."""
    needed = [metric for metric in run.job.metrics if metric.name == run.job.objective.metric]
    scores = summary(run.evaluator.scores("eval", needed), "eval")
    if best:
        best.consider(scores)
    return scores


class _Best:
    """For `end_on: best`: the best weights so far wait on disk, where they outlive a kill."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._path = checkpoints.best_path(run.job.folder)
        self.cost, self.restored = math.inf, False
        earlier = run.job.resume_from and run.job.resume_from.with_name(self._path.name)
        if earlier and earlier.exists() and run.settings.end_on == "best":
            saved = checkpoints.read_state(earlier)
            if saved["step"] <= run.total_steps:
                self.cost = saved["cost"]
                if earlier.resolve() != self._path.resolve():  # resuming into another folder
                    checkpoints.write_state(self._path, saved)

    def consider(self, scores: dict[str, float]) -> None:
        run = self._run
        cost = run.job.objective.cost(scores[run.job.objective.metric])
        if run.settings.end_on == "best" and cost < self.cost:
            self.cost = cost
            checkpoints.write_state(self._path, {"step": run.step, "cost": cost, "weights": run.weights()})

    def restore(self) -> int:
        saved = checkpoints.read_state(self._path)
        self.restored = True
        self._run.set_weights(saved["weights"])
        return int(saved["step"])


def _finish(run: Run, best: _Best) -> Record:
    job, objective = run.job, run.job.objective

    def scored(split: HeldOut) -> dict[str, float]:
        scores = run.evaluator.scores(split, job.metrics)
        write_scores(job.folder, split, scores)
        return summary(scores, split)

    if run.total_steps > run.resumed_at:
        run.backend.verify()
    record = _record(run, [], scored("eval"))
    metrics = record.metrics
    if job.settings.end_on == "best":
        metrics["best_step"] = run.step
        if job.settings.checkpoint_every:  # a longer run may go on from here
            best.consider(metrics)
        if best.cost < objective.cost(metrics[objective.metric]):
            metrics |= {"best_step": best.restore(), **scored("eval")}
    if run.step and metrics["eval_loss"] > DIVERGED_RATIO * math.log(run.learner.vocabulary_size):
        raise DivergedError(f"The loss grew to {metrics['eval_loss']:.3g}, far above that of guessing.")
    if job.scores_test:
        metrics |= scored("test")
    metrics |= run.learner.check_base()
    if job.task == "pretrain":
        record.sample = run.evaluator.sample()
    beats = job.to_beat is None or objective.cost(metrics[objective.metric]) <= objective.cost(job.to_beat)
    if job.saves_model and beats:
        run.learner.save(job.folder / "model")
        record.saved_model = True
    record.status = "finished"
    return record
