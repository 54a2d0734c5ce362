"""Learning curves, a panel for each arm, on one scale wherever they compare."""

from pathlib import Path
from typing import Any

import numpy as np

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import common_score, finalist_of, losses_compare, trials_of
from sweeps.report.figure import MUTED, Figure, arm_colours, axis, figure, hover, trace
from trainables.training.trial_files import CurvePoint, read_points

Curve = list[tuple[int, float]]
POINTS_ON_PAGE = 30_000  # for each metric; more make the page slow and show nothing new


def curve_charts(results: Results, folder: Path) -> dict[str, dict[str, Figure]]:
    """Figures by metric (the `common_score`, `loss`) and arm."""
    trials = [*trials_of(results, "search"), *trials_of(results, "long")]
    trials = [trial for trial in trials if results.kind_of(trial).trains]
    limit = min(max(POINTS_ON_PAGE // max(len(trials), 1), 10), 120)
    score = common_score(results).metric
    curves: dict[str, list[tuple[Trial, Curve]]] = {score: [], "loss": []}
    for trial in trials:
        points = read_points(folder / trial.folder)
        for metric, drawn in curves.items():
            if curve := _thinned(points, metric, limit):
                drawn.append((trial, curve))

    # A sweep that evaluates only at the end has no eval curves to lead with.
    if all(len(curve) < 3 for _, curve in curves[score]):
        curves = dict(reversed(curves.items()))
    charts = {}
    for metric, drawn in curves.items():
        if drawn:
            shared = _scale(metric, drawn) if metric == score or losses_compare(results) else None
            by_arm = {arm: [pair for pair in drawn if pair[0].arm == arm] for arm in results.arms}
            charts[metric] = {
                arm: figure(_traces(results, own, score), axis("step"), shared or _scale(metric, own), 260)
                for arm, own in by_arm.items()
                if own
            }
    return charts


def _thinned(points: list[CurvePoint], metric: str, limit: int) -> Curve:
    """At most `limit` points, each the mean of a stretch of steps and drawn at its end."""
    series = np.array([(p.step, p.metrics[metric]) for p in points if metric in p.metrics]).reshape(-1, 2)
    steps, values = series[np.isfinite(series[:, 1])].T
    if not len(steps):
        return []
    cuts = np.linspace(0, len(steps), min(limit, len(steps)) + 1).round().astype(int)
    means = np.add.reduceat(values, cuts[:-1]) / np.diff(cuts)
    return [(int(step), float(f"{mean:.4g}")) for step, mean in zip(steps[cuts[1:] - 1], means, strict=True)]


def _scale(metric: str, drawn: list[tuple[Trial, Curve]]) -> dict[str, Any]:
    # A diverging curve leaves through the top, and does not flatten the others.
    sound = [pair for pair in drawn if pair[0].status != "diverged"] or drawn
    values = [value for _, curve in sound for _, value in curve]
    scale = axis("training loss" if metric == "loss" else metric, values)
    ends = np.array([min(values), max(values)])
    low, high = (np.log10(ends) if scale.get("type") == "log" else ends).tolist()
    room = 0.06 * (high - low) or 0.1
    return scale | {"range": [low - room, high + room]}


def _traces(results: Results, drawn: list[tuple[Trial, Curve]], score: str) -> list[dict[str, Any]]:
    arm = drawn[0][0].arm
    colour, finalist = arm_colours(results)[arm], finalist_of(results, arm)
    groups: dict[str, list[tuple[Trial, Curve]]] = {"stopped": [], "whole": [], "finalist": []}
    for trial, curve in drawn:
        whole = trial.status in ("finished", "running")
        groups["finalist" if trial is finalist else "whole" if whole else "stopped"].append((trial, curve))
    styles = {"stopped": (MUTED, 1, 0.7), "whole": (colour, 1.2, 0.45), "finalist": (colour, 2.8, 1)}
    symbols = {"finished": "circle", "running": "triangle-right", "pruned": "circle-open"}
    traces = []
    for group, members in groups.items():
        shade, width, opacity = styles[group]
        # One trace with gaps draws a thousand curves far faster than a thousand traces.
        joined = [point for _, curve in members for point in (*curve, (None, None))]
        steps, values = (point[0] for point in joined), (point[1] for point in joined)
        traces.append(trace(steps, values, "lines", line={"color": shade, "width": width}, opacity=opacity))
        traces.append(
            trace(
                (curve[-1][0] for _, curve in members),
                (curve[-1][1] for _, curve in members),
                "markers",
                marker={
                    "color": MUTED if group == "stopped" else colour,
                    "size": 6,  # for all, since plotly names the smallest marker under the pointer
                    "line": {"color": shade, "width": width},
                    "symbol": [symbols.get(trial.status, "x") for trial, _ in members],
                },
                hovertext=[hover(results, trial, score) for trial, _ in members],
            )
        )
    return traces
