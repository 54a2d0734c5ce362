"""The report's section on abstaining: accuracy against the share of rows that are answered."""

from dataclasses import dataclass
from pathlib import Path

from sweeps.folder.final_model import default_trial
from sweeps.folder.results import Results
from sweeps.report.figure import MUTED, Figure, arm_colours, axis, figure, trace
from sweeps.summary.figures import with_margin
from sweeps.verdict.abstaining import FEWEST_ANSWERED, Abstaining, Answered, abstaining
from sweeps.wording import counted, number, percent


@dataclass(frozen=True)
class AbstainingSection:
    finding: str
    method: str
    chart: Figure
    split: str
    rows: list[list[str]]  # the threshold, the rows answered, and their accuracy
    trial: str
    threshold: str | None  # for `predict`, if one is worth using


def abstaining_section(results: Results, folder: Path) -> AbstainingSection | None:
    """It is of the model that `predict` takes, since another seed has other confidences."""
    if not (trial := default_trial(results)) or not (found := abstaining(results, trial, folder)):
        return None
    meeting, required = found.meeting, found.required
    is_useful = meeting and meeting.threshold and required and required.holds(meeting.accuracy.mean)
    return AbstainingSection(
        finding=_finding(found),
        method=_method(found),
        chart=_chart(found, arm_colours(results)[results.trial(str(results.best)).arm]),
        split=found.stated_on.split,
        rows=[
            [f"{one.threshold:g}", f"{percent(one.share)} ({one.rows:,})", with_margin(one.accuracy)]
            for one in found.levels
        ],
        trial=trial.id,
        threshold=f"{meeting.threshold:g}" if meeting and is_useful else None,
    )


def _finding(found: Abstaining) -> str:
    required, meeting, name = found.required, found.meeting, found.trial.id
    if not required:
        return (
            f"{_outcome(found, found.levels[-1])} With an accuracy in search.require, this section gives the "
            "confidence that meets it."
        )
    if not meeting:
        return (
            f"No confidence gives {name} an accuracy {required} on {FEWEST_ANSWERED} or more of the rows "
            f"that choose it. {_outcome(found, found.levels[0])}"
        )
    if required.holds(meeting.accuracy.low):
        judgement = f"That meets the required {required}."
    elif required.holds(meeting.accuracy.mean):
        judgement = f"That may meet the required {required}, but these rows are too few to show it."
    else:
        judgement = f"That misses the required {required}, which it met on the rows that chose the threshold."
    return f"{_outcome(found, meeting)} {judgement}"


def _outcome(found: Abstaining, one: Answered) -> str:
    rows = counted(len(found.stated_on), f"{found.stated_on.split} row")
    if one.threshold:
        said = (
            f"At a confidence of {one.threshold:g} or more, {found.trial.id} answers {percent(one.share)} of"
        )
    else:
        said = f"Without abstaining, {found.trial.id} answers all"
    return f"{said} {rows}" + (f", with an accuracy of {with_margin(one.accuracy)}." if one.rows else ".")


def _method(found: Abstaining) -> str:
    chosen, stated = found.chosen_on, found.stated_on
    if chosen.split != stated.split:
        return (
            f"The thresholds were chosen on {counted(len(chosen), 'eval row')}, and are scored on the test "
            "rows, so their choice does not flatter them."
        )
    said = f"The thresholds were chosen on half of the {chosen.split} rows, and are scored on the other half."
    return said + (" These rows also chose the trial, which flatters it." if stated.split == "eval" else "")


def _chart(found: Abstaining, colour: str) -> Figure:
    curve = found.stated_on.curve()
    shares, marked = (
        [one.share for one in curve],
        [one for one in found.levels if one.rows >= FEWEST_ANSWERED],
    )

    def points(some: list[Answered], mode: str, **style: object) -> Figure:
        hover = [
            f"confidence {number(one.threshold)} or more<br>{percent(one.share)} answered"
            f"<br>accuracy {with_margin(one.accuracy)}"
            for one in some
        ]
        x, y = [one.share for one in some], [one.accuracy.mean for one in some]
        return trace(x, y, mode, hovertext=hover, cliponaxis=False, **style)

    band = [*(one.accuracy.low for one in curve), *(one.accuracy.high for one in reversed(curve))]
    stars = [one == found.meeting for one in marked]
    marker = {"size": [16 if star else 8 for star in stars], "color": colour}
    traces = [
        trace([*shares, *shares[::-1]], band, "none", fill="toself", fillcolor=colour, opacity=0.15),
        points(curve, "lines", line={"color": colour}),
        points(marked, "markers", marker=marker | {"symbol": ["star" if one else "circle" for one in stars]}),
    ]
    if found.required:
        line = {"color": MUTED, "dash": "dash", "width": 1}
        traces.append(trace([0, 1], [found.required.bar] * 2, "lines", name="required", line=line))
    x = axis(f"share of {found.stated_on.split} rows answered") | {"tickformat": ".0%", "range": [0, 1.01]}
    return figure(traces, x, axis("accuracy of those answers"), showlegend=bool(found.required))
