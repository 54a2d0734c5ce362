"""What `PriorSampler` searches, and how settings translate to and from Optuna's parameters.

The sampler reasons about the points of a `Space`, while Optuna stores flat `params` and `distributions`.
A `Domain` joins the two. In a sweep, the space is known and the parameters follow from it (`DeclaredDomain`).
In an ordinary Optuna study, the objective defines the parameters and the space follows (`InferredDomain`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import Trial

from search_spaces.distributions import Distribution, is_number
from search_spaces.space import Point, Preset, Space

_MOST_STEPS = 100  # a stepped range with more values is searched as a continuous one, and then rounded


class Domain(ABC):
    """A space to search, together with its form as Optuna's parameters."""

    space: Space
    searched: Mapping[str, Distribution]  # the settings that vary, and that the surrogate models
    parameters: dict[str, BaseDistribution]  # Optuna's relative search space

    @abstractmethod
    def params_of(self, draft: Point) -> dict[str, Any] | None:
        """Return Optuna's `params` for a draft, or None if it must not be proposed.

        A draft is a point with only the searched settings and those that decide which of them apply.
        """

    def point_of(self, params: Mapping[str, Any]) -> Point:
        """Return the settings that a trial's `params` stand for."""
        return dict(params)


class DeclaredDomain(Domain):
    """An arm's space, in which a setting may apply to only some points, or have a range for each method.

    Optuna wants one distribution for a parameter, so each covers all the ranges that its setting can have.
    `accepts` is asked about a complete point before it is proposed.
    """

    def __init__(
        self, space: Space, searched: Mapping[str, Distribution], accepts: Callable[[Point], bool]
    ) -> None:
        self.space, self.searched, self._accepts = space, searched, accepts
        cases = list(space.reduced_to(()).combinations(lambda _, distribution: distribution.values))
        self.parameters = {}
        self._by_label: dict[str, dict[Any, Any]] = {}
        for name in dict.fromkeys([*space.rules.deciding, *searched]):
            entries = [searched[name]] if name in searched else []
            entries += [space.entry(name, case) for case in cases]
            varying = [entry for entry in entries if isinstance(entry, Distribution)]
            varying = varying or [Distribution("choice", (entries[0],))]
            self.parameters[name] = _covering(varying)
            self._by_label[name] = {_label(value): value for entry in varying for value in entry.values}

    def params_of(self, draft: Point) -> dict[str, Any] | None:
        picked = dict(draft)
        point = self.space.point(lambda name, distribution, _: picked.setdefault(name, _middle(distribution)))
        if not self._accepts(point):
            return None
        return {name: _label(picked[name]) for name in self.parameters if name in picked}

    def point_of(self, params: Mapping[str, Any]) -> Point:
        return {name: self._value(name, param) for name, param in params.items()}

    def suggested_point(self, trial: Trial) -> Point:
        """Ask a trial for each varying setting that applies, as an objective would, and return the point."""

        def suggest(name: str, distribution: Distribution, _: Point) -> Any:
            parameter = self.parameters.get(name)
            if isinstance(parameter, CategoricalDistribution):
                value = self._value(name, trial.suggest_categorical(name, parameter.choices))
                return distribution.values[distribution.values.index(value)]  # as listed: 32, and not 32.0
            if isinstance(parameter, IntDistribution):
                return trial.suggest_int(name, parameter.low, parameter.high)
            if isinstance(parameter, FloatDistribution):
                return trial.suggest_float(name, parameter.low, parameter.high, log=parameter.log)
            return _middle(distribution)

        return self.space.point(suggest)

    def recorded(self, point: Point) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
        """Return the `params` and `distributions` with which to add an earlier trial to a study.

        A baseline, or a trial from before the ranges changed, may lie outside them and is still informative.
        Optuna refuses such a value, so that trial's distribution is widened to hold it.
        """
        params = {name: _label(point[name]) for name in self.parameters if name in point}
        return params, {name: _holding(self.parameters[name], param) for name, param in params.items()}

    def _value(self, name: str, param: Any) -> Any:
        return self._by_label[name].get(param, param) if isinstance(param, str) else param


class InferredDomain(Domain):
    """The parameters that an ordinary objective suggests, as a space in which all of them always apply."""

    def __init__(self, parameters: Mapping[str, BaseDistribution], first_guesses: Mapping[str, Any]) -> None:
        self.parameters = dict(parameters)
        self.searched = {name: _from_optuna(parameter) for name, parameter in parameters.items()}
        self.space = Space(_Unconditional(first_guesses), self.searched, {})

    def params_of(self, draft: Point) -> dict[str, Any]:
        return {name: _on_step(self.parameters[name], value) for name, value in draft.items()}


@dataclass(frozen=True)
class _Unconditional:
    """The `Rules` of a space in which no setting depends on another."""

    first_guesses: Mapping[str, Any]
    deciding = ()

    def applies(self, name: str, chosen: Point) -> bool:
        return True

    def preset(self, chosen: Point) -> Preset:
        return Preset({}, self.first_guesses)


def _middle(distribution: Distribution) -> Any:
    return distribution.at(0.499)  # of two options, the first


def _label(value: Any) -> Any:
    """Optuna's categories must be scalars, so a value such as the tuple of Adam's betas becomes its text."""
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def _covering(distributions: Sequence[Distribution]) -> BaseDistribution:
    """Return one Optuna distribution that holds every value of all of these."""
    values = [value for distribution in distributions for value in distribution.values]
    if all(distribution.is_listed for distribution in distributions):
        return CategoricalDistribution(list(dict.fromkeys(map(_label, values))))
    kinds = {distribution.kind for distribution in distributions}
    if kinds == {"int"}:
        return IntDistribution(min(values), max(values))
    return FloatDistribution(min(values), max(values), log=kinds == {"loguniform"})


def _holding(parameter: BaseDistribution, value: Any) -> BaseDistribution:
    """Return the distribution itself if it holds `value`, and otherwise one that does."""
    if isinstance(parameter, CategoricalDistribution):
        return (
            parameter if value in parameter.choices else CategoricalDistribution([*parameter.choices, value])
        )
    assert isinstance(parameter, IntDistribution | FloatDistribution)
    if not is_number(value):
        return CategoricalDistribution([value])
    low, high = min(parameter.low, value), max(parameter.high, value)
    if isinstance(parameter, IntDistribution) and isinstance(value, int):
        return IntDistribution(int(low), int(high))
    return FloatDistribution(low, high, log=parameter.log and low > 0)


def _from_optuna(parameter: BaseDistribution) -> Distribution:
    if isinstance(parameter, CategoricalDistribution):
        return Distribution("choice", tuple(dict.fromkeys(parameter.choices)))
    assert isinstance(parameter, IntDistribution | FloatDistribution)
    low, high, step = parameter.low, parameter.high, parameter.step
    if step and (steps := round((high - low) / step)) < _MOST_STEPS:
        return Distribution("choice", tuple(min(low + n * step, high) for n in range(steps + 1)))
    return Distribution("loguniform" if parameter.log else "uniform", (low, high))


def _on_step(parameter: BaseDistribution, value: Any) -> Any:
    """Round a number to the nearest value of a stepped or integer range. Other values stay as they are."""
    if isinstance(parameter, IntDistribution | FloatDistribution) and (step := parameter.step):
        return min(parameter.low + round((value - parameter.low) / step) * step, parameter.high)
    return value
