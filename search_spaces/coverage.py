"""What an arm's budget can cover: its workable corners, its grid, and how many distinct trials it has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from search_spaces.distributions import Distribution
from search_spaces.space import Point, Space

MOST_CORNERS = 20_000
_MOST_INTS = 16


class SpaceError(ValueError):
    """An arm that cannot be searched as it is written."""


class Coverage:
    """An arm's space, checked against what can be trained and against its budget of trials.

    It is made before a sweep starts, and raises `SpaceError` if the arm cannot be searched. `refusal` gives
    the reason why a point cannot be trained, or None. Such points are never proposed, so they cost no trial.
    """

    def __init__(
        self,
        space: Space,
        refusal: Callable[[Point], str | None],
        trials: int,
        baseline: Mapping[str, Any] | None = None,
    ) -> None:
        self.space, self.refusal, self._trials = space, refusal, trials
        self.baseline: Point | None = None
        self._of_baseline = space.with_values(baseline or {})
        if baseline is not None:
            self.baseline = self._of_baseline.point(space.known_good)
            if reason := refusal(self.baseline):
                raise SpaceError(f"its baseline cannot work: {reason}")
        verdicts = [(point, refusal(point)) for point in islice(self.corners(), MOST_CORNERS + 1)]
        if len(verdicts) > MOST_CORNERS:
            raise SpaceError(f"its choices make over {MOST_CORNERS:,} combinations; search fewer at once")
        self.workable = [point for point, reason in verdicts if reason is None]
        self.left_out = list(dict.fromkeys(reason for _, reason in verdicts if reason))
        if not self.workable:
            raise SpaceError(self.left_out[0])
        needed = len(self.grid) + (self.baseline is not None and self.baseline not in (self.listed or ()))
        if len(self.grid) > 1 and needed > trials:
            with_baseline = " with the baseline" if needed > len(self.grid) else ""
            raise SpaceError(
                f"its grid needs {needed} trials{with_baseline}, and it may have {trials}: "
                f"set search.trials to {needed} or more"
            )

    @property
    def points(self) -> list[Point]:
        """The workable corners, and the baseline."""
        return [*self.workable, *([self.baseline] if self.baseline else [])]

    def as_proposed(self, point: Point) -> Point:
        """A stored trial's point as this space would finish it, so that it does not count as untried."""
        if not (finish := self.space.finish):
            return point
        if self.baseline and finish(point, self._of_baseline.given) == self.baseline:
            return self.baseline
        return finish(point, self.space.given)

    def corners(self) -> Iterator[Point]:
        """Every combination of the listed values, with a few values standing for each range."""
        return self.space.combinations(self._corner_values)

    @cached_property
    def grid(self) -> list[Point]:
        """The workable combinations of the settings given as `grid`: one empty cell when there are none."""
        cells = (
            tuple((name, point[name]) for name, d in self.space.varied(point).items() if d.kind == "grid")
            for point in self.workable
        )
        return [dict(cell) for cell in dict.fromkeys(cells)]

    def cell_of(self, point: Point) -> Point:
        return {name: point[name] for name in self._grid_names if name in point}

    @cached_property
    def _grid_names(self) -> set[str]:
        return {name for cell in self.grid for name in cell}

    @cached_property
    def listed(self) -> list[Point] | None:
        """All points, when the budget covers them and there is nothing left to search for."""
        varied = (entry for point in self.workable for entry in self.space.varied(point).items())
        if any(d.options is None or len(self._corner_values(n, d)) < len(d.options) for n, d in varied):
            return None
        extra = self.baseline is not None and self.baseline not in self.workable
        return self.workable if len(self.workable) + extra <= self._trials else None

    @property
    def budget(self) -> int:
        if self.listed is None:
            return self._trials
        return len(self.listed) + (self.baseline is not None and self.baseline not in self.listed)

    def searched(self, point: Point | None = None) -> dict[str, Distribution]:
        """What varies anywhere in the arm. Where presets differ by method, the ranges are `point`'s."""
        found: dict[str, Distribution] = {}
        for corner in [*self.workable, *([point] if point else [])]:
            found |= self.space.varied(corner)
        return found

    def _corner_values(self, name: str, distribution: Distribution) -> Sequence[Any]:
        options = distribution.options
        if options is None:
            return [distribution.at(0.5)]
        if distribution.is_listed or len(options) <= min(self._trials, _MOST_INTS):
            return options
        if name in ("heads", "width"):  # a run of neighbours, so that some divide each other
            return list(dict.fromkeys([*options[:64], options[-1]]))
        return [options[0], options[-1]]
