"""Computes 95% intervals for a score that varies with both the seed and the sample of held-out rows.

`mean_interval` gives one arm's interval, and `paired_interval` that of the gap between two arms. Both take
the `Sample`s that `samples.py` gathers.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from sweeps.folder.results import Interval
from sweeps.verdict.caveats import FEWEST_ROWS

Floats = NDArray[np.float64]
Bounds = tuple[float, float]
ERROR = 0.05
FEWEST_SEEDS = 2
_LARGEST_LOG = 10
UNBOUNDED: Bounds = (-math.inf, math.inf)


@dataclass(frozen=True)
class Sample:
    """One arm's scores by seed. `pulls[seed][row]` is how far that row pulls the score from its value."""

    values: dict[int, float]
    pulls: dict[int, Floats] | None = None
    rows: int | None = None  # that were scored; the others pull with 0
    lost: int = 0  # seeds that ended with no score
    bounds: Bounds = UNBOUNDED
    once: bool = False  # nothing in it is random, so its one score is that of every seed

    @property
    def tried(self) -> int:
        return len(self.values) + self.lost

    def has_tried(self, seeds: int) -> bool:
        return self.once or self.tried >= seeds

    def on(self, seeds: Collection[int]) -> tuple[Floats, list[Floats]]:
        own = [min(self.values) if self.once else seed for seed in seeds]
        values = np.array([self.values[seed] for seed in own])
        return values, [np.stack([self.pulls[seed] for seed in own])] if self.pulls else []


def row_pulls(totals: Floats, weights: Floats) -> Floats:
    """Linearise sum(totals) / sum(weights), so that it varies over samples of rows as a plain mean does."""
    return np.asarray((totals - totals.sum() / weights.sum() * weights) / weights.mean())


def left_out_pulls(value: float, without_row: Floats) -> Floats:
    """Return each row's pull by the jackknife, for a score that is not a mean over rows.

    The mean of these pulls is minus the score's bias.
    """
    return (len(without_row) - 1) * (value - without_row)


@dataclass(frozen=True)
class Spread:
    """The statistics from which one arm's interval is computed.

    A copy with other `seeds` or `rows` predicts the interval that so many would give.
    """

    mean: float
    bounds: Bounds
    seeds: int
    seed_variance: float
    rows: int = 0  # 0 for a score that has none
    row_variance: float = 0.0
    row_skew: float = 0.0
    row_bias: float = 0.0  # the bias of the mean, times its rows

    def interval(self, error: float = ERROR) -> Interval:
        """Return the interval. An `error` below 5% allows for repeated looks, as in `paired_interval`."""
        by_seeds = _seed_margin(self.seed_variance, self.seeds, error)
        below, above = (math.hypot(by_seeds, by_rows) for by_rows in self._row_margins())
        bias, (least, most) = self.row_bias / (self.rows or 1), self.bounds
        below, above = below + max(bias, 0), above + max(-bias, 0)
        room = self.mean - least
        if _is_loss_like(self.bounds) and below > room / 2:
            below = room - room**2 / (4 * below)  # a loss never reaches its bound, so bend towards it
        return Interval(mean=self.mean, low=max(self.mean - below, least), high=min(self.mean + above, most))

    def extremes(self, seeds: int) -> list["Spread"]:
        """Return copies at the lowest and highest mean that so many seeds may give, with row noise alone."""
        drift, (least, most) = _drift(self.seed_variance, self.seeds, seeds), self.bounds
        means = max(self.mean - drift, least), min(self.mean + drift, most)
        return [replace(self, mean=mean, seed_variance=0.0) for mean in means]

    def _row_margins(self) -> tuple[float, float]:
        least, most = self.bounds
        if not self.rows:
            return 0.0, 0.0
        if math.isfinite(most - least):
            return self._share_margin(least), self._share_margin(most)
        margin, room = _t(self.rows) * math.sqrt(self.row_variance / self.rows), self.mean - least
        if not _is_loss_like(self.bounds) or not room:
            return margin, margin
        below, above = _with_tail(margin, self.row_skew, self.rows)
        # A loss that came out low has a low spread too, so its upper end is taken on a log scale.
        return below, room * math.expm1(min(above / room, _LARGEST_LOG))

    def _share_margin(self, bound: float) -> float:
        """Return the rows' margin towards `bound`, for a score that is bounded at both ends.

        It comes from a quantile of the beta distribution that the mean has with one more row, at `bound`. For
        rows that are right or wrong, this is Clopper and Pearson's exact interval.
        """
        (least, most), rows = self.bounds, self.rows
        span, end = most - least, float(bound > least)
        share = (self.mean - least) / span
        if math.isclose(share, end, abs_tol=1e-9):
            return 0.0
        mean = (rows * share + end) / (rows + 1)
        squares = (rows - 1) * self.row_variance / span**2 + rows / (rows + 1) * (end - share) ** 2
        size = max(mean * (1 - mean) * (rows + 1) * (rows + 2) / squares - 1, 1)
        quantile = betaincinv(mean * size, (1 - mean) * size, 1 - ERROR / 2 if end else ERROR / 2)
        return abs(float(quantile) - share) * span


def spread_of(sample: Sample) -> Spread | None:
    """Return the sample's `Spread`, or None if it has too few seeds or rows to estimate one."""
    if not sample.values:
        return None
    values, tables = sample.on(sorted(sample.values))
    if not _is_enough(values, tables, sample.rows, sample.once):
        return None
    mean, seeds = float(np.clip(values.mean(), *sample.bounds)), len(values)
    if not tables:
        return Spread(mean, sample.bounds, seeds, _variance(values))
    rows, by_row = sample.rows or tables[0].shape[1], tables[0].mean(axis=0)
    of_rows = rows * _row_variance(tables[0]), _skew(by_row), rows * _bias(by_row)
    return Spread(mean, sample.bounds, seeds, _variance(values), rows, *of_rows)


def mean_interval(sample: Sample) -> Interval:
    if spread := spread_of(sample):
        return spread.interval()
    return Interval(mean=float(np.mean(list(sample.values.values())))) if sample.values else Interval()


class _Gaps(NamedTuple):
    """One arm's scores minus another's, by seed, and also by row where the rows can be paired."""

    values: Floats
    tables: list[Floats]
    rows: int | None
    once: bool  # neither depends on its seed
    bounds: Bounds  # of the metric

    @property
    def span(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def agree_by_chance(self) -> bool:
        """Whether there are only two seeds, and they gave the same gap.

        A count of right answers often does that, and it is no sign that all seeds would.
        """
        return len(self.values) == FEWEST_SEEDS and math.isclose(*self.values, abs_tol=1e-12)

    def row_margin(self) -> float:
        squared = 0.0
        for pulls in self.tables:
            rows = self.rows or pulls.shape[1]
            unseen = 0.0
            if math.isfinite(self.span):
                # Few rows that differ understate the spread, and none would give 0 ± 0. So each arm gets one
                # more row in its favour (Bonett and Price), by as much as any row differs.
                largest = float(np.abs(pulls * rows / pulls.shape[1] + self.values[:, None]).max())
                unseen = 2 * (min(largest if largest > 1e-9 else self.span, self.span) / rows) ** 2
            squared += _t(rows) ** 2 * (_row_variance(pulls) + unseen)
        return math.sqrt(squared)


def paired_interval(first: Sample, second: Sample, error: float = ERROR) -> Interval:
    """Return the interval of `first` minus `second`, on the seeds that both finished.

    An `error` below 5% makes up for looking at the verdict after every seed. It widens the seeds' term alone,
    since every look has the same rows.
    """
    gaps = _gaps(first, second)
    if not len(gaps.values):
        return Interval()
    mean = float(gaps.values.mean())
    if not _is_enough(gaps.values, gaps.tables, gaps.rows, gaps.once) or (
        error < ERROR and gaps.agree_by_chance
    ):
        return Interval(mean=mean)
    by_seeds = _seed_margin(_variance(gaps.values), len(gaps.values), error)
    by_rows, bias = (gaps.row_margin(),) * 2, 0.0
    if len(gaps.tables) == 1:
        by_row = gaps.tables[0].mean(axis=0)
        bias = _bias(by_row)
        if _is_loss_like(gaps.bounds):
            by_rows = _with_tail(by_rows[0], _skew(by_row), gaps.rows or len(by_row))
    # Each source of noise gets the t quantile of its own sample size (Banerjee's interval). Pooling their
    # degrees of freedom would cover less than 95% with few seeds.
    below, above = (math.hypot(by_seeds, margin) for margin in by_rows)
    low, high = mean - below - max(bias, 0), mean + above + max(-bias, 0)
    return Interval(mean=mean, low=max(low, -gaps.span), high=min(high, gaps.span))


def row_margin(first: Sample, second: Sample) -> float:
    """Return the part of two arms' paired margin that comes from the rows, which more seeds cannot shrink."""
    gaps = _gaps(first, second)
    return gaps.row_margin() if len(gaps.values) >= FEWEST_SEEDS else 0.0


def largest_gap(first: Sample, second: Sample, seeds: int) -> float:
    """Return how far apart, either way, two arms' means may be once both have that many seeds."""
    gaps = _gaps(first, second)
    if gaps.once:  # no seed moves it
        return 0.0
    if len(gaps.values) < FEWEST_SEEDS or gaps.agree_by_chance:
        return math.inf
    return abs(float(gaps.values.mean())) + _drift(_variance(gaps.values), len(gaps.values), seeds)


def may_cross(sample: Sample, score: float | None, seeds: int) -> bool:
    """Return whether the sample's mean is unknown, or may cross `score` once it has that many seeds."""
    values = np.array(list(sample.values.values()))
    if len(values) < FEWEST_SEEDS:
        return not sample.once
    return score is not None and abs(float(values.mean()) - score) < _drift(
        _variance(values), len(values), seeds
    )


def _drift(variance: float, known: int, seeds: int) -> float:
    """The margin of a 95% prediction interval for the mean of `seeds` values, of which some are `known`."""
    return _t(known) * math.sqrt(variance * max(1 / known - 1 / seeds, 0))


def _gaps(first: Sample, second: Sample) -> _Gaps:
    once = first.once and second.once
    seeded = [set(sample.values) for sample in (first, second) if not sample.once] or [set(first.values)]
    seeds = sorted(set.intersection(*seeded))
    if not seeds:
        return _Gaps(np.array([]), [], None, once, first.bounds)
    (values, pulls), (other_values, other_pulls) = first.on(seeds), second.on(seeds)
    both = pulls + other_pulls
    # Two tokenizers cut running text into different rows. Those cannot be paired, so their noise adds up.
    paired = len(both) == 2 and both[0].shape == both[1].shape
    rows = min((sample.rows for sample in (first, second) if sample.rows), default=None)
    return _Gaps(values - other_values, [both[0] - both[1]] if paired else both, rows, once, first.bounds)


def _is_loss_like(bounds: Bounds) -> bool:
    return bounds[0] > -math.inf and bounds[1] == math.inf


def _is_enough(values: Floats, tables: list[Floats], rows: int | None, once: bool) -> bool:
    has_seeds = once or len(values) >= FEWEST_SEEDS
    return has_seeds and all((rows or pulls.shape[1]) >= FEWEST_ROWS for pulls in tables)


def _variance(values: Floats) -> float:
    return float(values.var(ddof=1)) if np.ptp(values) else 0.0


def _bias(pulls: Floats) -> float:
    """Estimate a score's bias from its pulls. A mean over rows has none: its pulls sum to rounding error."""
    return 0.0 if abs(mean := float(pulls.mean())) < 1e-9 else -mean


def _skew(by_row: Floats) -> float:
    return float(np.mean(((by_row - by_row.mean()) / spread) ** 3)) if (spread := by_row.std()) else 0.0


def _with_tail(margin: float, skew: float, rows: int) -> tuple[float, float]:
    """Return the margins below and above the mean, with the one on the side of a long tail widened.

    A sample has most likely missed some of that tail. The correction is the Cornish-Fisher term of t, doubled
    because such a sample understates its skew too.
    """
    t = _t(rows)
    tail = (2 * t**2 + 1) * skew / (3 * t * math.sqrt(rows))
    return margin * (1 + max(-tail, 0)), margin * (1 + max(tail, 0))


def _seed_margin(variance: float, seeds: int, error: float) -> float:
    return _t(seeds, error) * math.sqrt(variance / seeds) if variance else 0.0


def _row_variance(pulls: Floats) -> float:
    """Return the variance that the choice of rows adds to the mean, less what the seeds' spread holds."""
    seeds, rows = pulls.shape
    in_seeds = pulls.var(axis=0, ddof=1).mean() / seeds if seeds > 1 else 0.0
    return max(float(pulls.mean(axis=0).var(ddof=1) - in_seeds), 0.0) / int(rows)


def _t(count: int, error: float = ERROR) -> float:
    return float(stdtrit(count - 1, 1 - error / 2))
