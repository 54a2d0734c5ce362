"""How much a run's score varies with its seed, estimated from all the arms that are alike.

Two runs of one arm say almost nothing of its noise. But seeds move similar arms by similar amounts, so their
variances are pooled, as in a one-way analysis of variance. A loss is taken on a log scale, where its noise
does not depend on its size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from sweeps.verdict.caveats import ASSUMED_NOISE

Floats = NDArray[np.float64]
Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
_UNLIKE = 0.05  # the level at which an arm is found to be noisier than the others


class Noise(NamedTuple):
    """The variance of one run's score, in squares of its sample's `unit`."""

    variance: float
    freedom: int  # degrees of freedom; 0 if the variance is assumed
    of_rows: float = 0.0  # the part that is luck on single rows, which the rows' margin covers too


@dataclass(frozen=True)
class Sample:
    """One arm's scores by seed. `pulls[seed][row]` is how far that row pulls the score from its value."""

    values: dict[int, float]
    pulls: dict[int, Floats] | None = None
    rows: int | None = None  # that were scored; the others pull with 0
    bounds: Bounds = UNBOUNDED
    once: bool = False  # nothing in it is random, so its one score is that of every seed
    spent: int = 0  # confirm trials that have ended, with a score or without
    is_flattered: bool = False  # it holds a score that was chosen as the best of several
    kind: str = ""  # of trial. The luck of a prompt's examples says nothing of the luck of training
    pooled: Noise | None = None  # see `with_pooled_noise`

    @property
    def mean(self) -> float:
        return sum(self.values.values()) / len(self.values)

    @property
    def by_row(self) -> Floats | None:
        """Each row's pull, averaged over the seeds."""
        return np.mean(list(self.pulls.values()), axis=0) if self.pulls else None

    @property
    def is_log(self) -> bool:
        """Whether the score is like a loss: it has a floor, which it has not reached, and no ceiling."""
        return self.bounds[1] == math.inf and -math.inf < self.bounds[0] < min(self.values.values())

    @property
    def unit(self) -> float:
        """What a change of 1 on the noise's scale is worth, near the mean."""
        return self.mean - self.bounds[0] if self.is_log else 1.0

    @property
    def noise(self) -> Noise:
        if self.once:
            return Noise(0.0, 1)
        return self.pooled or _measured([self]) or _assumed(self)

    def may_run(self, max_seeds: int) -> int:
        """Return how many more seeds could tell something about this arm."""
        return 0 if self.once else max(max_seeds - self.spent, 0)


def with_pooled_noise(samples: Mapping[str, Sample]) -> dict[str, Sample]:
    """Give each sample the noise of the arms of its kind that score about the same, or else of its kind."""
    seeded = [sample for sample in samples.values() if len(sample.values) > 1 and not sample.once]

    def noise_of(sample: Sample) -> Noise | None:
        kin = [other for other in seeded if (other.kind, other.is_log) == (sample.kind, sample.is_log)]
        alike = [other for other in kin if not is_far(sample, other)]
        pool = _measured(_without_wild(alike, sample)) or _measured(_without_wild(kin, sample))
        own = _measured([sample])
        # Steadier arms lend an arm their degrees of freedom, but do not excuse the spread that it has shown.
        return pool._replace(variance=max(pool.variance, own.variance)) if pool and own else pool

    return {
        arm: replace(sample, pooled=noise_of(sample)) if sample.values and not sample.once else sample
        for arm, sample in samples.items()
    }


def is_far(first: Sample, second: Sample) -> bool:
    """Return whether one mean is twice the other or more, for a score that cannot be negative."""
    low, high = sorted((first.mean, second.mean))
    return first.bounds[0] >= 0 and high > 0 and high >= 2 * low


def _without_wild(group: list[Sample], sample: Sample) -> list[Sample]:
    """Leave out of a pool each arm that an F-test finds noisier than the rest. Such an arm keeps its own."""
    if len(group) < 2:
        return group
    *rest, noisiest = sorted(group, key=lambda one: _own(one).variance)
    if steady := _measured(rest):
        wild = _own(noisiest)
        ratio = wild.variance / steady.variance if steady.variance else math.inf
        if wild.variance and fdtrc(wild.freedom, steady.freedom, ratio) < _UNLIKE / len(group):
            # An arm with one run may be of either sort, and gets the worse.
            is_wild = sample is noisiest or len(sample.values) < 2
            return [noisiest] if is_wild else _without_wild(rest, sample)
    return group


def _own(sample: Sample) -> Noise:
    values = np.array(list(sample.values.values()))
    scaled = np.log(values - sample.bounds[0]) if sample.is_log else values
    variance = float(scaled.var(ddof=1)) if np.ptp(values) else 0.0
    if not sample.pulls:
        return Noise(variance, len(values) - 1)
    pulls = np.stack(list(sample.pulls.values())) / sample.unit
    return Noise(variance, len(values) - 1, float(pulls.var(axis=0, ddof=1).mean()) / pulls.shape[1])


def _measured(samples: Sequence[Sample]) -> Noise | None:
    """Pool the samples' variances, or return None if they say nothing of the noise."""
    parts = [_own(sample) for sample in samples if len(sample.values) > 1]
    freedom = sum(part.freedom for part in parts)
    if not freedom or (freedom == 1 and not parts[0].variance):  # two counts of right answers often agree
        return None
    variance = sum(part.freedom * part.variance for part in parts) / freedom
    return Noise(variance, freedom, sum(part.freedom * part.of_rows for part in parts) / freedom)


def _assumed(sample: Sample) -> Noise:
    least, most = sample.bounds
    # A share varies most at a half, as a count of right answers does.
    squared = (sample.mean - least) * (most - sample.mean) if math.isfinite(most - least) else sample.mean**2
    return Noise(ASSUMED_NOISE**2 * (1 if sample.is_log else max(squared, 0)), 0)
