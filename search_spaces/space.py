"""All the settings that one arm can take.

Unlike Optuna's define-by-run spaces, a `Space` is known before any trial runs, so that a sweep can check and
cost it beforehand. It is conditional: `rank` exists only with a LoRA method, and each method has its own
range of learning rates. A point is one value for each setting that applies.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from search_spaces.distributions import Distribution

RATE = "lr"
Point = dict[str, Any]
# Given a setting's name, its distribution and the settings chosen so far: its value.
Pick = Callable[[str, Distribution, Point], Any]


@dataclass(frozen=True)
class Preset:
    """What is searched when the arm does not say, and the setting to try first."""

    searched: Mapping[str, Distribution]
    known_good: Mapping[str, Any]
    # The best rate grows with each of these settings, to this power.
    rate_follows: Mapping[str, float] = field(default_factory=dict)


class Rules(Protocol):
    """What a space must know of the settings' meaning. Tasks and methods own that."""

    @property
    def deciding(self) -> tuple[str, ...]:
        """The settings that are chosen first, because others depend on them."""

    def applies(self, name: str, chosen: Point) -> bool: ...

    def preset(self, chosen: Point) -> Preset: ...


@dataclass(frozen=True)
class Space:
    """An arm's settings, each of them a value or a `Distribution`.

    `given` is what the user wrote. What it leaves out comes from the rules' preset, and then from `defaults`.
    """

    rules: Rules
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    # Given a point and `given`: the point, with any settings that follow from the others.
    finish: Callable[[Point, Mapping[str, Any]], Point] | None = None

    def point(self, pick: Pick) -> Point:
        """Build a point, asking `pick` for the value of each setting that applies and varies."""
        chosen: Point = {}
        for name in dict.fromkeys([*self.rules.deciding, *self.defaults, *self.given]):
            entry = self.entry(name, chosen)
            unset = entry is None and name in self.defaults and self.defaults[name] is None
            if not unset and self.rules.applies(name, chosen):
                chosen[name] = pick(name, entry, chosen) if isinstance(entry, Distribution) else entry
        return self.finish(chosen, self.given) if self.finish else chosen

    def entry(self, name: str, chosen: Point) -> Any:
        """Return a setting's value or distribution, given the settings that were chosen before it."""
        if name in self.given:
            return self.given[name]
        searched = {} if name in self.rules.deciding else self.rules.preset(chosen).searched
        return searched.get(name, self.defaults.get(name))

    def varied(self, point: Point) -> dict[str, Distribution]:
        """The distributions that `point` drew from."""
        entries = {name: self.entry(name, point) for name in point}
        return {name: entry for name, entry in entries.items() if isinstance(entry, Distribution)}

    def combinations(self, options: Callable[[str, Distribution], Any]) -> Iterator[Point]:
        """Every point in which each varied setting takes one of the values that `options` lists for it."""
        pending: list[list[Any]] = [[]]
        while pending:
            yield self._complete(pending.pop(), pending, options)

    def _complete(
        self, path: list[Any], pending: list[list[Any]], options: Callable[[str, Distribution], Any]
    ) -> Point:
        taken: list[Any] = []

        def pick(name: str, distribution: Distribution, _: Point) -> Any:
            if len(taken) < len(path):
                value = path[len(taken)]
            else:
                value, *others = options(name, distribution)
                pending.extend([*taken, other] for other in reversed(others))
            taken.append(value)
            return value

        return self.point(pick)

    def with_values(self, values: Mapping[str, Any]) -> "Space":
        return replace(self, given={**self.given, **values})

    def reduced_to(self, names: Collection[str]) -> "Space":
        """Return a space with only those settings and the deciding ones, whose points are quick to make."""
        kept = {*names, *self.rules.deciding}
        given = {name: entry for name, entry in self.given.items() if name in kept}
        return Space(
            self.rules, given, {name: entry for name, entry in self.defaults.items() if name in kept}
        )

    def known_good(self, name: str, distribution: Distribution, chosen: Point) -> Any:
        """Pick the value nearest to the preset's first guess, or else the default, or else the middle."""
        good = self.rules.preset(chosen).known_good
        value = good.get(name, self.defaults.get(name))
        if value in distribution:
            return value
        if not distribution.is_numeric:
            return distribution.at(0.499)
        if name in good:
            return distribution.nearest(value)
        return Distribution(distribution.kind, tuple(sorted(distribution.values))).at(0.499)
