"""The verdict as a picture: each arm's interval, and its paired distance from the leader."""

from typing import Any

from sweeps.folder.results import Interval, Results
from sweeps.folder.selection import evidence_for
from sweeps.report.figure import MUTED, Figure, arm_colours, axis, figure, label, trace
from sweeps.summary.figures import judged_metric, with_margin
from sweeps.wording import number


def interval_charts(results: Results) -> list[Figure]:
    verdict = results.verdict
    if verdict is None or verdict.leader is None:
        return []
    metric, colours = judged_metric(results), arm_colours(results)
    arms = {name: arm for name, arm in verdict.arms.items() if arm.n}
    scores, gaps = [], []
    for row, (name, arm) in enumerate(arms.items()):
        seeds = [trial for trial in evidence_for(results, name) if metric in trial.metrics]
        seeds = seeds if len(seeds) > 1 else []  # a single one is the mean itself
        scores.append(
            trace(
                [trial.metrics[metric] for trial in seeds],
                [row + 0.24] * len(seeds),
                "markers",
                marker={"color": colours[name], "size": 6, "opacity": 0.45},
                hovertext=[f"{label(trial.id)}<br>{number(trial.metrics[metric])}" for trial in seeds],
            )
        )
        scores.append(_bar(arm, row, colours[name]))
        gaps.append(_bar(arm.behind_leader, row, colours[name]))

    rows = axis("") | {
        "tickvals": list(range(len(arms))),
        "ticktext": [f"{label(name, 22)}  " for name in arms],
        "range": [len(arms) - 0.4, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }
    height, better = 70 + 44 * len(arms), "lower" if verdict.direction == "min" else "higher"
    charts = [figure(scores, axis(f"{metric} ({better} is better)"), rows, height)]
    if len(arms) > 1:
        worthwhile = verdict.min_difference * abs(arms[verdict.leader].mean or 0.0)
        upright = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        band = {"x0": -worthwhile, "x1": worthwhile, "fillcolor": "rgba(133,140,152,0.25)"}
        shapes = [
            upright | band | {"type": "rect", "line": {"width": 0}},
            upright | {"type": "line", "x0": 0, "x1": 0, "line": {"color": MUTED, "width": 1}},
        ]
        charts.append(figure(gaps, axis("behind the leader, paired"), rows, height, shapes=shapes))
    return charts


def _bar(interval: Interval, row: int, colour: str) -> dict[str, Any]:
    below, above = (
        0 if end is None else abs(end - (interval.mean or 0)) for end in (interval.low, interval.high)
    )
    return trace(
        [interval.mean],
        [row],
        "markers",
        marker={"color": colour, "size": 11},
        error_x={"array": [above], "arrayminus": [below], "color": colour, "thickness": 2.5, "width": 0},
        hovertext=[with_margin(interval)],
    )
