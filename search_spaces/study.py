"""One arm's search: which settings to try next, given what the earlier trials showed."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.sampler import PriorSampler
from search_spaces.space import Point, Space


class Study:
    """The baseline, and then what `PriorSampler` proposes. The cells of a grid take turns.

    It only lists what it learns, and keeps no storage: on resuming, or when the space changes, make a new one
    and teach it the results. Their settings may lie outside the new space.
    """

    def __init__(self, name: str, coverage: Coverage, objectives: int, seed: int) -> None:
        self._coverage, self._objectives, self._seed = coverage, objectives, f"{seed}/{name}"
        self._ended: list[FrozenTrial] = []
        optuna.logging.set_verbosity(optuna.logging.ERROR)

    def propose(self, tried: Sequence[Point]) -> Point | None:
        """Settings that can be trained and are not in `tried`, or None when there are none left."""
        coverage = self._coverage
        if coverage.baseline and coverage.baseline not in tried:
            return coverage.baseline
        if coverage.listed is None:
            turns = [coverage.cell_of(point) for point in tried if point != coverage.baseline]
            for cell in sorted(coverage.grid, key=turns.count):
                if point := self._sampled(cell, tried):
                    return point
        return next((point for point in coverage.workable if point not in tried), None)

    def _sampled(self, cell: Point, tried: Sequence[Point]) -> Point | None:
        coverage = self._coverage
        searched: dict[str, Distribution] = {}
        # A plain None would unset its setting, and the point would belong to no cell.
        nulls = {name: Distribution("choice", (None,)) for name, value in cell.items() if value is None}
        space = coverage.space.with_values(cell | nulls)
        for corner in coverage.workable:
            if coverage.cell_of(corner) == cell:
                searched |= space.varied(corner)

        def accepts(point: Point) -> bool:
            return coverage.cell_of(point) == cell and point not in tried and coverage.refusal(point) is None

        sampler = PriorSampler(space, searched, accepts, f"{self._seed}/{len(tried)}")
        study = optuna.create_study(sampler=sampler, directions=["minimize"] * self._objectives)
        study.add_trials(self._trials_of(cell, space, tried))
        trial = study.ask()
        return space.point(partial(_suggest, trial)) if sampler.point else None

    def _trials_of(self, cell: Point, space: Space, tried: Sequence[Point]) -> list[FrozenTrial]:
        """Those that tell of this cell. What was tried and has no outcome is taken to be running."""
        known = [trial.user_attrs["point"] for trial in self._ended]
        running = [
            create_trial(state=TrialState.RUNNING, user_attrs={"point": p}) for p in tried if p not in known
        ]
        trials = [t for t in self._ended + running if self._coverage.cell_of(t.user_attrs["point"]) == cell]
        baseline = self._coverage.baseline
        others = [trial for trial in trials if trial.user_attrs["point"] != baseline]
        # A baseline does not displace the known good setting, and misleads if it differs in what is fixed.
        if baseline and (others or baseline == space.point(space.known_good)):
            return trials if space.point(lambda name, *_: baseline.get(name)) == baseline else others
        return others

    def learn(
        self,
        point: Point,
        costs: Sequence[float] | None,
        pruned_at: int | None = None,
        rungs: Mapping[int, float] | None = None,
    ) -> None:
        """Record an outcome, lower being better. No costs means that it blew up: a place to avoid.

        `rungs` has the first objective's cost along the way, by which pruned and finished trials compare.
        """
        attributes: dict[str, Any] = {"point": point, "rungs": dict(rungs or {})}
        if costs and pruned_at is not None and math.isfinite(costs[0]):
            attributes["rungs"] = {pruned_at: costs[0]}
            self._ended.append(create_trial(state=TrialState.PRUNED, user_attrs=attributes))
        else:
            usable = costs and pruned_at is None and all(map(math.isfinite, costs))
            values = costs if usable else [math.inf] * self._objectives
            self._ended.append(create_trial(values=values, user_attrs=attributes))


def _suggest(trial: optuna.Trial, name: str, distribution: Distribution, _: Point) -> Any:
    if distribution.is_listed:
        return distribution.values[trial.suggest_categorical(name, range(len(distribution.values)))]
    if distribution.kind == "int":
        return trial.suggest_int(name, *distribution.values)
    return trial.suggest_float(name, *distribution.values, log=distribution.kind == "loguniform")
