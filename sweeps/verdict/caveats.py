"""The checks that forbid naming a winner, or rule an arm out as the choice, whatever the scores are."""

from typing import Literal

from sweeps.folder.results import Results, Verdict
from sweeps.folder.selection import (
    RUINOUS_FALL,
    beats_untrained,
    evidence_for,
    likelihood_lost,
)
from trainables.scoring.metrics import COSTS

Invalidity = Literal["changed_code", "trained_on"]
# Of the score, until some arm has run twice. It counts as one degree of freedom, so ten times more is
# allowed.
ASSUMED_NOISE = 0.025
FEWEST_ROWS = 3  # one has no spread, and two agree too often by chance to show theirs


def why_invalid(results: Results, split: str, metric: str | None = None) -> Invalidity | None:
    """Say why the scores on a split cannot name a winner, if they cannot.

    `metric` defaults to the objective.
    """
    if any(cause.kind == "changed_code" for cause in results.causes.values()):
        return "changed_code"
    if split in results.trained_on and (metric or results.objectives[0].metric) not in COSTS:
        return "trained_on"
    return None


def eligible_arms(results: Results, verdict: Verdict) -> list[str]:
    """Return the tied arms that are sound enough, and near enough to the leader, to be chosen on cost.

    `min_difference` is what the user will give up for a cheaper arm. So those are the equivalent arms or,
    while there are none, those whose means are that near.
    """
    if not verdict.tied:
        return []
    leader = verdict.arms[verdict.tied[0]]
    best = leader.mean or 0.0
    return [
        name
        for name in verdict.equivalent or verdict.tied
        if (arm := verdict.arms[name]).mean is not None
        and arm.behind_leader.low is not None
        and abs(arm.mean - best) <= verdict.min_difference * abs(best)
        and not arm.diverged
        and arm.raised <= leader.raised
        and beats_untrained(results, arm.mean, verdict.split) is not False
        and not is_ruined(results, name, verdict.split)
    ]


def is_ruined(results: Results, arm: str, split: str | None = None) -> bool:
    """Return whether preference training has made the arm's chosen answers far less likely.

    `split` defaults to that of the verdict.
    """
    return (likelihood_fall(results, arm, split) or 0) > RUINOUS_FALL


def likelihood_fall(results: Results, arm: str, split: str | None = None) -> float | None:
    trials = [trial for trial in evidence_for(results, arm) if not trial.stands_for]
    return likelihood_lost(results, trials, split or (results.verdict.split if results.verdict else "eval"))
