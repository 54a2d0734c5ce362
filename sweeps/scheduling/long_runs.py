"""`epochs: auto` in a sweep: settings are searched on short runs, and each arm's best gets one long run.

The long run finds its own length (`trainables/training/branches.py`), and becomes the arm's finalist. If it
shows that the short runs' rate is too high for a long one, it is trained once more at half the rate.
"""

from search_spaces.distributions import Distribution
from search_spaces.space import RATE, Point
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial
from sweeps.scheduling.spaces import coverage_of
from sweeps.scheduling.standings import Standings
from trainables.scoring.metrics import COSTS
from trainables.settings import nested

_LOWER = 0.5  # on a rate that did not carry over


def short_point(point: Point, arm: str, manifest: SweepManifest) -> Point:
    """Return the settings of the short run that stands for `point`, or `point` if it is run as it is.

    It is run as it is if there is nothing to choose between, or if the trials themselves are the answer, as
    they are for a front of objectives, for a cost, or for a curve over `train_rows`.
    """
    if point.get("epochs") != "auto":
        return point
    objectives, coverage = manifest.sweep.objectives(), coverage_of(manifest, arm)
    if len(objectives) > 1 or objectives[0].metric in COSTS or coverage.budget == 1:
        return point
    if coverage.space.varied(point).keys() & {"train_rows", "epochs"}:
        return point
    work = manifest.workload(point)
    # The long run's warm-up is a share of its first epoch, so a run of several gets no longer a one.
    warmup = point["warmup"] / max(work.short_epochs, 1) if point["warmup"] < 1 else point["warmup"]
    return point | {"epochs": work.short_epochs, "warmup": warmup}


def long_run_due(standings: Standings, arm: str) -> Trial | None:
    """Return the long run that the arm's trials so far call for, or None. It is not yet in the results."""
    plan, runs = standings.results.time_plan, standings.trials(arm, "long")
    short = standings.leader([trial for trial in standings.trials(arm, "search") if trial.is_short])
    if not short or (plan and arm in plan.dropped) or any(run.status == "running" for run in runs):
        return None
    point, own = short.point, [run for run in runs if run.extends == short.id]
    if own:
        if len(own) > 1 or not is_rate_too_high(own[0]):
            return None
        point = _at_lower_rate(standings, short)
    if any(t.point == point and not t.stands_for for t in [*runs, *standings.trials(arm, "search")]):
        return None
    number = 1 + sum((trial.arm, trial.stage) == (arm, "long") for trial in standings.results.all_trials)
    return Trial(
        id=f"{arm}-long{number if number > 1 else ''}",
        arm=arm,
        stage="long",
        settings=nested(point),
        extends=short.id,
        adjusted=short.adjusted if short.settings.get("model") == point.get("model") else {},
    )


def is_rate_too_high(long: Trial) -> bool:
    """Say whether the short run's rate failed to carry over.

    Held-out scores also level off when a model overfits. What marks too high a rate is that the run diverged,
    or that training for longer fitted even its own rows no better.
    """
    if long.status != "finished" or not long.length:
        return long.status == "diverged"
    losses = [reading.train_loss for reading in long.length.readings]
    is_stuck = len(losses) > 1 and losses[-1] >= max(min(losses[:-1]), losses[0] / 2)
    return long.length.ended == "diverged" or is_stuck


def _at_lower_rate(standings: Standings, short: Trial) -> Point:
    """Return the trial's settings at a lower rate, as far as the user's own value or range allows."""
    space, point = standings.coverages[short.arm].space, short.point
    given, lower = space.given.get(RATE), float(f"{point[RATE] * _LOWER:.3g}")
    if given is None:
        return point | {RATE: lower}
    return point | {RATE: given.nearest(lower)} if isinstance(given, Distribution) else point
