"""What each arm's own run holds: the verdict's figures, so that MLflow need not average any trials."""

from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, finalist_of, mean_of
from sweeps.summary.comparison import mark_of, settings_of
from sweeps.summary.figures import named
from trainables.scoring.metrics import on_split

OF_REFERENCES = "references."


def figures_of(results: Results, arm: str) -> dict[str, float]:
    """Its means under the trials' names, and the intervals of all that the verdict ranks by."""
    if arm in results.dropped_arms:
        return {}
    evidence, verdict = evidence_for(results, arm), results.verdict
    found = {name: mean_of(evidence, name) for trial in evidence for name in trial.metrics}
    if verdict and arm in verdict.arms:
        for by in (verdict, *verdict.metrics.values()):
            own, name = by.arms[arm], named(by)
            found |= {name: own.mean, f"{name}.low": own.low, f"{name}.high": own.high}
        gap = verdict.arms[arm].behind_leader
        found |= {"behind_leader": gap.mean, "behind_leader.low": gap.low, "behind_leader.high": gap.high}
        found["seeds"] = verdict.arms[arm].n
    return {name: value for name, value in found.items() if value is not None}


def reference_figures(results: Results) -> dict[str, float]:
    """The references' scores and their gaps to the choice, for the sweep's own run."""
    found: dict[str, float] = {}
    for name, scored in results.references.items():
        own: dict[str, float | None] = dict(scored.metrics)
        if results.verdict and (one := results.verdict.references.get(name)):
            for key, by in ((on_split(one.metric, one.split), one), ("behind_choice", one.behind_choice)):
                own |= {key: by.mean, f"{key}.low": by.low, f"{key}.high": by.high}
        found |= {f"{OF_REFERENCES}{name}.{key}": value for key, value in own.items() if value is not None}
    return found


def tags_of(results: Results, arm: str) -> dict[str, str]:
    """Not parameters, which can never change: a longer search may find other settings."""
    if arm in results.dropped_arms:
        return {"sweep": results.name, "verdict": "dropped"}
    finalist = finalist_of(results, arm)
    return {
        "sweep": results.name,
        "verdict": mark_of(results, arm) or "none",
        "settings": settings_of(results, arm),
        "finalist": finalist.id if finalist else "none",
    }
