"""The default search ranges and first settings, and the scaling laws that fit them to a model and a run.

`python -m benchmarks.searches.priors` fits the laws, and `benchmarks/README.md` says how far they are off.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_BELOW, _ABOVE = 10, 5  # the range around the best rate: too high a rate fails much sooner than too low a one
_MANY_ROWS = 5_000
_RANKS, _RANKS_FOR_MANY_ROWS = (4, 8, 16, 32), (16, 32, 64, 128)


class Scale(NamedTuple):
    """A scale holds the sizes of one trial, from which its best learning rate is predicted."""

    parameters: float
    active_parameters: float  # fewer in a mixture of experts
    steps: int
    batch_rows: int
    batch_tokens: float

    @property
    def rows(self) -> int:
        return self.steps * self.batch_rows


class Power(NamedTuple):
    """This is one factor of a `RateLaw`, (value / usual) ** exponent.

    The value is clamped between `least` and `most`, since nothing was measured beyond them.
    """

    exponent: float
    usual: float
    least: float
    most: float

    def at(self, value: float) -> float:
        return math.pow(min(max(value, self.least), self.most) / self.usual, self.exponent)


class RateLaw(NamedTuple):
    """A rate law predicts the best learning rate from the model's size, the batch size and the steps."""

    rate: float
    size: Power
    batch: Power
    steps: Power

    def at(self, size: float, batch: float, steps: float) -> float:
        return self.rate * self.size.at(size) * self.batch.at(batch) * self.steps.at(steps)


# By active parameters and rows a step, at α 32.
LORA_LAW = RateLaw(
    4.5e-4, Power(-0.37, 8e9, 8e7, 7e10), Power(0.15, 128, 2, 512), Power(-0.18, 780, 18, 5000)
)
# The published rates of preference losses are for long runs. In 38 steps they were 2.5 times too low.
SHORT_PREFERENCE_RUN = Power(-0.3, 780, 38, 780)
# By all parameters and tokens a step.
PRETRAINING_LAW = RateLaw(
    5e-4, Power(-0.45, 2.15e9, 8e5, 1e10), Power(0.36, 2**18, 2**9, 2**20), Power(0.01, 3e4, 200, 3e5)
)


@dataclass(frozen=True)
class Prior:
    """A prior is a default search space, in a sweep file's syntax, and the settings to try first."""

    searched: Mapping[str, Mapping[str, tuple[Any, ...]]]
    first: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_rates(cls, low: float, first: float, high: float) -> "Prior":
        return cls({"lr": {"loguniform": (low, high)}}, {"lr": first})

    @classmethod
    def of_shots(cls, shots: tuple[int, ...]) -> "Prior":
        return cls({"shots": {"choice": shots}}, {"shots": max(shots)})

    def with_ranks(self, ranks: tuple[int, ...] = _RANKS) -> "Prior":
        return Prior({**self.searched, "rank": {"choice": ranks}}, {**self.first, "rank": ranks[-2]})

    def with_rates_times(self, ratio: float) -> "Prior":
        if "lr" not in self.searched:
            return self
        low, high = self.searched["lr"]["loguniform"]
        return self._with_rates(low * ratio, self.first["lr"] * ratio, high * ratio)

    def _with_rates(self, *bounds: float) -> "Prior":
        rated = Prior.of_rates(*(float(f"{rate:.2g}") for rate in bounds))
        return Prior({**self.searched, **rated.searched}, {**self.first, **rated.first})

    def fitted(self, rates: Sequence[float], rows: int) -> "Prior":
        """Return this prior with its range around `rates`, the predicted best rates of an arm's trials.

        `rates[0]` is tried first. `rows` is the most that a trial trains on, and many rows get higher ranks.
        """
        prior = self._with_rates(min(rates) / _BELOW, rates[0], max(rates) * _ABOVE)
        return (
            prior.with_ranks(_RANKS_FOR_MANY_ROWS)
            if "rank" in self.searched and rows >= _MANY_ROWS
            else prior
        )
