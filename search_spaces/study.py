"""One arm's search: which settings to try next, given what the earlier trials showed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.domain import DeclaredDomain
from search_spaces.sampler import PriorSampler, SpaceExhausted, thinned
from search_spaces.space import RATE, Point, Space

_BLOWN_UP = 0.5  # of the best cost: a trial that is further behind has blown up
_MOST_RESULTS = 48  # that a proposal rests on, so that a late one takes no longer than an early one
_END = 1 / 3  # of a range: nearer a bound than this, the sampler's model can judge what lies beyond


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

    With `may_stop`, the search may end before its budget does, so even a short list is tried best guess
    first.
    """

    def __init__(
        self, name: str, coverage: Coverage, objectives: int, seed: int, *, may_stop: bool = False
    ) -> None:
        self._coverage, self._objectives, self._seed = coverage, objectives, f"{seed}/{name}"
        self._may_stop = may_stop
        self._ended: list[_Result] = []
        optuna.logging.set_verbosity(optuna.logging.ERROR)

    def propose(self, tried: Sequence[Point], start: Point | None = None) -> Point | None:
        """Return settings that can be trained and are not in `tried`, or None when there are none left.

        The first trial takes the values in `start`, in place of the preset's first guesses.
        """
        coverage = self._coverage
        if coverage.baseline and coverage.baseline not in tried:
            return coverage.baseline
        if coverage.listed is None or self._may_stop:
            turns = [coverage.cell_of(point) for point in tried if point != coverage.baseline]
            for cell in sorted(coverage.grid, key=turns.count):
                if point := self._sampled(cell, tried, start):
                    return point
        return next((point for point in coverage.workable if point not in tried), None)

    def has_tried_grid(self, tried: Sequence[Point]) -> bool:
        """Whether the baseline, every cell of the grid and every option that is no number has had a trial."""
        coverage = self._coverage
        options = {
            (name, point[name])
            for point in coverage.workable
            for name, distribution in coverage.space.varied(point).items()
            if not distribution.is_numeric
        }
        cells = [coverage.cell_of(point) for point in tried if point != coverage.baseline or coverage.listed]
        return (
            (not coverage.baseline or coverage.baseline in tried)
            and all(cell in cells for cell in coverage.grid)
            and all(any(point.get(name) == value for point in tried) for name, value in options)
        )

    def has_looked_around(self, tried: Sequence[Point]) -> bool:
        """Whether each cell has had three trials, with some on both sides of the best learning rate.

        Until then a flat stretch cannot be told from a valley's floor. Without a rate, another number serves.
        """
        for cell in self._coverage.grid:
            space, searched = self._cell(cell)
            ended = [one for one in self._results_of(cell, space, tried) if one.state != TrialState.RUNNING]
            if not searched or not any(one.costs for one in ended):
                continue
            floor, best = min(((one.costs[0], one.point) for one in ended if one.costs), key=itemgetter(0))
            # A rate that blew up shows where the valley ends, but not the shape of its floor. So one more is
            # due.
            sound = [one for one in ended if one.costs and one.costs[0] <= floor + _BLOWN_UP * abs(floor)]
            enough = 3 if RATE in searched else 2
            if len(ended) < enough + (RATE in searched and len(sound) < enough):
                return False
            numeric = {name: d for name, d in space.varied(best).items() if name in searched and d.is_numeric}
            name = RATE if RATE in numeric else next(iter(numeric), None)
            if name and not _is_flanked(best[name], [one.point.get(name) for one in ended], numeric[name]):
                return False
        return True

    def expected_gain(self, tried: Sequence[Point], beyond: float = 0.0) -> float:
        """Return the most that a further trial is expected to gain in any cell, less `beyond`."""
        asked = (self._optuna(cell, tried) for cell in self._coverage.grid)
        return max(sampler.expected_gain(study, beyond) for study, sampler, _ in asked)

    def _sampled(self, cell: Point, tried: Sequence[Point], start: Point | None) -> Point | None:
        """Ask Optuna for the next point in one cell of the grid."""
        study, _, domain = self._optuna(cell, tried, start)
        try:
            point = domain.suggested_point(study.ask())
        except SpaceExhausted:
            return None
        # Optuna does not ask the sampler when no parameter has more than one value.
        return point if self._accepts(cell, tried, point) else None

    def _cell(self, cell: Point) -> tuple[Space, dict[str, Distribution]]:
        """Return the space of one cell of the grid, and the settings that vary within it."""
        coverage = self._coverage
        searched: dict[str, Distribution] = {}
        # A plain None would unset its setting, and the point would belong to no cell.
        nulls = {name: Distribution("choice", (None,)) for name, value in cell.items() if value is None}
        space = coverage.space.with_values(cell | nulls)
        for corner in coverage.workable:
            if coverage.cell_of(corner) == cell:
                searched |= space.varied(corner)
        return space, searched

    def _accepts(self, cell: Point, tried: Sequence[Point], point: Point) -> bool:
        coverage = self._coverage
        return coverage.cell_of(point) == cell and point not in tried and coverage.refusal(point) is None

    def _optuna(
        self, cell: Point, tried: Sequence[Point], start: Point | None = None
    ) -> tuple[optuna.Study, PriorSampler, DeclaredDomain]:
        """Build the Optuna study of one cell, with the results so far."""
        space, searched = self._cell(cell)
        domain = DeclaredDomain(space, searched, partial(self._accepts, cell, tried))
        sampler = PriorSampler(start, seed=f"{self._seed}/{len(tried)}", domain=domain)
        study = optuna.create_study(sampler=sampler, directions=["minimize"] * self._objectives)
        study.add_trials(
            result.as_trial(domain) for result in _most_telling(self._results_of(cell, space, tried))
        )
        return study, sampler, domain

    def _results_of(self, cell: Point, space: Space, tried: Sequence[Point]) -> list[_Result]:
        """Return the results that bear on this cell. A point that was tried and has none is still running."""
        by_rate = defaultdict(list)  # points cannot be hashed
        for result in self._ended:
            by_rate[result.point.get(RATE)].append(result.point)
        running = [_Result(point) for point in tried if point not in by_rate[point.get(RATE)]]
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


def _most_telling(results: list[_Result]) -> list[_Result]:
    """Thin out a long search's results. Those that are running count as the best, and pruned as the worst."""
    if len(results) <= _MOST_RESULTS:
        return results
    unscored = {TrialState.RUNNING: -math.inf, TrialState.PRUNED: math.inf}
    costs = np.array([one.costs[0] if one.costs else unscored[one.state] for one in results])
    return [results[index] for index in sorted(thinned(costs, _MOST_RESULTS))]


def _is_flanked(best: float, tried: Sequence[float | None], distribution: Distribution) -> bool:
    """Return whether on each side of `best` there is a value that was tried, or the range's last third."""
    values = [value for value in tried if value is not None]
    low, high = min(distribution.values), max(distribution.values)
    if not distribution.is_listed:
        low, high = distribution.at(_END), distribution.at(1 - _END)
    return (min(values) < best or best <= low) and (max(values) > best or best >= high)
