"""The ways in which one setting may vary."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

Kind = Literal["choice", "grid", "uniform", "loguniform", "int"]
KINDS: tuple[Kind, ...] = get_args(Kind)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Distribution:
    """How one setting varies, as a sweep file writes it: `{loguniform: [1e-5, 1e-3]}`, for example.

    `values` lists the options of a choice or grid, and holds both bounds (included) of the others.
    """

    kind: Kind
    values: tuple[Any, ...]

    def __post_init__(self) -> None:
        if self.is_listed:
            if not self.values:
                raise ValueError(f"{self.kind} needs at least one value")
            if len(set(self.values)) < len(self.values):
                raise ValueError(f"{self.kind} lists a value twice")
        elif len(self.values) != 2 or not all(type(value) in (int, float) for value in self.values):
            raise ValueError(f"{self.kind} takes two numbers, [low, high]")
        elif self.values[0] >= self.values[1]:
            raise ValueError(f"{self.kind} needs low below high, and has {list(self.values)}")
        elif self.kind == "loguniform" and self.values[0] <= 0:
            raise ValueError("loguniform needs bounds above zero")

    @property
    def is_listed(self) -> bool:
        return self.kind in ("choice", "grid")

    @property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def options(self) -> tuple[Any, ...] | range | None:
        """Every value, or None when there is no end to them."""
        if self.kind == "int":
            return range(self.values[0], self.values[1] + 1)
        return self.values if self.is_listed else None

    def __contains__(self, value: Any) -> bool:
        if self.is_listed:
            return value in self.values
        if not isinstance(value, int | float) or (self.kind == "int" and value != int(value)):
            return False
        return bool(self.values[0] <= value <= self.values[1])

    def at(self, share: float) -> Any:
        """The value that lies `share` of the way along, from 0 up to but not including 1."""
        if (options := self.options) is not None:
            return options[int(share * len(options))]
        low, high = self.values
        return self.tidy(
            low * (high / low) ** share if self.kind == "loguniform" else low + (high - low) * share
        )

    def nearest(self, value: float) -> Any:
        """Return the allowed number nearest to `value`.

        For a value outside the range, it is a fifth of the way in, as a range is meant to hold the best.
        """
        ordered = Distribution(self.kind, tuple(sorted(self.values)))
        low, high = ordered.values[0], ordered.values[-1]
        if not low <= value <= high:
            return ordered.at(0.2 if value < low else 0.799)
        if not self.is_listed:
            return round(value) if self.kind == "int" else value
        return min(ordered.values, key=lambda v: abs(math.log(v / value) if low > 0 else v - value))

    def clamped(self, value: Any) -> Any:
        """Return the allowed value nearest to `value`, which may be a bound."""
        if self.is_listed and value in self:
            return self.values[self.values.index(value)]
        inside = self.nearest(min(max(value, min(self.values)), max(self.values)))
        return inside if self.options is not None else self.tidy(inside)

    def share_of(self, value: Any) -> float:
        if (options := self.options) is not None:
            return (options.index(value if self.is_listed else int(value)) + 0.5) / len(options)
        low, high = self.values
        if self.kind == "loguniform":
            return math.log(value / low) / math.log(high / low)
        return float((value - low) / (high - low))

    def tidy(self, value: float) -> float:
        """Round to few enough digits that a printed setting is exact, and enough to resolve the range."""
        low, high = self.values
        digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
        return float(min(max(float(f"{value:.{digits}g}"), low), high))

    def as_written(self) -> dict[str, list[Any]]:
        return {self.kind: list(self.values)}
