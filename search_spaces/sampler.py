"""An Optuna sampler for budgets of a few trials: two starts near a first guess, then expected improvement."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from search_spaces.distributions import Distribution
from search_spaces.domain import Domain, InferredDomain
from search_spaces.encoding import Array, Coordinates, Outcome, comparable_costs, cost_unit
from search_spaces.space import RATE, Pick, Point

_MOST_LISTED = 800  # a space with up to so many points has all of them ranked
_RANDOM, _NEARBY = 400, 200  # otherwise, so many candidates are drawn anywhere, and near the best trials
_LAST_TRIES = 5000  # random drafts to offer when every candidate is refused
_RATE_STEP, _SIDE_STEP = 0.6, 0.4  # from the first start to the second, in the coordinates' units
_SAME = 0.05  # a trial this near another is a repeat: about 9% of a learning rate
_SHORT_SEARCH = 8  # after so many trials, that distance shrinks
_MOST_TRIALS = 100  # in the model, whose time grows with their cube


class SpaceExhausted(Exception):
    """The sampler's domain refused every point that the sampler could think of."""


class PriorSampler(optuna.samplers.BaseSampler):
    """An Optuna sampler for expensive trials, where there is a fair guess at the best parameters.

    Optuna's TPE and GP samplers start with ten random trials, which is more than most fine-tuning budgets.
    This one tries the guess, then a point near it, and from the third trial on maximizes the expected
    improvement under a Gaussian process whose prior is a bowl around the guess (see `surrogate.py`).
    It suits objectives with one broad valley, and is a poor choice for those with many.

        def objective(trial):
            lr = trial.suggest_float("lr", 1e-5, 1e-2, log=True)
            rank = trial.suggest_categorical("rank", [4, 8, 16, 32])
            return train_and_evaluate(lr, rank)

        study = optuna.create_study(sampler=PriorSampler({"lr": 2e-4}, seed=0))
        study.optimize(objective, n_trials=8)

    Pruned trials count by their intermediate values, failed ones mark places to avoid, and running ones keep
    new trials at a distance. Numeric categories are taken to be ordered. A parameter named `lr` is expected
    to matter most, and is lowered for as long as every trial diverges.

    Args:
        first_guesses: A value to start from, for any of the parameters. The others start in the middle.
        seed: Makes a sequential search repeatable.
        domain: A space that is known beforehand, with a prior of its own, as a sweep's arm has. Without
            one, the parameters that all ended trials share are modelled, and any others are drawn at random.
    """

    def __init__(
        self,
        first_guesses: Mapping[str, Any] | None = None,
        *,
        seed: int | str | None = None,
        domain: Domain | None = None,
    ) -> None:
        self._first_guesses, self._domain = dict(first_guesses or {}), domain
        self._chance = random.Random(seed)

    def reseed_rng(self) -> None:
        self._chance.seed()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if self._domain:
            return self._domain.parameters
        trials = study.get_trials(deepcopy=False)
        shared = intersection_search_space(trials, include_pruned=True)
        if not shared:
            # Until a trial has succeeded, the failed ones are all that shows which parameters there are.
            failed = [other for other in trials if other.state == TrialState.FAIL]
            shared = failed[-1].distributions if failed else {}
        return {name: parameter for name, parameter in shared.items() if not parameter.single()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        domain = self._domain or InferredDomain(search_space, self._first_guesses)
        others = (other for other in study.get_trials(deepcopy=False) if other.number != trial.number)
        earlier = [_outcome(other, domain, study.directions) for other in others if other.params]
        start = self._first_guesses if self._domain else {}  # an inferred domain has them as its prior
        for draft in _Ranking(domain, self._chance).in_order(earlier, len(study.directions), start):
            if (params := domain.params_of(draft)) is not None:
                return params
        raise SpaceExhausted

    def expected_gain(self, study: optuna.Study, beyond: float = 0.0) -> float:
        """Return by how much the most promising trial is expected to improve on the best, less `beyond`.

        It is in the unit of the study's first objective. Stop the study once that is not worth a trial.
        """
        trials = [trial for trial in study.get_trials(deepcopy=False) if trial.params]
        if not trials:
            return math.inf
        domain = self._domain or InferredDomain(
            self.infer_relative_search_space(study, trials[-1]), self._first_guesses
        )
        earlier = [_outcome(trial, domain, study.directions) for trial in trials]
        return _Ranking(domain, self._chance).expected_gain(earlier, beyond)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Sample a parameter that is not modelled: its first guess when it is new, and later at random."""
        domain = InferredDomain({param_name: param_distribution}, self._first_guesses)
        distribution = domain.searched[param_name]
        if any(param_name in other.params for other in study.get_trials(deepcopy=False)):
            value = distribution.at(self._chance.random())
        else:
            value = domain.space.known_good(param_name, distribution, {})
        return domain.params_of({param_name: value})[param_name]


def _outcome(trial: FrozenTrial, domain: Domain, directions: Sequence[StudyDirection]) -> Outcome:
    """Read an Optuna trial. One that failed, or was pruned with no usable value, counts as diverged."""
    signs = [-1 if direction == StudyDirection.MAXIMIZE else 1 for direction in directions]
    point = domain.point_of(trial.params)
    rungs = {step: signs[0] * value for step, value in trial.intermediate_values.items()}
    if trial.state == TrialState.COMPLETE:
        costs = [sign * value for sign, value in zip(signs, trial.values, strict=True)]
        return Outcome(point, trial.state, costs, rungs)
    has_usable_rung = bool(rungs) and math.isfinite(rungs[max(rungs)])
    if not trial.state.is_finished() or (trial.state == TrialState.PRUNED and has_usable_rung):
        return Outcome(point, trial.state, [], rungs)
    return Outcome(point, TrialState.COMPLETE, [math.inf] * len(signs), {})


class _Ranking:
    """Ranks candidates for the next trial. They are drafts: points with only the settings that rank them."""

    def __init__(self, domain: Domain, chance: random.Random) -> None:
        self._space, self._searched, self._chance = domain.space, domain.searched, chance
        self._drafts = domain.space.reduced_to(domain.searched)
        self._coordinates = Coordinates(domain.space, domain.searched)

    def in_order(
        self, earlier: Sequence[Outcome], objectives: int, start: Mapping[str, Any]
    ) -> Iterator[Point]:
        """Yield drafts from the most promising down, and then random ones in case all those are refused."""

        def begin(name: str, distribution: Distribution, chosen: Point) -> Any:
            if name in start and (start[name] in distribution or distribution.is_numeric):
                return distribution.clamped(start[name])
            return self._space.known_good(name, distribution, chosen)

        first = self._drafts.point(begin)
        if not earlier or not self._searched:
            yield first
        if self._searched:
            ended = [trial for trial in earlier if trial.has_ended]
            costs, doubts = np.zeros(0), np.zeros(0)
            if ended:
                costs, doubts = comparable_costs(ended, self._shares(objectives))
            drafts = self._candidates([ended[i].point for i in np.argsort(costs)[:3]] or [first])
            places = self._coordinates.of(drafts)
            if not earlier:
                scores = -_distances(places, self._coordinates.of([first]))
            elif len(earlier) == 1 and not earlier[0].diverged:
                scores = -_distances(places, self._second_start(earlier[0]))
            elif costs.any():
                scores = self._improvement(places, earlier, costs, doubts)
            else:
                scores = self._novelty(places, earlier)
            yield from (drafts[i] for i in np.lexsort((-scores, self._near_repeats(places, earlier))))
            yield from (self._drafts.point(self._anywhere) for _ in range(_LAST_TRIES))

    def expected_gain(self, earlier: Sequence[Outcome], beyond: float) -> float:
        """Return the highest expected improvement of any new candidate, in the first objective's unit."""
        ended = [trial for trial in earlier if trial.has_ended]
        if not self._searched or not (unit := cost_unit(ended)):
            return 0.0
        costs, doubts = comparable_costs(ended, [1.0])
        places = self._coordinates.of(self._candidates([ended[i].point for i in np.argsort(costs)[:3]]))
        gains = self._improvement(places, earlier, costs, doubts, beyond / unit)
        return unit * float(gains[~self._near_repeats(places, earlier)].max(initial=0))

    def _shares(self, objectives: int) -> list[float]:
        """Draw weights for the objectives, to trace the Pareto front. The first gets the most on average."""
        draws = [self._chance.expovariate(0.5 if objective == 0 else 1.0) for objective in range(objectives)]
        return [draw / sum(draws) for draw in draws]

    def _candidates(self, leaders: Sequence[Point]) -> list[Point]:
        """List every draft if there are few. Otherwise draw some near the leaders, and some anywhere."""
        if all(d.options is not None and len(d.options) <= _MOST_LISTED for d in self._searched.values()):
            every = list(islice(self._drafts.combinations(lambda _, d: d.options), _MOST_LISTED + 1))
            if len(every) <= _MOST_LISTED:
                self._chance.shuffle(every)  # breaks ties
                return every
        picks = [
            self._near(leaders[n % len(leaders)], self._chance.uniform(0.01, 0.3)) for n in range(_NEARBY)
        ]
        return [self._drafts.point(pick) for pick in [*picks, *[self._anywhere] * _RANDOM]]

    def _anywhere(self, name: str, distribution: Distribution, chosen: Point) -> Any:
        return distribution.at(self._chance.random())

    def _near(self, centre: Point, reach: float) -> Pick:
        """Return a `Pick` that moves each setting of `centre` by about `reach` of its range."""

        def pick(name: str, distribution: Distribution, chosen: Point) -> Any:
            if name not in centre or centre[name] not in distribution:
                return self._anywhere(name, distribution, chosen)
            share = self._chance.gauss(distribution.share_of(centre[name]), reach)
            return distribution.at(min(max(share, 0), 0.9999))

        return pick

    def _places(self, trials: Sequence[Outcome]) -> Array:
        return self._coordinates.of([trial.point for trial in trials])

    def _near_repeats(self, places: Array, earlier: Sequence[Outcome]) -> np.ndarray:
        """Mark the places so near an earlier trial that they would only measure noise.

        The distance shrinks in a long search, which would otherwise be pushed out of the valley.
        """
        if not earlier:
            return np.zeros(len(places), dtype=bool)
        return _distances(places, self._places(earlier)) < _SAME * min(1, _SHORT_SEARCH / len(earlier))

    def _second_start(self, first: Outcome) -> Array:
        """Return where the second trial should be, so that it differs from the first in every setting.

        The rate goes down, unless it was low. Other numbers go up, or to the other of two. Options change.
        """
        place, numeric = self._places([first]), len(self._coordinates.numeric)
        place[0, numeric:] *= -1
        for column, name in enumerate(self._coordinates.numeric[1:], 1):
            is_pair = self._searched[name].is_listed and len(self._searched[name].values) == 2
            place[0, column] = -3 * place[0, column] if is_pair else place[0, column] + _SIDE_STEP
        if numeric:
            place[0, 0] += _RATE_STEP if place[0, 0] < -0.1 else -_RATE_STEP
        return place

    def _improvement(
        self, places: Array, earlier: Sequence[Outcome], costs: Array, doubts: Array, beyond: float = 0.0
    ) -> Array:
        """Score places by their expected improvement. In a long search, the weaker trials are thinned out."""
        # scikit-learn takes a second to load, which the first trials need not wait for.
        from search_spaces.surrogate import Observed, expected_improvement

        ended = [trial for trial in earlier if trial.has_ended]
        running = [trial for trial in earlier if not trial.has_ended]
        numeric, settings = len(self._coordinates.numeric), self._coordinates.settings
        kept = thinned(costs, _MOST_TRIALS)
        seen = Observed(self._places([ended[i] for i in kept]), costs[kept], doubts[kept], numeric, settings)
        return expected_improvement(seen, places, self._places(running), beyond)

    def _novelty(self, places: Array, earlier: Sequence[Outcome]) -> Array:
        """Score places while all trials are tied: away from those, and further out the more there are."""
        tried = self._places(earlier)
        outward = np.square(places[:, : len(self._coordinates.numeric)]).sum(axis=1)
        scores = _distances(places, tried) - 1.6 / len(earlier) * outward
        ended = [trial for trial in earlier if trial.has_ended]
        if RATE in self._coordinates.numeric and ended and all(trial.diverged for trial in ended):
            scores += 10 * (places[:, 0] < tried[:, 0].min() - _RATE_STEP / 2)
        return np.asarray(scores)


def thinned(costs: Array, most: int) -> list[int]:
    """Return up to `most` indexes: half for the lowest costs, and half spread evenly over the others."""
    order, half = np.argsort(costs, kind="stable").tolist(), most // 2
    return [*order[:half], *order[half :: max(1, math.ceil(len(order[half:]) / half))]]


def _distances(places: Array, others: Array) -> Array:
    """Return each place's distance to the nearest of `others`."""
    return np.asarray(np.linalg.norm(places[:, None] - others, axis=2).min(axis=1))
