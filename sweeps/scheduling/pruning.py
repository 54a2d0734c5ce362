"""The rungs at which a search trial is evaluated, and the threshold that it must meet at each.

The scheduler works out a trial's thresholds from the other trials of its arm, and sends them to the worker.
The trial compares itself with them (`trainables/training/pruning.py`), so it never waits for the driver.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial
from sweeps.folder.selection import best_of, finished
from trainables.scoring.metrics import LOSSES
from trainables.scoring.spec import Objective
from trainables.training.job import Thresholds
from trainables.training.pruning import PARTS, THIRDS, Leader, Threshold

FEWEST_PEERS = 2
MARGIN = 0.15  # at 5%, the high rates that start slowly and end best were lost in one search in twelve
WIDE_MARGIN = 0.5  # where a trial's own pace is judged too, so that only the hopeless need be caught early
_NEAR_ZERO, _NEAR_ZERO_SHARE = 0.05, 0.25


def threshold(peers: Sequence[float], margin: float = MARGIN) -> float:
    """Return the cost above which a trial is pruned: past its peers' median, and far from their best.

    `peers` are the other trials' costs at one rung, and lower is better. The margin spares a trial in a field
    so tight that its order is noise.
    """
    if len(peers) < FEWEST_PEERS:
        return math.inf
    return max(median(peers), min(peers) + margin * abs(min(peers)))


def near_zero(scores: Sequence[float], best_final: float | None) -> bool:
    """Return whether scores that should rise are all still so low that a few lucky rows decide their order.

    The floor grows with the best final score, so that it serves a metric on any scale.
    """
    floor = max(_NEAR_ZERO, _NEAR_ZERO_SHARE * (best_final or 0))
    return all(0 <= score < floor for score in scores)


SIXTHS, TWELFTHS = (2, 4, 6, 8, 10), tuple(range(1, 11))
# Rungs save more than they cost while one evaluation takes at most this share of a trial's training.
_WORTH_IT = {TWELFTHS: 0.015, SIXTHS: 0.06}
_PACE_FROM, _CEILING_FROM, _UNTIL = 0.2, 1 / 3, 5 / 6  # shares of a trial's length


def _is_paced(manifest: SweepManifest) -> bool:
    """Return whether trials are also pruned by extrapolating their curves, which needs a lone loss objective.

    Scores of generated answers are too noisy to extrapolate, and a Pareto front needs the runners-up.
    """
    objective, *others = manifest.sweep.objectives()
    is_loss = objective.metric in LOSSES if manifest.sweep.kind.is_prepared else objective.direction == "min"
    return is_loss and not others


def rungs_for(trial: Trial, manifest: SweepManifest) -> tuple[int, ...]:
    """Return a trial's rungs, in twelfths of its length: as many as are cheap beside its training.

    A user's trainer gets none here, because its rungs follow its own reports.
    """
    if manifest.sweep.kind.rungs_count_reports:
        return ()
    if not _is_paced(manifest):
        return THIRDS
    work = manifest.workload(trial.ran_with)
    evaluation = work.sizes.held_out_tokens["eval"] * work.flops_per_token(backward=False)
    training = work.tokens * work.flops_per_token()
    worth = (rungs for rungs, share in _WORTH_IT.items() if evaluation <= share * training)
    return next((rungs for rungs in worth if work.steps >= 2 * len(rungs) + 2), THIRDS)


def thresholds_for(trial: Trial, others: Iterable[Trial], manifest: SweepManifest) -> Thresholds:
    """Return the trial's threshold at each rung, from those `others` that it can fairly be compared with."""
    # A pace set by a trial that later blew up is no reason to stop one that has not.
    peers = [o for o in others if o is not trial and o.status in ("running", "finished", "pruned")]
    peers = [peer for peer in peers if not peer.ruined]
    # Fewer rows are expected to do worse, and their score is what was asked for.
    peers = [peer for peer in peers if peer.settings.get("train_rows") == trial.settings.get("train_rows")]
    objective, reported = manifest.sweep.objectives()[0], manifest.sweep.kind.rungs_count_reports
    decays_late = trial.settings.get("schedule") == "wsd"
    return thresholds_among(
        peers, objective, reported=reported, paced=_is_paced(manifest), decays_late=decays_late
    )


def thresholds_among(
    peers: Sequence[Trial], objective: Objective, *, reported: bool, paced: bool, decays_late: bool = False
) -> Thresholds:
    """Return the threshold that `peers` set at each rung.

    With `reported`, rungs count a trainer's reports, and only a finished trial tells how long a trial is.
    With `paced`, a threshold also describes the best peer, for the trial to measure its own pace against.
    """
    cost, best = objective.cost, best_of(peers, objective)
    length = max((rung for peer in finished(peers) for rung in peer.rungs), default=0) if reported else PARTS
    final = best.metrics[objective.metric] if best else None
    ends_on_last = reported and any(
        cost(peer.metrics[objective.metric]) > min(map(cost, peer.rungs.values()), default=math.inf)
        for peer in finished(peers)
    )
    thresholds: Thresholds = {}
    for rung in {
        rung for peer in peers for rung in peer.rungs if _PACE_FROM * length <= rung <= _UNTIL * length
    }:
        scores = [peer.rungs[rung] for peer in peers if rung in peer.rungs]
        ceiling, leader = math.inf, None
        if rung >= _CEILING_FROM * length and not (objective.direction == "max" and near_zero(scores, final)):
            ceiling = threshold(list(map(cost, scores)), WIDE_MARGIN if paced else MARGIN)
        if paced and best and final is not None and (passed := [r for r in best.rungs if r <= rung]):
            # What a trainer returns may be measured otherwise than what it reports.
            end = max(cost(final), min(map(cost, best.rungs.values()))) if reported else cost(final)
            gain = max(cost(best.rungs[max(passed)]) - end, 0)
            leader = Leader(final=end, gain=gain, length=length, decays_late=decays_late)
        if leader or math.isfinite(ceiling):
            thresholds[rung] = Threshold(
                ceiling=ceiling if math.isfinite(ceiling) else None, leader=leader, ends_on_last=ends_on_last
            )
    return thresholds
