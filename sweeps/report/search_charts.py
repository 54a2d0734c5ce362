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
        for arm in results.arms:
            if own := [trial for trial in trials if trial.arm == arm]:
                traces.append(_dots(results, own, [trial.metrics[x] for trial in own], y, x))
        across = axis(_TITLES.get(x, x), (trial.metrics[x] for trial in trials))
        up = axis(y, (trial.metrics[y] for trial in trials if quality.direction == "min"))
        charts.append(figure(traces, across, up))
    return charts


def rate_chart(results: Results) -> Figure | None:
    """All arms on one axis, which shows how the best rate moves from one to the next."""
    traces: list[dict[str, Any]] = []
    score, scores = common_score(results), []
    for arm, colour in arm_colours(results).items():
        trials = [trial for trial in trials_of(results, "search", arm) if "lr" in trial.settings]
        if scored := [t for t in trials if t.status in ("finished", "pruned") and score.metric in t.metrics]:
            traces.append(_dots(results, scored, [trial.settings["lr"] for trial in scored], score.metric))
            scores += [trial.metrics[score.metric] for trial in scored]
        if diverged := [trial for trial in trials if trial.status == "diverged"]:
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


def _dots(results: Results, trials: list[Trial], x: list[float], y: str, *also: str) -> dict[str, Any]:
    arm = trials[0].arm
    finalist, size = finalist_of(results, arm), 9 if len(results.trials) < 200 else 6
    placed = sorted(zip(x, trials, strict=True), key=lambda pair: pair[1] is finalist)  # the star on top
    x, trials = [across for across, _ in placed], [trial for _, trial in placed]
    symbols = [
        "star" if trial is finalist else "circle-open" if trial.status == "pruned" else "circle"
        for trial in trials
    ]
    # The legend shows a trace's first point, so that is an undrawn plain one.
    return trace(
        [None, *x],
        [None, *(trial.metrics[y] for trial in trials)],
        "markers",
        name=label(arm, 22),
        legendgroup=label(arm, 200),
        marker={
            "color": arm_colours(results)[arm],
            "symbol": ["circle", *symbols],
            "size": [9, *(16 if symbol == "star" else size for symbol in symbols)],
            "opacity": 0.85,
            "line": {"color": "transparent", "width": 2},  # hollow dots take this width, in their own colour
        },
        hovertext=["", *(hover(results, trial, y, *also) for trial in trials)],
    )
