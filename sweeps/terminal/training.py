"""One trial's progress, line by line, to the terminal and to a file."""

import math
import time
from pathlib import Path
from typing import TextIO

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import training_helped
from sweeps.resources.placement import Placement
from sweeps.summary.activity import rows_scored
from sweeps.summary.headline import headline
from sweeps.terminal.console import Terminal, clock
from sweeps.wording import duration, memory, number, printable, setting
from trainables.methods import METHODS
from trainables.training.job import Record

_LINE_SECONDS = 5.0
_SHOWN_SETTINGS = (
    "method",
    "lr",
    "rank",
    "shots",
    "quantization",
    "precision",
    "batch_size",
    "max_length",
    "seed",
)


class TrainingLog:
    def __init__(
        self, terminal: Terminal, file: TextIO, trial: Trial, folder: Path, placement: Placement
    ) -> None:
        self._terminal, self._file, self._folder = terminal, file, folder
        self._trial, self._trains = trial, METHODS[trial.settings["method"]].trains
        self._first: tuple[float, int] | None = None
        self._last_line = -math.inf
        shown = " ".join(f"{n}={setting(trial.settings[n])}" for n in _SHOWN_SETTINGS if n in trial.settings)
        self._write(f"Training {trial.id} in {folder} on {placement.device}: {shown}", "bold")

    def show(self, record: Record) -> None:
        now = time.monotonic()
        if record.scoring or record.reference_rows is not None:
            if now - self._last_line > _LINE_SECONDS:
                self._last_line = now
                self._write(
                    f"Scoring {rows_scored(record.scoring)}"
                    if record.scoring
                    else f"Scoring the reference: {record.reference_rows:,} rows so far"
                )
            return
        if self._first is None:
            self._first = (now, record.step)
            if record.step:
                self._write(f"Resumed at step {record.step}.")
        steps = [point for point in record.points if "loss" in point.metrics and point.step > self._first[1]]
        scores = next((point.metrics for point in record.points if "eval_loss" in point.metrics), None)
        prefix = f"step {record.step}/{record.total_steps}"
        if steps and (scores or record.step == record.total_steps or now - self._last_line > _LINE_SECONDS):
            self._last_line = now
            left = (
                (now - self._first[0])
                * ((record.total_steps or 0) - record.step)
                / (record.step - self._first[1])
            )
            self._write(f"{prefix}  {_listed(steps[-1].metrics)}  {clock(left)} left")
        if record.status == "finished":
            self._finish(record)
        elif record.status != "running":
            self._write(f"{record.status}: {record.error}", "red")
        elif scores:
            self._write(f"{prefix}  {_listed(scores)}", "cyan")

    def _finish(self, record: Record) -> None:
        metrics = record.metrics
        names = [name for point in record.points for name in point.metrics] + ["best_step"]
        if not self._trial.model_dir:  # a trainer's final metrics are on no curve
            names = list(metrics)
        self._write(
            f"finished  {_listed({name: metrics[name] for name in names if name in metrics})}", "green"
        )
        peak = f"; peak {memory(metrics['peak_memory_mb'])}" if "peak_memory_mb" in metrics else ""
        trained = f"Trained for {duration(metrics['train_seconds'])}" if self._trains else "Trained nothing"
        self._write(f"{trained}{peak}.")
        if record.sample is not None:
            self._write("Sample:")
            for line in record.sample.splitlines():
                self._write(f"  {line}")
        if self._trial.model_dir:
            self._write(f"Model: {self._folder / str(self._trial.model_dir)}")

    def show_outcome(self, results: Results) -> None:
        """The test scores before and after training, and what bears on them."""
        before = results.untrained.get(self._trial.settings.get("model", ""), {})
        for name, after in self._trial.metrics.items() if self._trial.model_dir else ():
            if name.startswith("test_"):
                was, now = ("before training", "after training") if self._trains else ("alone", "prompted")
                earlier = f"{number(before[name])} {was}, " if name in before else ""
                self._write(f"{name}: {earlier}{number(after)} {now}", "cyan")
        if training_helped(results) is False:
            self._write(headline(results), "bold")
        for warning in results.causes:
            self._write(f"Warning: {self._terminal.warning(results, warning)}", "yellow")

    def _write(self, line: str, style: str = "") -> None:
        self._terminal.line(line, style)
        print(printable(line), file=self._file, flush=True)


def _listed(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in metrics.items())
