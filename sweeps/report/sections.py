"""The parts of the report that are text: failures and trials."""

import re
from collections import Counter
from dataclasses import dataclass

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, ranked_arms, recommended_trial, trials_of
from sweeps.report.figure import searched_settings
from sweeps.summary.figures import durations, judged_metric, memories
from sweeps.wording import counted, duration, number

_UNEXPLAINED = {"diverged": "The loss diverged.", "out_of_memory": "Out of memory.", "failed": "No message."}


@dataclass(frozen=True)
class Failure:
    status: str
    message: str
    trials: list[Trial]


def failures(results: Results) -> list[Failure]:
    """Trials that ended badly, commonest cause first. Messages that differ only in numbers are one cause."""
    causes: dict[tuple[str, str], Failure] = {}
    for trial in results.trials:
        if trial.status in _UNEXPLAINED:
            message = trial.error or _UNEXPLAINED[trial.status]
            cause = (trial.status, re.sub(r"\d[\d.,e+-]*", "#", message))
            causes.setdefault(cause, Failure(trial.status, message, [])).trials.append(trial)
    return sorted(causes.values(), key=lambda failure: -len(failure.trials))


def trial_settings(results: Results, trial: Trial) -> str:
    seed = [f"seed={trial.settings.get('seed')}"] if trial.stage == "confirm" else []
    return " ".join(dict.fromkeys(searched_settings(results, trial) + seed))


def trial_marks(results: Results) -> dict[str, list[str]]:
    """Return the badges of the finalists and of the recommended trial, by trial id."""
    marks = {trial.id: ["finalist"] for arm in results.arms if (trial := finalist_of(results, arm))}
    if recommended := recommended_trial(results):
        marks.setdefault(recommended.id, []).append("recommended")
    return marks


def trial_columns(results: Results, trials: list[Trial]) -> dict[str, list[str]]:
    """Their steps, objectives, memory and time."""

    def values(metric: str) -> list[float | None]:
        return [trial.metrics.get(metric) for trial in trials]

    columns = {"steps": [str(trial.steps) for trial in trials]}
    columns |= {goal.metric: list(map(number, values(goal.metric))) for goal in results.objectives}
    if any(score is not None for score in values(judged_metric(results))):
        columns[judged_metric(results)] = list(map(number, values(judged_metric(results))))
    if any(values("peak_memory_mb")):  # a user's trainer may measure none
        columns["memory"] = memories(values("peak_memory_mb"))
    return columns | {"time": durations(values("train_seconds"))}


def facts(results: Results) -> list[str]:
    """The size of the sweep, for the line under its name."""
    search, confirm = trials_of(results, "search"), trials_of(results, "confirm")
    statuses = Counter(trial.status.replace("_", " ") for trial in search if trial.status != "finished")
    unfinished = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    models = dict.fromkeys(trial.point["model"] for trial in search if trial.point.get("model"))
    return [
        *models,
        counted(len(results.arms), "arm"),
        counted(len(search), "search trial") + (f" ({unfinished})" if unfinished else ""),
        *([counted(len(confirm), "confirm trial")] if confirm else []),
        *([duration(results.ended_at - results.started_at)] if results.ended_at else []),
    ]


def best_trial(results: Results) -> Trial | None:
    if results.best:
        return results.trial(results.best)
    return next(filter(None, (finalist_of(results, arm) for arm in ranked_arms(results))), None)
