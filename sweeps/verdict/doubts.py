"""When scores, however they fall, support no winner or no recommendation."""

from sweeps.folder.results import Results, Verdict
from sweeps.folder.selection import beats_untrained
from sweeps.verdict.preference_notes import is_ruined
from trainables.scoring.metrics import COSTS

FEWEST_ROWS = 3  # one has no spread, and two agree too often by chance to show theirs
NEAR = 0.1  # of the leader's mean. A tie with an arm that is further behind shows only a lack of evidence


def spoiled(results: Results, split: str, metric: str | None = None) -> str | None:
    """Why the scores on that split cannot name a winner, if they cannot. By default, the objective's."""
    if any(cause.kind == "changed_code" for cause in results.causes.values()):
        return "your code changed while the sweep ran"
    if split in results.trained_on and (metric or results.objectives[0].metric) not in COSTS:
        return f"every {split} row was trained on"
    return None


def stand_ins(results: Results, verdict: Verdict) -> list[str]:
    """The tied arms that may be recommended for being cheap."""
    if not verdict.tied:
        return []
    leader = verdict.arms[verdict.tied[0]]
    best = leader.mean or 0.0
    return [
        name
        for name in verdict.tied
        if (arm := verdict.arms[name]).mean is not None
        and arm.behind_leader.low is not None
        and abs(arm.mean - best) <= max(NEAR, verdict.min_difference) * abs(best)
        and not arm.diverged
        and arm.raised <= leader.raised
        and beats_untrained(results, arm.mean, verdict.split) is not False
        and not is_ruined(results, name, verdict.split)
    ]
