"""A running sweep: a live table on a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Retry, Trial
from sweeps.folder.selection import trials_of
from sweeps.folder.storage import load_results
from sweeps.scheduling.time_left import time_left
from sweeps.summary.activity import activities, other_activities, rows_scored
from sweeps.summary.search_notes import time_chosen
from sweeps.terminal.console import Terminal, clock, clock_range, table
from sweeps.wording import duration, memory, named_setting, number, printable, setting

_STYLES = {"running": "cyan", "finished": "green", "pruned": "dim"}
_BAR = 12


class _Pace:
    """The trials that have ended, the time since this start, and the time left."""

    def __init__(self, manifest: SweepManifest) -> None:
        self._manifest, self._started = manifest, time.monotonic()

    @property
    def elapsed(self) -> str:
        return f"{clock(time.monotonic() - self._started)} elapsed"

    def describe(self, results: Results) -> str:
        counted = [trial for stage in ("search", "long", "confirm") for trial in trials_of(results, stage)]
        ended = sum(trial.status != "running" for trial in counted)
        seeds = results.time_plan.seeds if results.time_plan else self._manifest.sweep.search.most_seeds
        long_runs = len({trial.arm for trial in counted if trial.is_short})
        total = max(len(counted), long_runs + sum(arm.budget + seeds for arm in results.arms.values()))
        if results.max_seeds and results.status == "finished":
            total = len(counted)
        text = f"{ended}/{total} trials, {self.elapsed}"
        left = time_left(self._manifest, results, time.time()) if results.status == "running" else None
        return f"{text}, {clock_range(*left)} left" if left and left.most >= 1 else text


def _bar(trial: Trial, style: str) -> Text:
    """Draw the rows while the trial scores them, and otherwise its steps."""
    done, whole = trial.steps, trial.total_steps
    words = "loading" if whole is None else f"{done}/{whole}"
    if trial.reference_rows is not None:
        words = f"reference: {trial.reference_rows:,} rows"
    elif trial.scoring:
        done, whole, words = trial.scoring.done, trial.scoring.rows, rows_scored(trial.scoring)
    elif whole == 0:  # a prompt takes no steps
        done, words = int(trial.status == "finished"), "scoring" if trial.status == "running" else "no steps"
    filled = round(_BAR * done / (whole or 1))
    return Text.assemble(("━" * filled, style), ("─" * (_BAR - filled), "dim"), f" {words}")


def _settings(results: Results, trial: Trial) -> str:
    names = ["seed"] if trial.stage == "confirm" else list(results.arms[trial.arm].searched)
    chosen = [named_setting(name, trial.ran_with[name]) for name in names if name in trial.ran_with]
    marks = ["(short)" if trial.is_short else "(proxy)"] if trial.stands_for else []
    return " ".join(chosen + ["(baseline)"] * trial.baseline + marks)


def _live_view(results: Results, pace: _Pace, height: int) -> RenderableType:
    metric = results.objectives[0].metric
    # Running trials always; then as many of the latest as fit.
    shown = sorted(results.trials, key=lambda trial: trial.status == "running")[-max(3, height - 7) :]
    rows: list[list[str | Text]] = []
    for trial in shown:
        style = _STYLES.get(trial.status, "red")
        rows.append(
            [
                trial.id,
                Text(trial.status, style),
                _bar(trial, style),
                _settings(results, trial),
                number(trial.metrics.get(metric)),
                memory(trial.metrics.get("peak_memory_mb")),
            ]
        )
    columns = ["trial", "status", "steps", "settings", metric, "memory"]
    lines = [Text(printable(line)) for line in (*other_activities(results), *time_chosen(results))]
    return Group(table(columns, rows), Text(pace.describe(results), "bold"), *lines, *_warnings(results))


def _warnings(results: Results) -> list[Text]:
    return [Text(printable(warning), "yellow") for warning in results.warnings]


def _outcome(terminal: Terminal, results: Results, trial: Trial) -> str:
    metric = results.objectives[0].metric
    facts = [_settings(results, trial)]
    if trial.status == "finished":
        costs = ((duration, "train_seconds"), (memory, "peak_memory_mb"))
        facts += [spell(trial.metrics[name]) for spell, name in costs if name in trial.metrics]
    if metric in trial.metrics:
        facts.insert(1, f"{metric} {number(trial.metrics[metric])}")
    where = "" if trial.status == "finished" else f" at step {trial.steps}"
    error = terminal.cause(trial.error) if trial.has_failed else trial.error
    return f"{trial.id} {trial.status}{where}: " + ", ".join(filter(None, [*facts, error]))


def _retrying(terminal: Terminal, trial: Trial, retry: Retry) -> str:
    changes = " ".join(f"{name}={setting(value)}" for name, value in trial.adjusted.items())
    if retry.cause == "out_of_memory":
        return f"{trial.id} ran out of memory, and is tried again with {changes}"
    return f"{trial.id} was cut off at step {retry.step}, and is tried again: {terminal.cause(retry.error)}"


def _activities(results: Results | None, manifest: SweepManifest) -> list[str]:
    """What the sweep is busy with. Never empty."""
    if results is None:
        return ["Starting Ray"]
    if results.status != "running" and not results.judge_calls:
        return ["Writing the report and MLflow's runs"]
    if not results.trials and not results.untrained_scoring:
        return ["Starting Ray" + (", and scoring the untrained model" if manifest.models.sources else "")]
    return activities(results) or ["Waiting for a worker"]


@contextmanager
def following(
    terminal: Terminal, manifest: SweepManifest, folder: Path
) -> Iterator[Callable[[Results], None]]:
    """Yields the function to call with each new state of the results."""
    pace = _Pace(manifest)
    latest: Results | None = None

    def keep(results: Results) -> None:
        nonlocal latest
        latest = results

    def news() -> list[str]:
        progress = pace.describe(latest) if latest else pace.elapsed
        return [f"{activity} [{progress}]" for activity in _activities(latest, manifest)]

    def view() -> RenderableType:
        if latest and latest.trials:
            return _live_view(latest, pace, terminal.console.height)
        return Group(Text(news()[0], "dim"), *(_warnings(latest) if latest else []))

    if terminal.is_live:
        with Live(get_renderable=view, console=terminal.console, refresh_per_second=1):
            yield keep
        return
    before = load_results(folder).all_trials if (folder / "results.json").exists() else []
    told = {trial.id for trial in before if trial.status != "running"}
    retried = {trial.id: len(trial.retries) for trial in before}

    plans: list[tuple[int, int]] = []

    def print_lines(results: Results) -> None:
        keep(results)
        progress = pace.describe(results)
        lines = [
            _outcome(terminal, results, t)
            for t in results.trials
            if t.status != "running" and t.id not in told
        ]
        for trial in results.trials:
            for retry in trial.retries[retried.get(trial.id, 0) :]:
                lines.append(_retrying(terminal, trial, retry))
            retried[trial.id] = len(trial.retries)
        told.update(trial.id for trial in results.trials if trial.status != "running")
        lines += [
            f"Warning: {terminal.warning(results, warning)}"
            for warning in results.warnings
            if warning not in told and results.halted_by != "finish_in"  # the command ends with that one
        ]
        told.update(results.warnings)
        if (
            (plan := results.time_plan)
            and (chosen := list(time_chosen(results)))
            and plans[-1:] != [(plan.trials, plan.seeds)]
        ):
            plans.append((plan.trials, plan.seeds))
            lines += chosen
        for line in lines:
            terminal.line(f"{line} [{progress}]")

    with terminal.heartbeat(news):
        yield print_lines
