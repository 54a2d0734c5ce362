"""One arm's search: which settings to try next, given what the earlier trials showed."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Pick, Point

_NEARBY_TRIES = 30
_RANDOM_TRIES = 5000
_GOLDEN_SECTION = 0.382


class Study:
    """The baseline, the method's known good setting, a few steps towards the best rate, then TPE.

    Optuna's own start is ten random trials, which is more than most whole budgets. The study is rebuilt
    from the results on resuming, so it keeps no storage of its own.
    """

    def __init__(self, name: str, coverage: Coverage, objectives: int, seed: int) -> None:
        self._coverage, self._space = coverage, coverage.space
        self._seed = zlib.crc32(f"{seed}/{name}".encode())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(study_name=name, directions=["minimize"] * objectives)
        self._finished: list[tuple[float, Point]] = []  # with the first objective's cost

    def propose(self, tried: Sequence[Point]) -> Point | None:
        """Settings that can be trained and are not in `tried`, or None when there are none left."""
        coverage = self._coverage
        if coverage.baseline and coverage.baseline not in tried:
            return coverage.baseline
        for point in coverage.listed if coverage.listed is not None else self._candidates(tried):
            if point not in tried and coverage.refusal(point) is None:
                return point
        return None

    def _candidates(self, tried: Sequence[Point]) -> Iterator[Point]:
        coverage = self._coverage
        number = len(tried) - bool(coverage.baseline)
        # The cells of a grid take turns, and whatever else varies is searched within the cell.
        turn, cell = divmod(number, len(coverage.grid))
        space = self._space.with_values(coverage.grid[cell])
        good = space.point(space.known_good)
        spread = max(2, min(coverage.budget // 2, 2 + len(space.varied(good))))
        chance = random.Random(f"{self._seed}/{number}")
        if turn == 0:
            yield good
        elif turn <= spread or not self._study.get_trials(False, [TrialState.COMPLETE]):
            in_cell = [point for point in tried if coverage.grid[cell].items() <= point.items()]
            yield space.point(self._spread(turn, in_cell))
        else:
            sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=(self._seed + number) % 2**32)
            self._study.sampler = sampler
            yield (sampled := self._sampled(space.point))
            # In a long search TPE keeps to settings that were tried, and asking again gives the same.
            for tries in range(1, _NEARBY_TRIES + 1):
                yield space.point(_near(sampled, tries / _NEARBY_TRIES, chance))
        for _ in range(_RANDOM_TRIES):
            yield space.point(lambda _, distribution, __: distribution.at(chance.random()))
        yield from islice(coverage.corners(), _RANDOM_TRIES)

    def _spread(self, turn: int, tried: Sequence[Point]) -> Pick:
        def pick(name: str, distribution: Distribution, chosen: Point) -> Any:
            good = self._space.known_good(name, distribution, chosen)
            if distribution.is_listed:
                # Every option comes up once in each round, in an order of this setting's own.
                lap, place = divmod(turn, len(distribution.values))
                order = [value for value in distribution.values if lap or value != good]
                random.Random(f"{self._seed}/{name}/{lap}").shuffle(order)
                return order[place if lap else place - 1]
            jitter = random.Random(f"{self._seed}/{name}/{turn}").uniform(-0.04, 0.04)
            if name == "lr" and (share := self._beside_best_rate(distribution, chosen, tried)) is not None:
                return distribution.at(min(max(share + jitter / 2, 0), 0.999))
            # Steps of the golden section fall into the widest gap that is left. Others get their own stride.
            stride = _GOLDEN_SECTION if name == "lr" else random.Random(name).uniform(0.27, 0.45)
            return distribution.at((distribution.share_of(good) + turn * stride + jitter) % 1)

        return pick

    def _beside_best_rate(self, rates: Distribution, chosen: Point, tried: Sequence[Point]) -> float | None:
        """A step of golden-section search, as a share of the range. None until a trial has finished.

        The loss has one valley along the rate, so the best rate lies between the leader's two neighbours.
        """
        alike = [p for p in tried if p["method"] == chosen["method"] and p.get("lr") in rates]
        finished = [(cost, point["lr"]) for cost, point in self._finished if point in alike]
        if not finished:
            return None
        best, shares = rates.share_of(min(finished)[1]), [rates.share_of(point["lr"]) for point in alike]
        above = min((share for share in shares if share > best), default=1) - best
        below = best - max((share for share in shares if share < best), default=0)
        # Known good rates are safe ones, so a near tie is settled upwards.
        return best + _GOLDEN_SECTION * (above if above >= 0.9 * below else -below)

    def _sampled(self, build: Callable[[Pick], Point]) -> Point:
        trial = self._study.ask()

        def pick(name: str, distribution: Distribution, chosen: Point) -> Any:
            key, values = self._key(name, chosen), distribution.values
            if distribution.is_listed:
                return values[trial.suggest_categorical(key, range(len(values)))]
            if distribution.kind == "int":
                return trial.suggest_int(key, *values)
            return distribution.tidy(trial.suggest_float(key, *values, log=distribution.kind == "loguniform"))

        point = build(pick)
        self._study.tell(trial, state=TrialState.FAIL)  # only a draw: `learn` records what is really run
        return point

    def _key(self, name: str, chosen: Point) -> str:
        """Each method's preset is a different range, so it is a different parameter to Optuna."""
        return name if name in self._space.given else f"{chosen['method']}.{name}"

    def learn(self, point: Point, costs: Sequence[float] | None, pruned_at: int | None = None) -> None:
        """Record an outcome, lower being better. No costs means that it blew up: a place to avoid."""
        if costs and pruned_at is None:
            self._finished.append((costs[0], point))
        varied = {name: d for name, d in self._space.varied(point).items() if d.kind != "grid"}
        if any(point[name] not in distribution for name, distribution in varied.items()):
            return  # a baseline outside the space
        outcome: dict[str, Any] = {"values": costs or [math.inf] * len(self._study.directions)}
        if pruned_at is not None and costs:
            outcome = {"state": TrialState.PRUNED}
            if len(self._study.directions) == 1:  # with several, Optuna cannot rank intermediate values
                outcome["intermediate_values"] = {pruned_at: costs[0]}
        params, distributions = {}, {}
        for name, distribution in varied.items():
            key = self._key(name, point)
            params[key] = distribution.values.index(point[name]) if distribution.is_listed else point[name]
            distributions[key] = _for_optuna(distribution)
        self._study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, **outcome)
        )


def _near(centre: Point, reach: float, chance: random.Random) -> Pick:
    """Moves each setting by up to `reach` of its range."""

    def pick(name: str, distribution: Distribution, _: Point) -> Any:
        if name not in centre or centre[name] not in distribution:  # the method has moved
            return distribution.at(chance.random())
        share = min(distribution.share_of(centre[name]), 0.999)
        return distribution.at(chance.uniform(max(share - reach, 0), min(share + reach, 0.999)))

    return pick


def _for_optuna(distribution: Distribution) -> BaseDistribution:
    if distribution.is_listed:
        return CategoricalDistribution(range(len(distribution.values)))  # values may be lists; places are not
    if distribution.kind == "int":
        return IntDistribution(*distribution.values)
    low, high = distribution.values
    return FloatDistribution(low, high, log=distribution.kind == "loguniform")
