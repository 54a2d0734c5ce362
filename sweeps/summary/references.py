"""The references in words: their table, their notes, and the headline's opening if one is not beaten."""

from collections.abc import Iterator, Mapping

from sweeps.folder.references import ScoredReference
from sweeps.folder.results import ReferenceVerdict, Results
from sweeps.folder.selection import reference_metric
from sweeps.summary.figures import with_margin
from sweeps.verdict.caveats import why_invalid
from sweeps.wording import MISSING, duration, number, printable
from trainables.scoring.metrics import on_split


def _strongest_unbeaten(results: Results) -> tuple[str, ReferenceVerdict] | None:
    """Return the best of the references that the choice is not shown to beat."""
    unbeaten = [
        (name, one)
        for name, one in (results.verdict.references.items() if results.verdict else ())
        if one.behind_choice.mean is not None
        and (one.behind_choice.low or 0) <= 0
        and not why_invalid(results, one.split, one.metric)
    ]
    return min(unbeaten, key=lambda pair: pair[1].behind_choice.mean or 0.0, default=None)


def not_beaten(results: Results) -> str:
    """Return the sentence with which the headline opens, and a space, or nothing if all are beaten."""
    if not (found := _strongest_unbeaten(results)):
        return ""
    name, one = found
    gap = one.behind_choice
    if gap.high is not None and gap.high < 0:
        outcome = "loses to"
    else:
        outcome = "is not shown to beat" if (gap.mean or 0) > 0 else "does not beat"
    return (
        f"{one.arm} {outcome} the reference {name} ({results.references[name].method}): "
        f"{on_split(one.metric, one.split)} {number(one.arm_mean, 3)} against {number(one.mean, 3)}. "
    )


def reference_notes(results: Results) -> Iterator[str]:
    if found := _strongest_unbeaten(results):
        yield (
            f"To answer with the reference {found[0]}, give predict --trial {found[0]}. "
            "export still writes the tuned model."
        )
    yield from failures(results.references)
    compared = list(results.verdict.references.values()) if results.verdict else []
    if compared and compared[0].arm_mean is None:
        yield (
            f"The trials of {compared[0].arm} stored no answers to compare with the references. "
            "Add metrics: [accuracy], and run the sweep again."
        )
    elif compared and compared[0].metric != (objective := results.ranked_by.metric):
        yield (
            f"A reference has no {objective}, so the references are compared on {compared[0].metric}, "
            f"where {compared[0].arm} has {number(compared[0].arm_mean, 3)}."
        )


def failures(references: Mapping[str, ScoredReference]) -> list[str]:
    return [
        f"The reference {name} could not be scored: {one.error.rstrip('.')}. Running the sweep tries it "
        f"again, and references.{name}=null removes it."
        for name, one in references.items()
        if one.error
    ]


def reference_table(results: Results) -> list[list[str]]:
    """Return the titles and then a row for each reference that was scored, or nothing if none was."""
    compared = results.verdict.references if results.verdict else {}
    first = next(iter(compared.values()), None)
    metric = on_split(reference_metric(results), first.split if first else "eval")
    table = [["reference", "method", metric, f"behind {first.arm}" if first else "", "training rows", "time"]]
    for name, scored in results.references.items():
        if not scored.error:
            one = compared.get(name)
            score = with_margin(one) if one else number(scored.metrics.get(metric))
            gap = with_margin(one.behind_choice) if one else MISSING
            method = f"{scored.method} {scored.model}" if scored.model else scored.method
            table.append([name, method, score, gap, f"{scored.rows:,}", duration(scored.seconds)])
    shown = [[printable(cell) for cell, title in zip(row, table[0], strict=True) if title] for row in table]
    return shown if len(shown) > 1 else []
