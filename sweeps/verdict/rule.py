"""Ranks the arms, and finds which are beaten and which equivalent. `docs/verdict.md` gives the reasons."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from sweeps.folder.results import ArmVerdict, Interval
from sweeps.verdict.intervals import ERROR, mean_interval, paired_interval
from sweeps.verdict.noise import Sample
from trainables.scoring.spec import Objective

_LOOKS_POWER = 0.9  # successive looks share most of their evidence; `benchmarks/seeds.py` checks the total


def look_error(max_seeds: int | None) -> float:
    """Return the error that each look may have, if the verdict is checked after each of `max_seeds` seeds.

    It is the same at every look (Pocock's boundary), so a verdict does not depend on why the seeds stopped.
    """
    return float(ERROR / (1 + (max_seeds or 0)) ** _LOOKS_POWER)


@dataclass(frozen=True)
class Race:
    """The arms' samples on one metric, and what they show of each other.

    Give `max_seeds` if seeds may stop as soon as they have settled the verdict. The intervals of the gaps are
    then widened to allow for that.
    """

    samples: Mapping[str, Sample]
    diverged: Mapping[str, int]
    objective: Objective
    min_difference: float = 0.0  # a share of the leader's mean
    max_seeds: int | None = None

    @cached_property
    def order(self) -> list[str]:
        """The arms, best first: by fewest diverged seeds, then by mean. Those with no score come last."""

        def standing(name: str) -> tuple[bool, int, float]:
            sample = self.samples[name]
            mean = sample.mean if sample.values else 0.0
            return not sample.values, self.diverged.get(name, 0), self.objective.cost(mean)

        return sorted(self.samples, key=standing)

    @property
    def leader(self) -> str | None:
        return next((name for name in self.order if self.samples[name].values), None)

    @property
    def threshold(self) -> float:
        """The least gap that matters, in the metric's unit."""
        return self.min_difference * abs(self.samples[self.leader].mean) if self.leader else 0.0

    @property
    def error(self) -> float:
        return look_error(self.max_seeds)

    def pair(self, arm: str, ahead: str) -> tuple[Sample, Sample]:
        """Return two arms' samples in the order in which their gap is positive if `arm` is the worse."""
        first, second = self.samples[arm], self.samples[ahead]
        return (first, second) if self.objective.direction == "min" else (second, first)

    @cached_property
    def arms(self) -> dict[str, ArmVerdict]:
        return {
            name: ArmVerdict(
                **mean_interval(sample := self.samples[name]).model_dump(),
                n=len(sample.values),
                once=sample.once,
                diverged=self.diverged.get(name, 0),
                rows=sample.rows,
                behind_leader=self._behind(name, self.order[0]),
            )
            for name in self.order
        }

    def _behind(self, arm: str, ahead: str) -> Interval:
        if arm == self.leader == ahead:
            return Interval(mean=0.0, low=0.0, high=0.0)
        return self.deciding(partial(paired_interval, *self.pair(arm, ahead)))

    def deciding(self, interval_at: Callable[[float], Interval]) -> Interval:
        """Return the interval of a gap by which it is judged, given a function of the error allowed.

        A false winner can come from either end of an interval, and a false equivalence from only one, since
        the true gap lies on one side. So equivalence is shown at twice the error.
        """
        for_draw = interval_at(min(2 * self.error, ERROR))
        return for_draw if self.is_draw(for_draw) else interval_at(self.error)

    def is_loss(self, gap: Interval) -> bool:
        """Return whether an arm that is so far behind the leader is beaten."""
        return gap.mean is not None and gap.low is not None and gap.low > 0 and gap.mean > self.threshold

    def is_draw(self, gap: Interval) -> bool:
        """Return whether the whole interval lies within the threshold, as in a test of equivalence."""
        return gap.low is not None and gap.high is not None and max(-gap.low, gap.high) < self.threshold

    @cached_property
    def unbeaten(self) -> list[str]:
        """The leader and every arm that it has not beaten. The leader wins if it is alone in the list.

        A win needs every comparison to succeed, so each further arm makes a chance win harder, not easier.
        Picking the leader after the fact is paid for by the two-sided interval.
        """
        if self.leader is None:
            return []
        leader, is_sound = self.arms[self.leader], not self.samples[self.leader].is_flattered

        def is_beaten(rival: ArmVerdict) -> bool:
            if rival.diverged > rival.n and leader.diverged <= leader.n:
                return True
            return is_sound and self.is_loss(rival.behind_leader)

        return [name for name, arm in self.arms.items() if arm is leader or not is_beaten(arm)]

    @cached_property
    def equivalent(self) -> list[str]:
        """The leader and the arms that are shown to be within the threshold of it and of each other."""
        found: list[str] = []
        for name in self.unbeaten:
            is_fit = not self.samples[name].is_flattered and not self.diverged.get(name)
            if is_fit and all(self.is_draw(self._behind(name, other)) for other in found):
                found.append(name)
        return found if len(found) > 1 and found[0] == self.leader else []

    @property
    def open(self) -> list[str]:
        """The leader's rivals that are neither beaten nor shown to be equivalent."""
        return [name for name in self.unbeaten[1:] if name not in self.equivalent]
