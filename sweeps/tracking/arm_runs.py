"""What each arm's own run holds: the verdict's figures, so that MLflow need not average any trials."""

from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, finalist_of, mean_of
from sweeps.summary.comparison import mark_of, settings_of
from sweeps.summary.figures import named


def figures_of(results: Results, arm: str) -> dict[str, float]:
    """Its means under the trials' names, and the intervals of all that the verdict ranks by."""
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


def tags_of(results: Results, arm: str) -> dict[str, str]:
    """Not parameters, which can never change: a longer search may find other settings."""
    finalist = finalist_of(results, arm)
    return {
        "sweep": results.name,
        "verdict": mark_of(results, arm) or "none",
        "settings": settings_of(results, arm),
        "finalist": finalist.id if finalist else "none",
    }
