"""Would more data help? Score against `train_rows`, for each arm that searched it."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

from scipy.special import stdtrit

from sweeps.folder.manifest import load_manifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import best_of, finished, judged_trials, trials_of
from sweeps.report.figure import Figure, arm_colours, axis, figure, hover, label, trace
from sweeps.verdict.intervals import ERROR, paired_interval
from sweeps.verdict.samples import Evidence
from sweeps.wording import counted, number
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import Objective


@dataclass(frozen=True)
class MoreData:
    chart: Figure
    findings: list[str]  # a sentence for each arm


def more_data(results: Results, folder: Path) -> MoreData | None:
    goal = next((goal for goal in results.objectives if goal.metric not in COSTS), Objective())
    curves = {arm: _curve(results, folder, arm, goal) for arm in results.arms}
    if not (curves := {arm: curve for arm, curve in curves.items() if len(curve) > 1}):
        return None
    traces = [
        trace(
            curve,
            (trial.metrics[goal.metric] for trial in curve.values()),
            "lines+markers",
            name=label(arm, 22),
            line={"color": arm_colours(results)[arm]},
            marker={"size": 9},
            hovertext=[hover(results, trial, goal.metric) for trial in curve.values()],
        )
        for arm, curve in curves.items()
    ]
    sizes = sorted({rows for curve in curves.values() for rows in curve})
    across = axis("training rows") | {"type": "log", "tickvals": sizes, "tickformat": ","}
    return MoreData(
        figure(traces, across, axis(goal.metric), showlegend=True),
        [_finding(results, folder, arm, curve, goal) for arm, curve in curves.items()],
    )


def _curve(results: Results, folder: Path, arm: str, goal: Objective) -> dict[int, Trial]:
    """The best search trial for each number of rows, fewest first."""
    if "train_rows" not in results.arms[arm].searched:
        return {}
    by_rows: dict[int, list[Trial]] = {}
    for trial in trials_of(results, "search", arm):
        if rows := trial.settings.get("train_rows") or _all_rows(folder, trial):
            by_rows.setdefault(rows, []).append(trial)
    return {rows: best for rows in sorted(by_rows) if (best := best_of(by_rows[rows], goal))}


def _all_rows(folder: Path, trial: Trial) -> int | None:
    """None where only the user's trainer knows."""
    sizes = load_manifest(folder).data.row_sizes.get(trial.settings.get("model") or "")
    return sizes.whole_rows if sizes else None


def _finding(results: Results, folder: Path, arm: str, curve: dict[int, Trial], goal: Objective) -> str:
    """Of the last stretch of the curve, which alone bears on what lies beyond it."""
    (fewer, before), (more, after) = list(curve.items())[-2:]
    was, now = (trial.metrics[goal.metric] for trial in (before, after))
    steps = f"in {before.steps:,} and {after.steps:,} steps"
    steps = f"in {counted(after.steps, 'step')} each" if before.steps == after.steps else steps
    change = f"{goal.metric} went from {number(was)} to {number(now)}"
    went = f"{arm}: from {fewer:,} to {more:,} rows, {steps}, {change}"
    if (seen := after.steps * after.settings.get("batch_size", more)) < more and results.kind.is_prepared:
        return f"{went}, but those steps read only {seen:,} rows: set epochs to see what more rows are worth."
    by_rows = _row_margin(Evidence(results, folder), before, after, goal.metric)
    by_seeds = _seed_margin(results, arm, goal.metric)
    if by_rows is None or by_seeds is None:
        return f"{went}; with too few fresh seeds or scored rows, that cannot be told from noise."
    if abs(now - was) <= math.hypot(by_rows, by_seeds):
        return f"{went}, within the noise of rows and seeds, so this does not show that more rows help."
    if goal.cost(now) < goal.cost(was):
        return f"{went}, a gain beyond the noise of rows and seeds, so still more rows may help."
    return f"{went}, worse beyond the noise of rows and seeds, so more rows did not help at these settings."


def _row_margin(evidence: Evidence, before: Trial, after: Trial, metric: str) -> float | None:
    """Of their paired gap, on its side towards zero."""
    first, second = (evidence.on_eval(trial, metric) for trial in (after, before))
    gap = paired_interval(first, second)
    if not (first.pulls and second.pulls) or gap.mean is None or gap.low is None or gap.high is None:
        return None
    return gap.high - gap.mean if gap.mean < 0 else gap.mean - gap.low


def _seed_margin(results: Results, arm: str, metric: str) -> float | None:
    """Of the gap between two single trials, if seeds move each as they move the arm's finalist."""
    scores = [
        trial.metrics[metric] for trial in finished(judged_trials(results, arm)) if metric in trial.metrics
    ]
    if len(scores) < 2:
        return None
    return float(stdtrit(len(scores) - 1, 1 - ERROR / 2)) * math.sqrt(2) * stdev(scores)
