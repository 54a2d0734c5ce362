"""The search trials: quality against cost, and the score against learning rate."""

from typing import Any

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import (
    common_score,
    default_objective,
    finalist_of,
    finished,
    pareto_front,
    trials_of,
)
from sweeps.report.figure import MUTED, Figure, arm_colours, axis, figure, hover, label, trace
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import Objective

_TITLES = {"peak_memory_mb": "peak memory (MiB)", "train_seconds": "training time (s)"}


def cost_charts(results: Results) -> list[Figure]:
    quality = next(
        (goal for goal in results.objectives if goal.metric not in COSTS), default_objective(results)
    )
    costs = {name: Objective(metric=name, direction="min") for name in _TITLES}
    costs |= {goal.metric: goal for goal in results.objectives if goal != quality}
    charts = []
    for x, cost in costs.items():
        y = quality.metric
        trials = [t for t in finished(trials_of(results, "search")) if x in t.metrics and y in t.metrics]
        if not trials:
            continue
        front = pareto_front(trials, [cost, quality])
        traces = [
            trace(
                (trial.metrics[x] for trial in front),
                (trial.metrics[y] for trial in front),
                "lines",
                name="front",
                legendrank=2000,
                line={"color": MUTED, "width": 1.5, "dash": "dot", "shape": "hv"},
            )
        ]
        traces += _markers(results, [(trial.metrics[x], trial) for trial in trials], y, x)
        across = axis(_TITLES.get(x, x), (trial.metrics[x] for trial in trials))
        up = axis(y, (trial.metrics[y] for trial in trials if quality.direction == "min"))
        charts.append(figure(traces, across, up))
    return charts


def rate_chart(results: Results) -> Figure | None:
    """All arms on one axis, which shows how the best rate moves from one to the next."""
    score = common_score(results)
    trials = [trial for trial in trials_of(results, "search") if "lr" in trial.settings]
    scored = [t for t in trials if t.status in ("finished", "pruned") and score.metric in t.metrics]
    scores = [trial.metrics[score.metric] for trial in scored]
    traces = _markers(results, [(trial.settings["lr"], trial) for trial in scored], score.metric)
    for arm, colour in arm_colours(results).items():
        if diverged := [trial for trial in trials if trial.arm == arm and trial.status == "diverged"]:
            traces.append(
                trace(
                    (trial.settings["lr"] for trial in diverged),
                    [0.97] * len(diverged),
                    "markers",
                    yaxis="y2",
                    legendgroup=label(arm, 200),
                    marker={"symbol": "x-thin", "size": 9, "line": {"color": colour, "width": 2}},
                    hovertext=[hover(results, trial) for trial in diverged],
                )
            )
    if not scores:
        return None
    rates = [rate for drawn in traces for rate in drawn["x"] if rate is not None]
    across = axis("learning rate", rates) | {"type": "log", "tickformat": "~e"}
    across["dtick"] = 1 if max(rates) >= 300 * min(rates) else "D2"
    top = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return figure(
        traces, across, axis(score.metric, scores if score.direction == "min" else ()), 380, yaxis2=top
    )


def _markers(results: Results, placed: list[tuple[float, Trial]], y: str, *also: str) -> list[dict[str, Any]]:
    """Draw each trial at its place along x: first the dots of every arm, and then the finalists' stars.

    Of the markers under the pointer, plotly names the smallest, and of equal ones the last. So a star has the
    size of a dot, and only its thick outline makes it larger.
    """
    size = 9 if len(results.trials) < 200 else 6

    def drawn(own: list[tuple[float, Trial]], marker: dict[str, Any], **style: Any) -> dict[str, Any]:
        # The legend shows a trace's first point, so that is an undrawn plain one.
        return trace(
            [None, *(x for x, _ in own)],
            [None, *(trial.metrics[y] for _, trial in own)],
            "markers",
            marker={"size": size} | marker,
            hovertext=["", *(hover(results, trial, y, *also) for _, trial in own)],
            **style,
        )

    dots, stars = [], []
    for arm, colour in arm_colours(results).items():
        if not (own := [pair for pair in placed if pair[1].arm == arm]):
            continue
        finalist, group = finalist_of(results, arm), label(arm, 200)
        if finalist and finalist.extends:  # the chart has the short run that it began as
            finalist = results.trial(finalist.extends)
        others = [pair for pair in own if pair[1] is not finalist]
        symbols = ["circle-open" if trial.status == "pruned" else "circle" for _, trial in others]
        outline = {"color": "transparent", "width": 2}  # hollow dots take this width, in their own colour
        dot = {"color": colour, "symbol": ["circle", *symbols], "opacity": 0.85, "line": outline}
        dots.append(drawn(others, dot, name=label(arm, 22), legendgroup=group))
        if best := [pair for pair in own if pair[1] is finalist]:
            star = {"color": colour, "symbol": "star", "line": {"color": colour, "width": 3}}
            stars.append(drawn(best, star, legendgroup=group))
    return dots + stars
