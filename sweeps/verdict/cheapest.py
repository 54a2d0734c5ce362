"""Which of several arms costs least: first to serve, and then to train."""

from collections.abc import Sequence
from typing import NamedTuple

from sweeps.folder.results import Results
from sweeps.folder.selection import finished, judged_trials, mean_of
from trainables.scoring.metrics.costs import (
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
    """The first of `arms` that no cost tells from the cheapest. A cost counts only if all have it."""
    left, by = list(arms), dict[str, str]()
    for name, ratio in order:
        if len(costs := costs_of(results, left, name)) == len(left):
            by |= {arm: name for arm in left if costs[arm] > ratio * min(costs.values())}
            left = [arm for arm in left if arm not in by]
    return Cheapest(left[0], by)


def counted_order(results: Results, arms: Sequence[str]) -> Order:
    return COUNTED if len(costs_of(results, arms, SERVING_SIZE.name)) == len(arms) else BEFORE_SIZES


def costs_of(results: Results, arms: Sequence[str], name: str) -> dict[str, float]:
    means = {arm: mean_of(finished(judged_trials(results, arm)), name) for arm in arms}
    return {arm: mean for arm, mean in means.items() if mean is not None}
