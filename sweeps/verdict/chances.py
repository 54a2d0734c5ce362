"""The chance that each arm is the best, and what is expected to be lost by taking it.

They are those of the model behind the intervals, with flat priors. The arms' true scores are drawn many
times from it, always with the same random numbers, so a verdict is repeatable.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from sweeps.verdict.intervals import LARGEST_LOG, has_too_few_rows
from sweeps.verdict.noise import Floats, Sample
from sweeps.verdict.rule import Race

_DRAWS = 4000
_FARTHEST = 8  # standard errors. With one degree of freedom, the tails would make any regret infinite


class Odds(NamedTuple):
    chance_best: float
    regret: float  # in the metric's unit


def odds_of(race: Race) -> dict[str, Odds]:
    """Return the odds of each arm that has a score, or of none if the rows are too few or the lead is
    flattered.

    An arm that diverged more often than the leader ranks below it whatever it scores, and has no chance.
    """
    scored = {name: sample for name in race.order if (sample := race.samples[name]).values}
    if (
        not race.leader
        or (len(scored) > 1 and scored[race.leader].is_flattered)
        or any(map(has_too_few_rows, scored.values()))
    ):
        return {}
    samples, sign = list(scored.values()), race.objective.cost(1.0)
    normals = np.random.default_rng(0).standard_normal((2, len(samples), _DRAWS // 2))
    of_seeds, of_rows = np.concatenate([normals, -normals], axis=2)
    by_rows = _by_rows(samples, of_rows)
    is_steady = np.array([race.diverged.get(name, 0) <= race.diverged.get(race.leader, 0) for name in scored])

    def costs(farthest: float) -> Floats:
        by_seeds = [_by_seeds(sample, z, farthest) for sample, z in zip(samples, of_seeds, strict=True)]
        return np.asarray(sign * (np.array(by_seeds) + by_rows))

    drawn, tamed = costs(math.inf), costs(_FARTHEST)
    is_best = (drawn == drawn[is_steady].min(axis=0)) & is_steady[:, None]
    chances = (is_best / is_best.sum(axis=0)).mean(axis=1)
    regrets = np.maximum(tamed - tamed[is_steady].min(axis=0), 0).mean(axis=1)
    return {name: Odds(float(chances[row]), float(regrets[row])) for row, name in enumerate(scored)}


def _by_seeds(sample: Sample, normals: Floats, farthest: float) -> Floats:
    """Draw what the arm would score on these rows over all seeds."""
    variance, freedom, of_rows = sample.noise
    beyond_rows = np.maximum(variance * _variance_ratios(max(freedom, 1)) - of_rows, 0)
    most = farthest * math.sqrt(variance) if variance else 0.0
    moves = np.clip(np.sqrt(beyond_rows) * normals, -most, most) / math.sqrt(len(sample.values))
    return sample.mean + (sample.unit * np.expm1(np.minimum(moves, LARGEST_LOG)) if sample.is_log else moves)


@lru_cache(maxsize=64)
def _variance_ratios(freedom: int) -> Floats:
    """Draw the true variance over its estimate. All arms get the same draw, as those of one pool must."""
    return np.asarray(freedom / chdtri(freedom, (np.arange(_DRAWS) + 0.5) / _DRAWS))


def _by_rows(samples: list[Sample], normals: Floats) -> Floats:
    """Draw how far each arm's score would move on other rows. Arms with the same rows move together."""
    tables = [sample.by_row for sample in samples]
    covariance = np.zeros((len(samples), len(samples)))
    for row, one in enumerate(tables):
        for column, other in enumerate(tables):
            if one is not None and other is not None and one.shape == other.shape:
                covariance[row, column] = (one - one.mean()) @ other / (len(one) * (len(one) - 1))
        if one is not None and math.isfinite(samples[row].bounds[1]):  # a row of its own, as in the gaps
            covariance[row, row] += (np.abs(one).max() / len(one)) ** 2
    sizes, axes = np.linalg.eigh(covariance)
    return np.asarray((axes * np.sqrt(np.maximum(sizes, 0))) @ axes.T @ normals)
