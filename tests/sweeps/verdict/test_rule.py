"""The rule and its intervals, by simulation."""

import numpy as np
import pytest
from scipy import stats

from sweeps.verdict.chances import odds_of
from sweeps.verdict.intervals import mean_interval, paired_interval, row_pulls
from sweeps.verdict.noise import Sample, with_pooled_noise
from sweeps.verdict.rule import Race
from trainables.scoring.spec import Objective

LOSS = Objective(metric="eval_loss", direction="min")


def sample_of(losses, tokens=None):
    tokens = np.ones(losses.shape[1]) if tokens is None else tokens
    return Sample(
        dict(enumerate(losses @ tokens / tokens.sum())),
        {seed: row_pulls(row * tokens, tokens) for seed, row in enumerate(losses)},
    )


def winners(draw, repeats):
    rng = np.random.default_rng(0)
    standing = (Race(with_pooled_noise(draw(rng)), {}, LOSS).unbeaten for _ in range(repeats))
    return [names[0] if len(names) == 1 else None for names in standing]


def seed_noise(means, seeds=5):
    return lambda rng: {
        str(arm): Sample(dict(enumerate(rng.normal(mean, 1, seeds)))) for arm, mean in enumerate(means)
    }


def at_most_five_percent(count, repeats):
    return count <= stats.binom.ppf(0.995, repeats, 0.05)


@pytest.mark.parametrize("means", [[0, 0], [0, 0, 0], [0] * 5, [0, 0, 50, 50, 50]])
@pytest.mark.parametrize("seeds", [2, 5])
def test_equal_arms_give_a_winner_at_most_one_time_in_twenty(means, seeds):
    named = winners(seed_noise(means, seeds), 500)
    assert at_most_five_percent(sum(name is not None for name in named), 500)


@pytest.mark.parametrize(("arms", "least"), [(2, 0.9), (3, 0.85), (5, 0.75)])
def test_five_seeds_find_a_gap_of_three_standard_deviations(arms, least):
    named = winners(seed_noise([0] + [3] * (arms - 1)), 300)
    assert named.count("0") / 300 > least
    assert set(named) <= {"0", None}


@pytest.mark.parametrize("arms", [2, 3, 5])
def test_a_lucky_sample_of_rows_makes_no_winner(arms):
    def draw(rng):
        # Each arm suits some rows on every seed, so the seeds alone would agree on a false winner.
        shape = (5, 60)
        return {str(a): sample_of(rng.normal(0, 1, 60) + rng.normal(0, 0.1, shape)) for a in range(arms)}

    assert at_most_five_percent(sum(name is not None for name in winners(draw, 600)), 600)


@pytest.mark.parametrize(("seed_sd", "row_sd", "cell_sd"), [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.1, 1, 0.5)])
@pytest.mark.parametrize("seeds", [3, 5])
def test_intervals_cover_the_truth_95_times_in_100(seed_sd, row_sd, cell_sd, seeds):
    rng = np.random.default_rng(1)

    def noise():
        by_seed, by_row = rng.normal(0, seed_sd, (seeds, 1)), rng.normal(0, row_sd, 100)
        return by_seed + by_row + rng.normal(0, cell_sd, (seeds, 100))

    misses = np.zeros(2)
    for _ in range(400):
        tokens, shared = rng.integers(1, 20, 100).astype(float), rng.normal(0, row_sd, 100)
        samples = {str(mean): sample_of(mean + shared + noise(), tokens) for mean in (3, 2)}
        first, second = with_pooled_noise(samples).values()
        mean, gap = mean_interval(first), paired_interval(first, second)
        misses += [not mean.low <= 3 <= mean.high, not gap.low <= 1 <= gap.high]
    assert at_most_five_percent(misses.max(), 400)
    assert misses.min() >= 2  # nor are they needlessly wide


def pooled(*scores, **fields):
    return with_pooled_noise({str(n): Sample(dict(enumerate(own)), **fields) for n, own in enumerate(scores)})


def test_arms_that_are_alike_get_the_pooled_t_interval():
    first, second = [1.0, 1.4, 0.9, 1.2], [0.8, 1.2, 0.7, 1.0]
    gap = paired_interval(*pooled(first, second).values())
    assert (gap.low, gap.high) == pytest.approx(tuple(stats.ttest_ind(first, second).confidence_interval()))


def test_an_arm_with_one_run_borrows_the_noise_of_the_others():
    first, second = [1.0, 1.4, 0.9, 1.2], [0.8]
    gap = paired_interval(*pooled(first, second).values())
    assert (gap.low, gap.high) == pytest.approx(tuple(stats.ttest_ind(first, second).confidence_interval()))


def test_a_wild_arm_keeps_its_own_noise_and_spares_the_others():
    steady, wild = [1.0, 1.001, 0.999], [0.8, 1.0, 1.3]
    noises = [sample.noise for sample in pooled(steady, steady, wild).values()]
    assert [noise.freedom for noise in noises] == [4, 4, 2]
    assert [noise.variance for noise in noises] == pytest.approx([1e-6, 1e-6, np.var(wild, ddof=1)])


def test_a_loss_gets_its_interval_on_a_log_scale():
    losses = [0.1, 0.2, 0.13]
    found = mean_interval(pooled(losses, bounds=(0, np.inf))["0"])
    low, high = np.exp(stats.ttest_1samp(np.log(losses), 0).confidence_interval())
    assert found.high / found.low == pytest.approx(high / low)


def test_the_chance_and_the_regret_of_two_arms_are_those_of_students_t():
    first, second = np.array([1.0, 1.4, 0.9, 1.2, 1.1]), np.array([0.9, 1.3, 0.8, 1.1, 1.0])
    odds, test = odds_of(Race(pooled(first, second), {}, LOSS)), stats.ttest_ind(first, second)
    gap = stats.t(test.df, loc=-0.1, scale=0.1 / test.statistic)
    assert (odds["0"].chance_best, odds["1"].chance_best) == pytest.approx(
        (test.pvalue / 2, 1 - test.pvalue / 2), abs=0.015
    )
    assert odds["1"].regret == pytest.approx(gap.expect(lambda x: x, lb=0), rel=0.1)


def test_the_margin_for_rows_agrees_with_a_bootstrap():
    rng = np.random.default_rng(2)
    tokens = rng.integers(1, 40, 500).astype(float)
    losses = rng.gamma(2, 1, 500) + 5 / tokens
    picks = rng.integers(0, 500, (4000, 500))
    resampled = (losses * tokens)[picks].sum(axis=1) / tokens[picks].sum(axis=1)
    interval = mean_interval(sample_of(np.stack([losses] * 3), tokens))
    assert interval.high - interval.mean == pytest.approx(1.96 * resampled.std(), rel=0.05)


def test_rows_that_cannot_be_paired_add_their_noise():
    rng = np.random.default_rng(3)
    first, second = (sample_of(np.stack([rng.normal(2, 1, rows)] * 3)) for rows in (80, 120))
    intervals = paired_interval(first, second), mean_interval(first), mean_interval(second)
    gap, *own = (interval.high - interval.mean for interval in intervals)
    assert gap == pytest.approx(np.hypot(*own), rel=0.01)
