"""Intervals that keep to a metric's bounds, for arms with seeds and for one that is scored once."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import CELLS, LOSS, SHARE, coverage, sample_of
from sweeps.folder.results import Interval
from sweeps.summary.figures import with_margin
from sweeps.verdict.intervals import mean_interval, paired_interval
from sweeps.verdict.noise import Sample


@pytest.mark.parametrize(("right", "rows"), [(0, 30), (1, 30), (27, 30), (30, 30), (150, 300), (2, 3)])
def test_right_or_wrong_rows_scored_once_get_the_exact_binomial_interval(right, rows):
    found = mean_interval(sample_of((np.arange(rows) < right)[None] * 1.0, SHARE))
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(right, rows).proportion_ci()))


def test_no_interval_is_a_point_or_leaves_the_bounds():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.choice([1, 2, 3]), rng.choice([3, 30])
        right = [rng.random(shape) < rng.choice([0, 0.1, 0.9, 1], (shape[0], 1)) for _ in "ab"]
        first, second = (sample_of(own * 1.0, SHARE) for own in right)
        own, gap = mean_interval(first), paired_interval(first, second)
        assert 0 <= own.low <= own.mean <= own.high <= 1
        assert -1 <= gap.low <= gap.mean <= gap.high <= 1
        assert min(own.high - own.low, gap.high - gap.low) > 0.01
        loss = mean_interval(
            sample_of(rng.lognormal(-3, 2, shape) * rng.lognormal(0, 1, (shape[0], 1)), LOSS)
        )
        assert 0 < loss.low < loss.mean < loss.high


HEAVY_TAILED = "a loss, 80% of it in a tenth of the rows"


@pytest.mark.parametrize(("rows", "seeds"), [(30, 1), (30, 3), (300, 2)])
@pytest.mark.parametrize("cell", CELLS)
def test_intervals_hold_the_truth_as_often_as_the_docs_say(cell, rows, seeds):
    """That is 95%, but for a limit that they state: 30 rows often miss the few that make up such a loss."""
    promised = 0.85 if (cell, rows) == (HEAVY_TAILED, 30) else 0.95
    assert min(coverage(*CELLS[cell], rows, seeds, sweeps=150)) >= stats.binom.ppf(0.002, 150, promised) / 150


def test_an_arm_that_is_scored_once_is_paired_with_every_seed():
    seeded, once = [1.0, 1.4, 0.9, 1.2], Sample({7: 0.5}, once=True)
    gap = paired_interval(Sample(dict(enumerate(seeded))), once)
    expected = stats.ttest_1samp(np.array(seeded) - 0.5, 0).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("ahead", range(9))
def test_two_arms_that_are_scored_once_differ_when_the_sign_test_says_so(ahead):
    first, second = (sample_of((np.arange(30) < right)[None] * 1.0, SHARE) for right in (10 + ahead, 10))
    assert (paired_interval(first, second).low > 0) == (2 * 0.5**ahead < 0.05)


@pytest.mark.parametrize(
    ("ends", "text"),
    [
        ((0.91, 0.44, 1), "0.91 (0.44 to 1)"),
        ((0, 0, 0.1157), "0 (0 to 0.116)"),
        ((0.053, 0.0004, 0.9), "0.05 (0.0004 to 0.90)"),
    ],
)
def test_a_lopsided_interval_is_printed_as_a_range(ends, text):
    assert with_margin(Interval(**dict(zip(("mean", "low", "high"), ends, strict=True)))) == text
