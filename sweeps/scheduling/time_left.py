"""How long a sweep's trials will still take, from its results alone, for the terminal and for `status`.

Under `auto` a sweep decides as it goes whether more trials and seeds would pay, so the answer is a range:
from the work that is certain to all that the sweep file allows. `pacing.py` does the opposite job in the
driver, and fits the work to a given time.
"""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, finished, is_scored_once, trials_of
from trainables.estimates.durations import trial_flops


class TimeLeft(NamedTuple):
    """Seconds, if the sweep stops as early as it may and if it spends its whole budget."""

    least: float
    most: float


def time_left(manifest: SweepManifest, results: Results, now: float | None = None) -> TimeLeft | None:
    """Return None until some trial has shown its pace. A final run is not counted.

    Give `now` only for a sweep that is running, which its deadline may cut short.
    """
    timed = [trial for trial in trials_of(results, "search") if _has_pace(trial)]
    trained = [trial for trial in timed if results.kind_of(trial).trains]
    certain, possible = list[float](), list[float]()
    for arm in results.arms:
        # An arm that has not begun is taken to be like the others. A prompt says nothing of training.
        if not (like := [trial for trial in timed if trial.arm == arm] or trained):
            return None
        own = _ArmWork(manifest, results, arm, like)
        certain, possible = certain + own.certain, possible + own.possible
    lanes, deadline = manifest.placement.at_once, results.deadline
    seconds = [max([sum(work) / lanes, *work]) for work in (certain, certain + possible)]
    return TimeLeft(*(min(one, max(deadline - now, 0)) if deadline and now else one for one in seconds))


class _ArmWork:
    """The seconds of each of an arm's trials that are running or to come. `like` are timed search trials."""

    def __init__(self, manifest: SweepManifest, results: Results, arm: str, like: list[Trial]) -> None:
        search, long, confirm = (trials_of(results, stage, arm) for stage in ("search", "long", "confirm"))
        like, budget, plan = finished(like) or like, results.arms[arm].budget, results.time_plan
        real = fmean(_in_full(manifest, trial) for trial in like)
        finalist = finalist_of(results, arm)
        usual = {
            "search": fmean(map(_whole, like)),
            "long": _mean(long) or real * _finding_factor(manifest, like[0]),
            "confirm": _mean(confirm) or (_repeated(finalist) if finalist and finalist.length else real),
        }
        running = [trial for trial in (*search, *long, *confirm) if trial.status == "running"]
        self.certain = [max(_rest(one), usual[one.stage] - _spent(one)) for one in running]
        self.possible: list[float] = []
        if manifest.is_single or (plan and arm in plan.dropped):
            return
        wanted, more = manifest.sweep.search, max(budget - len(search), 0)
        sure = more if wanted.trials != "auto" else min(more, int(not search))
        self._add(usual["search"], sure, more)
        if not (finalist or more or running):  # every trial has failed
            return
        if like[0].is_short and not long:
            self._add(usual["long"], 1, 1)
        seeds = plan.seeds if plan else wanted.most_seeds
        seeds = max((min(seeds, 1) if is_scored_once(results, arm) else seeds) - len(confirm), 0)
        self._add(usual["confirm"], 0 if wanted.seeds == "auto" else seeds, seeds)

    def _add(self, seconds: float, least: int, most: int) -> None:
        self.certain += [seconds] * least
        self.possible += [seconds] * (most - least)


def _has_pace(trial: Trial) -> bool:
    return trial.status != "running" or bool(trial.steps and trial.metrics.get("train_seconds"))


def _spent(trial: Trial) -> float:
    """Earlier releases timed only the training."""
    return trial.seconds or trial.metrics.get("train_seconds", 0.0)


def _rest(trial: Trial) -> float:
    """Return the seconds that the steps which the trial has not taken would take."""
    each = trial.metrics.get("train_seconds", 0.0) / trial.steps if trial.steps else 0.0
    return each * max((trial.total_steps or 0) - trial.steps, 0)


def _whole(trial: Trial) -> float:
    return _spent(trial) + _rest(trial)


def _mean(trials: Iterable[Trial]) -> float | None:
    return fmean(map(_whole, done)) if (done := finished(trials)) else None


def _repeated(long: Trial) -> float:
    """A fresh seed trains only for the length that its finalist found."""
    best = long.length and long.length.best
    return _whole(long) * (best.steps / long.steps if best and long.steps else 1)


def _in_full(manifest: SweepManifest, trial: Trial) -> float:
    """Estimate the seconds of the real run for which a short or proxy trial stands."""
    if not trial.stands_for or not manifest.data.row_sizes:
        return _whole(trial)
    real, small = (trial_flops(manifest.workload(point)) for point in (trial.point, trial.ran_with))
    return _whole(trial) + (trial.metrics.get("train_seconds", 0.0) + _rest(trial)) * (real / small - 1)


def _finding_factor(manifest: SweepManifest, trial: Trial) -> float:
    return manifest.workload(trial.point).finding_factor if trial.is_short else 1.0
