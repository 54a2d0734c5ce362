"""The rungs at which a search trial is evaluated, and the threshold that it must meet at each.

The scheduler works out a trial's thresholds from the other trials of its arm, and sends them to the worker.
The trial compares itself with them (`trainables/training/pruning.py`), so it never waits for the driver.
"""

import math
from collections.abc import Iterable, Sequence

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial
from sweeps.folder.selection import best_of, finished
from trainables.scoring.metrics import LOSSES
from trainables.scoring.spec import Objective
from trainables.training.job import Thresholds
from trainables.training.pruning import PARTS, THIRDS, Threshold

# Of the best trial's score: how far behind it a trial must be bound to end. A share of right answers is
# noisier.
LOSS_MARGIN, SCORE_MARGIN = 0.1, 0.25
SIXTHS = (2, 4, 6, 8, 10)
# Rungs can save what they cost while one evaluation takes at most this share of a trial's training.
_WORTH_IT = {SIXTHS: 0.015, THIRDS: 0.06}
_FROM, _UNTIL = 1 / 3, 5 / 6  # shares of a trial's length


def rungs_for(trial: Trial, manifest: SweepManifest) -> tuple[int, ...]:
    """Return a trial's rungs, in twelfths of its length: as many as are cheap beside its training.

    A user's trainer gets none here, because its rungs follow its own reports. The few trials of
    `search.trials: auto` are seldom hopeless, so they get none that are expensive.
    """
    if manifest.sweep.kind.rungs_count_reports:
        return ()
    otherwise = () if manifest.sweep.search.trials == "auto" else THIRDS
    if manifest.sweep.objectives()[0].metric not in LOSSES:  # it may have to generate answers
        return otherwise
    work = manifest.workload(trial.ran_with)
    evaluation = work.sizes.held_out_tokens["eval"] * work.flops_per_token(backward=False)
    training = work.tokens * work.flops_per_token()
    worth = (rungs for rungs, share in _WORTH_IT.items() if evaluation <= share * training)
    return next((rungs for rungs in worth if work.steps >= 2 * len(rungs) + 2), otherwise)


def thresholds_for(trial: Trial, others: Iterable[Trial], manifest: SweepManifest) -> Thresholds:
    """Return the trial's threshold at each rung, from those `others` that it can fairly be compared with."""
    peers = [other for other in finished(others) if other is not trial and not other.ruined]
    # Fewer rows are expected to do worse, and their score is what was asked for.
    peers = [peer for peer in peers if peer.settings.get("train_rows") == trial.settings.get("train_rows")]
    objective, reported = manifest.sweep.objectives()[0], manifest.sweep.kind.rungs_count_reports
    return thresholds_among(peers, objective, reported=reported)


def thresholds_among(peers: Sequence[Trial], objective: Objective, *, reported: bool) -> Thresholds:
    """Return the threshold that the best finished one of `peers` sets at each of its rungs.

    With `reported`, rungs count a trainer's reports, and only a finished trial tells how long a trial is.
    """
    cost, done = objective.cost, finished(peers)
    if not (best := best_of(done, objective)) or not best.rungs:
        return {}
    length = max(rung for peer in done for rung in peer.rungs) if reported else PARTS
    ends_on_last = reported and any(
        cost(peer.metrics[objective.metric]) > min(map(cost, peer.rungs.values()), default=math.inf)
        for peer in done
    )
    end = cost(best.metrics[objective.metric])
    if reported:  # what a trainer returns may be measured otherwise than what it reports
        end = max(end, min(map(cost, best.rungs.values())))
    final = end + abs(end) * (LOSS_MARGIN if objective.direction == "min" else SCORE_MARGIN)
    return {
        rung: Threshold(final=final, gain=max(cost(score) - end, 0), length=length, ends_on_last=ends_on_last)
        for rung, score in best.rungs.items()
        if _FROM * length <= rung <= _UNTIL * length
    }
