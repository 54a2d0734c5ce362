"""Score against the length of training, for each arm whose finalist found its own."""

from dataclasses import dataclass

from sweeps.folder.results import Results
from sweeps.folder.selection import finalist_of, ranked_arms
from sweeps.report.figure import Figure, arm_colours, axis, figure, label, trace
from sweeps.summary.length_notes import finding
from sweeps.wording import number


@dataclass(frozen=True)
class LengthChart:
    chart: Figure
    findings: list[str]  # a sentence for each arm


def length_chart(results: Results) -> LengthChart | None:
    finalists = [trial for arm in ranked_arms(results) if (trial := finalist_of(results, arm))]
    found = {trial.arm: trial.length for trial in finalists if trial.length and trial.length.readings}
    if not found:
        return None
    traces = [
        trace(
            (one.epochs for one in length.readings),
            (one.score for one in length.readings),
            "lines+markers",
            name=label(arm, 22),
            line={"color": arm_colours(results)[arm]},
            marker={
                "size": [14 if one == length.best else 8 for one in length.readings],
                "symbol": ["star" if one == length.best else "circle" for one in length.readings],
            },
            hovertext=[
                f"<b>{label(arm)}</b><br>epochs {one.epochs:g}<br>{label(length.metric)} {number(one.score)}"
                for one in length.readings
            ],
        )
        for arm, length in found.items()
    ]
    metric = next(iter(found.values())).metric
    chart = figure(traces, axis("epochs") | {"rangemode": "tozero"}, axis(metric), showlegend=True)
    return LengthChart(chart, list(filter(None, map(finding, finalists))))
