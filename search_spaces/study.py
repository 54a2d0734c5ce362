"""One arm's search: which settings to try next, given what the earlier trials showed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.domain import DeclaredDomain
from search_spaces.sampler import PriorSampler, SpaceExhausted
from search_spaces.space import Point, Space


@dataclass(frozen=True)
class _Result:
    """How a point did. It becomes one of Optuna's trials once the parameters of its grid cell are known."""

    point: Point
    state: TrialState = TrialState.RUNNING
    costs: Sequence[float] | None = None
    rungs: dict[int, float] = field(default_factory=dict)

    def as_trial(self, domain: DeclaredDomain) -> FrozenTrial:
        params, distributions = domain.recorded(self.point)
        return create_trial(
            state=self.state,
            values=self.costs,
            params=params,
            distributions=distributions,
            intermediate_values=self.rungs,
        )


class Study:
    """One arm's search. The scheduler calls `propose` for the next settings, and `learn` with each result.

    The baseline goes first. Then the cells of a grid take turns, each with an Optuna study of its own under
    `PriorSampler`. That study is built from the results for every proposal, and nothing is stored: on
    resuming, or when the space changes, make a new `Study` and teach it the results, even those that lie
    outside the new space.
    """

    def __init__(self, name: str, coverage: Coverage, objectives: int, seed: int) -> None:
        self._coverage, self._objectives, self._seed = coverage, objectives, f"{seed}/{name}"
        self._ended: list[_Result] = []
        optuna.logging.set_verbosity(optuna.logging.ERROR)

    def propose(self, tried: Sequence[Point]) -> Point | None:
        """Return settings that can be trained and are not in `tried`, or None when there are none left."""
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
        """Ask Optuna for the next point in one cell of the grid."""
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

        domain = DeclaredDomain(space, searched, accepts)
        sampler = PriorSampler(seed=f"{self._seed}/{len(tried)}", domain=domain)
        study = optuna.create_study(sampler=sampler, directions=["minimize"] * self._objectives)
        study.add_trials(result.as_trial(domain) for result in self._results_of(cell, space, tried))
        try:
            point = domain.suggested_point(study.ask())
        except SpaceExhausted:
            return None
        # Optuna does not ask the sampler when no parameter has more than one value.
        return point if accepts(point) else None

    def _results_of(self, cell: Point, space: Space, tried: Sequence[Point]) -> list[_Result]:
        """Return the results that bear on this cell. A point that was tried and has none is still running."""
        known = [result.point for result in self._ended]
        running = [_Result(point) for point in tried if point not in known]
        results = [result for result in self._ended + running if self._coverage.cell_of(result.point) == cell]
        baseline = self._coverage.baseline
        others = [result for result in results if result.point != baseline]
        # A baseline does not displace the known good setting, and misleads if it differs in what is fixed.
        if baseline and (others or baseline == space.point(space.known_good)):
            return results if space.point(lambda name, *_: baseline.get(name)) == baseline else others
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
        if costs and pruned_at is not None and math.isfinite(costs[0]):
            self._ended.append(_Result(point, TrialState.PRUNED, rungs={pruned_at: costs[0]}))
        else:
            usable = costs and pruned_at is None and all(map(math.isfinite, costs))
            values = costs if usable else [math.inf] * self._objectives
            self._ended.append(_Result(point, TrialState.COMPLETE, values, dict(rungs or {})))
