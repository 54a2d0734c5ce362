"""Finds a trial's length as it trains, and ends a trial on time without cutting it off.

Under `epochs: auto` the rate stays constant along a trunk. Short cool-downs branch from it, and each ends
just as a plain `wsd` run of that length would:

    rate  /‾‾‾‾‾\\‾‾‾‾‾‾\\‾‾‾‾‾‾\\‾‾‾‾‾‾\\
         /       1      2      3      4 epochs

A fork is an ordinary checkpoint, and the best branch's weights are a file beside it, so nothing more is held
in memory and a killed trial goes on. `lengths.py` has the rule that says when to stop.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from trainables.settings import AUTO_EPOCHS, Settings
from trainables.training import checkpoints
from trainables.training.job import Job
from trainables.training.lengths import (
    Ending,
    FoundLength,
    Reading,
    epochs_of,
    flat_readings,
    has_levelled,
)
from trainables.training.process_group import ProcessGroup
from trainables.training.schedules import lr_factor, steps_per_epoch, warmup_steps
from trainables.training.trial_files import CurvePoint

_CAUTION = 1.15  # on the time that is still needed
_WORTH_A_BRANCH = 1.1  # times the last length that was scored


class Steered(Protocol):
    """What a course needs of the `Trainer` that follows it."""

    job: Job
    settings: Settings
    group: ProcessGroup
    step: int

    @property
    def rows(self) -> Sequence[Any]: ...
    def weights(self) -> dict[str, Tensor]: ...
    def set_weights(self, weights: dict[str, Tensor] | None) -> None: ...
    def read_state(self, path: Path) -> dict[str, Any]: ...
    def write_state(self, path: Path, state: dict[str, Any]) -> None: ...
    def rewind(self, path: Path) -> None: ...


class Course:
    """The course of a trial of a given length: which batch and which rate each step takes.

    If the job has a `finish_by` and its schedule is `wsd`, the cool-down begins early enough to end by then.
    """

    found: FoundLength | None = None
    fork: int | None = None  # the step whose checkpoint must be kept

    def __init__(self, trainer: Steered, length: int) -> None:
        self._trainer, self._schedule = trainer, trainer.settings
        self.length = length  # the steps of the run, or of the branch, that is being trained
        self.spent = 0  # the steps of earlier cool-downs, which took the trunk no further
        self._timed_from: tuple[float, int] | None = None
        self._scoring_seconds: float | None = None  # of the eval split
        self._held_out: tuple[int, int] | None = None

    @property
    def position(self) -> int:
        """The step as a plain run would count it."""
        return self._trainer.step - self.spent

    def rate(self) -> float:
        return self._schedule.lr * lr_factor(self._schedule, self.position, self.length)

    def after_step(self) -> bool:
        """Shorten the run if time requires it, and return whether this step needs a checkpoint."""
        trainer = self._trainer
        is_timed = trainer.job.finish_by is not None and self._schedule.schedule == "wsd"
        # The workers' clocks differ, so the lead worker decides for all.
        if is_timed and (length := trainer.group.from_lead(self._length_in_time)) < self.length:
            self._shorten(length)
        return False

    def hear(self, points: Iterable[CurvePoint]) -> None:
        """Take the training losses since the last call."""

    def state(self) -> dict[str, Any] | None:
        return None

    def _shorten(self, length: int) -> None:
        warmup = warmup_steps(self._schedule, self.length)
        self._schedule, self.length = self._schedule.model_copy(update={"warmup": warmup}), length

    def _last_at_full_rate(self, length: int) -> int:
        """Return the step after which a run of that length leaves the trunk."""
        warmup = warmup_steps(self._schedule, self.length)
        schedule = self._schedule.model_copy(update={"warmup": warmup, "final_lr_ratio": 0.0})
        steps = range(warmup + 1, length + 1)
        return min(
            length, warmup + bisect_left(steps, True, key=lambda n: lr_factor(schedule, n, length) < 1)
        )

    def _steps_in_time(self) -> float:
        """Return how many more steps would leave time to score and save the model by `finish_by`."""
        trainer, now = self._trainer, time.time()
        job = trainer.job
        self._timed_from = since, first = self._timed_from or (now, trainer.step)
        if job.finish_by is None or trainer.step < first + 2:  # the first step may have compiled
            return math.inf
        each = max(now - since, 1e-9) / (trainer.step - first)
        if self._held_out is None:
            data, most = job.open_data(), job.settings.max_length
            self._held_out = (
                len(data.scoring("eval", most)),
                job.scores_test and len(data.scoring("test", most)),
            )
        evaluated, tested = self._held_out
        scoring = self._scoring_seconds or each * evaluated / job.settings.batch_size * (
            1 if job.metrics else 0.4
        )
        closing = scoring * ((2 if self.found else 1) + tested / evaluated)
        return ((job.finish_by - now) / _CAUTION - closing) / each

    def _length_in_time(self) -> int:
        steps, position = self._steps_in_time(), self.position
        if position + steps >= self.length:
            return self.length
        if position > self._last_at_full_rate(self.length):  # it is cooling down already
            return self.length if time.time() < (self._trainer.job.finish_by or 0) else position
        lengths = range(position, self.length + 1)
        soonest = lengths[bisect_left(lengths, position, key=self._last_at_full_rate)]
        return soonest if position + steps < soonest + 1 else self.length


class Branches(Course):
    """The course of `epochs: auto`. The loop scores the end of each branch, and tells `read`."""

    found: FoundLength

    def __init__(self, trainer: Steered) -> None:
        settings = trainer.settings
        self._per_epoch = steps_per_epoch(len(trainer.rows), settings.batch_size)
        warmup = warmup_steps(settings, self._per_epoch)
        lengths = [epochs * self._per_epoch for epochs in AUTO_EPOCHS]
        self._lengths = [steps for steps in lengths if steps > warmup] or lengths[-1:]
        super().__init__(trainer, self._lengths[0])
        self._schedule = settings.model_copy(update={"schedule": "wsd", "warmup": warmup})
        self.found = FoundLength(metric=trainer.job.objective.metric, warmup=warmup)
        self._best_path = checkpoints.best_path(trainer.job.folder)
        self._fork_position, self._is_last = 0, False
        self._losses: list[float] = []  # of this cool-down
        self._holds_best = False

    def state(self) -> dict[str, Any]:
        return {
            "found": self.found.model_dump(),
            "steps": (self.length, self.spent, self.fork, self._fork_position),
            "is_last": self._is_last,
            "losses": self._losses,
        }

    def resume(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint's `state`, with the best branch that lies beside it."""
        trainer, self.found = self._trainer, FoundLength(**state["found"])
        self.length, self.spent, self.fork, self._fork_position = state["steps"]
        self._is_last, self._losses = state["is_last"], state["losses"]

        def best() -> Reading | None:
            assert trainer.job.resume_from
            source = trainer.job.resume_from.parent
            fork = [checkpoints.checkpoint_path(trainer.job.folder, self.fork)] if self.fork else []
            checkpoints.bring(source, [self._best_path, *fork])
            # It may be newer than the checkpoint, and its weights are the only ones left.
            is_kept = self._best_path.exists()
            return (
                Reading(**checkpoints.read_state(self._best_path, mapped=True)["reading"])
                if is_kept
                else None
            )

        self.found.best = trainer.group.from_lead(best)

    def after_step(self) -> bool:
        super().after_step()
        is_last = self._is_last or self.length == self._lengths[-1]
        if is_last or self.position != self._last_at_full_rate(self.length):
            return False
        self.fork, self._fork_position = self._trainer.step, self.position
        return True

    def _shorten(self, length: int) -> None:
        self.length, self._is_last = length, True

    def hear(self, points: Iterable[CurvePoint]) -> None:
        begins = self.spent + self._last_at_full_rate(self.length)
        self._losses += [point.metrics["loss"] for point in points if point.step >= begins]

    def read(self, scores: dict[str, float], seconds: float) -> None:
        """Take the scores of the branch that has just ended. Then go back to the trunk, or end the trial."""
        trainer, found, objective = self._trainer, self.found, self._trainer.job.objective
        reading = Reading(
            epochs=epochs_of(self.length, self._per_epoch),
            steps=self.length,
            score=scores[objective.metric],
            eval_loss=scores["eval_loss"],
            train_loss=sum(self._losses) / max(len(self._losses), 1),
        )
        found.readings.append(reading)
        self._scoring_seconds = seconds
        self._leave_out(seconds)
        self._holds_best = not found.best or reading.standing(objective) <= found.best.standing(objective)
        if self._holds_best:
            found.best = reading
        if ending := trainer.group.from_lead(self._why_end):
            self.end(ending)
            return
        began = time.time()
        if self._holds_best:
            trainer.write_state(
                self._best_path, {"reading": reading.model_dump(), "weights": trainer.weights()}
            )
        assert self.fork is not None
        trainer.rewind(checkpoints.checkpoint_path(trainer.job.folder, self.fork))
        self.spent, self._losses, self._holds_best = trainer.step - self._fork_position, [], False
        self.length = next(steps for steps in self._lengths if steps > self.length)
        self._leave_out(time.time() - began)

    def _leave_out(self, seconds: float) -> None:
        """Keep time that went on something else out of the pace of the steps."""
        if self._timed_from:
            self._timed_from = self._timed_from[0] + seconds, self._timed_from[1]

    def _why_end(self) -> Ending | None:
        if has_levelled(self.found.readings, self._trainer.job.objective):
            return "flat"
        if self.length >= self._lengths[-1]:
            return "most"
        if self._is_last or self._fork_position + self._steps_in_time() < _WORTH_A_BRANCH * self.length:
            return "time"
        return None

    def end(self, why: Ending) -> None:
        found = self.found
        assert found.best is not None
        found.ended, self.length = why, self.position
        is_flat = flat_readings(found.readings, self._trainer.job.objective) > 0
        found.is_rising = why in ("time", "most") and not is_flat
        by_steps = {one.steps: one for one in (*found.readings, found.best)}
        found.readings = [by_steps[steps] for steps in sorted(by_steps)]

    def restore_best(self) -> None:
        if not self._holds_best:
            trainer = self._trainer
            trainer.set_weights(
                trainer.read_state(self._best_path)["weights"] if trainer.group.leads else None
            )
