"""Computes 95% intervals for a score that varies with both the seed and the sample of held-out rows.

`mean_interval` gives one arm's interval, and `paired_interval` that of the gap between two arms. Each source
of noise gets the t quantile of its own degrees of freedom, and the margins add in squares (Banerjee's
interval). `noise.py` estimates the seeds' part.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from sweeps.folder.results import Interval
from sweeps.verdict.caveats import FEWEST_ROWS
from sweeps.verdict.noise import Bounds, Floats, Noise, Sample

ERROR = 0.05
_Z = 1.96
LARGEST_LOG = 10
Margins = tuple[float, float]  # below the mean and above it


def row_pulls(totals: Floats, weights: Floats) -> Floats:
    """Linearise sum(totals) / sum(weights), so that it varies over samples of rows as a plain mean does."""
    return np.asarray((totals - totals.sum() / weights.sum() * weights) / weights.mean())


def left_out_pulls(value: float, without_row: Floats) -> Floats:
    """Return each row's pull by the jackknife, for a score that is not a mean over rows.

    The mean of these pulls is minus the score's bias.
    """
    return (len(without_row) - 1) * (value - without_row)


class Runs(NamedTuple):
    """An arm's runs, as far as they bear on the seeds' part of a margin."""

    number: int
    noise: Noise
    unit: float
    is_log: bool

    @classmethod
    def of(cls, sample: Sample) -> "Runs":
        return cls(len(sample.values), sample.noise, sample.unit, sample.is_log)

    def margin(self, error: float) -> float:
        """Return the seeds' margin on the noise's scale, less what the rows' margin covers already."""
        variance, freedom, of_rows = self.noise
        t = _t(freedom, error) if freedom else _t(1)  # an assumed variance has not been looked at repeatedly
        return math.sqrt(max(t**2 * variance - _Z**2 * of_rows, 0) / self.number)

    def in_units(self, below: float, above: float) -> Margins:
        """Turn margins on the noise's scale into the metric's unit."""
        if not self.is_log:
            return below, above
        return -self.unit * math.expm1(-min(below, LARGEST_LOG)), self.unit * math.expm1(
            min(above, LARGEST_LOG)
        )

    def margins(self, error: float) -> Margins:
        return self.in_units(*[self.margin(error)] * 2)

    def drift(self, more: int) -> float:
        """Return the standard deviation by which the mean would move, if the arm had `more` runs."""
        return self.unit * math.sqrt(self.noise.variance * (1 / self.number - 1 / (self.number + more)))

    def row_luck(self, more: int) -> float:
        """Return how much of the rows' variance would average out over `more` runs."""
        return self.unit**2 * self.noise.of_rows * (1 / self.number - 1 / (self.number + more))

    def after(self, more: int, pooled: int, row_factor: float) -> "Runs":
        """Predict these runs with `more` of their own, `pooled` more in their pool, and more rows.

        A variance that is only assumed is hoped to turn out small.
        """
        variance, freedom, of_rows = self.noise
        if not freedom and not pooled:
            return self
        left = variance - min(of_rows, variance) * (1 - 1 / row_factor) if freedom else 0.0
        noise = Noise(left, freedom + pooled, of_rows / row_factor)
        return self._replace(number=self.number + more, noise=noise)


@dataclass(frozen=True)
class Spread:
    """The statistics from which one arm's interval is computed."""

    mean: float
    bounds: Bounds
    runs: Runs
    rows: int = 0  # 0 for a score that has none
    row_variance: float = 0.0
    row_skew: float = 0.0
    row_bias: float = 0.0  # the bias of the mean, times its rows

    def interval(self, error: float = ERROR) -> Interval:
        """Return the interval. An `error` below 5% allows for repeated looks, as in `paired_interval`.

        While no run has been repeated, it is the interval of the one model that there is, over the rows.
        """
        runs, (least, most) = self.runs, self.bounds
        by_seeds = runs.margin(error) if runs.noise.freedom else 0.0
        below, above = runs.in_units(*(math.hypot(by_seeds, one / runs.unit) for one in self._row_margins()))
        bias = self.row_bias / (self.rows or 1)
        below, above = below + max(bias, 0), above + max(-bias, 0)
        return Interval(mean=self.mean, low=max(self.mean - below, least), high=min(self.mean + above, most))

    def after(self, more: int, row_factor: float = 1) -> "Spread":
        """Predict the statistics after `more` runs and on `row_factor` times the rows, if the mean holds."""
        variance = max(self.row_variance - self.rows * self.runs.row_luck(more), 0)
        runs = self.runs.after(more, more, row_factor)
        return replace(self, runs=runs, rows=round(self.rows * row_factor), row_variance=variance)

    def extremes(self, more: int) -> list["Spread"]:
        """Return copies at the lowest and highest mean that `more` runs may give, with row noise alone."""
        freedom, (least, most) = self.runs.noise.freedom, self.bounds
        drift, still = (_t(freedom) if freedom else _Z) * self.runs.drift(more), Noise(0.0, 1)
        means = max(self.mean - drift, least), min(self.mean + drift, most)
        return [replace(self.after(more), mean=one, runs=self.runs._replace(noise=still)) for one in means]

    def _row_margins(self) -> Margins:
        least, most = self.bounds
        if not self.rows:
            return 0.0, 0.0
        if math.isfinite(most - least):
            return self._share_margin(least), self._share_margin(most)
        margin = _t(self.rows - 1) * math.sqrt(self.row_variance / self.rows)
        return _with_tail(margin, self.row_skew, self.rows) if self.runs.is_log else (margin, margin)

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
    if not sample.values or not _is_enough(sample):
        return None
    mean, by_row = float(np.clip(sample.mean, *sample.bounds)), sample.by_row
    if by_row is None:
        return Spread(mean, sample.bounds, Runs.of(sample))
    rows = sample.rows or len(by_row)
    of_rows = rows * _row_variance(by_row), _skew(by_row), rows * _bias(by_row)
    return Spread(mean, sample.bounds, Runs.of(sample), rows, *of_rows)


def mean_interval(sample: Sample) -> Interval:
    if spread := spread_of(sample):
        return spread.interval()
    return Interval(mean=sample.mean) if sample.values else Interval()


@dataclass(frozen=True)
class Gap:
    """The statistics from which the interval of one arm's mean, less another's, is computed."""

    mean: float
    first: Runs
    second: Runs
    span: float  # of the metric
    rows: int = 0
    row_variance: float = 0.0  # that the choice of rows adds to the gap
    row_skew: float = 0.0
    row_bias: float = 0.0

    def interval(self, error: float = ERROR) -> Interval:
        """Return the interval. An `error` below 5% makes up for looking at the verdict after every seed.

        That widens the seeds' term alone, since every look has the same rows.
        """
        by_rows = (0.0, 0.0)
        if self.rows:
            margin = _t(self.rows - 1) * math.sqrt(self.row_variance)
            by_rows = _with_tail(margin, self.row_skew, self.rows)
        sides = zip(self.first.margins(error), self.second.margins(error)[::-1], by_rows, strict=True)
        below, above = (math.hypot(*side) for side in sides)
        low, high = self.mean - below - max(self.row_bias, 0), self.mean + above + max(-self.row_bias, 0)
        return Interval(mean=self.mean, low=max(low, -self.span), high=min(high, self.span))

    def after(self, more: tuple[int, int], row_factor: float = 1) -> "Gap":
        """Predict the statistics after `more` runs of each arm and on more rows, if the gap holds."""
        luck = self.first.row_luck(more[0]) + self.second.row_luck(more[1])
        return replace(
            self,
            first=self.first.after(more[0], sum(more), row_factor),
            second=self.second.after(more[1], sum(more), row_factor),
            rows=round(self.rows * row_factor),
            row_variance=max(self.row_variance - luck, 0) / row_factor,
            row_bias=self.row_bias / row_factor,
        )


def gap_between(first: Sample, second: Sample) -> Gap:
    """Return `first` less `second`, which must both have scores. Rows are paired where they are the same."""
    mean, span = first.mean - second.mean, first.bounds[1] - first.bounds[0]
    mean = 0.0 if math.isclose(first.mean, second.mean, rel_tol=1e-12) else mean  # rounding is no gap
    gap = Gap(mean, Runs.of(first), Runs.of(second), span)
    tables = [by_row for sample in (first, second) if (by_row := sample.by_row) is not None]
    if not tables:
        return gap
    rows = min([*map(len, tables), *(sample.rows for sample in (first, second) if sample.rows)])
    # Two tokenizers cut running text into different rows. Those cannot be paired, so their noise adds up.
    if len(tables) == 1 or tables[0].shape != tables[1].shape:
        return replace(gap, rows=rows, row_variance=sum(map(_row_variance, tables)))
    by_row, unseen = tables[0] - tables[1], 0.0
    if math.isfinite(span):
        # Few rows that differ understate the spread, and none would give 0 ± 0. So each arm gets one more row
        # in its favour (Bonett and Price), by as much as any row differs.
        largest = float(np.abs(by_row * rows / len(by_row) + mean).max())
        unseen = 2 * (min(largest if largest > 1e-9 else span, span) / rows) ** 2
    skew = _skew(by_row) if first.is_log or second.is_log else 0.0
    return replace(
        gap, rows=rows, row_variance=_row_variance(by_row) + unseen, row_skew=skew, row_bias=_bias(by_row)
    )


def paired_interval(first: Sample, second: Sample, error: float = ERROR) -> Interval:
    """Return the interval of `first` minus `second`."""
    if not first.values or not second.values:
        return Interval()
    if not _is_enough(first) or not _is_enough(second):
        return Interval(mean=first.mean - second.mean)
    return gap_between(first, second).interval(error)


def has_too_few_rows(sample: Sample) -> bool:
    return (by_row := sample.by_row) is not None and (sample.rows or len(by_row)) < FEWEST_ROWS


def _is_enough(sample: Sample) -> bool:
    """Return whether the sample gives an interval.

    An assumed noise is trusted only beside rows, whose margin holds most of a run's luck, and only for a
    score with a floor, of which it can be a share.
    """
    is_assumable = bool(sample.pulls) and math.isfinite(sample.bounds[0])
    return not has_too_few_rows(sample) and (sample.noise.freedom > 0 or is_assumable)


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
    t = _t(rows - 1)
    tail = (2 * t**2 + 1) * skew / (3 * t * math.sqrt(rows))
    return margin * (1 + max(-tail, 0)), margin * (1 + max(tail, 0))


def _row_variance(by_row: Floats) -> float:
    """Return the variance that the choice of rows adds to a mean."""
    return float(by_row.var(ddof=1)) / len(by_row) if len(by_row) > 1 else 0.0


@lru_cache(maxsize=1024)
def _t(freedom: int, error: float = ERROR) -> float:
    return float(stdtrit(freedom, 1 - error / 2))
