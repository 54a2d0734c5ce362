"""Run a trial with the user's own `train(settings, report)` function in place of the built-in loop.

Its calls to `report` become the same `Record`s that the loop yields, so it is pruned and compared alike.
"""

import inspect
import math
import random
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainables.errors import InputError, without_secrets
from trainables.extensions.user_code import UserFunction, describe, load
from trainables.hardware.detection import device_name
from trainables.hardware.memory import release_memory
from trainables.training.job import Job, Outbox, Record, last_record
from trainables.training.schedules import next_reported_rung
from trainables.training.trial_files import CurvePoint

_RECORD_SECONDS = 1.5
_NAME = re.compile(r"[A-Za-z_][\w.-]*(/[A-Za-z_][\w.-]*)*", re.ASCII)  # what MLflow takes


class TrialEnded(Exception):
    """Raised by `report` when the trial is pruned or has diverged, or the sweep stops. Let it pass."""


def load_trainer(name: str, import_from: Path) -> UserFunction:
    trainer = load(name, import_from)
    trainer.check_signature("settings", "report")
    if inspect.isgeneratorfunction(trainer.function) or inspect.iscoroutinefunction(trainer.function):
        raise trainer.fault("must be a plain function that calls report, and returns its final metrics.")
    return trainer


def run_user_trainer(job: Job, outbox: Outbox) -> None:
    """Call the user's function, and put the trial's records into `outbox`.

    The last has a final status, whatever the function raised, unless the trial was stopped.
    """
    assert job.trainer is not None
    trainer, report = load_trainer(job.trainer, job.import_from), _Report(job, outbox)
    torch.set_num_threads(job.threads)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(job.settings.seed)
    report.begin()
    settings = _settings(job)
    try:
        final = trainer.function(settings, report)
        if not report.ended:
            report.finish(_checked(final, trainer, job.expected))
    except (Exception, SystemExit) as error:
        if not report.ended:
            failure = last_record(report.flush(), error)
            if not isinstance(error, InputError):
                failure.error = without_secrets(f"{trainer.place(error)}: {describe(error)}")
            outbox.put(failure)
    release_memory(torch.device(job.device))


def _settings(job: Job) -> dict[str, Any]:
    def found(source: Any) -> Any:
        """Resolve a path against the sweep file's folder, which is not a worker's current folder."""
        path = job.import_from / Path(source).expanduser() if isinstance(source, str) else None
        return str(path.absolute()) if path and (path.exists() or "*" in source) else source

    data = job.data and job.data | {split: found(job.data[split]) for split in ("train", "eval", "test")}
    (output := job.folder.absolute() / "output").mkdir(parents=True, exist_ok=True)
    more = {"model": found(job.settings.model), "data": data, "device": job.device, "output_dir": str(output)}
    return job.settings.as_dict() | more


def _checked(final: object, trainer: UserFunction, expected: tuple[str, ...]) -> dict[str, float]:
    wanted = f"Make it return its final metrics, such as {dict.fromkeys(expected, 0.5)}."
    if not isinstance(final, Mapping):
        raise trainer.fault(f"returned {final!r:.80}. {wanted}")
    if missing := [name for name in expected if name not in final]:
        raise trainer.fault(
            f"returned no {missing[0]}, only: {', '.join(map(str, final)) or 'nothing'}. {wanted}"
        )
    try:
        return _numbers(final)
    except ValueError as error:
        raise trainer.fault(f"returned metrics in which {error}.") from None


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    for name, value in metrics.items():
        if not isinstance(name, str) or len(name) > 200 or not _NAME.fullmatch(name):
            raise ValueError(f"{name!r:.80} cannot name a metric: use letters, digits, _ . - and /")
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise ValueError(f"{name} is {value!r:.80}, not a number")
    return {name: float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}


class _Report:
    """This is the `report` function that the user's trainer calls.

    A rung is the number of a report that has the objective: each of the first thirty, then ever fewer. The
    scheduler sets a threshold only at those that lie well into a trial.
    """

    def __init__(self, job: Job, outbox: Outbox) -> None:
        self._job, self._outbox = job, outbox
        self._step, self._evaluations, self._next_rung = 0, 0, 1
        self._least = math.inf
        self._metrics: dict[str, float] = {}
        self._points: list[CurvePoint] = []
        self.ended = False

    def begin(self) -> None:
        self.flush()
        self._began, self._flushed_at = time.perf_counter(), -math.inf

    def __call__(self, step: int, **metrics: Any) -> None:
        job, objective = self._job, self._job.objective
        self.ended |= self._outbox.stopped
        if self.ended:
            raise TrialEnded("This trial has ended.")
        if not hasattr(step, "__index__") or step < self._step:
            raise ValueError(f"report got the step {step!r}. Give a whole number, from {self._step} up")
        self._step, rung = int(step), None
        if not self._note(_numbers(metrics)):
            raise TrialEnded("This trial has diverged.")
        self._evaluations += objective.metric in metrics
        if job.prunable and self._evaluations == self._next_rung:
            rung, self._next_rung = self._next_rung, next_reported_rung(self._next_rung)
        if objective.metric in metrics:  # it may return its best
            self._least = min(self._least, objective.cost(self._metrics[objective.metric]))
        if rung and self._outbox.is_behind(
            rung, objective.cost(self._metrics[objective.metric]), self._least
        ):
            self.flush(status="pruned", rung=rung)
            raise TrialEnded("This trial is pruned.")
        if self._outbox.is_late:
            self.flush(status="failed", interrupted="time_limit")
            raise TrialEnded("The sweep has reached its time limit.")
        if rung or time.perf_counter() - self._flushed_at > _RECORD_SECONDS:
            self.flush(rung=rung)

    def finish(self, final: dict[str, float]) -> None:
        self._metrics["train_seconds"] = time.perf_counter() - self._began
        if self._note(final, on_curve=False):
            self.flush(status="finished", total_steps=self._step)

    def _note(self, metrics: dict[str, float], *, on_curve: bool = True) -> bool:
        """Record the metrics, and return False if the loss or the objective is not finite.

        Other values that are not finite, as is routine in fp16, are left out.
        """
        for name in ("loss", self._job.objective.metric):
            if not math.isfinite(metrics.get(name, 0)):
                self.flush(status="diverged", error=f"{name} is {metrics[name]} at step {self._step}.")
                return False
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self._metrics = {name: value for name, value in self._metrics.items() if name not in metrics} | finite
        if finite and on_curve:
            self._points.append(CurvePoint(step=self._step, time=time.time(), metrics=finite))
        return True

    def flush(self, **fields: Any) -> Record:
        job = self._job
        record = Record(
            total_steps=max(job.settings.steps or 0, self._step),
            step=self._step,
            metrics=self._metrics,
            points=self._points,
            hardware={
                "device": job.device,
                "device_name": device_name(job.device),
                "threads": str(job.threads),
            },
        ).model_copy(update=fields)
        self._points, self._flushed_at, self.ended = [], time.perf_counter(), record.status != "running"
        self._outbox.put(record)
        return record
