"""The references in words: their table, their notes, and whether the tuned model should replace them."""

from collections.abc import Iterable, Iterator, Mapping

from sweeps.folder.references import ScoredReference
from sweeps.folder.results import ReferenceVerdict, Results
from sweeps.folder.selection import reference_metric
from sweeps.summary.figures import with_margin
from sweeps.verdict.caveats import why_invalid
from sweeps.wording import MISSING, counted, duration, listed, number, printable
from trainables.scoring.metrics import on_split


def _strongest_unbeaten(results: Results) -> tuple[str, ReferenceVerdict] | None:
    """Return the best of the references that the choice is not shown to beat."""
    unbeaten = [
        (name, one)
        for name, one in (results.verdict.references.items() if results.verdict and results.arms else ())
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


def replace_or_keep(results: Results) -> Iterator[str]:
    """Say of each model that the user has already whether the new one should take its place."""
    for name, one in results.verdict.references.items() if results.verdict and results.arms else ():
        gap, metric = one.behind_choice, on_split(one.metric, one.split)
        if not results.references[name].exists or gap.mean is None:
            continue
        scores = f"{metric} {number(one.arm_mean, 3)} against {number(one.mean, 3)}"
        if (gap.low or 0) > 0 and not why_invalid(results, one.split, one.metric):
            yield f"Replace {name}: {one.arm} beats it, with {scores}."
        elif gap.high is not None and gap.high < 0:
            yield f"Keep {name}: {one.arm} is worse, with {scores}."
        else:
            yield f"Keep {name}: {one.arm} is not shown to be better, with {scores}."


def best_reference(results: Results) -> str:
    """Return the headline of a sweep without arms."""
    if not results.verdict or not (compared := results.verdict.references):
        return "No reference could be scored."
    (name, best), *others = compared.items()
    score = f"{on_split(best.metric, best.split)} {number(best.mean, 3)}"
    if not others:
        return f"{name} has {score}."
    if level := [other for other, one in others if (one.behind_choice.low or 0) <= 0]:
        return f"Not settled: {name} leads, with {score}, but is not shown to beat {listed(level)}."
    return f"{name} wins, with {score}, against {number(others[0][1].mean, 3)} for {others[0][0]}."


def reference_notes(results: Results) -> Iterator[str]:
    if (found := _strongest_unbeaten(results)) and not results.references[found[0]].exists:
        yield (
            f"To answer with the reference {found[0]}, give predict --trial {found[0]}. "
            "export still writes the tuned model."
        )
    yield from failures(results.references)
    for name, scored in results.references.items():
        for why, rows in scored.left_out.items():
            yield f"The comparison with {name} leaves out {counted(rows, 'held-out row')}: {why}."
    compared = results.verdict.references if results.verdict and results.arms else {}
    name, first = next(iter(compared.items()), ("", None))
    if first and first.arm_mean is None:
        yield (
            f"The trials of {first.arm} stored no answers to compare with the references. "
            "Add metrics: [accuracy], and run the sweep again."
        )
    elif first and first.metric != (objective := results.ranked_by.metric):
        yield (
            f"A reference has no {objective} to compare, so {name} is compared on {first.metric}, "
            f"where {first.arm} has {number(first.arm_mean, 3)}."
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
    scored = {name: results.references[name] for name in (*compared, *results.references)}
    scored = {name: one for name, one in scored.items() if not one.error}
    metrics = {
        name: on_split(reference_metric(results, one), compared[name].split if name in compared else "eval")
        for name, one in scored.items()
    }
    # What all the rows share goes into a title.
    metric, rival = _shared(metrics.values()), _shared(one.arm for one in compared.values())
    behind = f"behind {rival}".strip() if compared else ""
    learns = "training rows" if any(one.rows for one in scored.values()) else ""
    table = [["reference", "method", metric or "score", behind, learns, "time"]]
    for name, own in scored.items():
        one = compared.get(name)
        score = with_margin(one) if one else number(own.metrics.get(metrics[name]))
        gap = MISSING if not one else "leader" if one.arm == name else with_margin(one.behind_choice)
        table.append(
            [
                name,
                f"{own.method} {own.model}" if own.model else own.method,
                score if metric else f"{metrics[name]} {score}",
                gap if rival or not one else f"{one.arm} by {gap}",
                f"{own.rows:,}" if own.rows else MISSING,
                duration(own.seconds),
            ]
        )
    shown = [[printable(cell) for cell, title in zip(row, table[0], strict=True) if title] for row in table]
    return shown if scored else []


def _shared(texts: Iterable[str]) -> str:
    first, *others = set(texts) or {""}
    return "" if others else first
