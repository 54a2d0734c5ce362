"""`search.trials: auto`: an arm is searched for as long as another trial is expected to pay.

Every arm gets the same rule, so each is tuned to the same standard, however many trials that takes.
`benchmarks/README.md` says how the constants were chosen, and what the rule saves and loses.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from search_spaces.space import Point
from sweeps.folder.results import Stop, Trial
from sweeps.folder.selection import beats_untrained, trials_of
from sweeps.scheduling.siblings import tuned_twin
from sweeps.scheduling.standings import Standings
from sweeps.verdict.intervals import gap_between
from sweeps.verdict.samples import Evidence
from trainables.scoring.metrics import COSTS, METRICS

if TYPE_CHECKING:
    from search_spaces.study import Study

# The expected gain that is worth a trial, as a share of `min_difference`, and of the eval rows' noise.
OF_THRESHOLD, OF_NOISE = 0.3, 0.5


def why_stop(standings: Standings, arm: str, study: "Study", tried: Sequence[Point]) -> Stop | None:
    """Say why the arm should get no further search trial, or return None if it should.

    Call this while none of its trials runs.
    """
    search, results = standings.manifest.sweep.search, standings.results
    objective, trials = results.objectives[0], standings.trials(arm, "search")
    best = standings.leader(trials)
    # A front of several objectives gains from every trial, and a cost has no valley to find.
    if search.trials != "auto" or len(results.objectives) > 1 or objective.metric in COSTS:
        return None
    if best is None or best.ruined or not study.has_tried_grid(tried):
        return None
    score = best.metrics[objective.metric]
    room = _room_to_gain(standings, score)
    if not room and len(standings.coverages[arm].grid) == 1:
        return "tuned"
    threshold = search.min_difference * abs(score)
    # A twin's search has done the looking, if this arm does as well at the settings that it found.
    twin = tuned_twin(standings, best) if len(trials) == 1 else None
    if twin and abs(twin.metrics[objective.metric] - score) <= threshold + 2 * _eval_noise(
        standings, best, twin
    ):
        return "tuned"
    if not study.has_looked_around(tried):
        return None
    noise = _eval_noise(standings, best, standings.leader([trial for trial in trials if trial is not best]))
    if (
        beats_untrained(results, score + objective.cost(2 * noise), "eval") is False
        and results.kind_of(best).trains
    ):
        return None  # nothing has been learned yet, and the rate that works may lie far from those tried
    worth = max(OF_THRESHOLD * threshold, OF_NOISE * noise)
    if room <= noise or study.expected_gain(tried) <= worth:
        return "tuned"
    # An arm that is behind gains nothing until it is level. With a requirement, it need only be good enough.
    leader = standings.leader(trials_of(results, "search")) or best
    behind = objective.cost(score) - objective.cost(leader.metrics[objective.metric]) - threshold - 2 * noise
    if behind > 0 and not search.require and study.expected_gain(tried, beyond=behind) <= worth:
        return "behind"
    return None


def _room_to_gain(standings: Standings, score: float) -> float:
    """Return how far the score is from the best that the objective can be."""
    objective = standings.results.objectives[0]
    if objective.metric not in METRICS or objective.metric in standings.results.own_metrics:
        return math.inf
    return abs(score - min(METRICS[objective.metric].bounds, key=objective.cost))


def _eval_noise(standings: Standings, best: Trial, second: Trial | None) -> float:
    """Return the standard error that the eval rows give the gap between two trials, or 0 if it is unknown."""
    objective = standings.results.objectives[0]
    if second is None:
        return 0.0
    evidence = Evidence(standings.results, standings.folder)
    gap = gap_between(*(evidence.on_eval(trial, objective.metric) for trial in (best, second)))
    return math.sqrt(gap.row_variance)
