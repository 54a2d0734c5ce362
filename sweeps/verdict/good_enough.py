"""Which arms are good enough for `search.require`, and which of several arms costs least."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sweeps.config.search import Requirement
from sweeps.folder.results import Interval, Results, Shortfall
from sweeps.folder.selection import finished, judged_trials, mean_of
from sweeps.verdict.caveats import why_invalid
from sweeps.verdict.intervals import has_too_few_rows, mean_interval, spread_of
from sweeps.verdict.noise import Sample
from sweeps.verdict.rule import look_error
from sweeps.verdict.samples import Confirmed, Evidence
from trainables.scoring.metrics import COSTS
from trainables.scoring.metrics.recorded import (
    PEAK_MEMORY,
    SERVING_SIZE,
    TOKENS_PER_ROW,
    TRAIN_FLOPS,
    TRAIN_SECONDS,
    WEIGHTS,
)

# Each cost, with the ratio up to which two arms cost the same by it. The next cost then decides.
Order = Sequence[tuple[str, float]]
TO_SERVE: Order = [(SERVING_SIZE.name, 1.05), (TOKENS_PER_ROW.name, 1.1)]  # tokenizers differ by a little
# Counted and never timed, so that a second run picks the same arm.
COUNTED: Order = [*TO_SERVE, (TRAIN_FLOPS.name, 1.05)]
BEFORE_SIZES: Order = [(WEIGHTS.name, 1.05), (TRAIN_FLOPS.name, 1.05)]  # for trials that recorded no size
# Resident memory moves by a few percent between runs of the same settings.
IN_A_TIE: Order = [*TO_SERVE, (PEAK_MEMORY.name, 1.05), (TRAIN_SECONDS.name, 1.0)]


class Cheapest(NamedTuple):
    arm: str
    by: dict[str, str]  # for each dearer arm, the cost that decided against it


def cheapest(results: Results, arms: Sequence[str], order: Order) -> Cheapest:
    """Return the cheapest of `arms`, comparing them by each cost of `order` in turn.

    A cost counts only if every arm still in the running has it. If several arms remain, the first is taken.
    """
    left, by = list(arms), dict[str, str]()
    for name, ratio in order:
        if len(costs := costs_of(results, left, name)) == len(left):
            by |= {arm: name for arm in left if costs[arm] > ratio * min(costs.values())}
            left = [arm for arm in left if arm not in by]
    return Cheapest(left[0], by)


def counted_order(results: Results, arms: Sequence[str]) -> Order:
    """Return the counted costs to compare `arms` by, falling back on weights if one has no serving size."""
    return COUNTED if len(costs_of(results, arms, SERVING_SIZE.name)) == len(arms) else BEFORE_SIZES


def costs_of(results: Results, arms: Sequence[str], name: str) -> dict[str, float]:
    means = {arm: mean_of(finished(judged_trials(results, arm)), name) for arm in arms}
    return {arm: mean for arm, mean in means.items() if mean is not None}


_MOST_SEEDS = 20  # that are worth suggesting
_MORE_ROWS = (1.5, 2, 3, 5, 10, 20, 50, 100)


class Requirements:
    """Tests each arm's confirm trials against `search.require`.

    An arm meets a requirement only if its whole interval does, except for a cost that has no interval. Give
    `arms` best first, since their order breaks ties of cost.
    """

    def __init__(self, results: Results, evidence: Evidence, arms: Iterable[str]) -> None:
        self._results, self._required = results, results.require
        self._found: Mapping[str, Confirmed] = {metric: evidence.by(metric) for metric in results.require}
        found = self._found.items()
        is_invalid = any(why_invalid(results, one.split, metric) for metric, one in found)
        # The scores of an arm that diverged leave those seeds out.
        steady = [arm for arm in arms if not any(one.diverged[arm] for _, one in found)]
        scored = [arm for arm in steady if all(one.samples[arm].values for _, one in found)]
        self._arms = scored if self._required and not is_invalid else []

    def meeting(self) -> list[str]:
        return [arm for arm in self._arms if not self._unmet(arm)]

    def cheapest(self, arms: list[str]) -> Cheapest:
        return cheapest(self._results, arms, counted_order(self._results, self._arms))

    def closest(self) -> str | None:
        """Return the arm that comes nearest to meeting the requirements, or None if no arm can be judged.

        Arms are ordered by how many requirements their means miss, then by how far, and then by how far their
        intervals do.
        """

        def distance(arm: str) -> tuple[int, float, float]:
            missed, of_means, of_ends = 0, 0.0, 0.0
            for metric in self._unmet(arm):
                own, requirement = mean_interval(self._found[metric].samples[arm]), self._required[metric]
                missed += not requirement.holds(own.mean)
                of_means += _miss(requirement, own.mean)
                of_ends += max(_miss(requirement, end) for end in (own.low, own.high))
            return missed, of_means, of_ends

        return min(self._arms, key=distance, default=None)

    def shortfalls(self, arm: str) -> dict[str, Shortfall]:
        return {m: _shortfall(self._required[m], self._found[m].samples[arm]) for m in self._unmet(arm)}

    def unsettled(self, max_seeds: int) -> list[str]:
        """Return the cheapest arm that may meet the requirements, if it needs another seed to show that.

        Seeds stop early only on an interval that is widened to allow for looking after every seed, so that
        those looks add few false passes.
        """
        left = [arm for arm in self._arms if self._may_meet(arm, max_seeds)]
        if not left:
            return []
        arm = self.cheapest(left).arm
        for metric, requirement in self._required.items():
            sample = self._found[metric].samples[arm]
            if not sample.may_run(max_seeds) or (metric in COSTS and not sample.noise.freedom):
                continue
            spread = spread_of(sample)
            if not spread or not _is_met(requirement, spread.interval(look_error(max_seeds))):
                return [arm]
        return []

    def _may_meet(self, arm: str, max_seeds: int) -> bool:
        for metric in self._unmet(arm):
            sample, requirement = self._found[metric].samples[arm], self._required[metric]
            if not (more := sample.may_run(max_seeds)) or has_too_few_rows(sample):
                return False
            if spread := spread_of(sample):
                may = any(_is_met(requirement, one.interval()) for one in spread.extremes(more))
            else:
                may = requirement.holds(sample.mean)
            if not may:
                return False
        return True

    def _unmet(self, arm: str) -> list[str]:
        unmet = []
        for metric, requirement in self._required.items():
            own = mean_interval(self._found[metric].samples[arm])
            is_one_reading = metric in COSTS and own.low is None
            if not (requirement.holds(own.mean) if is_one_reading else _is_met(requirement, own)):
                unmet.append(metric)
        return unmet


def _is_met(requirement: Requirement, interval: Interval) -> bool:
    return requirement.holds(interval.low) and requirement.holds(interval.high)


def _miss(requirement: Requirement, value: float | None) -> float:
    """Return how far `value` misses, as a share of the bar, so that misses in any units can be added."""
    if value is None:
        return math.inf
    return 0.0 if requirement.holds(value) else abs(value - requirement.bar) / (abs(requirement.bar) or 1)


def _shortfall(requirement: Requirement, sample: Sample) -> Shortfall:
    """Estimate the seeds or rows that would show the requirement to be met, if mean and spreads held."""
    if not (spread := spread_of(sample)) or not requirement.holds(spread.mean):
        return Shortfall()

    def shows(seeds: int, row_factor: float) -> bool:
        return _is_met(requirement, spread.after(sample.may_run(seeds), row_factor).interval())

    return least_that_shows(shows, None if sample.once else sample.spent, spread.rows)


def least_that_shows(shows: Callable[[int, float], bool], had: int | None, rows: int) -> Shortfall:
    """Find the fewest fresh seeds, or else rows, or else both, with which something would be shown.

    `shows` takes a number of seeds, or 0 for no more, and a factor on the rows. `had` is the seeds so far, or
    None if more would change nothing.
    """
    seeds = range(0) if had is None else range(had + 1, _MOST_SEEDS + 1)
    sizes = [int(float(f"{times * rows:.2g}")) for times in _MORE_ROWS if rows]
    by_seeds = next((count for count in seeds if shows(count, 1)), None)
    by_rows = next((size for size in sizes if shows(0, size / rows)), None)
    if by_seeds or by_rows:
        return Shortfall(seeds=by_seeds, rows=by_rows)
    # Rows are cheaper than runs, so the fewest seeds come first.
    both = ((count, size) for count in seeds for size in sizes if shows(count, size / rows))
    return next((Shortfall(seeds=count, rows=size, needs_both=True) for count, size in both), Shortfall())
