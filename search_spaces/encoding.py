"""Turns trials into the numbers that the surrogate model fits.

`Coordinates` makes its inputs from the trials' settings, and `comparable_costs` makes its targets from their
results, whether they finished, were pruned or diverged.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.trial import TrialState

from search_spaces.distributions import Distribution, is_number
from search_spaces.space import RATE, Point, Space

Array = NDArray[np.float64]
_USUAL_REACH = 1.7  # in natural logarithms: half of a range that spans a factor of 30
_FARTHEST = 3.0
_CATEGORY = 0.7  # two options are then one unit apart
_CLIP = 10.0  # times the median distance from the best
_WARP = 0.2
_DOUBT = 0.3  # the standard deviation of a cost that was clipped or guessed, in the model's units


@dataclass(frozen=True)
class _Axis:
    """The scale of one numeric setting.

    Zero lies between the known good value and the middle of the range, since both are guesses at the best.
    """

    is_log: bool
    steps: tuple[float, ...]  # of a list that has no logarithms, and is taken as evenly spaced
    centre: float = 0.0
    unit: float = 1.0

    def scaled(self, value: float) -> float:
        if self.is_log:
            return math.log(value) if value > 0 else -math.inf
        return float(np.interp(value, self.steps, range(len(self.steps)))) if self.steps else value

    def place(self, value: float) -> float:
        return min(max((self.scaled(value) - self.centre) / self.unit, -_FARTHEST), _FARTHEST)


@lru_cache(maxsize=1024)
def _axis(distribution: Distribution, good: float) -> _Axis:
    low, high = min(distribution.values), max(distribution.values)
    is_log = distribution.kind != "uniform" and low > 0
    plain = _Axis(is_log, tuple(sorted(distribution.values)) if distribution.is_listed else ())
    middle, reach = (plain.scaled(high) + plain.scaled(low)) / 2, (plain.scaled(high) - plain.scaled(low)) / 2
    # A wider range holds a wider valley, but not in proportion: a factor of two is much the same in both.
    unit = math.sqrt(reach * _USUAL_REACH) if is_log else reach
    return _Axis(is_log, plain.steps, (plain.scaled(good) + middle) / 2, unit or 1.0)


class Coordinates:
    """Places points in a space where distance says how differently two trials are expected to do.

    There is a column for each numeric setting, the learning rate first, and one for each option of the other
    settings. A setting that does not apply to a point is zero. Values outside the ranges have a place too.
    """

    def __init__(self, space: Space, searched: Mapping[str, Distribution]) -> None:
        self._space = space
        names = sorted(searched, key=lambda name: name != RATE)
        self.numeric = [name for name in names if searched[name].is_numeric]
        self._options = [(n, value) for n in names if n not in self.numeric for value in searched[n].values]
        # For each column, its setting's number.
        self.settings = np.array([names.index(n) for n in [*self.numeric, *(n for n, _ in self._options)]])

    def of(self, points: Sequence[Point]) -> Array:
        """Return one row for each point."""
        rows = [
            [*self._numbers(point), *(_CATEGORY * _has(point, *option) for option in self._options)]
            for point in points
        ]
        return np.array(rows, dtype=float).reshape(len(points), len(self.settings))

    def _numbers(self, point: Point) -> list[float]:
        space, axes = self._space, {}
        for name in self.numeric:
            entry = space.entry(name, point)
            if isinstance(entry, Distribution) and is_number(point.get(name)):
                axes[name] = _axis(entry, space.known_good(name, entry, point))
        places = {name: axis.place(point[name]) for name, axis in axes.items()}
        # Where the best rate moves with another setting, shear its axis so that the best stays at zero.
        for name, power in space.rules.preset(point).rate_follows.items():
            if RATE in axes and name in axes and axes[RATE].is_log and axes[name].is_log:
                places[RATE] -= power * places[name] * axes[name].unit / axes[RATE].unit
        return [places.get(name, 0.0) for name in self.numeric]


def _has(point: Point, name: str, value: Any) -> bool:
    return name in point and bool(point[name] == value)


@dataclass(frozen=True)
class Outcome:
    """One earlier trial as the sampler reads it: its settings, and its results as costs (lower is better)."""

    point: Point
    state: TrialState  # running, pruned or complete
    costs: Sequence[float]  # of a complete trial, one for each objective; infinite if it diverged
    rungs: Mapping[int, float]  # the first objective's cost at each step at which it was reported

    @property
    def has_ended(self) -> bool:
        return self.state.is_finished()

    @property
    def diverged(self) -> bool:
        return self.state == TrialState.COMPLETE and not math.isfinite(self.costs[0])


def comparable_costs(trials: Sequence[Outcome], shares: Sequence[float]) -> tuple[Array, Array]:
    """Return one cost for each ended trial, 0 for the best and near 1 for the median, and its uncertainty.

    `shares` weighs the objectives. A pruned trial has only the first, and counts as middling in the others.
    """
    pruned = np.array([trial.state == TrialState.PRUNED for trial in trials])
    columns = [_warped(_first_costs(trials))]
    for objective in range(1, len(shares)):
        known = [t.costs[objective] for t in trials if t.state == TrialState.COMPLETE]
        middling = float(np.median([cost for cost in known if np.isfinite(cost)] or [0.0]))
        costs = [t.costs[objective] if t.state == TrialState.COMPLETE else middling for t in trials]
        columns.append(_warped(np.array(costs)))
    mixed = np.array(shares) @ np.array([costs for costs, _ in columns])
    return mixed - mixed.min(), _DOUBT * (pruned | columns[0][1])


def cost_unit(trials: Sequence[Outcome]) -> float:
    """Return what 1 in `comparable_costs` is worth in the first objective, or 0 if all trials tie."""
    return _usual_gap(_first_costs(trials)) * math.log1p(_WARP) / _WARP


def _usual_gap(costs: Array) -> float:
    finite = costs[np.isfinite(costs)]
    behind = finite[finite > finite.min()] - finite.min() if finite.size else finite
    return float(np.quantile(behind, 0.5, method="lower")) if behind.size else 0.0


def _first_costs(trials: Sequence[Outcome]) -> Array:
    """Return the first objective's costs. A pruned trial is taken to end as far behind as it stopped."""
    finished = [t for t in trials if t.state == TrialState.COMPLETE and np.isfinite(t.costs[0])]
    finished.sort(key=lambda trial: trial.costs[0])
    finals = [trial.costs[0] for trial in finished]

    def cost(trial: Outcome) -> float:
        if trial.state == TrialState.COMPLETE:
            return float(trial.costs[0])
        rung, then = max(trial.rungs.items())
        if not finished:
            return float(then)
        for leader in finished:
            if rung in leader.rungs:
                behind = leader.costs[0] + then - leader.rungs[rung]
                # It was stopped for being weak, even if the leader was slower still.
                return float(max(behind, np.median(finals)))
        return float(max(then, finals[-1]))

    return np.array([cost(trial) for trial in trials])


def _warped(costs: Array) -> tuple[Array, np.ndarray]:
    """Scale and clip costs, so that one huge cost does not flatten the rest. Also say which were clipped."""
    finite = np.isfinite(costs)
    gaps = np.where(finite, costs - (costs[finite].min() if finite.any() else 0), np.inf)
    gaps = gaps / (_usual_gap(costs) or 1)
    return np.log1p(_WARP * np.minimum(gaps, _CLIP)) / np.log1p(_WARP), gaps > _CLIP
